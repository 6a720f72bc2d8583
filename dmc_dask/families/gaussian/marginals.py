"""Rows with many missing cells, from the covariance of their observed cells alone.

`gaps` inverts a matrix as large as a row's missing part, and this one as large as its observed
part. Let P be that inverse, with zeros in the missing columns, and z = P (x - mean). Under the
covariance S, the deviation's expected value is S z, and that of its outer product is
S + S (z z' - P) S. So the kernel sums z and z z' - P, and S is applied once, at the end.

A vector holds LANES components of one row or, where they take only half of it, of two rows.
"""

from __future__ import annotations

import numpy as np

from dmc_dask.families.gaussian.kernels import aligned_zeros
from dmc_dask.families.gaussian.parameters import GaussianComponents, Moments
from dmc_dask.families.posterior import normalise
from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import LANES, item, join, load, log, maximum, splat, store

SCORE, TALLY, BOTH = range(3)  # what a pass computes: log densities, statistics, or both
_HALF = LANES // 2
_LOG_TAU = np.log(2 * np.pi)
_LEAST_MISSING = 0.4  # the share of a row at which both ways take about as long
_OVERHEAD = 100_000  # the time of a second pass's setting up, in multiplications

Arrays = tuple[np.ndarray, ...]


def suited(values: np.ndarray) -> np.ndarray:
    """The positions of the rows that cost less here than in `gaps`, by their number of gaps."""
    n_gaps = _new_gaps(values)
    rows = np.flatnonzero(n_gaps >= _LEAST_MISSING * values.shape[1])
    if (n_gaps[rows] ** 3.0).sum() < _OVERHEAD + values.size:  # the other rows must be copied
        return rows[:0]
    return rows[np.argsort(n_gaps[rows], kind="stable")]


def run(
    mode: int,
    components: GaussianComponents,
    values: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    log_weights: np.ndarray,
    outside: np.ndarray,
) -> tuple[np.ndarray, float, Moments]:
    """Counts, log-likelihood and moments of `rows`. `outside` is as in `estep`."""
    (k, d), roots = components.means.shape, components.roots
    model = components.marginals_by_lane
    n_lanes = model[0].shape[1]
    sums = tuple(aligned_zeros(size * n_lanes) for size in (1, d, d, d * d))
    given = (mode, values, weights, rows, model, log_weights, outside)
    log_likelihood = _pass(*given, sums)

    def by_component(lanes: np.ndarray) -> np.ndarray:
        parts = lanes.reshape(-1, n_lanes).T
        return parts[:k] + parts[_HALF : _HALF + k] if k <= _HALF else parts[:k]

    counts, observed, first, second = map(by_component, sums)
    second = second.reshape(k, d, d)
    second = second + np.tril(second, -1).mT
    # Applying S through its factors keeps the precision of its narrow directions.
    second = roots @ (counts[:, :, None] * np.eye(d) + roots.mT @ second @ roots) @ roots.mT
    first = (roots @ (roots.mT @ first[:, :, None]))[:, :, 0]
    return counts[:, 0], log_likelihood, Moments(first, (second + second.mT) / 2, observed)


@kernel
def _new_gaps(values: np.ndarray) -> np.ndarray:
    """Each row's number of gaps; 0 if the row before has the same, whose work `gaps` reuses."""
    n_gaps, d = np.zeros(len(values), np.int64), values.shape[1]
    for i in range(len(values)):
        before, n, changes = max(i - 1, 0), 0, 0
        for j in range(d):
            gap = np.isnan(item(values, i * d + j))
            n += gap
            changes += gap != np.isnan(item(values, before * d + j))
        n_gaps[i] = n if changes else 0
    return n_gaps


