"""HBGF (Fern and Brodley, 2004): a spectral cut of the graph of objects and input clusters."""

from __future__ import annotations

import numpy as np
from scipy.linalg import eigh
from scipy.sparse import csr_array

from dmc_dask.consensus.information import ratio
from dmc_dask.consensus.problem import Problem
from dmc_dask.families.kmeans import kmeans

_DENSE_CLUSTERS = 1000  # up to here, the clusters x clusters matrix is decomposed exactly
_POWER_STEPS = 6
_STARTS = 4


def hbgf(problem: Problem, k: int, rng: np.random.Generator) -> np.ndarray:
    points = problem.sums(_cluster_vectors(problem, k, rng))
    points = ratio(points, np.linalg.norm(points, axis=1, keepdims=True))
    core = problem.core(max(2500, 10 * k))
    few, counts = points[core].astype(float), problem.counts[core]
    starts = int(np.clip(200 // k, 1, _STARTS))  # each costs k cubed
    trials = [_centres(few, counts, kmeans(few, counts, k, rng)) for _ in range(starts)]
    centres, _ = max(trials, key=lambda trial: trial[1])
    return (points @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)


def _centres(
    points: np.ndarray, counts: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, float]:
    """The groups' means, and the sum of squares that they explain."""
    members = csr_array((counts, (groups, np.arange(len(groups)))))
    sizes = members.sum(axis=1)
    centres = members @ points / sizes[:, None]
    return centres.astype(np.float32), float(sizes @ (centres**2).sum(axis=1))


def _cluster_vectors(problem: Problem, k: int, rng: np.random.Generator) -> np.ndarray:
    """Rows whose sum over an object's clusters is its row of the k leading singular vectors."""
    inputs = problem.inputs
    n, weights = inputs.n_clusters, inputs.weights[inputs.owners]
    scale = np.sqrt(ratio(weights, problem.sizes))
    # Dividing by each object's degree keeps the much-labelled ones from dominating.
    mass = problem.counts / problem.sums(weights[:, None])[:, 0]
    if n <= _DENSE_CLUSTERS:
        gram = Problem(inputs, problem.patterns, mass).overlaps() * scale * scale[:, None]
        values, vectors = eigh(gram, subset_by_index=(max(n - k, 0), n - 1))
    else:
        graph = (problem.incidence() * np.sqrt(mass)[:, None] * scale).tocsr().astype(np.float32)
        basis = rng.standard_normal((n, min(n, k + 20)), np.float32)
        for _ in range(_POWER_STEPS):
            basis = np.linalg.qr(graph.T @ (graph @ basis))[0]
        projected = graph @ basis
        values, vectors = eigh(projected.T @ projected)
        values, vectors = values[-k:], basis @ vectors[:, -k:]
    kept = values > 1e-6
    return vectors[:, kept] / np.sqrt(values[kept]) * scale[:, None]
