"""What releases cannot say about the columns, learnt from totals instead.

A site names only the levels that enough of its own people hold, and leaves out the values that few
of them have. What is rare at every site may yet be common enough in all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.em import m_step
from dmc_dask.mixture.merge import SigmaPoints
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.noisy import NoisyTotals
from dmc_dask.privacy.census import Marginals, with_levels
from dmc_dask.protocol.sums import LevelsQuery, NamesQuery, Query, ScalesQuery
from dmc_dask.records.blocks import Block
from dmc_dask.records.schema import Schema

_FAR_SHARE = 0.002  # of the people; a fitted model's own tails put fewer beyond its radius
_MATERIAL = 4.0  # a factor between two variance floors that is no mere noise


@dataclass
class Census:
    """Put `queries` into an exchange and pass their totals to `take`, until there are none."""

    schema: Schema
    seed: int
    queries: list[Query] = field(default_factory=list)
    marginals: Marginals | None = None
    _holders: dict[int, float] = field(default_factory=dict)
    _named: dict[Any, int] = field(default_factory=dict)

    def ask_levels(self) -> None:
        """This takes two exchanges: one finds the common levels, and the next their names."""
        self.queries += [LevelsQuery(columns=self.schema)] if self.schema.levels else []

    def ask_scales(self, centres: np.ndarray | None = None) -> None:
        centres = np.zeros(len(self.schema.numeric)) if centres is None else centres
        self.queries.append(ScalesQuery(columns=self.schema, centres=tuple(centres)))

    def take(self, totals: list[Any]) -> None:
        asked, self.queries = self.queries, []
        for query, total in zip(asked, totals, strict=True):
            if isinstance(query, ScalesQuery):
                self.marginals = total
            elif isinstance(query, NamesQuery):
                self._named = total
            elif total:
                self._holders = total
                self.queries.append(NamesQuery(columns=self.schema, buckets=tuple(total)))

    def sketch(self, sequential: bool) -> Block:
        """Virtual records with each column's own distribution."""
        assert self.marginals
        schema = with_levels(self.schema, self._named)
        holders = [self._holders.get(self._named.get(slot, -1), 0.0) for slot in schema.slots]
        rng = generator(self.seed, "sketch")
        return self.marginals.sketch(schema, np.array(holders), sequential, rng)

    def amendment(self, leader: Model, people: float) -> Callable[[Model], Model] | None:
        """What gives a model the levels and scales that were found; None if it lacks nothing."""
        schema, family, base = with_levels(self.schema, self._named), leader.family, None
        if self.marginals:
            leader, sketch = leader.conform(schema), self.sketch(family.sequential)
            base = family.inherit(leader.components, leader.weights, sketch)
            pairs = zip(base[:0].items(), leader.components[:0].items(), strict=True)
            raised = any((abs(new) > _MATERIAL * abs(old)).any() for (_, new), (_, old) in pairs)
            base = base if raised or lacks_numbers(leader) else None
        if base is None and not self._named:
            return None

        def amended(model: Model) -> Model:
            model = model.conform(schema)
            if base is None:
                return model
            model = replace(model, components=model.components.sharing(base))
            # A step on the model's own records puts the new floors under its variances.
            own = SigmaPoints.of(model, generator(self.seed, "amended"), people)
            return m_step(model, own.totals(model, np.eye(model.n_components)))

        return amended


def lacks_numbers(model: Model) -> bool:
    """Whether every site held too few of some column's values to release it."""
    return not set(model.absent_columns()).isdisjoint(model.schema.numeric)


def lacks_scale(totals: NoisyTotals, least: float) -> bool:
    """Whether so many people lie beyond the model's radius that they are no outliers.

    The holders of a rare 0/1 flag do, if every site took the column for a constant.
    """
    far = (totals.sizes - totals.totals.counts).sum()
    model = totals.model
    measured = model.family.allows_missing and bool(model.schema.numeric)
    return measured and bool(lacks_numbers(model) or far > max(least, _FAR_SHARE * totals.people))
