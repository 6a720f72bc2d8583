"""Which records lie too far from a Gaussian group to count for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from dmc_dask.families.gaussian.parameters import GaussianComponents
from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.kernels.simd import LANES, item, load, splat, total
from dmc_dask.privacy.outliers import bounds_and_medians
from dmc_dask.privacy.protections.base import Screen
from dmc_dask.privacy.protections.moments import shrink
from dmc_dask.records.blocks import Table


def screen(
    fit: Callable[[Table], GaussianComponents],
    floor: np.ndarray,
    sample: Table,
    groups: np.ndarray,
    least: int,
) -> Screen:
    """Leave out what lies beyond its group in any column, or far from the group's core.

    fit: the groups' components, from the sample under other weights.
    """
    box, in_core = _boxes(sample.values, groups, least, 3 * np.sqrt(floor))
    core = fit(sample.reweighted(in_core))
    (k, d), (means, covariances) = core.means.shape, core.filled
    counts = np.maximum(np.bincount(groups[in_core], minlength=k), 1.0)
    core = replace(core, covariances=shrink(covariances, counts, floor))
    whiteners = np.zeros((k, d if core.correlated else 1, d + -d % LANES))
    whiteners[:, :, :d] = core.inverse_roots.mT if core.correlated else core.inverse_roots[:, None]
    rule = box, plain(means), whiteners, _distance_limits(counts, d, core.correlated)

    def leave_out(block: Table, groups: np.ndarray, _: np.ndarray) -> Table:
        return block.reweighted(_near(plain(block.values), groups, *rule))

    def draw_in(block: Table, groups: np.ndarray, _: np.ndarray) -> Table:
        near, reach = _near(plain(block.values), groups, *rule), np.sqrt(core.variances)
        clipped = block.values.clip(means - reach, means + reach)
        return replace(block, values=np.where(near[:, None], block.values, clipped))

    # A lone group that cannot spare its one or two far records keeps them, as ordinary ones.
    if len(sample) <= least + 1 and k == 1:
        n_near = _near(plain(sample.values), groups, *rule).sum()
        if len(sample) - 2 <= n_near < least:
            return draw_in
    return leave_out


def _boxes(
    values: np.ndarray, groups: np.ndarray, least: int, least_width: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each group's lows, highs and medians, and which records make up its core."""
    order = np.argsort(groups.astype(np.int16), kind="stable")
    runs = list(pairwise([0, *np.bincount(groups).cumsum().tolist()]))
    ordered = values.take(order, axis=0)
    # The width of a few values is uncertain, so their bounds stand further out.
    box = np.array(
        [bounds_and_medians(ordered[a:b], least, least_width, 3 + 15 / (b - a)) for a, b in runs]
    )
    radii, in_core = _radii(plain(ordered), groups[order], box), np.empty(len(order), bool)
    for a, b in runs:
        # A few records that are somewhat far in many columns would stretch the core their way.
        ratio = 2.5 + 24 / max((b - a) * values.shape[1], 1)
        in_core[order[a:b]] = radii[a:b] <= _before_gap(np.sort(radii[a:b]), least, ratio)
    return box, in_core


@kernel
def _radii(values: np.ndarray, groups: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Each record's distance from its group's medians, in box widths; infinite outside the box."""
    radii = np.empty(len(values))
    for i in range(len(values)):
        g, outside, squares = groups[i], False, 0.0
        for j in range(values.shape[1]):
            outside |= (values[i, j] < box[g, 0, j]) | (values[i, j] > box[g, 1, j])
            z = (values[i, j] - box[g, 2, j]) / (box[g, 1, j] - box[g, 0, j])
            squares += 0.0 if np.isnan(z) else z * z
        radii[i] = np.inf if outside else np.sqrt(squares)
    return radii


@kernel
def _before_gap(radii: np.ndarray, least: int, ratio: float) -> float:
    """The last of some sorted radii before a leap that fewer than `least`, at most half, make."""
    for i in range(max(len(radii) - least, (len(radii) - 1) // 2), len(radii) - 1):
        if radii[i + 1] > ratio * radii[i] > 0:
            return float(radii[i])
    return 1e300


def _distance_limits(counts: np.ndarray, d: int, correlated: bool) -> np.ndarray:
    """The largest squared Mahalanobis distance at which a record may count for its group."""
    # The first is far out for a Gaussian. Within the second, a record hides in the noise.
    limits = np.maximum(d + 5 * np.sqrt(2 * d) + 10, 2 * np.sqrt(counts))
    # A record stretches its own group's covariance, and so looks nearer than it is.
    # Shrunk or absent correlations cannot follow it, which leaves only each column's variance.
    stiffness = counts + 2 * d + d**2 / counts if correlated else counts * max(d, 1) + 2
    return limits / (1 + limits / stiffness)


@kernel
def _near(
    values: np.ndarray,
    groups: np.ndarray,
    box: np.ndarray,
    means: np.ndarray,
    whiteners: np.ndarray,
    limits: np.ndarray,
) -> np.ndarray:
    """Whether each record lies within its group's box and distance limit."""
    (n, d), (_, height, width) = values.shape, whiteners.shape
    inside, deviation = np.empty(n, np.bool_), np.zeros(width)
    for i in range(n):
        g, outside, squares = groups[i], False, splat(0.0)
        row, mean, low, high = values[i], means[g], box[g, 0], box[g, 1]
        for j in range(d):
            outside |= (row[j] < low[j]) | (row[j] > high[j])
            # Where columns are correlated, a missing cell leaves only the box.
            deviation[j] = 0.0 if height == 1 and np.isnan(row[j]) else row[j] - mean[j]
        for p in range(0, width, LANES):
            z = splat(0.0)
            for j in range(min(height, p + LANES)):
                factor = splat(item(deviation, j)) if height > 1 else load(deviation, p)
                z += factor * load(whiteners, (g * height + j) * width + p)
            squares += z * z
        inside[i] = not (outside or total(squares) > limits[g])
    return inside
