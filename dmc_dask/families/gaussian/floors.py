"""The least variance of each column, in its own units.

A component that settles on a rounded or often repeated value would have a likelihood without
bound. The floor spreads such a value over the interval that it plausibly stands for.
"""

from dataclasses import replace

import numpy as np

from dmc_dask.families.gaussian.parameters import GaussianComponents
from dmc_dask.kernels.hashing import hash_rows
from dmc_dask.kernels.sorting import sorted_columns
from dmc_dask.records.blocks import BLOCK_CELLS

_COMMON = 0.05  # the share of a column from which one value counts as often repeated


def column_floors(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's floor, and whether the column is constant."""
    enough = np.clip(BLOCK_CELLS // max(values.shape[1], 1), 1000, 4000)  # records to judge by
    distinct = values[:: max(1, len(values) // enough)]
    if values.shape[1] > 1:  # copies of one whole record say nothing about any column
        distinct = distinct[np.unique(hash_rows(distinct), return_index=True)[1]]
    low, high = np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)
    columns = sorted_columns(distinct).T
    floors = np.array([_floor(column[~np.isnan(column)]) for column in columns])
    # Any floor will do for a column that is constant, or so nearly that the excerpt is.
    widths = np.where(high > low, high - low, _token_width(high))
    return np.where(floors > 0, floors, widths**2 / 12), high == low


def alike_where_constant(components: GaussianComponents) -> GaussianComponents:
    """Components that agree exactly in each column that has one value at all sites.

    Else their noise in it would decide the label of a record with another value.
    """
    constant = components.constant > 0.999
    if not constant.any():
        return components
    means, floor = components.means, components.floor
    centre = means.mean(axis=0)
    spread = ((means - centre) ** 2 + components.variances).max(axis=0)
    idle = constant & (spread < 10 * _token_width(centre) ** 2)
    least = np.diag(floor) if components.correlated else floor
    covariances = np.where(components.crossed(idle[None]), least, components.covariances)
    return replace(components, means=np.where(idle, centre, means), covariances=covariances)


def _token_width(values: np.ndarray) -> np.ndarray:
    return 1e-3 * np.fmax(np.abs(values), 1)


def _floor(ordered: np.ndarray) -> float:
    steps = np.diff(ordered)
    ends = np.flatnonzero(steps)
    if not len(ends):
        return 0.0
    gaps = np.sort(steps[ends])
    # The typical gap times their number is the clusters' width, without the space between them.
    floor = (1e-3 * gaps[len(gaps) // 2] * len(gaps)) ** 2
    if len(ends) + 1 == len(ordered):
        return float(floor)
    resolution = gaps[0] if len(ends) < 0.8 * len(ordered) else 0.0
    floor = max(floor, resolution**2 / 12)
    bounds = np.concatenate([[-1], ends, [len(ordered) - 1]])
    copies = np.diff(bounds)
    most = copies.max()
    if most >= max(_COMMON * len(ordered), 10):
        distances = np.sort(np.abs(ordered - ordered[bounds[copies.argmax() + 1]]))[most:]
        # In a small sample the farther mark may lie in another cluster, so the nearer bounds it.
        near, far = distances[min(most, len(distances)) // np.array([4, 2])]
        reach = min(far, 3 * near)
        floor += min((reach - resolution) ** 2 / 3, ordered.var() / 2)
    return float(floor)
