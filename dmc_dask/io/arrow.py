"""Text and Arrow's arrays as columns. Arrow's own `to_numpy` would import pandas, which is slow."""

from __future__ import annotations

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from dmc_dask.io.grid import Stacked, check_width
from dmc_dask.records.cells import MISSING_NUMBER, Factored


class Parser:
    """Arrow's parser, for rows in which \\r stands for a line end within a cell.

    mark: the separator as the one byte that Arrow takes. padding: all that an empty row holds.
    quoted: finds a quoted cell, and in a second group its closing quote, if that ends the cell.
    """

    def __init__(self, separator: str) -> None:
        self.separator = separator
        self.mark = separator.encode() if separator.isascii() else b"\x1f"
        self.padding = self.mark + b' \t"'
        ends, pad = re.escape(self.mark) + b"\n", b"" if separator == " " else b" *"
        cell = rb'(?<![^%b])%b("(?:[^"]++|"")*+)("%b(?=[%b]))?' % (ends, pad, pad, ends)
        self.quoted = re.compile(cell)

    def encode(self, text: str) -> bytes:
        if self.separator == " ":
            text = "\n".join(map(" ".join, map(str.split, text.split("\n"))))
        return text.replace(self.separator, self.mark.decode()).encode()

    def widths(self, data: bytes) -> list[int]:
        """Each row's number of cells; 1 if its quotes are amiss. The last cell may be cut off."""

        def blotted(cell: re.Match[bytes]) -> bytes:
            return b"" if cell[2] or cell.end() == len(data) else b"\xff"  # which UTF-8 never has

        rows = (self.quoted.sub(blotted, data) if b'"' in data else data).splitlines()
        return [1 if b"\xff" in row else row.count(self.mark) + 1 for row in rows]

    def cells(self, rows: list[bytes]) -> list[list[str]]:
        """The text of rows that may differ in width."""
        widths = self.widths(b"\n".join([*rows, b""]))
        check_width(most := max(widths, default=1))
        padded = (row + self.mark * (most - n) for row, n in zip(rows, widths, strict=True))
        data = b"\n".join([*padded, b"\n"])
        batch = self._read(data, most, dict.fromkeys(range(most), pa.string()))
        cells = self._as_typed(pa.concat_arrays(batch.columns).to_pylist(), data)
        return [cells[i :: len(batch)][:n] for i, n in enumerate(widths)]

    def columns(
        self,
        width: int,
        chosen: dict[int, bool],
        missing: Collection[str],
        decimal: str | None,
        data: bytes,
        threads: int,
    ) -> Any:
        """The columns {position: whether it is numeric}; None if a row has another width.

        missing: what is likely to stand for NaN in a numeric column. Text is kept as it is.
        """
        forms = ("{}", " {}", "{} ", " {} ") if b" " in data else ("{}",)
        threads, text = 1 if b"\r" in data else threads, pa.dictionary(pa.int32(), pa.string())
        # What is no plain number, such as "true" or "1 234", is left as text for `numbers`.
        tries = (pa.float64(), missing), (pa.float64(), MISSING_NUMBER.union(missing)), (text, ())
        for number, codes in tries:
            types = {i: number if numeric else text for i, numeric in chosen.items()}
            nulls = [form.format(code) for code in codes for form in forms]
            with suppress(pa.ArrowInvalid):
                batch = self._read(
                    data, width, types, threads, null_values=nulls, decimal_point=decimal or "."
                )
                columns = columns_of(batch, chosen.values())
                for column in getattr(columns, "others", columns):
                    if isinstance(column, Factored):
                        column.cells[:] = self._as_typed(column.cells, data)
                return columns
        return None

    def _as_typed(self, cells: Any, data: bytes) -> Any:
        if b"\r" not in data and self.separator.isascii():
            return cells
        return [c.replace("\r", "\n").replace(self.mark.decode(), self.separator) for c in cells]

    def _read(
        self, data: bytes, width: int, types: dict[int, Any], threads: int = 1, **options: Any
    ) -> pa.RecordBatch:
        # Arrow's threads may outlast an error, and abort an ending Python if they hold its memory.
        (copy := pa.BufferOutputStream()).write(data)
        table = pa.csv.read_csv(
            copy.getvalue(),
            pa.csv.ReadOptions(
                column_names=list(map(str, range(width))),
                use_threads=threads > 1,
                block_size=len(data) // threads + 1,
            ),
            pa.csv.ParseOptions(
                delimiter=self.mark.decode(),
                quote_char=b'"' in data and '"',  # Its parser for text without quotes is faster.
                ignore_empty_lines=False,
            ),
            pa.csv.ConvertOptions(
                include_columns=list(map(str, types)),
                column_types={str(i): kind for i, kind in types.items()},
                check_utf8=False,
                **options,
            ),
        )
        return table.combine_chunks().to_batches()[0]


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
    # Beside other columns, they will be taken one at a time.
    matrix = batch.select(range(width)).to_tensor(null_to_nan=True, row_major=not others)
    return Stacked(matrix.to_numpy(), others)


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
