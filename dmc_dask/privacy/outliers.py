"""Bounds beyond which lie only values too few to be released as a group."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from dmc_dask.kernels.jit import kernel


class Support(NamedTuple):
    """How many records must stand behind what a site releases."""

    records: int  # behind a component, and behind a column in it
    site: int  # holding a term, symbol or level at the site
    component: int  # holding it in a component


def outlier_bounds(
    values: np.ndarray, support: Support, least_width: Any = 0.0, reach: float = 3
) -> np.ndarray:
    """Bounds along axis 0 beyond which lie only values too few to be released as a group."""
    return bounds_and_medians(values, support.records, least_width, reach)[:2]


def bounds_and_medians(
    values: np.ndarray, least: int, least_width: Any, reach: float
) -> np.ndarray:
    """The low bound, the high bound and the median along axis 0. NaN plays no part.

    The bounds stand `reach` widths outside a range that fewer than `least` values cannot stretch.
    """
    columns = np.array(values.T, np.float64, order="C", ndmin=2)
    columns.sort()
    widths = np.zeros(len(columns)) + least_width
    return _of_sorted(columns, least, widths, float(reach)).reshape(3, *values.shape[1:])


@kernel
def _of_sorted(columns: np.ndarray, least: int, widths: np.ndarray, reach: float) -> np.ndarray:
    found = np.empty((3, len(columns)))
    for j in range(len(columns)):
        ordered, n = columns[j], columns.shape[1]
        while n > 1 and np.isnan(ordered[n - 1]):  # NaN sorts last
            n -= 1
        rank = max(min(least - 1, n // 4), 0)
        low, high = ordered[rank], ordered[n - 1 - rank]
        margin = reach * max(high - low, widths[j])
        low, high = low - margin, high + margin
        # In a small group, a few far values can be more than a quarter. The gap between them and
        # the rest gives them away, unless the rest are all equal, as in a column of flags.
        middle, first, last = ordered[(n - 1) // 2], 0, n - 1
        for _ in range(min(least - 1, n // 2) if rank < least - 1 else 0):
            below, above = middle - ordered[first], ordered[last] - middle
            if below > above:
                first += 1
            else:
                last -= 1
            radius = max(middle - ordered[first], ordered[last] - middle)
            margin = (3 + 250 / (last + 1 - first) ** 2) * max(radius, widths[j] / 2)
            if radius > 0 and max(below, above) > margin:
                low, high = max(low, middle - margin), min(high, middle + margin)
        found[0, j], found[1, j], found[2, j] = low, high, middle
    return found
