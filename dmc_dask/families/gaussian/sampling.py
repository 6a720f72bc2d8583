"""Drawing records from Gaussian components."""

import numpy as np

from dmc_dask.families.gaussian.parameters import GaussianComponents
from dmc_dask.kernels.draws import normals
from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import LANES, item, load, store


def draw(
    components: GaussianComponents, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """A row from component labels[i] for each i, with NaN in the columns that it lacks."""
    (k, d), labels = components.means.shape, labels.astype(np.int64)
    values, means = normals(len(labels), d, rng), np.ascontiguousarray(components.means)
    if not components.correlated:
        _scale(values, labels, means, np.ascontiguousarray(components.roots))
    elif d > 64:
        from scipy.linalg.blas import dtrmm

        for j in np.unique(labels):
            members = np.flatnonzero(labels == j)
            for rows in np.array_split(members, len(members) // 1000 + 1):  # to stay in the cache
                product = dtrmm(1, components.roots[j].T, values[rows].T, trans_a=1, overwrite_b=1)
                values[rows] = product.T + means[j]
    else:
        # Each component's mean and then the columns of its root, padded to whole vectors.
        packed = np.zeros((k, d + 1, d + -d % LANES))
        packed[:, 0, :d], packed[:, 1:, :d] = means, components.roots.mT
        _correlate(values, labels, packed)
    return values


@kernel
def _scale(values: np.ndarray, labels: np.ndarray, means: np.ndarray, roots: np.ndarray) -> None:
    for i in range(len(values)):
        c = np.uint64(labels[i])
        for j in range(values.shape[1]):
            values[i, j] = values[i, j] * roots[c, j] + means[c, j]


@kernel
def _correlate(values: np.ndarray, labels: np.ndarray, packed: np.ndarray) -> None:
    (n, d), width = values.shape, packed.shape[2]
    row = np.empty(width)
    for i in range(n):
        at = labels[i] * (d + 1) * width
        for left in range(0, d, LANES):
            value = load(packed, at + left)
            for j in range(min(d, left + LANES)):
                value += item(values, i * d + j) * load(packed, at + (j + 1) * width + left)
            store(row, left, value)
        for j in range(d):
            values[i, j] = row[j]
