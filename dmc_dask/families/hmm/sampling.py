"""Walking Markov chains."""

import numpy as np

from dmc_dask.kernels.draws import cumulated, outcome
from dmc_dask.kernels.jit import kernel


def walk(
    starts: np.ndarray,
    transitions: np.ndarray,
    labels: np.ndarray,
    lengths: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The states of one sequence after another; state i of component c is c * n_states + i."""
    chains = cumulated(starts), cumulated(transitions)
    return _walk(*chains, labels.astype(np.int64), lengths, rng.random(lengths.sum()))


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
        states[at] = first + outcome(starts, labels[i], uniforms[at])
        for t in range(at + 1, at + lengths[i]):
            states[t] = first + outcome(transitions, states[t - 1], uniforms[t])
        at += lengths[i]
    return states
