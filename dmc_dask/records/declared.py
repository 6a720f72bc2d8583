"""Columns as a study declares them, and records held to those declarations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dmc_dask.records.blocks import Block, Sequences, SparseRows, Table
from dmc_dask.records.cells import level_name, to_number
from dmc_dask.records.schema import Schema, column_key, sorted_levels

ANY = "*"  # in place of a name: every column that is not named


class Column(NamedTuple):
    """levels: in their order, spelled as the reader spells them. missing: codes for a gap.

    event: for a time, the column that says whether it ended in the event or was censored.
    event_level: that column's level for the event, if it does not say 1 or yes.
    until: for a time, the end of the follow-up that is described.
    sites: the only sites that offer it; all if there are none.
    """

    name: str
    type: str
    unit: str | None = None
    range: tuple[float, float] | None = None
    levels: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    transform: str | None = None
    event: str | None = None
    until: float | None = None
    sites: tuple[str, ...] = ()
    event_level: str | None = None

    def spelling(self, level: str) -> str:
        """The declared level that differs only in letter case or decimal mark, if just one does."""
        if level in self.levels:
            return level
        alike = _by_case(self.levels).get(level_name(level, ",").casefold(), [])
        return alike[0] if len(alike) == 1 else level

    def level_numbers(self) -> list[float]:
        return [number for level in self.levels if (number := to_number(level)) is not None]


def declarations(columns: tuple[Column, ...], names: Sequence[str]) -> list[Column | None]:
    by_key = _by_key(columns)
    return [by_key.get(column_key(name), by_key.get(ANY)) for name in names]


@lru_cache(maxsize=8)
def _by_key(columns: tuple[Column, ...]) -> dict[str, Column]:
    return {column_key(column.name): column for column in columns}


@lru_cache(maxsize=256)
def _by_case(levels: tuple[str, ...]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for level in levels:
        found.setdefault(level.casefold(), []).append(level)
    return found


def as_declared(columns: tuple[Column, ...], block: Block) -> Block:
    """With its columns and levels spelled as their declarations spell them."""
    schema, names, levels = block.schema, [], {}
    if not schema.named:
        return block
    for name, column in zip(schema.columns, declarations(columns, schema.columns), strict=True):
        names.append(column.name if column and column.name != ANY else name)
        if (own := schema.levels.get(name)) is not None:
            levels[names[-1]] = tuple(map(column.spelling, own)) if column else own
    distinct = {name: tuple(dict.fromkeys(own)) for name, own in levels.items()}
    return block.renamed(Schema(tuple(names), levels)).conform(Schema(tuple(names), distinct))


def held_to(columns: tuple[Column, ...], block: Block) -> Block:
    """With numbers pulled in to their ranges, and exactly the declared levels.

    Any other level counts as "other", or as missing in a column that is read as numbers.
    """
    block = as_declared(columns, block)
    if isinstance(block, Sequences):
        return replace(block, schema=(steps := _table(columns, block.steps)).schema, steps=steps)
    if isinstance(block, SparseRows):
        low, high = _limits(declarations(columns, block.schema.columns))
        matrix = block.matrix.copy()
        matrix.data = matrix.data.clip(low[matrix.indices], high[matrix.indices])
        matrix.eliminate_zeros()
        return replace(block, matrix=matrix)
    assert isinstance(block, Table)
    return _table(columns, block)


def _table(columns: tuple[Column, ...], table: Table) -> Table:
    numeric = declarations(columns, table.schema.numeric)
    values = table.values.clip(*_limits(numeric))
    for j, column in enumerate(numeric):
        if column and column.levels:
            values[~np.isin(values[:, j], column.level_numbers()), j] = np.nan
    return replace(table, values=values).conform(public_schema(columns, table.schema))


def public_schema(columns: tuple[Column, ...], schema: Schema) -> Schema:
    """The same columns with the declared levels, so that no level's name comes from a record."""

    def levels(column: Column | None) -> tuple[str, ...]:
        # Sequences with a column for each step have become one column, which has all the levels.
        return column.levels if column else sorted_levels({v for c in columns for v in c.levels})

    found = map(levels, declarations(columns, schema.categorical))
    return replace(schema, levels=dict(zip(schema.categorical, found, strict=True)))


def _limits(columns: Sequence[Column | None]) -> np.ndarray:
    ranges = [(column and column.range) or (-np.inf, np.inf) for column in columns]
    return np.array(ranges, float).reshape(-1, 2).T
