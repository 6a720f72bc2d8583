"""Parquet files, streamed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from dmc_dask.io.files import File
from dmc_dask.io.grid import Batch, Grid, block_rows
from dmc_dask.io.implied import beside, spread
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import column_key

# pandas and Dask store an unnamed index under such a name, and hide it again when reading.
_HIDDEN = ("__index_level_", "__null_dask")
_VECTOR_ROWS = 1024  # to a batch, since each may hold thousands of numbers


def open_parquet(file: File, reading: Reading, threads: int) -> Grid:
    from dmc_dask.io.arrow import columns_of, holds_vectors

    with _opened(file) as parquet:
        schema, metadata = parquet.schema_arrow, parquet.metadata
    names, types = schema.names, schema.types

    def read(chosen: dict[int, bool]) -> Iterator[Batch]:
        wanted = [names[i] for i in chosen]
        long = any(map(holds_vectors, {types[i] for i in chosen}))
        step = _VECTOR_ROWS if long else block_rows(len(wanted))
        with _opened(file, metadata) as parquet:
            for batch in parquet.iter_batches(
                step, columns=wanted, use_threads=threads > 1 and not file.fs
            ):
                columns = columns_of(batch.select(wanted), chosen.values())
                yield Batch(columns, decimal=reading.decimal)

    grid = arrow_grid(schema, read, reading)
    # Of an index that counts, pandas stores only the ends.
    index = next(iter((schema.pandas_metadata or {}).get("index_columns", ())), None)
    if not isinstance(index, dict) or not isinstance(index["name"], str):
        return grid
    return beside(grid, index["name"], lambda rows: index["start"] + index["step"] * rows, True)


def arrow_grid(schema: Any, read: Callable[..., Iterator[Batch]], reading: Reading) -> Grid:
    from dmc_dask.io.arrow import holds_vectors

    names = ["" if name.startswith(_HIDDEN) else name for name in schema.names]
    ignored = set(map(column_key, reading.ignore))
    lists = [i for i, kind in enumerate(schema.types) if holds_vectors(kind)]
    return spread(Grid(names, read), [i for i in lists if column_key(names[i]) not in ignored])


@contextmanager
def _opened(file: File, metadata: Any = None) -> Iterator[Any]:
    """A local file is read page by page; a URL by row groups, since each request is slow."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    with file.fs.open(file.path, "rb") if file.fs else pa.OSFile(file.path) as stream:
        buffer_size = 0 if file.fs else 1 << 14
        yield ParquetFile(stream, metadata=metadata, buffer_size=buffer_size, pre_buffer=False)
