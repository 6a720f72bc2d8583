"""Where tasks run: on the current Dask client, or else on threads in this process."""

from __future__ import annotations

import sys
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from typing import Any

from dmc_dask.dataflow.sites import Site, is_path, run_at_site
from dmc_dask.errors import SiteError
from dmc_dask.io.atomic import absolute
from dmc_dask.io.reading import Reading
from dmc_dask.mixture.source import allowed_threads, serial_blas

FAN_IN = 8
Future = Any  # of Dask or of concurrent.futures; both have result()


def site_resource(name: str) -> str:
    return f"site:{name}"


class Runner(ABC):
    """Submits tasks. A future among a task's arguments reaches the task as its result."""

    slots: int  # how many tasks can run at once

    @abstractmethod
    def submit(self, stage: str, task: Callable[..., Any], *args: Any) -> Future:
        """Run a task anywhere. `stage` names it on the dashboard."""

    @abstractmethod
    def at_sites(
        self,
        stage: str,
        sites: Sequence[Site],
        reading: Reading,
        task: Callable[..., Any],
        arguments: Callable[[Site], tuple],
    ) -> list[Future]:
        """Run task(holding, *arguments(site)) where each site's records are."""

    @abstractmethod
    def as_completed(self, pending: Sequence[Future]) -> Iterator[Future]: ...

    def share(self, value: Any) -> Future:
        """Send a value that many tasks need once. Unlike a scatter, it survives a lost worker."""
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

    def at_sites(
        self,
        stage: str,
        sites: Sequence[Site],
        reading: Reading,
        task: Callable[..., Any],
        arguments: Callable[[Site], tuple],
    ) -> list[Future]:
        for site in sites:
            if site.data is None:
                raise SiteError(f"Site {site.name!r} is remote: connect to its Dask scheduler.")
        threads = max(1, self.slots // len(sites))
        return [
            self.submit(stage, run_at_site, s.name, s.data, reading, threads, task, *arguments(s))
            for s in sites
        ]

    def as_completed(self, pending: Sequence[Future]) -> Iterator[Future]:
        return futures.as_completed(pending)


class SerialRunner(ThreadRunner):
    """Runs each task at once on the calling thread, for a whole flow inside one task."""

    def __init__(self) -> None:
        self.slots = 1

    def submit(self, stage: str, task: Callable[..., Any], *args: Any) -> Future:
        done: futures.Future = futures.Future()
        done.set_result(task(*map(_resolved, args)))
        return done


class ClientRunner(Runner):
    def __init__(self, client: Any) -> None:
        self.client = client
        self.slots = max(1, sum(client.nthreads().values()))

    def submit(self, stage: str, task: Callable[..., Any], *args: Any, **options: Any) -> Future:
        # A fresh key: Dask would otherwise take equal calls for two sites to be one task.
        return self.client.submit(task, *args, key=f"{stage}-{uuid.uuid4().hex}", **options)

    def at_sites(
        self,
        stage: str,
        sites: Sequence[Site],
        reading: Reading,
        task: Callable[..., Any],
        arguments: Callable[[Site], tuple],
    ) -> list[Future]:
        workers = list(self.client.scheduler_info(n_workers=-1)["workers"].values())
        claims = Counter(resource for worker in workers for resource in worker["resources"])
        threads_at = {name: w["nthreads"] for w in workers for name in w["resources"]}
        spare = min(self.slots // len(sites), *(worker["nthreads"] for worker in workers), 64)
        for site in sites:
            _check_claims(site, claims[site_resource(site.name)])
        pending = []
        for site in sites:
            # Resources bind a task even across a worker's restart; worker names do not.
            resource = site_resource(site.name)
            where = {"resources": {resource: 1}} if claims[resource] else {}
            data = self.client.compute(site.data) if _is_lazy(site.data) else site.data
            data = absolute(data) if is_path(data) else data
            call = (site.name, data, reading, threads_at.get(resource, max(1, spare)), task)
            pending.append(self.submit(stage, run_at_site, *call, *arguments(site), **where))
        return pending

    def as_completed(self, pending: Sequence[Future]) -> Iterator[Future]:
        from distributed import as_completed

        return iter(as_completed(pending, loop=self.client.loop))

    def gather(self, pending: Sequence[Future]) -> list[Any]:
        return list(self.client.gather(list(pending)))


def _check_claims(site: Site, claims: int) -> None:
    if claims > 1:
        raise SiteError(f"{claims} workers claim site {site.name!r}. Stop all but one.")
    if not claims and site.data is None:
        raise SiteError(f"No worker holds site {site.name!r}. Start it with `dmc worker`.")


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
def open_runner() -> Iterator[Runner]:
    if client := current_client():
        yield ClientRunner(client)
        return
    slots = allowed_threads()
    with serial_blas():
        pool = futures.ThreadPoolExecutor(slots)
        try:
            yield ThreadRunner(pool, slots)
        finally:
            pool.shutdown(cancel_futures=True)
