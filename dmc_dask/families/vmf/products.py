"""The two matrix products of an EM step, for dense and for sparse rows.

Vectors run across the components. In many dimensions a record belongs almost wholly to one
component, so the sums skip most of the work that a general product would do.
"""

from __future__ import annotations

import numpy as np

from dmc_dask.families.blocks import SparseRows, Table
from dmc_dask.families.jit import kernel
from dmc_dask.families.simd import LANES, item, load, splat, store

Rows = Table | SparseRows

_NEGLIGIBLE = 1e-14  # a share this far below its record's whole weight cannot move a sum
_TILE_CELLS = 1 << 15


def by_column(vectors: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Scaled (k, d) vectors as a (d, k) array, padded to a multiple of LANES."""
    k, d = vectors.shape
    padded = _aligned_zeros(d, k)
    np.multiply(vectors.T, scales, out=padded[:, :k])
    return padded


def project(block: Rows, slopes: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """(k, n): offsets[j] plus the product of record i with column j of `slopes`."""
    out = np.empty((len(offsets), len(block)))
    if isinstance(block, SparseRows):
        _project_sparse(*_csr(block), slopes, offsets, out)
    else:
        _project_dense(_plain(block.values), slopes, offsets, out)
    return out


def weighted_sums(block: Rows, shares: np.ndarray) -> np.ndarray:
    """shares @ rows, of shape (k, d)."""
    k, d, shares = len(shares), len(block.schema.columns), _plain(shares)
    least = _NEGLIGIBLE * shares.sum(axis=0)
    if isinstance(block, SparseRows):
        sums = _aligned_zeros(d, k)
        _sum_sparse(*_csr(block), shares, least, sums)
        return sums[:, :k].T
    sums = np.zeros((k, d))
    _sum_dense(_plain(block.values), shares, least, sums)
    return sums


def _aligned_zeros(d: int, k: int) -> np.ndarray:
    """(d, k padded), in which no vector straddles two cache lines."""
    width = k + -k % LANES
    room = np.zeros(d * width + LANES)
    first = -room.ctypes.data // room.itemsize % LANES
    return room[first : first + d * width].reshape(d, width)


def _plain(array: np.ndarray, dtype: type = np.float64) -> np.ndarray:
    return np.require(array, dtype, ["C", "W"])


def _csr(block: SparseRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    matrix = block.matrix
    return _plain(matrix.data), _plain(matrix.indices, np.int32), _plain(matrix.indptr, np.int64)


@kernel
def _project_sparse(
    cells: np.ndarray,
    terms: np.ndarray,
    bounds: np.ndarray,
    slopes: np.ndarray,
    offsets: np.ndarray,
    out: np.ndarray,
) -> None:
    (k, n), width, found = out.shape, slopes.shape[1], np.zeros(LANES)
    for i in range(n):
        for lane in range(0, k, LANES):
            product = splat(0.0)
            for at in range(bounds[i], bounds[i + 1]):
                product += item(cells, at) * load(slopes, terms[np.uint64(at)] * width + lane)
            store(found, 0, product)
            for j in range(lane, min(lane + LANES, k)):
                out[j, i] = found[j - lane] + offsets[j]


@kernel
def _sum_sparse(
    cells: np.ndarray,
    terms: np.ndarray,
    bounds: np.ndarray,
    shares: np.ndarray,
    least: np.ndarray,
    sums: np.ndarray,
) -> None:
    (k, n), width = shares.shape, sums.shape[1]
    own = np.zeros(width)
    for i in range(n):
        for lane in range(0, k, LANES):
            matters = False
            for j in range(lane, min(lane + LANES, k)):
                own[j] = shares[j, i] if shares[j, i] > least[i] else 0.0
                matters |= own[j] > 0
            share = load(own, lane)
            for at in range(bounds[i], bounds[i + 1] if matters else 0):
                target = terms[np.uint64(at)] * width + lane
                store(sums, target, load(sums, target) + item(cells, at) * share)


@kernel
def _project_dense(
    values: np.ndarray, slopes: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> None:
    (k, n), (d, width), found = out.shape, slopes.shape, np.zeros(8 * LANES)
    for i in range(0, n, 8):
        # Eight rows keep the multipliers busy. Past the end, the last row stands in.
        last = (n - 1) * d
        r0, r1, r2, r3 = (
            i * d,
            min(i * d + d, last),
            min(i * d + 2 * d, last),
            min(i * d + 3 * d, last),
        )
        r4, r5, r6, r7 = (
            min(r3 + d, last),
            min(r3 + 2 * d, last),
            min(r3 + 3 * d, last),
            min(r3 + 4 * d, last),
        )
        for lane in range(0, k, LANES):
            p0 = p1 = p2 = p3 = p4 = p5 = p6 = p7 = splat(0.0)
            for t in range(d):
                slope = load(slopes, t * width + lane)
                p0 += item(values, r0 + t) * slope
                p1 += item(values, r1 + t) * slope
                p2 += item(values, r2 + t) * slope
                p3 += item(values, r3 + t) * slope
                p4 += item(values, r4 + t) * slope
                p5 += item(values, r5 + t) * slope
                p6 += item(values, r6 + t) * slope
                p7 += item(values, r7 + t) * slope
            for row, product in enumerate((p0, p1, p2, p3, p4, p5, p6, p7)):
                store(found, row * LANES, product)
            for j in range(lane, min(lane + LANES, k)):
                for row in range(min(8, n - i)):
                    out[j, np.uint64(i + row)] = item(found, row * LANES + j - lane) + offsets[j]


@kernel
def _sum_dense(values: np.ndarray, shares: np.ndarray, least: np.ndarray, sums: np.ndarray) -> None:
    (k, n), d = shares.shape, values.shape[1]
    tile = max(_TILE_CELLS // d, 64)
    rows, factors = np.zeros(tile + 4, np.int64), np.zeros(tile + 4)
    for start in range(0, n, tile):
        for j in range(k):
            count, summed = 0, sums[j]
            for i in range(start, min(start + tile, n)):
                rows[np.uint64(count)], factors[np.uint64(count)] = i * d, item(shares, j * n + i)
                count += item(shares, j * n + i) > item(least, i)
            for at in range(count, count + 4):
                rows[at], factors[at] = rows[0], 0.0
            for at in range(0, count, 4):
                r0, r1, r2, r3 = rows[at], rows[at + 1], rows[at + 2], rows[at + 3]
                f0, f1, f2, f3 = factors[at], factors[at + 1], factors[at + 2], factors[at + 3]
                for t in range(d):
                    first = f0 * item(values, r0 + t) + f1 * item(values, r1 + t)
                    summed[t] += first + f2 * item(values, r2 + t) + f3 * item(values, r3 + t)
