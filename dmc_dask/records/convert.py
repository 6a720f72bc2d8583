"""Users' arrays, sparse matrices, frames and lists of sequences as blocks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, Protocol

import numpy as np

from dmc_dask.errors import ColumnsError, DataError
from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.records.blocks import Block, Sequences, SparseRows, Table
from dmc_dask.records.cells import (
    MISSING,
    Factored,
    Where,
    as_text,
    check_levels,
    encode,
    level_name,
    numbers,
    row_number,
)
from dmc_dask.records.schema import Position, Schema, column_key, sorted_levels

MAX_MAGNITUDE = 1e100  # squares and their sums stay far from overflow


class Layout(Protocol):
    """What a family says about the records that it takes."""

    sequential: ClassVar[bool]

    def is_categorical(self, column: str) -> bool: ...


def as_block(data: Any, family: Layout, schema: Schema | None = None) -> Block:
    """Check and wrap in-memory data. With a model's `schema`, read only its columns."""
    if isinstance(data, Block):
        return data
    if family.sequential:
        return _sequences(data, family, schema)
    if hasattr(data, "tocsr"):
        return as_sparse(data)
    return as_table(data, family, schema)


def as_table(data: Any, family: Layout, schema: Schema | None = None) -> Table:
    named = has_names(data)
    if named:
        data = spread_vectors(data, schema=schema)
        names = list(data.columns)
        check_names(names)
        every, names = names, model_columns(names, named, schema)
        whole = names == every and _one_float_type(data)  # one copy, not one for each column
        columns: Any = data.to_numpy().T if whole else [data[name] for name in names]
    else:
        columns = as_matrix(data).T
        names = list(Schema.positional(len(columns)).columns)
    return Conversion.of(names, named, family, schema).table(columns)


def spread_vectors(frame: Any, ignore: Iterable[str] = (), schema: Schema | None = None) -> Any:
    """A frame with a column for each element of its columns of vectors."""
    ignored = set(map(column_key, ignore))
    for name, dtype in getattr(getattr(frame, "dtypes", None), "items", tuple)():
        if dtype.kind != "O" or dtype.name in ("str", "category") or column_key(name) in ignored:
            continue
        first = np.asarray(next((c for c in np.asarray(frame[name]) if not _is_gap(c)), None))
        if first.ndim != 1 or first.dtype.kind not in "fiu" or not first.size:
            continue
        names = vector_names(name, [first])
        if schema is None or not schema.named or names[0] in schema.columns:
            import pandas as pd

            wide = pd.DataFrame(as_vectors(name, frame[name], len(names)), frame.index, names)
            at = frame.columns.get_loc(name)
            frame = pd.concat([frame.iloc[:, :at], wide, frame.iloc[:, at + 1 :]], axis=1)
    return frame


def vector_names(name: str, cells: Iterable[Any]) -> list[str]:
    """A name for each element of a column's first vector."""
    return [f"{name}_{j}" for j in range(len(next((c for c in cells if not _is_gap(c)), ())))]


def as_vectors(name: str, column: Any, width: int, first_row: int = 0) -> np.ndarray:
    """(records, width); a cell without a vector gives missing numbers."""
    cells = [np.full(width, np.nan) if _is_gap(cell) else cell for cell in column]
    for row in (i for i, cell in enumerate(cells) if np.shape(cell) != (width,)):
        raise DataError(
            f"Column {name!r}, {row_number(first_row + row)} holds no vector of {width} numbers "
            "like the first. Correct it, or leave the column out with --ignore."
        )
    return np.array(cells).reshape(len(cells), width)


def _is_gap(cell: Any) -> bool:
    return not hasattr(cell, "__len__") and not as_text(cell)


def _one_float_type(frame: Any) -> bool:
    """Among other types float32 would widen, and its levels be spelled differently."""
    return set(map(str, getattr(frame, "dtypes", ()))) in ({"float32"}, {"float64"})


def has_names(data: Any) -> bool:
    return hasattr(data, "columns") and all(isinstance(name, str) for name in data.columns)


def check_names(names: Sequence[str]) -> None:
    seen: dict[str, int] = {}
    for i, name in enumerate(names):
        if (first := seen.setdefault(column_key(name), i)) != i:
            raise DataError(
                f"Columns {first + 1} and {i + 1} have the same name, apart from case or padding. "
                "Rename one of them."
            )


