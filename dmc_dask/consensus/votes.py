"""From clusters of some objects to a label for any object."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dmc_dask.consensus.information import ratio
from dmc_dask.consensus.problem import Problem
from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import LANES, load, store

_STRIDE = 2 * LANES  # the kernel adds this many votes at a time


@dataclass(frozen=True, eq=False)
class Votes:
    """Naive Bayes: an object joins the cluster under which its labels are likeliest.

    evidence: (input clusters, k) log-likelihood ratios. prior: (k,). Both are padded to _STRIDE.
    """

    evidence: np.ndarray
    prior: np.ndarray

    @classmethod
    def learn(cls, problem: Problem, labels: np.ndarray) -> Votes:
        """From the patterns whose label is not -1."""
        inputs, table = problem.inputs, problem.table(labels)
        sizes = table.sum(axis=1)
        usual = ratio(sizes, inputs.by_labeling(sizes)[inputs.owners])[:, None]
        # One imagined object per cluster, labelled as usual, keeps every ratio finite.
        evidence = np.log1p(ratio(table, usual), out=np.zeros(table.shape), where=table > 0)
        evidence -= np.log1p(inputs.by_labeling(table))[inputs.owners]
        evidence *= (usual > 0) * inputs.weights[inputs.owners, None]
        members = np.bincount(labels + 1, problem.counts)[1:]
        k, width = len(members), -(-len(members) // _STRIDE) * _STRIDE
        votes = cls(np.zeros((len(table), width)), np.full(width, -np.inf))
        votes.evidence[:, :k] = evidence
        np.log(members, out=votes.prior[:k], where=members > 0)
        return votes

    def complete(self, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """`labels`, with each -1 replaced unless nobody labelled that row."""
        labels = labels.astype(np.int32)
        _elect(labels, rows, self.evidence, self.prior)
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
def _elect(labels: np.ndarray, rows: np.ndarray, evidence: np.ndarray, prior: np.ndarray) -> None:
    width = len(prior)
    scores = np.empty(width)
    for i in range(len(rows)):
        if labels[i] >= 0:
            continue
        labelled = False
        for first in range(0, width, _STRIDE):
            low, high = load(prior, first), load(prior, first + LANES)
            for q in range(rows.shape[1]):
                cluster = rows[i, q]
                if cluster >= 0:
                    labelled = True
                    low = low + load(evidence, cluster * width + first)
                    high = high + load(evidence, cluster * width + first + LANES)
            store(scores, first, low)
            store(scores, first + LANES, high)
        if labelled:
            best, top = 0, scores[0]
            for c in range(1, width):
                best = c if scores[c] > top else best
                top = max(top, scores[c])
            labels[i] = best
