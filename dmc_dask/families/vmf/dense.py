"""Kernels for dense rows, which work on a tile of rows small enough to stay in the cache."""

import numpy as np

from dmc_dask.families.posterior import normalise
from dmc_dask.families.vmf.memory import filled, prefetch
from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import LANES, item, load, splat, store

NEGLIGIBLE = 1e-14  # a responsibility this far below its record's whole weight cannot move a sum
_ROWS = 6  # multiplied at once; more would not fit in the registers of AVX2
_TILE = _ROWS * LANES


def packed(vectors: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Scaled (k, d) vectors as (k / LANES, d, LANES), padded with zeros."""
    k, d = vectors.shape
    padded = np.zeros((k + -k % LANES, d))
    padded[:k] = vectors * scales[:, None]
    return filled(padded.reshape(-1, LANES, d).swapaxes(1, 2), len(padded) // LANES, d, LANES)


@kernel
def project(values: np.ndarray, slopes: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """out[j, i] is row i times vector j of the `packed` slopes, plus offsets[j]."""
    (n, d), k, found = values.shape, len(out), np.zeros(_TILE * LANES)
    last = (n - 1) * d
    for start in range(0, n, _TILE):
        size = min(_TILE, n - start)
        for lane in range(0, k, LANES):
            for row in range(0, size, _ROWS):
                # Past the end, the last row stands in.
                r0 = (start + row) * d
                r1, r2, r3 = min(r0 + d, last), min(r0 + 2 * d, last), min(r0 + 3 * d, last)
                r4, r5 = min(r0 + 4 * d, last), min(r0 + 5 * d, last)
                p0 = p1 = p2 = p3 = p4 = p5 = splat(0.0)
                for t in range(d):
                    prefetch(values, r0 + _ROWS * (d + t))
                    slope = load(slopes, lane * d + t * LANES)
                    p0 += item(values, r0 + t) * slope
                    p1 += item(values, r1 + t) * slope
                    p2 += item(values, r2 + t) * slope
                    p3 += item(values, r3 + t) * slope
                    p4 += item(values, r4 + t) * slope
                    p5 += item(values, r5 + t) * slope
                store(found, row * LANES, p0)
                store(found, (row + 1) * LANES, p1)
                store(found, (row + 2) * LANES, p2)
                store(found, (row + 3) * LANES, p3)
                store(found, (row + 4) * LANES, p4)
                store(found, (row + 5) * LANES, p5)
            for j in range(lane, min(lane + LANES, k)):
                own, offset = out[j], offsets[j]
                for row in range(size):
                    own[np.uint64(start + row)] = item(found, row * LANES + j - lane) + offset


@kernel
def add_rows(
    values: np.ndarray, responsibilities: np.ndarray, least: np.ndarray, sums: np.ndarray
) -> None:
    """Four components at a time, over the rows that matter to any of them."""
    (n, d), (k, stride) = values.shape, responsibilities.shape
    rows, parts = np.empty(_TILE, np.int64), np.empty(4 * _TILE)
    wide = d - d % LANES
    for start in range(0, n, _TILE):
        for j in range(0, k, 4):
            # Past the end the last component stands in, and gets the same sums stored again.
            group, count = (j, min(j + 1, k - 1), min(j + 2, k - 1), min(j + 3, k - 1)), 0
            for i in range(start, min(start + _TILE, n)):
                rows[np.uint64(count)], together = i * d, 0.0
                for member in range(4):
                    responsibility = item(responsibilities, group[member] * stride + i)
                    parts[np.uint64(4 * count + member)] = responsibility
                    together += responsibility
                count += together > item(least, i)
            for t in range(0, wide if count else 0, LANES):
                a, b, c, e = j * d + t, group[1] * d + t, group[2] * d + t, group[3] * d + t
                v0, v1, v2, v3 = load(sums, a), load(sums, b), load(sums, c), load(sums, e)
                for r in range(count):
                    cells = load(values, rows[np.uint64(r)] + t)
                    v0 += item(parts, 4 * r) * cells
                    v1 += item(parts, 4 * r + 1) * cells
                    v2 += item(parts, 4 * r + 2) * cells
                    v3 += item(parts, 4 * r + 3) * cells
                store(sums, a, v0)
                store(sums, b, v1)
                store(sums, c, v2)
                store(sums, e, v3)
            for t in range(wide, d):
                s0 = s1 = s2 = s3 = 0.0
                for r in range(count):
                    x = item(values, rows[np.uint64(r)] + t)
                    s0, s1 = s0 + x * item(parts, 4 * r), s1 + x * item(parts, 4 * r + 1)
                    s2, s3 = s2 + x * item(parts, 4 * r + 2), s3 + x * item(parts, 4 * r + 3)
                for member in range(min(4, k - j)):
                    sums[j + member, t] += (s0, s1, s2, s3)[member]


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
    responsibilities, least, per_record = np.zeros((k, _TILE)), np.zeros(_TILE), np.zeros(_TILE)
    zeros = np.zeros(k)
    for start in range(0, len(values), _TILE):
        tile, own = values[start : start + _TILE], weights[start : start + _TILE]
        project(tile, slopes, zeros, responsibilities)
        normalise(responsibilities, offsets, per_record)
        for i in range(len(own)):
            log_likelihood += own[i] * per_record[i]
            least[i] = NEGLIGIBLE * own[i]
        for j in range(k):
            responsibility, count = responsibilities[j], 0.0
            for i in range(len(own)):
                responsibility[i] *= own[i]
                count += responsibility[i]
            counts[j] += count
        add_rows(tile, responsibilities, least, sums)
    return log_likelihood
