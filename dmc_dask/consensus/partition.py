"""Strehl and Ghosh's three methods, each a balanced cut of a graph or hypergraph."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from dmc_dask.consensus.information import ratio
from dmc_dask.consensus.linkage import MAX_NODES, co_association, components
from dmc_dask.consensus.problem import Inputs, Problem
from dmc_dask.consensus.votes import completed
from dmc_dask.errors import DmcError

_MAX_EDGES = 100_000
_IMBALANCE = 0.05
_MAX_TRIED = 4096
_WEIGHT_TOTAL = 1 << 24  # the partitioner adds weights as 32-bit integers
_LOCK = threading.Lock()  # its state is global


def cspa(problem: Problem, k: int) -> np.ndarray:
    """Cut the graph of objects, joined by how often they share a cluster."""

    def solve(core: Problem) -> np.ndarray:
        similarity = co_association(core, np.ones(core.inputs.n_clusters))
        edges = _strongest(similarity, k)
        weights = similarity[*edges.T] * core.counts[edges].prod(axis=1)
        return _cut(edges.tolist(), weights, core.counts, k, graph=True)

    return _unless_clear(problem, k, solve)


def hgpa(problem: Problem, k: int) -> np.ndarray:
    """Cut the hypergraph of objects, whose edges are the input clusters."""

    def solve(core: Problem) -> np.ndarray:
        inputs = core.inputs
        members = core.incidence().tocsc()
        wide = np.flatnonzero(np.diff(members.indptr) > 1)  # one pattern cannot be cut
        edges = [members.indices[slice(*members.indptr[h : h + 2])].tolist() for h in wide]
        return _cut(edges, inputs.weights[inputs.owners[wide]], core.counts, k, graph=False)

    return _unless_clear(problem, k, solve)


def mcla(problem: Problem, k: int) -> np.ndarray:
    """Cut the graph of input clusters, and put each object in the group that holds it most."""
    voters = _voters(problem)
    inputs, shared = voters.inputs, voters.overlaps()
    # Jaccard similarity over the objects that both labelings label.
    seen = inputs.by_labeling(shared)[inputs.owners]
    similarity = ratio(shared, seen + seen.T - shared)
    by_chance = ratio(seen * seen.T, inputs.by_labeling(seen.T)[inputs.owners])
    edges = _strongest(similarity * (shared >= by_chance), k)
    groups = components(edges, len(shared))
    if groups.max() + 1 != k:
        nodes = np.ones(len(shared))
        groups = _cut(edges.tolist(), similarity[*edges.T], nodes, k, graph=True)
    members = np.eye(k)[groups] * inputs.weights[inputs.owners, None]
    association = voters.sums(ratio(members, members.sum(axis=0)))
    return completed(problem, np.where(association.any(axis=1), association.argmax(axis=1), -1))


def _voters(problem: Problem) -> Problem:
    """The problem with as many labelings as have MAX_NODES clusters between them."""
    inputs, widths = problem.inputs, problem.inputs.widths
    kept = widths <= MAX_NODES // 2
    kept &= np.cumsum(widths * kept) <= MAX_NODES
    if not kept.any():
        raise DmcError(
            f"mcla needs a labeling of at most {MAX_NODES // 2} clusters. Choose another method."
        )
    numbers = np.append(np.cumsum(kept[inputs.owners]) - 1, -1).astype(np.int32)
    fewer = Inputs(np.append(0, np.cumsum(widths[kept])), inputs.weights[kept])
    return Problem(fewer, np.ascontiguousarray(numbers[problem.patterns[:, kept]]), problem.counts)


def _unless_clear(problem: Problem, k: int, solve: Callable[[Problem], np.ndarray]) -> np.ndarray:
    """Balance is not forced on objects that fall into k groups with no cut at all."""
    anchors = problem.patterns.max(axis=1)
    objects, labelings = np.nonzero(problem.patterns >= 0)
    links = np.column_stack([anchors[objects], problem.patterns[objects, labelings]])
    groups = components(links, problem.inputs.n_clusters)[anchors]
    if len(np.unique(groups)) == k:
        return groups
    core, labels = problem.core(MAX_NODES), np.full(len(problem), -1, np.int32)
    labels[core] = solve(problem[core])
    return completed(problem, labels)


def _strongest(similarity: np.ndarray, k: int) -> np.ndarray:
    """Edges from each node to its most similar ones: about twice a cluster's worth, at most."""
    n = len(similarity)
    np.fill_diagonal(similarity, 0)
    degree = min(n, max(20, min(2 * n // k, _MAX_EDGES // n)))
    nearest = np.argpartition(-similarity, degree - 1, axis=1)[:, :degree]
    kept = np.zeros((n, n), bool)
    np.put_along_axis(kept, nearest, True, axis=1)
    return np.argwhere(np.triu(kept | kept.T) & (similarity > 0))


@cache
def _partitioner() -> Any:
    import mtkahypar

    return mtkahypar.initialize(1, print_warnings=False)


def _cut(
    edges: list[list[int]], weights: np.ndarray, sizes: np.ndarray, k: int, graph: bool
) -> np.ndarray:
    """k parts of about equal size, with little weight on the edges between them."""
    import mtkahypar

    if len(sizes) <= k:
        return np.arange(len(sizes))
    # A node larger than a part would make balance impossible.
    sizes = np.minimum(sizes, np.ceil(sizes.sum() / k)).astype(int)
    if k ** len(sizes) <= _MAX_TRIED:
        return _best_cut(edges, weights, sizes, k)
    whole = np.ceil(ratio(weights, weights.sum()) * _WEIGHT_TOTAL).astype(int)
    objective = mtkahypar.Objective.CUT if graph else mtkahypar.Objective.KM1
    with _LOCK:
        partitioner = _partitioner()
        context = partitioner.context_from_preset(mtkahypar.PresetType.DETERMINISTIC)
        context.set_partitioning_parameters(k, _IMBALANCE, objective)
        context.logging = False
        create = partitioner.create_graph if graph else partitioner.create_hypergraph
        made = create(context, len(sizes), len(edges), edges, sizes.tolist(), whole.tolist())
        return np.array(made.partition(context).get_partition())


def _best_cut(edges: list[list[int]], weights: np.ndarray, sizes: np.ndarray, k: int) -> np.ndarray:
    """By trying every cut. The partitioner rounds sizes up, so would let 7 become 3, 3 and 1."""
    cuts = np.indices((k,) * len(sizes)).reshape(len(sizes), -1).T
    inside = np.eye(k, dtype=bool)[cuts]
    room = np.floor((sizes.sum() + np.arange(k)) // k * (1 + _IMBALANCE))
    excess = np.maximum(sizes @ inside - room, 0).sum(axis=1)
    cost = np.zeros(len(cuts))
    for edge, weight in zip(edges, weights, strict=True):
        cost += weight * inside[:, edge].any(axis=1).sum(axis=1)
    return cuts[np.lexsort([cost, excess])[0]]
