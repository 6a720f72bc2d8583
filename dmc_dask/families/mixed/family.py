"""The mixed family: a Gaussian over the numeric columns, and a distribution per categorical one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Self, cast

import numpy as np

from dmc_dask.errors import DataError, DmcError
from dmc_dask.families.base import Family, Trait, top_traits
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.families.kmeans import kmeans
from dmc_dask.families.mixed import levels
from dmc_dask.families.mixed.parameters import MixedComponents, MixedMoments
from dmc_dask.families.posterior import one_hot
from dmc_dask.families.wild import without_wild
from dmc_dask.records.blocks import Table
from dmc_dask.records.schema import Position, Schema, column_key

# Records' worth of all components' levels that each component takes on.
_FALLBACK = 1e-3  # in an M-step; it matters only where a component's records lack a column
_BORROWED = 1.0  # at a start, where a zero would stay a zero


@dataclass(frozen=True)
class Mixed(Family[Table, MixedComponents, MixedMoments]):
    """Components over numeric and categorical columns. Missing cells are marginalised.

    categorical: those columns' names, in any case, or their positions in an array.
    covariance: of the numeric columns, as for `Gaussian`.
    """

    categorical: Sequence[str | int] = ()
    covariance: str = "full"

    name = "mixed"
    components_type = MixedComponents
    statistics_type = MixedMoments
    allows_missing = True
    closed_form = True

    def __post_init__(self) -> None:
        Gaussian(self.covariance)
        given = self.categorical
        listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        # One spelling and order, so that sites which mean the same columns have the same family.
        object.__setattr__(self, "categorical", tuple(sorted({*map(column_name, listed)})))

    @property
    def _numeric(self) -> Gaussian:
        return Gaussian(self.covariance)

    def is_categorical(self, column: str) -> bool:
        return column_key(column) in self.categorical

    def check_columns(self, schema: Schema) -> None:
        if absent := {*map(str, self.categorical)} - {*map(column_key, schema.columns)}:
            raise DataError(
                f"There is no column {min(absent)!r}, which categorical names. Check its spelling. "
                "Name a frame's columns, and give an array's by position, counted from 0."
            )

    def prepare(self, components: MixedComponents, block: Table) -> Table:
        return self._numeric.prepare(components, block)

    def survey(self, sample: Table) -> MixedComponents:
        numeric = self._numeric.survey(sample)
        tallies = levels.tally(sample, sample.record_weights()[None])
        base = MixedComponents.of(numeric, tallies, sample.schema)
        return replace(base, probabilities=base.normalised(tallies))

    def inherit(
        self, released: MixedComponents, weights: np.ndarray, virtual: Table
    ) -> MixedComponents:
        self.check_columns(virtual.schema)
        probabilities = released.normalised(weights @ released.probabilities)[None]
        numeric = self._numeric.inherit(released, weights, virtual)
        return MixedComponents.of(numeric, probabilities, virtual.schema)

    def start(
        self, base: MixedComponents, sample: Table, k: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, MixedComponents]:
        sample = without_wild(sample)
        numbers = self._numeric.features(base, sample, tame=True)
        points = np.hstack([numbers, levels.features(base.probabilities[0], sample)])
        groups = kmeans(points, sample.record_weights(), k, rng)
        counts = np.bincount(groups, sample.weights).astype(float)
        return counts, self.of_groups(base[np.zeros(len(counts), np.intp)], sample, groups)

    def log_density(self, components: MixedComponents, block: Table) -> np.ndarray:
        scores = self._numeric.log_density(components, block)
        levels.add_scores(scores, components.log_probabilities, block)
        return scores

    def statistics(
        self, components: MixedComponents, block: Table, responsibilities: np.ndarray
    ) -> MixedMoments:
        moments = self._numeric.statistics(components, block, responsibilities)
        return MixedMoments.of(moments, levels.tally(block, responsibilities))

    def maximise(
        self, components: MixedComponents, counts: np.ndarray, statistics: MixedMoments
    ) -> MixedComponents:
        moved = cast(MixedComponents, self._numeric.maximise(components, counts, statistics))
        tallies = components.smoothed(statistics.tallies, _FALLBACK)
        return replace(moved, probabilities=components.normalised(tallies))

    def peaks(self, components: MixedComponents, block: Table) -> np.ndarray:
        return self._numeric.peaks(components, block)

    def units(self, components: MixedComponents) -> dict[str, np.ndarray]:
        return self._numeric.units(components)

    def sample(
        self,
        components: MixedComponents,
        schema: Schema,
        labels: np.ndarray,
        rng: np.random.Generator,
    ) -> Table:
        numbers = self._numeric.sample(components, schema, labels, rng)
        return replace(numbers, codes=levels.draw(components.probabilities, schema, labels, rng))

    def representatives(
        self, components: MixedComponents, schema: Schema, rng: np.random.Generator
    ) -> tuple[Table, int]:
        corners, m = self._numeric.representatives(components, schema, rng)
        codes = np.full((len(corners), len(schema.categorical)), -1, np.int32)
        parts = components.probabilities.repeat(m, axis=0)
        return levels.Blends(schema, corners.values, codes, parts), m

    def n_parameters(self, components: MixedComponents) -> int:
        numeric = self._numeric.n_parameters(components) if components.means.size else 0
        return numeric + len(components) * components.n_free_levels

    def validate(self, components: MixedComponents, schema: Schema) -> None:
        self._numeric.validate(components, schema)
        components.check_levels(schema)

    def profile(
        self, components: MixedComponents, weights: np.ndarray, schema: Schema, top: int = 5
    ) -> list[list[Trait]]:
        """Means, and shares of the levels that a component favours, ranked as for `Gaussian`."""
        means, scores = self._numeric.distinctness(components, weights)
        shares = components.filled_probabilities
        overall = weights @ shares
        excess = np.maximum(shares - overall, 0) * components.known
        names = [
            f"{name} = {'(other)' if level is None else level}" for name, level in schema.slots
        ]
        return top_traits(
            [*schema.numeric, *names],
            np.hstack([means, shares]),
            weights,
            np.hstack([scores, excess**2 / np.maximum(overall * (1 - overall), 1e-3)]),
            top,
        )

    def log_overlaps(self, first: MixedComponents, second: MixedComponents) -> np.ndarray:
        overlaps = self._numeric.log_overlaps(first, second)
        chances = np.exp(np.vstack([first.log_probabilities, second.log_probabilities]))
        for column in np.split(chances, np.flatnonzero(first.other) + 1, axis=1)[:-1]:
            overlaps += np.log(column @ column.T)
        return overlaps

    def constrained(self) -> Self:
        return replace(self, covariance=self._numeric.constrained().covariance)

    def adopt(self, components: MixedComponents) -> MixedComponents:
        return cast(MixedComponents, self._numeric.adopt(components))

    def of_groups(
        self, components: MixedComponents, sample: Table, groups: np.ndarray
    ) -> MixedComponents:
        tallies = levels.tally(sample, one_hot(groups, len(components)) * sample.record_weights())
        probabilities = components.normalised(components.smoothed(tallies, _BORROWED))
        steps = 1 if sample.complete else 15  # missing cells enter at their expectations
        numeric = self._numeric.of_groups(components, sample, groups, len(components), steps)
        return MixedComponents.of(numeric, probabilities, sample.schema)


def column_name(column: object) -> str:
    if isinstance(column, str) and column.strip():
        return column if isinstance(column, Position) else column_key(column)
    if isinstance(column, Integral) and not isinstance(column, bool) and int(column) >= 0:
        return Position(f"x{column}")
    raise DmcError("categorical must list column names, or positions counted from 0.")
