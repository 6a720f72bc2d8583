"""The E-step over complete rows, one cache-sized tile at a time.

Every deviation is taken from its own component's mean, so nothing cancels however far apart the
clusters lie. A tile is held twice: `rows` is (TILE, width), where `width` is d rounded up to a
multiple of LANES; `lanes` is (TILE / LANES, width + 1, LANES), with the records side by side in a
vector. Its spare column keeps its stride off a power of two, which the cache would punish.
"""

import numpy as np

from dmc_dask.families.jit import kernel
from dmc_dask.families.simd import LANES, gather, item, load, splat, sqrt, store, total

TILE = 128
NEGLIGIBLE = 1e-13  # a share this far below its record's weight cannot move a sum


@kernel
def load_rows(values: np.ndarray, start: int, n: int, rows: np.ndarray) -> None:
    d = values.shape[1]
    for i in range(n):
        for j in range(d):
            rows[i, j] = item(values, (start + i) * d + j)


@kernel
def load_lanes(rows: np.ndarray, start: int, d: int, lanes: np.ndarray) -> None:
    """Transpose a whole tile of rows."""
    width = rows.shape[1]
    for v in range(TILE // LANES):
        for j in range(d):
            column = gather(rows, (start + v * LANES) * width + j, width)
            store(lanes, (v * lanes.shape[1] + j) * LANES, column)


@kernel
def score_correlated(
    lanes: np.ndarray, d: int, mean: np.ndarray, whitener: np.ndarray, peak: float, out: np.ndarray
) -> None:
    """out = peak - |W (x - mean)|^2, for lower-triangular W packed four rows at a time."""
    stride, at = lanes.shape[1] * LANES, 0
    for v in range(TILE // LANES):
        store(out, v * LANES, splat(peak))
    for top in range(0, d, 4):
        for v in range(TILE // LANES):
            z0 = z1 = z2 = z3 = splat(0.0)
            x, w = v * stride, at
            for j in range(top + 1):
                c = load(lanes, x) - item(mean, j)
                z0 += c * item(whitener, w)
                z1 += c * item(whitener, w + 1)
                z2 += c * item(whitener, w + 2)
                z3 += c * item(whitener, w + 3)
                x, w = x + LANES, w + 4
            c = load(lanes, x) - item(mean, top + 1)
            z1 += c * item(whitener, w + 1)
            z2 += c * item(whitener, w + 2)
            z3 += c * item(whitener, w + 3)
            c = load(lanes, x + LANES) - item(mean, top + 2)
            z2 += c * item(whitener, w + 6)
            z3 += c * item(whitener, w + 7)
            c = load(lanes, x + 2 * LANES) - item(mean, top + 3)
            z3 += c * item(whitener, w + 11)
            store(out, v * LANES, load(out, v * LANES) - z0 * z0 - z1 * z1 - z2 * z2 - z3 * z3)
        at += 4 * (top + 4)


@kernel
def pack_whiteners(inverses: np.ndarray) -> np.ndarray:
    """(k, d, d) inverse Cholesky factors, as `score_correlated` reads them."""
    k, d, _ = inverses.shape
    n_bands = (d + 3) // 4
    packed = np.zeros((k, 8 * n_bands * (n_bands + 1)))
    for c in range(k):
        for i in range(d):
            at = 8 * (i // 4) * (i // 4 + 1) + i % 4
            for j in range(i + 1):
                packed[c, at + 4 * j] = inverses[c, i, j] * 0.5**0.5
    return packed


@kernel
def score_independent(
    lanes: np.ndarray, d: int, mean: np.ndarray, whitener: np.ndarray, peak: float, out: np.ndarray
) -> None:
    """out = peak - sum(whitener * (x - mean)^2)"""
    stride = lanes.shape[1] * LANES
    for v in range(0, TILE // LANES, 4):
        s0 = s1 = s2 = s3 = splat(peak)
        for j in range(d):
            x, middle, w = v * stride + j * LANES, item(mean, j), item(whitener, j)
            c = load(lanes, x) - middle
            s0 -= c * c * w
            c = load(lanes, x + stride) - middle
            s1 -= c * c * w
            c = load(lanes, x + 2 * stride) - middle
            s2 -= c * c * w
            c = load(lanes, x + 3 * stride) - middle
            s3 -= c * c * w
        store(out, v * LANES, s0)
        store(out, (v + 1) * LANES, s1)
        store(out, (v + 2) * LANES, s2)
        store(out, (v + 3) * LANES, s3)


@kernel
def tally_correlated(
    rows: np.ndarray,
    d: int,
    mean: np.ndarray,
    shares: np.ndarray,
    least: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """Add the deviations to `first`, and their products to the lower triangle of `second`."""
    active, roots, scaled = scratch
    width, n = rows.shape[1], 0
    for i in range(TILE):
        n += shares[i] > least[i]
    if n == 0:
        return
    if n > TILE * 7 // 8:  # picking out the few would cost more than it saves
        n = TILE
        for i in range(TILE):
            active[i], roots[i] = i * width, shares[i]
    else:
        n = 0
        for i in range(TILE):
            active[np.uint64(n)], roots[np.uint64(n)] = i * width, shares[i]
            n += shares[i] > least[i]
    roots[n] = 0.0  # so that the records can be taken in pairs
    for i in range(0, n, LANES):
        store(roots, i, sqrt(load(roots, i)))
    for left in range(0, width, LANES):
        middle, even, odd = load(mean, left), load(first, left), splat(0.0)
        for i in range(0, n, 2):
            c = (load(rows, active[np.uint64(i)] + left) - middle) * item(roots, i)
            store(scaled, left * TILE + i * LANES, c)
            even += c * item(roots, i)
            c = (load(rows, active[np.uint64(i + 1)] + left) - middle) * item(roots, i + 1)
            store(scaled, left * TILE + (i + 1) * LANES, c)
            odd += c * item(roots, i + 1)
        store(first, left, even + odd)
    for left in range(0, width, LANES):
        for top in range(left, d, 4):
            at, band = top * width + left, (top - top % LANES) * TILE + top % LANES
            s0, s1 = load(second, at), load(second, at + width)
            s2, s3 = load(second, at + 2 * width), load(second, at + 3 * width)
            for i in range(n):
                c, row = load(scaled, left * TILE + i * LANES), band + i * LANES
                s0 += c * item(scaled, row)
                s1 += c * item(scaled, row + 1)
                s2 += c * item(scaled, row + 2)
                s3 += c * item(scaled, row + 3)
            store(second, at, s0)
            store(second, at + width, s1)
            store(second, at + 2 * width, s2)
            store(second, at + 3 * width, s3)


@kernel
def tally_independent(
    lanes: np.ndarray,
    d: int,
    mean: np.ndarray,
    shares: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
) -> None:
    """Add the deviations to `first`, and their squares to `second`."""
    stride = lanes.shape[1] * LANES
    for j in range(0, d, 2):
        f0 = f1 = s0 = s1 = splat(0.0)
        for v in range(TILE // LANES):
            share = load(shares, v * LANES)
            c = load(lanes, v * stride + j * LANES) - item(mean, j)
            weighted = share * c
            f0 += weighted
            s0 += weighted * c
            c = load(lanes, v * stride + (j + 1) * LANES) - item(mean, j + 1)
            weighted = share * c
            f1 += weighted
            s1 += weighted * c
        first[j] += total(f0)
        first[j + 1] += total(f1)
        second[j] += total(s0)
        second[j + 1] += total(s1)
