"""Fills the templates. Every value is escaped, so users' names stay text."""

from __future__ import annotations

from functools import cache
from typing import Any

from jinja2 import Environment, FileSystemBytecodeCache, PackageLoader, StrictUndefined

from dmc_dask import __version__
from dmc_dask.report import words
from dmc_dask.report.plots import colour

MAX_ROWS = 200
_WORDS = (
    "clipped",
    "counted",
    "fixed",
    "listed",
    "number",
    "percent",
    "size",
    "trait_values",
    "whole",
)


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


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
    environment.filters["colour"] = colour
    for name in _WORDS:
        environment.filters[name] = getattr(words, name)
    environment.globals.update(version=__version__, max_rows=MAX_ROWS)
    return environment