def model_columns(names: Sequence[str], named: bool, schema: Schema | None) -> list[str]:
    """Those of the names that a model reads."""
    if schema is None or not (named and schema.named):
        return list(names)
    wanted = {column_key(name) for name in schema.columns}
    lacking = {_letters(name): name for name in schema.missing_from(Schema(tuple(names)))}
    for name in names:
        if column_key(name) not in wanted and (twin := lacking.get(_letters(name))):
            raise DataError(
                f"Column {name!r} may be the model's {twin!r}. Rename it, or leave it out."
            )
    if found := [name for name in names if column_key(name) in wanted]:
        return found
    raise DataError(f"The records have none of the model's columns, such as {schema.columns[0]!r}.")


def _letters(name: str) -> str:
    return re.sub(r"[\s_.()]", "", name.casefold())


@dataclass(frozen=True)
class Conversion:
    """How columns of cells become a table.

    usual: the spellings of a missing level. missing: further codes, by column.
    """

    names: tuple[str, ...]
    named: bool
    categorical: tuple[bool, ...]
    usual: frozenset[str]
    missing: Mapping[str, frozenset[str]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, names: Sequence[str], named: bool, family: Layout, schema: Schema | None
    ) -> Conversion:
        known = names if schema is None or (named and schema.named) else schema.columns
        if len(known) != len(names):
            raise DataError(
                f"The records have {len(names)} columns, but the model has {len(known)}."
            )
        if not names:
            raise ColumnsError("No column is left to cluster on.")
        for given in getattr(family, "categorical", ()) if named and schema is None else ():
            if isinstance(given, Position) and given not in names[int(given[1:]) :][:1]:
                raise DataError(
                    f"categorical gives position {given[1:]}, but the columns have names. Name it."
                )
        usual = frozenset() if family.sequential else MISSING  # any text can be a symbol
        return cls(tuple(names), named, tuple(map(family.is_categorical, known)), usual)

    @cached_property
    def schema(self) -> Schema:
        """If every column is numeric."""
        return Schema(self.names, named=self.named)

    def table(self, columns: Any, decimal: str | None = None, where: Where = row_number) -> Table:
        """columns: a list of them, or the transpose of a matrix."""
        columns = columns.toarray() if hasattr(columns, "toarray") else columns
        numeric = isinstance(columns, np.ndarray) and columns.dtype.kind in "fiub"
        if numeric and not self.missing and not any(self.categorical):
            values = check_magnitudes(plain(columns.T), self.names, where)
            return Table.of_values(values, self.schema)
        n_records, n_categorical = len(columns[0]), sum(self.categorical)
        by_column = np.empty((len(self.names) - n_categorical, n_records))
        codes = np.empty((n_records, n_categorical), np.int32)
        levels: dict[str, tuple[str, ...]] = {}
        first_slot = 0
        for i, (name, column) in enumerate(zip(self.names, columns, strict=True)):
            missing = self.missing.get(name, frozenset())
            if self.categorical[i]:
                found, slots = _slots(name, column, self.usual | missing, decimal, first_slot)
                codes[:, len(levels)], levels[name] = slots, found
                first_slot += len(found) + 1
            else:
                by_column[i - len(levels)] = numbers(name, column, missing, decimal, where)
        schema = Schema(self.names, levels, self.named)
        values = check_magnitudes(np.ascontiguousarray(by_column.T), schema.numeric, where)
        return Table(schema, values, codes)


def _slots(
    name: str, column: Any, missing: frozenset[str], decimal: str | None, first_slot: int
) -> tuple[tuple[str, ...], np.ndarray]:
    """A column's levels in order, and each cell's slot; -1 if it is missing."""
    absent = {"", *(level_name(code, decimal) for code in missing)}

    def spell(cell: Any) -> str | None:
        return None if (level := level_name(cell, decimal)) in absent else level

    known: dict[str, int] = {}
    check = partial(check_levels, name)
    if declared := isinstance(column, Factored) and column.ordered:
        encode(column.cells, spell, known, check)
    codes = encode(column, spell, known, check)
    levels = tuple(known) if declared else sorted_levels(known)
    slot = {level: first_slot + i for i, level in enumerate(levels)}
    return levels, np.array([*map(slot.get, known), -1], np.int32)[codes]


def check_magnitudes(values: np.ndarray, names: Any, where: Where = row_number) -> np.ndarray:
    """Refuse infinite and absurdly large numbers; NaN is a missing cell."""
    with np.errstate(all="ignore"):  # one pass clears most tables
        if np.vdot(values, values) <= MAX_MAGNITUDE**2:
            return values
    for row, column in np.argwhere((values > MAX_MAGNITUDE) | (values < -MAX_MAGNITUDE))[:1]:
        raise DataError(
            f"Column {names[column]!r}, {where(row)} is infinite or beyond {MAX_MAGNITUDE:g}. "
            "Correct it, or mark it as missing (--missing inf)."
        )
    return values


