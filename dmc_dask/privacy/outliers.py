"""Clipping a site's records under components that were fitted to those same records.

Fewer than `min_records` far records can stretch their group's fit until they look ordinary. So
the fit that judges them is made without the records that lie farthest out, as in the reweighted
minimum covariance determinant estimator (Rousseeuw and Van Driessen, 1999).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.kernels.sorting import sorted_columns
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.clipping import Radii
from dmc_dask.privacy.support import rows_of, with_rows
from dmc_dask.records.blocks import B, Block, Sequences, SparseRows, Table

# For each of the two fits: the largest share of a group that it goes without; the clipping factor
# below which a record is an outlier; and the size of a group at which that is halved, since a fit
# to the nearer half of a few records is much too narrow.
_PASSES = ((0.5, 0.2, 30), (0.2, 0.6, 20))


def clipping_factors(
    fit: Callable[[Block], Model], block: Block, groups: np.ndarray, min_records: int
) -> np.ndarray:
    """How much each record counts for its group: 1, less if it is far, and 0 for an outlier."""
    runs = np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])
    weights, features = block.record_weights(), _extremes(block)
    remoteness, factors = np.zeros(len(block)), np.ones(len(block))
    sizes = np.bincount(groups, weights)[groups]
    for run in runs if features.size else ():
        remoteness[run] = _robust_squares(features[run], _first_rows(block, run))
    for share, least, small in _PASSES:
        bar = least / (1 + (small / sizes) ** 2)
        for run in runs if remoteness.any() else ():
            # Leave out the most remote, as long as they are a minority too few to be a group.
            run = run[np.argsort(-remoteness[run], kind="stable")]
            run = run[factors[run] > 0]
            people = weights[run].cumsum() + 1e-6
            # Those that the last fit put beyond this one's bar may not widen it for each other.
            shares = np.where(factors[run] < bar[run], 0.5, share)
            factors[run[people < np.minimum(min_records, shares * weights[run].sum())]] = 0
        model = fit(block.reweighted(factors))
        scores, own = model.family.log_density(model.components, block), np.arange(len(block))
        radii = Radii.of(model, np.full(len(runs), np.inf))
        remoteness = (radii.levels(model, block) - scores)[groups, own]
        factors = radii.factors(model, block, scores)[groups, own]
        factors[~(factors >= bar)] = 0
        if not np.bincount(groups, factors).all():
            break
    return factors


def cropped(block: Block, min_records: int) -> Block:
    """No sequence may be more than twice as long as several others, or it would outweigh them."""
    if not isinstance(block, Sequences):
        return block
    return block.cropped(
        2 * int(_bounds(one_row_each(block).lengths[:, None], min_records, 0)[1, 0])
    )


def outlying(sample: Block, min_records: int) -> Callable[[Block], np.ndarray]:
    """A test of which records lie far out in some column, as under `min_records` of a sample do."""
    low, high = _bounds(_extremes(one_row_each(sample)), min_records)
    return lambda block: _outside(plain(_extremes(block)), low, high)


@kernel
def _outside(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    outside = np.empty(len(values), np.bool_)
    for i in range(len(values)):
        beyond = 0
        for j in range(len(low)):
            beyond += (values[i, j] < low[j]) | (values[i, j] > high[j])
        outside[i] = beyond > 0
    return outside


def winsorised(block: Block, least: int) -> tuple[Block, np.ndarray]:
    """With each cell held to its column's outlier bounds, and which columns that makes constant."""
    table, _ = rows_of(block)
    low, high = _bounds(_extremes(one_row_each(block)), least)
    d = table.values.shape[1]
    low, high = low[:d], high[len(high) - d :]
    return with_rows(block, replace(table, values=table.values.clip(low, high))), low == high


def _first_rows(block: Block, rows: np.ndarray) -> np.ndarray | slice:
    """Among some rows, the place of each person's first."""
    if block.weights is None or block.ids is None:
        return slice(None)
    return np.unique(block.ids[rows], return_index=True)[1]


def one_row_each(block: B) -> B:
    return block if block.weights is None else block[_first_rows(block, np.arange(len(block)))]


def _extremes(block: Block) -> np.ndarray:
    """Each record's numbers; for a sequence, its least in each column and then its greatest."""
    if isinstance(block, Table):
        return block.values
    if isinstance(block, SparseRows):
        return np.empty((len(block), 0))
    assert isinstance(block, Sequences)
    ends = (end.reduceat(block.steps.values, block.offsets[:-1]) for end in (np.fmin, np.fmax))
    return np.hstack(list(ends))


def _bounds(values: np.ndarray, least: int, reach: float = 3) -> np.ndarray:
    """Lows and highs, `reach` widths outside a range that fewer than `least` cannot stretch."""
    low, high = _ranked(values, lambda n: np.minimum(least - 1, n // 4).clip(0))
    return np.array([low - reach * (high - low), high + reach * (high - low)])


def _ranked(values: np.ndarray, rank: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Each column's value at rank(its number of values), counted from below and from above."""
    ordered = sorted_columns(values).T
    n = len(values) - np.isnan(ordered).sum(axis=1)
    return np.asarray(ordered[np.arange(len(ordered)), [rank(n), n - 1 - rank(n)]])


def _robust_squares(values: np.ndarray, usual: np.ndarray | slice) -> np.ndarray:
    """Squared distances from the medians of some rows, in their median deviations."""
    deviations = np.abs(values - _ranked(values[usual], lambda n: n // 2)[0])
    scales = _ranked(deviations[usual], lambda n: n // 2)[0]
    deviations = np.nan_to_num(deviations)
    scales = np.where(scales > 0, scales, deviations[usual].mean(axis=0) + 1e-300)
    return np.asarray((np.minimum(deviations / scales, 1e100) ** 2).sum(axis=1))
