"""Gaussian parameters, their statistics, and the forms that the kernels read."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from dmc_dask.families.arrays import Components, Statistics, axes
from dmc_dask.families.gaussian.kernels import aligned_zeros, pack_whiteners
from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import LANES

_WIDE = 100  # columns from which LAPACK beats our plain loops
_ROUNDING = 1e-13  # the share of a variance below which a pivot means nothing


@dataclass(frozen=True, eq=False)
class Moments(Statistics):
    """Sums of deviations from each component's mean, of their products, and of observed cells."""

    first: np.ndarray = axes("component", "column")
    second: np.ndarray = axes("component", "column", "column?")
    observed: np.ndarray = axes("component", "column")


@dataclass(frozen=True, eq=False)
class GaussianComponents(Components):
    """NaN marks a column that a component says nothing about.

    covariances: a matrix per component, or only its diagonal where columns are independent.
    floor: the least variance of each column.
    constant: the share of the records at whose site the column never varies.
    """

    means: np.ndarray = axes("component", "column", absent=np.nan)
    covariances: np.ndarray = axes("component", "column", "column?", absent=np.nan)
    floor: np.ndarray = axes("column")
    constant: np.ndarray = axes("column")

    @property
    def correlated(self) -> bool:
        return self.covariances.ndim == 3

    @property
    def variances(self) -> np.ndarray:
        return diagonal(self.covariances)

    @cached_property
    def absent(self) -> np.ndarray:
        return np.isnan(self.means)

    def without(self, absent: np.ndarray) -> Self:
        """With NaN where `absent`, which is (components, columns)."""
        if not absent.any():
            return self
        means = np.where(absent, np.nan, self.means)
        covariances = np.where(self.crossed(absent), np.nan, self.covariances)
        return replace(self, means=means, covariances=covariances)

    def crossed(self, columns: np.ndarray) -> np.ndarray:
        return columns[:, :, None] | columns[:, None, :] if self.correlated else columns

    @cached_property
    def filled(self) -> tuple[np.ndarray, np.ndarray]:
        """Means and covariances in which an absent column is as in the components that have it."""
        if not self.absent.any():
            return self.means, self.covariances
        count = np.maximum((~self.absent).sum(axis=0), 1)
        mean = np.nansum(self.means, axis=0) / count
        variance = np.nansum(self.variances + (self.means - mean) ** 2, axis=0) / count
        variance[variance == 0] = 1
        stand_in = np.diag(variance) if self.correlated else variance
        covariances = np.where(self.crossed(self.absent), stand_in, self.covariances)
        return np.where(self.absent, mean, self.means), covariances

    @cached_property
    def roots(self) -> np.ndarray:
        """Lower Cholesky factors, or standard deviations."""
        covariances = self.filled[1]
        return cholesky(covariances) if self.correlated else np.sqrt(covariances)

    @cached_property
    def inverse_roots(self) -> np.ndarray:
        if not self.correlated:
            return 1 / self.roots
        if self.means.shape[1] < _WIDE:
            return invert_lower(self.roots)
        from scipy.linalg.lapack import dtrtri

        return np.array([dtrtri(root.T)[0].T for root in self.roots])

    @cached_property
    def packed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Padded means, whiteners, and log densities at the means."""
        k, d = self.means.shape
        means = np.zeros((k, d + -d % LANES))
        means[:, :d] = self.filled[0]
        inverses = np.ascontiguousarray(self.inverse_roots)
        whiteners = pack_whiteners(inverses) if self.correlated else inverses**2 / 2
        return means, whiteners, -np.log(diagonal(self.roots) * np.sqrt(2 * np.pi)).sum(axis=1)

    @cached_property
    def by_lane(self) -> tuple[np.ndarray, np.ndarray]:
        """Means and precisions with the components last, repeated up to a multiple of LANES."""
        inverses = self.inverse_roots
        precisions = inverses.mT @ inverses if self.correlated else inverses[:, :, None] ** 2
        lanes = np.arange(len(self) + -len(self) % LANES) % len(self)
        return self.filled[0][lanes].T.copy(), np.moveaxis(precisions[lanes], 0, 2).copy()

    @cached_property
    def marginals_by_lane(self) -> tuple[np.ndarray, ...]:
        """Means, flat covariances and Cholesky pivots, with the components last as in `by_lane`.

        No subset of the columns has smaller pivots than all of them have.
        """
        lanes = np.arange(len(self) + -len(self) % LANES) % len(self)
        roots = self.roots[lanes]
        covariances = aligned_zeros(roots.size).reshape(-1, len(lanes))
        covariances[:] = (roots @ roots.mT).reshape(len(lanes), -1).T
        return self.filled[0][lanes].T.copy(), covariances, (diagonal(roots) ** 2).T.copy()


def diagonal(covariances: np.ndarray) -> np.ndarray:
    return covariances.diagonal(0, 1, 2) if covariances.ndim == 3 else covariances


def squares(vectors: np.ndarray, correlated: bool) -> np.ndarray:
    """Each row's outer product with itself, or only its diagonal."""
    return vectors[:, :, None] * vectors[:, None, :] if correlated else vectors**2


