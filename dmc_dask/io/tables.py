"""Any file, and any site's data, as grids of cells."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.io.arrays import load_matrix, open_in_memory, open_npy, open_store, zarr_grid
from dmc_dask.io.delimited import open_delimited
from dmc_dask.io.extras import annotated, delta, fasta, fcs, sql, statistical
from dmc_dask.io.files import File, find_files
from dmc_dask.io.grid import Grid
from dmc_dask.io.implied import beside
from dmc_dask.io.parquet import open_parquet
from dmc_dask.io.sheets import open_sheet
from dmc_dask.io.stamps import is_path
from dmc_dask.records.cells import Factored
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import column_key

T = TypeVar("T")


def _open_zarr(file: File, reading: Reading, threads: int) -> Grid:
    node = open_store(file)
    if node.attrs.get("encoding-type") == "anndata":
        return annotated.open_anndata(file, reading, threads)
    return zarr_grid(node, reading)


MATRICES = (".npz", ".mtx")
_OPENERS: dict[str, Callable[[File, Reading, int], Grid]] = {
    **dict.fromkeys(MATRICES, lambda file, reading, _: open_in_memory(load_matrix(file), reading)),
    **dict.fromkeys([".parquet", ".parq", ".pq"], open_parquet),
    **dict.fromkeys([".xlsx", ".xlsm"], open_sheet),
    **dict.fromkeys(statistical.READERS, statistical.open_readstat),
    **dict.fromkeys(fasta.SUFFIXES, fasta.open_fasta),
    **dict.fromkeys(sql.SUFFIXES, sql.open_sql),
    ".npy": open_npy,
    ".zarr": _open_zarr,
    ".rds": statistical.open_rds,
    ".fcs": fcs.open_fcs,
    ".h5ad": annotated.open_anndata,
    ".delta": delta.open_delta,
}
# The formats that a file's first bytes give away, whatever its name.
_SIGNATURES = {
    b"PAR1\x15": ".parquet",
    b"SQLite format 3\0": ".sqlite",
    b"FCS3.": ".fcs",
    b"FCS2.": ".fcs",
    b"PK\3\4": ".zip",
    b"\x1f\x8b": ".gz",
    b"\x28\xb5\x2f\xfd": ".zst",
    b"\x89HDF": ".h5",
    b"\xd0\xcf\x11\xe0": ".xls",
    b"ARROW1\0": ".feather",
    b"Obj\1": ".avro",
    b"%PDF-": ".pdf",
}
_UNREAD = (
    ".xls .xlsb .ods .numbers .json .jsonl .ndjson .xml .html .pdf .doc .docx .zip .7z .tar .gz "
    ".zst .pkl .pickle .h5 .hdf5 .loom .nc .mat .feather .arrow .orc .avro .rda .rdata .por "
    ".mdb .accdb .dbf .duckdb .fastq .fq .bam .vcf"
)


def identified(file: File) -> File:
    """A file whose suffix names no format that we read goes by its first bytes, or is text."""
    if file.suffix in _OPENERS:
        return file
    with file.open() as stream:
        start = stream.read(max(map(len, _SIGNATURES)))
    kind = next((kind for mark, kind in _SIGNATURES.items() if start.startswith(mark)), None)
    unread = [suffix for suffix in (file.suffix, kind) if suffix in _UNREAD.split()]
    if unread and kind not in _OPENERS:
        raise DataError(
            f"This is a {unread[0]} file, a format that is not read. Save the table as CSV, xlsx "
            "or Parquet, under a name that says so, and with .gz, .bz2 or .xz if it is compressed."
        )
    return replace(file, kind=kind)


def open_grid(file: File, reading: Reading, threads: int = 1) -> Grid:
    file = identified(file)
    grid = _OPENERS.get(file.suffix, open_delimited)(file, reading, threads)
    for name, value in file.partition:
        grid = beside(grid, name, partial(_constant, value))
    return grid


def _constant(value: str, rows: np.ndarray) -> Factored:
    return Factored(np.array([value], object), np.zeros_like(rows))


class Grids:
    """A site's data: a grid for each of its files, or else one in memory."""

    def __init__(self, data: Any, reading: Reading, threads: int = 1) -> None:
        self.data, self.reading, self.threads = data, reading, threads
        self.files = find_files(data) if is_path(data) else []
        self._first: Grid | None = None  # It stays open, since every pass starts with it.

    def each(self, work: Callable[[Grid], Iterable[T]]) -> Iterator[T]:
        """All that work(grid) yields for each grid. No error about a file quotes it."""

        def results(file: File) -> Iterator[T]:
            if file is not self.files[0]:
                yield from work(open_grid(file, self.reading, self.threads))
            else:
                self._first = self._first or open_grid(file, self.reading, self.threads)
                yield from work(self._first)

        for file in self.files:
            yield from file.stream(results(file))
        if not self.files:
            self._first = self._first or open_in_memory(self.data, self.reading)
            yield from work(self._first)

    def first(self, work: Callable[[Grid], T]) -> T:
        return next(self.each(lambda grid: [work(grid)]))


def same_columns(first: list[str], names: list[str]) -> list[str]:
    """The names of a site's further file, in the order of its first."""
    spelled = {column_key(name): name for name in names}
    if odd := set(spelled) ^ set(map(column_key, first)):
        raise DataError(
            f"Column {min(odd)!r} is in only some of the site's files. Give them all the same "
            "columns, or leave it out with --ignore."
        )
    return [spelled[column_key(name)] for name in first]
