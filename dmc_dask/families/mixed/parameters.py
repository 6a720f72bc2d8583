"""Gaussian parameters and statistics, extended by those of the categorical columns."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.arrays import Components, axes
from dmc_dask.families.gaussian.parameters import GaussianComponents, Moments
from dmc_dask.records.schema import Schema

_UNLISTED = 0.005  # the share of a column given to the levels that only other sites list
_UNSEEN = 1e-6  # the probability spread evenly over a column, so that no level is impossible


@dataclass(frozen=True, eq=False)
class MixedMoments(Moments):
    """tallies: how many records hold each level."""

    tallies: np.ndarray = axes("component", "slot")

    @classmethod
    def of(cls, numeric: Moments, tallies: np.ndarray) -> MixedMoments:
        return cls(numeric.first, numeric.second, numeric.observed, tallies)


@dataclass(frozen=True, eq=False)
class LevelComponents(Components):
    """Given the component, each categorical column is independent of all other columns.

    probabilities: of each level; all 0 for a column that a component says nothing about.
    other: 1 at each column's last slot, which stands for any unlisted level.
    """

    probabilities: np.ndarray = axes("component", "slot")
    other: np.ndarray = axes("slot")

    def conform(self, source: Schema, target: Schema) -> Self:
        """A level that a site does not list may only have been withheld, so it is not ruled out."""
        laid_out = replace(super().conform(source, target), other=other_slots(target))
        unlisted = np.ones(len(target.slots))
        unlisted[source.slots_in(target)] = 0
        if not unlisted.any():
            return laid_out
        spare = _UNLISTED * laid_out.normalised(unlisted) * laid_out.known
        return replace(laid_out, probabilities=laid_out.normalised(laid_out.probabilities + spare))

    def check_levels(self, schema: Schema) -> None:
        if not np.allclose(self.other, other_slots(schema), rtol=1e-9, atol=0):
            raise DmcError("other does not mark the last slot of each column")
        totals = self.column_totals(self.probabilities)
        if not ((self.probabilities >= 0) & ((totals == 0) | (abs(totals - 1) < 1e-6))).all():
            raise DmcError("a column's probabilities are negative or do not sum to 1")

    @property
    def n_free_levels(self) -> int:
        """The parameters of one component."""
        n_columns = int(self.known.any(axis=0) @ self.other.round())
        return int(self.probabilities.any(axis=0).sum()) - n_columns

    def column_totals(self, by_slot: np.ndarray) -> np.ndarray:
        """Each column's sum, repeated in each of its slots, along the last axis."""
        starts, sizes = _columns(self.other.tobytes())
        return np.add.reduceat(by_slot, starts, axis=-1).repeat(sizes, axis=-1)

    def normalised(self, by_slot: np.ndarray) -> np.ndarray:
        """Shares within each column; zeros for a column that sums to zero."""
        return by_slot / np.maximum(self.column_totals(by_slot), 1e-300)

    def smoothed(self, tallies: np.ndarray, n_records: float) -> np.ndarray:
        """Tallies with n_records added to each component, spread as in all components."""
        return tallies + n_records * self.normalised(tallies.sum(axis=0))

    @cached_property
    def known(self) -> np.ndarray:
        """(components, slots): whether the component says anything about the slot's column."""
        return self.column_totals(self.probabilities) > 0

    @cached_property
    def filled_probabilities(self) -> np.ndarray:
        """In which an absent column is as in the components that have it."""
        usual = self.normalised(self.probabilities.sum(axis=0))
        return np.where(self.known, self.probabilities, usual)

    @cached_property
    def log_probabilities(self) -> np.ndarray:
        """Zero for a column that no component knows, which is thereby marginalised."""
        even = self.normalised(np.ones(len(self.other)))
        logs = np.log((1 - _UNSEEN) * self.filled_probabilities + _UNSEEN * even)
        return logs * self.known.any(axis=0)


@dataclass(frozen=True, eq=False)
class MixedComponents(LevelComponents, GaussianComponents):
    @classmethod
    def of(
        cls, numeric: GaussianComponents, probabilities: np.ndarray, schema: Schema
    ) -> MixedComponents:
        arrays = dict(numeric.items())
        return cls(**arrays | {"probabilities": probabilities, "other": other_slots(schema)})


@lru_cache(maxsize=32)
def _columns(other: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Each column's first slot and its number of slots. Every EM step asks for them often."""
    bounds = np.append(0, np.flatnonzero(np.frombuffer(other)) + 1)
    return bounds[:-1], np.diff(bounds)


def other_slots(schema: Schema) -> np.ndarray:
    return np.array([level is None for _, level in schema.slots], float)
