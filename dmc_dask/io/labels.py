"""Labels on disk: a zarr group, a CSV file or a Parquet file, in the records' order."""

from __future__ import annotations

import csv
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dmc_dask.errors import DataError, DmcError
from dmc_dask.io.atomic import Location, absolute, check_target, holds, staged

FORMAT, VERSION = "dmc-labels", 1
CHUNK = 1 << 18
UNWRITTEN = np.iinfo(np.int32).min  # zarr's usual fill, 0, would read as a label
_FURTHER = ("outlier_score", "probabilities")  # the arrays that only a mixture gives
# What a spreadsheet would run, or that with our own escape before it. Numbers are harmless.
_FORMULA = re.compile(r"'*(?![-+]\d+\.?\d*\Z)[-=+@\t\r]")


class Labelled(NamedTuple):
    """probabilities: (records, clusters)."""

    labels: np.ndarray
    confidence: np.ndarray
    ids: np.ndarray | None = None
    outlier_score: np.ndarray | None = None
    probabilities: np.ndarray | None = None


def is_result(column: str) -> bool:
    """Whether a table of labels may have a column of that name, beside its ids."""
    return bool(re.fullmatch(r"label|confidence|outlier_score|probability_\d+", column))


def check_labels_target(path: Location, replace: bool = False) -> None:
    """Refuse what `write_labels` would, before the work is done."""
    if Path(path).suffix.lower() not in _WRITERS:
        raise DmcError(f"{path} must end in .zarr, .csv or .parquet.")
    check_target(path, replace)
    if replace and Path(path).suffix.lower() == ".zarr" and holds(path):
        _open_ours(path)  # only labels are replaced, never records


def write_labels(
    path: Location,
    parts: Iterable[Labelled],
    *,
    replace: bool = False,
    n_labels: int = 0,
    id_name: str | None = None,
) -> np.ndarray:
    """Stream the parts to `path`, and count each label, with -1 last.

    n_labels: count at least this many labels, although the last may not occur.
    id_name: the heading of the ids in a CSV or Parquet file.
    """
    check_labels_target(path, replace)
    counts = np.zeros(n_labels + 1, np.int64)

    def counted() -> Iterator[Labelled]:
        nonlocal counts
        for chunk in _chunks(parts):
            found = np.bincount(chunk.labels + 1, minlength=len(counts))
            counts = found + np.pad(counts, (0, len(found) - len(counts)))
            yield chunk

    if id_name is None or is_result(id_name):
        id_name = "id"
    with staged(path, replace=replace) as draft:
        _WRITERS[Path(path).suffix.lower()](draft, counted(), str(id_name))
    return np.roll(counts, -1)


def create_store(
    path: Location, n: int, chunk: int, with_ids: bool, like: Labelled | None = None
) -> tuple[Any, dict]:
    """An unfinished store for n labels, which writers can fill in parallel, chunk by chunk.

    like: some labels with the further arrays that it is to hold. Returns its group and its arrays.
    """
    import zarr
    from zarr.codecs import ZstdCodec

    check_target(path)
    arrays: list[tuple[str, Any, Any]] = [
        ("labels", "int32", UNWRITTEN),
        ("confidence", "float32", np.nan),
        *([("ids", str, "")] if with_ids else []),
    ]
    further = _further(like) if like else {}
    arrays += [(name, "float32", np.nan) for name in further]
    widths = {name: array.shape[1:] for name, array in further.items()}
    attributes = {"format": FORMAT, "version": VERSION, "arrays": [name for name, *_ in arrays]}
    group = zarr.create_group(os.fspath(path), attributes=attributes)
    return group, {
        name: group.create_array(
            name,
            shape=(n, *widths.get(name, ())),
            chunks=(max(chunk, 1), *[1] * len(widths.get(name, ()))),
            dtype=dtype,
            fill_value=fill,
            dimension_names=["record", *["cluster"] * len(widths.get(name, ()))],
            compressors=ZstdCodec(checksum=True),
            config={"write_empty_chunks": True},  # so that a chunk that is absent has been lost
        )
        for name, dtype, fill in arrays
    }


