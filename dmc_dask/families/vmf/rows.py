"""Cell-by-cell work on dense and sparse rows alike. Sparse rows stay sparse."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.families.vmf import sparse
from dmc_dask.families.vmf.memory import aligned
from dmc_dask.families.vmf.products import Rows
from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.kernels.simd import item
from dmc_dask.records.blocks import SparseRows
from dmc_dask.records.schema import Schema

_TERMS = 32  # taken at once from vectors that lie in memory term by term


def cells(block: Rows) -> np.ndarray:
    return block.matrix.data if isinstance(block, SparseRows) else block.values


def with_cells(block: Rows, changed: np.ndarray) -> Rows:
    if not isinstance(block, SparseRows):
        return replace(block, values=changed)
    block = block.with_data(changed)
    if not (changed == 0).any():
        return block
    matrix = block.matrix.copy()  # the indices may be the caller's
    matrix.eliminate_zeros()
    return replace(block, matrix=matrix)


def without_gaps(block: Rows) -> Rows:
    """With 0 in each missing cell."""
    if isinstance(block, SparseRows) or block.complete:
        return block
    return replace(block, values=np.nan_to_num(block.values))


def scale_columns(block: Rows, factors: np.ndarray) -> Rows:
    per_cell = factors[block.matrix.indices] if isinstance(block, SparseRows) else factors
    return with_cells(block, cells(block) * per_cell)


def unit_length(block: Rows) -> Rows:
    """Rows of length 1. An empty row has no direction, and gets weight 0."""
    if len(block.schema.columns) < 2:
        raise DataError("A direction needs two columns or more. Use the gaussian family.")
    given = plain(cells(block))
    scaled, lengths = aligned(*given.shape), np.empty(len(block))
    has_zeros = _scale_runs(given.ravel(), _bounds(block), scaled.ravel(), lengths)
    if np.isnan(lengths).any():
        column = block.schema.numeric[np.isnan(given).any(axis=0).argmax()]
        raise DataError(
            f"Column {column!r} is absent or has a missing cell, and a direction needs every "
            "cell. Fill it in, or use the gaussian family."
        )
    if isinstance(block, SparseRows) and not has_zeros:
        block = block.with_data(scaled)
    else:
        block = with_cells(block, scaled)
    return block if lengths.all() else block.reweighted(lengths > 0)


@kernel
def _scale_runs(
    values: np.ndarray, bounds: np.ndarray, out: np.ndarray, lengths: np.ndarray
) -> bool:
    """Divide each run of values by its length; say whether a zero is among the results."""
    has_zeros = False
    for i in range(len(lengths)):
        squares = 0.0
        for at in range(bounds[i], bounds[i + 1]):
            squares += item(values, at) ** 2
        lengths[i] = np.sqrt(squares)
        scale = 1 / lengths[i] if squares > 0 else 0.0
        for at in range(bounds[i], bounds[i + 1]):
            value = item(values, at) * scale
            out[np.uint64(at)] = value
            has_zeros |= value == 0
    return has_zeros


def group_sums(block: Rows, groups: np.ndarray, k: int) -> np.ndarray:
    """(k, d): the weighted sum of each group's rows."""
    terms = plain(block.matrix.indices, np.int32) if isinstance(block, SparseRows) else None
    values, weights = plain(cells(block)).ravel(), plain(block.record_weights())
    sums = np.zeros((k, len(block.schema.columns)))
    _add_runs(values, terms, _bounds(block), plain(groups, np.int64), weights, sums)
    return sums


@kernel
def _add_runs(
    values: np.ndarray,
    terms: np.ndarray | None,
    bounds: np.ndarray,
    groups: np.ndarray,
    weights: np.ndarray,
    sums: np.ndarray,
) -> None:
    for i in range(len(groups)):
        own, first, weight = sums[groups[i]], bounds[i], weights[i]
        for at in range(bounds[i + 1] - first):
            column = at if terms is None else terms[first + at]
            own[np.uint64(column)] += weight * item(values, first + at)


def _bounds(block: Rows) -> np.ndarray:
    """Where each row starts among the cells, and where the last one ends."""
    if isinstance(block, SparseRows):
        return block.matrix.indptr.astype(np.int64)
    return np.arange(len(block) + 1) * block.values.shape[1]


def squared_lengths(block: Rows) -> np.ndarray:
    if isinstance(block, SparseRows):
        return np.asarray(block.with_data(block.matrix.data**2).matrix.sum(axis=1))
    return np.einsum("ij,ij->i", block.values, block.values)


def row_lengths(vectors: np.ndarray) -> np.ndarray:
    if vectors.flags.c_contiguous:
        return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    squares = np.zeros((_TERMS, len(vectors)))
    sparse.add_squares(plain(vectors.T).ravel(), squares.ravel())
    return np.sqrt(squares.sum(axis=0))


def scale_rows(vectors: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Vectors that lie in memory term by term stay so."""
    if vectors.flags.c_contiguous:
        return vectors * factors[:, None]
    out = aligned(*vectors.T.shape)
    sparse.multiply(plain(vectors.T).ravel(), np.tile(factors, _TERMS), out.ravel())
    return out.T


def common_columns(block: Rows, least: int) -> Rows:
    """The columns that this many records hold, or else those that the most do."""
    counts = holders(block)
    kept = np.flatnonzero(counts >= min(least, counts.max()))
    if len(kept) == len(counts):
        return block
    block = replace(block, schema=Schema.positional(len(kept)))
    if isinstance(block, SparseRows):
        return replace(block, matrix=block.matrix[:, kept])
    return replace(block, values=block.values.take(kept, axis=1))


def holders(block: Rows) -> np.ndarray:
    """In how many records each column is not zero."""
    if isinstance(block, SparseRows):
        return np.bincount(block.matrix.indices, minlength=block.matrix.shape[1])
    return np.count_nonzero(block.values, axis=0)