def per_component(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return values.reshape(-1, *[1] * (like.ndim - 1))


def estimate(counts: np.ndarray, moments: Moments) -> tuple[np.ndarray, np.ndarray]:
    """How far each mean moves, and the covariances about the moved means."""
    shifts = moments.first / counts[:, None]
    second = moments.second / per_component(counts, moments.second)
    return shifts, second - squares(shifts, second.ndim == 3)


def cholesky(covariances: np.ndarray) -> np.ndarray:
    return _cholesky(covariances.copy(), np.full(covariances.shape[1], 1e-300))


def floored(covariances: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """Covariances in which each column, given those before it, has at least its floor.

    Unlike a ridge, this leaves an ordinary covariance exactly as it is.
    """
    if covariances.ndim == 2:
        return np.maximum(covariances, floor)
    raised, floor = covariances.copy(), np.maximum(floor, 1e-300)
    _cholesky(raised, floor)
    # Noisy sums can give a negative pivot. Each later one would then be raised by about its square.
    sizes = np.abs(diagonal(covariances))
    negative = diagonal(raised) - diagonal(covariances) > 2 * (floor + _ROUNDING * sizes)
    if (indefinite := negative.any(axis=1)).any():
        units = squares(np.sqrt(sizes + floor)[indefinite], correlated=True)
        spreads, axes = np.linalg.eigh(covariances[indefinite] / units)
        nearest = axes * np.maximum(spreads, 0)[:, None] @ axes.mT
        raised[indefinite] = (nearest + nearest.mT) / 2 * units
        _cholesky(raised, floor)
    return raised


def _cholesky(covariances: np.ndarray, floor: np.ndarray) -> np.ndarray:
    if len(floor) >= _WIDE:
        with suppress(np.linalg.LinAlgError):
            roots = np.linalg.cholesky(covariances)
            if (diagonal(roots) ** 2 >= np.maximum(floor, _ROUNDING * diagonal(covariances))).all():
                return roots
    return _factorise(covariances, floor)


@kernel
def _factorise(covariances: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """Cholesky factors, raising in place each diagonal entry whose pivot is too small."""
    k, d, _ = covariances.shape
    roots = np.zeros((k, d, d))
    for c in range(k):
        for i in range(d):
            row = roots[c, i]
            for j in range(i + 1):
                rest, other = covariances[c, i, j], roots[c, j]
                for p in range(j):
                    rest -= row[p] * other[p]
                if j < i:
                    row[j] = rest / other[j]
                else:
                    pivot = max(rest, floor[i], _ROUNDING * covariances[c, i, i])
                    if pivot > rest:
                        covariances[c, i, i] += pivot - rest
                    row[i] = np.sqrt(pivot)
    return roots


@kernel
def invert_lower(roots: np.ndarray) -> np.ndarray:
    k, d, _ = roots.shape
    inverses = np.zeros((k, d, d))
    for c in range(k):
        for i in range(d):
            row = inverses[c, i]
            for p in range(i):
                factor, earlier = roots[c, i, p] / roots[c, i, i], inverses[c, p]
                for j in range(p + 1):
                    row[j] -= factor * earlier[j]
            row[i] = 1 / roots[c, i, i]
    return inverses