def write_chunk(path: Location, start: int, part: Labelled) -> None:
    """Write whole chunks. Zarr has no locks, so writers that shared a chunk would lose rows."""
    group, stop = _open(path, "r+"), start + len(part.labels)
    (chunk,), (n,) = group["labels"].chunks, group["labels"].shape
    if start % chunk or stop > n or (stop % chunk and stop != n):
        raise ValueError(f"Rows {start}:{stop} are not whole chunks of {chunk} among {n}.")
    for name, values in _arrays(part).items():
        group[name].with_config({"write_empty_chunks": True})[start:stop] = values


def finish_store(path: Location) -> None:
    """Mark a store as complete, if every chunk has been written."""
    group = _open(path, "r+")
    if not is_whole(group["labels"]):  # labels are written last
        raise DmcError(f"Some labels were never written to {path}. Run the command again.")
    _seal(group)


def open_labels(path: Location) -> Any:
    """The zarr group of a finished store that has all its chunks."""
    group = _open_ours(path)
    if group.attrs.get("version") != VERSION:
        raise DmcError(f"{path} was written by a newer version of dmc-dask. Upgrade to read it.")
    if not group.attrs.get("complete"):
        raise DmcError(f"{path} is unfinished. Remove it and run its command again.")
    names = group.attrs.get("arrays") or ["labels", "confidence", *["ids"] * holds(path, "ids")]
    with undamaged(path):
        arrays = [group[name] for name in names]
        if not all(is_whole(array) and array.shape[0] == arrays[0].shape[0] for array in arrays):
            raise EOFError
    return group


def read_labels(path: Location) -> Labelled:
    group = open_labels(path)
    with undamaged(path):
        ids = group["ids"][:].astype(object) if "ids" in group else None
        further = {name: group[name][:] for name in _FURTHER if name in group}
        return Labelled(group["labels"][:], group["confidence"][:], ids, **further)


def is_whole(array: Any) -> bool:
    """Zarr itself reads a chunk that is absent as its fill value."""
    return bool(not array.size or array.nchunks_initialized == array.nchunks)


@contextmanager
def undamaged(path: Location) -> Iterator[None]:
    """One message for whatever zarr and its codecs raise on a broken store."""
    try:
        yield
    except (DmcError, MemoryError, PermissionError):
        raise
    except Exception:
        raise DataError(
            f"{path} is damaged: part of it is missing, cut short or changed. Copy it again, or "
            "run the command that made it again."
        ) from None


def _seal(group: Any) -> None:
    import zarr

    group.attrs["complete"] = True
    # xarray warns unless the metadata are consolidated, and zarr warns when they are.
    warnings.filterwarnings("ignore", "Consolidated metadata is currently not part", UserWarning)
    zarr.consolidate_metadata(group.store)


def _open_ours(path: Location) -> Any:
    if holds(path, "zarr.json") or holds(path, "confidence"):
        import zarr

        with undamaged(path):
            node = zarr.open(absolute(path), mode="r")
            if isinstance(node, zarr.Group) and node.attrs.get("format") == FORMAT:
                return _open(path, "r")
    raise DmcError(f"{path} is no store of labels.")


def _open(path: Location, mode: Any) -> Any:
    import zarr

    return zarr.open_group(absolute(path), mode=mode, use_consolidated=False)


def _arrays(part: Labelled) -> dict[str, np.ndarray]:
    ids = {} if part.ids is None else {"ids": np.asarray(part.ids).astype(np.dtypes.StringDType())}
    return (
        ids
        | _further(part)
        | {
            "confidence": np.asarray(part.confidence, np.float32),
            "labels": np.asarray(part.labels, np.int32),
        }
    )


def _further(part: Labelled) -> dict[str, np.ndarray]:
    given = {name: getattr(part, name) for name in _FURTHER}
    return {name: np.asarray(a, np.float32) for name, a in given.items() if a is not None}


