"""The moments of records that each belong wholly to one component."""

import numpy as np

from dmc_dask.families.gaussian.parameters import GaussianComponents, Moments
from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.kernels.simd import LANES, item, load, splat, store


def group_moments(
    components: GaussianComponents, values: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> Moments:
    """Of complete rows that each belong to one group, at a cost that does not grow with k."""
    means, groups = plain(components.filled[0]), plain(groups, np.int64)
    (k, d), correlated = means.shape, components.correlated
    first, second = _group_sums(plain(values), plain(weights), groups, means, correlated)
    second = second[:, :, :d] if correlated else second[:, 0, :d]
    return Moments(first, second, np.bincount(groups, weights, k)[:, None] * np.ones(d))


@kernel
def _group_sums(
    values: np.ndarray, weights: np.ndarray, groups: np.ndarray, means: np.ndarray, correlated: bool
) -> tuple[np.ndarray, np.ndarray]:
    k, d = means.shape
    width, height = d + -d % LANES, d if correlated else 1
    first, second, deviation = np.zeros((k, d)), np.zeros((k, height, width)), np.zeros(width)
    for i in range(len(values)):
        g, weight = groups[i], weights[i]
        if weight == 0:
            continue
        row, mean, total = values[i], means[g], first[g]
        for j in range(d):
            deviation[j] = row[j] - mean[j]
            total[j] += weight * deviation[j]
        for p in range(0, width, LANES):
            some = load(deviation, p)
            weighted = some * weight
            for j in range(height):
                other = splat(item(deviation, j)) if correlated else some
                at = (g * height + j) * width + p
                store(second, at, load(second, at) + weighted * other)
    return first, second
