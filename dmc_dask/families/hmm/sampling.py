"""Drawing from many small distributions, and walking chains."""

import numpy as np

from dmc_dask.families.jit import kernel


def draw(distributions: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An outcome for each entry of `rows`, which number the distributions along the last axis."""
    return _draw(_cumulative(distributions), rows.astype(np.int64), rng.random(len(rows)))


def walk(
    starts: np.ndarray,
    transitions: np.ndarray,
    labels: np.ndarray,
    lengths: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The states of one sequence after another; state i of component c is c * n_states + i."""
    chains = _cumulative(starts), _cumulative(transitions)
    return _walk(*chains, labels.astype(np.int64), lengths, rng.random(lengths.sum()))


def _cumulative(distributions: np.ndarray) -> np.ndarray:
    below = np.cumsum(distributions.reshape(-1, distributions.shape[-1]), axis=1)
    return np.ascontiguousarray(below / below[:, -1:])


@kernel
def _outcome(below: np.ndarray, row: int, uniform: float) -> int:
    """A binary search without branches, which random draws would defeat."""
    low, size = 0, below.shape[1]
    while size > 1:
        half = size // 2
        low += half * (below[row, low + half - 1] <= uniform)
        size -= half
    return low


@kernel
def _draw(below: np.ndarray, rows: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    drawn = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        drawn[i] = _outcome(below, rows[i], uniforms[i])
    return drawn


@kernel
def _walk(
    starts: np.ndarray,
    transitions: np.ndarray,
    labels: np.ndarray,
    lengths: np.ndarray,
    uniforms: np.ndarray,
) -> np.ndarray:
    states, at = np.empty(len(uniforms), np.int64), 0
    for i in range(len(labels)):
        first = labels[i] * starts.shape[1]
        states[at] = first + _outcome(starts, labels[i], uniforms[at])
        for t in range(at + 1, at + lengths[i]):
            states[t] = first + _outcome(transitions, states[t - 1], uniforms[t])
        at += lengths[i]
    return states
