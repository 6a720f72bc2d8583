"""NMI and ANMI of labels of any type."""

from __future__ import annotations

from typing import Any

import numpy as np

from dmc_dask.consensus.contingency import row_sums
from dmc_dask.consensus.information import Information
from dmc_dask.consensus.labelings import as_matrix, as_weights, encode
from dmc_dask.consensus.problem import Inputs, Problem
from dmc_dask.errors import DataError


def nmi(a: Any, b: Any) -> float:
    """Mutual information over the geometric mean of the entropies, on the objects both label."""
    return anmi(_column(a), b)


def anmi(labelings: Any, labels: Any, weights: Any = None) -> float:
    """The mean NMI between `labels` and each column of `labelings`.

    Each labeling counts by the number of objects that it labels, times its weight.
    """
    matrix, names = as_matrix(labelings)
    coded, ours = encode(matrix, names), encode(_column(labels), ["labels"]).codes[:, 0]
    if len(ours) != len(coded.codes):
        raise DataError(f"There are {len(ours)} labels for {len(coded.codes)} objects.")
    starts = np.cumsum([0, *(max(len(values), 1) for values in coded.values)])
    rows = np.where(coded.codes < 0, -1, coded.codes + starts[:-1]).astype(np.int32)
    inputs = Inputs(starts, as_weights(weights, names))
    table = Problem(inputs, rows, np.ones(len(rows))).table(ours)
    if not row_sums(table) @ inputs.weights[inputs.owners]:
        raise DataError("No object is labelled on both sides, so there is nothing to compare.")
    return Information.of(inputs, table).anmi


def _column(labels: Any) -> np.ndarray:
    column = np.asanyarray(labels, None if hasattr(labels, "dtype") else object)
    if column.ndim != 1:
        raise DataError("Pass one label for each object.")
    return column[:, None]
