"""Gaussian moments for differential privacy.

A record's deviation is whitened by its component, which is already private, and clipped to a
ball. The noise is then small beside the component's own spread, however wide the bounds are.
With u the deviation in radii, a record adds (a, b u, c u u'), whose length is at most
sqrt(a^2 + b^2 + c^2) <= 1.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.gaussian.parameters import (
    GaussianComponents,
    Moments,
    per_component,
    squares,
)
from dmc_dask.privacy.bounded.base import SENSITIVITY, BoundedSums
from dmc_dask.records.blocks import BLOCK_CELLS, Table
from dmc_dask.records.schema import Schema

if TYPE_CHECKING:
    from dmc_dask.families.gaussian.family import Gaussian

_A, _B, _C = 0.2, 0.6, 0.77
_MOST_CORRELATED = 1000
_GRID = int(np.sqrt(_C * SENSITIVITY))  # whole steps to a radius
_COUNT_UNIT, _FIRST_UNIT = int(_A * SENSITIVITY), int(_B * SENSITIVITY / _GRID)
_LIKELY_CHANGE = 0.3  # of a whitened variance in one step


@dataclass(frozen=True)
class BoundedMoments(BoundedSums[Table, GaussianComponents]):
    family: Gaussian

    def first(self, schema: Schema, limits: np.ndarray | None, sparse: bool) -> GaussianComponents:
        if limits is None:
            raise DmcError(
                "Differential privacy for Gaussians needs bounds: the public range of the values, "
                "as in --bounds 0:100. They must not be read off the records."
            )
        if sparse or (self.family.correlated and len(schema.columns) > _MOST_CORRELATED):
            raise DmcError("Sparse or very wide rows need the vmf family.")
        widths = limits[1] - limits[0]
        variances = np.diag(widths**2 / 12) if self.family.correlated else widths**2 / 12
        floor = (1e-6 * widths) ** 2
        return GaussianComponents(limits.mean(axis=0)[None], variances[None], floor, 0 * floor)

    def prepare(self, block: Table, limits: np.ndarray | None) -> Table:
        return block if limits is None else replace(block, values=block.values.clip(*limits))

    def sums(self, components: GaussianComponents, block: Table, groups: np.ndarray) -> np.ndarray:
        rows, radius = [], _radius(block.values.shape[1])
        for j, inverse in enumerate(components.inverse_roots):
            deviations = _completed(components, j, block.values[groups == j])
            with np.errstate(all="ignore"):
                z = deviations @ inverse.T if components.correlated else deviations * inverse
                z = np.nan_to_num(z).clip(-1e100, 1e100)
            # Rounding toward zero, from just inside the ball, cannot leave the ball.
            lengths = np.maximum(np.linalg.norm(z, axis=1, keepdims=True), radius) * (1 + 1e-9)
            u = np.trunc(z / lengths * _GRID)
            second = u.T @ u if components.correlated else (u * u).sum(axis=0)
            rows.append(np.r_[len(u) * _COUNT_UNIT, u.sum(axis=0) * _FIRST_UNIT, second.ravel()])
        return np.array(rows).astype(np.int64)

    def counts(self, sums: np.ndarray, noise: float) -> tuple[np.ndarray, float]:
        return sums[:, 0] / _A, noise / _A

    def update(
        self, components: GaussianComponents, counts: np.ndarray, sums: np.ndarray, noise: float
    ) -> GaussianComponents:
        (k, d), correlated, roots = components.means.shape, components.correlated, components.roots
        radius, sizes = _radius(d), counts[:, None]
        first = sums[:, 1 : 1 + d] * radius / _B / sizes
        second = sums[:, 1 + d :] * radius**2 / _C / sizes
        # Shifts that the noise may have made are followed only in part.
        first /= 1 + (noise * radius / _B / sizes) ** 2
        first /= np.maximum(np.linalg.norm(first, axis=1, keepdims=True) / radius, 1)
        error = noise * radius**2 / _C / sizes
        if correlated:
            second = second.reshape(k, d, d)
            spreads, axes = np.linalg.eigh((second + second.mT) / 2 - squares(first, True))
            error = error * np.sqrt(d / 2)
        else:
            spreads = second - first**2
        spreads = _believed(spreads / _kept_variance(d, radius), error, radius)
        if correlated:
            shifts, factors = (roots @ first[:, :, None])[:, :, 0], roots @ axes
            covariances = factors * spreads[:, None, :] @ factors.mT
        else:
            shifts, covariances = roots * first, roots**2 * spreads
        second = (covariances + squares(shifts, correlated)) * per_component(counts, covariances)
        moments = Moments(shifts * sizes, second, sizes * np.ones(d))
        return self.family.maximise(components, counts, moments)

    def halves(
        self, components: GaussianComponents, limits: np.ndarray | None, rng: np.random.Generator
    ) -> GaussianComponents:
        """Cut across the direction in which each is widest, in parts of the columns' ranges."""
        assert limits is not None
        widths, covariances = limits[1] - limits[0], components.covariances
        if components.correlated:
            spreads, axes = np.linalg.eigh(covariances / np.outer(widths, widths))
            offsets = axes[:, :, -1] * np.sqrt(spreads[:, -1:]) * widths
        else:  # with no axis known, a random one that favours the wide columns
            axes = rng.normal(size=covariances.shape) * covariances / widths**2
            offsets = axes / np.linalg.norm(axes, axis=1, keepdims=True) * components.roots
        offsets *= np.sqrt(2 / np.pi)
        if self.family.covariance == "full":
            covariances = covariances - squares(offsets, True)
        means = np.r_[components.means + offsets, components.means - offsets]
        return replace(components, means=means, covariances=np.r_[covariances, covariances])

    def least_count(self, components: GaussianComponents, noise: float) -> float:
        d = components.means.shape[1]
        return 4 * noise * _radius(d) / _B * np.sqrt(d)

    def within(
        self, components: GaussianComponents, limits: np.ndarray | None
    ) -> GaussianComponents:
        assert limits is not None
        low, high = limits
        # No distribution within the bounds has a deviation of more than half their width.
        factors = np.minimum((high - low) / 2 / np.sqrt(components.variances), 1)
        if self.family.covariance == "spherical":
            factors = factors.max(axis=1, keepdims=True)
        covariances = components.covariances * squares(factors, components.correlated)
        return replace(components, means=components.means.clip(low, high), covariances=covariances)

    def without(self, components: GaussianComponents, absent: np.ndarray) -> GaussianComponents:
        return components.without(np.broadcast_to(absent, components.means.shape))


