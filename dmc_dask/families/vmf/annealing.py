"""Starting groups by deterministic annealing.

In many dimensions EM assigns each record wholly to the component that it has just helped to fit,
and so stays where it began. Soft shares that harden step by step let the records move.
"""

from __future__ import annotations

import numpy as np

from dmc_dask.families.posterior import one_hot, posterior
from dmc_dask.families.vmf.products import Rows, project, weighted_sums
from dmc_dask.families.vmf.rows import row_lengths, squared_lengths

# The spread of a record's log densities over the components, at each step.
_COOLING = np.geomspace(1.3, 4, 25)
_SETTLING = np.geomspace(3, 6, 8)
_HARD = np.full(2, 100.0)
_SURPLUS = 2  # groups found for each one wanted
_RESCUES = 2


def anneal(sample: Rows, k: int, rng: np.random.Generator) -> np.ndarray:
    """Groups 0, 1, ..., at most k of them."""
    if k == 1:
        return np.zeros(len(sample), np.intp)
    shares = rng.random((_SURPLUS * k, len(sample)))
    groups = _join(sample, _harden(sample, shares, _COOLING), k)
    for _ in range(_RESCUES):
        groups = _join(sample, _harden(sample, _reseeded(sample, groups, k, rng), _HARD), k)
    return _harden(sample, one_hot(groups, groups.max() + 1), _SETTLING)


def _reseeded(sample: Rows, groups: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Shares for the groups, and for up to k new ones of a single badly fitted record each.

    Annealing spends its groups on the large clusters, and may pass over a small one.
    """
    shares = one_hot(groups, groups.max() + 1)
    cosines = _cosines(sample, shares).max(axis=0)
    shortfalls = np.maximum(np.median(cosines) - cosines, 0)
    odds = sample.record_weights() * shortfalls**4
    seeds = np.argsort(-odds / rng.exponential(size=len(odds)))[:k]
    return np.vstack([shares, seeds[:, None] == np.arange(len(sample))])


def _cosines(sample: Rows, shares: np.ndarray) -> np.ndarray:
    sums = weighted_sums(sample, shares * sample.record_weights())
    return project(sample, sums, 1 / np.maximum(row_lengths(sums), 1e-300), np.zeros(len(sums)))


def _harden(sample: Rows, shares: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    for spread in spreads:
        shares = _cosines(sample, shares)
        shares -= shares.mean(axis=0)
        shares *= spread / max(np.sqrt(np.vdot(shares, shares) / shares.size), 1e-12)
        posterior(shares, np.zeros(len(shares)))
    return np.unique(shares.argmax(axis=0), return_inverse=True)[1]


def _join(sample: Rows, groups: np.ndarray, k: int) -> np.ndarray:
    """Join, until k are left, the two groups whose sums lose the least length by it."""
    weights = sample.record_weights()
    sums = weighted_sums(sample, one_hot(groups, groups.max() + 1) * weights)
    # Without each record's product with itself, which would reward splitting mere noise.
    products = sums @ sums.T - np.diag(np.bincount(groups, weights**2 * squared_lengths(sample)))
    while len(products) > k:
        own = np.maximum(products.diagonal(), 0)
        joined = np.sqrt(np.maximum(np.add.outer(own, own) + 2 * products, 0))
        losses = np.add.outer(np.sqrt(own), np.sqrt(own)) - joined
        np.fill_diagonal(losses, np.inf)
        a, b = sorted(divmod(int(losses.argmin()), len(losses)))
        products[a] += products[b]
        products[:, a] += products[:, b]
        products = np.delete(np.delete(products, b, axis=0), b, axis=1)
        groups = np.where(groups == b, a, groups - (groups > b))
    return groups
