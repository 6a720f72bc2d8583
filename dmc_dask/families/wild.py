"""Wild rows: a few far from all others. Starts leave them out, or each would take a centre."""

import numpy as np

from dmc_dask.kernels.sorting import sorted_columns
from dmc_dask.records.blocks import Table

_FAR = 3  # times the distance from the middle within which nine records in ten lie
_COMPANY = 0.01  # the share of the records that makes a far group a cluster, from 5 to 50 of them


def scaled(values: np.ndarray) -> np.ndarray:
    """About the medians, in units that a few far values do not change; 0 where missing."""
    excerpt = sorted_columns(values[:: max(len(values) // 500, 1)])
    last = np.maximum(np.isfinite(excerpt).sum(axis=0) - 1, 0)
    marks = (np.outer([0.05, 0.5, 0.95], last)).round().astype(int)
    low, middle, high = np.take_along_axis(excerpt, marks, axis=0)
    points = values - middle
    points /= np.where(high > low, (high - low) / 3.3, np.inf)
    return np.nan_to_num(points, copy=False)


def tame_rows(values: np.ndarray) -> np.ndarray:
    """Which rows are not wild."""
    points = scaled(values)
    radii = np.sqrt(np.einsum("ij,ij->i", points, points))
    usual = np.quantile(radii, 0.9)
    tame = radii <= _FAR * usual
    if tame.all() or not usual:
        return np.ones(len(points), bool)
    far = points[~tame]
    squares = (far**2).sum(axis=1)
    near = squares[:, None] + squares - 2 * far @ far.T < usual**2
    tame[~tame] = near.sum(axis=1) >= np.clip(_COMPANY * len(points), 5, 50)
    return np.asarray(tame)


def without_wild(sample: Table, values: np.ndarray | None = None) -> Table:
    """values: to judge the rows by, if not their own."""
    tame = tame_rows(sample.values if values is None else values)
    return sample if tame.all() else sample[tame]
