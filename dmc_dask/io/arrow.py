"""Text and NumPy's arrays to and from Arrow. Its `array` and `to_numpy` would import pandas."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from dmc_dask.records.cells import Factored


def parse_csv(
    data: bytes,
    separator: str,
    width: int,
    chosen: dict[int, bool],
    missing: Collection[str],
    decimal: str | None,
    threads: int,
) -> Any:
    """The columns {position: whether it is numeric}; None if Arrow objects to a row.

    missing: what stands for NaN in a numeric column. Text is kept as it is.
    """
    # Arrow's threads may outlast an error, and abort an ending Python if they hold its memory.
    buffer = pa.allocate_buffer(len(data))
    memoryview(buffer).cast("B")[:] = data
    padded = [form.format(code) for code in missing for form in ("{}", " {}", "{} ", " {} ")]
    text = pa.dictionary(pa.int32(), pa.string())
    for number in (pa.float64(), text):  # such as "true" or "1 234", which are for `numbers`
        with suppress(ValueError):
            table = pa.csv.read_csv(
                buffer,
                pa.csv.ReadOptions(
                    column_names=list(map(str, range(width))),
                    use_threads=threads > 1,
                    block_size=len(data) // threads + 1,
                ),
                pa.csv.ParseOptions(delimiter=separator),
                pa.csv.ConvertOptions(
                    include_columns=list(map(str, chosen)),
                    column_types={str(i): number if chosen[i] else text for i in chosen},
                    null_values=padded,
                    decimal_point=decimal or ".",
                    check_utf8=False,
                ),
            )
            batches = table.combine_chunks().to_batches()
            return columns_of(batches[0], chosen.values()) if len(table) else None
    return None


def columns_of(batch: pa.RecordBatch, numeric: Collection[bool]) -> Any:
    """The `columns` of a `Batch`: the transpose of one matrix, if they are all plain numbers."""
    kinds = set(batch.schema.types)
    # Among other types float32 would widen, and no longer equal a missing code such as -99.9.
    alike = kinds == {pa.float32()} or all(
        kind == pa.float64() or pa.types.is_integer(kind) for kind in kinds
    )
    if alike and all(numeric):
        return batch.to_tensor(null_to_nan=True).to_numpy().T
    return [_column(column, wanted) for column, wanted in zip(batch.columns, numeric, strict=True)]


def _column(column: pa.Array, numeric: bool) -> Any:
    kind = column.type
    if numeric and pa.types.is_decimal(kind):
        return _numbers(column.cast(pa.string()).cast(pa.float64()))  # rounds as text does
    if numeric and pa.types.is_boolean(kind):
        return _numbers(column.cast(pa.uint8()))
    exact = numeric or not column.null_count  # with gaps, long ids would be rounded to floats
    if pa.types.is_floating(kind) or (pa.types.is_integer(kind) and exact):
        return _numbers(column)
    if kind in (pa.string(), pa.large_string()):
        column = column.dictionary_encode()
    if not isinstance(column, pa.DictionaryArray):
        return np.fromiter(column.to_pylist(), object, len(column))
    cells = np.array([*column.dictionary.to_pylist(), ""], object)
    return Factored(cells, np.nan_to_num(_numbers(column.indices), nan=len(cells) - 1).astype(int))


def _numbers(column: pa.Array) -> np.ndarray:
    if pa.types.is_float16(column.type):  # older versions of Arrow lose its gaps
        column = column.cast(pa.float32())
    if column.null_count:
        return pa.record_batch([column], [""]).to_tensor(null_to_nan=True).to_numpy()[:, 0]
    return np.from_dlpack(column)


def table_of(columns: dict[str, np.ndarray | list[str]]) -> pa.Table:
    return pa.Table.from_arrays(list(map(_array, columns.values())), list(columns))


def _array(cells: np.ndarray | list[str]) -> pa.Array:
    if isinstance(cells, list):
        encoded = list(map(str.encode, cells))
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        kind, parts = pa.large_string(), [offsets, b"".join(encoded)]
    else:
        kind, parts = pa.from_numpy_dtype(cells.dtype), [cells]
    return pa.Array.from_buffers(kind, len(cells), [None, *map(pa.py_buffer, parts)])


def append_csv(path: Path, columns: dict[str, np.ndarray | list[str]]) -> None:
    """Arrow quotes either all text or none, so none unless some needs it."""
    text = "".join("".join(cells) for cells in columns.values() if isinstance(cells, list))
    style = "needed" if any(mark in text for mark in ',"\r\n') else "none"
    with path.open("ab") as file:
        options = pa.csv.WriteOptions(include_header=False, quoting_style=style)
        pa.csv.write_csv(table_of(columns), file, options)
