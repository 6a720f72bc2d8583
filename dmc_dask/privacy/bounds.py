"""The public range of each column. It is declared, and never read off the records."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.records.schema import Schema, positions


def checked_bounds(bounds: Any) -> Any:
    """The same bounds as plain floats."""
    if bounds is None:
        return None
    if isinstance(bounds, Mapping) and bounds:
        return {str(name): _pair(pair, 0) for name, pair in bounds.items()}
    return _pair(bounds, 1)


def column_bounds(bounds: Any, schema: Schema) -> np.ndarray:
    """The lows and highs, (2, columns), in the schema's order."""
    width = len(schema.columns)
    if isinstance(bounds, Mapping):
        found = positions(schema.columns, list(bounds))
        if (found < 0).any():
            lacking = schema.columns[found.argmin()]
            raise DmcError(f"Column {lacking!r} has no bounds. Give them, or ignore the column.")
        return np.array(list(bounds.values()))[found].T
    limits = np.array(bounds).reshape(2, -1)
    if limits.shape[1] not in (1, width):
        raise DmcError(f"There are bounds for {limits.shape[1]} columns, but {width} columns.")
    return np.broadcast_to(limits, (2, width))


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
