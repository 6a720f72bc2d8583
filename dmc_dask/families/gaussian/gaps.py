"""Missing cells, exactly. Rows that lack many go to `marginals` instead.

Under each component, a row's missing cells have a conditional mean and covariance. With the mean
filled in, the kernels for complete rows give the right answer up to a term in that covariance.
The conditioning runs over LANES components at once, so these arrays put the component last.
"""

import numpy as np

from dmc_dask.families.gaussian.kernels import TILE
from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import LANES, item, load, log, splat, store

# Of one tile: each missing cell's row and column, where its row of the conditional covariance
# starts in `spreads`, how long that row is, and at which cell that row begins.
ROW, COLUMN, SPREAD, LENGTH, FIRST = range(5)
_LOG_TAU = np.log(2 * np.pi)


@kernel
def find_gaps(rows: np.ndarray, n: int, correlated: bool, cells: np.ndarray) -> tuple[int, int]:
    """Describe the tile's missing cells; count them, and the entries of their covariances."""
    n_cells = n_entries = previous = 0
    for i in range(n):
        first = n_cells
        for j in range(rows.shape[1]):
            cells[np.uint64(n_cells), COLUMN] = j
            n_cells += np.isnan(item(rows, i * rows.shape[1] + j))
        m = n_cells - first
        # A column that a site lacks gives row after row the same covariance.
        repeats = correlated and m == first - previous
        for a in range(m if repeats else 0):
            repeats &= cells[first + a, COLUMN] == cells[previous + a, COLUMN]
        for a in range(m):
            cell, length = first + a, m if correlated else 1
            cells[cell, ROW], cells[cell, LENGTH] = i, length
            cells[cell, FIRST] = first if correlated else cell
            cells[cell, SPREAD] = cells[previous + a, SPREAD] if repeats else n_entries
            n_entries += 0 if repeats else length
        previous = first if m else previous
    return n_cells, n_entries


@kernel
def condition(
    rows: np.ndarray, cells: np.ndarray, n_entries: int, means: np.ndarray, precisions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Conditional means per cell, conditional covariances, and log density corrections per row.

    means is (d, k), and precisions (d, d, k), or (d, 1, k) for independent columns.
    """
    d, reach, k = precisions.shape
    fills, spreads = np.empty((len(cells), k)), np.empty((n_entries, k))
    corrections, pulls, deviations = np.zeros((TILE, k)), np.empty(d * LANES), np.empty(d * LANES)
    if reach == 1:
        _condition_independent(cells, means, precisions, fills, spreads, corrections)
        return fills, spreads, corrections
    first, inverted, terms = 0, -1, np.empty(k)
    while first < len(cells):
        i, at, m = cells[first, ROW], cells[first, SPREAD], cells[first, LENGTH]
        for lane in range(0, k, LANES):
            if at != inverted:
                for a in range(m):
                    for b in range(m):
                        entry = cells[first + a, COLUMN] * d + cells[first + b, COLUMN]
                        precision = load(precisions, entry * k + lane)
                        store(spreads, (at + a * m + b) * k + lane, precision)
                log_determinant = _invert(spreads, at * k + lane, m, k)
                store(terms, lane, 0.5 * (m * _LOG_TAU - log_determinant))
            store(corrections, i * k + lane, load(terms, lane))
            for j in range(d):
                store(deviations, j * LANES, rows[i, j] - load(means, j * k + lane))
            for a in range(m):
                store(deviations, cells[first + a, COLUMN] * LANES, splat(0.0))
            for a in range(m):
                pull, row = splat(0.0), cells[first + a, COLUMN] * d
                for j in range(d):
                    pull += load(deviations, j * LANES) * load(precisions, (row + j) * k + lane)
                store(pulls, a * LANES, pull)
            for a in range(m):
                fill = load(means, cells[first + a, COLUMN] * k + lane)
                for b in range(m):
                    fill -= load(spreads, (at + a * m + b) * k + lane) * load(pulls, b * LANES)
                store(fills, (first + a) * k + lane, fill)
        first, inverted = first + m, at
    return fills, spreads, corrections


@kernel
def _condition_independent(
    cells: np.ndarray,
    means: np.ndarray,
    precisions: np.ndarray,
    fills: np.ndarray,
    spreads: np.ndarray,
    corrections: np.ndarray,
) -> None:
    k, terms, variances = means.shape[1], np.empty(means.shape), np.empty(means.shape)
    for at in range(0, means.size, LANES):
        store(terms, at, 0.5 * (_LOG_TAU - log(load(precisions, at))))
        store(variances, at, 1.0 / load(precisions, at))
    for a in range(len(cells)):
        for lane in range(0, k, LANES):
            row, column = cells[a, ROW] * k + lane, cells[a, COLUMN] * k + lane
            store(fills, a * k + lane, load(means, column))
            store(spreads, a * k + lane, load(variances, column))
            store(corrections, row, load(corrections, row) + load(terms, column))


@kernel
def _invert(matrices: np.ndarray, at: int, m: int, stride: int) -> float:
    """Gauss-Jordan on a positive definite m x m matrix per lane; returns the log determinants."""
    log_determinant = splat(0.0)
    for p in range(m):
        pivot_row = at + p * m * stride
        pivot = load(matrices, pivot_row + p * stride)
        log_determinant += log(pivot)
        scale = 1.0 / pivot
        store(matrices, pivot_row + p * stride, splat(1.0))
        for b in range(m):
            store(matrices, pivot_row + b * stride, load(matrices, pivot_row + b * stride) * scale)
        for a in range(m):
            if a != p:
                row = at + a * m * stride
                factor = load(matrices, row + p * stride)
                store(matrices, row + p * stride, splat(0.0))
                for b in range(m):
                    change = factor * load(matrices, pivot_row + b * stride)
                    store(matrices, row + b * stride, load(matrices, row + b * stride) - change)
    return log_determinant


@kernel
def fill_tile(
    cells: np.ndarray, fills: np.ndarray, c: int, lanes: np.ndarray, rows: np.ndarray
) -> None:
    for a in range(len(cells)):
        i, j = np.uint64(cells[a, ROW]), np.uint64(cells[a, COLUMN])
        rows[i, j] = lanes[i // np.uint64(LANES), j, i % np.uint64(LANES)] = fills[a, c]


@kernel
def tally_gaps(
    cells: np.ndarray,
    spreads: np.ndarray,
    responsibilities: np.ndarray,
    second: np.ndarray,
    unseen: np.ndarray,
) -> None:
    """Add the conditional covariances to `second`, and the responsibilities to `unseen`.

    second: (d, d or 1, k).
    """
    _, reach, k = second.shape
    by_row = np.zeros((TILE, k))
    for c in range(len(responsibilities)):
        for i in range(TILE):
            by_row[i, c] = responsibilities[c, i]
    for a in range(len(cells)):
        j = cells[a, COLUMN]
        for lane in range(0, k, LANES):
            responsibility = load(by_row, cells[a, ROW] * k + lane)
            store(unseen, j * k + lane, load(unseen, j * k + lane) + responsibility)
            for b in range(cells[a, LENGTH]):
                column = cells[cells[a, FIRST] + b, COLUMN] if reach > 1 else 0
                at = (j * reach + column) * k + lane
                spread = load(spreads, (cells[a, SPREAD] + b) * k + lane)
                store(second, at, load(second, at) + responsibility * spread)
