"""Fills the templates. Every value is escaped, so users' names stay text."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from jinja2 import Environment, FileSystemBytecodeCache, PackageLoader, StrictUndefined

from dmc_dask import __version__

# Paul Tol's "muted" scheme, which is safe for colour-blind readers, and a grey.
COLOURS = (
    "#332288", "#CC6677", "#44AA99", "#DDCC77", "#88CCEE",
    "#882255", "#117733", "#999933", "#AA4499", "#777777",
)  # fmt: skip
MAX_ROWS = 200
_MAX_NAME = 100


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def number(value: float | None) -> str:
    if value is None or value != value:
        return "\N{EN DASH}"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 or share == 0 else f"{100 * share:.2g}%"


def size(n_bytes: float) -> str:
    for unit, scale in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if n_bytes >= scale:
            return f"{number(n_bytes / scale)} {unit}"
    return f"{n_bytes:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def clipped(name: Any, most: int = _MAX_NAME) -> str:
    text = str(name)
    return text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"


def listed(names: Sequence[Any], most: int = 5) -> str:
    words = [clipped(name) for name in names[:most]]
    if len(names) > most:
        words.append(f"{len(names) - most:,} more")
    return " and ".join([", ".join(words[:-1]), words[-1]]) if len(words) > 1 else "".join(words)


@cache
def _environment() -> Environment:
    # Compiling takes far longer than filling, so Jinja keeps the result in its own folder.
    environment = Environment(
        bytecode_cache=FileSystemBytecodeCache(pattern=f"dmc-{__version__}-%s.jinja"),
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for function in colour, number, percent, size, counted, clipped, listed:
        environment.filters[function.__name__] = function
    environment.filters["whole"] = "{:,.0f}".format
    environment.globals.update(version=__version__, max_rows=MAX_ROWS)
    return environment
