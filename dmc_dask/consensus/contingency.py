"""Contingency tables of input clusters against clusters, stored so that kernels can update them.

With thousands of clusters nearly all cells are empty, so a table is a CSR array. A row that could
have many counts has all k cells, in order. Any other row has a slot for each of its objects, which
is enough wherever they move, and a slot whose count is 0 is free.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from dmc_dask.kernels.jit import kernel

DENSE_CELLS = 1 << 20  # a table up to this size stays in the cache, and has only full rows
_VECTOR_GAIN = 8  # how many cells of a full row are read in the time of one slot

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # a table's indptr, indices and data


def contingency(
    rows: np.ndarray, counts: np.ndarray, labels: np.ndarray, shape: tuple[int, int]
) -> csr_array:
    """Add each row's count to its input clusters, in the column of its label. -1 counts nowhere."""
    n_inputs, k = shape
    lengths = np.full(n_inputs, k)
    if n_inputs * k > DENSE_CELLS:
        members = np.bincount(rows.ravel() + 1, minlength=n_inputs + 1)[1:]
        lengths = np.where(members * _VECTOR_GAIN < k, members, k)
    starts = np.append(0, np.cumsum(lengths))
    columns = np.arange(starts[-1]) - starts[:-1].repeat(lengths)
    table = csr_array((np.zeros(starts[-1]), columns, starts), shape=shape)
    _add_counts(arrays(table), k, rows, counts, labels.astype(np.int32))
    return table


def arrays(table: csr_array) -> Arrays:
    """For a kernel, in one type. Changes reach the tables that `contingency` makes."""
    return np.asarray(table.indptr, np.int64), np.asarray(table.indices, np.int64), table.data


def row_of_cells(table: csr_array) -> np.ndarray:
    return np.arange(table.shape[0]).repeat(np.diff(table.indptr))


def row_sums(table: csr_array) -> np.ndarray:
    return np.asarray(table @ np.ones(table.shape[1]))


@kernel
def find_slot(table: Arrays, h: int, c: int | np.integer) -> int:
    """The slot of row h that holds column c, else the first free one. Not for full rows."""
    starts, columns, cells = table
    free = starts[h + 1]
    for at in range(starts[h], starts[h + 1]):
        if cells[np.uint64(at)] == 0:
            free = min(free, at)
        elif columns[np.uint64(at)] == c:
            return at
    return int(free)


@kernel
def _add_counts(
    table: Arrays, k: int, rows: np.ndarray, counts: np.ndarray, labels: np.ndarray
) -> None:
    starts, columns, cells = table
    full = len(cells) == k * (len(starts) - 1)
    for i in range(len(rows)):
        label, count = labels[i], counts[i]
        if label < 0:
            continue
        for q in range(rows.shape[1]):
            h = rows[i, q]
            if h < 0:
                continue
            if full:
                cells[np.uint64(h * k + label)] += count
                continue
            at = starts[h]
            if starts[h + 1] - at == k:
                at += label
            else:  # slots fill from the left here, so the first free one ends the search
                while cells[np.uint64(at)] and columns[np.uint64(at)] != label:
                    at += 1
            columns[at] = label
            cells[at] += count
