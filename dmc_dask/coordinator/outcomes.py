"""Learning what the outcomes hold, from totals that ride on a run's rounds."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.findings.outcomes import MAX_ARMS, MAX_TIMES, Measured, Outcome, Outcomes
from dmc_dask.findings.survey import NUMBER, SMALL_CODES
from dmc_dask.kernels.seeds import generator
from dmc_dask.privacy.census import Marginals
from dmc_dask.privacy.roster import Roster
from dmc_dask.protocol.sums import CensusQuery, LevelsQuery, NamesQuery, Query, ScalesQuery
from dmc_dask.records.schema import Schema, sorted_levels

_MOST_CODES = 7  # An untyped column of more small whole numbers than a 0 to 6 scale has is a count.
_LOOKS = 7  # at a narrow column; each narrows its bins tenfold or more
_BEYOND = 1.2  # times the longest time that the census shows, which it does only roughly
_CROWDED = 1.25  # times the share of the people that an interval would have if all had as many
_PER_INTERVAL = 80  # people in a cluster's arm; with more intervals, their noise would add up


@dataclass
class Survey:
    """`steps` yields the queries for one sum after another, and is sent their totals."""

    outcomes: Outcomes
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    values: dict[str, tuple[np.ndarray, float]] = field(default_factory=dict)  # and their step

    def steps(self) -> Generator[list[Query], list[Any], None]:
        each = [*self.outcomes.each, *filter(None, [self.outcomes.treatment])]
        untyped = tuple(o.name for o in each if o.type is None)
        unlisted = _schema(
            (o.name for o in each if o.type in (None, "category") and not o.levels), True
        )
        numeric = _schema((o.name for o in each if o.type != "category"), False)
        asked: dict[str, Any] = {}
        if unlisted.columns:
            asked["buckets"] = LevelsQuery(columns=unlisted)
        if numeric.columns:
            asked["scales"] = ScalesQuery(columns=numeric, centres=(0.0,) * len(numeric.columns))
        for _ in range(_LOOKS):
            if not asked:
                return
            queries: list[Query] = [CensusQuery(of=of, untyped=untyped) for of in asked.values()]
            found, asked = dict(zip(asked, (yield queries), strict=True)), {}
            if found.get("buckets"):
                asked["names"] = NamesQuery(columns=unlisted, buckets=tuple(found["buckets"]))
            for name in unlisted.columns if "names" in found else ():
                self.levels[name] = sorted_levels(
                    v for column, v in found["names"] if column == name
                )
            if scales := found.get("scales"):
                self._measure(numeric, scales)
                if (centres := scales.closer_centres()) is not None:
                    asked["scales"] = ScalesQuery(columns=numeric, centres=tuple(centres))

    def measured(self, roster: Roster, k: int) -> tuple[list[Measured], Outcome | None]:
        """The outcomes that enough people have, and the treatment if they have that."""
        treatment = self.outcomes.treatment and self._typed(self.outcomes.treatment)
        if treatment and len(treatment.levels) > MAX_ARMS:
            raise DataError(f"The treatment {treatment.name!r} has more than {MAX_ARMS} levels.")
        people = sum(member.people for member in roster.members)
        group = (
            people / k / (len(treatment.levels) if treatment else 1) if roster.min_records else None
        )
        found = []
        for outcome in filter(None, map(self._typed, self.outcomes.each)):
            values, step = self.values.get(outcome.name, (np.empty(0), 0.0))
            # The intervals would otherwise be spent where nobody is left, and be far too wide.
            if outcome.until and len(values) and outcome.until > _BEYOND * values[-1]:
                outcome = replace(outcome, until=None)
            if outcome.type == "category":
                found.append(Measured(outcome))
            elif outcome.type == "number":
                found.append(Measured(outcome, values=tuple(values.tolist()), step=step))
            elif until := outcome.until or float(f"{np.quantile(values, 0.9).clip(0):.2g}"):
                times = _split(_times(until, step, group), values, step)
                found.append(Measured(outcome, times=times, step=step))
        return found, treatment

    def _typed(self, outcome: Outcome) -> Outcome | None:
        levels, kind = outcome.levels or self.levels.get(outcome.name, ()), outcome.type
        if kind is None:
            small = set(levels) <= set(map(str, SMALL_CODES))
            counted = NUMBER in levels or (small and not 0 < len(levels) <= _MOST_CODES)
            if NUMBER in levels and not set(levels) <= {NUMBER, *map(str, SMALL_CODES)}:
                raise DataError(
                    f"Outcome {outcome.name!r} holds numbers at some sites and text at others. "
                    f"Mend it, or give --outcome {outcome.name}:category."
                )
            kind = "number" if counted else "category"
        if kind == "category":
            return replace(outcome, type=kind, levels=levels) if levels else None
        return replace(outcome, type=kind) if outcome.name in self.values or outcome.until else None

    def _measure(self, schema: Schema, scales: Marginals) -> None:
        drawn: Any = scales.sketch(schema, np.empty(0), False, generator(0, "outcomes"))
        # The ends count too, or a small group of large values in a large study would be clipped.
        shares = np.linspace(0, 1, Measured.N_VALUES)
        for name, values, step in zip(schema.columns, drawn.values.T, scales.steps, strict=False):
            if not np.isnan(values).any():
                self.values[name] = np.quantile(values, shares), float(step)


def _schema(names: Iterable[str], categorical: bool) -> Schema:
    columns = tuple(dict.fromkeys(names))
    return Schema(columns, dict.fromkeys(columns, ()) if categorical else {})


def _times(until: float, step: float, people: float | None) -> tuple[float, ...]:
    """Where the intervals end. people: in a cluster's arm; None without protection."""
    if people is None and step and until / step < MAX_TIMES - 1:
        return tuple(np.unique(np.r_[np.arange(0, until, step).round(9), until]).tolist())
    n = 400 if people is None else 4 * int(np.clip(people / _PER_INTERVAL / 4, 1, 15))
    ends = np.linspace(0, until, n + 1)[1:-1]
    ends = ((ends / step).round() * step).round(9) if step else ends
    return tuple(np.unique(np.r_[ends[(ends > 0) & (ends < until)], until]).tolist())


def _split(times: tuple[float, ...], values: np.ndarray, step: float) -> tuple[float, ...]:
    """With further ends where many people's times lie in one interval.

    A curve knows nothing of the order of events and censoring within an interval.
    """
    ends, most = [*times], max(_CROWDED / len(times), 0.04) * len(values)
    for start, end in pairwise([-np.inf, *times] if len(values) else ()):
        own = values[(start < values) & (values <= end)]
        if (parts := int(np.ceil(len(own) / most))) > 1:
            cuts = np.quantile(own, np.arange(1, parts) / parts)
            cuts = ((cuts / step).round() * step).round(9) if step else cuts
            ends += [float(f"{cut:.3g}") for cut in cuts if max(start, 0) < cut < end]
    return tuple(t for t in sorted(set(ends)) if t <= times[-1])
