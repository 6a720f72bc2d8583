"""Parquet files, streamed."""

from __future__ import annotations

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dmc_dask.io.engine import connect, cursor
from dmc_dask.io.files import File
from dmc_dask.io.grid import Batch, Grid, batch_rows
from dmc_dask.io.reading import Reading

_NATIVE = {"float", "double"} | {
    sign + size + "int" for sign in ("", "u") for size in ("tiny", "small", "big")
} | {"integer", "uinteger"}  # fmt: skip


def open_parquet(file: File, reading: Reading, threads: int) -> Grid:
    with _relation(file, threads) as table:
        names, kinds = table.columns, [kind.id for kind in table.types]

    def expression(i: int, numeric: bool) -> str:
        column = f"#{i + 1}"  # by position, so that no name enters the query
        if numeric and kinds[i] == "float":
            return f"coalesce({column}, 'nan')"
        if numeric and kinds[i] in (*_NATIVE, "boolean", "decimal"):
            return f"coalesce({column}::double, 'nan')"
        return column if kinds[i] in _NATIVE else f"{column}::varchar"

    def read(chosen: dict[int, bool]) -> Iterator[Batch]:
        select = ", ".join(f"{expression(i, numeric)} as c{i}" for i, numeric in chosen.items())
        with _relation(file, threads) as table:
            for batch in table.select(select).to_arrow_reader(batch_rows(len(chosen))):
                yield Batch([_array(column) for column in batch.columns], decimal=reading.decimal)

    # pandas stores an unnamed index under such a name, and hides it again when reading.
    shown = ["" if name.startswith(("__index_level_", "__null_dask")) else name for name in names]
    return Grid(shown, read)


@contextmanager
def _relation(file: File, threads: int) -> Iterator[Any]:
    """A URL is fetched by whole row groups, and each thread has buffers, so few threads decode."""
    with connect(1) if file.fs else cursor(min(threads, 2)) as database:
        if file.fs:
            database.register_filesystem(file.fs)
        path = file.fs.unstrip_protocol(file.path) if file.fs else glob.escape(file.path)
        yield database.read_parquet(path, hive_partitioning=False)


def _array(column: Any) -> np.ndarray:
    """Not by to_numpy, which imports pandas."""
    if column.null_count or "string" in str(column.type):
        return np.array(column.to_pylist(), object)
    return np.from_dlpack(column)
