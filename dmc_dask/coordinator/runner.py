"""Where the coordinator's own tasks run: here, or on threads. `dataflow` adds Dask clusters."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from queue import SimpleQueue
from typing import Any, TypeVar

FAN_IN = 8
Future = Any  # of Dask or of concurrent.futures
T = TypeVar("T")


class Runner:
    """Submits tasks. A future among a task's arguments reaches the task as its result.

    This one runs each at once on the calling thread, which suits a whole flow inside one task.
    """

    slots = 1  # how many tasks can run at once

    def submit(self, stage: str, task: Callable[..., Any], *args: Any) -> Future:
        """`stage` names the task on the dashboard."""
        done: futures.Future = futures.Future()
        done.set_result(task(*map(_resolved, args)))
        return done

    def spread(self, stage: str, task: Callable[..., Any], calls: Iterable[tuple]) -> list[Future]:
        """Run task(*call) for each call, side by side."""
        return [self.submit(stage, task, *call) for call in calls]

    def map(self, stage: str, task: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """The results of task(item), which run side by side. The task travels only once."""
        shared = self.share(task)
        return self.gather(self.spread(stage, operator.call, [(shared, item) for item in items]))

    def over_lazy(
        self, stage: str, task: Callable[..., Any], calls: Sequence[tuple]
    ) -> Iterator[Future]:
        """The same, where the calls hold parts of a Dask collection."""
        return (self.submit(stage, task, *call) for call in calls)

    def attempt(self, work: Callable[[], T]) -> T:
        """Do work that submits tasks, and again if all the workers for them have left."""
        return work()

    def as_completed(self, pending: Sequence[Future]) -> Iterator[Future]:
        done: SimpleQueue[Future] = SimpleQueue()
        for future in pending:
            future.add_done_callback(done.put)
        return (done.get() for _ in pending)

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


def is_lazy(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__")


def _same(value: Any) -> Any:
    return value


def _resolved(value: Any) -> Any:
    if isinstance(value, futures.Future):
        return value.result()
    return value.compute(scheduler="synchronous") if is_lazy(value) else value
