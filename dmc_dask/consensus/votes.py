"""From clusters of some objects to a label for any object."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dmc_dask.consensus.contingency import DENSE_CELLS, Arrays, arrays, row_of_cells
from dmc_dask.consensus.information import margins, ratio
from dmc_dask.consensus.problem import Problem
from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import LANES, load, maximum, splat, store

_STRIDE = 2 * LANES  # the kernel adds this many votes at a time


@dataclass(frozen=True, eq=False)
class Votes:
    """Naive Bayes: an object joins the cluster under which its labels are likeliest.

    Input cluster h adds the log-likelihood ratios dense[places[h]] + sparse[h] to the log prior.
    In a large table, each labeling has one dense row, for the clusters that h has no object in.
    `prior` and `dense` are padded to _STRIDE.
    """

    prior: np.ndarray
    places: np.ndarray
    dense: np.ndarray
    sparse: Arrays

    @classmethod
    def learn(cls, problem: Problem, labels: np.ndarray) -> Votes:
        """From the patterns whose label is not -1."""
        inputs, table = problem.inputs, problem.table(labels)
        (sizes, _, totals), (n, k) = margins(inputs, table), table.shape
        usual = ratio(sizes, inputs.by_labeling(sizes)[inputs.owners])
        # One imagined object per cluster, labelled as usual, keeps every ratio finite.
        h = row_of_cells(table)
        table.data = np.log1p(ratio(table.data, usual[h])) * inputs.weights[inputs.owners[h]]
        width = -(-k // _STRIDE) * _STRIDE
        dense = np.zeros((len(totals) + 1, width))  # the last row is for unseen input clusters
        dense[:-1, :k] = -np.log1p(totals) * inputs.weights[:, None]
        places = np.where(usual > 0, inputs.owners, len(totals))
        if n * k <= DENSE_CELLS:
            dense, places = dense[places], np.arange(n)
            dense[:, :k] += table.toarray()
            table.data[:] = 0
        table.eliminate_zeros()
        members, prior = np.bincount(labels + 1, problem.counts)[1:], np.full(width, -np.inf)
        np.log(members, out=prior[:k], where=members > 0)
        return cls(prior, places, dense, arrays(table))

    def complete(self, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """`labels`, with each -1 replaced unless nobody labelled that row."""
        labels = labels.astype(np.int32)
        _elect(labels, rows, self.prior, self.places, self.dense, self.sparse)
        return labels


def completed(problem: Problem, labels: np.ndarray) -> np.ndarray:
    """The patterns labelled -1 join the clusters of the others."""
    if labels.min() >= 0:
        return labels
    return Votes.learn(problem, labels).complete(problem.patterns, labels)


def revote(problem: Problem, labels: np.ndarray) -> np.ndarray:
    """Put each pattern where its labels are likeliest, unless that empties a cluster."""
    voted = Votes.learn(problem, labels).complete(problem.patterns, np.full(len(labels), -1))
    return voted if len(np.unique(voted)) == len(np.unique(labels)) else labels


@kernel
def _elect(
    labels: np.ndarray,
    rows: np.ndarray,
    prior: np.ndarray,
    places: np.ndarray,
    dense: np.ndarray,
    sparse: Arrays,
) -> None:
    (starts, columns, cells), width = sparse, len(prior)
    scores, tops, offsets = np.empty(width), np.empty(LANES), np.empty(rows.shape[1], np.int64)
    for i in range(len(rows)):
        if labels[i] >= 0:
            continue
        n = 0
        for q in range(rows.shape[1]):
            if rows[i, q] >= 0:
                offsets[np.uint64(n)] = places[np.uint32(rows[i, q])] * width
                n += 1
        if n == 0:
            continue
        for first in range(0, width, _STRIDE):
            low, high = load(prior, first), load(prior, first + LANES)
            for q in range(n):
                low = low + load(dense, offsets[q] + first)
                high = high + load(dense, offsets[q] + first + LANES)
            store(scores, first, low)
            store(scores, first + LANES, high)
        for q in range(rows.shape[1] if len(cells) else 0):
            h = rows[i, q]
            if h >= 0:
                for at in range(np.uint64(starts[h]), np.uint64(starts[h + 1])):
                    scores[np.uint64(columns[at])] += cells[at]
        highest = splat(-np.inf)
        for first in range(0, width, LANES):
            highest = maximum(load(scores, first), highest)
        store(tops, 0, highest)
        top, best = -np.inf, width
        for lane in range(LANES):
            top = max(top, tops[lane])
        for c in range(width):
            best = min(best, c if scores[c] == top else width)
        labels[i] = best
