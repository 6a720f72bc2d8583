"""Noise and support for statistics whose unit is the sequence, not the step.

Every parameter is a ratio of two sums over sequences, such as a transition's count to its row's.
The gate keeps five sums for each. They give the ratio's standard error between sequences, which
is never less than any one sequence's pull on it, and how many sequences really stand behind it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dmc_dask.families.hmm.lengths import N_BINS
from dmc_dask.families.hmm.parameters import divide, mixed_moments

COUNT_HOLDERS = 3  # effective sequences behind a released start, transition or emission
MOMENT_HOLDERS = 5  # and behind a released mean or variance
_HOLDERS = 5  # sequences behind each released bin of lengths


class Ratios(NamedTuple):
    top: np.ndarray
    bottom: np.ndarray
    top_squares: np.ndarray
    products: np.ndarray
    bottom_squares: np.ndarray

    @staticmethod
    def sums(top: np.ndarray, bottom: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Sum over the first axis, which runs over sequences. The five sums make a last axis.

        Weights are not squared, so m copies of weight 1 / m make one sequence, in any blocks.
        """
        bottom = np.broadcast_to(bottom, top.shape)
        terms = top, bottom, top * top, top * bottom, bottom * bottom
        return np.stack([np.einsum("i,i...->...", weights, term) for term in terms], axis=-1)

    @classmethod
    def of(cls, sums: np.ndarray) -> Ratios:
        return cls(*np.moveaxis(sums, -1, 0))

    @property
    def value(self) -> np.ndarray:
        return divide(self.top, self.bottom)

    @property
    def variance(self) -> np.ndarray:
        """Of the top, with the bottom held fixed."""
        ratio = self.value
        spread = self.top_squares - 2 * ratio * self.products + ratio**2 * self.bottom_squares
        return np.maximum(spread, 0)


def held(total: np.ndarray, squares: np.ndarray, holders: int) -> np.ndarray:
    """Whether a count is a step or more, spread as if evenly over this many sequences."""
    return (total >= 1) & (total**2 >= (holders - 1e-6) * squares)


def jitter(mean: np.ndarray, variance: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Positive draws with these moments; 0 where the mean is."""
    shape = np.clip(divide(mean**2, variance), 1, 1e12)
    return mean * rng.gamma(shape) / shape


def noisy_counts(sums: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows of counts with noise, in which one that few sequences make up is as if never seen."""
    counts = Ratios.of(sums)
    kept = counts.top * held(counts.top, counts.top_squares, COUNT_HOLDERS)
    noisy = jitter(kept, counts.variance + 1, rng)
    # A withheld count is not known to be zero, so every cell gets part of a step.
    overall = noisy.reshape(len(noisy), -1, noisy.shape[-1]).sum(axis=1)
    likely = divide(overall, overall.sum(axis=1, keepdims=True)) + 1 / noisy.shape[-1]
    likely = likely.reshape(len(noisy), *[1] * (noisy.ndim - 2), -1)
    return noisy + likely * rng.gamma(4, 1 / 16, noisy.shape)


def noisy_moments(
    centres: np.ndarray,
    floor: np.ndarray,
    first_sums: np.ndarray,
    second_sums: np.ndarray,
    counts: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Noisy sums of deviations from `centres`, of their squares, and of observed cells.

    All are (components, states, normals, columns). A normal that few sequences visit has none.
    """
    first, second, normals = Ratios.of(first_sums), Ratios.of(second_sums), (1, 2)
    observed, shifts = first.bottom, first.value
    variances = np.maximum(second.value - shifts**2, floor)
    # Never less than independent steps would need, since sequences may agree by chance.
    errors = np.maximum(divide(first.variance, observed**2), divide(variances, observed))
    unsure = np.maximum(divide(second.variance, observed**2), divide(2 * variances**2, observed))
    kept = held(observed, first.bottom_squares, MOMENT_HOLDERS)

    # Where the states have shared out a small group, they all speak for the whole of it.
    whole = ~kept.any(axis=normals, keepdims=True)
    shares = divide(observed, observed.sum(axis=normals, keepdims=True))
    centre, spread = mixed_moments(shares, centres + shifts, variances, normals)
    sizes = np.minimum(counts, 10)[:, None, None, None]
    common = centre + np.sqrt(spread / sizes) * rng.normal(size=centre.shape)
    spread = jitter(spread, 2 * spread**2 / sizes, rng)

    shifts = shifts + np.sqrt(errors) * rng.normal(size=shifts.shape)
    shifts = np.where(whole, common - centres, shifts)
    variances = np.where(whole, spread, jitter(variances, unsure, rng))
    # In a further round, that counts for little beside what other sites can say.
    observed = np.where(whole, observed.mean(axis=normals, keepdims=True) / 100, observed * kept)
    observed = jitter(observed, np.where(whole, observed**2 / sizes, first.bottom_squares), rng)
    return shifts * observed, (variances + shifts**2) * observed, observed


def coarsened(histogram: np.ndarray) -> np.ndarray:
    """Join neighbouring bins until each run has enough sequences, and put it at its median."""
    joined, below, done = np.zeros(N_BINS), np.cumsum(histogram), 0.0
    for upto in below:
        left = below[-1] - upto
        if (upto - done >= _HOLDERS and left >= _HOLDERS) or left == 0:
            joined[np.searchsorted(below, (done + upto) / 2)] += upto - done
            done = upto
    return joined
