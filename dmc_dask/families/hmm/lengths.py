"""How long sequences are: a histogram over fixed bins, and ways to bound their steps.

Lengths play no part in a sequence's density. They only make virtual sequences look like real ones.
"""

from __future__ import annotations

import numpy as np

from dmc_dask.records.blocks import Sequences

# Exact up to 7, then four bins to an octave. The last also takes all that is longer.
EDGES = np.unique([1, 2, 3, *(np.arange(4, 8) << np.arange(18)[:, None]).ravel(), 1 << 20])
N_BINS = len(EDGES) - 1
_MIDDLES = (EDGES[:-1] + EDGES[1:] - 1) / 2


def bins(lengths: np.ndarray) -> np.ndarray:
    return np.searchsorted(EDGES[1:-1], lengths, side="right")


def histograms(block: Sequences, responsibilities: np.ndarray) -> np.ndarray:
    own = bins(block.lengths)
    return np.array(
        [np.bincount(own, responsibility, N_BINS) for responsibility in responsibilities]
    )


def typical(distributions: np.ndarray) -> np.ndarray:
    """The mean length under each distribution."""
    return distributions @ _MIDDLES


def within(chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A length in each chosen bin."""
    return rng.integers(EDGES[chosen], EDGES[chosen + 1])


def even_cap(lengths: np.ndarray, n_steps: int) -> int:
    """The largest cap that leaves at most n_steps in all."""
    ordered = np.sort(lengths)
    shorter = np.cumsum(ordered) - ordered
    return int(((n_steps - shorter) // np.arange(len(ordered), 0, -1)).max())
