"""What people read in the terminal: results on stdout, progress on stderr."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from dmc_dask.report.words import counted, printable, trait_values

MAX_ROWS = 40
_LEGEND = """\
Stability: 1 if every restart found the cluster. Components: in the site's own model.
KL: how far the result lies from that model. Privacy: the more bits, the vaguer it is on a record.
"""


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
        numeric = all(row[i][:1] in "0123456789-<" for row in cells)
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


def show_run(summary: Mapping[str, Any]) -> None:
    sites = summary["sites"]
    clusters, n_sites = (
        counted(summary["n_components"], "cluster"),
        counted(len(sites) + len(summary.get("small_sites", ())), "site"),
    )
    say(f"\n{clusters} from {summary['records']:,} records at {n_sites}.\n")
    if curve := summary["criterion"]:
        least = min(point["bic"] for point in curve)
        rows = [(p["k"], f"{p['bic'] - least:,.0f}", "chosen" * (p["bic"] == least)) for p in curve]
        show_table("Choice of k (lower is better)", ["k", "Criterion above the best", ""], rows)
    show_table(
        "Clusters",
        ["Label", "Share", "Records, about", "Stability", "What sets it apart (overall value)"],
        map(_cluster_row, summary["clusters"]),
    )
    show_table(
        "Sites",
        ["Site", "Records", "Weight", "Components", "Sent", "KL", "Privacy, bits", "Main clusters"],
        map(_site_row, sites, sites.values()),
    )
    say(_LEGEND)
    if curve and summary["n_components"] == 1:
        say(
            "No split was worth its parameters. With few records for their columns, try "
            "--covariance diag, or give -k."
        )
    if extra := sum(site["round_bytes"] for site in sites.values()):
        say(f"Further rounds account for {extra / 1000:,.1f} kB of what was sent.")
    for note in summary["notes"]:
        say(f"Note: {note}")


def _cluster_row(cluster: Mapping[str, Any]) -> tuple:
    traits = ", ".join(map(_trait, cluster["traits"][:3]))
    share, stability = f"{cluster['weight']:.1%}", f"{cluster['stability']:.2f}"
    return cluster["label"], share, f"{cluster['records']:,}", stability, traits


def _site_row(name: str, site: Mapping[str, Any]) -> tuple:
    bits, shares = site["privacy"]["log_privacy_bits"], site["cluster_shares"]
    main = sorted(range(len(shares)), key=lambda j: -shares[j])[:3]
    return (
        name,
        f"{site['records']:,}",
        f"{site['weight']:.1%}",
        site["components"],
        f"{site['bytes_sent'] / 1000:,.1f} kB",
        f"{site['kl']:.2f}",
        "-" if bits is None else f"{bits:.1f}",
        ", ".join(f"#{j} {shares[j]:.0%}" for j in main if shares[j] >= 0.005),
    )


def _trait(trait: Mapping[str, Any]) -> str:
    return "{} {} ({})".format(trait["name"], *trait_values(trait))
