"""Weighted k-means from a greedy k-means++ seeding: how most families start."""

import numpy as np

from dmc_dask.kernels.jit import kernel, plain


def kmeans(
    points: np.ndarray, weights: np.ndarray, k: int, rng: np.random.Generator, max_iter: int = 10
) -> np.ndarray:
    """Groups 0, 1, ... for centred, finite points; fewer than k if fewer points are distinct."""
    columns = np.ascontiguousarray(points.T)
    weights = plain(weights)
    draws = rng.random((k, 2 + int(np.log(k))))
    centres = _seed(columns, weights, draws)
    groups = np.zeros(len(points), np.int64)
    for _ in range(max_iter):
        if _lloyd(columns, weights, centres, groups) <= len(points) // 200:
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
