"""Frames, and arrays in memory or in npy, zarr, npz and Matrix Market files."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.io.atomic import holds
from dmc_dask.io.files import File, find_files
from dmc_dask.io.grid import Batch, Grid, Stacked, block_rows, check_width
from dmc_dask.records.convert import as_matrix, has_names, spread_vectors
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import Schema, column_key

MAX_SPARSE_SHAPE = (100_000_000, 5_000_000)


def open_in_memory(data: Any, reading: Reading) -> Grid:
    if not has_names(data):
        array = data.tocsr() if hasattr(data, "tocsr") else as_matrix(data)
        return matrix_grid(array.shape, lambda: iter([array]), column_names(reading))
    roles = {column_key(name) for name in (reading.id, reading.sequence, reading.step) if name}
    roles -= set(map(column_key, data.columns))
    for name in getattr(getattr(data, "index", None), "names", ()):
        if isinstance(name, str) and column_key(name) in roles:
            data = data.reset_index(name)
    data = spread_vectors(data, reading.ignore)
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

    return matrix_grid(shape, slabs, column_names(reading))


def open_store(file: File) -> Any:
    import zarr

    return zarr.open(file.url, mode="r")


def zarr_grid(node: Any, reading: Reading) -> Grid:
    """An array, or a group's only table, with gaps and scales as the CF conventions declare."""
    tables = [node] if hasattr(node, "shape") else [a for a in node.array_values() if a.ndim == 2]
    if len(tables) != 1:
        raise DataError("The zarr store is a group. Give the path of one array within it.")
    array, attributes = tables[0], tables[0].attrs
    # xarray keeps _FillValue as the array's own in zarr 2, and spells a float in base64 in zarr 3.
    fill = array.fill_value if "_ARRAY_DIMENSIONS" in attributes else None
    fill = attributes.get("_FillValue", fill)
    if isinstance(fill, str):
        fill = np.frombuffer(base64.b64decode(fill), "<f8") if fill.endswith("=") else float(fill)
    gaps = [code for code in (fill, attributes.get("missing_value")) if code is not None]
    scale, offset = attributes.get("scale_factor", 1), attributes.get("add_offset", 0)

    def decoded(slab: np.ndarray) -> np.ndarray:
        values = slab if (scale, offset) == (1, 0) else slab * float(scale) + offset
        codes = np.hstack([[], *gaps]).astype(np.result_type(slab, 1.0)) if gaps else None
        return values if codes is None else np.where(np.isin(slab, codes), np.nan, values)

    def slabs() -> Iterator[np.ndarray]:
        step = array.chunks[0] * max(4 * block_rows(array.shape[1]) // array.chunks[0], 1)
        return (decoded(array[start : start + step]) for start in range(0, array.shape[0], step))

    return matrix_grid(array.shape, slabs, column_names(reading))


def column_names(reading: Reading) -> Sequence[str]:
    """What the options call the columns of an array."""
    if not reading.terms:
        return reading.names

    def terms(file: File) -> list[str]:
        with file.open_text(reading.encoding) as stream:
            return [line.strip() for line in stream.read().rstrip("\n").split("\n")]

    if not holds(*os.path.split(reading.terms)):
        raise DataError("There is no such file as --terms names. Check its spelling.")
    file = replace(find_files(reading.terms)[0], member=True)
    names = file.safely(terms, file)
    if "" in names:
        raise DataError(f"Line {names.index('') + 1} of --terms is empty. Give a term to a line.")
    return names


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


def matrix_grid(
    shape: tuple[int, ...], slabs: Callable[[], Iterator[Any]], names: Sequence[str]
) -> Grid:
    if len(shape) != 2 or not shape[1]:
        raise DataError(f"Expected records x columns, but the array has shape {shape}.")
    check_width(shape[1])
    if names and len(names) != shape[1]:
        raise DataError(f"--names or --terms gives {len(names)} names for {shape[1]} columns.")

    def read(chosen: dict[int, bool]) -> Iterator[Batch]:
        whole = list(chosen) == list(range(shape[1]))
        return (Batch(Stacked(slab if whole else slab[:, list(chosen)], [])) for slab in slabs())

    return Grid(names or Schema.positional(shape[1]).columns, read, bool(names))
