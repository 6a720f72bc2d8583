"""What the gate needs from Gaussians: a group's moments, and how to blur them."""

from __future__ import annotations

import numpy as np

from dmc_dask.families.gaussian.parameters import (
    GaussianComponents,
    Moments,
    cholesky,
    diagonal,
    floored,
    per_component,
    squares,
)
from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.kernels.simd import LANES, item, load, splat, store

_BORROWED = 3.0  # records' worth of the site's typical variance that a tighter group takes on


def estimate(counts: np.ndarray, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
    """How far each mean moves, and the covariances about the moved means."""
    shifts = moments.first / counts[:, None]
    second = moments.second / per_component(counts, moments.second)
    return shifts, second - squares(shifts, second.ndim == 3)


def shrink(covariances: np.ndarray, counts: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """Covariances of full rank, even from fewer records than columns.

    Small groups borrow the correlations of all groups, and tight ones some of their variance.
    """
    d, sizes = len(floor), counts[:, None]
    own = np.maximum(diagonal(covariances), floor)
    typical = np.exp(np.average(np.log(own), axis=0, weights=counts))
    variances = own + np.maximum(typical - own, 0) * _BORROWED / (sizes + _BORROWED)
    if covariances.ndim == 2:
        return variances
    identity = np.eye(d)
    correlations = np.where(identity, 1, covariances / squares(np.sqrt(own), True))
    common = _full_rank(np.average(correlations, axis=0, weights=counts), counts.sum())
    correlations += (common - correlations) * (d / (sizes + d))[:, :, None]
    shrunk = correlations * squares(np.sqrt(own), True) + (variances - own)[:, :, None] * identity
    return floored(shrunk, floor)


def _full_rank(correlation: np.ndarray, n_records: float) -> np.ndarray:
    """A correlation matrix with its eigenvalues drawn towards 1.

    Sampling distorts them by a factor, so they move on a log scale: columns that are truly
    collinear stay so. Only with about as many columns as records do they need a floor.
    """
    scarcity = len(correlation) / (n_records + len(correlation))
    values, vectors = np.linalg.eigh(correlation)
    values = (np.maximum(values, 0) + scarcity**5) ** (1 - scarcity / 2)
    drawn = (vectors * values) @ vectors.T
    return drawn / np.sqrt(np.outer(drawn.diagonal(), drawn.diagonal()))


def blur(
    shifts: np.ndarray,
    covariances: np.ndarray,
    counts: np.ndarray,
    observed: np.ndarray,
    rng: np.random.Generator,
) -> Moments:
    """Moments as a fresh sample of the same size from each group might have given them."""
    (k, d), sizes = shifts.shape, counts[:, None]
    seen = observed > 0.5
    # A column with missing cells rests on fewer records, and so has a larger standard error.
    excess = np.where(seen, np.maximum(1 / np.maximum(observed, 1) - 1 / sizes, 0), 0)
    deviations = np.sqrt(diagonal(covariances))
    shifts = shifts + deviations * np.sqrt(excess) * rng.normal(size=(k, d))
    normal = rng.normal(size=(k, d)) / np.sqrt(np.maximum(sizes - 2, 1))
    if covariances.ndim == 2:
        shifts += deviations * normal
        freedom = 1 / (1 / sizes + excess)
        covariances = covariances * rng.chisquare(freedom) / freedom
    else:
        roots = cholesky(covariances)
        shifts += (roots @ normal[:, :, None])[:, :, 0]
        roots = roots @ _wishart_roots(counts + d, d, rng)
        if excess.any():
            roots += (deviations * np.sqrt(excess))[:, :, None] * rng.normal(size=(k, d, d))
            roots /= np.sqrt(1 + d * excess)[:, :, None]
        covariances = roots @ roots.mT
    second = covariances + squares(shifts, covariances.ndim == 3)
    return Moments(shifts, second, seen.astype(float)).scaled(counts)


def _wishart_roots(freedom: np.ndarray, d: int, rng: np.random.Generator) -> np.ndarray:
    """Bartlett's factors of Wishart matrices whose mean is the identity."""
    roots = np.tril(rng.normal(size=(len(freedom), d, d)), -1)
    roots[:, np.arange(d), np.arange(d)] = np.sqrt(rng.chisquare(freedom[:, None] - np.arange(d)))
    return roots / np.sqrt(freedom)[:, None, None]


def group_moments(
    components: GaussianComponents, values: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> Moments:
    """Of complete rows that each belong to one group, at a cost that does not grow with k."""
    means, groups = plain(components.filled[0]), plain(groups, np.int64)
    (k, d), correlated = means.shape, components.correlated
    first, second = _group_sums(plain(values), plain(weights), groups, means, correlated)
    second = second[:, :, :d] if correlated else second[:, 0, :d]
    return Moments(first, second, np.bincount(groups, weights, k)[:, None] * np.ones(d))


@kernel
def _group_sums(
    values: np.ndarray, weights: np.ndarray, groups: np.ndarray, means: np.ndarray, correlated: bool
) -> tuple[np.ndarray, np.ndarray]:
    k, d = means.shape
    width, height = d + -d % LANES, d if correlated else 1
    first, second, deviation = np.zeros((k, d)), np.zeros((k, height, width)), np.zeros(width)
    for i in range(len(values)):
        g, weight = groups[i], weights[i]
        if weight == 0:
            continue
        row, mean, total = values[i], means[g], first[g]
        for j in range(d):
            deviation[j] = row[j] - mean[j]
            total[j] += weight * deviation[j]
        for p in range(0, width, LANES):
            some = load(deviation, p)
            weighted = some * weight
            for j in range(height):
                other = splat(item(deviation, j)) if correlated else some
                at = (g * height + j) * width + p
                store(second, at, load(second, at) + weighted * other)
    return first, second