def _chunks(parts: Iterable[Labelled]) -> Iterator[Labelled]:
    """Parts of CHUNK records, and a last one that may be shorter or empty."""
    held: list[dict[str, np.ndarray]] = []
    count = 0
    for part in parts:
        held.append(_arrays(part))
        count += len(part.labels)
        if count >= CHUNK:
            whole, count = _joined(held), count % CHUNK
            stop = len(whole["labels"]) - count
            for start in range(0, stop, CHUNK):
                yield Labelled(**{name: a[start : start + CHUNK] for name, a in whole.items()})
            held = [{name: a[stop:] for name, a in whole.items()}]
    yield Labelled(**_joined(held or [_arrays(Labelled(np.empty(0), np.empty(0)))]))


def _joined(parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _write_zarr(path: Path, chunks: Iterator[Labelled], id_name: str) -> None:
    first = next(chunks)
    size, start = len(first.labels), 0
    # Each call to zarr costs a millisecond, which adds up over a thousand small sites.
    group, arrays = create_store(path, size, size, first.ids is not None, first)
    for chunk in chain([first], chunks):
        stop = start + len(chunk.labels)
        for name, array in arrays.items():
            if stop > size:
                array.resize((stop, *array.shape[1:]))
            array[start:] = getattr(chunk, name)
        start = stop
    _seal(group)


def _write_csv(path: Path, chunks: Iterator[Labelled], id_name: str) -> None:
    from pyarrow.csv import WriteOptions, write_csv

    for chunk in chunks:
        rounded = {name: array.round(6) for name, array in _further(chunk).items()}
        columns = _columns(chunk._replace(confidence=chunk.confidence.round(6), **rounded), id_name)
        if id_name in columns:
            columns[id_name] = list(map(inert, columns[id_name]))
        if not path.exists():
            with path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow(map(inert, columns))
        # Arrow quotes either all text or none, so none unless some needs it.
        style = "needed" if re.search('[,"\r\n]', "".join(columns.get(id_name, ()))) else "none"
        with path.open("ab") as file:
            options = WriteOptions(include_header=False, quoting_style=style)
            write_csv(_table(columns), file, options)


def inert(text: str) -> str:
    """Our reader takes this apostrophe off again, so the ids still join."""
    return "'" + text if _FORMULA.match(text) else text


def _write_parquet(path: Path, chunks: Iterator[Labelled], id_name: str) -> None:
    from pyarrow.parquet import ParquetWriter

    tables = (_table(_columns(chunk, id_name)) for chunk in chunks)
    first = next(tables)
    schema = first.schema.with_metadata({"format": FORMAT, "version": str(VERSION)})
    with ParquetWriter(path, schema) as writer:
        for part in chain([first], tables):
            writer.write_table(part)


def _table(columns: dict[str, Any]) -> Any:
    """From buffers, since every other way to make an Arrow array imports pandas, which is slow."""
    import pyarrow as pa

    def array(cells: Any) -> Any:
        if isinstance(cells, list):
            encoded = list(map(str.encode, cells))
            offsets = np.fromiter(accumulate(map(len, encoded), initial=0), np.int32)
            kind, parts = pa.string(), [offsets, b"".join(encoded)]
        else:
            kind, parts = pa.from_numpy_dtype(cells.dtype), [np.ascontiguousarray(cells)]
        return pa.Array.from_buffers(kind, len(cells), [None, *map(pa.py_buffer, parts)])

    return pa.Table.from_arrays(list(map(array, columns.values())), list(columns))


def _columns(chunk: Labelled, id_name: str) -> dict[str, Any]:
    ids = {} if chunk.ids is None else {id_name: chunk.ids.tolist()}
    further = _further(chunk)
    each = enumerate(further.pop("probabilities", np.empty((0, 0))).T)
    further |= {f"probability_{j}": column for j, column in each}
    return ids | {"label": chunk.labels, "confidence": chunk.confidence} | further


_WRITERS = {".zarr": _write_zarr, ".csv": _write_csv, ".parquet": _write_parquet}
