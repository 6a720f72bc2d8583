"""The chunked forward-backward recursions: one sequence whose consecutive stretches fill the lanes.

A lane needs its neighbour's last vector. A short run guesses that, since most chains soon forget
where they began, and the full run is repeated until each lane began where its neighbour ended.
Every repeat makes one more lane exact, so a chain that never forgets is slower, but as right.
"""

import numpy as np

from dmc_dask.families.hmm.recursions import backward, forward
from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import LANES, load, splat, store

_MATCH = 1e-13  # relative, in every state


@kernel
def chunked_forward(
    guess: bool,
    matrix: np.ndarray,
    n_states: int,
    n_steps: int,
    likelihoods: np.ndarray,
    entries: np.ndarray,
    ends: np.ndarray,
    alpha: np.ndarray,
    scales: np.ndarray,
    log_likelihood: np.ndarray,
) -> None:
    """`forward` from the first lane of `entries`. The last lane's end fills `ends`."""
    row, before = len(entries), load(log_likelihood, 0)
    for attempt in range(0 if guess else 1, LANES + 1):
        skipped = 0 if attempt else n_steps * 3 // 4
        for i in range(0, row, LANES):
            store(ends, i, load(entries, i))
        store(log_likelihood, 0, before)
        rest = likelihoods[skipped * row :]
        forward(matrix, n_states, n_steps - skipped, rest, ends, alpha, scales, log_likelihood)
        if _hand_over(ends, entries, np.int64(1)) and attempt:
            break
    for i in range(0, row, LANES):
        store(ends, i, splat(ends[i + LANES - 1]))


@kernel
def chunked_backward(
    weights: np.ndarray,
    transposed: np.ndarray,
    n_states: int,
    n_steps: int,
    likelihoods: np.ndarray,
    alpha: np.ndarray,
    scales: np.ndarray,
    live: np.ndarray,
    message: np.ndarray,
    messages: np.ndarray,
    posteriors: np.ndarray,
) -> None:
    """`backward` from the last lane of `message`. The first lane's result then fills it."""
    row, entries = len(message), message.copy()
    for attempt in range(LANES + 1):
        steps = n_steps if attempt else n_steps // 4
        for i in range(0, row, LANES):
            # The guess is that the sequence ends here, which also gives the right scale.
            store(message, i, load(entries, i) if attempt else load(weights, 0))
        backward(
            transposed, n_states, steps, likelihoods, alpha, scales, live, message, messages,
            posteriors,
        )  # fmt: skip
        if _hand_over(message, entries[: n_states * LANES], np.int64(-1)) and attempt:
            break
    for i in range(0, row, LANES):
        store(message, i, splat(message[i]))


@kernel
def _hand_over(ends: np.ndarray, entries: np.ndarray, direction: np.int64) -> bool:
    """Make each lane's end the entry of the next in that direction, and say if it already was."""
    matched = True
    for at in range(len(entries)):
        if 0 <= at % LANES - direction < LANES:
            end = ends[at - direction]
            matched &= abs(end - entries[at]) <= _MATCH * end
            entries[at] = end
    return matched