def _radius(d: int) -> float:
    """One deviation above the mean squared length: clipping more costs less than more noise."""
    return float(np.sqrt(d + np.sqrt(2 * d)))


def _kept_variance(d: int, radius: float) -> float:
    """The part of a standard normal's variance that clipping leaves."""
    from scipy.special import chdtr

    return float(chdtr(d + 2, radius**2) + radius**2 / d * (1 - chdtr(d, radius**2)))


def _believed(spreads: np.ndarray, error: np.ndarray, radius: float) -> np.ndarray:
    """Whitened variances, drawn toward their mean and toward 1 as far as noise may explain them."""
    common = spreads.mean(axis=1, keepdims=True)
    common = 1 + (common - 1) / (1 + (error / _LIKELY_CHANGE) ** 2 / spreads.shape[1])
    signal = np.maximum(
        spreads.var(axis=1, keepdims=True) - error**2, _LIKELY_CHANGE * error**2 / (1 + error**2)
    )
    spreads = common + (spreads - spreads.mean(axis=1, keepdims=True)) * signal / (
        signal + error**2
    )
    return spreads.clip(np.clip(error, 1e-4, 0.7), radius**2)


def _completed(components: GaussianComponents, j: int, values: np.ndarray) -> np.ndarray:
    """Deviations from component j, with each missing cell drawn given the rest of its row."""
    deviations = values - components.filled[0][j]
    gaps = np.flatnonzero(np.isnan(deviations).any(axis=1))
    root, d = components.roots[j], values.shape[1]
    for rows in np.array_split(gaps, len(gaps) * root.size // BLOCK_CELLS + 1):
        seen = ~np.isnan(deviations[rows])
        drawn = np.random.default_rng().normal(size=seen.shape)
        drawn = drawn @ root.T if components.correlated else drawn * root
        if components.correlated:
            scales = np.linalg.norm(root, axis=1)
            correlations = (root / scales[:, None]) @ (root / scales[:, None]).T
            # The ridge keeps this solvable for every pattern of gaps.
            known = np.where(squares(seen, True), correlations + 1e-9 * np.eye(d), np.eye(d))
            surprise = np.where(seen, deviations[rows] - drawn, 0) / scales
            drawn += np.linalg.solve(known, surprise[:, :, None])[:, :, 0] @ correlations * scales
        deviations[rows] = np.where(seen, deviations[rows], drawn)
    return deviations
