"""The default family."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from dmc_dask.errors import DataError, DmcError
from dmc_dask.families.base import Family, Trait
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.families.gaussian.family import without_empty
from dmc_dask.families.gaussian.parameters import diagonal, squares
from dmc_dask.families.mixed import Mixed, levels
from dmc_dask.families.mixed.parameters import MixedComponents
from dmc_dask.families.posterior import posterior
from dmc_dask.families.tabular import (
    discrete,
    estep,
    mstep,
    settings,
    shrinkage,
    starts,
    survey,
    units,
    validation,
)
from dmc_dask.families.tabular.columns import Declared
from dmc_dask.families.tabular.factors import freedom_across, n_factors
from dmc_dask.families.tabular.parameters import TabularComponents, TabularSums
from dmc_dask.records.blocks import BLOCK_CELLS, Table
from dmc_dask.records.schema import Schema, column_key

_TAILS = 0.25  # nats per member and column, times the log of a share below a third of even
_THIN = 1e-8  # the share of a variance that is as good as none


@dataclass(frozen=True)
class Tabular(Family[Table, TabularComponents, TabularSums]):
    """Components for any dense table. What the settings leave open is chosen from the records.

    Columns are given by name, in any case, or by their position in an array.

    categorical: the columns of levels; the same as giving them the type "category".
    types: by column, "number", "flag", "count", "ordinal" or "category".
    transforms: by column of numbers, "none", "log" or "asinh".
    ranges: by count or ordinal, its least and greatest value.
    covariance: "auto"; or at most "tied" (one for all components) or "tied-diag".
    """

    categorical: Sequence[str | int] = ()
    types: Mapping[Any, str] = field(default_factory=dict, hash=False)
    transforms: Mapping[Any, str] = field(default_factory=dict, hash=False)
    ranges: Mapping[Any, Sequence[float]] = field(default_factory=dict, hash=False)
    covariance: str = "auto"

    name = "tabular"
    components_type = TabularComponents
    statistics_type = TabularSums
    allows_missing = True
    shrinks = True
    _turns: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.covariance not in shrinkage.STRUCTURES:
            raise DmcError(
                f"Tabular's covariance is one of {', '.join(shrinkage.STRUCTURES)}. "
                "For any other, use Gaussian or Mixed."
            )
        given = self.categorical, self.types, self.transforms, self.ranges
        for name, value in settings.normalised(*given).items():
            object.__setattr__(self, name, value)

    def is_categorical(self, column: str) -> bool:
        return column_key(column) in self.categorical

    def check_columns(self, schema: Schema) -> None:
        Mixed(self.categorical).check_columns(schema)
        present = {*map(column_key, schema.columns)}
        if absent := {*self.types, *self.transforms, *self.ranges} - present:
            raise DataError(f"There is no column {min(absent)!r}, which the settings name.")

    def is_wide(self, components: TabularComponents) -> bool:
        return bool(components.factors)

    def prepare(self, components: TabularComponents, block: Table) -> Table:
        _check_dense(block)
        if (unknown := components.unknown).any():
            block = replace(block, values=np.where(unknown, np.nan, block.values))
        return without_empty(block)

    def survey(self, sample: Table) -> TabularComponents:
        _check_dense(sample)
        return survey.base_of(sample, self._declared(sample.schema))

    def inherit(
        self, released: TabularComponents, weights: np.ndarray, virtual: Table
    ) -> TabularComponents:
        self.check_columns(virtual.schema)
        declared = self._declared(virtual.schema)
        base = self.widened(survey.inherited(released, weights, virtual, declared))
        along = released.axes.any(axis=1)
        alike = (released.codings == base.codings)[:, along].all()
        kept = released.axes.shape == base.axes.shape and alike
        return replace(base, axes=released.axes) if kept else base

    def _declared(self, schema: Schema) -> list[Declared]:
        return [
            Declared(name, self.types.get(key), self.transforms.get(key), self.ranges.get(key))
            for name, key in zip(schema.numeric, map(column_key, schema.numeric), strict=True)
        ]

    def widened(self, base: TabularComponents) -> TabularComponents:
        """Wide tables get factors. No release has them, since they are as large as many records."""
        at = base.code.continuous
        q = n_factors(len(at)) * (base.spreads.ndim == 2 and self.covariance != "tied-diag")
        axes = np.zeros((len(base.floor), q))
        axes[at] = np.eye(len(at), q)
        return replace(base, axes=axes, inner=np.eye(q)[None])

    def start(
        self, base: TabularComponents, sample: Table, k: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, TabularComponents]:
        return starts.start(base, sample, k, rng, self.covariance, self._turns)

    def start_groups(
        self, base: TabularComponents, sample: Table, groups: np.ndarray, k: int
    ) -> TabularComponents:
        return starts.at_groups(base, sample, groups, k)

    def log_density(self, components: TabularComponents, block: Table) -> np.ndarray:
        parts = []
        for group, own in components.by_coding():
            scores, counted = estep.number_scores(own, block)
            estep.remember(own, block, counted)
            estep.add_value_scores(scores, own, block)
            parts.append((group, scores))
        scores = estep.joined(parts, len(components))
        if block.codes.size:
            levels.add_scores(scores, components.log_probabilities, block)
        return scores

    def peaks(self, components: TabularComponents, block: Table) -> np.ndarray:
        parts = [(group, estep.peaks(own, block)) for group, own in components.by_coding()]
        return estep.joined(parts, len(components))

    def statistics(
        self, components: TabularComponents, block: Table, responsibilities: np.ndarray
    ) -> TabularSums:
        return estep.sums(
            components, block, responsibilities, estep.counted_shares(components, block)
        )

    def expect(
        self, components: TabularComponents, log_weights: np.ndarray, block: Table
    ) -> tuple[np.ndarray, float, TabularSums]:
        responsibilities, counted = estep.number_scores(components, block)
        estep.add_value_scores(responsibilities, components, block)
        if block.codes.size:
            levels.add_scores(responsibilities, components.log_probabilities, block)
        log_likelihood = posterior(responsibilities, log_weights)
        if block.weights is not None:
            responsibilities *= block.weights
            log_likelihood *= block.weights
        sums = estep.sums(components, block, responsibilities, counted)
        return responsibilities.sum(axis=1), float(log_likelihood.sum()), sums

    def maximise(
        self, components: TabularComponents, counts: np.ndarray, statistics: TabularSums
    ) -> TabularComponents:
        return mstep.maximise(components, counts, statistics, self.covariance, self._turns)

    def toward(
        self, old: TabularComponents, new: TabularComponents, lengths: np.ndarray
    ) -> TabularComponents:
        return mstep.toward(old, new, lengths)

    def units(self, components: TabularComponents) -> dict[str, np.ndarray]:
        deviations, along = np.sqrt(components.variances), np.sqrt(diagonal(components.inner))
        return {
            "first": deviations,
            "second": squares(deviations, components.spreads.ndim == 3),
            "plain": units.deviations(components),
            "inner": squares(along, True),
            "cross": deviations[:, :, None] * along[:, None, :],
        }

    def discount(self, components: TabularComponents, weights: np.ndarray) -> float:
        """A third of what the components gain by differing in their covariances.

        Cutting one skewed cluster into a narrow and a broad part gains much in that way, and
        clusters that lie apart are the ones that users look for. A tiny component gains by
        gathering the others' tails, the more so in more columns, and is charged for that.
        """
        spreads = components.inner if components.factors else components.gaussian.filled[1]
        spreads = np.concatenate([spreads, np.tensordot(weights, spreads, 1)[None]])
        logs = np.linalg.slogdet(spreads)[1] if spreads.ndim == 3 else np.log(spreads).sum(axis=1)
        unevenness = weights @ np.maximum(-np.log(3 * len(weights) * weights), 0)
        return float(
            (logs[-1] - weights @ logs[:-1]) / 2 / 3 + _TAILS * spreads.shape[1] * unevenness
        )

    def tolerance(self, components: TabularComponents, tol: float) -> float:
        """In a wide table the axes go on turning, for gains that move no record."""
        return tol * (len(components.floor) / 5 if components.spreads.ndim == 2 else 1)

    def for_moves(self, components: TabularComponents) -> Tabular:
        return _AlongAxes(**vars(self)) if components.factors else self

    def constrained(self) -> Self:
        return replace(self, covariance="tied" if self.covariance == "auto" else "tied-diag")

    def sample(
        self,
        components: TabularComponents,
        schema: Schema,
        labels: np.ndarray,
        rng: np.random.Generator,
    ) -> Table:
        if len(components.codings) == 1:
            values = units.draw(components, labels, rng)
        else:
            values = np.empty((len(labels), len(components.floor)))
            for group, own in components.by_coding():
                if len(rows := np.flatnonzero(np.isin(labels, group))):
                    values[rows] = units.draw(own, np.searchsorted(group, labels[rows]), rng)
        return Table(schema, values, levels.draw(components.probabilities, schema, labels, rng))

    def representatives(
        self, components: TabularComponents, schema: Schema, rng: np.random.Generator
    ) -> tuple[Table, int]:
        m = int(np.clip(4 * BLOCK_CELLS // max(components.means.size, 1), 4, 32))
        return self.sample(components, schema, np.arange(len(components)).repeat(m), rng), m

    def remoteness(self, components: TabularComponents, divergences: np.ndarray) -> np.ndarray:
        """As under Gaussian tails, or a rare cluster far away would be cheap to merge."""
        most = estep.limit(len(components.floor))
        steep = most * np.exp(np.minimum(divergences / most - 1, 30))
        return np.where(divergences > most, steep, divergences)

    def virtual_size(self, components: TabularComponents) -> int:
        # In a wide table a few records of a component say as much as many do in a narrow one.
        most = max(2 * BLOCK_CELLS // max(len(components.floor), 1), 40 * len(components))
        return min(super().virtual_size(components), most)

    def n_parameters(self, components: TabularComponents) -> int:
        """The effective number: a shrunk parameter counts in part, and a wide table's axes do."""
        code, known = components.code, ~components.unknown
        d, q = int(known[code.continuous].sum()), components.inner.shape[1]
        across = freedom_across(components.inner.mean(axis=0)) ** 2 if q else 1
        each = (
            q
            + (d - q) * across
            + np.minimum(code.steps, discrete.N_FEATURES) @ known[code.discrete]
        )
        each += components.n_free_levels
        correlated = bool(q) or components.spreads.ndim == 3
        spread = shrinkage.n_parameters(components.freedom, q or d, correlated, self.covariance)
        return round(len(components) * each + spread + (d + (d - q) * q if q else 0))

    def in_units(self, components: TabularComponents) -> tuple[Mixed, MixedComponents]:
        covariance = "full" if components.spreads.ndim == 3 else "diag"
        return Mixed(self.categorical, covariance), units.moments(components)

    def profile(
        self, components: TabularComponents, weights: np.ndarray, schema: Schema, top: int = 5
    ) -> list[list[Trait]]:
        family, moments = self.in_units(components)
        return family.profile(moments, weights, schema, top)

    def describe(self, components: TabularComponents, schema: Schema) -> list[str]:
        return list(units.describe(components, schema))

    def choices(self, components: TabularComponents, schema: Schema) -> dict[str, tuple[str, str]]:
        """Each column's type and transform."""
        return units.choices(components, schema)

    def validate(self, components: TabularComponents, schema: Schema) -> None:
        validation.check(components, schema, n_declared=len(self.types))

    def from_external(
        self, fitted: Any, base: TabularComponents, schema: Schema
    ) -> tuple[np.ndarray, TabularComponents]:
        own = replace(base.without_factors(), codings=0 * base.codings, coding=np.zeros(1))
        named = Gaussian("full" if base.spreads.ndim == 3 else "diag")
        weights, components = named.from_external(fitted, own.gaussian, schema)
        return weights, TabularComponents.of_gaussian(components)

    def plain(self) -> Gaussian | Mixed:
        """The family without transforms or discrete numbers, for methods that need closed forms."""
        return Mixed(self.categorical) if self.categorical else Gaussian()


class _AlongAxes(Tabular):
    """For a wide table's own virtual records, which can tell nothing about its axes or diagonal.

    So those stay as they are, and the records are drawn without the noise across the axes.
    """

    _turns = False

    def sample(
        self,
        components: TabularComponents,
        schema: Schema,
        labels: np.ndarray,
        rng: np.random.Generator,
    ) -> Table:
        thin = {"spreads": components.spreads * _THIN, "inner": components.inner / _THIN}
        return super().sample(replace(components, **thin), schema, labels, rng)


def _check_dense(block: Table) -> None:
    if not isinstance(block, Table):
        raise DataError("This family needs dense rows. For sparse ones use the vmf family.")
