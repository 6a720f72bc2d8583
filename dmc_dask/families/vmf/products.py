"""The two matrix products of an EM step, for dense and for sparse rows.

In many dimensions a record belongs almost wholly to one component, so the sums skip most of the
work that a general product would do.
"""

from __future__ import annotations

import numpy as np

from dmc_dask.families.posterior import posterior
from dmc_dask.families.vmf import dense, sparse
from dmc_dask.families.vmf.memory import filled
from dmc_dask.kernels.jit import plain
from dmc_dask.records.blocks import SparseRows, Table

Rows = Table | SparseRows


def project(
    block: Rows, vectors: np.ndarray, scales: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """(k, n): scales[j] times the product of vectors[j] with record i, plus offsets[j]."""
    out, scales = np.empty((len(vectors), len(block))), plain(scales)
    if isinstance(block, SparseRows):
        sparse.project(*_csr(block), plain(vectors.T), scales, offsets, out)
    else:
        dense.project(plain(block.values), dense.packed(vectors, scales), offsets, out)
    return out


def weighted_sums(block: Rows, responsibilities: np.ndarray) -> np.ndarray:
    """responsibilities @ rows, of shape (k, d). For sparse rows it lies in memory term by term."""
    k, d, responsibilities = (
        len(responsibilities),
        len(block.schema.columns),
        plain(responsibilities),
    )
    least = dense.NEGLIGIBLE * responsibilities.sum(axis=0)
    if isinstance(block, SparseRows):
        sums = filled(0, d, k)
        sparse.add_rows(*_csr(block), responsibilities, least, sums)
        return sums.T
    sums = filled(0, k, d)
    dense.add_rows(plain(block.values), responsibilities, least, sums)
    return sums


def expect(
    block: Rows, vectors: np.ndarray, scales: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray]:
    """Counts, log-likelihood and sums, where `project` gives the weighted log densities."""
    weights = plain(block.record_weights())
    if isinstance(block, SparseRows):
        responsibilities = project(block, vectors, scales, np.zeros(len(vectors)))
        log_likelihood = float(posterior(responsibilities, offsets) @ weights)
        responsibilities *= weights
        return responsibilities.sum(axis=1), log_likelihood, weighted_sums(block, responsibilities)
    counts, sums = np.zeros(len(vectors)), filled(0, *vectors.shape)
    slopes = dense.packed(vectors, scales)
    return counts, dense.expect(plain(block.values), weights, slopes, offsets, counts, sums), sums


def _csr(block: SparseRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    matrix = block.matrix
    return plain(matrix.data), plain(matrix.indices, np.int32), plain(matrix.indptr, np.int64)
