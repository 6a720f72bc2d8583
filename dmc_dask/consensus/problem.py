"""The bounded problem that every method solves, and the counts that describe an answer to it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from dmc_dask.consensus.contingency import contingency
from dmc_dask.kernels.jit import kernel

NEVER = 1 << 62  # a position beyond every object


@dataclass(frozen=True, eq=False)
class Inputs:
    """The input clusters, numbered through: labeling q has those from starts[q] to starts[q + 1].

    weights: one per labeling, with mean 1.
    """

    starts: np.ndarray
    weights: np.ndarray

    @property
    def n_clusters(self) -> int:
        return int(self.starts[-1])

    @property
    def widths(self) -> np.ndarray:
        """How many clusters each labeling has."""
        return np.diff(self.starts)

    @cached_property
    def owners(self) -> np.ndarray:
        """The labeling of each input cluster."""
        return np.repeat(np.arange(len(self.weights)), self.widths)

    def by_labeling(self, values: np.ndarray) -> np.ndarray:
        """Sums over each labeling's clusters, along the first axis."""
        return np.add.reduceat(values, self.starts[:-1], axis=0)


@dataclass(frozen=True, eq=False)
class Problem:
    """Objects that all labelings treat alike form one *pattern*, so no method can split them.

    patterns: (patterns, labelings) int32 input clusters, -1 where missing; in a random order.
    counts: how many objects have each pattern, as float64.
    """

    inputs: Inputs
    patterns: np.ndarray
    counts: np.ndarray

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: np.ndarray) -> Problem:
        return replace(self, patterns=self.patterns[index], counts=self.counts[index])

    @cached_property
    def sizes(self) -> np.ndarray:
        """How many objects each input cluster holds."""
        return self.table(np.zeros(len(self), np.int32)).toarray()[:, 0]

    def table(self, labels: np.ndarray) -> csr_array:
        """How many objects each input cluster shares with each cluster of `labels`."""
        shape = self.inputs.n_clusters, int(labels.max()) + 1
        return contingency(self.patterns, self.counts, labels, shape)

    def overlaps(self) -> np.ndarray:
        """How many objects each two input clusters share."""
        upper = np.zeros((self.inputs.n_clusters,) * 2)
        _add_pairs(upper, self.patterns, self.counts)
        return upper + upper.T + np.diag(self.sizes)

    def incidence(self) -> csr_array:
        """(patterns, input clusters): 1 where the pattern is in the cluster."""
        present = self.patterns >= 0
        ends = np.append(0, np.cumsum(present.sum(axis=1)))
        cells = (np.ones(ends[-1], np.float32), self.patterns[present], ends)
        return csr_array(cells, shape=(len(self), self.inputs.n_clusters))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """For each pattern, the sum of its input clusters' rows of `values`."""
        return _sum_rows(self.patterns, np.ascontiguousarray(values, np.float32))

    def core(self, size: int) -> np.ndarray:
        """The positions of at most `size` patterns that can stand for all."""
        if len(self) <= size:
            return np.arange(len(self))
        # A pattern is drawn as soon as any of its objects would be.
        arrival = -np.log1p(-np.arange(len(self)) / len(self)) / self.counts
        return np.sort(np.argsort(arrival, kind="stable")[:size])


def compact(labels: np.ndarray) -> np.ndarray:
    """The same clusters, numbered from 0 in the order of their first members."""
    return ranks(first_members(labels, labels.max() + 1))[labels]


def first_members(labels: np.ndarray, k: int) -> np.ndarray:
    """The position of each cluster's first member, or NEVER."""
    first = np.full(k + 1, NEVER)
    np.minimum.at(first, labels, np.arange(len(labels)))
    return first[:-1]


def ranks(values: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(values, kind="stable")).astype(np.int32)


@kernel
def argmax(row: np.ndarray) -> int:
    """For float32, in a form that vectorises: it compares integers that are in the same order."""
    bits, top, first = row.view(np.int32), np.int32(-(1 << 31)), np.int32(len(row) - 1)
    for j in range(len(bits)):
        top = max(top, np.int32(bits[j] ^ ((bits[j] >> 31) & 0x7FFFFFFF)))
    top = np.int32(top ^ ((top >> 31) & 0x7FFFFFFF))
    for j in range(len(bits)):
        first = min(first, np.int32(j) if bits[j] == top else np.int32(len(row) - 1))
    return int(first)


@kernel
def _add_pairs(upper: np.ndarray, rows: np.ndarray, counts: np.ndarray) -> None:
    for q in range(rows.shape[1]):  # outermost, so that the rows in use stay in the cache
        for i in range(len(rows)):
            cluster, count = rows[i, q], counts[i]
            if cluster >= 0:
                for p in range(q):
                    other = rows[i, p]
                    if other >= 0:
                        upper[cluster, other] += count


@kernel
def _sum_rows(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(rows), values.shape[1]), np.float32)
    for i in range(len(rows)):
        for q in range(rows.shape[1]):
            cluster = rows[i, q]
            if cluster >= 0:
                for c in range(values.shape[1]):
                    sums[i, c] += values[cluster, c]
    return sums
