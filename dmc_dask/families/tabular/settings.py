"""Checking what the user says of the columns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.mixed import Mixed
from dmc_dask.families.mixed.family import column_name
from dmc_dask.families.tabular.columns import TRANSFORMS, TYPES


def normalised(categorical: Any, types: Any, transforms: Any, ranges: Any) -> dict[str, Any]:
    """In one spelling and order, so that sites which mean the same have the same family."""
    types, named = _by_column("types", types, TYPES), {*Mixed(categorical).categorical}
    if twice := [name for name in types if name in named and types[name] != "category"]:
        raise DmcError(f"Column {twice[0]!r} is given as categorical and as a {types[twice[0]]}.")
    transforms = _by_column("transforms", transforms, TRANSFORMS)
    for name, own in transforms.items():
        if own != "none" and (name in named or types.get(name, "number") != "number"):
            raise DmcError(f"Column {name!r} has a transform, so its type must be number.")
    return {
        "categorical": tuple(sorted(named | {n for n, t in types.items() if t == "category"})),
        "types": {name: own for name, own in types.items() if own != "category"},
        "transforms": transforms,
        "ranges": {name: _range(own) for name, own in _by_column("ranges", ranges).items()},
    }


def _by_column(setting: str, given: Any, allowed: Sequence[str] = ()) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise DmcError(f"{setting} must be a mapping from columns.")
    for value in given.values():
        if allowed and value not in allowed:
            raise DmcError(f"{setting} has {str(value)[:40]!r}. Choose from {', '.join(allowed)}.")
    return dict(
        sorted(
            ((column_name(name), value) for name, value in given.items()), key=lambda pair: pair[0]
        )
    )


def _range(given: Any) -> tuple[float, float]:
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        low = high = np.nan
    if not -np.inf < low < high < np.inf:
        raise DmcError("A range is two finite numbers, the lower one first.")
    return low, high
