"""Sequences from a table: a row for each step, or a row or one cell for each sequence."""

from __future__ import annotations

import re
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain, pairwise
from typing import Any

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.io.columns import Columns
from dmc_dask.io.suspects import refuse_key
from dmc_dask.records.blocks import Sequences, Table
from dmc_dask.records.cells import Factored, as_text, factorize, to_number
from dmc_dask.records.convert import Conversion
from dmc_dask.records.schema import Schema, sorted_levels

_STEP_NAME = re.compile(r"(?i)\d|^(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)")
MIN_STRING = 30  # longer than any word that might be one symbol


def gather(rows: Table, steps: np.ndarray | None, columns: Columns) -> Sequences:
    """Group rows by their ids, in order of first appearance, and order each group by step."""
    names, groups = factorize(rows.ids)
    if "" in names:
        row = (groups == names.index("")).argmax() + 1
        name = columns.sequence or columns.id
        raise DataError(f"Column {name!r}, row {row} is empty. Every row needs its sequence.")
    ranks = np.arange(len(rows)) if steps is None else _ranks(str(columns.step), steps)
    order = np.lexsort([ranks, groups])
    within = np.diff(groups[order]) == 0
    repeated = within & (np.diff(ranks[order]) == 0)
    if repeated.any():
        first, second = order[repeated.argmax() :][:2] + 1
        raise DataError(
            f"Column {columns.step!r}, rows {first} and {second} give one sequence the same "
            "step twice. Remove one, or check --sequence and --step."
        )
    block = Sequences.of_lengths(replace(rows, ids=None)[order], np.bincount(groups))
    return replace(block, ids=np.array(names, object))


def by_row(rows: Table, columns: Columns) -> Sequences:
    """A column for each step. Missing cells at the end of a row make its sequence shorter."""
    _check_steps(schema := rows.schema, columns)
    if schema.levels:
        states = sorted_levels({level for levels in schema.levels.values() for level in levels})
        number = {state: i for i, state in enumerate(states)}
        slots = [-1 if state is None else number[state] for _, state in schema.slots]
        cells = np.array([*slots, -1], np.int32)[rows.codes]
        known = cells >= 0
    else:
        cells, known = rows.values, ~np.isnan(rows.values)
    if not known.any(axis=1).all():
        row = known.any(axis=1).argmin() + 1
        raise DataError(f"Row {row} is empty. Each sequence needs a step or more.")
    within = np.logical_or.accumulate(known[:, ::-1], axis=1)[:, ::-1]
    steps = cells[within][:, None]
    if schema.levels:
        table = Table(Schema(("x0",), {"x0": states}, False), np.empty((len(steps), 0)), steps)
    else:
        table = Table.of_values(steps)
    return replace(Sequences.of_lengths(table, within.sum(axis=1)), ids=rows.ids)


def _check_steps(schema: Schema, columns: Columns) -> None:
    """A covariate would pass for a step, and each row of a long table for a person."""
    odd = [name for name in schema.columns if not _STEP_NAME.search(name)]
    used = [(name, set(levels)) for name, levels in schema.levels.items() if levels]
    odd += [name for (name, own), (_, later) in pairwise(used) if own.isdisjoint(later)]
    for name in (name for name in odd if name not in columns.kept):
        raise DataError(
            "If each row is one step, name the sequence with --sequence and the order with --step. "
            f"If each row is a sequence, column {name!r} does not look like one of its steps: its "
            "name has no number or month, or it shares no state with the next. Leave it out with "
            "--id or --ignore, or take it for a step with --keep."
        )


def check_counters(block: Sequences, columns: Columns) -> None:
    """Without --step, the column that counts the steps would pass for a channel."""
    offsets = block.offsets[:200]
    steps = block.steps[: offsets[-1]]
    within = np.ones(len(steps), bool)
    within[offsets[:-1]] = False
    levels = [to_number(level or "") for _, level in steps.schema.slots]
    coded = np.array([*levels, None], float)[steps.codes]
    names = steps.schema.numeric + steps.schema.categorical
    counts = (np.diff(np.hstack([steps.values, coded]), axis=0)[within[1:]] == 1).all(axis=0)
    if len(names) > 1 and within.sum() >= 10:
        for name in (names[i] for i in np.flatnonzero(counts) if names[i] not in columns.kept):
            raise refuse_key(name, "counts each sequence's steps (name it with --step)")


def _ranks(name: str, steps: np.ndarray) -> np.ndarray:
    distinct, codes = factorize(steps)
    moments = [_moment(as_text(cell)) for cell in distinct]
    if None in moments:
        row = np.array([moment is None for moment in moments])[codes].argmax() + 1
        raise DataError(
            f"Column {name!r}, row {row} is no number or date such as 2024-01-31, so the steps "
            "cannot be ordered. Correct it, or --ignore the column to use the file's order."
        )
    rank = {moment: i for i, moment in enumerate(sorted(set(moments)))}
    return np.array([rank[moment] for moment in moments])[codes]


def _moment(text: str) -> Any:
    if text.isdecimal() and len(text) < 30:
        return int(text)  # nanoseconds would tie as floats
    if (number := to_number(text.replace(",", ".", text.count(".") == 0))) is not None:
        return number if np.isfinite(number) else None
    try:
        time = datetime.fromisoformat(text + "-01" * (len(text) == 7))
    except ValueError:
        return None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def spelled_out(cells: np.ndarray, ids: np.ndarray | None, split: str | None) -> str | None:
    """What parts the symbols if each cell is a whole sequence; None if it is one symbol."""
    if split or (ids is not None and len(set(ids)) < len(ids)):
        return split
    lengths = [len(cell) for cell in cells]
    if np.median(lengths) >= MIN_STRING and all(cell.isalnum() for cell in cells if cell):
        return "chars"
    if ids is not None and max(lengths) > 1:
        raise DataError(
            "Each sequence has one row. If its cell holds all its symbols, say what parts them, "
            "as in --split chars or --split ' '. If it holds one symbol, add a --step column."
        )
    return None


def split_cells(
    cells: np.ndarray, ids: np.ndarray | None, split: str, conversion: Conversion
) -> Sequences:
    if not all(cells):
        raise DataError(
            f"Column {conversion.names[0]!r}, row {list(cells).index('') + 1} is empty. "
            "Each sequence needs a step or more."
        )
    parts = list(cells) if split == "chars" else [c.split(split.strip() or None) for c in cells]
    lengths = np.array([len(part) for part in parts])
    steps = conversion.table(
        [_letters(parts) if split == "chars" else np.array([*chain.from_iterable(parts)], object)],
        where=lambda i: f"row {np.searchsorted(lengths.cumsum(), i, 'right') + 1}",
    )
    return replace(Sequences.of_lengths(steps, lengths), ids=ids)


def _letters(strings: list[str]) -> Factored:
    """Without an object for each letter, which a genome would not leave room for."""
    points, codes = factorize(np.frombuffer("".join(strings).encode("utf-32-le"), "<i4"))
    return Factored(np.array(list(map(chr, points)), object), codes)
