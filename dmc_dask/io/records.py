"""A site's records, from files or memory, as a source of blocks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.families.base import Family
from dmc_dask.io.arrays import load_matrix, open_in_memory
from dmc_dask.io.columns import Columns
from dmc_dask.io.files import File, find_files
from dmc_dask.io.grid import Batch, Grid, block_rows
from dmc_dask.io.sequences import by_row, check_counters, gather, spelled_out, split_cells
from dmc_dask.io.suspects import check_keys, check_spellings, check_unnamed, refuse_text
from dmc_dask.io.tables import MATRICES, open_grid, same_columns
from dmc_dask.records.blocks import Block, Table, concatenate
from dmc_dask.records.cells import MISSING, NotNumbers, check_levels, numbers, row_number, texts
from dmc_dask.records.convert import Conversion, as_block, as_sparse, has_names, model_columns
from dmc_dask.records.declared import held_to
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import Schema, column_key
from dmc_dask.records.source import Source


@dataclass(frozen=True)
class Records(Source):
    """absent: the names given to --ignore, --missing, --keep or --categorical that it lacks."""

    absent: tuple[str, ...] = ()


def refuse_absent(absent_by_site: Iterable[Iterable[str]]) -> None:
    """A name that every site lacks is a typing mistake."""
    if names := set.intersection(*map(set, absent_by_site)):
        raise DataError(f"No site has a column {min(names)!r}. Check its spelling.")


def read_records(
    data: Any,
    family: Family,
    reading: Reading,
    schema: Schema | None = None,
    threads: int = 1,
    *,
    one_of_many: bool = False,
) -> Records:
    """The records of a path or of in-memory data. With a model's `schema`, only its columns.

    A column named by `ignore` or `missing` must exist, lest a typing mistake let it into the
    fit. A site that is `one_of_many` may lack it: its caller then gathers each site's `absent`
    and passes them to `refuse_absent`.
    """
    if not family.sequential and (reading.sequence or reading.step or reading.split):
        raise DataError(
            "--sequence, --step and --split need --family categorical-hmm (for symbols) or "
            "--family gaussian-hmm (for numbers)."
        )
    reader = _Reader(family, reading, schema, threads, strict=not one_of_many and schema is None)
    records = _read(reader, data)
    if not reading.declared:
        return records
    return replace(records, read=records.through(partial(held_to, reading.declared)).read)


def _read(reader: _Reader, data: Any) -> Records:
    if not isinstance(data, str | os.PathLike):
        return reader.of_memory(data)
    files = find_files(data)
    stacked_sequences = reader.family.sequential and not reader.reading.sequence
    whole = (*MATRICES, ".npy") if stacked_sequences else MATRICES
    if all(file.suffix in whole for file in files):
        return reader.of_memory(_stacked([file.safely(load_matrix, file) for file in files]))
    return reader.of_files(files)


def has_column(path: str, reading: Reading, name: str) -> bool:
    """Whether a site's first file is a table with that column."""
    with suppress(DataError):
        file = find_files(path)[0]
        return column_key(name) in map(column_key, file.safely(open_grid, file, reading).names)
    return False


def _stacked(matrices: list[Any]) -> Any:
    from scipy.sparse import issparse, vstack

    if len({(matrix.shape[1:], issparse(matrix)) for matrix in matrices}) > 1:
        raise DataError("The site's matrices differ in kind or in their number of columns.")
    stack = vstack if issparse(matrices[0]) else np.concatenate
    return matrices[0] if len(matrices) == 1 else stack(matrices)


