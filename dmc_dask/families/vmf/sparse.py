"""Kernels for CSR rows. The (terms, components) arrays keep each term's values side by side.

They are not padded, since for a large vocabulary a copy costs more than the product. A vector may
thus run on into the next term's values, which changes nothing; at the array's end it may not.
"""

import numpy as np

from dmc_dask.families.jit import kernel
from dmc_dask.families.simd import LANES, item, load, splat, store


@kernel
def _vector_end(terms: np.ndarray, first: int, end: int, k: int, room: int) -> int:
    """The end of those of a row's sorted terms whose vector starts within `room`."""
    while end > first and terms[end - 1] * k > room:
        end -= 1
    return end


@kernel
def project(
    cells: np.ndarray,
    terms: np.ndarray,
    bounds: np.ndarray,
    vectors: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray,
) -> None:
    (k, n), found = out.shape, np.zeros(LANES)
    for i in range(n):
        first, end = bounds[i], bounds[i + 1]
        for lane in range(0, k, LANES):
            safe = _vector_end(terms, first, end, k, vectors.size - lane - LANES)
            safe -= (safe - first) % 2
            even = odd = splat(0.0)  # two sums, so that neither waits for the other
            for at in range(first, safe, 2):
                even += item(cells, at) * load(vectors, terms[np.uint64(at)] * k + lane)
                odd += item(cells, at + 1) * load(vectors, terms[np.uint64(at + 1)] * k + lane)
            store(found, 0, even + odd)
            for j in range(lane, min(lane + LANES, k)):
                value = found[j - lane]
                for at in range(safe, end):
                    value += cells[at] * vectors[terms[at], j]
                out[j, i] = scales[j] * value + offsets[j]


@kernel
def add_rows(
    cells: np.ndarray,
    terms: np.ndarray,
    bounds: np.ndarray,
    shares: np.ndarray,
    least: np.ndarray,
    sums: np.ndarray,
) -> None:
    k, n = shares.shape
    own, flat = np.zeros(k + LANES), sums.ravel()
    for i in range(n):
        first, end = bounds[i], bounds[i + 1]
        for lane in range(0, k, LANES):
            count = last = 0
            for j in range(lane, min(lane + LANES, k)):
                own[j] = shares[j, i] if shares[j, i] > least[i] else 0.0
                if own[j] > 0:
                    count, last = count + 1, j
            if count == 1:
                for at in range(first, end):
                    flat[np.uint64(terms[np.uint64(at)] * k + last)] += item(cells, at) * own[last]
            elif count:
                share, safe = (
                    load(own, lane),
                    _vector_end(terms, first, end, k, sums.size - lane - LANES),
                )
                for at in range(first, safe):
                    target = terms[np.uint64(at)] * k + lane
                    store(sums, target, load(sums, target) + item(cells, at) * share)
                for at in range(safe, end):
                    for j in range(lane, min(lane + LANES, k)):
                        sums[terms[at], j] += cells[at] * own[j]
