"""Flags, ordinals and counts, which share one distribution.

With v the number of steps above the column's lowest value,

    log p(v) = a v + b log(1 + v) + c [v = 0] + a constant.

For two values that is any Bernoulli distribution. For more it is a discrete gamma distribution with
a free share of zeros, so it can be narrower or wider than Poisson's. It is an exponential family:
the sums of the three features are its statistics, and the fitted mean is the records' own.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from dmc_dask.families.tabular.coding import Coding
from dmc_dask.kernels.jit import kernel, plain

N_FEATURES = 3
_UNSEEN = 1e-4  # the probability spread evenly over a column, so that no value is impossible
# The prior precisions of a, b and c. They matter where a few records fit no finite exponents.
_PRECISIONS = (1e-4, 1 / 20**2, 1 / 5**2)


@lru_cache(maxsize=16)
def features(coding: Coding) -> np.ndarray:
    """(places, 3). A column of two or three values has only one or two, since more add nothing."""
    v, steps = coding.values, coding.steps.repeat(coding.steps + 1)
    return np.column_stack([v, np.log1p(v), v == 0]) * (steps[:, None] > np.arange(N_FEATURES))


def probabilities(coding: Coding, exponents: np.ndarray) -> np.ndarray:
    """(components, places), from exponents of (components, discrete columns, 3)."""
    starts, sizes = coding.bounds[:-1], coding.steps + 1
    logs = np.einsum("kpf,pf->kp", exponents.repeat(sizes, axis=1), features(coding))
    chances = np.exp(logs - np.maximum.reduceat(logs, starts, axis=1).repeat(sizes, axis=1))
    return np.asarray(chances / np.add.reduceat(chances, starts, axis=1).repeat(sizes, axis=1))


def log_probabilities(coding: Coding, chances: np.ndarray) -> np.ndarray:
    even = 1 / (coding.steps + 1).repeat(coding.steps + 1)
    return np.asarray(np.log((1 - _UNSEEN) * chances + _UNSEEN * even))


def summed(coding: Coding, by_place: np.ndarray, of: np.ndarray) -> np.ndarray:
    """(components, discrete columns, f): the sums of `of`, (places, f), with these weights."""
    return np.add.reduceat(by_place[:, :, None] * of, coding.bounds[:-1], axis=1)


def fit(coding: Coding, start: np.ndarray, counts: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """The exponents for these sums of features.

    Each component borrows half a record from all, so that no value that occurs is ruled out.
    """
    sizes = counts + 0.5
    targets = (sums + 0.5 * sums.sum(axis=0) / counts.sum()) / sizes[:, None, None]
    targets[:, :, 0] = targets[:, :, 0].clip(1e-5, coding.steps - 1e-5)
    targets *= coding.steps[:, None] > np.arange(N_FEATURES)
    exponents = np.array(start, order="C")
    _fit_all(exponents, plain(targets), 1 / sizes, plain(features(coding)), coding.bounds)
    return exponents


@kernel
def _fit_all(
    exponents: np.ndarray,
    targets: np.ndarray,
    doubts: np.ndarray,
    table: np.ndarray,
    at: np.ndarray,
) -> None:
    """Newton's method in place, with a step that is halved until it gains."""
    slope, curve, tried, step = np.empty(3), np.empty((3, 3)), np.empty(3), np.empty(3)
    for c in range(len(exponents)):
        for j in range(len(at) - 1):
            own, target, rows = exponents[c, j], targets[c, j], table[at[j] : at[j + 1]]
            if len(rows) == 2:
                own[0], own[1], own[2] = np.log(target[0] / (1 - target[0])), 0.0, 0.0
                continue
            loss = _loss(own, target, doubts[c], rows, slope, curve)
            for _ in range(60):
                if _solve(curve, slope, step) < 1e-12:
                    break
                length, reached = 1.0, np.inf
                while not reached < loss and length > 1e-12:
                    for f in range(3):
                        tried[f] = own[f] - length * step[f]
                    reached, length = (
                        _loss(tried, target, doubts[c], rows, slope, curve),
                        length / 4,
                    )
                if not reached < loss:
                    break
                own[0], own[1], own[2], loss = tried[0], tried[1], tried[2], reached


@kernel
def _loss(
    own: np.ndarray,
    target: np.ndarray,
    doubt: float,
    rows: np.ndarray,
    slope: np.ndarray,
    curve: np.ndarray,
) -> float:
    """The penalised negative log-likelihood of one record; it also sets the derivatives."""
    top, mass = -np.inf, 0.0
    for row in rows:
        top = max(top, own[0] * row[0] + own[1] * row[1] + own[2] * row[2])
    slope[:], curve[:] = 0.0, 0.0
    for row in rows:
        below = own[0] * row[0] + own[1] * row[1] + own[2] * row[2] - top
        if below > -30:
            chance = np.exp(below)
            mass += chance
            for f in range(3):
                slope[f] += chance * row[f]
                for g in range(3):
                    curve[f, g] += chance * row[f] * row[g]
    loss = top + np.log(mass)
    for f in range(3):
        for g in range(3):
            curve[f, g] = curve[f, g] / mass - slope[f] * slope[g] / mass**2
    for f in range(3):
        precision = _PRECISIONS[f] * doubt + 1e-10
        loss += own[f] * (precision * own[f] / 2 - target[f])
        slope[f] = slope[f] / mass - target[f] + precision * own[f]
        curve[f, f] += precision
    return float(loss)


@kernel
def _solve(curve: np.ndarray, slope: np.ndarray, step: np.ndarray) -> float:
    """Newton's step by elimination, which spoils the other two arrays; returns twice its gain."""
    gain = 0.0
    for f in range(3):
        gain += slope[f] ** 2 / curve[f, f]
        for g in range(f + 1, 3):
            factor = curve[g, f] / curve[f, f]
            slope[g] -= factor * slope[f]
            for h in range(3):
                curve[g, h] -= factor * curve[f, h]
    for f in range(2, -1, -1):
        step[f] = slope[f]
        for g in range(f + 1, 3):
            step[f] -= curve[f, g] * step[g]
        step[f] /= curve[f, f]
    return gain
