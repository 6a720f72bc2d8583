"""The E-step over complete rows, one cache-sized tile at a time.

Every deviation is taken from its own component's mean, so nothing cancels however far apart the
clusters lie. A tile is read in two forms: as `rows`, and as `lanes`, (TILE / LANES, width + 1,
LANES), with the records side by side in a vector. `width` is d rounded up to a multiple of LANES;
the spare column keeps the stride off a power of two, which the cache would punish.

A kernel takes `some` components at once, since each call counts references to all its arrays.
Scoring also fetches the next tile, at the address `ahead`, a little for each component.
"""

import numpy as np

from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import (
    EIGHT_SUMS,
    LANES,
    fold,
    gather,
    item,
    join,
    load,
    prefetch,
    splat,
    sqrt,
    store,
    total,
)

TILE = 96
NEGLIGIBLE = 1e-13  # a responsibility this far below its record's weight cannot move a sum

Packed = tuple[np.ndarray, np.ndarray, np.ndarray]  # as `GaussianComponents.packed`


@kernel
def aligned_zeros(size: int) -> np.ndarray:
    """Zeros that start at a cache line. A vector that straddles two costs twice as much to load."""
    spare = np.zeros(size + LANES)
    first = -(np.int64(spare.ctypes.data) // 8) % LANES
    return spare[first : first + size]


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
    lanes: np.ndarray, d: int, model: Packed, some: range, ahead: int, out: np.ndarray
) -> None:
    """out = peak - |W (x - mean)|^2, for lower-triangular W packed four rows at a time.

    The sums `y` are those of the next vector of records. Unless they are stored, they compile away.
    """
    (means, whiteners, peaks), step = model, 2 if EIGHT_SUMS else 1
    stride = lanes.shape[1] * LANES
    for k in some:
        mean = k * means.shape[1]
        for v in range(0, TILE // LANES, step):
            for line in range(v * d + k, (v + step) * d, len(peaks)):
                prefetch(ahead + 64 * line)
            score = other = splat(item(peaks, k))
            w, beside = k * whiteners.shape[1], (step - 1) * stride
            for top in range(0, d, 4):
                z0 = z1 = z2 = z3 = y0 = y1 = y2 = y3 = splat(0.0)
                x = v * stride
                for j in range(mean, mean + top + 1):
                    middle = item(means, j)
                    c, e = load(lanes, x) - middle, load(lanes, beside + x) - middle
                    z0, y0 = z0 + c * item(whiteners, w), y0 + e * item(whiteners, w)
                    z1, y1 = z1 + c * item(whiteners, w + 1), y1 + e * item(whiteners, w + 1)
                    z2, y2 = z2 + c * item(whiteners, w + 2), y2 + e * item(whiteners, w + 2)
                    z3, y3 = z3 + c * item(whiteners, w + 3), y3 + e * item(whiteners, w + 3)
                    x, w = x + LANES, w + 4
                middle = item(means, mean + top + 1)
                c, e = load(lanes, x) - middle, load(lanes, beside + x) - middle
                z1, y1 = z1 + c * item(whiteners, w + 1), y1 + e * item(whiteners, w + 1)
                z2, y2 = z2 + c * item(whiteners, w + 2), y2 + e * item(whiteners, w + 2)
                z3, y3 = z3 + c * item(whiteners, w + 3), y3 + e * item(whiteners, w + 3)
                middle = item(means, mean + top + 2)
                c, e = load(lanes, x + LANES) - middle, load(lanes, beside + x + LANES) - middle
                z2, y2 = z2 + c * item(whiteners, w + 6), y2 + e * item(whiteners, w + 6)
                z3, y3 = z3 + c * item(whiteners, w + 7), y3 + e * item(whiteners, w + 7)
                middle = item(means, mean + top + 3)
                c, e = (
                    load(lanes, x + 2 * LANES) - middle,
                    load(lanes, beside + x + 2 * LANES) - middle,
                )
                z3, y3 = z3 + c * item(whiteners, w + 11), y3 + e * item(whiteners, w + 11)
                score, w = score - z0 * z0 - z1 * z1 - z2 * z2 - z3 * z3, w + 12
                other = other - y0 * y0 - y1 * y1 - y2 * y2 - y3 * y3
            store(out, k * TILE + v * LANES, score)
            if EIGHT_SUMS:
                store(out, k * TILE + (v + 1) * LANES, other)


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
    lanes: np.ndarray, d: int, model: Packed, some: range, ahead: int, out: np.ndarray
) -> None:
    """out = peak - sum(whitener * (x - mean)^2)"""
    means, whiteners, peaks = model
    stride, width = lanes.shape[1] * LANES, means.shape[1]
    for v in range(0, TILE // LANES, 4):
        for k in some:
            for line in range(v * d + k, (v + 4) * d, len(peaks)):
                prefetch(ahead + 64 * line)
            s0 = s1 = s2 = s3 = splat(item(peaks, k))
            for j in range(d):
                x, middle = v * stride + j * LANES, item(means, k * width + j)
                w = item(whiteners, k * d + j)
                c = load(lanes, x) - middle
                s0 -= c * c * w
                c = load(lanes, x + stride) - middle
                s1 -= c * c * w
                c = load(lanes, x + 2 * stride) - middle
                s2 -= c * c * w
                c = load(lanes, x + 3 * stride) - middle
                s3 -= c * c * w
            for i, score in enumerate((s0, s1, s2, s3)):
                store(out, k * TILE + (v + i) * LANES, score)


@kernel
def tally_correlated(
    rows: np.ndarray,
    start: int,
    d: int,
    means: np.ndarray,
    some: range,
    responsibilities: np.ndarray,
    least: np.ndarray,
    sums: tuple[np.ndarray, ...],
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """Add the deviations to `first`, and their products to the lower triangle of `second`.

    It reads whole vectors, so up to LANES - 1 cells past the tile's last row.
    """
    (_, first, second), (active, roots, scaled) = sums, scratch
    width, stride, n_listed = means.shape[1], rows.shape[1], 0
    for k in some:
        n = 0
        for i in range(TILE):
            n += item(responsibilities, k * TILE + i) > least[i]
        if n == 0:
            continue
        if n > TILE * 7 // 8:  # picking out the few would cost more than it saves
            for i in range(TILE if n_listed < TILE else 0):
                active[i] = (start + i) * stride
            for i in range(0, TILE, LANES):
                store(roots, i, load(responsibilities, k * TILE + i))
            n = TILE
        else:
            n = 0
            for i in range(TILE):
                responsibility = item(responsibilities, k * TILE + i)
                active[np.uint64(n)], roots[np.uint64(n)] = (start + i) * stride, responsibility
                n += responsibility > least[i]
            for i in range(n, n + LANES):  # so that the records can be taken in whole vectors
                active[i], roots[i] = active[0], 0.0
        n_listed = n

        store(roots, 0, sqrt(load(roots, 0)))
        for group in range(0, n, LANES):
            # The next roots are taken early, since they are slow but need little of the processor.
            store(roots, group + LANES, sqrt(load(roots, group + LANES)))
            for left in range(0, width, LANES):
                middle, summed = load(means, k * width + left), splat(0.0)
                for lane in range(LANES):
                    i = group + lane
                    c = (load(rows, active[np.uint64(i)] + left) - middle) * item(roots, i)
                    store(scaled, left * TILE + i * LANES, c)
                    summed += c * item(roots, i)
                store(first, k * width + left, load(first, k * width + left) + summed)

        for left in range(0, width, LANES):
            for top in range(left, d, 4):
                band = (top - top % LANES) * TILE + top % LANES
                s0 = s1 = s2 = s3 = splat(0.0)
                if EIGHT_SUMS and top % LANES:  # these rows were summed with the four before
                    continue
                if EIGHT_SUMS and top + 4 < d:
                    s4 = s5 = s6 = s7 = splat(0.0)
                    for i in range(n):
                        c, row = load(scaled, left * TILE + i * LANES), band + i * LANES
                        s0, s1 = s0 + c * item(scaled, row), s1 + c * item(scaled, row + 1)
                        s2, s3 = s2 + c * item(scaled, row + 2), s3 + c * item(scaled, row + 3)
                        s4, s5 = s4 + c * item(scaled, row + 4), s5 + c * item(scaled, row + 5)
                        s6, s7 = s6 + c * item(scaled, row + 6), s7 + c * item(scaled, row + 7)
                    for i, products in enumerate((s4, s5, s6, s7)):
                        at = (k * width + top + 4 + i) * width + left
                        store(second, at, load(second, at) + products)
                elif top == left:  # half a vector will do on the diagonal, so two records share one
                    for row in range(band, band + n * LANES, 2 * LANES):
                        c = join(load(scaled, row), load(scaled, row + LANES))
                        s0 += c * join(item(scaled, row), item(scaled, row + LANES))
                        s1 += c * join(item(scaled, row + 1), item(scaled, row + LANES + 1))
                        s2 += c * join(item(scaled, row + 2), item(scaled, row + LANES + 2))
                        s3 += c * join(item(scaled, row + 3), item(scaled, row + LANES + 3))
                    s0, s1, s2, s3 = fold(s0), fold(s1), fold(s2), fold(s3)
                else:
                    for i in range(n):
                        c, row = load(scaled, left * TILE + i * LANES), band + i * LANES
                        s0 += c * item(scaled, row)
                        s1 += c * item(scaled, row + 1)
                        s2 += c * item(scaled, row + 2)
                        s3 += c * item(scaled, row + 3)
                for i, products in enumerate((s0, s1, s2, s3)):
                    at = (k * width + top + i) * width + left
                    store(second, at, load(second, at) + products)


@kernel
def tally_independent(
    lanes: np.ndarray,
    d: int,
    means: np.ndarray,
    some: range,
    responsibilities: np.ndarray,
    sums: tuple[np.ndarray, ...],
) -> None:
    """Add the deviations to `first`, and their squares to `second`."""
    (_, first, second), stride, width = sums, lanes.shape[1] * LANES, means.shape[1]
    for k in some:
        for j in range(0, d, 2):
            f0 = f1 = s0 = s1 = splat(0.0)
            for v in range(TILE // LANES):
                responsibility = load(responsibilities, k * TILE + v * LANES)
                c = load(lanes, v * stride + j * LANES) - item(means, k * width + j)
                weighted = responsibility * c
                f0 += weighted
                s0 += weighted * c
                c = load(lanes, v * stride + (j + 1) * LANES) - item(means, k * width + j + 1)
                weighted = responsibility * c
                f1 += weighted
                s1 += weighted * c
            first[k, j] += total(f0)
            first[k, j + 1] += total(f1)
            second[k, j] += total(s0)
            second[k, j + 1] += total(s1)
