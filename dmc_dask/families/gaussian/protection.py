"""What the gate needs from Gaussians: which records are far, and how to blur a group's moments."""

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
from dmc_dask.families.jit import kernel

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
    means = np.ascontiguousarray(components.filled[0])
    values, weights = (np.require(a, np.float64, ["C", "W"]) for a in (values, weights))
    first, second = _group_sums(
        values, weights, groups.astype(np.int64), means, components.correlated
    )
    counts = np.bincount(groups, weights, len(means))[:, None] * np.ones(means.shape)
    return Moments(first, second if components.correlated else second[:, 0], counts)


@kernel
def _group_sums(
    values: np.ndarray, weights: np.ndarray, groups: np.ndarray, means: np.ndarray, correlated: bool
) -> tuple[np.ndarray, np.ndarray]:
    k, d = means.shape
    first, second, deviation = (
        np.zeros((k, d)),
        np.zeros((k, d if correlated else 1, d)),
        np.empty(d),
    )
    for i in range(len(values)):
        g, weight = groups[i], weights[i]
        if weight == 0:
            continue
        for j in range(d):
            deviation[j] = values[i, j] - means[g, j]
            first[g, j] += weight * deviation[j]
        for j in range(d):
            if correlated:
                own = deviation[j]
                for p in range(d):
                    second[g, j, p] += weight * (own * deviation[p])
            else:
                second[g, 0, j] += weight * deviation[j] ** 2
    return first, second


def distance_limits(counts: np.ndarray, d: int, correlated: bool) -> np.ndarray:
    """The largest squared Mahalanobis distance at which a record may count for its group."""
    # The first is far out for a Gaussian. Within the second, a record hides in the noise.
    limits = np.maximum(d + 5 * np.sqrt(2 * d) + 10, 2 * np.sqrt(counts))
    # A record stretches its own group's covariance, and so looks nearer than it is.
    # Shrunk or absent correlations cannot follow it, which leaves only each column's variance.
    stiffness = counts + 2 * d + d**2 / counts if correlated else counts * max(d, 1) + 2
    return limits / (1 + limits / stiffness)


def remote(
    values: np.ndarray, means: np.ndarray, units: np.ndarray, beyond: float
) -> tuple[np.ndarray, np.ndarray]:
    """The rows whose largest gap in any column to the nearest mean is beyond so many units."""
    rows, nearest = np.arange(len(values)), np.full(len(values), np.inf)
    for mean in means:
        gaps = np.fmax.reduce(np.abs(values[rows] - mean) / units, axis=1, initial=0)
        rows, nearest = rows[gaps > beyond], np.minimum(nearest, gaps)[gaps > beyond]
    return rows, nearest


def near(
    values: np.ndarray,
    groups: np.ndarray,
    box: np.ndarray,
    core: GaussianComponents,
    limits: np.ndarray,
) -> np.ndarray:
    """Whether each record lies within its group's (low, high) box and distance limit."""
    k, d = core.means.shape
    whiteners = np.ascontiguousarray(core.inverse_roots).reshape(k, d, d if core.correlated else 1)
    values = np.require(values, np.float64, ["C", "W"])
    return _near(values, groups, box, np.ascontiguousarray(core.filled[0]), whiteners, limits)


@kernel
def _near(
    values: np.ndarray,
    groups: np.ndarray,
    box: np.ndarray,
    means: np.ndarray,
    whiteners: np.ndarray,
    limits: np.ndarray,
) -> np.ndarray:
    n, d = values.shape
    inside, deviation = np.empty(n, np.bool_), np.empty(d)
    for i in range(n):
        g, outside, distance = groups[i], False, 0.0
        for j in range(d):
            outside |= (values[i, j] < box[g, 0, j]) | (values[i, j] > box[g, 1, j])
            deviation[j] = values[i, j] - means[g, j]
        for j in range(d):
            if whiteners.shape[2] == 1:
                z = deviation[j] * whiteners[g, j, 0]
            else:
                z = 0.0
                for p in range(d):
                    z += deviation[p] * whiteners[g, j, p]
            distance += 0.0 if np.isnan(z) else z * z  # a missing cell leaves only the box
        inside[i] = not outside and distance <= limits[g]
    return inside
