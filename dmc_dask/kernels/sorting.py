"""Sorting a table's columns."""

import numpy as np

_BAND = 1 << 16  # cells that stay in the cache while they are transposed


def sorted_columns(values: np.ndarray) -> np.ndarray:
    """Each column in rising order, with NaN last.

    NumPy sorts runs that are contiguous in memory twice as fast, even with the copy.
    """
    columns = by_column(values)
    columns.sort()
    return columns.T


def by_column(values: np.ndarray) -> np.ndarray:
    """A copy with a row for each column."""
    columns = np.empty(values.shape[::-1], values.dtype)
    step = max(_BAND // max(len(columns), 1), 64)
    for start in range(0, len(values), step):
        columns[:, start : start + step] = values[start : start + step].T
    return columns
