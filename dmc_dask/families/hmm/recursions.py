"""The scaled forward and backward recursions, for any emission.

LANES sequences go side by side, so every buffer is (steps, states, LANES), flat. States are
padded to `width`, a multiple of BAND, whose sums fill the registers. A sequence that has ended
goes on with likelihood 1, and `live`, (steps + 1, LANES), marks the steps that are real.
"""

import numpy as np

from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import LANES, item, load, log, splat, store

BAND = 5
RUN = 32  # steps whose buffers stay in the first-level cache while they are summed
LEAST = 1e-18  # no probability is smaller, so that 16 steps' product cannot underflow


@kernel
def _multiply(
    matrix: np.ndarray, n_states: int, source: np.ndarray, at: int, out: np.ndarray
) -> None:
    """out[j] = the sum over i of source[at + i] * matrix[i, j]"""
    width = len(out) // LANES
    for j in range(0, width, BAND):
        s0 = s1 = s2 = s3 = s4 = splat(0.0)
        for i in range(n_states):
            value, row = load(source, at + i * LANES), i * width + j
            s0 += value * item(matrix, row)
            s1 += value * item(matrix, row + 1)
            s2 += value * item(matrix, row + 2)
            s3 += value * item(matrix, row + 3)
            s4 += value * item(matrix, row + 4)
        store(out, j * LANES, s0)
        store(out, (j + 1) * LANES, s1)
        store(out, (j + 2) * LANES, s2)
        store(out, (j + 3) * LANES, s3)
        store(out, (j + 4) * LANES, s4)


@kernel
def forward(
    matrix: np.ndarray,
    n_states: int,
    n_steps: int,
    likelihoods: np.ndarray,
    predicted: np.ndarray,
    alpha: np.ndarray,
    scales: np.ndarray,
    log_likelihood: np.ndarray,
) -> None:
    """Move `predicted`, the distribution of the next state, on by n_steps.

    alpha * scales becomes the distribution of each step's state given the steps up to it.
    """
    summed, product, scale = load(log_likelihood, 0), splat(1.0), splat(1.0)
    for t in range(n_steps):
        at, mass = t * len(predicted), splat(0.0)
        for i in range(0, n_states * LANES, LANES):
            joint = load(predicted, i) * load(likelihoods, at + i) * scale
            store(alpha, at + i, joint)
            mass += joint
        scale = 1.0 / mass  # applied a step late, so that the product does not wait for it
        store(scales, t * LANES, scale)
        _multiply(matrix, n_states, alpha, at, predicted)
        product *= mass
        if t % 16 == 15:
            summed, product = summed + log(product), splat(1.0)
    for i in range(0, n_states * LANES, LANES):
        store(predicted, i, load(predicted, i) * scale)
    store(log_likelihood, 0, summed + log(product))


@kernel
def backward(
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
    """Move `message` back by n_steps, leaving each step's state probabilities in `posteriors`.

    After the last step the message is the sequence's weight in every state.
    """
    row = len(message)
    for i in range(0, row, LANES):
        store(messages, n_steps * row + i, load(message, i))
    for t in range(n_steps - 1, -1, -1):
        at, scale, now = t * row, load(scales, t * LANES), load(live, t * LANES)
        _multiply(transposed, n_states, messages, at + row, message)
        for i in range(0, n_states * LANES, LANES):
            beta = load(message, i) * scale
            store(messages, at + i, beta * load(likelihoods, at + i))
            store(posteriors, at + i, load(alpha, at + i) * beta * now)
    for i in range(0, row, LANES):
        store(message, i, load(messages, i))


@kernel
def tally_moves(
    n_states: int,
    n_steps: int,
    row: int,
    alpha: np.ndarray,
    scales: np.ndarray,
    live: np.ndarray,
    messages: np.ndarray,
    moves: np.ndarray,
) -> None:
    """Add the expected transitions, each still to be multiplied by its probability.

    Spoils `alpha`.
    """
    for first in range(0, n_steps, RUN):
        for t in range(first, min(first + RUN, n_steps)):
            then = load(live, (t + 1) * LANES) * load(scales, t * LANES)
            for at in range(t * row, t * row + n_states * LANES, LANES):
                store(alpha, at, load(alpha, at) * then)
        for i in range(n_states):
            for j in range(0, row, BAND * LANES):
                s0 = s1 = s2 = s3 = s4 = splat(0.0)
                for t in range(first, min(first + RUN, n_steps)):
                    before, after = load(alpha, t * row + i * LANES), (t + 1) * row + j
                    s0 += before * load(messages, after)
                    s1 += before * load(messages, after + LANES)
                    s2 += before * load(messages, after + 2 * LANES)
                    s3 += before * load(messages, after + 3 * LANES)
                    s4 += before * load(messages, after + 4 * LANES)
                at = i * row + j
                store(moves, at, load(moves, at) + s0)
                store(moves, at + LANES, load(moves, at + LANES) + s1)
                store(moves, at + 2 * LANES, load(moves, at + 2 * LANES) + s2)
                store(moves, at + 3 * LANES, load(moves, at + 3 * LANES) + s3)
                store(moves, at + 4 * LANES, load(moves, at + 4 * LANES) + s4)
