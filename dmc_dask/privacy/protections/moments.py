"""Noise for a Gaussian group's moments."""

from __future__ import annotations

import numpy as np

from dmc_dask.families.gaussian.parameters import (
    Moments,
    cholesky,
    diagonal,
    floored,
    squares,
)

_BORROWED = 3.0  # records' worth of the site's typical variance that a tighter group takes on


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


def add_noise(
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
