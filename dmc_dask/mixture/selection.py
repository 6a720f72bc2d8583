"""Choosing the number of clusters, and judging how firmly each was found."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dmc_dask.mixture.model import Model
from dmc_dask.records.blocks import Block

MAX_CHOSEN = 50
PATIENCE = 4  # how many further k must fail to improve the criterion


def bic(model: Model, mean_log_likelihood: float, n_records: float) -> float:
    return -2 * n_records * mean_log_likelihood + model.n_parameters * np.log(n_records)


def stability(model: Model, others: Sequence[Model], records: Block) -> np.ndarray:
    """For each cluster, the mean Jaccard index of its best match in each of the other models."""
    k, ours = model.n_components, model.labels(records)
    matches = []
    for other in others:
        theirs = other.labels(records)
        pairs = ours * other.n_components + theirs
        both = np.bincount(
            pairs[(ours >= 0) & (theirs >= 0)], minlength=k * other.n_components
        ).reshape(k, -1)
        either = both.sum(axis=1, keepdims=True) + both.sum(axis=0) - both
        matches.append((both / np.maximum(either, 1)).max(axis=1))
    return np.mean(matches, axis=0)
