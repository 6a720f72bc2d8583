"""What the gate needs from directions: noise for a group's sums and for document frequencies."""

from __future__ import annotations

import numpy as np

from dmc_dask.families.vmf.parameters import GroupSums
from dmc_dask.families.vmf.products import Rows
from dmc_dask.families.vmf.rows import cells, group_sums, row_lengths, with_cells

_BORROWED = 3.0  # records' worth of the site's typical spread that a tighter group takes on
_COPIES = 0.01  # the spread given to a group whose records all point one way
_FAINT = 0.5  # a term that the noise leaves within this many standard errors of zero is dropped
_PARTS = 8


def gather(block: Rows, groups: np.ndarray, k: int, text: bool) -> GroupSums:
    """Terms get their noise one by one, so text is not split into parts."""
    m = 1 if text else _PARTS
    places = groups if text else groups * m + (block.fingerprints() % m).astype(np.intp)
    parts = group_sums(block, places, k * m).reshape(k, m, -1)
    sizes = np.bincount(places, block.record_weights(), k * m).reshape(k, m)
    squares = group_sums(with_cells(block, cells(block) ** 2), groups, k)
    return GroupSums(parts.sum(axis=1), squares, parts, sizes)


def blur_means(counts: np.ndarray, exact: GroupSums, rng: np.random.Generator) -> np.ndarray:
    """Each group's mean record, with one standard error of noise. Withheld cells stay zero."""
    sizes = counts[:, None]
    means, second = exact.sums / sizes, exact.squares / sizes
    held = second > 0
    variances = np.maximum(second - means**2, 0)
    own = variances.sum(axis=1)
    spreads = np.where(own > 1e-12, own, _COPIES)
    typical = np.exp(np.average(np.log(spreads), weights=counts))
    spreads += np.maximum(typical - spreads, 0) * _BORROWED / (counts + _BORROWED)
    borrowed = held * ((spreads - own) / np.maximum(held.sum(axis=1), 1))[:, None]
    independent = variances * (1 + 1 / _PARTS) / 2 + borrowed
    # Independent noise would hide little where many columns vary together. So half of it is the
    # parts' own deviations, with random signs, which have the records' covariance.
    deviations = exact.parts - exact.sizes[..., None] * means[:, None]
    shaped = np.einsum("kp,kpd->kd", rng.choice([-1, 1], exact.sizes.shape), deviations)
    noise = shaped / np.sqrt(2) + np.sqrt(sizes * independent) * rng.normal(size=means.shape)
    noisy = means + noise / sizes
    directions = noisy / np.maximum(row_lengths(noisy), 1e-300)[:, None]

    # The length gets its own noise: that of the columns could carry a tight group past length 1.
    # Turning a mean shortens its part along the true direction, which the first factor restores.
    slack = (1 - row_lengths(means) ** 2 + spreads - own) * (1 - 1 / np.maximum(counts, 2))
    errors = 2 * np.sqrt((means**2 * (variances + borrowed)).sum(axis=1)) / slack
    slack *= np.exp(np.minimum(errors, np.sqrt(2)) / np.sqrt(counts) * rng.normal(size=len(counts)))
    return directions * np.sqrt(np.abs(1 - slack))[:, None]


def blur_terms(counts: np.ndarray, exact: GroupSums, rng: np.random.Generator) -> np.ndarray:
    """The same for text, whose means stay sparse."""
    held, means = np.nonzero(exact.squares > 0), np.zeros(exact.sums.shape)
    sums, errors = exact.sums[held], np.sqrt(exact.squares[held])
    noisy = rng.normal(sums, errors)
    # Terms near the threshold thus come and go, and one that appears does not mark a new record.
    means[held] = noisy * (noisy * np.sign(sums) > _FAINT * errors) / counts[held[0]]
    return means / np.maximum(row_lengths(means) * (1 + 1 / counts), 1)[:, None]


def blur_frequencies(shares: np.ndarray, one: float, rng: np.random.Generator) -> np.ndarray:
    """Shares of the records, each count drawn afresh; `one` is a single record's share."""
    return np.minimum(rng.poisson(shares / one) * one, 1)
