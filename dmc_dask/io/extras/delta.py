"""Delta tables: the rows of the current version."""

from __future__ import annotations

from collections.abc import Iterator

from dmc_dask.io.extras import library
from dmc_dask.io.files import File
from dmc_dask.io.grid import Batch, Grid, block_rows
from dmc_dask.io.parquet import arrow_grid
from dmc_dask.records.reading import Reading


def open_delta(file: File, reading: Reading, threads: int) -> Grid:
    import pyarrow as pa

    from dmc_dask.io.arrow import columns_of

    table = library("deltalake", "delta").DeltaTable(file.url)
    schema = pa.schema(table.schema().to_arrow())

    def read(chosen: dict[int, bool]) -> Iterator[Batch]:
        wanted = pa.schema([schema.field(i) for i in chosen])
        settings = {
            "datafusion.execution.target_partitions": "1",  # With more, the rows' order varies.
            "datafusion.execution.batch_size": str(block_rows(len(wanted))),
        }
        scan = table.scan(columns=wanted.names, session_config=settings)
        for batch in pa.RecordBatchReader.from_stream(scan):
            columns = columns_of(batch.select(wanted.names).cast(wanted), chosen.values())
            yield Batch(columns, decimal=reading.decimal)

    return arrow_grid(schema, read, reading)
