"""Reading records into float64 blocks, beside pandas and pyarrow doing the same, on one thread.

With --memory ROWS it instead streams that many rows of Parquet and prints the peak memory.
"""

import argparse
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from timing import seconds

from dmc_dask import Gaussian
from dmc_dask.io.reading import Reading
from dmc_dask.io.records import read_records


def ours(path, threads=1):
    return sum(map(len, read_records(path, Gaussian(), Reading(), threads=threads).read()))


def table(n_rows, seed=0):
    import pandas as pd

    values = np.random.default_rng(seed).normal(100, 20, (n_rows, 16)).round(4)
    return pd.DataFrame(values).add_prefix("x")


def compare(folder):
    import pandas as pd
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    pa.set_cpu_count(1)
    pa.set_io_thread_count(1)
    peers = {
        "csv": {"pandas": pd.read_csv, "pyarrow": pa.csv.read_csv},
        "parquet": {"pandas": pd.read_parquet, "pyarrow": pa.parquet.read_table},
    }

    def as_rows(columns):
        if isinstance(columns, pa.Table):
            return np.asarray(columns.combine_chunks().to_batches()[0].to_tensor(row_major=True))
        return np.ascontiguousarray(columns.to_numpy(float))

    for kind, n_rows in (("csv", 300), ("csv", 20_000), ("csv", 500_000), ("parquet", 2_000_000)):
        path = folder / f"{n_rows}.{kind}"
        getattr(table(n_rows), f"to_{kind}")(path, index=False)
        time = seconds(lambda path=path: ours(path))
        line = f"{kind:8}{n_rows:>10,} x 16: {time * 1e3:7.1f} ms"
        for name, peer in peers[kind].items():
            theirs = seconds(lambda peer=peer, path=path: as_rows(peer(path)))
            line += f"   {name} takes {theirs / time:.2f} times that"
        print(line)


def write_large(path, n_rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    part = pa.table(table(min(n_rows, 1_000_000)))
    with pq.ParquetWriter(path, part.schema) as writer:
        for start in range(0, n_rows, len(part)):
            writer.write_table(part[: n_rows - start])


def memory(folder, n_rows):
    path = folder / "large.parquet"
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # so its memory is not counted
        pool.submit(write_large, path, n_rows).result()
    time = seconds(lambda: ours(path, threads=2), repeats=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{n_rows:,} x 16 in {time:.1f} s on two threads, at a peak of {peak:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", type=int, metavar="ROWS")
    n_rows = parser.parse_args().memory
    with tempfile.TemporaryDirectory() as name:
        memory(Path(name), n_rows) if n_rows else compare(Path(name))
