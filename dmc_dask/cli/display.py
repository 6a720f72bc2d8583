"""What people read in the terminal: results on stdout, progress on stderr."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dmc_dask.report.words import counted as counted
from dmc_dask.report.words import printable

MAX_ROWS = 40


def say(text: str, stderr: bool = False) -> None:
    lines = map(printable, text.split("\n"))
    print(*lines, sep="\n", file=sys.stderr if stderr else sys.stdout, flush=True)


def _console(stderr: bool = False) -> Any:
    from rich.console import Console

    # Without markup, a column named "[red]" stays text.
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = max(console.width, 120)
    return console


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Columns whose cells all start with a digit or a sign are aligned to the right."""
    from rich import box
    from rich.table import Table

    cells = [[printable(cell) for cell in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for i, name in enumerate(header):
        numeric = all(row[i][:1] in "0123456789-+<>≈\N{EN DASH}" for row in cells)
        table.add_column(printable(name), justify="right" if numeric else "left", overflow="fold")
    for row in cells[:MAX_ROWS]:
        table.add_row(*row)
    console = _console()
    console.print(printable(title), style="bold")
    console.print(table)
    say(f" and {len(cells) - MAX_ROWS:,} more\n" if len(cells) > MAX_ROWS else "")


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int | None], None]]:
    """A listener that draws a bar per stage; in a log, a line per stage."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    stderr, tasks = _console(stderr=True), {}
    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    with Progress(*columns, console=stderr, disable=not stderr.is_terminal) as bars:

        def listen(stage: str, done: int, total: int | None) -> None:
            kind = re.sub(r"\d+", "", stage)  # Rounds share one bar, and one line of a log.
            if kind not in tasks:
                tasks[kind] = bars.add_task(stage, total=total)
                if not stderr.is_terminal:
                    stderr.print(f"{stage} ...")
            elif not done:
                bars.reset(tasks[kind], total=total)
            bars.update(tasks[kind], description=stage, completed=done, total=total)

        yield listen


@contextmanager
def announce_compilation() -> Iterator[None]:
    """Say why the first run after installing is slow."""
    from numba.core.event import Listener, install_listener

    class Announcer(Listener):
        announced = False

        def on_start(self, event: Any) -> None:
            if not self.announced:
                self.announced = True
                say("Compiling kernels for this processor; later runs skip this.", stderr=True)

        def on_end(self, event: Any) -> None:
            pass

    with install_listener("numba:compile", Announcer()):
        yield
