"""The public range or levels of each column. They are declared, and never read off the records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.base import Family
from dmc_dask.families.tabular import Tabular
from dmc_dask.records.cells import level_name
from dmc_dask.records.declared import Column, declarations
from dmc_dask.records.schema import Schema, column_key


def checked_bounds(bounds: Any) -> Any:
    """The same bounds as plain floats."""
    if bounds is None:
        return None
    if isinstance(bounds, Mapping) and bounds:
        return {str(name): _pair(pair, 0) for name, pair in bounds.items()}
    return _pair(bounds, 1)


def checked_levels(levels: Any) -> dict[str, tuple[str, ...]] | None:
    """The same levels, spelled as the reader spells them."""
    if levels is None:
        return None
    lists = levels.values() if isinstance(levels, Mapping) else [None]
    if not all(isinstance(each, list | tuple | range) and each for each in lists):
        raise DmcError("levels must be {column: [level, ...]}, with at least one level for each.")
    named = {str(name): dict.fromkeys(map(level_name, each)) for name, each in levels.items()}
    return {name: tuple(each) for name, each in named.items()}


def public_levels(levels: Mapping[str, tuple[str, ...]] | None, schema: Schema) -> Schema:
    """The same columns, with no level whose name comes from a record."""
    given = {column_key(name): each for name, each in (levels or {}).items()}
    for name in schema.columns:
        if (name in schema.levels) != (column_key(name) in given):
            raise DmcError(
                f"With an epsilon, a category such as {name!r} needs both --categorical and its "
                f"public levels, as in --levels {name}=A:B:C, or a study that lists them."
            )
    return replace(schema, levels={name: given[column_key(name)] for name in schema.categorical})


def public_limits(
    bounds: Any, schema: Schema, family: Family, declared: tuple[Column, ...]
) -> np.ndarray:
    """The lows and highs of the numeric columns, (2, columns)."""
    ranges: dict[str, Any] = {}
    if isinstance(bounds, Mapping):
        ranges = {column_key(name): pair for name, pair in bounds.items()}
    elif bounds is not None:
        pairs = np.array(bounds).reshape(2, -1).T
        names = schema.numeric if len(pairs) == len(schema.numeric) else schema.columns
        if len(pairs) not in (1, len(names)):
            raise DmcError(f"There are bounds for {len(pairs)} columns, but {len(names)} columns.")
        ranges = dict(zip(map(column_key, names), cycle(pairs), strict=False))
    if isinstance(family, Tabular):
        ranges |= {name: (0, 1) for name, kind in family.types.items() if kind == "flag"}
        ranges |= family.ranges
    found = []
    for name, column in zip(schema.numeric, declarations(declared, schema.numeric), strict=True):
        own = column and ((0, 1) if column.type == "flag" else column.range)
        if (pair := ranges.get(column_key(name), own)) is None:
            raise DmcError(
                f"Column {name!r} has no bounds. Differential privacy needs bounds: the public "
                "range of the values, as in --bounds 0:100. They must not be read off the records."
            )
        found.append(pair)
    return np.array(found, float).reshape(-1, 2).T


def _pair(pair: Any, most_axes: int) -> tuple[Any, Any]:
    try:
        low, high = np.broadcast_arrays(*(np.array(end, float) for end in pair))
        valid = low.size and low.ndim <= most_axes
        valid = valid and ((low > -1e100) & (high - low > 1e-100) & (high < 1e100)).all()
    except (TypeError, ValueError, OverflowError):
        valid = False
    if not valid:
        raise DmcError(
            "bounds must be (low, high) or {column: (low, high)}, finite and with low below high."
        )
    return (tuple(low.tolist()), tuple(high.tolist())) if low.ndim else (float(low), float(high))
