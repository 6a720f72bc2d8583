"""Excel workbooks."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.io.files import File, read_up_to
from dmc_dask.io.grid import Batch, Grid
from dmc_dask.io.layout import HEAD_ROWS, Row, check_last_row, find_layout
from dmc_dask.records.cells import as_text
from dmc_dask.records.reading import Reading

MAX_BYTES = 1 << 29
MAX_CELLS = 20_000_000
# A cell's place, such as B7. Cells that are only formatted close themselves, and take no room.
_CELL = rb"""r=(?<=\sr=)["']%b%b["'][^<>/]*>"""
_BEYOND_Z99999 = re.compile(rb"""r=["'][A-Z](?:[A-Z]|\d{6})""")  # most sheets end before that
_TOO_LARGE = (
    f"The workbook unpacks to over {MAX_BYTES >> 20} MB, or a sheet spans over {MAX_CELLS:,} "
    "cells. Save the table as CSV or Parquet."
)


def open_sheet(file: File, reading: Reading, threads: int) -> Grid:
    from python_calamine import CalamineWorkbook

    with file.open() as stream:
        content = io.BytesIO(read_up_to(stream, MAX_BYTES))
    _check_size(content)
    content.seek(0)
    sheet = _choose(CalamineWorkbook.from_filelike(content), reading.sheet)

    def text(cell: Any) -> str:
        mark = reading.decimal if isinstance(cell, float) else None
        return as_text(cell).replace(".", mark or ".")

    def as_texts(row: Row) -> Row:
        return Row(row.line, list(map(text, row.cells)))

    def column(cells: np.ndarray, numeric: bool) -> np.ndarray:
        values = np.where(cells == "", np.nan, cells)
        if numeric and set(map(type, values)) <= {float, int}:
            return values.astype(float)
        return np.array(list(map(text, cells)), object)

    rows = [Row(i, cells) for i, cells in enumerate(sheet.to_python(skip_empty_area=False), 1)]
    head = list(map(as_texts, rows[: HEAD_ROWS + (reading.header or 0)]))
    layout = find_layout(head, reading)
    check_last_row(as_texts(next(row for row in reversed(rows) if not row.empty)), head)
    body, header = rows[layout.start - 1 :], rows[layout.start - 2].cells
    empty = np.array([row.empty for row in body], bool)
    lines = np.array([row.line for row in body], int)
    kept = layout.records(lines, empty, np.zeros_like(empty), reading)
    kept &= np.array([not layout.may_recur or row.cells != header for row in body], bool)

    def read(chosen: dict[int, bool]) -> Iterator[Batch]:
        if records := [row.cells for row in compress(body, kept)]:
            columns = [np.array([cells[i] for cells in records], object) for i in chosen]
            yield Batch(list(map(column, columns, chosen.values())), lines[kept], reading.decimal)

    return Grid(layout.names, read, unnamed=layout.unnamed)


def _choose(workbook: Any, wanted: str | None) -> Any:
    names, load = workbook.sheet_names, partial(workbook.get_sheet_by_name, load_merged_cells=False)
    if wanted is not None:
        for i, name in enumerate(names):
            if wanted.casefold() == name.casefold() or (
                wanted == str(i + 1) and wanted not in names
            ):
                return load(name)
        raise DataError(f"None of the {len(names)} sheets is {wanted!r}. Check --sheet.")
    from python_calamine import SheetVisibleEnum

    shown = [s.name for s in workbook.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    filled = (sheet for sheet in map(load, shown) if not _is_note(sheet))
    sheet = next(filled, None)
    if sheet is None:
        raise DataError("No sheet holds a table. If one does, choose it with --sheet.")
    if next(filled, None) is not None:
        raise DataError("Several sheets hold tables. Choose one by name or number with --sheet.")
    return sheet


def _is_note(sheet: Any) -> bool:
    """Empty, or a few lines of text."""
    small = sheet.width <= 1 and sheet.height <= 20
    return small and all(isinstance(cell, str) for row in sheet.to_python() for cell in row)


def _check_size(content: io.BytesIO) -> None:
    """A sheet is loaded as a full rectangle, so one far cell could exhaust the memory."""
    with zipfile.ZipFile(content) as archive:
        if sum(part.file_size for part in archive.infolist()) > MAX_BYTES:
            raise DataError(_TOO_LARGE)
        for xml in filter(_BEYOND_Z99999.search, map(archive.read, archive.infolist())):
            columns = set(re.findall(_CELL % (b"([A-Z]{1,5})", rb"\d+"), xml))
            width = max(map(_column_number, columns), default=1)
            height = MAX_CELLS // width
            far = re.findall(_CELL % (b"[A-Z]+", rb"(\d{%d,})" % len(str(height))), xml)
            if any(int(row) > height for row in far):
                raise DataError(_TOO_LARGE)


def _column_number(letters: bytes) -> int:
    return sum((letter - 64) * 26**i for i, letter in enumerate(reversed(letters)))
