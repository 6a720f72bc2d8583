"""LWEA (Huang, Wang and Lai, 2018): average linkage on a locally weighted co-association."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from dmc_dask.consensus.information import ratio, xlogx
from dmc_dask.consensus.problem import Problem, argmax, compact
from dmc_dask.consensus.votes import completed
from dmc_dask.kernels.jit import kernel

MAX_NODES = 3000  # of a graph held as a matrix, which then takes 36 MB
_THETA = 0.4  # as published
_ROWS = 64  # of the matrix at a time, so that they stay in the cache
_REFERENCES = 32  # labelings enough to measure a cluster's reliability


@dataclass(frozen=True, eq=False)
class Tree:
    """Merges of the patterns at `leaves`, from the most similar down.

    pairs: (leaves - 1, 2), a leaf of either side. heights: their mean similarity.
    """

    problem: Problem
    leaves: np.ndarray
    pairs: np.ndarray
    heights: np.ndarray

    @classmethod
    def grow(cls, problem: Problem, n_leaves: int = MAX_NODES) -> Tree:
        leaves = problem.core(min(n_leaves, MAX_NODES))
        core = problem[leaves]
        pairs, heights = _link(co_association(core, reliability(core)), core.counts.copy())
        order = np.argsort(-heights, kind="stable")
        return cls(problem, leaves, pairs[order], heights[order])

    def cut(self, k: int) -> np.ndarray:
        n = len(self.leaves)
        labels = np.full(len(self.problem), -1, np.int32)
        labels[self.leaves] = compact(components(self.pairs[: max(n - k, 0)], n))
        return completed(self.problem, labels)

    def lifetimes(self) -> np.ndarray:
        """At [k - 1], the range of similarities over which there are k clusters."""
        return np.diff(self.heights[::-1], prepend=self.heights[-1], append=1)


def components(pairs: np.ndarray, n: int) -> np.ndarray:
    """The connected component of each of n nodes."""
    graph = coo_array((np.ones(len(pairs)), pairs.T), shape=(n, n))
    return np.asarray(connected_components(graph, directed=False)[1])


def reliability(problem: Problem) -> np.ndarray:
    """For each input cluster: 1 if no labeling divides it, less the more they do."""
    inputs, members = problem.inputs, problem.incidence()
    n_references = min(_REFERENCES, len(inputs.weights))
    shared = (members.T * problem.counts).tocsr() @ members[:, : inputs.starts[n_references]]
    by_reference = np.eye(n_references)[inputs.owners[: shared.shape[1]]]
    compared = shared @ by_reference
    shared.data = xlogx(shared.data)
    bits = (xlogx(compared) - shared @ by_reference) / np.log(2)
    weights = inputs.weights[:n_references]
    return np.exp(-ratio(bits @ weights, compared @ weights) / _THETA)


def co_association(problem: Problem, worth: np.ndarray) -> np.ndarray:
    """For each two patterns, the mean worth of the cluster that they share, if any.

    The mean is over the labelings that label both.
    """
    inputs, members = problem.inputs, problem.incidence().tocsc()
    gains = (worth * inputs.weights[inputs.owners] / len(inputs.weights)).astype(np.float32)
    shared = np.zeros((len(problem),) * 2, np.float32)
    starts, members = members.indptr.astype(np.int64), members.indices.astype(np.uint32)
    _add_agreements(shared, problem.patterns, starts, members, gains)
    if problem.patterns.min() < 0:
        present = (problem.patterns >= 0).astype(np.float32)
        weighted = present.T * (inputs.weights / len(inputs.weights)).astype(np.float32)[:, None]
        for start in range(0, len(shared), _ROWS):
            rows = slice(start, start + _ROWS)
            shared[rows] /= np.maximum(present[rows] @ weighted, np.finfo(np.float32).tiny)
    return shared


@kernel
def _add_agreements(
    shared: np.ndarray, rows: np.ndarray, starts: np.ndarray, members: np.ndarray, gains: np.ndarray
) -> None:
    for i in range(len(rows)):
        row = shared[i]
        for cluster in rows[i]:
            if cluster >= 0:
                gain = gains[cluster]
                for j in members[starts[cluster] : starts[cluster + 1]]:
                    row[j] += gain


@kernel
def _link(similarity: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Average linkage by a nearest-neighbour chain. SciPy's takes no sizes. Overwrites both.

    Writing down a column is slow, so a row catches up with the merges only when it is read.
    """
    n = len(sizes)
    pairs, heights = np.empty((n - 1, 2), np.uint32), np.empty(n - 1)
    fractions, seen = np.empty(n - 1, np.float32), np.zeros(n, np.int64)
    chain, chained, length = np.zeros(n, np.int64), np.zeros(n, np.bool_), 1
    for step in range(n - 1):
        while True:
            a, b = chain[length - 1], chain[max(length - 2, 0)]
            for node in a, b:
                _catch_up(similarity[node], pairs[seen[node] : step], fractions[seen[node] : step])
                similarity[node, node], seen[node], chained[node] = -1, step, True
            nearest = argmax(similarity[a])
            # Only rounding can lead back into the chain further down than b.
            if chained[nearest] or similarity[a, nearest] <= similarity[a, b]:
                break
            chain[length] = nearest
            length += 1
        kept, gone, fraction = (
            similarity[b],
            similarity[a],
            np.float32(sizes[a] / (sizes[a] + sizes[b])),
        )
        pairs[step, 0], pairs[step, 1], heights[step], fractions[step] = b, a, gone[b], fraction
        for j in range(n):
            kept[j] += fraction * (gone[j] - kept[j])
        sizes[b] += sizes[a]
        chained[b], length = False, max(length - 2, 1)
    return pairs, heights


@kernel
def _catch_up(row: np.ndarray, pairs: np.ndarray, fractions: np.ndarray) -> None:
    for step in range(len(fractions)):
        kept, gone = pairs[step, 0], pairs[step, 1]
        row[kept] += fractions[step] * (row[gone] - row[kept])
        row[gone] = -1
