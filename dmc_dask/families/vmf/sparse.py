"""Kernels for CSR rows. The (terms, components) arrays keep each term's values side by side.

They are not padded, since for a large vocabulary a copy costs more than the product. A vector may
thus run on into the next term's values, which changes nothing; at the array's end it may not.
"""

import numpy as np

from dmc_dask.families.vmf.memory import prefetch
from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import LANES, item, load, splat, store

_AHEAD = 32  # cells between asking for a term's values and using them


@kernel
def _vector_end(terms: np.ndarray, first: int, end: int, k: int, room: int) -> int:
    """The end of those of a row's sorted terms whose vector starts within `room`."""
    while end > first and terms[end - 1] * k > room:
        end -= 1
    return end


@kernel
def _ahead(terms: np.ndarray, at: int) -> int:
    return terms[np.uint64(min(at + _AHEAD, len(terms) - 1))]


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
    (k, n), found = out.shape, np.zeros(2 * LANES)
    for i in range(n):
        first, end = bounds[i], bounds[i + 1]
        for lane in range(0, k, 2 * LANES):
            safe = _vector_end(terms, first, end, k, vectors.size - lane - 2 * LANES)
            low = high = splat(0.0)
            if k - lane > LANES:
                for at in range(first, safe):
                    prefetch(vectors, _ahead(terms, at) * k + lane)
                    prefetch(vectors, _ahead(terms, at) * k + lane + LANES)
                    source = terms[np.uint64(at)] * k + lane
                    low += item(cells, at) * load(vectors, source)
                    high += item(cells, at) * load(vectors, source + LANES)
            else:
                for at in range(first, safe):
                    prefetch(vectors, _ahead(terms, at) * k + lane)
                    low += item(cells, at) * load(vectors, terms[np.uint64(at)] * k + lane)
            store(found, 0, low)
            store(found, LANES, high)
            for j in range(lane, min(lane + 2 * LANES, k)):
                value = found[j - lane]
                for at in range(safe, end):
                    value += cells[at] * vectors[terms[at], j]
                out[j, i] = scales[j] * value + offsets[j]


@kernel
def add_rows(
    cells: np.ndarray,
    terms: np.ndarray,
    bounds: np.ndarray,
    responsibilities: np.ndarray,
    least: np.ndarray,
    sums: np.ndarray,
) -> None:
    k, n = responsibilities.shape
    own, flat = np.zeros(k + LANES), sums.ravel()
    for i in range(n):
        first, end = bounds[i], bounds[i + 1]
        for lane in range(0, k, 2 * LANES):
            count = last = 0
            for j in range(lane, min(lane + 2 * LANES, k)):
                own[j] = responsibilities[j, i] if responsibilities[j, i] > least[i] else 0.0
                if own[j] > 0:
                    count, last = count + 1, j
            if count == 1:
                part = own[last]
                for at in range(first, end):
                    flat[np.uint64(terms[np.uint64(at)] * k + last)] += item(cells, at) * part
            elif count:
                safe = _vector_end(terms, first, end, k, sums.size - lane - 2 * LANES)
                both = last >= lane + LANES
                low, high = load(own, lane), load(own, lane + both * LANES)
                for at in range(first, safe):
                    prefetch(sums, _ahead(terms, at) * k + lane)
                    target = terms[np.uint64(at)] * k + lane
                    store(sums, target, load(sums, target) + item(cells, at) * low)
                    if both:
                        prefetch(sums, _ahead(terms, at) * k + lane + LANES)
                        target += LANES
                        store(sums, target, load(sums, target) + item(cells, at) * high)
                for at in range(safe, end):
                    for j in range(lane, min(lane + 2 * LANES, k)):
                        sums[terms[at], j] += cells[at] * own[j]


# A term's values are too few for a fast loop, so these two go through many terms' at once.


@kernel
def add_squares(values: np.ndarray, sums: np.ndarray) -> None:
    """values[i] squared goes to sums[i % len(sums)]."""
    for start in range(0, len(values), len(sums)):
        for i in range(min(len(sums), len(values) - start)):
            sums[i] += item(values, start + i) ** 2


@kernel
def multiply(values: np.ndarray, factors: np.ndarray, out: np.ndarray) -> None:
    """out[i] is values[i] times factors[i % len(factors)]."""
    for start in range(0, len(values), len(factors)):
        for i in range(min(len(factors), len(values) - start)):
            out[np.uint64(start + i)] = item(values, start + i) * factors[i]
