"""How a run tells whoever is watching how far it is."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from dmc_dask.dataflow.board import Board
from dmc_dask.dataflow.runner import Future, Runner, current_client

Listener = Callable[[str, int, int | None], None]  # stage, steps done, steps in all if known


class Progress:
    def __init__(self, listener: Listener | None = None) -> None:
        self.listener: Listener = listener or (lambda *_: None)
        self.seconds: dict[str, float] = {}
        self.board = Board()

    @contextmanager
    def on_dashboard(self, title: str) -> Iterator[Self]:
        """Show what happens meanwhile on the dashboard of the current client, if there is one."""
        if not (client := current_client()):
            yield self
            return
        from dmc_dask.dataflow.dashboard import publishing

        start, state = time.perf_counter(), "failed"
        self.board.show(title=title, state="running")
        with publishing(client, self.board):
            try:
                yield self
                state = "finished"
            finally:
                self.board.show(state=state, seconds=time.perf_counter() - start)

    @contextmanager
    def stage(self, name: str, total: int | None = None) -> Iterator[Callable[[], None]]:
        """Time a stage; yields a function to call after each of its steps."""
        start, done = time.perf_counter(), 0

        def step() -> None:
            nonlocal done
            done += 1
            self._tell(name, done, total)

        self._tell(name, 0, total)
        yield step
        self._tell(name, max(done, 1), max(done, 1))
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start

    def gather(self, name: str, runner: Runner, pending: Sequence[Future]) -> list[Any]:
        """The futures' results, in order; the first failure is raised as soon as it happens."""
        results = {}
        with self.stage(name, len(pending)) as step:
            for future in runner.as_completed(pending):
                results[future] = future.result()
                step()
        return [results[future] for future in pending]

    def _tell(self, stage: str, done: int, total: int | None) -> None:
        self.listener(stage, done, total)
        self.board.show(stage=stage, done=done, total=total)
