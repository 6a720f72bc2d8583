"""Watching a cluster: which workers it has, which sites they hold, and which tasks are overdue.

Dask waits for ever for a worker that has gone, so a thread cancels such tasks.
"""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from dmc_dask import __version__
from dmc_dask.dataflow.access import check_timeout
from dmc_dask.dataflow.sites import Site
from dmc_dask.errors import DmcError, SiteError

VERSION_FIELD = "dmc_version"  # which `dmc worker` adds to what it tells the scheduler
SILENCE = 30.0  # seconds without a heartbeat, which is enough for a restart
ANSWER = 3600.0
_LEAST_SILENCE = 5.0  # heartbeats may be seconds apart
_PAUSE = 0.5
_OVERDUE = "dmc-overdue"
_PREFIX = "site:"


def site_resource(name: str) -> str:
    return _PREFIX + name


class Roster:
    """workers: by address, as in `Client.scheduler_info`.

    silent: the addresses without a recent heartbeat. late: the sites that missed a deadline.
    """

    def __init__(self, workers: Mapping[str, Any], silent: set[str], late: Iterable[str]) -> None:
        self.workers, self.silent = workers, silent
        self.holders: dict[str, list[str]] = {}  # addresses, by site
        for address, worker in workers.items():
            for resource in worker["resources"]:
                if resource.startswith(_PREFIX):
                    self.holders.setdefault(resource.removeprefix(_PREFIX), []).append(address)
        shunned = silent.union(*(self.holders.get(site, ()) for site in list(late)))
        self.fit = [
            address
            for address, worker in workers.items()
            if address not in shunned and worker.get(VERSION_FIELD, __version__) == __version__
        ]

    def fault(self, site: Site) -> str | None:
        """Why the site cannot be asked anything, if it cannot."""
        holders = self.holders.get(site.name, [])
        if len(holders) > 1:
            return f"{len(holders)} workers claim it ({', '.join(holders)}). Stop all but one."
        if site.data is not None:
            return None
        if not holders:
            return "No worker holds it. Start one there with `dmc worker`."
        theirs = self.workers[holders[0]].get(VERSION_FIELD)
        if theirs is None:
            return "The worker that claims it was not started by `dmc worker`."
        return None if theirs == __version__ else _mismatch(theirs, __version__)

    def for_computing(self) -> list[str] | None:
        """The workers that may run any task; None for all, also those that join later."""
        return self.fit if 0 < len(self.fit) < len(self.workers) else None

    def for_reading(self) -> list[str] | None:
        """Where the caller's own records may be read: not at someone's site, given a choice."""
        own = [address for address in self.fit if VERSION_FIELD not in self.workers[address]]
        return own if 0 < len(own) < len(self.fit) else self.for_computing()


class _Errand(NamedTuple):
    """site: the one whose worker must run a task. workers: else those that may; None for any."""

    since: float
    site: Site | None
    workers: Sequence[str] | None


class Watch:
    """timeout: how long a remote site may take to answer, and how long a worker may be silent."""

    def __init__(self, client: Any, timeout: float | None) -> None:
        from dask import config

        check_timeout(timeout := timeout or config.get("dmc.timeout", None))
        self._client, self._answer = client, timeout or ANSWER
        self._silence = max(timeout or SILENCE, _LEAST_SILENCE)
        self._errands: WeakKeyDictionary[Any, _Errand] = WeakKeyDictionary()
        self._beats: dict[str, tuple[float, float]] = {}  # the scheduler's stamp, and our clock
        self._heard: dict[str, float] = {}  # by site
        self._late: set[str] = set()  # sites, whose workers get no other task either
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

    def add(self, future: Any, site: Site | None, workers: Sequence[str] | None) -> None:
        now = time.monotonic()
        with self._lock:
            self._errands[future] = _Errand(now, site, workers)
            if site:
                self._heard.setdefault(site.name, now)

    def expects(self, site: str) -> bool:
        """Whether the site has been here, so that its absence may be a restart."""
        return site in self._heard

    def refresh(self) -> Roster:
        workers = self._ask("identity", n_workers=-1)["workers"]
        now = time.monotonic()
        with self._lock:
            for address, worker in workers.items():
                if self._beats.get(address, (None,))[0] != worker["last_seen"]:
                    self._beats[address] = (worker["last_seen"], now)
            silent = {a for a in workers if now - self._beats[a][1] > self._silence}
            self.roster = roster = Roster(workers, silent, self._late)
            for site in self._heard.keys() & roster.holders:
                beats = (self._beats[address][1] for address in roster.holders[site])
                self._heard[site] = max(self._heard[site], *beats)
        return roster

    def _ask(self, question: str, **arguments: Any) -> Any:
        """The client's own methods would wait for ever for a silent scheduler."""
        if (scheduler := self._client.scheduler) is not None:
            with suppress(OSError):
                ask = getattr(scheduler, question)
                return self._client.sync(ask, callback_timeout=self._silence, **arguments)
        raise _lost_scheduler()

    def _run(self) -> None:
        while not self._stop.wait(_PAUSE):
            try:
                self._cancel_overdue(set(self.refresh().fit))
                self._evict()
            except DmcError:
                self._cancel_all()

    def _held(self) -> list[tuple[Any, _Errand]]:
        with self._lock:
            return [pair for pair in self._errands.items() if not pair[0].cancelled()]

    def _cancel_all(self) -> None:
        from distributed.client import ClosedClientError

        with suppress(ClosedClientError):  # which has cancelled them itself
            self._client.cancel([future for future, _ in self._held()])

    def _cancel_overdue(self, fit: set[str]) -> None:
        now = time.monotonic()
        for future, errand in self._held():
            if not future.done() and (cause := self._overdue(errand, fit, now)):
                if errand.site:
                    self._late.add(errand.site.name)
                    self.refresh()
                self._client.cancel(future, reason=_OVERDUE, msg=cause)

    def _overdue(self, errand: _Errand, fit: set[str], now: float) -> str | None:
        if errand.site:
            if now - self._heard[errand.site.name] > self._silence:
                cause = f"It has been silent for {self._silence:g} seconds"
            elif errand.site.data is None and now - errand.since > self._answer:
                cause = f"It has not answered in {self._answer:g} seconds"
            else:
                return None
            return f"{cause}. Check its worker, or allow longer with --timeout."
        if fit if errand.workers is None else not fit.isdisjoint(errand.workers):
            return None
        with self._lock:
            beats = [self._beats[address][1] for address in errand.workers or self._beats]
        # A cluster that the caller manages may have its workers waiting in a batch queue.
        limit = self._silence if self._client.cluster is None else self._answer
        if now - max([errand.since, *beats]) > limit:
            return f"No worker has been able to run a task for {limit:g} seconds. Start one."
        return None

    def _evict(self) -> None:
        """Free what a silent site's worker has of our tasks, as Dask would minutes later."""
        roster = self.roster
        with self._lock:
            holders = {a for site in self._heard for a in roster.holders.get(site, ())}
        for address in holders & roster.silent:
            ours = {future.key for future, _ in self._held()}
            for question in ("processing", "has_what"):
                if not ours.isdisjoint(self._ask(question).get(address, ())):
                    self._ask("unregister", address=address, stimulus_id=uuid.uuid4().hex)


def on_version(version: str, task: Callable[..., Any], *args: Any) -> Any:
    """Run a task, unless this worker's code differs from the client's."""
    if version != __version__:
        from distributed import get_worker

        raise SiteError(f"Worker {get_worker().name!r}: {_mismatch(__version__, version)}")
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
