"""How a run tells whoever is watching how far it is."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dmc_dask.dataflow.runner import Future, Runner

Listener = Callable[[str, int, int | None], None]  # stage, steps done, steps in all if known


class Progress:
    def __init__(self, listener: Listener | None = None) -> None:
        self.listener: Listener = listener or (lambda *_: None)
        self.seconds: dict[str, float] = {}

    @contextmanager
    def stage(self, name: str, total: int | None = None) -> Iterator[Callable[[], None]]:
        """Time a stage; yields a function to call after each of its steps."""
        start, done = time.perf_counter(), 0

        def step() -> None:
            nonlocal done
            done += 1
            self.listener(name, done, total)

        self.listener(name, 0, total)
        yield step
        self.listener(name, max(done, 1), max(done, 1))
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start

    def gather(self, name: str, runner: Runner, pending: Sequence[Future]) -> list[Any]:
        """The futures' results, in order; the first failure is raised as soon as it happens."""
        results = {}
        with self.stage(name, len(pending)) as step:
            for future in runner.as_completed(pending):
                results[future] = future.result()
                step()
        return [results[future] for future in pending]
