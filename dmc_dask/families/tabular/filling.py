"""The expected values of missing cells under one Gaussian of low rank plus noise."""

from __future__ import annotations

import numpy as np

from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.kernels.simd import LANES, load, splat, store, total

_STEPS = 3  # of conjugate gradients. Scaled by its diagonal, the system is near the identity.


def filled(
    values: np.ndarray, centre: np.ndarray, roots: np.ndarray, patterns: np.ndarray
) -> np.ndarray:
    """A copy without gaps. (row - centre) / roots has the covariance I + patterns patterns'."""
    padded = np.pad(patterns, [(0, 0), (0, -patterns.shape[1] % LANES)])
    whole = np.array(values, order="C")
    _fill(whole, plain(centre), plain(roots), plain(padded))
    return whole


@kernel
def _fill(values: np.ndarray, centre: np.ndarray, roots: np.ndarray, patterns: np.ndarray) -> None:
    """With P the patterns of a row's seen cells x, its factors z solve (I + P' P) z = P' x."""
    d, q = patterns.shape
    order, cells = np.empty(d, np.int64), np.empty(d)
    z, residual, direction = np.empty(q), np.empty(q), np.empty(q)
    product, scales = np.empty(q), np.empty(q)
    for i in range(len(values)):
        n = 0
        for j in range(d):  # The seen columns come first in `order`, and the missing ones last.
            order[n] = order[d - 1 - j + n] = j
            cells[n] = (values[i, j] - centre[j]) / roots[j]
            n += not np.isnan(values[i, j])
        if n == d:
            continue
        for at in range(0, q, LANES):
            pull, diagonal = splat(0.0), splat(1.0)
            for a in range(n):
                pattern = load(patterns, order[a] * q + at)
                pull, diagonal = pull + cells[a] * pattern, diagonal + pattern * pattern
            store(residual, at, pull)
            store(scales, at, 1.0 / diagonal)
            store(z, at, splat(0.0))
            store(direction, at, splat(0.0))
        before = 1.0
        for _ in range(_STEPS):
            sizes, curvatures = splat(0.0), splat(0.0)
            for at in range(0, q, LANES):
                sizes += load(residual, at) * load(residual, at) * load(scales, at)
            size = total(sizes)
            for at in range(0, q, LANES):
                scaled = load(residual, at) * load(scales, at)
                store(direction, at, scaled + size / (before + 1e-300) * load(direction, at))
            _project(patterns, direction, order, 0, n, cells)
            for at in range(0, q, LANES):
                pull = load(direction, at)
                for a in range(n):
                    pull += cells[a] * load(patterns, order[a] * q + at)
                store(product, at, pull)
                curvatures += pull * load(direction, at)
            step, before = size / (total(curvatures) + 1e-300), size
            for at in range(0, q, LANES):
                store(z, at, load(z, at) + step * load(direction, at))
                store(residual, at, load(residual, at) - step * load(product, at))
        _project(patterns, z, order, n, d, cells)
        for a in range(n, d):
            values[i, order[a]] = centre[order[a]] + roots[order[a]] * cells[a]


@kernel
def _project(
    patterns: np.ndarray, z: np.ndarray, order: np.ndarray, first: int, end: int, out: np.ndarray
) -> None:
    """What the factors z put in the columns order[first:end]."""
    for a in range(first, end):
        sums = splat(0.0)
        for at in range(0, len(z), LANES):
            sums += load(patterns, order[a] * len(z) + at) * load(z, at)
        out[a] = total(sums)
