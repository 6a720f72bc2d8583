"""Starting groups by deterministic annealing.

In many dimensions EM assigns each record wholly to the component that it has just helped to fit,
and so stays where it began. Soft shares that harden step by step let the records move.
"""

from __future__ import annotations

import numpy as np

from dmc_dask.families.posterior import posterior
from dmc_dask.families.vmf.products import Rows, by_column, project, weighted_sums
from dmc_dask.families.vmf.rows import row_lengths

_SHARPNESS = np.geomspace(1, 4, 30)


def anneal(sample: Rows, k: int, rng: np.random.Generator) -> np.ndarray:
    """Groups 0, 1, ..., at most k of them."""
    weights, even = sample.record_weights(), np.zeros(k)
    shares = rng.random((k, len(sample)))
    for sharpness in _SHARPNESS:
        sums = weighted_sums(sample, shares * weights)
        shares = project(sample, by_column(sums, 1 / np.maximum(row_lengths(sums), 1e-300)), even)
        shares -= shares.mean(axis=0)
        shares *= sharpness / max(shares.std(), 1e-12)
        posterior(shares, even)
    return np.unique(shares.argmax(axis=0), return_inverse=True)[1]
