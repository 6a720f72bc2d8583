"""HBGF (Fern and Brodley, 2004): a spectral cut of the graph of objects and input clusters.

k singular vectors cost k^3. For many clusters, the same subspace iteration runs on fewer vectors.
These span a random part of the leading ones, and a random projection keeps the clusters apart.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import qr
from scipy.sparse import csr_array

from dmc_dask.consensus.information import ratio
from dmc_dask.consensus.problem import Problem, compact
from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import LANES, load, splat, store

_DENSE_CLUSTERS = 300  # up to here, the clusters x clusters matrix is decomposed exactly
_STRIP = 2 * LANES  # vectors that the kernel multiplies at a time
_LLOYD_STEPS = 5
MAX_AXES = 300  # the largest k that gets k singular vectors
_PROJECTED_AXES = 7 * _STRIP  # among 2,000 random directions in so many, cosines stay below 0.5
_ROWS = 1024  # points compared with all the centres at a time


def hbgf(problem: Problem, k: int, rng: np.random.Generator) -> np.ndarray:
    points = problem.sums(_cluster_vectors(problem, k, rng))
    points = ratio(points, np.linalg.norm(points, axis=1, keepdims=True))
    core = problem.core(max(2500, 10 * k))
    return _nearest(points, _centres(points[core], problem.counts[core], k))


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    offsets, nearest = (centres**2).sum(axis=1) / 2, []
    for start in range(0, len(points), _ROWS):
        scores = points[start : start + _ROWS] @ centres.T
        scores -= offsets
        nearest.append(scores.argmax(axis=1))
    return np.concatenate(nearest)


def _seeds(points: np.ndarray, k: int) -> np.ndarray:
    """The positions of k unit vectors that lie far apart. Random starts would miss clusters."""
    if k <= MAX_AXES:
        return np.asarray(qr(points.T, mode="r", pivoting=True)[1][:k])
    # A pivoted QR finds only as many as there are axes, so this is a farthest-first traversal.
    seeds, cosines = [0], np.full(len(points), -1, np.float32)
    for _ in range(k - 1):
        np.maximum(cosines, points @ points[seeds[-1]], out=cosines)
        seeds.append(int(cosines.argmin()))
    return np.array(seeds)


def _centres(points: np.ndarray, counts: np.ndarray, k: int) -> np.ndarray:
    """By k-means."""
    centres = points[_seeds(points, k)]
    for _ in range(_LLOYD_STEPS):
        groups = compact(_nearest(points, centres))
        members = csr_array((counts, (groups, np.arange(len(groups)))))
        centres = (members @ points / members.sum(axis=1)[:, None]).astype(np.float32)
    return centres


def _cluster_vectors(problem: Problem, k: int, rng: np.random.Generator) -> np.ndarray:
    """Rows whose sum over an object's clusters is its row of the k leading singular vectors."""
    inputs = problem.inputs
    n, weights = inputs.n_clusters, inputs.weights[inputs.owners]
    scale = np.sqrt(ratio(weights, problem.sizes))
    # Dividing by each object's degree keeps the much-labelled ones from dominating.
    mass = problem.counts / problem.sums(weights[:, None])[:, 0]
    width = -(-(k + min(k, 20)) // _STRIP) * _STRIP if k <= MAX_AXES else _PROJECTED_AXES
    if n <= max(_DENSE_CLUSTERS, width):
        gram = Problem(inputs, problem.patterns, mass).overlaps() * scale * scale[:, None]
        values, vectors = np.linalg.eigh(gram)  # SciPy's for a subset fails on some ties
    else:

        def times_gram(vectors: np.ndarray) -> np.ndarray:
            scaled = np.multiply(vectors, scale[:, None], order="C")
            return _there_and_back(problem.patterns, mass, scaled) * scale[:, None]

        basis = rng.standard_normal((n, width))
        for _ in range(2):
            basis = qr(times_gram(times_gram(times_gram(basis))), mode="economic")[0]
        values, vectors = np.linalg.eigh(basis.T @ times_gram(basis))
        vectors = basis @ vectors
    kept = np.flatnonzero(values > 1e-6)[-k:]
    return vectors[:, kept] / np.sqrt(values[kept]) * scale[:, None]


@kernel
def _there_and_back(rows: np.ndarray, mass: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Sum `vectors` from the clusters to each pattern, and those times `mass` back again."""
    sums, width = np.zeros(vectors.shape), vectors.shape[1]
    for first in range(0, width, _STRIP):
        for i in range(len(rows)):
            low = high = splat(0.0)
            for q in range(rows.shape[1]):
                if rows[i, q] >= 0:
                    at = rows[i, q] * width + first
                    low, high = low + load(vectors, at), high + load(vectors, at + LANES)
            low, high = low * mass[i], high * mass[i]
            for q in range(rows.shape[1]):
                if rows[i, q] >= 0:
                    at = rows[i, q] * width + first
                    store(sums, at, load(sums, at) + low)
                    store(sums, at + LANES, load(sums, at + LANES) + high)
    return sums
