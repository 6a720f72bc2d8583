"""Users' arrays, sparse matrices, frames and lists of sequences as blocks."""

from __future__ import annotations

from typing import Any

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.families.base import Family
from dmc_dask.families.blocks import Block, Sequences, SparseRows, Table
from dmc_dask.families.schema import Schema, column_key, sorted_levels

MAX_MAGNITUDE = 1e100  # squares and their sums stay far from overflow


def as_block(data: Any, family: Family, schema: Schema | None = None) -> Block:
    """Check and wrap in-memory data. With a model's `schema`, read only its columns."""
    if isinstance(data, Block):
        return data
    if family.sequential:
        return _sequences(data, family, schema)
    if hasattr(data, "tocsr"):
        return _sparse(data)
    return as_table(data, family, schema)


def as_table(data: Any, family: Family, schema: Schema | None = None) -> Table:
    if hasattr(data, "columns") and all(isinstance(name, str) for name in data.columns):
        names, named = list(data.columns), True
        if len({column_key(name) for name in names}) < len(names):
            raise DataError("Two columns have the same name, apart from case or padding.")
        if schema is not None and schema.named:
            wanted = {column_key(name) for name in schema.columns}
            names = [name for name in names if column_key(name) in wanted]
            if not names:
                raise DataError("The records have none of the model's columns.")
        columns = [data[name] for name in names]
        known = names if schema is None or schema.named else schema.columns
    else:
        array = _matrix(data, object if isinstance(data, list) and _has_text(data) else None)
        names, named = list(Schema.positional(array.shape[1]).columns), False
        known = names if schema is None else schema.columns
        if array.dtype.kind in "fiub" and not any(map(family.is_categorical, known)):
            values = np.require(array, np.float64, ["C", "W"])
            return Table.of_values(check_magnitudes(values, names))
        columns = list(array.T)
    if len(known) != len(names):
        raise DataError(f"The records have {len(names)} columns, but the model has {len(known)}.")
    categorical = [family.is_categorical(name) for name in known]
    return _from_columns(names, columns, categorical, named)


def check_magnitudes(values: np.ndarray, names: Any, first_row: int = 0) -> np.ndarray:
    """Refuse infinite and absurdly large numbers; NaN is a missing cell."""
    limits = (np.fmax.reduce(values, None, initial=0), -np.fmin.reduce(values, None, initial=0))
    if max(limits) > MAX_MAGNITUDE:
        row, column = np.argwhere(np.abs(values) > MAX_MAGNITUDE)[0]
        raise DataError(
            f"Column {names[column]!r}, row {first_row + row + 1} is infinite or beyond "
            f"{MAX_MAGNITUDE:g}. Correct it, or mark it as missing."
        )
    return values


def level_name(value: Any) -> str:
    """One spelling per level, so that 1, 1.0 and "1" agree across sites."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        value = int(value)
    return str(value).strip()


def _has_text(rows: list) -> bool:
    return any(isinstance(cell, str) for row in rows[:1] for cell in np.ravel(np.array(row, object)))


def _matrix(data: Any, dtype: Any) -> np.ndarray:
    try:
        array = np.asarray(data, dtype)
    except ValueError:
        raise DataError("The rows differ in length. For sequences, choose an HMM family.") from None
    if array.ndim != 2 or not array.shape[1]:
        raise DataError(f"Expected records x columns, but the data have shape {array.shape}.")
    return array


def _from_columns(names: list[str], columns: list, categorical: list[bool], named: bool) -> Table:
    n_records = len(columns[0]) if columns else 0
    values = np.empty((len(names) - sum(categorical), n_records))
    codes = np.empty((n_records, sum(categorical)), np.int32)
    levels: dict[str, tuple[str, ...]] = {}
    first_slot = 0
    for i, (name, column) in enumerate(zip(names, columns, strict=True)):
        if categorical[i]:
            found, codes[:, len(levels)] = _encode(column, first_slot)
            levels[name] = found
            first_slot += len(found) + 1
        else:
            values[i - len(levels)] = _numbers(name, column)
    schema = Schema(tuple(names), levels, named)
    return Table(schema, check_magnitudes(np.ascontiguousarray(values.T), schema.numeric), codes)


def _encode(column: Any, first_slot: int) -> tuple[tuple[str, ...], np.ndarray]:
    import pandas as pd

    codes, distinct = pd.factorize(column if isinstance(column, pd.Series) else np.asarray(column))
    spelled = [level_name(value) for value in distinct]
    levels = sorted_levels(set(spelled) - {""})
    slot = {level: first_slot + i for i, level in enumerate(levels)}
    return levels, np.array([*(slot.get(level, -1) for level in spelled), -1], np.int32)[codes]


def _numbers(name: str, column: Any) -> np.ndarray:
    array = np.asarray(column)
    if array.dtype.kind in "fiub":
        return array
    import pandas as pd

    if array.dtype.kind in "OUST":
        cells = pd.Series(array, dtype=object)
        numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
        unread = np.isnan(numbers) & cells.notna().to_numpy()
        if not unread.any():
            return numbers
        cause = f"is not a number in row {unread.argmax() + 1}"
    else:
        cause = f"holds {array.dtype}, not real numbers"
    raise DataError(
        f"Column {name!r} {cause}. Leave it out, or declare it with Mixed(categorical=[...])."
    )


def _sparse(data: Any) -> SparseRows:
    from scipy.sparse import csr_array

    matrix = csr_array(data, dtype=np.float64)
    if matrix.ndim != 2:
        raise DataError(f"Expected records x columns, but the data have shape {matrix.shape}.")
    if not (matrix.has_canonical_format and matrix.data.all()):
        matrix = matrix.copy()
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    if not (np.abs(matrix.data) <= MAX_MAGNITUDE).all():
        raise DataError("The sparse matrix holds NaN or an infinite or absurdly large number.")
    return SparseRows(Schema.positional(matrix.shape[1]), matrix)


def _sequences(data: Any, family: Family, schema: Schema | None) -> Sequences:
    if hasattr(data, "columns") or hasattr(data, "tocsr") or not hasattr(data, "__len__"):
        raise DataError("Expected a list of sequences, or a table with `sequence` named.")
    parts = [np.asarray(list(part) if isinstance(part, str) else part) for part in data]
    if not parts:
        raise DataError("There are no sequences.")
    for i, part in enumerate(parts):
        if part.ndim not in (1, 2) or not part.size:
            raise DataError(f"Sequence {i + 1} is empty or no sequence; each needs a step or more.")
        if part.size // len(part) != parts[0].size // len(parts[0]):
            raise DataError(f"Sequence {i + 1} and the first differ in their number of channels.")
    steps = np.concatenate([part.reshape(len(part), -1) for part in parts])
    lengths = np.array([len(part) for part in parts])
    return Sequences.of_lengths(as_table(steps, family, schema), lengths)
