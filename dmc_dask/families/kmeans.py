"""Weighted k-means from a greedy k-means++ seeding: how most families start."""

import numpy as np

from dmc_dask.families.posterior import one_hot
from dmc_dask.kernels.jit import kernel, plain

_AXES = 24  # In more dimensions all points lie about equally far apart, and seeding is blind.
_FEW_GROUPS = 20  # With more, a start is one of a fine model, which any k-means will serve.


def starting_groups(
    points: np.ndarray, weights: np.ndarray, k: int, rng: np.random.Generator
) -> np.ndarray:
    """Plain k-means often misses one of several overlapping clusters, but it varies the starts."""
    method = kmeans_from_finer if k <= _FEW_GROUPS and rng.random() < 0.67 else kmeans
    return method(projected(points, rng), weights, k, rng)


def kmeans(
    points: np.ndarray, weights: np.ndarray, k: int, rng: np.random.Generator, max_iter: int = 10
) -> np.ndarray:
    """Groups 0, 1, ... for centred, finite points; fewer than k if fewer points are distinct."""
    columns, weights = np.ascontiguousarray(points.T), plain(weights)
    centres = _seed(columns, weights, rng.random((k, 2 + int(np.log(k)))))
    return _settled(columns, weights, centres, max_iter)


def kmeans_from_finer(
    points: np.ndarray, weights: np.ndarray, k: int, rng: np.random.Generator
) -> np.ndarray:
    """K-means from Ward's merge of four times as many groups, which seldom misses a cluster."""
    finer = kmeans(points, weights, 4 * k, rng, max_iter=4)
    members = one_hot(finer, finer.max() + 1) * weights
    sizes, sums = members.sum(axis=1) + 1e-300, members @ points
    centres = sums / sizes[:, None]
    squares = (centres**2).sum(axis=1)
    merged = ward(np.maximum(squares[:, None] + squares - 2 * centres @ centres.T, 0), sizes, k)
    members = one_hot(merged, merged.max() + 1)
    centres = members @ sums / (members @ sizes)[:, None]
    return _settled(np.ascontiguousarray(points.T), plain(weights), centres, 10)


def ward(squared_distances: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    """Ward's method for weighted points, by the Lance-Williams update."""
    weights, groups = weights.copy(), np.arange(len(weights))
    costs = squared_distances * np.outer(weights, weights) / np.add.outer(weights, weights)
    np.fill_diagonal(costs, np.inf)
    for _ in range(len(groups) - k):
        a, b = divmod(int(costs.argmin()), len(costs))
        merged = (weights[a] + weights) * costs[a] + (weights[b] + weights) * costs[b]
        merged = (merged - weights * costs[a, b]) / (weights[a] + weights[b] + weights)
        costs[a] = costs[:, a] = merged
        costs[b] = costs[:, b] = costs[a, a] = np.inf
        weights[a] += weights[b]
        groups[groups == b] = a
    return np.unique(groups, return_inverse=True)[1]


def projected(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Centred points on their principal axes, if they have many columns."""
    return points @ leading_axes(points, _AXES, rng) if points.shape[1] > 2 * _AXES else points


def leading_axes(points: np.ndarray, q: int, rng: np.random.Generator) -> np.ndarray:
    """(columns, q): about the principal axes of centred points, by a randomised range finder."""
    axes = rng.normal(size=(points.shape[1], q))
    for _ in range(3):
        axes = orthonormal(points.T @ (points @ axes) + 1e-9 * axes)
    return axes


def orthonormal(vectors: np.ndarray) -> np.ndarray:
    axes, triangle = np.linalg.qr(vectors)
    return np.asarray(axes * np.where(triangle.diagonal() < 0, -1, 1))


def _settled(
    columns: np.ndarray, weights: np.ndarray, centres: np.ndarray, max_iter: int
) -> np.ndarray:
    groups = np.zeros(len(weights), np.int64)
    for _ in range(max_iter):
        if _lloyd(columns, weights, centres, groups) <= len(weights) // 200:
            break
    return np.unique(groups, return_inverse=True)[1]


@kernel
def _distances(columns: np.ndarray, centre: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = 0.0
    for j in range(len(centre)):
        column, middle = columns[j], centre[j]
        for i in range(len(out)):
            out[i] += (column[i] - middle) ** 2


@kernel
def _seed(columns: np.ndarray, weights: np.ndarray, draws: np.ndarray) -> np.ndarray:
    d, n = columns.shape
    centres = np.empty((len(draws), d))
    nearest, tried, kept, centre = np.full(n, np.inf), np.empty(n), np.empty(n), np.empty(d)
    cumulative = np.empty(n)
    for c in range(len(draws)):
        mass = 0.0
        for i in range(n):
            mass += weights[i] * (nearest[i] if c else 1.0)
            cumulative[i] = mass
        if mass == 0:
            return centres[:c].copy()
        least = np.inf
        for draw in draws[c]:
            at = 0
            while cumulative[at] <= draw * mass and at < n - 1:
                at += 1
            for j in range(d):
                centre[j] = columns[j, at]
            _distances(columns, centre, tried)
            cost = 0.0
            for i in range(n):
                tried[i] = tried[i] if tried[i] < nearest[i] else nearest[i]
                cost += weights[i] * tried[i]
            if cost < least:
                least, tried, kept = cost, kept, tried
                for j in range(d):
                    centres[c, j] = centre[j]
        nearest, kept = kept, nearest
    return centres


@kernel
def _lloyd(
    columns: np.ndarray, weights: np.ndarray, centres: np.ndarray, groups: np.ndarray
) -> int:
    """One iteration in place; returns how many points moved."""
    (d, n), k = columns.shape, len(centres)
    nearest, tried, found = np.full(n, np.inf), np.empty(n), np.zeros(n, np.int64)
    for c in range(k):
        _distances(columns, centres[c], tried)
        for i in range(n):
            closer = tried[i] < nearest[i]
            found[i] = c if closer else found[i]
            nearest[i] = tried[i] if closer else nearest[i]
    sums, masses, moved = np.zeros((k, d)), np.zeros(k), 0
    for i in range(n):
        moved += found[i] != groups[i]
        groups[i] = found[i]
        masses[found[i]] += weights[i]
        for j in range(d):
            sums[found[i], j] += weights[i] * columns[j, i]
    for c in range(k):
        if masses[c] > 0:
            for j in range(d):
                centres[c, j] = sums[c, j] / masses[c]
    return moved
