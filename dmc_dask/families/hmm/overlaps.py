"""The integral of the product of two hidden Markov densities, by running both chains at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from dmc_dask.families.hmm.lengths import EDGES
from dmc_dask.families.hmm.parameters import Chains

C = TypeVar("C", bound=Chains)

_MOST_STATES = 500  # of all components together, whose pairs are held at once
_MOST_WORK = 1e9  # multiplications; beyond them, drawing sequences is quicker


def log_overlaps(first: C, second: C, of_states: Callable[[C], np.ndarray]) -> np.ndarray | None:
    """As `Family.log_overlaps`, averaged over the lengths that the components generate.

    of_states: the log overlaps of the emissions, (components, states, components, states).
    """
    shapes = [[array.shape[1:] for _, array in part.items()] for part in (first, second)]
    if shapes[0] != shapes[1]:
        return None
    both = first.pool([first, second], [1, 1])
    starts, moves = both.starts, both.transitions
    used = np.flatnonzero(both.lengths.any(axis=0))[-1] + 1
    widths = np.diff(EDGES[: used + 1])
    chances = np.repeat(both.lengths.mean(axis=0)[:used] / widths, widths)
    if starts.size > _MOST_STATES or len(chances) * starts.size**2 * starts.shape[1] > _MOST_WORK:
        return None
    emitted = of_states(both).transpose(0, 2, 1, 3)
    peaks = emitted.max(axis=(2, 3))
    emitted = np.maximum(np.exp(emitted - peaks[:, :, None, None]), 1e-300)
    forward = starts[:, None, :, None] * starts[None, :, None, :]
    so_far, overlaps = np.zeros_like(peaks), np.full_like(peaks, -np.inf)
    for chance in chances:
        forward = forward * emitted
        total = forward.sum(axis=(2, 3))
        so_far += np.log(total) + peaks
        if chance:
            overlaps = np.logaddexp(overlaps, so_far + np.log(chance))
        forward = moves.mT[:, None] @ (forward / total[:, :, None, None]) @ moves
    return overlaps
