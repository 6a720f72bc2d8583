"""Closed forms for the distances between Gaussians."""

from __future__ import annotations

import math

import numpy as np

from dmc_dask.families.gaussian.parameters import GaussianComponents, diagonal


def log_overlaps(first: GaussianComponents, second: GaussianComponents) -> np.ndarray:
    """Two densities overlap by N(one mean; the other, the sum of their covariances)."""
    means = np.concatenate([first.filled[0], second.filled[0]])
    covariances = np.concatenate(_alike(first, second))
    overlaps = np.empty((len(means), len(means)))
    for i in range(len(means)):
        summed, offsets = covariances[i] + covariances[i:], means[i:] - means[i]
        if summed.ndim == 3:
            roots = np.linalg.cholesky(summed)
            whitened = np.linalg.solve(roots, offsets[:, :, None])[:, :, 0]
        else:
            roots = np.sqrt(summed)
            whitened = offsets / roots
        terms = whitened**2 / 2 + np.log(diagonal(roots) * np.sqrt(2 * np.pi))
        overlaps[i, i:] = overlaps[i:, i] = -terms.sum(axis=1)
    return overlaps


def l1_distance(first: GaussianComponents, second: GaussianComponents) -> float | None:
    """With one covariance, the densities cross on the plane halfway between the means."""
    ours, theirs = _alike(first, second)
    if not np.array_equal(ours, theirs):
        return None
    offset, whitener = (first.filled[0] - second.filled[0])[0], first.inverse_roots[0]
    whitened = whitener @ offset if first.correlated else whitener * offset
    return 2 * math.erf(float(np.linalg.norm(whitened)) / math.sqrt(8))


def _alike(*parts: GaussianComponents) -> list[np.ndarray]:
    """The covariances, all as matrices if any are."""
    covariances = [part.filled[1] for part in parts]
    if not any(part.correlated for part in parts):
        return covariances
    return [c if c.ndim == 3 else c[:, :, None] * np.eye(c.shape[1]) for c in covariances]