class _Plan(NamedTuple):
    """How one grid is read: its features, then any id or sequence column, then any step."""

    grid: Grid
    columns: Columns
    conversion: Conversion
    features: list[str]
    sparse: bool  # whether the family takes sparse rows as they are

    @property
    def key(self) -> str | None:
        return self.columns.sequence or self.columns.id

    def batches(self, as_text: bool = False) -> Iterator[Batch]:
        numeric = [not (as_text or categorical) for categorical in self.conversion.categorical]
        wanted = dict(zip(self.features, numeric, strict=True))
        wanted |= {name: False for name in (self.key, self.columns.step) if name}
        return self.grid.read({self.columns.position[n]: kind for n, kind in wanted.items()})

    def block(self, batch: Batch, first_row: int) -> Any:
        """Of a batch that has `first_row` records of its file before it."""
        width, conversion = len(self.features), self.conversion
        columns = batch.columns[:width]
        ids = batch.ids(batch.columns[width]) if self.key else None

        def where(i: int) -> str:
            line = f" (line {batch.lines[i]})" if batch.lines is not None else ""
            return row_number(first_row + i) + line

        if self.sparse and hasattr(columns, "tocsr") and not conversion.missing:
            return replace(as_sparse(columns.T, conversion.schema), ids=ids)
        try:
            return replace(conversion.table(columns, batch.decimal, where), ids=ids)
        except NotNumbers:
            if first_row:  # earlier rows held numbers, so this row is to blame
                raise
        raise refuse_text(self._text_columns(columns, batch.decimal), self.columns)

    def _text_columns(self, columns: Any, decimal: str | None) -> dict[str, Any]:
        def is_text(name: str, column: Any) -> bool:
            try:
                numbers(name, column, self.columns.missing.get(name, frozenset()), decimal)
            except DataError as error:
                return isinstance(error, NotNumbers)
            return False

        kinds = zip(self.features, self.conversion.categorical, columns, strict=False)
        return {name: cells for name, known, cells in kinds if not known and is_text(name, cells)}


# Runs work(plan) on each of a site's grids in turn, and chains what it yields.
_Each = Callable[[Callable[[_Plan], Iterator[Any]]], Iterator[Any]]


