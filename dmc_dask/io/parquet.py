"""Parquet files, streamed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dmc_dask.io.files import File
from dmc_dask.io.grid import Batch, Grid, block_rows
from dmc_dask.records.reading import Reading

# pandas and Dask store an unnamed index under such a name, and hide it again when reading.
_HIDDEN = ("__index_level_", "__null_dask")


def open_parquet(file: File, reading: Reading, threads: int) -> Grid:
    from dmc_dask.io.arrow import columns_of

    with _opened(file) as parquet:
        names, metadata = parquet.schema_arrow.names, parquet.metadata

    def read(chosen: dict[int, bool]) -> Iterator[Batch]:
        wanted = [names[i] for i in chosen]
        with _opened(file, metadata) as parquet:
            for batch in parquet.iter_batches(
                block_rows(len(wanted)), columns=wanted, use_threads=threads > 1 and not file.fs
            ):
                columns = columns_of(batch.select(wanted), chosen.values())
                yield Batch(columns, decimal=reading.decimal)

    return Grid(["" if name.startswith(_HIDDEN) else name for name in names], read)


@contextmanager
def _opened(file: File, metadata: Any = None) -> Iterator[Any]:
    """A local file is read page by page; a URL by row groups, since each request is slow."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    with file.fs.open(file.path, "rb") if file.fs else pa.OSFile(file.path) as stream:
        buffer_size = 0 if file.fs else 1 << 14
        yield ParquetFile(stream, metadata=metadata, buffer_size=buffer_size, pre_buffer=False)
