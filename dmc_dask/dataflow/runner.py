"""Where tasks run: on the current Dask client, or else on threads in this process.

A site's worker runs its own site's requests and nothing else. All other tasks go to compute
workers or, if the cluster has only sites, to threads at the client.
"""

from __future__ import annotations

import sys
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from dmc_dask import __version__
from dmc_dask.coordinator.progress import Listener, Progress
from dmc_dask.coordinator.runner import Future, Runner, ThreadRunner, is_lazy
from dmc_dask.dataflow.access import check_timeout, refuse_plain_text
from dmc_dask.dataflow.watch import Stranded, Watch, computing, explained, on_version, site_resource
from dmc_dask.errors import SiteError
from dmc_dask.kernels.threads import allowed_threads, serial_blas

T = TypeVar("T")


class ClientRunner(Runner):
    def __init__(self, client: Any, watch: Watch, here: ThreadRunner) -> None:
        self.client, self._watch, self._here = client, watch, here
        self._choose_workers()

    def regroup(self) -> None:
        """Choose the compute workers anew. Futures made before must not be used afterwards."""
        self._watch.refresh()
        self._choose_workers()

    def _choose_workers(self) -> None:
        roster = self._watch.roster
        self._threads = {address: roster.workers[address]["nthreads"] for address in roster.compute}
        # With None, Dask may also use workers that join later.
        self._workers = roster.compute if len(roster.compute) < len(roster.workers) else None
        self._at_client = self._workers == []
        self.slots = self._here.slots if self._at_client else max(1, sum(self._threads.values()))

    @property
    def layout(self) -> tuple[str, ...]:
        """The compute workers. A future may be used again for as long as they stay the same."""
        return () if self._at_client else tuple(self._threads)

    def attempt(self, work: Callable[[], T]) -> T:
        while True:
            self.regroup()
            with suppress(Stranded), explained():
                return work()

    def submit(self, stage: str, task: Callable[..., Any], *args: Any) -> Future:
        if self._at_client:
            return self._here.submit(stage, task, *args)
        return self._submit(stage, (computing, task, *args), workers=self._workers)

    def spread(self, stage: str, task: Callable[..., Any], calls: Iterable[tuple]) -> list[Future]:
        if len(self._threads) < 2:
            return super().spread(stage, task, calls)
        # Dask would queue them all at the one worker that has their shared argument.
        return [self.on(place)(stage, task, *call) for place, call in enumerate(calls)]

    def over_lazy(
        self, stage: str, task: Callable[..., Any], calls: Sequence[tuple]
    ) -> Iterator[Future]:
        from dask import delayed

        if self._at_client:
            return super().over_lazy(stage, task, calls)
        # In one graph with its source, a chunk is freed as soon as it has been used.
        lazy = delayed(task, name=stage, pure=False)
        return iter(self._compute([lazy(*call) for call in calls]))

    def gather(self, pending: Sequence[Future]) -> list[Any]:
        return super().gather(pending) if self._at_client else self.client.gather(list(pending))

    # The caller's own sites

    def loaded(self, data: dict[str, Any]) -> dict[str, Any]:
        """With a future in place of each part of a Dask collection."""
        lazy = {name: part for name, part in data.items() if is_lazy(part) and not self._at_client}
        return data | dict(zip(lazy, self._compute(list(lazy.values())), strict=True))

    def near(self, site: str) -> Callable[..., Future]:
        """`submit`, on the worker that an embedded cluster has for the site, if it has one."""
        if self.embedded(site) is None:
            return self.submit
        return lambda stage, *call: self._submit(stage, call, site=site)

    def on(self, place: int) -> Callable[..., Future]:
        """`submit`, on the same compute worker for the same number."""
        threads = sorted((i, address) for address, n in self._threads.items() for i in range(n))
        one, loose = [threads[place % len(threads)][1]], not self._workers
        return lambda stage, *call: self._submit(stage, (computing, *call), None, one, loose)

    def threads(self, site: str, spare: int) -> int:
        return self._threads.get(self.embedded(site) or "", min([spare, *self._threads.values()]))

    def embedded(self, site: str) -> str | None:
        """The worker that an embedded cluster has for the site."""
        holders = self._watch.roster.holders.get(site, ())
        return next((address for address in holders if address in self._threads), None)

    # Remote sites

    def faults(self, sites: Sequence[str]) -> dict[str, str]:
        roster = self._watch.refresh() if sites else self._watch.roster
        restarting = set(filter(self._watch.expects, sites)) - roster.holders.keys()
        found = {site: roster.fault(site) for site in sites if site not in restarting}
        return {site: fault for site, fault in found.items() if fault}

    def ask(self, stage: str, site: str, task: Callable[..., Any], *args: Any) -> Future:
        for address in (self.client.scheduler.address, *self._watch.roster.holders.get(site, ())):
            refuse_plain_text(address)
        return self._submit(stage, (task, *args), site=site, remote=True)

    def take(self, future: Future, site: str) -> Any:
        """The result of a site's task, which is not needed again."""
        if isinstance(future, futures.Future):
            return future.result()
        try:
            with explained():
                patience = self._watch.silence
                while True:  # A worker may freeze between finishing a task and handing it over.
                    with suppress(TimeoutError):
                        return future.result(timeout=patience)
                    if cause := self._watch.silent(site):
                        raise SiteError(cause)
                    patience *= 2
        finally:
            future.release()  # Else losing the worker would have the site answer again.

    def _compute(self, collections: list[Any]) -> list[Future]:
        pending = self.client.compute(collections, workers=self._workers) if collections else []
        for future in pending:
            self._watch.add(future, None, self._workers)
        return list(pending)

    def _submit(
        self,
        stage: str,
        call: tuple,
        site: str | None = None,
        workers: list[str] | None = None,
        loose: bool = False,
        remote: bool = False,
    ) -> Future:
        with sent_once():
            future = self.client.submit(
                partial(on_version, __version__),
                *call,
                # A fresh key: Dask would otherwise take equal calls for two sites to be one task.
                key=f"{stage}-{uuid.uuid4().hex}",
                # Resources bind a task even across a worker's restart; worker names do not.
                resources={site_resource(site): 1} if site else None,
                workers=workers,
                allow_other_workers=loose,
            )
        self._watch.add(future, site if remote else None, None if loose else workers)
        return future


@contextmanager
def sent_once() -> Iterator[None]:
    """Without Dask's advice to scatter a large value, which a model used once cannot gain by."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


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
    slots, interrupted = allowed_threads(), False
    pool = futures.ThreadPoolExecutor(slots, "dmc-task")
    try:
        with serial_blas():
            if client := current_client():
                with explained(), Watch(client, timeout) as watch:
                    yield ClientRunner(client, watch, ThreadRunner(pool, slots))
            else:
                yield ThreadRunner(pool, slots)
    except (KeyboardInterrupt, SystemExit):
        interrupted = True
        raise
    finally:
        pool.shutdown(wait=not interrupted, cancel_futures=True)


@contextmanager
def session(
    title: str, listener: Listener | None = None, timeout: float | None = None
) -> Iterator[tuple[Runner, Progress]]:
    """A runner, and progress that shows on the dashboard of the current client, if there is one."""
    progress = Progress(listener)
    with open_runner(timeout) as runner:
        if isinstance(runner, ClientRunner):
            from dmc_dask.dataflow.dashboard import publishing

            with publishing(runner.client, progress.board), progress.board.running(title):
                yield runner, progress
        else:
            yield runner, progress
