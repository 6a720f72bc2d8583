"""Columns that are described by cluster and never clustered on, and how their cells are counted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from dmc_dask.errors import DataError, DmcError
from dmc_dask.findings.crosstab import Cells, CrossTable, Rulers
from dmc_dask.records.blocks import Table
from dmc_dask.records.cells import level_name, to_number
from dmc_dask.records.schema import Schema, column_key, positions

MAX_OUTCOMES = 200
MAX_ARMS = 20
MAX_TIMES = 1000
_HAPPENED = frozenset({"1", "true", "yes", "y"})
_CENSORED = frozenset({"0", "false", "no", "n"})


@dataclass(frozen=True)
class Outcome:
    """type: "category", "number" or "time"; by default the values decide between the first two.

    levels: of a category; by default those that enough people hold.
    event: for a time, the column that tells an event (1, true or yes) from censoring (0, false or
        no). With `event_level`, that level is the event and any other is censoring.
    until: for a time, where the curves end; by default where a tenth of the people remain.
    """

    name: str
    type: str | None = None
    levels: tuple[str, ...] = ()
    event: str | None = None
    event_level: str | None = None
    until: float | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.strip()):
            raise DmcError(f"An outcome is a column's name; got {self.name!r}.")
        kind = self.type or ("time" if self.event else "category" if self.levels else None)
        object.__setattr__(self, "type", kind)
        object.__setattr__(self, "levels", tuple(dict.fromkeys(map(level_name, self.levels))))
        if kind not in (None, "category", "number", "time"):
            raise DmcError(f"Outcome {self.name!r}: the type is category, number or time.")
        if (kind == "time") != bool(self.event) or (self.until is not None and not self.event):
            raise DmcError(f"Outcome {self.name!r}: a time, and only a time, has an event column.")
        if self.until is not None and not 0 < self.until < np.inf:
            raise DmcError(f"Outcome {self.name!r}: the follow-up must end at a positive time.")

    @classmethod
    def of(cls, given: Outcome | str) -> Outcome:
        """From COL, COL:number, COL:category, or TIME:EVENT[=LEVEL][:UNTIL]."""
        if not isinstance(given, str):
            return given if isinstance(given, Outcome) else cls(given)
        name, *rest = given.split(":")
        if not rest or rest in (["number"], ["category"]):
            return cls(name, rest[0] if rest else None)
        event, _, level = rest[0].partition("=")
        until = to_number(rest[1]) if len(rest) == 2 else None
        if not event or (len(rest) > 1 and until is None):
            raise DmcError(
                f"Outcome {given!r} is not COL, COL:number, COL:category, TIME:EVENT or "
                "TIME:EVENT:UNTIL."
            )
        return cls(name, event=event, event_level=level_name(level) or None, until=until)


@dataclass(frozen=True)
class Outcomes:
    """treatment: a category by whose levels the outcomes are also split."""

    each: tuple[Outcome, ...] = ()
    treatment: Outcome | None = None

    @classmethod
    def of(cls, given: Iterable[Outcome | str] | str | None, treatment: str | None) -> Outcomes:
        listed = [given] if isinstance(given, str | Outcome) else () if given is None else given
        each = tuple(dict.fromkeys(map(Outcome.of, listed)))
        if len(each) > MAX_OUTCOMES:
            raise DmcError(f"There can be at most {MAX_OUTCOMES} outcomes.")
        if len({column_key(outcome.name) for outcome in each}) < len(each):
            raise DmcError("A column is named as an outcome twice.")
        return cls(each, None if treatment is None else Outcome(treatment, "category"))

    @property
    def columns(self) -> tuple[str, ...]:
        named = (*self.each, *filter(None, [self.treatment]))
        names = (name for outcome in named for name in (outcome.name, outcome.event) if name)
        return tuple({column_key(name): name for name in names}.values())


@dataclass(frozen=True)
class Measured:
    """An outcome whose type and levels are known, with what it takes to count its numbers.

    values: typical ones of a number, evenly spread over its distribution.
    times: where the intervals of a time end. step: the spacing of either kind of values, or 0.
    """

    N_VALUES: ClassVar[int] = 200

    outcome: Outcome
    values: tuple[float, ...] = ()
    times: tuple[float, ...] = ()
    step: float = 0.0

    @property
    def levels(self) -> tuple[str, ...]:
        """For a time: an event in each interval, then censoring in each. Others outlast them."""
        if self.outcome.type != "time":
            return self.outcome.levels
        return tuple(f"{kind} by {t!r}" for kind in ("event", "censored") for t in self.times)

    def is_cut_off(self, cells: Cells) -> bool:
        """Whether it is a number whose mean would rest on values that were clipped."""
        numbers, name = cells.table.schema.numeric, self.outcome.name
        return name in numbers and cells.is_cut_off(numbers.index(name), np.array(self.values))

    def codes(self, table: Table) -> np.ndarray:
        """Each row's place among `levels`; one more for any other, and -1 for a missing cell."""
        outcome = self.outcome
        if outcome.type != "time":
            return level_codes(table, outcome.name, outcome.levels)
        times, happened, n = numbers_of(table, outcome.name), self._events(table), len(self.times)
        if (times < 0).any():
            raise DataError(
                f"Outcome {outcome.name!r} holds a negative time. Mend it, or --missing."
            )
        # Whoever is censored at the very end of an interval was at risk all through it.
        ended = np.searchsorted(self.times, times, "left")
        left = n + np.searchsorted(self.times, times, "right")
        codes = np.where(happened == 1, np.where(ended < n, ended, 2 * n), left)
        return np.where(np.isnan(times) | (happened < 0), -1, codes)

    def _events(self, table: Table) -> np.ndarray:
        column, level = str(self.outcome.event), self.outcome.event_level
        names, codes = levels_of(table, column)
        if level is None and not {name.lower() for name in names} <= _HAPPENED | _CENSORED:
            raise DataError(
                f"Column {column!r} must say 1 or 0, or yes or no, to tell events from censoring. "
                f"Else name the event's level, as in --outcome {self.outcome.name}:{column}=LEVEL."
            )
        marks = [name == level if level else name.lower() in _HAPPENED for name in names]
        return np.array([*marks, -1], int)[codes]


