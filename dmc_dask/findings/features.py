"""What the tables say of a record, whatever its kind: a row of numbers and levels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dmc_dask.families.base import Trait
from dmc_dask.families.gaussian.parameters import GaussianComponents
from dmc_dask.kernels.draws import in_proportion
from dmc_dask.kernels.seeds import generator
from dmc_dask.kernels.sorting import sorted_columns
from dmc_dask.mixture.model import Model
from dmc_dask.records.blocks import Block, Sequences, SparseRows, Table
from dmc_dask.records.schema import Schema, positions

TOP_TERMS = 20
LENGTH = "(length)"
OTHER = "(other)"
_MOST_STEPS = 48  # at which the states are counted
_DRAWN_CELLS = 1 << 20
_TERM = 0.125  # a term's usual cell in a document of length 1, which virtual ones understate
_TIME = 0.02  # the least scale of the share of a sequence that is spent in one state


def draws_by_cluster(model: Model, most: int) -> Block:
    """As many virtual records for each cluster in turn. Their weights add up to 1."""
    k, rng = model.n_clusters, generator(0, "findings")
    m = int(np.clip(_DRAWN_CELLS / cells_per_record(model) / k, 32, most))
    members = [np.flatnonzero(model.cluster_of == j) for j in range(k)]
    labels = np.concatenate([own[in_proportion(model[own].weights, m, rng)] for own in members])
    drawn = model.family.sample(model.components, model.schema, labels, rng)
    return drawn.reweighted(model.cluster_weights.repeat(m) / m)


def cells_per_record(model: Model) -> float:
    return model.draw(4, generator(0, "cells"))[0].n_cells / 4


@dataclass(frozen=True, eq=False)
class Features:
    """A table's own columns; the most telling terms of a text; or a sequence's means and states.

    drawn: virtual records of the model.
    """

    model: Model
    drawn: Block

    @cached_property
    def terms(self) -> list[list[Trait]] | None:
        model = self.model
        if not model.family.has_terms(model.components):
            return None
        return model.profiles(TOP_TERMS)

    @cached_property
    def times(self) -> np.ndarray:
        """For symbols, the steps at which their states are counted; from 0."""
        if not (isinstance(self.drawn, Sequences) and self.model.schema.levels):
            return np.empty(0, int)
        last = max(np.quantile(self.drawn.lengths, 0.9) - 1, 0)
        return np.unique(np.linspace(0, last, _MOST_STEPS).round().astype(int))

    @cached_property
    def schema(self) -> Schema:
        own = self.model.schema
        if self.terms is not None:
            return Schema(tuple(dict.fromkeys(term.name for top in self.terms for term in top)))
        if not self.model.family.sequential:
            return own
        shares = [f"(state {i})" for i in range(len(own.slots))]
        steps = {f"(step {t + 1})": own.levels[own.categorical[0]] for t in self.times}
        return Schema((*own.numeric, *shares, LENGTH, *steps), steps)

    @cached_property
    def labels(self) -> list[tuple[str, str]]:
        """The column and level that each number stands for. One with a level is a share."""
        own = self.model.schema
        if not self.model.family.sequential:
            return [(name, "") for name in self.schema.numeric]
        states = [(name, OTHER if level is None else level) for name, level in own.slots]
        return [*((name, "") for name in own.numeric), *states, (LENGTH, "")]

    @cached_property
    def floors(self) -> np.ndarray:
        return np.array([_TERM if self.terms else _TIME * bool(level) for _, level in self.labels])

    def steps(self, drawn: np.ndarray) -> np.ndarray:
        """The spacing of each column's values, or 0. drawn: the virtual records' numbers."""
        whole = (drawn == drawn.round()).all(axis=0) & (self.floors == 0)
        if isinstance(components := self.model.components, GaussianComponents):
            whole |= np.isclose(components.floor, 1 / 12, rtol=0.05)  # the variance of rounding
        gaps = np.diff(sorted_columns(drawn), axis=0)
        least = np.where(gaps > 0, gaps, np.inf).min(axis=0, initial=np.inf)
        on_grid = np.isclose(drawn / least, (drawn / least).round(), 0, 1e-6).all(axis=0)
        scored = (
            on_grid & np.isfinite(least) & ((gaps == 0).mean(axis=0) > 0.5) & (self.floors == 0)
        )
        return np.where(scored, least.round(9), whole)

    def of(self, block: Block) -> Table:
        """Of a prepared block."""
        if isinstance(block, Sequences):
            return self._of_sequences(block)
        if isinstance(block, SparseRows):
            return Table.of_values(block.matrix[:, self._places].toarray(), self.schema)
        assert isinstance(block, Table)
        if self.terms is None:
            return block
        return Table.of_values(block.values[:, self._places], self.schema)

    @cached_property
    def _places(self) -> np.ndarray:
        return positions(self.schema.numeric, self.model.schema.numeric)

    def _of_sequences(self, block: Sequences) -> Table:
        steps, starts, n_slots = block.steps, block.offsets[:-1], len(self.model.schema.slots)
        record = np.arange(len(block)).repeat(block.lengths)
        held: np.ndarray = np.zeros((len(block), 0))
        codes = np.empty((len(block), 0), np.int32)
        if n_slots:
            states = steps.codes[:, 0]
            held = np.bincount(record * n_slots + states.clip(0), states >= 0, len(block) * n_slots)
            held = held.reshape(-1, n_slots)
            at = states[np.minimum(starts[:, None] + self.times, len(states) - 1)]
            known = (at >= 0) & (self.times < block.lengths[:, None])
            codes = np.where(known, at + n_slots * np.arange(len(self.times)), -1).astype(np.int32)
        with np.errstate(invalid="ignore"):  # A sequence without any value has no mean.
            means = np.add.reduceat(np.nan_to_num(steps.values), starts)
            means /= np.add.reduceat(~np.isnan(steps.values), starts, dtype=float)
            shares = held / held.sum(axis=1, keepdims=True)
        return Table(self.schema, np.column_stack([means, shares, block.lengths]), codes)
