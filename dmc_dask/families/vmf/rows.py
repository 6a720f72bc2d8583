"""Cell-by-cell work on dense and sparse rows alike. Sparse rows stay sparse."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.families.blocks import SparseRows
from dmc_dask.families.vmf.products import Rows


def check(block: Rows) -> None:
    if len(block.schema.columns) < 2:
        raise DataError("A direction needs two columns or more. Use the gaussian family.")
    if not isinstance(block, SparseRows) and not block.complete:
        column = block.schema.numeric[np.isnan(block.values).any(axis=0).argmax()]
        raise DataError(
            f"Column {column!r} is absent or has a missing cell, and a direction needs every "
            "cell. Write 0 where a term does not occur, or use the gaussian family."
        )


def cells(block: Rows) -> np.ndarray:
    return block.matrix.data if isinstance(block, SparseRows) else block.values


def with_cells(block: Rows, changed: np.ndarray) -> Rows:
    if not isinstance(block, SparseRows):
        return replace(block, values=changed)
    old = block.matrix
    matrix = type(old)((changed, old.indices, old.indptr), shape=old.shape)
    if not changed.all():
        matrix = matrix.copy()  # the indices may be the caller's
        matrix.eliminate_zeros()
    return replace(block, matrix=matrix)


def scale_columns(block: Rows, factors: np.ndarray) -> Rows:
    per_cell = factors[block.matrix.indices] if isinstance(block, SparseRows) else factors
    return with_cells(block, cells(block) * per_cell)


def unit_length(block: Rows) -> Rows:
    """Rows of length 1. An empty row has no direction, and gets weight 0."""
    lengths = np.sqrt(squared_lengths(block))
    if isinstance(block, SparseRows):
        divisors = lengths.repeat(np.diff(block.matrix.indptr))
    else:
        divisors = lengths[:, None]
    block = with_cells(block, cells(block) / np.where(divisors > 0, divisors, np.inf))
    return block if lengths.all() else block.reweighted(lengths > 0)


def squared_lengths(block: Rows) -> np.ndarray:
    if isinstance(block, SparseRows):
        return np.asarray(block.matrix.power(2).sum(axis=1))
    return np.einsum("ij,ij->i", block.values, block.values)


def row_lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def holders(block: Rows) -> np.ndarray:
    """In how many records each column is not zero."""
    if isinstance(block, SparseRows):
        return np.bincount(block.matrix.indices, minlength=block.matrix.shape[1])
    return np.count_nonzero(block.values, axis=0)