def as_matrix(data: Any) -> np.ndarray:
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float if data.dtype.kind in "fiub" else object), np.nan)
    try:
        array = np.asarray(data)
    except ValueError:
        raise DataError("The rows differ in length. For sequences, choose an HMM family.") from None
    if array.dtype.kind == "U" and isinstance(data, list):
        array = np.asarray(data, object)  # or NaN would become the text "nan"
    if array.ndim != 2 or not array.shape[1]:
        raise DataError(f"Expected records x columns, but the data have shape {array.shape}.")
    return array


def as_sparse(data: Any, schema: Schema | None = None) -> SparseRows:
    from scipy.sparse import csr_array

    matrix = csr_array(data, dtype=np.float64)
    if matrix.ndim != 2:
        raise DataError(f"Expected records x columns, but the data have shape {matrix.shape}.")
    cells = plain(matrix.data)
    terms = plain(matrix.indices, np.int32)
    if not _is_clean(cells, terms, matrix.indptr.astype(np.int64)):
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        if not (np.abs(matrix.data) <= MAX_MAGNITUDE).all():
            raise DataError("The sparse matrix holds NaN or an infinite or absurdly large number.")
    return SparseRows(schema or Schema.positional(matrix.shape[1]), matrix)


@kernel
def _is_clean(cells: np.ndarray, terms: np.ndarray, bounds: np.ndarray) -> bool:
    """Whether each CSR row's terms rise, and all cells are moderate and not zero."""
    faults = 0
    for at in range(len(cells)):
        faults += (cells[at] == 0) + 1 - (abs(cells[at]) <= MAX_MAGNITUDE)
    earlier, later = terms[:-1], terms[1:]
    for at in range(len(later)):
        faults += later[at] <= earlier[at]
    for i in range(1, len(bounds) - 1):
        if bounds[i - 1] < bounds[i] < len(terms):  # a new row may start at any term
            faults -= terms[bounds[i]] <= terms[bounds[i] - 1]
    return faults == 0


def _sequences(data: Any, family: Layout, schema: Schema | None) -> Sequences:
    if hasattr(data, "columns") or hasattr(data, "tocsr") or not hasattr(data, "__len__"):
        raise DataError("Expected a list of sequences, or a table with `sequence` named.")
    if isinstance(data, tuple) and len(data) == 2:
        data = by_lengths(*data) or data
    parts = [_steps(part) for part in data]
    if not parts:
        raise DataError("There are no sequences.")
    for i, part in enumerate(parts):
        if part.ndim not in (1, 2) or not part.size:
            raise DataError(f"Sequence {i + 1} is empty or no sequence; each needs a step or more.")
        if part.size // len(part) != parts[0].size // len(parts[0]):
            raise DataError(f"Sequence {i + 1} and the first differ in their number of channels.")
    steps = np.concatenate([part.reshape(len(part), -1) for part in parts])
    lengths = np.array([len(part) for part in parts])
    if getattr(data, "ndim", 0) == 2 and len(parts) > 1 and lengths.max() == 1:
        raise DataError(
            "Each row would be a sequence of one step. Pass a list of sequences, or the steps "
            "and their lengths as in hmmlearn: fit(X, lengths), or (X, lengths) as a site."
        )
    return Sequences.of_lengths(as_table(steps, family, schema), lengths)


def by_lengths(steps: Any, lengths: Any) -> list[np.ndarray] | None:
    """The sequences that hmmlearn's (X, lengths) stands for; None if these are no such pair."""
    if getattr(steps, "ndim", 0) != 2 or np.ndim(lengths) != 1:
        return None
    lengths = np.asarray(lengths)
    if lengths.dtype.kind not in "iu" or lengths.min() < 1 or lengths.sum() != len(steps):
        raise DataError(f"The lengths must be whole numbers that add up to {len(steps):,} steps.")
    return np.split(np.asarray(steps), lengths.cumsum()[:-1])


def _steps(sequence: Any) -> np.ndarray:
    """Text is kept as objects, beside which NaN does not become the symbol "nan"."""
    if isinstance(sequence, str):
        return np.array(list(sequence), object)
    steps = np.asarray(sequence)
    return np.asarray(sequence, object) if steps.dtype.kind == "U" else steps
