"""Bounded sums of a table's continuous columns.

A record's deviation is whitened by its component, which is already private, and clipped to a
ball. The noise is then small beside the component's own spread, however wide the bounds are.
With u the deviation in radii, a record adds (b u, c u u'), whose length is at most
sqrt(b^2 + c^2) <= 1, times the unit that these columns are given.
"""

from __future__ import annotations

import numpy as np

from dmc_dask.families.gaussian.parameters import (
    GaussianComponents,
    diagonal,
    per_component,
    squares,
)
from dmc_dask.records.blocks import BLOCK_CELLS

_B, _C = 0.55, 0.83
_LIKELY_CHANGE = 0.3  # of a whitened variance in one step
_LIKELY_APART = 2.0  # how far a component's whitened covariance may lie from that of all


def sums(gaussian: GaussianComponents, j: int, values: np.ndarray, unit: float) -> np.ndarray:
    """Of records in component j, each of which adds whole numbers of length `unit` or less."""
    grid, inverse = int(np.sqrt(_C * unit)), gaussian.inverse_roots[j]  # whole steps to a radius
    with np.errstate(all="ignore"):
        deviations = _completed(gaussian, j, values)
        z = deviations @ inverse.T if gaussian.correlated else deviations * inverse
        z = np.nan_to_num(z).clip(-1e100, 1e100)
    # Rounding toward zero, from just inside the ball, cannot leave the ball.
    lengths = np.maximum(np.linalg.norm(z, axis=1, keepdims=True), _radius(z.shape[1])) * (1 + 1e-9)
    u = np.trunc(z / lengths * grid)
    second = u.T @ u if gaussian.correlated else (u * u).sum(axis=0)
    return np.concatenate([u.sum(axis=0) * int(_B * unit / grid), second.ravel()])


def update(
    gaussian: GaussianComponents, averages: np.ndarray, errors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Means and covariances, from each component's noisy sums for one record and their error."""
    (k, d), correlated, roots = gaussian.means.shape, gaussian.correlated, gaussian.roots
    radius = _radius(d)
    first, second = averages[:, :d] * radius / _B, averages[:, d:] * radius**2 / _C
    # Shifts that the noise may have made are followed only in part.
    first /= 1 + (errors * radius / _B) ** 2
    first /= np.maximum(np.linalg.norm(first, axis=1, keepdims=True) / radius, 1)
    errors = errors * radius**2 / _C
    if not correlated:
        spreads = _believed((second - first**2) / _kept_variance(d), errors, radius)
        return gaussian.means + roots * first, _toward_shared(roots**2 * spreads, errors)
    second = second.reshape(k, d, d)
    spreads, axes = np.linalg.eigh((second + second.mT) / 2 - squares(first, True))
    errors = errors * np.sqrt(d / 2)
    spreads = _believed(spreads / _kept_variance(d), errors, radius)
    means, factors = gaussian.means + (roots @ first[:, :, None])[:, :, 0], roots @ axes
    return means, _toward_shared(factors * spreads[:, None, :] @ factors.mT, errors)


def within(
    means: np.ndarray, covariances: np.ndarray, limits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """No distribution within the bounds has a deviation of more than half their width."""
    factors = np.minimum((limits[1] - limits[0]) / 2 / np.sqrt(diagonal(covariances)), 1)
    return means.clip(*limits), covariances * squares(factors, covariances.ndim == 3)


def half_offsets(
    gaussian: GaussianComponents, widths: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """To the mean of one half, cut across the widest direction in parts of the columns' ranges."""
    if gaussian.correlated:
        spreads, axes = np.linalg.eigh(gaussian.covariances / np.outer(widths, widths))
        offsets = axes[:, :, -1] * np.sqrt(spreads[:, -1:]) * widths
    else:  # with no axis known, a random one that favours the wide columns
        axes = rng.normal(size=gaussian.means.shape) * gaussian.covariances / widths**2
        offsets = axes / np.linalg.norm(axes, axis=1, keepdims=True) * gaussian.roots
    return np.asarray(offsets * np.sqrt(2 / np.pi))


def least_count(d: int, noise: float) -> float:
    return float(4 * noise * _radius(d) / _B * np.sqrt(d))


def _radius(d: int) -> float:
    """Two deviations above the mean squared length: clipping more costs less than more noise."""
    return float(np.sqrt(d + 2 * np.sqrt(2 * d)))


def _kept_variance(d: int) -> float:
    """The part of a standard normal's variance that clipping leaves."""
    from scipy.special import chdtr

    squared = _radius(d) ** 2
    return float(chdtr(d + 2, squared) + squared / d * (1 - chdtr(d, squared)))


def _believed(spreads: np.ndarray, error: np.ndarray, radius: float) -> np.ndarray:
    """Whitened variances, drawn toward their mean and toward 1 as far as noise may explain them."""
    common = spreads.mean(axis=1, keepdims=True)
    common = 1 + (common - 1) / (1 + (error / _LIKELY_CHANGE) ** 2 / spreads.shape[1])
    signal = np.maximum(
        spreads.var(axis=1, keepdims=True) - error**2, _LIKELY_CHANGE * error**2 / (1 + error**2)
    )
    spreads = common + (spreads - spreads.mean(axis=1, keepdims=True)) * signal / (
        signal + error**2
    )
    return spreads.clip(np.clip(error, 1e-4, 0.7), radius**2)


def _toward_shared(covariances: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """A covariance that is mostly noise takes on that of all the components."""
    shared = np.average(covariances, axis=0, weights=1 / errors[:, 0])
    pull = per_component(errors**2 / (errors**2 + _LIKELY_APART**2), covariances)
    return np.asarray(covariances + pull * (shared - covariances))


def _completed(components: GaussianComponents, j: int, values: np.ndarray) -> np.ndarray:
    """Deviations from component j, with each missing cell drawn given the rest of its row."""
    deviations = values - components.filled[0][j]
    gaps = np.flatnonzero(np.isnan(deviations).any(axis=1))
    root, d = components.roots[j], values.shape[1]
    for rows in np.array_split(gaps, len(gaps) * root.size // BLOCK_CELLS + 1):
        seen = ~np.isnan(deviations[rows])
        drawn = np.random.default_rng().normal(size=seen.shape)
        drawn = drawn @ root.T if components.correlated else drawn * root
        if components.correlated:
            scales = np.linalg.norm(root, axis=1)
            correlations = (root / scales[:, None]) @ (root / scales[:, None]).T
            # The ridge keeps this solvable for every pattern of gaps.
            known = np.where(squares(seen, True), correlations + 1e-9 * np.eye(d), np.eye(d))
            surprise = np.where(seen, deviations[rows] - drawn, 0) / scales
            drawn += np.linalg.solve(known, surprise[:, :, None])[:, :, 0] @ correlations * scales
        deviations[rows] = np.where(seen, deviations[rows], drawn)
    return deviations
