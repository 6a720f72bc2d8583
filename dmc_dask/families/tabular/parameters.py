"""The default family's parameters and statistics."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from dmc_dask.families.arrays import Statistics, axes
from dmc_dask.families.gaussian.parameters import GaussianComponents, diagonal
from dmc_dask.families.mixed.parameters import LevelComponents
from dmc_dask.families.tabular import discrete
from dmc_dask.families.tabular.coding import Coding
from dmc_dask.families.tabular.factors import Factors


@dataclass(frozen=True, eq=False)
class TabularSums(Statistics):
    """first, second: of the continuous columns' transformed deviations, and their products.

    plain: of the transformed columns' deviations in the user's units.
    inner, cross: see `Factors.sums`. features: of the discrete columns. tallies: of the levels.
    """

    first: np.ndarray = axes("component", "continuous")
    second: np.ndarray = axes("component", "continuous", "continuous?")
    plain: np.ndarray = axes("component", "transformed")
    inner: np.ndarray = axes("component", "factor", "factor")
    cross: np.ndarray = axes("component", "continuous", "factor")
    features: np.ndarray = axes("component", "discrete", "feature")
    tallies: np.ndarray = axes("component", "slot")


@dataclass(frozen=True, eq=False)
class TabularComponents(LevelComponents):
    """Given the component, the continuous columns are Gaussian and all others independent.

    means: in the user's units; NaN for a column that a component says nothing about.
    locations, spreads: the Gaussian's means and covariances, or variances, after any transform.
    exponents: of the discrete columns. freedom: how much of the covariances was estimated.
    axes, inner: the low-rank part of a wide table's covariances, if any. floor: least variances.
    codings, coding: each a `Coding`, and which one a component has. A fitted model has one, but
    the mean model has those that the sites chose.
    """

    means: np.ndarray = axes("component", "column", absent=np.nan)
    locations: np.ndarray = axes("component", "column")
    spreads: np.ndarray = axes("component", "column", "column?")
    exponents: np.ndarray = axes("component", "column", "feature")
    freedom: np.ndarray = axes("component", "freedom")
    inner: np.ndarray = axes("component", "factor", "factor")
    coding: np.ndarray = axes("component")
    codings: np.ndarray = axes("coding", "column", "code")
    floor: np.ndarray = axes("column")
    axes: np.ndarray = axes("column", "factor")

    @classmethod
    def of_gaussian(cls, given: GaussianComponents) -> Self:
        """The same distributions as components of `Gaussian` or `Mixed`."""
        (k, d) = given.means.shape
        return cls(
            probabilities=getattr(given, "probabilities", np.zeros((k, 0))),
            other=getattr(given, "other", np.zeros(0)),
            means=given.means,
            locations=given.filled[0],
            spreads=given.filled[1],
            exponents=np.zeros((k, d, discrete.N_FEATURES)),
            freedom=np.ones((k, 4)),
            inner=np.zeros((k, 0, 0)),
            coding=np.zeros(k),
            codings=np.zeros((1, d, 3)),
            floor=given.floor,
            axes=np.zeros((d, 0)),
        )

    @cached_property
    def code(self) -> Coding:
        """The coding of components that share one."""
        return Coding.of(self.codings[int(self.coding[0])])

    def by_coding(self) -> list[tuple[np.ndarray, Self]]:
        """The components that share each coding, and their positions."""
        return [(np.arange(len(self)), self)] if len(self.codings) == 1 else self._by_coding

    @cached_property
    def _by_coding(self) -> list[tuple[np.ndarray, Self]]:
        groups = (np.flatnonzero(self.coding == i) for i in np.unique(self.coding))
        return [(group, self[group]) for group in groups]

    @cached_property
    def absent(self) -> np.ndarray:
        return np.isnan(self.means)

    @property
    def unknown(self) -> np.ndarray:
        """The columns that no component says anything about."""
        return np.asarray(self.absent.all(axis=0))

    @cached_property
    def gaussian(self) -> GaussianComponents:
        """Over the continuous columns."""
        at, spreads = self.code.continuous, self.spreads
        if len(self.code.discrete):
            spreads = spreads[:, at[:, None], at] if spreads.ndim == 3 else spreads[:, at]
        whole = GaussianComponents(self.locations[:, at], spreads, self.floor[at], 0.0 * at)
        return whole.without(self.absent[:, at])

    @cached_property
    def factors(self) -> Factors | None:
        if not self.axes.size:
            return None
        return Factors(self.gaussian, self.axes[self.code.continuous], self.inner)

    @cached_property
    def variances(self) -> np.ndarray:
        """Of the continuous columns, after any transform."""
        return self.factors.variances if self.factors else diagonal(self.gaussian.filled[1])

    @cached_property
    def chances(self) -> np.ndarray:
        """(components, places): the probabilities of the discrete columns' values."""
        return discrete.probabilities(self.code, self.exponents[:, self.code.discrete])

    def with_numbers(
        self, locations: np.ndarray, covariances: np.ndarray, **others: np.ndarray
    ) -> Self:
        """With this Gaussian over the continuous columns."""
        at, (k, d) = self.code.continuous, self.means.shape
        if len(at) < d:
            given = locations, covariances
            locations, covariances = np.zeros((k, d)), np.zeros((k, *[d] * (covariances.ndim - 1)))
            locations[:, at] = given[0]
            covariances[(slice(None), at[:, None], at) if given[1].ndim == 3 else (..., at)] = (
                given[1]
            )
        return replace(self, locations=locations, spreads=covariances, **others)

    def without_factors(self) -> Self:
        if not self.factors:
            return self
        none = {"axes": self.axes[:, :0], "inner": self.inner[:, :0, :0]}
        return self.with_numbers(self.gaussian.filled[0], self.variances, **none)

    def sharing(self, base: Self) -> Self:
        """In the base's coding. A column that we lack or code otherwise is as in the base, but for
        the mean of a continuous one."""
        copies = base[np.zeros(len(self), np.intp)]
        ours = self if np.array_equal(self.axes, base.axes) else self.without_factors()
        kept = (self.codings[self.coding.astype(int)] == base.codings[0]).all(axis=2) & ~self.absent
        means = np.where(self.absent | copies.absent, copies.means, self.means)
        moved = np.zeros(means.shape)
        moved[:, base.code.continuous] = np.nan_to_num(base.code.forward(means))
        spreads = np.where(kept, diagonal(ours.spreads), diagonal(copies.spreads))
        if copies.spreads.ndim == 3:
            both = kept[:, :, None] & kept[:, None, :] & (ours.spreads.ndim == 3)
            spreads = np.where(
                both, np.atleast_3d(ours.spreads), spreads[:, :, None] * np.eye(len(base.floor))
            )
        return replace(
            copies,
            inner=ours.inner if ours.factors else copies.inner,
            means=means,
            locations=np.where(kept, self.locations, moved),
            spreads=spreads if base.factors is None or ours.factors else copies.spreads,
            exponents=np.where(kept[:, :, None], self.exponents, copies.exponents),
            probabilities=np.where(self.known, self.probabilities, copies.probabilities),
        )

    @classmethod
    def pool(cls, parts: Sequence[Self], weights: Sequence[float]) -> Self:
        """Each component keeps its coding. Axes are kept only if all the parts have the same."""
        if not all(np.array_equal(part.axes, parts[0].axes) for part in parts):
            parts = [part.without_factors() for part in parts]
        if any(part.spreads.ndim == 2 for part in parts):
            parts = [replace(part, spreads=diagonal(part.spreads)) for part in parts]
        known = {own.tobytes(): own for part in parts for own in part.codings}
        number = {key: i for i, key in enumerate(sorted(known))}
        coding = [
            np.array([number[own.tobytes()] for own in part.codings], float)[
                part.coding.astype(int)
            ]
            for part in parts
        ]
        pooled = super().pool([replace(part, codings=part.codings[:0]) for part in parts], weights)
        codings = np.array([known[key] for key in number])
        return replace(pooled, coding=np.concatenate(coding), codings=codings, axes=parts[0].axes)
