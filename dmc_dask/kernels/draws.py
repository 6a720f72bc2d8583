"""Bulk random draws, about twice as fast as NumPy's, from its uniform numbers."""

import math

import numpy as np

from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import LANES, load, log, splat, sqrt, store

# The series of sin(pi x) / x and of cos(pi x) in x^2, highest term first, for |x| <= 1/2.
_SINE = tuple(
    (-1) ** i * math.pi ** (2 * i + 1) / math.factorial(2 * i + 1) for i in range(10, -1, -1)
)
_COSINE = tuple((-1) ** i * math.pi ** (2 * i) / math.factorial(2 * i) for i in range(10, -1, -1))


def normals(n: int, d: int, rng: np.random.Generator) -> np.ndarray:
    """An (n, d) array of standard normal draws."""
    values = rng.random(n * d + -(n * d) % (2 * LANES))
    _box_muller(values)
    return values[: n * d].reshape(n, d)


def categories(probabilities: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    cumulative = np.cumsum(probabilities)
    return _search(cumulative / cumulative[-1], rng.random(n))


def in_proportion(probabilities: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    """n categories in order, each as often as expected but for the rounding, which is random."""
    return np.searchsorted(np.cumsum(probabilities)[:-1], (np.arange(n) + rng.random()) / n)


def outcomes(distributions: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An outcome for each entry of `rows`, which number the distributions along the last axis."""
    return _outcomes(cumulated(distributions), rows.astype(np.int64), rng.random(len(rows)))


def cumulated(distributions: np.ndarray) -> np.ndarray:
    below = np.cumsum(distributions.reshape(-1, distributions.shape[-1]), axis=1)
    return np.ascontiguousarray(below / below[:, -1:])


@kernel
def outcome(below: np.ndarray, row: int, uniform: float) -> int:
    """A binary search without branches, which random draws would defeat."""
    low, size = 0, below.shape[1]
    while size > 1:
        half = size // 2
        low += half * (below[row, low + half - 1] <= uniform)
        size -= half
    return low


@kernel
def _outcomes(below: np.ndarray, rows: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    drawn = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        drawn[i] = outcome(below, rows[i], uniforms[i])
    return drawn


@kernel
def _box_muller(values: np.ndarray) -> None:
    for i in range(0, len(values), 2 * LANES):
        radius = sqrt(-2.0 * log(1.0 - load(values, i)))
        half_turns = load(values, i + LANES) - 0.5
        square, sine, cosine = half_turns * half_turns, splat(0.0), splat(0.0)
        for term in range(len(_SINE)):
            sine, cosine = sine * square + _SINE[term], cosine * square + _COSINE[term]
        sine *= half_turns
        store(values, i, radius * (cosine * cosine - sine * sine))
        store(values, i + LANES, radius * (2.0 * sine * cosine))


@kernel
def _search(cumulative: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Inverts the distribution, starting each search from a table that mostly holds the answer."""
    starts, at = np.empty(16 * len(cumulative), np.int64), 0
    for cell in range(len(starts)):
        while cumulative[at] <= cell / len(starts):
            at += 1
        starts[cell] = at
    drawn = np.empty(len(uniforms), np.int64)
    for i in range(len(uniforms)):
        at = starts[min(int(uniforms[i] * len(starts)), len(starts) - 1)]
        while cumulative[at] <= uniforms[i]:
            at += 1
        drawn[i] = at
    return drawn
