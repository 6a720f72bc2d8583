"""Frames, and arrays in memory or in npy, zarr, npz and Matrix Market files."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.io.files import File
from dmc_dask.io.grid import Batch, Grid, block_rows, check_width
from dmc_dask.records.convert import as_matrix, has_names
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import Schema, column_key

MAX_SPARSE_SHAPE = (100_000_000, 5_000_000)


def open_in_memory(data: Any, reading: Reading) -> Grid:
    if not has_names(data):
        array = as_matrix(data)
        return _matrix_grid(array.shape, lambda: iter([array]), reading)
    roles = {column_key(name) for name in (reading.id, reading.sequence, reading.step) if name}
    roles -= set(map(column_key, data.columns))
    for name in getattr(getattr(data, "index", None), "names", ()):
        if isinstance(name, str) and column_key(name) in roles:
            data = data.reset_index(name)
    names = list(data.columns)
    return Grid(names, lambda chosen: iter([Batch([data[names[i]] for i in chosen])]))


def open_npy(file: File, reading: Reading, threads: int) -> Grid:
    """Not a memory map, which would crash the process if the file were saved again meanwhile."""
    with file.open() as stream:
        old = np.lib.format.read_magic(stream) == (1, 0)
        parse = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = parse(stream)
        offset = stream.tell()
    if dtype.hasobject or dtype.names:
        raise DataError("The array holds objects or fields. Save plain numbers, or use Parquet.")

    def slabs() -> Iterator[np.ndarray]:
        n, width = shape
        step = block_rows(width) * (8 if by_column else 1)
        with file.open() as stream:

            def fill(array: np.ndarray, first_cell: int) -> None:
                stream.seek(offset + first_cell * dtype.itemsize)
                if stream.readinto(array.reshape(-1).view(np.uint8)) < array.nbytes:
                    raise EOFError

            for start in range(0, n, step):
                slab = np.empty((min(step, n - start), width), dtype, "F" if by_column else "C")
                if by_column:
                    for j in range(width):
                        fill(slab[:, j], j * n + start)
                else:
                    fill(slab, start * width)
                yield slab

    return _matrix_grid(shape, slabs, reading)


def open_zarr(file: File, reading: Reading, threads: int) -> Grid:
    import zarr

    array: Any = zarr.open(file.fs.unstrip_protocol(file.path) if file.fs else file.path, mode="r")
    if isinstance(array, zarr.Group):
        raise DataError("The zarr store is a group. Give the path of one array within it.")

    def slabs() -> Iterator[np.ndarray]:
        step = array.chunks[0] * max(4 * block_rows(array.shape[1]) // array.chunks[0], 1)
        return (array[start : start + step] for start in range(0, array.shape[0], step))

    return _matrix_grid(array.shape, slabs, reading)


def load_matrix(file: File) -> Any:
    """The whole sparse or dense matrix in an npy, npz or Matrix Market file."""
    if file.suffix == ".npy":
        with file.open() as stream:
            return np.load(stream)
    if file.suffix == ".mtx":
        return _load_market(file)
    with file.open() as stream, np.load(stream) as arrays:
        if len(arrays) == 1:
            return arrays[arrays.files[0]]
        if "format" not in arrays:
            raise DataError("The npz file holds several arrays. Save one, or a sparse matrix.")
        _check_sparse_shape(arrays["shape"])
        from scipy.sparse import load_npz

        stream.seek(0)
        matrix = load_npz(stream)
    if hasattr(matrix, "check_format"):
        matrix.check_format()  # kernels trust the indices
    return matrix


def _load_market(file: File) -> Any:
    from scipy.io import mminfo, mmread

    # Never an open file: after an error, SciPy aborts the process if its stream is closed.
    with file.open() as stream:
        content = stream.read() if file.fs or not file.path.endswith(".mtx") else None

    def source() -> Any:
        return file.path if content is None else io.BytesIO(content)

    rows, columns, entries, *_ = mminfo(source())
    _check_sparse_shape((rows, columns))
    if entries > (os.path.getsize(file.path) if content is None else len(content)):
        raise EOFError
    return mmread(source(), spmatrix=False)


def _check_sparse_shape(shape: Any) -> None:
    if any(size > limit for size, limit in zip(shape, MAX_SPARSE_SHAPE, strict=False)):
        rows, columns = MAX_SPARSE_SHAPE
        raise DataError(f"A sparse matrix may have {rows:,} rows and {columns:,} columns at most.")


def _matrix_grid(
    shape: tuple[int, ...], slabs: Callable[[], Iterator[np.ndarray]], reading: Reading
) -> Grid:
    if len(shape) != 2 or not shape[1]:
        raise DataError(f"Expected records x columns, but the array has shape {shape}.")
    check_width(shape[1])
    if reading.names and len(reading.names) != shape[1]:
        raise DataError(f"--names gives {len(reading.names)} names for {shape[1]} columns.")

    def read(chosen: dict[int, bool]) -> Iterator[Batch]:
        whole = list(chosen) == list(range(shape[1]))
        return (Batch((slab if whole else slab.take(list(chosen), 1)).T) for slab in slabs())

    return Grid(reading.names or Schema.positional(shape[1]).columns, read, bool(reading.names))