@dataclass(frozen=True, eq=False)
class OutcomeTable:
    """Outcomes by cluster and arm. In each cluster the last group has no known arm.

    people: how many there are in all; None without protection.
    """

    each: Sequence[Measured]
    treatment: Outcome | None
    n_clusters: int
    people: float | None

    @property
    def arms(self) -> tuple[str, ...]:
        return self.treatment.levels if self.treatment else ()

    @cached_property
    def numbers(self) -> list[Measured]:
        return [each for each in self.each if each.outcome.type == "number"]

    @cached_property
    def cross(self) -> CrossTable:
        levels = {m.outcome.name: m.levels for m in self.each if m.outcome.type != "number"}
        n_groups, numbers = self.n_clusters * (len(self.arms) + 1), self.numbers
        draws = np.array([each.values for each in numbers] or np.zeros((0, 2)))
        steps = np.array([each.step for each in numbers])
        sizes = None if self.people is None else np.full(n_groups, self.people / self.n_clusters)
        rulers = Rulers.of(
            np.tile(draws, (n_groups, 1, 1)), steps, 0 * steps, sizes
        ).edges_at_reach()
        return CrossTable(Schema(tuple(each.outcome.name for each in self.each), levels), rulers)

    def rows(self, table: Table) -> Table:
        """The outcomes as they were read, laid out for `cross`."""
        schema, others = self.cross.schema, [m for m in self.each if m.outcome.type != "number"]
        values = np.empty((len(table), len(self.numbers)))
        for j, each in enumerate(self.numbers):
            values[:, j] = numbers_of(table, each.outcome.name)
        codes = np.empty((len(table), len(others)), np.int32)
        for j, each in enumerate(others):
            own = each.codes(table)
            codes[:, j] = np.where(own < 0, -1, own + schema.slot_bounds[j])
        return Table(schema, values, codes)

    def groups(self, table: Table, clusters: np.ndarray) -> np.ndarray:
        if not self.treatment:
            return clusters
        arms = level_codes(table, self.treatment.name, self.arms) % (len(self.arms) + 1)
        return np.asarray(clusters * (len(self.arms) + 1) + arms)


def numbers_of(table: Table, column: str) -> np.ndarray:
    """All NaN if the table lacks the column."""
    if positions([column], table.schema.categorical)[0] >= 0:
        raise DataError(f"Outcome {column!r} holds text, where numbers are expected.")
    at = positions([column], table.schema.numeric)[0]
    return table.values[:, at] if at >= 0 else np.full(len(table), np.nan)


def levels_of(table: Table, column: str) -> tuple[Sequence[str], np.ndarray]:
    """A column's different values as text, and each row's place among them; -1 if it is missing."""
    schema = table.schema
    if (at := positions([column], schema.categorical)[0]) >= 0:
        names, codes = schema.levels[schema.categorical[at]], table.codes[:, at]
        places = np.where(codes < 0, -1, codes - schema.slot_bounds[at])
        return (*names, "") if (places == len(names)).any() else names, places
    values = numbers_of(table, column)
    found = np.unique(values[~np.isnan(values)])
    places = np.where(np.isnan(values), -1, np.searchsorted(found, values))
    return [level_name(value) for value in found.tolist()], places


def level_codes(table: Table, column: str, levels: Sequence[str]) -> np.ndarray:
    """Each row's place among `levels`; one more for any other, and -1 for a missing cell."""
    (names, codes), places = levels_of(table, column), {level: i for i, level in enumerate(levels)}
    return np.array([*(places.get(name, len(levels)) for name in names), -1])[codes]
