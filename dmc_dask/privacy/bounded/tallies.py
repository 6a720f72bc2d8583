"""Bounded sums of a table's categories, flags, ordinals and counts.

A column's values fall into a few cells. A record adds the corner of a simplex that stands for its
cell, which sets the cells farther apart, for the same length, than a single 1 among zeros does.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

_LIKELY_CHANGE = 0.3  # of a cell's share in one step, in deviations of one record
_TILT = 0.5  # the deviation of the log odds by which two halves of a component start apart
_MOST_CELLS = 12


def cells_of(steps: int, count: bool) -> np.ndarray:
    """The cell of each value from 0 to `steps`. A count's small values have cells of their own."""
    values = np.arange(steps + 1)
    if steps < _MOST_CELLS:
        return values
    places = np.log1p(values) / np.log1p(steps + 1) if count else values / (steps + 1)
    return np.unique((places * _MOST_CELLS).astype(int), return_inverse=True)[1]


def sums(shares: np.ndarray, cells: np.ndarray, groups: np.ndarray, unit: float) -> np.ndarray:
    """One column's. shares: (components, cells), from which a missing cell, -1, is drawn."""
    (k, size), gaps, cells = shares.shape, np.flatnonzero(cells < 0), cells.copy()
    if len(gaps):
        drawn = np.random.default_rng().random((len(gaps), 1))
        cells[gaps] = (shares.cumsum(axis=1)[groups[gaps], :-1] < drawn).sum(axis=1)
    held = np.bincount(groups * size + cells, minlength=k * size).reshape(k, size)
    step = int(unit / np.sqrt(max(size * (size - 1), 1)))
    return np.asarray((size * held - held.sum(axis=1, keepdims=True)) * step)


def update(
    shares: np.ndarray, averages: np.ndarray, errors: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """New shares, from each component's noisy sums for one record and their error."""
    size = shares.shape[1]
    stretch = np.sqrt((size - 1) / size)
    found = 1 / size + (averages - averages.mean(axis=1, keepdims=True)) * stretch
    errors, overall = errors * stretch**2, weights @ shares
    # Changes that the noise may have made are followed only in part.
    likely = _LIKELY_CHANGE**2 * (shares * (1 - shares) + overall * (1 - overall)) / 2 + 1e-12
    moved = shares + (found - shares) * likely / (likely + errors**2)
    # A share below its error is not known to be zero, and a zero would stay one.
    moved = np.maximum(moved, np.minimum(errors, overall) / 4 + 1e-6)
    return np.asarray(moved / moved.sum(axis=1, keepdims=True))


def parted(
    columns: Sequence[np.ndarray], n_pairs: int, rng: np.random.Generator
) -> list[np.ndarray]:
    moved = [shares.copy() for shares in columns]
    for shares in moved:
        tilts = rng.normal(0, _TILT, (n_pairs, shares.shape[1]))
        shares[: 2 * n_pairs] *= np.exp(np.r_[tilts, -tilts])
        shares /= shares.sum(axis=1, keepdims=True)
    return moved
