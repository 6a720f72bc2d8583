"""Kernels for dense rows, which work on a tile of rows small enough to stay in the cache."""

import numpy as np

from dmc_dask.families.jit import kernel
from dmc_dask.families.posterior import normalise
from dmc_dask.families.simd import LANES, item, load, splat, store

NEGLIGIBLE = 1e-14  # a share this far below its record's whole weight cannot move a sum
_ROWS = 6  # multiplied at once; more would not fit in the registers of AVX2
_TILE = _ROWS * LANES


def packed(vectors: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Scaled (k, d) vectors as (k / LANES, d, LANES), padded with zeros."""
    k, d = vectors.shape
    padded = np.zeros((k + -k % LANES, d))
    padded[:k] = vectors * scales[:, None]
    return padded.reshape(-1, LANES, d).swapaxes(1, 2).copy()


@kernel
def project(values: np.ndarray, slopes: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    (n, d), k, found = values.shape, len(out), np.zeros(_ROWS * LANES)
    last = (n - 1) * d
    for i in range(0, n, _ROWS):
        # Past the end, the last row stands in.
        r0, r1, r2 = i * d, min((i + 1) * d, last), min((i + 2) * d, last)
        r3, r4, r5 = min((i + 3) * d, last), min((i + 4) * d, last), min((i + 5) * d, last)
        for lane in range(0, k, LANES):
            p0 = p1 = p2 = p3 = p4 = p5 = splat(0.0)
            for t in range(d):
                slope = load(slopes, lane * d + t * LANES)
                p0 += item(values, r0 + t) * slope
                p1 += item(values, r1 + t) * slope
                p2 += item(values, r2 + t) * slope
                p3 += item(values, r3 + t) * slope
                p4 += item(values, r4 + t) * slope
                p5 += item(values, r5 + t) * slope
            store(found, 0, p0)
            store(found, LANES, p1)
            store(found, 2 * LANES, p2)
            store(found, 3 * LANES, p3)
            store(found, 4 * LANES, p4)
            store(found, 5 * LANES, p5)
            for j in range(lane, min(lane + LANES, k)):
                for row in range(min(_ROWS, n - i)):
                    value = item(found, row * LANES + j - lane) + item(offsets, j)
                    out[np.uint64(j), np.uint64(i + row)] = value


@kernel
def add_rows(values: np.ndarray, shares: np.ndarray, least: np.ndarray, sums: np.ndarray) -> None:
    """Three components at a time, over the rows that matter to any of them."""
    (n, d), (k, stride) = values.shape, shares.shape
    rows, factors = np.empty(_TILE, np.int64), np.empty((3, _TILE))
    wide = d - d % (2 * LANES)
    for start in range(0, n, _TILE):
        for j in range(0, k, 3):
            # Past the end, the last component stands in, and so gets the same sums stored again.
            j1, j2, count = min(j + 1, k - 1), min(j + 2, k - 1), 0
            for i in range(start, min(start + _TILE, n)):
                f0, f1 = item(shares, j * stride + i), item(shares, j1 * stride + i)
                f2, at = item(shares, j2 * stride + i), np.uint64(count)
                rows[at], factors[0, at], factors[1, at], factors[2, at] = i * d, f0, f1, f2
                count += f0 + f1 + f2 > item(least, i)
            for t in range(0, wide if count else 0, 2 * LANES):
                a, b, c = j * d + t, j1 * d + t, j2 * d + t
                a0, b0, c0 = load(sums, a), load(sums, b), load(sums, c)
                a1, b1, c1 = load(sums, a + LANES), load(sums, b + LANES), load(sums, c + LANES)
                for r in range(count):
                    cell = rows[r] + t
                    f0, f1 = item(factors, r), item(factors, _TILE + r)
                    f2, x = item(factors, 2 * _TILE + r), load(values, cell)
                    a0, b0, c0 = a0 + f0 * x, b0 + f1 * x, c0 + f2 * x
                    x = load(values, cell + LANES)
                    a1, b1, c1 = a1 + f0 * x, b1 + f1 * x, c1 + f2 * x
                store(sums, a, a0)
                store(sums, b, b0)
                store(sums, c, c0)
                store(sums, a + LANES, a1)
                store(sums, b + LANES, b1)
                store(sums, c + LANES, c1)
            for t in range(wide, d):
                s0, s1, s2 = sums[j, t], sums[j1, t], sums[j2, t]
                for r in range(count):
                    value = item(values, rows[r] + t)
                    s0 += item(factors, r) * value
                    s1 += item(factors, _TILE + r) * value
                    s2 += item(factors, 2 * _TILE + r) * value
                sums[j, t], sums[j1, t], sums[j2, t] = s0, s1, s2


@kernel
def expect(
    values: np.ndarray,
    weights: np.ndarray,
    slopes: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
    sums: np.ndarray,
) -> float:
    k, log_likelihood = len(counts), 0.0
    shares, least, per_record = np.zeros((k, _TILE)), np.zeros(_TILE), np.zeros(_TILE)
    zeros = np.zeros(k)
    for start in range(0, len(values), _TILE):
        tile, own = values[start : start + _TILE], weights[start : start + _TILE]
        project(tile, slopes, zeros, shares)
        normalise(shares, offsets, per_record)
        for i in range(len(own)):
            log_likelihood += own[i] * per_record[i]
            least[i] = NEGLIGIBLE * own[i]
        for j in range(k):
            share, count = shares[j], 0.0
            for i in range(len(own)):
                share[i] *= own[i]
                count += share[i]
            counts[j] += count
        add_rows(tile, shares, least, sums)
    return log_likelihood
