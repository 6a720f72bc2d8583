"""Any file as a grid of cells."""

from __future__ import annotations

from collections.abc import Callable

from dmc_dask.errors import DataError
from dmc_dask.io.arrays import load_matrix, open_in_memory, open_npy, open_zarr
from dmc_dask.io.delimited import open_delimited
from dmc_dask.io.files import File
from dmc_dask.io.grid import Grid
from dmc_dask.io.parquet import open_parquet
from dmc_dask.io.sheets import open_sheet
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import column_key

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
