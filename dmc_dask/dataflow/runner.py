"""Where tasks run: on the current Dask client, or else on threads in this process."""

from __future__ import annotations

import sys
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from itertools import cycle
from typing import Any

from dmc_dask import __version__
from dmc_dask.dataflow.access import check_timeout, refuse_plain_text
from dmc_dask.dataflow.sites import Site, is_path, run_at_site
from dmc_dask.dataflow.watch import Watch, explained, on_version, site_resource
from dmc_dask.io.atomic import absolute, refuse_credentials
from dmc_dask.kernels.threads import allowed_threads, serial_blas
from dmc_dask.records.reading import Reading

FAN_IN = 8
Future = Any  # of Dask or of concurrent.futures; both have result()


class Runner:
    """Submits tasks. A future among a task's arguments reaches the task as its result.

    This one runs each at once on the calling thread, which suits a whole flow inside one task.
    """

    slots = 1  # how many tasks can run at once

    def submit(self, stage: str, task: Callable[..., Any], *args: Any) -> Future:
        """Run a task anywhere. `stage` names it on the dashboard."""
        done: futures.Future = futures.Future()
        done.set_result(task(*map(_resolved, args)))
        return done

    def at_sites(
        self,
        stage: str,
        sites: Sequence[Site],
        reading: Reading,
        task: Callable[..., Any],
        arguments: Callable[[Site], tuple],
    ) -> list[Future]:
        """Run task(holding, *arguments(site)) where each site's records are.

        The sites must be free of `faults`; `Attendance.ask` sees to that.
        """
        threads = max(1, self.slots // len(sites))
        return [
            self.submit(stage, run_at_site, s.name, s.data, reading, threads, task, *arguments(s))
            for s in sites
        ]

    def as_completed(self, pending: Sequence[Future]) -> Iterator[Future]:
        return futures.as_completed(pending)

    def spread(self, stage: str, task: Callable[..., Any], calls: Iterable[tuple]) -> list[Future]:
        """Run task(*call) for each call, side by side."""
        return [self.submit(stage, task, *call) for call in calls]

    def faults(self, sites: Sequence[Site]) -> dict[str, str]:
        """Why any of the sites cannot be asked."""
        cure = "It is remote: connect to its Dask scheduler."
        return {site.name: cure for site in sites if site.data is None}

    def take(self, future: Future) -> Any:
        """The result of a future that is not needed again."""
        return future.result()

    def share(self, value: Any) -> Future:
        """Send a value that many tasks need once. Unlike a scatter, it survives a lost worker."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")  # advice not to repeat it
            return self.submit("share", _same, value)

    def gather(self, pending: Sequence[Future]) -> list[Any]:
        return [future.result() for future in pending]

    def reduce(self, stage: str, combine: Callable[..., Any], parts: Sequence[Any]) -> Future:
        """combine(*parts) as a tree, whose shape depends on the number of parts alone."""
        while True:
            groups = [parts[i : i + FAN_IN] for i in range(0, len(parts), FAN_IN)]
            parts = [self.submit(stage, combine, *group) for group in groups]
            if len(parts) == 1:
                return parts[0]


class ThreadRunner(Runner):
    def __init__(self, pool: futures.ThreadPoolExecutor, slots: int) -> None:
        self._pool, self.slots = pool, slots

    def submit(self, stage: str, task: Callable[..., Any], *args: Any) -> Future:
        # Tasks start in order, so a future that one waits for is already running.
        return self._pool.submit(lambda: task(*map(_resolved, args)))


class ClientRunner(Runner):
    def __init__(self, client: Any, watch: Watch) -> None:
        self.client, self._watch = client, watch
        self.slots = max(1, sum(w["nthreads"] for w in watch.roster.workers.values()))

    def submit(self, stage: str, task: Callable[..., Any], *args: Any) -> Future:
        return self._submit(stage, (task, *args), workers=self._watch.roster.for_computing())

    def spread(self, stage: str, task: Callable[..., Any], calls: Iterable[tuple]) -> list[Future]:
        roster = self._watch.roster
        if len(roster.fit) < 2 or roster.for_computing():
            return super().spread(stage, task, calls)
        # Dask would queue them all at the one worker that has their shared argument.
        threads = sorted((i, a) for a in roster.fit for i in range(roster.workers[a]["nthreads"]))
        return [
            self._submit(stage, (task, *call), preferred=[address])
            for call, (_, address) in zip(calls, cycle(threads))
        ]

    def faults(self, sites: Sequence[Site]) -> dict[str, str]:
        roster = self._watch.refresh()
        restarting = {s.name for s in sites if self._watch.expects(s.name)} - roster.holders.keys()
        found = {site.name: roster.fault(site) for site in sites if site.name not in restarting}
        return {name: fault for name, fault in found.items() if fault}

    def at_sites(
        self,
        stage: str,
        sites: Sequence[Site],
        reading: Reading,
        task: Callable[..., Any],
        arguments: Callable[[Site], tuple],
    ) -> list[Future]:
        roster, pending = self._watch.roster, []
        holders = {s.name: roster.holders.get(s.name, []) for s in sites}
        for site in sites:
            refuse_credentials(site.data)
            if site.data is None:
                for address in (self.client.scheduler.address, *holders[site.name]):
                    refuse_plain_text(address)
        threads = {address: worker["nthreads"] for address, worker in roster.workers.items()}
        spare = max(1, min([self.slots // len(sites), *threads.values()]))
        lazy = {site.name: site.data for site in sites if _is_lazy(site.data)}
        computed = dict(zip(lazy, self.client.compute(list(lazy.values())), strict=True))
        readers = roster.for_reading()
        for site in sites:
            data = absolute(site.data) if is_path(site.data) else computed.get(site.name, site.data)
            own = next((threads[address] for address in holders[site.name]), spare)
            call = (run_at_site, site.name, data, reading, own, task, *arguments(site))
            if holders[site.name] or data is None:
                pending.append(self._submit(stage, call, site=site))
            else:
                pending.append(self._submit(stage, call, workers=readers))
        return pending

    def as_completed(self, pending: Sequence[Future]) -> Iterator[Future]:
        from distributed import as_completed

        return iter(as_completed(pending, loop=self.client.loop))

    def gather(self, pending: Sequence[Future]) -> list[Any]:
        return list(self.client.gather(list(pending)))

    def take(self, future: Future) -> Any:
        try:
            with explained():
                return future.result()
        finally:
            future.release()  # else losing the worker would have the site answer again

    def _submit(
        self,
        stage: str,
        call: tuple,
        site: Site | None = None,
        workers: list[str] | None = None,
        preferred: list[str] | None = None,
    ) -> Future:
        future = self.client.submit(
            on_version,
            __version__,
            *call,
            # A fresh key: Dask would otherwise take equal calls for two sites to be one task.
            key=f"{stage}-{uuid.uuid4().hex}",
            # Resources bind a task even across a worker's restart; worker names do not.
            resources={site_resource(site.name): 1} if site else None,
            workers=workers or preferred,
            allow_other_workers=bool(preferred),
        )
        self._watch.add(future, site, workers)
        return future


def _same(value: Any) -> Any:
    return value


def _is_lazy(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__")


def _resolved(value: Any) -> Any:
    if isinstance(value, futures.Future):
        return value.result()
    return value.compute(scheduler="synchronous") if _is_lazy(value) else value


def current_client() -> Any:
    """The current Dask client or None, without the cost of importing Dask to learn that."""
    if "distributed" not in sys.modules:
        return None
    from distributed import Client

    try:
        return Client.current()
    except ValueError:
        return None


@contextmanager
def open_runner(timeout: float | None = None) -> Iterator[Runner]:
    """timeout: see `Watch`; by default the Dask setting dmc.timeout."""
    check_timeout(timeout)
    if client := current_client():
        with explained(), Watch(client, timeout) as watch:
            yield ClientRunner(client, watch)
        return
    slots = allowed_threads()
    with serial_blas():
        pool, interrupted = futures.ThreadPoolExecutor(slots), False
        try:
            yield ThreadRunner(pool, slots)
        except (KeyboardInterrupt, SystemExit):
            interrupted = True
            raise
        finally:
            pool.shutdown(wait=not interrupted, cancel_futures=True)