@dataclass(frozen=True)
class _Reader:
    family: Family
    reading: Reading
    schema: Schema | None
    threads: int
    strict: bool

    def of_memory(self, data: Any) -> Records:
        reading, family = self.reading, self.family
        named = reading.names or reading.terms
        opaque = isinstance(data, Block) or (hasattr(data, "tocsr") and not named)
        if opaque or (family.sequential and not (has_names(data) or reading.sequence)):
            codes = [code for code in reading.missing if "=" not in code]
            if self.schema is None and (named or codes) and not isinstance(data, Block):
                raise DataError(
                    "--missing is for tables, and --names and --terms for tables and sparse "
                    "matrices. Leave out what does not apply."
                )
            columns = Columns((), replace(reading, sequence=None, step=None))
            if self.strict:
                columns.refuse_absent()
            return self._held(as_block(data, family, self.schema), columns)
        plan = self._plan(open_in_memory(data, reading))
        if family.sequential:
            return self._held(self._sequences(plan, lambda work: work(plan)), plan.columns)
        table = plan.block(next(plan.batches()), 0)
        self._check(next(table.split()), plan.columns, keys=plan.grid.named)
        return self._held(table, plan.columns)

    def of_files(self, files: list[File]) -> Records:
        def open_plan(file: File, first: _Plan | None = None) -> _Plan:
            return self._plan(open_grid(file, self.reading, self.threads), first)

        first = files[0].safely(open_plan, files[0])

        def each(work: Callable[[_Plan], Iterator[Any]]) -> Iterator[Any]:
            found = False
            for file in files:
                plan = first if file is files[0] else file.safely(open_plan, file, first)
                for item in file.stream(work(plan)):
                    found = True
                    yield item
            if not found:
                raise DataError("The file has column names but no records.")

        if self.family.sequential:
            return self._held(self._sequences(first, each), first.columns)
        return Records(partial(self._blocks, first, each), self.threads, (*first.columns.absent,))

    def _held(self, block: Block, columns: Columns) -> Records:
        return Records(Source.of(block).read, self.threads, tuple(columns.absent))

    def _plan(self, grid: Grid, first: _Plan | None = None) -> _Plan:
        family, schema = self.family, self.schema
        if grid.split and not family.sequential:
            raise DataError("The file holds sequences, which need --family categorical-hmm.")
        if schema and grid.spare:  # A model's own columns are read, although they are spare.
            own = set(map(column_key, schema.columns))
            grid = replace(grid, spare=frozenset(n for n in grid.spare if column_key(n) not in own))
        columns = Columns.of(grid, self.reading, getattr(family, "categorical", ()))
        if columns.step and columns.step == (columns.sequence or columns.id):
            raise DataError("--step must name another column than the sequences' own.")
        if self.strict and first is None:
            columns.refuse_absent()
        if self.schema is None:
            check_unnamed(columns.features, grid.unnamed, columns.kept)
        if self._may_be_wide(columns):
            schema = None
        features = model_columns(columns.features, grid.named, schema)
        if first is None:
            conversion = Conversion.of(features, grid.named, family, schema)
            if family.sequential and not columns.kept.intersection(features):
                # R writes NA for a state that is not known, but a model may have learnt it as one.
                known = self.schema.levels.values() if self.schema else ()
                conversion = replace(conversion, usual=MISSING.difference(*known))
        else:
            conversion, features = first.conversion, same_columns(first.features, features)
        pairs = zip(conversion.names, features, strict=True)
        missing = {name: columns.missing[own] for name, own in pairs if own in columns.missing}
        conversion = replace(conversion, missing=missing)
        return _Plan(grid, columns, conversion, features, family.allows_sparse)

    def _may_be_wide(self, columns: Columns) -> bool:
        """Whether the columns may be the steps of one channel, with a row for each sequence."""
        if not self.family.sequential or columns.step or self.reading.split:
            return False
        own = Schema(tuple(columns.features))
        if (schema := self.schema) is None or len(own.columns) < 2:
            return len(own.columns) > 1
        return len(schema.columns) == 1 and (not schema.named or bool(schema.missing_from(own)))

    def _check(self, block: Block, columns: Columns, keys: bool = True) -> None:
        if self.schema is None and isinstance(block, Table):
            if keys and len(block):
                check_keys(block, columns.kept)
            check_spellings(block.schema.levels, columns.kept)

    def _blocks(self, first: _Plan, each: _Each) -> Iterator[Table]:
        """Blocks of one length, however the files were batched."""
        step, done = block_rows(len(first.features)), 0

        def pieces(plan: _Plan) -> Iterator[Table]:
            nonlocal done
            row = 0
            for batch in plan.batches():
                start, length = 0, batch.n_rows
                while start < length:
                    stop = min(start + step - done % step, length)
                    done += stop - start
                    yield plan.block(batch.rows(slice(start, stop)), row + start)
                    start = stop
                row += length

        def whole() -> Iterator[Table]:
            held = []
            for piece in each(pieces):
                held.append(piece)
                if not done % step:
                    yield concatenate(held)
                    held = []
            if held:
                yield concatenate(held)

        seen: dict[str, set[str]] = {}
        for i, block in enumerate(whole()):
            if not i:
                self._check(block, first.columns)
            for name, levels in block.schema.levels.items():
                if not seen.setdefault(name, set()).issuperset(levels):
                    seen[name].update(levels)
                    check_levels(name, len(seen[name]))
                    if self.schema is None:
                        check_spellings({name: seen[name]}, first.columns.kept)
            yield block

    def _sequences(self, first: _Plan, each: _Each) -> Block:
        """Held in memory, since the rows of a sequence may lie anywhere."""
        conversion, columns = first.conversion, first.columns
        split, wide = self.reading.split or first.grid.split, self._may_be_wide(columns)
        if split and len(first.features) > 1:
            raise DataError("--split needs one column of sequences. Leave others out by --ignore.")
        if split or (conversion.categorical == (True,) and not columns.step):
            batches = list(each(lambda plan: plan.batches(as_text=True)))
            cells = np.concatenate([texts(batch.columns[0]) for batch in batches])
            keys = (batch.ids(batch.columns[1]) for batch in batches)
            ids = np.concatenate(list(keys)) if first.key else None
            if len(cells) and (split := spelled_out(cells, ids, split)):
                return split_cells(cells, ids, split, replace(conversion, usual=frozenset()))
        if not first.key and not (wide and all(conversion.categorical)):
            raise DataError(
                "Name the column that says which sequence a row belongs to with --sequence, and "
                "the one that orders its rows with --step. With a row per sequence, give --id if "
                "each step has a column, or --split if one cell holds them all."
            )

        def pieces(plan: _Plan) -> Iterator[tuple[Table, np.ndarray]]:
            row = 0
            for batch in plan.batches():
                yield plan.block(batch, row), np.asarray(batch.columns[-1])
                row += batch.n_rows

        tables, steps = zip(*each(pieces), strict=True)
        if not len(rows := concatenate(tables)):
            raise DataError("There are no sequences.")
        if wide and (rows.ids is None or len(set(rows.ids)) == len(rows)):
            return by_row(rows, columns)
        block = gather(rows, np.concatenate(steps) if columns.step else None, columns)
        if self.schema is None and not columns.step:
            check_counters(block, columns)
        return block
