"""Starting groups by deterministic annealing.

In many dimensions EM assigns each record wholly to the component that it has just helped to fit,
and so stays where it began. Soft responsibilities that harden step by step let the records move.
"""

from __future__ import annotations

import numpy as np

from dmc_dask.families.posterior import winners
from dmc_dask.families.vmf import rows
from dmc_dask.families.vmf.products import Rows, expect, project, weighted_sums

# The spread of a record's log densities over the components, at each step.
_COOLING = np.geomspace(1.3, 4, 25)
_SETTLING = np.geomspace(3, 6, 7)
_HARD = np.full(1, 100.0)
_SURPLUS = 2  # groups found for each one wanted
_RESCUES = 2
_HOLDERS = 5
_PROBED = 128  # records on which the spread is measured


def anneal(sample: Rows, k: int, text: bool, rng: np.random.Generator) -> np.ndarray:
    """Groups 0, 1, ..., at most k of them."""
    if k == 1:
        return np.zeros(len(sample), np.intp)
    # A group's direction is clear from a record per column, or for text from some dozens.
    # Cooling sees no more than that, and small clusters are rescued later.
    most = max(4000, 150 * k) if text else max(2000, _SURPLUS * k * len(sample.schema.columns))
    # A rare term mostly ties a record to the group that it is already in.
    some = sample = rows.common_columns(sample, min(_HOLDERS, len(sample) // (4 * k) + 1))
    if len(sample) > most:
        some = sample[np.sort(rng.choice(len(sample), most, replace=False))]
    sums = weighted_sums(some, rng.random((_SURPLUS * k, len(some))) * some.record_weights())
    sums = _join(sample, _harden(some, sums, _COOLING, rng), k)
    for _ in range(_RESCUES):
        sums = np.vstack([sums, _seeds(sample, sums, k, rng)])
        sums = _join(sample, _harden(sample, sums, _HARD, rng), k)
    return _nearest(sample, _harden(sample, sums, _SETTLING, rng))


def _harden(
    sample: Rows, sums: np.ndarray, spreads: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The groups' sums after some EM steps, each with the concentration that gives its spread."""
    probe = sample[rng.permutation(len(sample))[:_PROBED]]
    zeros = np.zeros(len(sums))
    for spread in spreads:
        scales = _inverse_lengths(sums)
        deviation = np.sqrt(project(probe, sums, scales, zeros).var(axis=0).mean())
        sums = expect(sample, sums, scales * spread / max(deviation, 1e-12), zeros)[2]
    return sums


def _seeds(sample: Rows, sums: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """k records that the groups fit badly.

    Annealing spends its groups on the large clusters, and may pass over a small one.
    """
    cosines = _cosines(sample, sums).max(axis=0)
    shortfalls = np.maximum(np.median(cosines) - cosines, 0)
    odds = sample.record_weights() * shortfalls**4
    chosen = np.argsort(-odds / rng.exponential(size=len(odds)))[:k]
    return rows.group_sums(sample[chosen], np.arange(k), k)


def _inverse_lengths(sums: np.ndarray) -> np.ndarray:
    return 1 / np.maximum(rows.row_lengths(sums), 1e-200)


def _cosines(sample: Rows, sums: np.ndarray) -> np.ndarray:
    return project(sample, sums, _inverse_lengths(sums), np.zeros(len(sums)))


def _nearest(sample: Rows, sums: np.ndarray) -> np.ndarray:
    """Each record's group, numbered without gaps."""
    return np.unique(winners(_cosines(sample, sums), np.zeros(len(sums))), return_inverse=True)[1]


def _join(sample: Rows, sums: np.ndarray, k: int) -> np.ndarray:
    """Sort the records among the sums, and join groups until k are left. Returns their sums."""
    groups = _nearest(sample, sums)
    sums = rows.group_sums(sample, groups, groups.max() + 1)
    # Without each record's product with itself, which would reward splitting mere noise.
    selves = np.bincount(groups, sample.record_weights() ** 2 * rows.squared_lengths(sample))
    products, alive = sums @ sums.T - np.diag(selves), np.ones(len(sums), bool)
    partners, least = _cheapest(products, alive, np.arange(len(sums)))
    for _ in range(len(sums) - k):
        a = least.argmin()
        b = partners[a]
        sums[a] += sums[b]
        products[a] += products[b]
        products[:, a] += products[:, b]
        alive[b], least[b] = False, np.inf
        # Any other pair that has changed holds a, and is found from there.
        stale = np.flatnonzero(alive & ((partners == a) | (partners == b)))
        partners[stale], least[stale] = _cheapest(products, alive, stale)
    return sums[alive]


def _cheapest(
    products: np.ndarray, alive: np.ndarray, some: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For some groups, the partner with which their sums lose the least length, and that loss."""
    own = np.maximum(products.diagonal(), 0)
    joined = np.sqrt(np.maximum(own[some, None] + own + 2 * products[some], 0))
    losses = np.where(alive, np.sqrt(own[some, None]) + np.sqrt(own) - joined, np.inf)
    losses[np.arange(len(some)), some] = np.inf
    return losses.argmin(axis=1), losses.min(axis=1)
