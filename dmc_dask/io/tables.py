"""Any file as a grid of cells, and as a table of text."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dmc_dask.errors import DataError
from dmc_dask.families.cells import MISSING, as_text, level_name, texts
from dmc_dask.families.schema import column_key
from dmc_dask.io.arrays import load_matrix, open_in_memory, open_npy, open_zarr
from dmc_dask.io.atomic import Location
from dmc_dask.io.columns import Columns
from dmc_dask.io.delimited import open_delimited
from dmc_dask.io.files import File, find_files
from dmc_dask.io.grid import Grid
from dmc_dask.io.parquet import open_parquet
from dmc_dask.io.reading import Reading
from dmc_dask.io.sheets import open_sheet
from dmc_dask.io.suspects import check_unnamed

if TYPE_CHECKING:
    import pyarrow as pa

MATRICES = (".npz", ".mtx")
_OPENERS: dict[str, Callable[[File, Reading, int], Grid]] = {
    ".parquet": open_parquet,
    ".parq": open_parquet,
    ".pq": open_parquet,
    ".xlsx": open_sheet,
    ".xlsm": open_sheet,
    ".npy": open_npy,
    ".zarr": open_zarr,
}
_UNREAD = ".xls .xlsb .ods .json .jsonl .xml .zip .zst .pkl .pickle .h5 .feather .rds .sav .dta"


def open_grid(file: File, reading: Reading, threads: int = 1) -> Grid:
    """Files of any other suffix are taken for delimited text."""
    if file.suffix in _UNREAD.split():
        raise DataError(f"{file.suffix} files are not read. Use CSV, xlsx or Parquet.")
    if file.suffix in MATRICES:
        return open_in_memory(load_matrix(file), reading)
    return _OPENERS.get(file.suffix, open_delimited)(file, reading, threads)


def same_columns(first: list[str], names: list[str]) -> list[str]:
    """The names of a site's further file, in the order of its first."""
    spelled = {column_key(name): name for name in names}
    if odd := set(spelled) ^ set(map(column_key, first)):
        raise DataError(
            f"Column {min(odd)!r} is in only some of the site's files. Give them all the same "
            "columns, or leave it out with --ignore."
        )
    return [spelled[column_key(name)] for name in first]


def read_text_table(path: Location, reading: Reading, *, one_of_many: bool = False) -> pa.Table:
    """The cells as typed, null where missing, without the ignored columns.

    The id column, if any, comes first and is spelled as in `reading`. Only an empty id is missing.
    Without ids only its position names a row, so a row of empty cells is kept.
    A file that is `one_of_many` may lack a column that `ignore` or `missing` names.
    """
    import pyarrow as pa

    if not (reading.id or reading.empty_rows):
        reading = replace(reading, empty_rows="keep")
    first: list[str] = []

    def tables(file: File) -> Iterator[pa.Table]:
        grid = open_grid(file, reading)
        columns = Columns(grid.names, reading)
        if not first and not one_of_many:
            columns.refuse_absent()
        check_unnamed(columns.features, grid.unnamed, columns.kept)
        if not columns.features:
            raise DataError("No column is left to read.")
        first[:] = first or columns.features
        names = same_columns(first, columns.features)
        wanted = [*names, columns.id] if columns.id else names
        for batch in grid.read({columns.position[name]: False for name in wanted}):
            found: dict[str, Any] = {}
            if reading.id:
                found[reading.id] = [
                    text or None for text in texts(batch.columns[-1], batch.id_text)
                ]
            for heading, name, column in zip(first, names, batch.columns, strict=False):
                found[heading] = texts(column, _spelling(columns.missing.get(name, frozenset())))
            yield pa.table({name: pa.array(cells, pa.string()) for name, cells in found.items()})

    parts = [part for file in find_files(path) for part in file.stream(tables(file))]
    if not parts:
        raise DataError("The file has a header but no records.")
    return pa.concat_tables(parts)


def _spelling(codes: frozenset[str]) -> Callable[[Any], str | None]:
    missing = MISSING | set(map(level_name, codes))

    def spell(cell: Any) -> str | None:
        text = as_text(cell)
        if level_name(text) in missing:
            return None
        return unicodedata.normalize("NFKC", text) if text.isdecimal() else text  # wide digits

    return spell
