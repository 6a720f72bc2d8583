"""What releases cannot say about the columns, learnt from totals instead.

A site names only the levels that enough of its own people hold, and leaves out the values that few
of them have. What is rare at every site may yet be common enough in all.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dmc_dask.families.base import Family
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.em import m_step
from dmc_dask.mixture.merge import SigmaPoints
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.noisy import NoisyTotals
from dmc_dask.mixture.starts import start, survey, trial
from dmc_dask.privacy.census import Marginals, with_levels
from dmc_dask.protocol.sums import LevelsQuery, NamesQuery, Query, ScalesQuery
from dmc_dask.records.blocks import Block, Table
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

    def look_closer(self) -> None:
        """At any column whose values lie within a bin or two."""
        if self.marginals and (centres := self.marginals.closer_centres()) is not None:
            self.ask_scales(centres)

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

    def sketch(self, sequential: bool, like: Model | None = None) -> Block:
        """Virtual records with each column's own distribution.

        like: its draws lend their ranks, and so their correlations (Iman and Conover, 1982).
        """
        assert self.marginals
        schema = with_levels(self.schema, self._named)
        holders = [self._holders.get(self._named.get(slot, -1), 0.0) for slot in schema.slots]
        rng = generator(self.seed, "sketch")
        sketch = self.marginals.sketch(schema, np.array(holders), sequential, rng)
        if like is None or not isinstance(sketch, Table):
            return sketch
        drawn: Any = like.draw(len(sketch), rng)[0]
        ranks = drawn.values.argsort(axis=0, kind="stable").argsort(axis=0)
        return replace(sketch, values=np.take_along_axis(np.sort(sketch.values, axis=0), ranks, 0))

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
            held = family.for_moves(base)
            model = replace(model, family=held, components=model.components.sharing(base))
            # A step on the model's own records puts the new floors under its variances.
            own = SigmaPoints.of(model, generator(self.seed, "amended"), people)
            stepped = m_step(model, own.totals(model, np.eye(model.n_components)))
            return replace(stepped, family=family)

        return amended


@dataclass(frozen=True, eq=False)
class Sketch:
    """What stands in for the releases where there are none. whole: one component for all."""

    base: Model
    records: Block
    whole: Model

    @classmethod
    def of(cls, census: Census, family: Family, fitted: Model | None = None) -> Sketch:
        """fitted: one component from the totals, which knows how the columns go together."""
        base, records = survey(family, census.sketch(family.sequential, fitted))
        base = replace(base, components=family.widened(base.components))
        # A sketch has too few records to keep a wide table's axes.
        if fitted and (not _is_table(base) or family.is_wide(fitted.components)):
            return cls(base, records, fitted.conform(base.schema))
        return cls(base, records, start(base, records, 1, generator(census.seed, "whole")))

    def starts(self, k: int, n: int, rng: np.random.Generator) -> list[Model]:
        """n starts of k components, the best first, and `whole`, which is to grow by splitting."""
        if k == 1:
            return [self.whole]
        starts = [start(self.base, self.records, k, own) for own in rng.spawn(n)]
        if not _is_table(self.base):
            return [self.whole, *starts]
        fits = sorted((trial(each, self.records) for each in starts), key=lambda fit: -fit.merit)
        return [fits[0].model, self.whole, *(fit.model for fit in fits[1:])]


def _is_table(model: Model) -> bool:
    """A sketch of text or of sequences has no clusters in it to be found."""
    return not (model.family.sequential or model.family.has_terms(model.components))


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
