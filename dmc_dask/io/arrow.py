"""Text and Arrow's arrays as columns. Arrow's own `to_numpy` would import pandas, which is slow."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from dmc_dask.io.grid import Stacked
from dmc_dask.records.cells import Factored


def parse_cells(data: bytes, separator: str) -> list[str]:
    """The text of one column."""
    return _read_csv(data, separator, 1, {0: pa.string()}, 1)[0].to_pylist()


def parse_csv(
    separator: str,
    width: int,
    chosen: dict[int, bool],
    missing: Collection[str],
    decimal: str | None,
    data: bytes,
    threads: int,
) -> Any:
    """The columns {position: whether it is numeric}; None if a row has another width.

    missing: what stands for NaN in a numeric column. Text is kept as it is.
    """
    padded = [form.format(code) for code in missing for form in ("{}", " {}", "{} ", " {} ")]
    options = {"null_values": padded, "decimal_point": decimal or "."}
    text = pa.dictionary(pa.int32(), pa.string())
    for number in (pa.float64(), text):  # such as "true" or "1 234", which are for `numbers`
        with suppress(pa.ArrowInvalid):
            types = {i: number if numeric else text for i, numeric in chosen.items()}
            table = _read_csv(data, separator, width, types, threads, **options)
            columns = columns_of(table.combine_chunks().to_batches()[0], chosen.values())
            return list(map(_with_line_ends, columns)) if b"\r" in data else columns
    return None


def _read_csv(
    data: bytes, separator: str, width: int, types: dict[int, Any], threads: int, **options: Any
) -> pa.Table:
    # Arrow's threads may outlast an error, and abort an ending Python if they hold its memory.
    (copy := pa.BufferOutputStream()).write(data)
    threads = 1 if b"\r" in data else threads
    return pa.csv.read_csv(
        copy.getvalue(),
        pa.csv.ReadOptions(
            column_names=list(map(str, range(width))),
            use_threads=threads > 1,
            block_size=len(data) // threads + 1,
        ),
        pa.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
        pa.csv.ConvertOptions(
            include_columns=list(map(str, types)),
            column_types={str(i): kind for i, kind in types.items()},
            check_utf8=False,
            **options,
        ),
    )


def _with_line_ends(column: Any) -> Any:
    if not isinstance(column, Factored):
        return column
    return Factored(np.array([c.replace("\r", "\n") for c in column.cells], object), column.codes)


def columns_of(batch: pa.RecordBatch, numeric: Collection[bool]) -> Any:
    """The `columns` of a `Batch`, with the plain numbers that lead them as one matrix."""
    kinds = batch.schema.types[: len(list(takewhile(bool, numeric)))]
    # Among other types float32 would widen, and no longer equal a missing code such as -99.9.
    alike = set(kinds) == {pa.float32()} or all(
        kind == pa.float64() or pa.types.is_integer(kind) for kind in set(kinds)
    )
    width = len(kinds) if alike else 0
    others = [_column(batch[i], wanted) for i, wanted in list(enumerate(numeric))[width:]]
    if not width:
        return others
    return Stacked(batch.select(range(width)).to_tensor(null_to_nan=True).to_numpy(), others)


def holds_vectors(kind: pa.DataType) -> bool:
    inner = kind.field(0).type if kind.num_fields and not pa.types.is_struct(kind) else kind
    return inner != kind and (pa.types.is_floating(inner) or pa.types.is_integer(inner))


def _column(column: pa.Array, numeric: bool) -> Any:
    kind = column.type
    if numeric and pa.types.is_decimal(kind):
        return _numbers(column.cast(pa.string()).cast(pa.float64()))  # rounds as text does
    if numeric and pa.types.is_boolean(kind):
        return _numbers(column.cast(pa.uint8()))
    exact = numeric or not column.null_count  # with gaps, long ids would be rounded to floats
    if pa.types.is_floating(kind) or (pa.types.is_integer(kind) and exact):
        return _numbers(column)
    if holds_vectors(kind):
        return column.to_numpy(zero_copy_only=False)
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
