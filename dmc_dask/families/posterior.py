"""From log densities to posterior probabilities, for every family."""

import numpy as np

from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import LANES, exp, load, log, maximum, splat, store


@kernel
def normalise(scores: np.ndarray, log_weights: np.ndarray, log_likelihood: np.ndarray) -> None:
    """`posterior` for a number of records that is a multiple of LANES."""
    k, n = scores.shape
    for i in range(0, n, LANES):
        top = splat(-1e300)
        for j in range(k):
            top = maximum(load(scores, j * n + i) + log_weights[j], top)
        mass = splat(1e-300)  # keeps a record that every component rules out finite
        for j in range(k):
            responsibility = exp(load(scores, j * n + i) + log_weights[j] - top)
            store(scores, j * n + i, responsibility)
            mass += responsibility
        store(log_likelihood, i, top + log(mass))
        scale = 1.0 / mass
        for j in range(k):
            store(scores, j * n + i, load(scores, j * n + i) * scale)


def posterior(scores: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
    """Turn (k, n) log densities into posteriors in place; return each record's log-likelihood."""
    k, n = scores.shape
    padded = scores
    if n % LANES or not scores.flags.c_contiguous:
        padded = np.zeros((k, n + -n % LANES))
        padded[:, :n] = scores
    log_likelihood = np.empty(padded.shape[1])
    normalise(padded, log_weights, log_likelihood)
    if padded is not scores:
        scores[:] = padded[:, :n]
    return log_likelihood[:n]


@kernel
def winners(scores: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
    """Each record's most probable component; -1 if every one rules it out."""
    k, n = scores.shape
    labels, top = np.full(n, -1), np.full(n, -np.inf)
    for j in range(k):
        for i in range(n):
            score = scores[j, i] + log_weights[j]
            labels[i] = j if score > top[i] else labels[i]
            top[i] = score if score > top[i] else top[i]
    return labels


def one_hot(groups: np.ndarray, k: int) -> np.ndarray:
    """(k, n) responsibilities that put each record wholly in its group."""
    responsibilities = np.zeros((k, len(groups)))
    responsibilities[groups, np.arange(len(groups))] = 1
    return responsibilities
