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
_HOLDERS = 5  # sequences behind each released bin


def bins(lengths: np.ndarray) -> np.ndarray:
    return np.searchsorted(EDGES[1:-1], lengths, side="right")


def histograms(block: Sequences, shares: np.ndarray) -> np.ndarray:
    own = bins(block.lengths)
    return np.array([np.bincount(own, share, N_BINS) for share in shares])


def typical(distributions: np.ndarray) -> np.ndarray:
    """The mean length under each distribution."""
    return distributions @ _MIDDLES


def within(chosen: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A length in each chosen bin."""
    return rng.integers(EDGES[chosen], EDGES[chosen + 1])


def coarsened(histogram: np.ndarray) -> np.ndarray:
    """Join neighbouring bins until each run has enough sequences, and put it at its median."""
    joined, below, done = np.zeros(N_BINS), np.cumsum(histogram), 0.0
    for upto in below:
        left = below[-1] - upto
        if (upto - done >= _HOLDERS and left >= _HOLDERS) or left == 0:
            joined[np.searchsorted(below, (done + upto) / 2)] += upto - done
            done = upto
    return joined


def even_cap(lengths: np.ndarray, n_steps: int) -> int:
    """The largest cap that leaves at most n_steps in all."""
    ordered = np.sort(lengths)
    shorter = np.cumsum(ordered) - ordered
    return int(((n_steps - shorter) // np.arange(len(ordered), 0, -1)).max())
