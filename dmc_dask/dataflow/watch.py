"""Watching a cluster: which workers it has, which sites they hold, and which tasks are overdue.

Dask waits for ever for a worker that has gone, so a thread cancels such tasks.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from dmc_dask import __version__
from dmc_dask.dataflow.access import check_timeout
from dmc_dask.errors import DmcError, SiteError

VERSION_FIELD = "dmc_version"  # which `dmc worker` adds to what it tells the scheduler
PLUGIN = "dmc-site"  # under which it keeps its site
SILENCE = 30.0  # seconds without a heartbeat, which is enough for a restart
ANSWER = 3600.0
_LEAST_SILENCE = 5.0
_MISSED_BEATS = 3  # Dask spaces heartbeats further apart the more workers it has
_PAUSE = 0.5
_OVERDUE, _STRANDED = "dmc-overdue", "dmc-stranded"
_CURE = "Check its worker, or allow longer with --timeout."
_PREFIX = "site:"


class Stranded(Exception):
    """The workers that may run a task have left, so it must be submitted anew."""


def site_resource(name: str) -> str:
    return _PREFIX + name


class Roster:
    """workers: by address, as in `Client.scheduler_info`. silent: those without a recent heartbeat.

    holders: the addresses that claim each site. compute: those that `dmc worker` did not start.
    """

    def __init__(self, workers: Mapping[str, Any], silent: set[str]) -> None:
        self.workers = workers
        self.holders: dict[str, list[str]] = {}
        for address, worker in workers.items():
            for resource in worker["resources"]:
                if resource.startswith(_PREFIX):
                    self.holders.setdefault(resource.removeprefix(_PREFIX), []).append(address)
        self.compute = [a for a, w in workers.items() if a not in silent and VERSION_FIELD not in w]

    def fault(self, site: str) -> str | None:
        """Why a remote site cannot be asked anything, if it cannot."""
        holders = self.holders.get(site, [])
        if len(holders) > 1:
            return f"{len(holders)} workers claim it ({', '.join(holders)}). Stop all but one."
        if not holders:
            return "No worker holds it. Start one there with `dmc worker`."
        theirs = self.workers[holders[0]].get(VERSION_FIELD)
        if theirs is None:
            return "The worker that claims it was not started by `dmc worker`."
        return None if theirs == __version__ else _mismatch(theirs, __version__)


class _Task(NamedTuple):
    """site: the remote one that must answer. workers: else those that may run it; None for any."""

    since: float
    site: str | None
    workers: Sequence[str] | None


class Watch:
    """timeout: how long a remote site may take to answer, and how long a worker may be silent."""

    def __init__(self, client: Any, timeout: float | None) -> None:
        from dask import config

        check_timeout(timeout := timeout or config.get("dmc.timeout", None))
        self._client, self._answer = client, timeout or ANSWER
        self.silence = self._least_silence = max(timeout or SILENCE, _LEAST_SILENCE)
        self._tasks: WeakKeyDictionary[Any, _Task] = WeakKeyDictionary()
        self._beats: dict[str, tuple[float, float]] = {}  # the scheduler's stamp, and our clock
        self._heard: dict[str, float] = {}  # by site
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="dmc-watch", daemon=True)
        self.refresh()

    def __enter__(self) -> Watch:
        self._thread.start()
        return self

    def __exit__(self, failure: Any, *_: Any) -> None:
        self._stop.set()
        self._thread.join(1)
        if failure:  # its traceback may keep the futures, and so their tasks, alive
            self._cancel_all()

    def add(self, future: Any, site: str | None, workers: Sequence[str] | None) -> None:
        now = time.monotonic()
        with self._lock:
            self._tasks[future] = _Task(now, site, workers)
            if site:
                self._heard.setdefault(site, now)

    def expects(self, site: str) -> bool:
        """Whether the site has been here, so that its absence may be a restart."""
        return site in self._heard

    def silent(self, site: str) -> str | None:
        """What to say of a remote site that has given no sign of life for too long."""
        if time.monotonic() - self._heard.get(site, math.inf) <= self.silence:
            return None
        return f"It has been silent for {self.silence:g} seconds. {_CURE}"

    def refresh(self) -> Roster:
        from distributed.scheduler import heartbeat_interval

        workers, now = self._workers(), time.monotonic()
        self.silence = max(self._least_silence, _MISSED_BEATS * heartbeat_interval(len(workers)))
        with self._lock:
            for address, worker in workers.items():
                if self._beats.get(address, (None,))[0] != worker["last_seen"]:
                    self._beats[address] = (worker["last_seen"], now)
            silent = {a for a in workers if now - self._beats[a][1] > self.silence}
            self.roster = roster = Roster(workers, silent)
            for site in self._heard.keys() & roster.holders:
                beats = (self._beats[address][1] for address in roster.holders[site])
                self._heard[site] = max(self._heard[site], *beats)
        return roster

    def _workers(self) -> Any:
        """This is `Client.scheduler_info`, which would wait for ever for a silent scheduler."""
        if (scheduler := self._client.scheduler) is not None:
            with suppress(OSError):
                ask = {"callback_timeout": self.silence, "n_workers": -1}
                return self._client.sync(scheduler.identity, **ask)["workers"]
        raise _lost_scheduler()

    def _run(self) -> None:
        while not self._stop.wait(_PAUSE):
            try:
                self._cancel_overdue(self.refresh())
            except DmcError:
                self._cancel_all()

    def _held(self) -> list[tuple[Any, _Task]]:
        with self._lock:
            return [pair for pair in self._tasks.items() if not pair[0].cancelled()]

    def _cancel_all(self) -> None:
        from distributed.client import ClosedClientError

        # A client that has closed, or whose loop has, has cancelled them itself.
        with suppress(ClosedClientError, RuntimeError):
            self._client.cancel([future for future, _ in self._held()])

    def _cancel_overdue(self, roster: Roster) -> None:
        now, compute = time.monotonic(), set(roster.compute)
        for future, task in self._held():
            if future.done():
                continue
            if task.site:
                if cause := self.silent(task.site) or self._late(task, now):
                    self._client.cancel(future, reason=_OVERDUE, msg=cause)
            elif compute.isdisjoint(task.workers or compute):
                # Other workers, or the client if the cluster has only sites, can take over.
                if task.workers or roster.workers:
                    self._client.cancel(future, reason=_STRANDED)
                elif cause := self._unstaffed(task, now):
                    self._client.cancel(future, reason=_OVERDUE, msg=cause)

    def _late(self, task: _Task, now: float) -> str | None:
        late = now - task.since > self._answer
        return f"It has not answered in {self._answer:g} seconds. {_CURE}" if late else None

    def _unstaffed(self, task: _Task, now: float) -> str | None:
        with self._lock:
            beats = [heard for _, heard in self._beats.values()]
        # A cluster that the caller manages may have its workers waiting in a batch queue.
        limit = self.silence if self._client.cluster is None else self._answer
        if now - max([task.since, *beats]) > limit:
            return f"No worker has been able to run a task for {limit:g} seconds. Start one."
        return None


def on_version(version: str, task: Callable[..., Any], *args: Any) -> Any:
    """Run a task, unless this worker's code differs from the client's."""
    if version != __version__:
        from distributed import get_worker

        raise SiteError(f"Worker {get_worker().name!r}: {_mismatch(__version__, version)}")
    return task(*args)


def computing(task: Callable[..., Any], *args: Any) -> Any:
    """Run a coordinator's task, unless it has landed at a site that joined after it was sent."""
    from distributed import get_worker

    if PLUGIN in get_worker().plugins:
        raise Stranded
    return task(*args)


@contextmanager
def explained() -> Iterator[None]:
    """Turn Dask's errors about lost tasks into ours."""
    from distributed import KilledWorker
    from distributed.client import ClosedClientError, FutureCancelledError
    from distributed.comm import CommClosedError

    try:
        yield
    except FutureCancelledError as error:
        if error.reason == _STRANDED:
            raise Stranded from None
        raise SiteError(error.msg) if error.reason == _OVERDUE else _lost_scheduler() from None
    except (ClosedClientError, CommClosedError):
        raise _lost_scheduler() from None
    except KilledWorker as error:
        raise SiteError(
            f"A task's worker died each time that it ran, last {error.last_worker.name!r}. "
            "Check that worker's log and memory."
        ) from None


def _mismatch(theirs: str, ours: str) -> str:
    return f"It runs dmc-dask {theirs}, and the coordinator {ours}. Install one version on both."


def _lost_scheduler() -> DmcError:
    return DmcError("The Dask scheduler no longer answers, or has cancelled the run. Check it.")
