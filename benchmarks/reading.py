"""Reading each format into checked blocks, beside the library's bare parse, on one thread.

The bare parse is the floor: it leaves the values in the library's own layout, unchecked.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import scipy.io
import scipy.sparse
import zarr
from operations import reading
from python_calamine import CalamineWorkbook
from threadpoolctl import threadpool_limits
from timing import seconds


def sheet(path):
    book = CalamineWorkbook.from_path(path)
    return book.get_sheet_by_index(0, load_merged_cells=False).to_python()


FLOORS = {
    "csv": pyarrow.csv.read_csv,
    "csv.gz": pyarrow.csv.read_csv,
    "parquet": lambda path: pyarrow.parquet.ParquetFile(path).read(),
    "xlsx": sheet,
    "npy": np.load,
    "zarr": zarr.load,
    "npz": scipy.sparse.load_npz,
    "mtx": scipy.io.mmread,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, threadpool_limits(1):
        for title, ours, _ in reading(1, Path(name)):
            suffix = title.removeprefix("read ")
            floor = seconds(partial(FLOORS[suffix], Path(name, f"records.{suffix}")), 7)
            print(f"{suffix:8}{seconds(ours, 7) * 1e3:7.1f} ms, bare parse {floor * 1e3:.1f} ms")
