"""AnnData, in an h5ad file or a zarr store. The cells' annotations are spare columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import takewhile
from typing import Any

from dmc_dask.errors import DataError
from dmc_dask.io.arrays import open_store
from dmc_dask.io.extras import library
from dmc_dask.io.extras.statistical import factor
from dmc_dask.io.files import File
from dmc_dask.io.grid import Batch, Grid, Stacked, block_rows
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import column_key

_SPARSE_ROWS = 4096  # Blocks of a wide table are short, and each read has its price.


def open_anndata(file: File, reading: Reading, threads: int) -> Grid:
    anndata = library("anndata", "anndata")
    with _opened(file) as root:
        if "obs" not in root or "var" not in root:
            raise DataError("The file holds no AnnData.")
        key = _key(root, reading.layer)
        cells, (shape, _) = anndata.io.read_elem(root["obs"]), _matrix(anndata, root[key])
        if key.startswith("obsm/"):
            names = [f"{key.removeprefix('obsm/')}_{j}" for j in range(shape[1])]
        else:
            var = anndata.io.read_elem(root["raw/var" if key == "raw/X" else "var"])
            names = list(anndata.utils.make_index_unique(var.index))
        if tuple(shape) != (len(cells), len(names)):
            raise EOFError
    key_name = cells.index.name or "cell_id"
    cells = cells.assign(**{key_name: cells.index})
    taken, width = set(map(column_key, names)), len(names)
    spare = list({column_key(n): n for n in cells if column_key(n) not in taken}.values())

    def read(chosen: dict[int, bool]) -> Iterator[Batch]:
        leading = list(takewhile(lambda i: i < width, chosen))
        others = {i: factor(cells[spare[i - width]]) for i in chosen if i >= width}
        with _opened(file) as root:
            take = _matrix(anndata, root[key])[1]
            step = 4 * block_rows(width) if hasattr(root[key], "shape") else _SPARSE_ROWS
            for start in range(0, len(cells), step):
                slab = take(rows := slice(start, min(start + step, len(cells))))
                whole = Stacked(slab, [])
                rest = [
                    others[i][rows] if i >= width else whole[i]
                    for i in list(chosen)[len(leading) :]
                ]
                yield Batch(Stacked(slab if leading == [*range(width)] else slab[:, leading], rest))

    return Grid([*names, *spare], read, id=key_name, spare=frozenset(spare))


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    if file.suffix == ".zarr":
        yield open_store(file)
    else:
        with file.path_or_stream() as source, library("h5py", "anndata").File(source, "r") as root:
            yield root


def _key(root: Any, layer: str | None) -> str:
    keys = {"X": "X"} if "X" in root else {}
    for group in (name for name in ("obsm", "layers") if name in root):
        keys |= {name: f"{group}/{name}" for name in root[group]}
    keys |= {"raw": "raw/X"} if "raw/X" in root else {}
    wanted = layer or "X"
    if wanted not in keys and wanted not in keys.values():
        raise DataError(f"There is no matrix {wanted!r}. Give --layer one of: {', '.join(keys)}.")
    return keys.get(wanted, wanted)


def _matrix(anndata: Any, element: Any) -> tuple[Any, Callable[[slice], Any]]:
    """Its shape, and what reads some of its rows."""
    from scipy.sparse import csr_array

    def compressed(rows: slice) -> Any:
        bounds = element["indptr"][rows.start : rows.stop + 1]
        parts = [element[name][bounds[0] : bounds[-1]] for name in ("data", "indices")]
        return checked(csr_array((*parts, bounds - bounds[0]), (len(bounds) - 1, shape[1])))

    def checked(matrix: Any) -> Any:
        matrix.check_format()  # Kernels trust the indices.
        return matrix.tocsr()

    if hasattr(element, "shape"):
        return element.shape, element.__getitem__
    if element.attrs["encoding-type"] == "dataframe":
        values = anndata.io.read_elem(element).to_numpy()
        return values.shape, values.__getitem__
    shape = element.attrs["shape"]
    if element.attrs["encoding-type"] == "csr_matrix":
        return shape, compressed
    whole = cache(lambda: checked(anndata.io.read_elem(element)))  # It is stored by columns.
    return shape, lambda rows: whole()[rows]
