"""LWEA (Huang, Wang and Lai, 2018): average linkage on a locally weighted co-association."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from dmc_dask.consensus.information import ratio, xlogx
from dmc_dask.consensus.problem import Problem, compact
from dmc_dask.consensus.votes import completed
from dmc_dask.families.jit import kernel

MAX_LEAVES = 4000  # the patterns x patterns matrix takes 64 MB
_THETA = 0.4  # as published
_JUDGES = 32  # labelings enough to measure a cluster's reliability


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
    def grow(cls, problem: Problem) -> Tree:
        leaves = problem.core(MAX_LEAVES)
        core = problem[leaves]
        pairs, heights = _link(co_association(core, reliability(problem)), core.counts.copy())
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
    judges = min(_JUDGES, len(inputs.weights))
    shared = (members.T * problem.counts).tocsr() @ members[:, : inputs.starts[judges]]
    by_judge = np.eye(judges)[inputs.owners[: shared.shape[1]]]
    judged = shared @ by_judge
    shared.data = xlogx(shared.data)
    bits = (xlogx(judged) - shared @ by_judge) / np.log(2)
    weights = inputs.weights[:judges]
    return np.exp(-ratio(bits @ weights, judged @ weights) / _THETA)


def co_association(problem: Problem, worth: np.ndarray) -> np.ndarray:
    """For each two patterns, the mean worth of the cluster that they share, if any.

    The mean is over the labelings that label both.
    """
    weights = problem.inputs.weights
    columns = np.ascontiguousarray(problem.patterns.T)
    shared = _agreements(columns, (worth * weights[problem.inputs.owners]).astype(np.float32))
    if columns.min() >= 0:
        shared /= len(weights)
    else:
        present = ((columns >= 0) * np.sqrt(weights)[:, None]).astype(np.float32)
        both = present.T @ present
        shared /= np.maximum(both, np.finfo(np.float32).tiny, out=both)
    return shared


@kernel
def _agreements(columns: np.ndarray, worth: np.ndarray) -> np.ndarray:
    n = columns.shape[1]
    shared = np.zeros((n, n), np.float32)
    for i in range(n):
        row = shared[i]
        for q in range(len(columns)):
            column = columns[q]
            cluster = column[i]
            if cluster >= 0:
                gain = worth[cluster]
                for j in range(n):
                    row[j] += gain if column[j] == cluster else np.float32(0)
    return shared


@kernel
def _link(similarity: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Average linkage by a nearest-neighbour chain. SciPy's takes no sizes. Overwrites both."""
    n = len(sizes)
    pairs, heights = np.empty((n - 1, 2), np.int64), np.empty(n - 1)
    alive, chain, length = np.arange(n), np.empty(n, np.int64), 0
    for step in range(n - 1):
        left = n - step
        if length == 0:
            chain[0], length = alive[0], 1
        while True:
            a = chain[length - 1]
            b = chain[length - 2] if length > 1 else -1
            nearest, best = b, similarity[a, b] if length > 1 else np.float32(-1)
            for j in alive[:left]:
                if similarity[a, j] > best and j != a:
                    nearest, best = j, similarity[a, j]
            if nearest == b:
                break
            chain[length] = nearest
            length += 1
        length -= 2
        pairs[step, 0], pairs[step, 1], heights[step] = a, b, best
        share, kept = sizes[b] / (sizes[a] + sizes[b]), 0
        sizes[a] += sizes[b]
        for position in range(left):
            j = alive[position]
            if j != b:
                # In this form the mean of equal values is exact, so ties cannot loop the chain.
                mean = similarity[a, j] + share * (similarity[b, j] - similarity[a, j])
                similarity[a, j] = similarity[j, a] = mean
                alive[kept] = j
                kept += 1
    return pairs, heights
