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
_TILTS = 8  # steps of Newton's method


def knots_of(steps: int, count: bool) -> np.ndarray:
    """The values, from 0 to `steps`, that have cells. A count's lie closer where they are small."""
    spaced = np.geomspace if count and steps >= _MOST_CELLS else np.linspace
    return np.unique(np.r_[0, spaced(1, max(steps, 1), _MOST_CELLS - 1).round()]).astype(int)


def rounding(knots: np.ndarray) -> np.ndarray:
    """(values, cells): the chances that a value joins the knots beside it, which keep its mean."""
    values = np.arange(knots[-1] + 1)
    return np.column_stack([np.interp(values, knots, own) for own in np.eye(len(knots))])


def rounded(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Each value's cell, drawn by those chances; -1 for a negative value, which is a gap."""
    places = np.interp(values, knots, np.arange(len(knots)), left=-1)
    return np.floor(places + np.random.default_rng().random(len(values), np.float32)).astype(int)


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
    shares: np.ndarray,
    averages: np.ndarray,
    errors: np.ndarray,
    weights: np.ndarray,
    knots: np.ndarray | None,
) -> np.ndarray:
    """New shares, from each component's noisy sums for one record and their error.

    knots: the cells' values, unless they are levels.
    """
    size = shares.shape[1]
    stretch = np.sqrt((size - 1) / size)
    found = 1 / size + (averages - averages.mean(axis=1, keepdims=True)) * stretch
    errors, overall = errors * stretch**2, weights @ shares
    # Changes that the noise may have made are followed only in part.
    likely = _LIKELY_CHANGE**2 * (shares * (1 - shares) + overall * (1 - overall)) / 2 + 1e-12
    moved = shares + (found - shares) * likely / (likely + errors**2)
    # A share below its error is not known to be zero, and a zero would stay one.
    raised = np.maximum(moved, np.minimum(errors, overall) / 4 + 1e-6)
    raised /= raised.sum(axis=1, keepdims=True)
    if knots is not None:
        # That adds mass to a count's empty tail, so tilt the shares back to the mean they had.
        wanted = moved @ knots + (1 - moved.sum(axis=1)) * (shares @ knots)
        mean = raised @ knots
        wanted = wanted.clip(mean / size, knots[-1] - (knots[-1] - mean) / size)
        for _ in range(_TILTS):
            offsets = knots - (raised @ knots)[:, None]
            slopes = (wanted - raised @ knots) / (raised * offsets**2).sum(axis=1)
            raised *= np.exp(np.minimum(slopes[:, None] * offsets, 1))
            raised /= raised.sum(axis=1, keepdims=True)
    return np.asarray(raised)


def parted(
    columns: Sequence[np.ndarray], n_pairs: int, rng: np.random.Generator
) -> list[np.ndarray]:
    moved = [shares.copy() for shares in columns]
    for shares in moved:
        tilts = rng.normal(0, _TILT, (n_pairs, shares.shape[1]))
        shares[: 2 * n_pairs] *= np.exp(np.r_[tilts, -tilts])
        shares /= shares.sum(axis=1, keepdims=True)
    return moved
