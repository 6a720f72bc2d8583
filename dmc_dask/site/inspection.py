"""A site's file against its study. What is found is for the owner, and stays at the site."""

from __future__ import annotations

import difflib
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.io.columns import Columns
from dmc_dask.io.examples import tally
from dmc_dask.io.grid import Grid
from dmc_dask.io.tables import Grids
from dmc_dask.records.cells import NotNumbers, numbers, row_number
from dmc_dask.records.declared import ANY, Column, declarations
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import column_key

_WIDE = 2000  # Past this many, as in a vocabulary, only the columns that the study names count.
_SHOWN = 5


@dataclass
class _Seen:
    """strays: the values that the study does not allow. unknown: those that are levels.

    respelled: the levels that the study spells a little differently.
    """

    column: Column
    values: int = 0
    strays: int = 0
    first_stray: int = 0
    unknown: Counter[str] = field(default_factory=Counter)
    respelled: set[str] = field(default_factory=set)

    def add(self, cells: Any, missing: frozenset[str], decimal: str | None, row: int) -> None:
        column = self.column
        if column.levels and column.type != "flag":
            found = tally(cells, decimal, missing)
            self.values += found.total()
            self.respelled.update(v for v in found if column.spelling(v) != v)
            unlisted = found.keys() - column.levels - self.respelled
            self.unknown.update({v: n for v, n in found.items() if v in unlisted})
            self.strays = self.unknown.total()
            return
        try:
            values = numbers(column.name, cells, missing, decimal, lambda i: row_number(row + i))
        except NotNumbers:
            held = "0 and 1, or true and false" if column.type == "flag" else "numbers"
            raise DataError(
                f"Column {column.name!r} holds text, but as a {column.type} of the study it must "
                f"hold {held}. Recode it, or leave it out with --ignore."
            ) from None
        low, high = column.range or (-np.inf, np.inf)
        known, outside = ~np.isnan(values), (values < low) | (values > high)
        if column.type == "flag":
            outside = known & (values != 0) & (values != 1)
        if outside.any() and not self.strays:
            self.first_stray = row + int(outside.argmax())
        self.values, self.strays = self.values + int(known.sum()), self.strays + int(outside.sum())

    def finding(self) -> str:
        column, first = self.column, f"the first in {row_number(self.first_stray)}"
        if self.unknown:
            shown = ", ".join(repr(level[:40]) for level, _ in self.unknown.most_common(_SHOWN))
            fault = f"unknown levels ({shown}{', ...' * (len(self.unknown) > _SHOWN)})"
        elif column.range:
            fault = f"out of its range of {column.range[0]:g} to {column.range[1]:g}, {first}"
        else:
            fault = f"neither 0 nor 1, {first}"
        return f"Column {column.name!r}: {self.strays:,} of {self.values:,} values are {fault}."


def inspect(data: Any, reading: Reading) -> list[str]:
    """Lines for the owner. A file that cannot be what the study means is an error.

    reading: as `Study.reading` gives it.
    """
    seen: dict[str, _Seen] = {}
    people: Counter[str] = Counter()

    def looked_through(grid: Grid) -> Iterator[int]:
        columns, declared = _columns(grid, reading)
        person = columns.sequence or columns.id
        wanted = {columns.position[name]: not c.levels for name, c in declared.items()}
        for batch in grid.batches(
            wanted | {columns.position[person]: False} if person else wanted or {0: False}
        ):
            for (name, column), cells in zip(declared.items(), batch.columns, strict=False):
                missing = columns.missing.get(name, frozenset()).union(column.missing)
                found = seen.setdefault(column_key(name), _Seen(column._replace(name=name)))
                found.add(cells, missing, batch.decimal, batch.start)
            if person:
                people.update(batch.ids(batch.columns[len(declared)]).tolist())
            yield batch.n_rows

    rows = sum(Grids(data, reading).each(looked_through))
    if not rows:
        raise DataError("The file has column names but no records.")
    events = {column_key(column.event) for column in reading.declared if column.event}
    unlike = [each for each in seen.values() if 2 * each.strays > each.values]
    why = "That is most of the column." if unlike else "Unknown events would bias the survival."
    if unlike := unlike or [each for key, each in seen.items() if key in events and each.strays]:
        cure = "Convert its units or codes to the study's, or leave it out with --ignore."
        found = [*(each.finding() for each in unlike), f"{why} {cure}"]
        for each in unlike:
            for word, _ in each.unknown.most_common(1):
                option = shlex.quote(f"{each.column.name}={word[:40]}")
                found.append(f"If {word[:40]!r} stands for a gap, give --missing {option}")
        raise DataError("\n".join(found))
    lines = [_people(rows, people, bool(reading.sequence or reading.step))]
    for each in seen.values():
        if each.respelled:
            shown = ", ".join(repr(level[:40]) for level in sorted(each.respelled)[:_SHOWN])
            lines.append(f"Column {each.column.name!r}: {shown} is read as the study spells it.")
        if each.strays:
            fate = "unknown" if each.column.levels else "the nearer end"
            lines.append(f"{each.finding()} They count as {fate}.")
        elif not each.values:
            lines.append(f"Column {each.column.name!r} is empty.")
    return lines if len(lines) > 1 else [*lines, "Its columns and values agree with the study."]


def _columns(grid: Grid, reading: Reading) -> tuple[Columns, dict[str, Column]]:
    """With the declaration of each column to look through, by its name in the file."""
    present = {column_key(name): name for name in grid.names}
    named = [column for column in reading.declared if column.name != ANY]
    needed = [reading.id, reading.sequence, reading.step, *(column.name for column in named)]
    if lacking := [name for name in needed if name and column_key(name) not in present]:
        hints = (difflib.get_close_matches(column_key(n), present, 1) for n in lacking[:_SHOWN])
        close = "".join(f" The file has {present[found[0]]!r}." for found in hints if found)
        raise DataError(
            f"Missing columns, which the study names: {', '.join(map(repr, lacking[:30]))}.{close} "
            "Rename yours, name your own id with --id, or take part without a column by --ignore."
        )
    columns = Columns.of(grid, reading)
    columns.refuse_absent()
    names = [present[column_key(column.name)] for column in named]
    names += columns.features if len(columns.features) <= _WIDE else []
    pairs = zip(names, declarations(reading.declared, names), strict=True)
    whole_sequences = reading.split or grid.split  # A cell is then no single level.
    return columns, {
        n: c for n, c in pairs if c and not (whole_sequences and n in columns.features)
    }


def _people(rows: int, people: Counter[str], long: bool) -> str:
    if not people:
        return f"The file has {rows:,} rows. The study names no id, so each counts as a person."
    nameless = people.pop("", 0)
    repeated = sum(count > 1 for count in people.values())
    line = f"The file has {rows:,} rows of {len(people):,} people."
    if repeated and not long:
        line += f" Repeated people, with more than one row: {repeated:,}. Each counts once."
    return line + f" Rows without an id: {nameless:,}." * bool(nameless)
