"""Excel workbooks."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import Any

from dmc_dask.errors import DataError
from dmc_dask.families.cells import as_text
from dmc_dask.io.files import File
from dmc_dask.io.grid import Batch, Grid
from dmc_dask.io.layout import HEAD_ROWS, Body, Row, check_last_row, find_layout
from dmc_dask.io.reading import Reading

MAX_BYTES = 1 << 29
MAX_CELLS = 20_000_000
_TOO_LARGE = (
    f"The workbook unpacks to over {MAX_BYTES >> 20} MB, or a sheet spans over {MAX_CELLS:,} "
    "cells. Save the table as CSV or Parquet."
)


def open_sheet(file: File, reading: Reading, threads: int) -> Grid:
    from python_calamine import CalamineWorkbook

    with file.open() as stream:
        content = io.BytesIO(stream.read(MAX_BYTES))
    _check_size(content)
    content.seek(0)
    sheet = _choose(CalamineWorkbook.from_filelike(content), reading.sheet)

    def text(cell: Any) -> str:
        mark = reading.decimal if isinstance(cell, float) else None
        return as_text(cell).replace(".", mark or ".")

    cells = sheet.to_python(skip_empty_area=False)
    rows = [Row(i + 1, list(map(text, row))) for i, row in enumerate(cells)]
    head = rows[: HEAD_ROWS + (reading.header or 0)]
    layout = find_layout(head, reading)
    check_last_row(next(row for row in reversed(rows) if not row.empty), head)

    def read(chosen: dict[int, bool]) -> Iterator[Batch]:
        return Body(layout, chosen, reading).batch(rows[layout.start - 1 :], reading.decimal)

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
    filled = (sheet for sheet in map(load, names) if not _is_note(sheet))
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
        for part in archive.infolist():
            height = width = 0
            with archive.open(part) as stream:
                tail = b""
                while piece := stream.read(1 << 20):
                    # Cells that are only formatted close themselves, and take no room.
                    found = re.findall(rb"""\sr=["']([A-Z]+)(\d+)["'][^<>/]*>""", tail + piece)
                    for letters in {letters for letters, _ in found}:
                        number = sum((c - 64) * 26**i for i, c in enumerate(letters[:5][::-1]))
                        width = max(width, number)
                    height = max([height, *(int(digits) for _, digits in found)])
                    tail = piece[-200:]
            if height * width > MAX_CELLS:
                raise DataError(_TOO_LARGE)
