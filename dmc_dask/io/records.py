"""A site's records, from files or memory, as a source of blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.families.base import Family
from dmc_dask.io.arrays import load_matrix
from dmc_dask.io.columns import Columns
from dmc_dask.io.grid import Batch, Grid, block_rows
from dmc_dask.io.sequences import by_row, check_counters, gather, spelled_out, split_cells
from dmc_dask.io.suspects import check_keys, check_spellings, check_unnamed, refuse_text
from dmc_dask.io.tables import MATRICES, Grids, same_columns
from dmc_dask.records.blocks import Block, Table, concatenate
from dmc_dask.records.cells import MISSING, NotNumbers, check_levels, numbers, texts
from dmc_dask.records.convert import Conversion, as_block, as_sparse, has_names, model_columns
from dmc_dask.records.declared import as_declared, held_to
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import Schema, column_key
from dmc_dask.records.source import Source

T = TypeVar("T")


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
    held: bool = True,
) -> Records:
    """The records of a path or of in-memory data. With a model's `schema`, only its columns.

    A column named by `ignore` or `missing` must exist, lest a typing mistake let it into the
    fit. A site that is `one_of_many` may lack it: its caller then gathers each site's `absent`
    and passes them to `refuse_absent`.

    held: whether a study's ranges and levels bind the values, and do not only spell them.
    """
    if not family.sequential and (reading.sequence or reading.step or reading.split):
        raise DataError(
            "--sequence, --step and --split need --family categorical-hmm (for symbols) or "
            "--family gaussian-hmm (for numbers)."
        )
    grids, strict = Grids(data, reading, threads), not one_of_many and schema is None
    whole = (*MATRICES, ".npy") if family.sequential and not reading.sequence else MATRICES
    if grids.files and all(file.suffix in whole for file in grids.files):
        data = _stacked([file.safely(load_matrix, file) for file in grids.files])
        grids = Grids(data, reading)
    if grids.files or _is_table(data, family, reading, schema):
        reader = _Reader(grids, family, reading, schema, strict)
        source, columns = reader.source(), reader.first.columns
    else:
        columns = Columns((), replace(reading, sequence=None, step=None))
        if strict:
            columns.refuse_absent()
        source = Source.of(as_block(data, family, schema))
    if reading.declared:
        source = source.through(partial(held_to if held else as_declared, reading.declared))
    return Records(source.read, threads, tuple(columns.absent))


def _is_table(data: Any, family: Family, reading: Reading, schema: Schema | None) -> bool:
    """Blocks, sparse rows without names and lists of sequences have no columns to choose from."""
    named, codes = reading.names or reading.terms, any("=" not in c for c in reading.missing)
    if isinstance(data, Block):
        return False
    listed = family.sequential and not (has_names(data) or reading.sequence)
    if not listed and (named or not hasattr(data, "tocsr")):
        return True
    if schema is None and (named or codes):
        raise DataError(
            "--missing is for tables, and --names and --terms for tables and sparse "
            "matrices. Leave out what does not apply."
        )
    return False


def has_column(path: str, reading: Reading, name: str) -> bool:
    """Whether a site's first file is a table with that column."""
    with suppress(DataError):
        return column_key(name) in Grids(path, reading).first(lambda g: map(column_key, g.names))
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
        return self.grid.batches({self.columns.position[n]: kind for n, kind in wanted.items()})

    def block(self, batch: Batch) -> Any:
        width, conversion = len(self.features), self.conversion
        columns = batch.columns[:width]
        ids = batch.ids(batch.columns[width]) if self.key else None
        if self.sparse and hasattr(columns, "tocsr") and not conversion.missing:
            return replace(as_sparse(columns.T, conversion.schema), ids=ids)
        try:
            return replace(conversion.table(columns, batch.decimal, batch.where), ids=ids)
        except NotNumbers:
            if batch.start:  # earlier rows held numbers, so this row is to blame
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


class _Reader:
    """strict: whether every column that an option names must be there."""

    def __init__(
        self, grids: Grids, family: Family, reading: Reading, schema: Schema | None, strict: bool
    ) -> None:
        self.grids, self.family, self.reading, self.schema = grids, family, reading, schema
        self.strict = strict
        self.first = grids.first(self._plan)

    def source(self) -> Source:
        if self.family.sequential:
            return Source.of(self._sequences())
        if self.grids.files:
            return Source(self._blocks)
        table = self.first.block(next(self.first.batches()))
        self._check(next(table.split()), {}, keys=self.first.grid.named)
        return Source.of(table)

    def _each(self, work: Callable[[_Plan], Iterator[T]]) -> Iterator[T]:
        first, item = self.first, None
        for item in self.grids.each(lambda grid: work(self._plan(grid, first))):
            yield item
        if item is None:
            raise DataError("The file has column names but no records.")

    def _plan(self, grid: Grid, first: _Plan | None = None) -> _Plan:
        if first and grid.read is first.grid.read:
            return first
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

    def _check(self, block: Block, seen: dict[str, set[str]], keys: bool) -> None:
        """seen: the levels of earlier blocks, to which it adds."""
        kept = self.first.columns.kept
        # Under differential privacy, what some records hold must not decide on a refusal.
        suspicious = self.schema is None and not self.reading.by_header
        if keys and suspicious and isinstance(block, Table) and len(block):
            check_keys(block, kept)
        for name, levels in block.schema.levels.items():
            if not seen.setdefault(name, set()).issuperset(levels):
                seen[name].update(levels)
                check_levels(name, len(seen[name]))
                if suspicious:
                    check_spellings({name: seen[name]}, kept)

    def _blocks(self) -> Iterator[Table]:
        """Blocks of one length, however the files were batched."""
        step, done = block_rows(len(self.first.features)), 0

        def pieces(plan: _Plan) -> Iterator[tuple[int, Table]]:
            nonlocal done
            for batch in plan.batches():
                cuts = sorted({0, *range(-done % step, batch.n_rows, step), batch.n_rows})
                for start, stop in pairwise(cuts):
                    yield (done + start) // step, plan.block(batch.rows(slice(start, stop)))
                done += batch.n_rows

        seen: dict[str, set[str]] = {}
        for number, group in groupby(self._each(pieces), itemgetter(0)):
            block = concatenate([piece for _, piece in group])
            self._check(block, seen, keys=not number)
            yield block

    def _sequences(self) -> Block:
        """Held in memory, since the rows of a sequence may lie anywhere."""
        first, conversion, columns = self.first, self.first.conversion, self.first.columns
        split, wide = self.reading.split or first.grid.split, self._may_be_wide(columns)
        if split and len(first.features) > 1:
            raise DataError("--split needs one column of sequences. Leave others out by --ignore.")
        if split or (conversion.categorical == (True,) and not columns.step):
            batches = list(self._each(lambda plan: plan.batches(as_text=True)))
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
            return ((plan.block(batch), np.asarray(batch.columns[-1])) for batch in plan.batches())

        tables, steps = zip(*self._each(pieces), strict=True)
        if not len(rows := concatenate(tables)):
            raise DataError("There are no sequences.")
        if wide and (rows.ids is None or len(set(rows.ids)) == len(rows)):
            return by_row(rows, columns)
        block = gather(rows, np.concatenate(steps) if columns.step else None, columns)
        if self.schema is None and not columns.step:
            check_counters(block, columns)
        return block
