"""Fills the templates. Every value is escaped, so users' names stay text."""

from __future__ import annotations

from functools import cache
from typing import Any

from jinja2 import Environment, FileSystemBytecodeCache, PackageLoader, StrictUndefined

from dmc_dask import __version__
from dmc_dask.report.plots import colour
from dmc_dask.report.words import clipped, counted, listed, number, percent, size, trait_values

MAX_ROWS = 200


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
    for function in colour, number, percent, size, counted, clipped, listed, trait_values:
        environment.filters[function.__name__] = function
    environment.filters["whole"] = "{:,.0f}".format
    environment.globals.update(version=__version__, max_rows=MAX_ROWS)
    return environment
