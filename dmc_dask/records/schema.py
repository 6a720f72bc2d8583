"""Column names and category levels: what the positions in a block or a model stand for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import chain

import numpy as np

from dmc_dask.errors import DataError


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """Columns match across sites whatever their case or padding, and _ counts as a space."""
    return " ".join(name.replace("_", " ").split()).casefold()


class Position(str):
    """The name of an array's column, such as x3, that the user gave as a number."""


def natural_order(name: str) -> list[str | int]:
    """A sort key under which x2 comes before x10."""
    parts = re.split(r"(\d{1,18})", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)]


@lru_cache(maxsize=8)
def _positional_names(width: int) -> tuple[str, ...]:
    return tuple(f"x{i}" for i in range(width))


@dataclass(frozen=True)
class Schema:
    """The columns of some records, in the user's order.

    Columns in `levels` are categorical and the rest numeric. Families see neither names nor
    levels, only positions on two axes: the numeric columns, and one flat run of *slots* that
    holds each categorical column's levels and then its "other" slot, for any unlisted level.
    """

    columns: tuple[str, ...]
    levels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    named: bool = True

    @classmethod
    def positional(cls, width: int) -> Schema:
        """For data without column names."""
        return cls(_positional_names(width), named=False)

    @cached_property
    def numeric(self) -> tuple[str, ...]:
        return tuple(name for name in self.columns if name not in self.levels)

    @cached_property
    def categorical(self) -> tuple[str, ...]:
        return tuple(name for name in self.columns if name in self.levels)

    @cached_property
    def slots(self) -> tuple[tuple[str, str | None], ...]:
        """(column, level) for each slot; None is "other"."""
        return tuple(
            (name, level) for name in self.categorical for level in (*self.levels[name], None)
        )

    @cached_property
    def slot_bounds(self) -> np.ndarray:
        """Categorical column j owns slots bounds[j]:bounds[j + 1]."""
        return np.cumsum([0, *(len(self.levels[name]) + 1 for name in self.categorical)])

    def sorted(self) -> Schema:
        """The order in which fits run, so that results do not depend on a file's order."""
        if not self.named:
            return self
        order = sorted(self.columns, key=lambda name: natural_order(column_key(name)))
        return replace(self, columns=tuple(order))

    def named_like(self, other: Schema) -> Schema:
        """Our columns under the names that `other` has in the same positions."""
        names = dict(zip(self.columns, other.columns, strict=True))
        levels = {names[name]: known for name, known in self.levels.items()}
        return Schema(other.columns, levels, other.named)

    def missing_from(self, other: Schema) -> list[str]:
        """Our columns that `other` lacks."""
        if not (self.named and other.named):
            return []
        present = {column_key(name) for name in other.columns}
        return [name for name in self.columns if column_key(name) not in present]

    def places_in(self, target: Schema) -> np.ndarray:
        """Where each of our columns stands in `target`; -1 if it does not."""
        return _places(self.columns, target.columns)

    def slots_in(self, target: Schema) -> np.ndarray:
        """The slot of `target` that each of ours maps to; -1 where it lacks the column."""
        index = {(column_key(name), level): i for i, (name, level) in enumerate(target.slots)}
        keys = [(column_key(name), level) for name, level in self.slots]
        return np.array([index.get(key, index.get((key[0], None), -1)) for key in keys], np.int32)


def positions(wanted: Sequence[str], present: Sequence[str]) -> np.ndarray:
    """Where each wanted column stands among those present; -1 if it does not."""
    index = {column_key(name): i for i, name in enumerate(present)}
    return np.array([index.get(column_key(name), -1) for name in wanted], dtype=np.intp)


# Every block of a site asks the same, about thousands of terms.
_places = lru_cache(maxsize=8)(positions)


def union(schemas: Iterable[Schema]) -> Schema:
    """All columns in the order first seen, with all their levels."""
    first, *rest = schemas
    if all(schema == first for schema in rest):
        return first
    names: dict[str, str] = {}
    levels: dict[str, set[tuple[str, ...]] | None] = {}
    for schema in (first, *rest):
        for name in schema.columns:
            key = column_key(name)
            names.setdefault(key, name)
            known = levels.setdefault(key, set() if name in schema.levels else None)
            if (known is None) == (name in schema.levels):
                raise DataError(f"Column {name!r} is numeric at one site, categorical at another.")
            if known is not None:
                known.add(schema.levels[name])
    merged = {names[key]: _merged(seen) for key, seen in levels.items() if seen is not None}
    return Schema(tuple(names.values()), merged, first.named)


def _merged(orders: set[tuple[str, ...]]) -> tuple[str, ...]:
    """Sorted, unless files declare another order, as R's factors do: then the fullest leads."""
    levels = sorted_levels(set().union(*orders))
    rank = {level: i for i, level in enumerate(levels)}
    declared = [order for order in orders if list(order) != sorted(order, key=rank.__getitem__)]
    declared.sort(key=lambda order: (-len(order), order))
    return tuple(dict.fromkeys(chain(*declared, levels)))


def sorted_levels(levels: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(levels, key=lambda level: (natural_order(level), level)))