@kernel
def _pass(
    mode: int,
    values: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    model: Arrays,
    log_weights: np.ndarray,
    outside: np.ndarray,
    sums: Arrays,
) -> float:
    """Add to the counts, the observed cells, z and the lower triangle of z z' - P."""
    d, n_lanes = model[0].shape
    k = len(log_weights) if mode == BOTH else len(outside)
    size = (d + 1) * (d + 2) // 2 * LANES
    matrices, panel = aligned_zeros(size * (n_lanes // LANES)), aligned_zeros(5 * (d + 1) * LANES)
    columns, seen = np.zeros((2, d + 1), np.int64), np.zeros(2, np.int64)
    lanes, scores, per_row = np.zeros(n_lanes), np.zeros((k, LANES)), np.zeros(LANES)
    done, log_likelihood = 0, 0.0
    while done < len(rows):
        n_rows = 2 if k <= _HALF and done + 1 < len(rows) else 1
        for r in range(n_rows):
            n, row = 0, rows[done + r] * d
            for j in range(d):
                columns[r, np.uint64(n)] = j
                n += not np.isnan(item(values, row + j))
            seen[r] = n
        n = seen[0]
        n_rows = n_rows if seen[1] == n else 1
        pair = rows[done], rows[done + n_rows - 1]

        for lane in range(0, n_lanes, LANES):
            at = lane // LANES * size
            _gather(values, pair, columns, n, model, lane, matrices, at, panel)
            log_determinant = _eliminate(matrices, at, n, panel, mode != SCORE)
            corner = load(matrices, at + (n * (n + 1) // 2 + n) * LANES)
            store(lanes, lane, 0.5 * (corner - log_determinant - n * _LOG_TAU))
        for r in range(n_rows):
            for c in range(k):
                scores[c, r] = lanes[r * _HALF + c]
        if mode == BOTH:
            normalise(scores, log_weights, per_row)

        for r in range(n_rows):
            i = pair[r]
            if mode == SCORE:
                for c in range(k):
                    outside[c, i] = scores[c, r]
                continue
            weight = weights[i] if len(weights) else 1.0
            log_likelihood += weight * per_row[r]
            lanes[:] = 0
            for c in range(k):
                lanes[r * _HALF + c] = weight * scores[c, r] if mode == BOTH else outside[c, i]
            _scatter(matrices, size, columns, r, n, lanes, sums)
        done += n_rows
    return log_likelihood


@kernel
def _gather(
    values: np.ndarray,
    pair: tuple[int, int],
    columns: np.ndarray,
    n: int,
    model: Arrays,
    lane: int,
    matrix: np.ndarray,
    at: int,
    panel: np.ndarray,
) -> None:
    """The lower triangle of the observed cells' covariance, then a row of their deviations.

    The least that each pivot can be goes into every fifth vector of `panel`.
    """
    (means, covariances, least), (d, n_lanes) = model, model[0].shape
    two, last = pair[0] != pair[1], at + n * (n + 1) // 2 * LANES
    for a in range(n):
        i, j = columns[0, a], columns[1, a]
        deviation = item(values, pair[0] * d + i) - load(means, i * n_lanes + lane)
        floor = load(least, i * n_lanes + lane)
        if two:
            deviation = join(deviation, item(values, pair[1] * d + j) - load(means, j * LANES))
            floor = join(floor, load(least, j * LANES))
            for b in range(a + 1):
                low = load(covariances, (i * d + columns[0, b]) * LANES)
                high = load(covariances, (j * d + columns[1, b]) * LANES)
                store(matrix, at + b * LANES, join(low, high))
        else:
            for b in range(a + 1):
                entry = load(covariances, (i * d + columns[0, b]) * n_lanes + lane)
                store(matrix, at + b * LANES, entry)
        store(matrix, last + a * LANES, deviation)
        store(panel, (5 * a + 4) * LANES, floor)
        at += (a + 1) * LANES
    store(matrix, last + n * LANES, splat(0.0))


@kernel
def _eliminate(matrix: np.ndarray, at: int, n: int, panel: np.ndarray, invert: bool) -> float:
    """The sweep operator on the first n of n + 1 rows; returns the log determinants.

    It leaves -P, then a row of z that ends in minus the squared distance. Unless `invert`, only
    that last entry is right. Each pivot changes the matrix by an outer product of its column.
    Four such columns wait in `panel`, so that the matrix is read and written once for all four.
    """
    log_determinant = splat(0.0)
    for block in range(0, n, 4):
        top, pivots = 0 if invert else block, min(4, n - block)
        r0 = r1 = r2 = r3 = splat(0.0)  # the pivots' reciprocals
        for i in range(top, n + 1 if pivots < 4 else 0):
            for t in range(pivots, 4):
                store(panel, (5 * i + t) * LANES, splat(0.0))
        for t in range(pivots):
            p = block + t
            own = 5 * p * LANES
            c0, c1 = load(panel, own) * r0, load(panel, own + LANES) * r1
            c2 = load(panel, own + 2 * LANES) * r2
            entry = at + (p * (p + 1) // 2 + top) * LANES
            for i in range(top, n + 1):
                u, waiting = load(matrix, entry), 5 * i * LANES
                if t > 0:
                    u -= c0 * load(panel, waiting)
                if t > 1:
                    u -= c1 * load(panel, waiting + LANES)
                if t > 2:
                    u -= c2 * load(panel, waiting + 2 * LANES)
                store(panel, waiting + t * LANES, u)
                store(matrix, entry, splat(0.0))
                entry += LANES if i < p else (i + 1) * LANES
            pivot = maximum(load(panel, own + t * LANES), load(panel, own + 4 * LANES))
            log_determinant += log(pivot)
            if t == 0:
                r0 = 1.0 / pivot
            elif t == 1:
                r1 = 1.0 / pivot
            elif t == 2:
                r2 = 1.0 / pivot
            else:
                r3 = 1.0 / pivot
            # With its row cleared and -1 here, the same outer product gives the pivot's own row.
            for s in range(t):
                store(panel, own + s * LANES, splat(0.0))
            store(panel, own + t * LANES, splat(-1.0))

        top = 0 if invert else block + pivots
        for i in range(n, top - 1, -2):  # row i, and the one above it, which is one shorter
            own, row = 5 * i * LANES, at + i * (i + 1) // 2 * LANES
            u0, u1 = load(panel, own), load(panel, own + LANES)
            u2, u3 = load(panel, own + 2 * LANES), load(panel, own + 3 * LANES)
            c0, c1, c2, c3 = u0 * r0, u1 * r1, u2 * r2, u3 * r3
            u = load(matrix, row + i * LANES)
            store(matrix, row + i * LANES, u - c0 * u0 - c1 * u1 - c2 * u2 - c3 * u3)
            own, above = 5 * max(i - 1, 0) * LANES, row - i * LANES
            e0, e1 = load(panel, own) * r0, load(panel, own + LANES) * r1
            e2, e3 = load(panel, own + 2 * LANES) * r2, load(panel, own + 3 * LANES) * r3
            for j in range(top, i):
                u0, u1 = load(panel, 5 * j * LANES), load(panel, (5 * j + 1) * LANES)
                u2, u3 = load(panel, (5 * j + 2) * LANES), load(panel, (5 * j + 3) * LANES)
                u, v = load(matrix, row + j * LANES), load(matrix, above + j * LANES)
                store(matrix, row + j * LANES, u - c0 * u0 - c1 * u1 - c2 * u2 - c3 * u3)
                store(matrix, above + j * LANES, v - e0 * u0 - e1 * u1 - e2 * u2 - e3 * u3)
    return log_determinant


@kernel
def _scatter(
    matrices: np.ndarray,
    size: int,
    columns: np.ndarray,
    r: int,
    n: int,
    responsibilities: np.ndarray,
    sums: Arrays,
) -> None:
    """Add row r of a pair. Its responsibilities are 0 in the other's lanes."""
    (counts, observed, first, second), n_lanes = sums, len(responsibilities)
    d = columns.shape[1] - 1
    for lane in range(0, n_lanes, LANES):
        weight, at = load(responsibilities, lane), lane // LANES * size
        last = at + n * (n + 1) // 2 * LANES
        store(counts, lane, load(counts, lane) + weight)
        for a in range(n):
            i, z = columns[r, a], load(matrices, last + a * LANES) * weight
            store(observed, i * n_lanes + lane, load(observed, i * n_lanes + lane) + weight)
            store(first, i * n_lanes + lane, load(first, i * n_lanes + lane) + z)
            for b in range(a + 1):
                entry = (i * d + columns[r, b]) * n_lanes + lane
                added = z * load(matrices, last + b * LANES) + load(second, entry)
                store(second, entry, added + weight * load(matrices, at + b * LANES))
            at += (a + 1) * LANES
