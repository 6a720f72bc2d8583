"""Labelings from several owners, joined on their ids."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dmc_dask.consensus.labelings import encode
from dmc_dask.errors import DataError, DmcError
from dmc_dask.families.cells import texts
from dmc_dask.io.atomic import Location, absolute
from dmc_dask.io.columns import Columns
from dmc_dask.io.labels import Labelled, read_labels
from dmc_dask.io.reading import Reading
from dmc_dask.io.records import refuse_absent
from dmc_dask.io.suspects import refuse_key
from dmc_dask.io.tables import read_text_table


@dataclass(frozen=True, eq=False, repr=False)
class Labelings:
    """One owner's labelings. codes: (objects, labelings) integers, -1 where missing.

    absent: the columns named in options that this owner lacks.
    """

    owner: str
    names: list[str]
    codes: np.ndarray
    ids: np.ndarray | None = None
    absent: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.codes.size:
            raise DataError(f"{self.owner} holds no labels.")
        if self.ids is None:
            return
        import pandas as pd

        ids = pd.Index(self.ids, dtype=object)
        blank = np.flatnonzero(ids.isna() | (ids == ""))
        if len(blank):
            raise DataError(f"Row {blank[0] + 1} of {self.owner} has no id. Give every row one.")
        if ids.has_duplicates:
            repeated = ids[ids.duplicated()][0]
            raise DataError(
                f"The id {repeated!r} is repeated in {self.owner}. Keep one row for it."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Joined:
    """Rows are sorted by id, so that the order of files and rows cannot change the result.

    ids: as first given. places: the row of each of those. notes: for the result's summary.
    """

    codes: np.ndarray
    names: list[str]
    ids: np.ndarray | None = None
    places: np.ndarray | None = None
    id_name: str | None = None
    notes: tuple[str, ...] = ()

    def in_given_order(self, result: Labelled) -> Labelled:
        if self.places is None:
            return result
        return Labelled(result.labels[self.places], result.confidence[self.places], self.ids)


def join_labelings(parts: Sequence[Labelings], id_name: str | None = None) -> Joined:
    """Every object that anyone names. Without ids, rows are matched by position."""
    import pandas as pd

    uses = Counter(name for part in parts for name in part.names)
    names = [n if uses[n] == 1 else f"{part.owner}:{n}" for part in parts for n in part.names]
    given = [part.ids for part in parts if part.ids is not None]
    if not given and len({len(part.codes) for part in parts}) == 1:
        return Joined(np.hstack([part.codes for part in parts]), names)
    if len(given) < len(parts):
        raise DataError("The rows of these inputs cannot be matched. Name their id column (--id).")
    objects, ids = pd.factorize(np.concatenate(given))
    places = np.argsort(pd.array(ids, "string[pyarrow]").argsort())
    codes = np.full((len(ids), len(names)), -1, np.int32)
    row = column = 0
    for part in parts:
        n, width = part.codes.shape
        codes[places[objects[row : row + n]], column : column + width] = part.codes
        row, column = row + n, column + width
    _check_linked(parts, codes)
    return Joined(codes, names, ids, places, id_name)


def _check_linked(parts: Sequence[Labelings], codes: np.ndarray) -> None:
    """An owner who shares no object with any other has almost surely spelt the ids differently."""
    ends = np.cumsum([0, *(len(part.names) for part in parts)])
    labelled = np.maximum.reduceat(codes, ends[:-1], axis=1) >= 0
    linked = labelled[labelled.sum(axis=1) > 1].any(axis=0) | ~labelled.any(axis=0)
    if len(parts) > 1 and not linked.all():
        raise DataError(
            f"{parts[linked.argmin()].owner} shares no labelled id with the other inputs. "
            "Ids are matched as typed, so 007 is not 7."
        )


def open_labelings(paths: Sequence[Location], reading: Reading) -> Any:
    """`Joined` files, or a lone array as it is, so that it can be streamed."""
    array = _open_array(paths[0]) if len(paths) == 1 else None
    if array is not None and array.ndim == 2 and reading == Reading():
        return array
    parts = read_labelings(paths, reading)
    refuse_absent(part.absent for part in parts)
    return join_labelings(parts, reading.id)


def read_labelings(sources: Sequence[Any], reading: Reading) -> list[Labelings]:
    """From files, frames or arrays with a column per labeling, or from our own label files."""
    paths = [os.path.normpath(s) for s in sources if isinstance(s, str | os.PathLike)]
    if len(set(paths)) < len(paths):
        raise DmcError("A file is named twice. To make it count for more, give it a weight.")
    stems, parts = Counter(Path(path).stem for path in paths), []
    for i, source in enumerate(sources):
        if isinstance(source, str | os.PathLike):
            stem = Path(source).stem
            parts.append(_read(source, stem if stems[stem] == 1 else str(source), reading))
        elif hasattr(source, "columns"):
            parts.append(_of_frame(source, f"segmentation{i}", reading))
        else:
            parts.append(_of_array(source, f"segmentation{i}"))
    return parts


def store_summary(path: Location, summary: dict[str, Any]) -> None:
    import zarr

    zarr.open_group(os.fspath(path), mode="r+").attrs["consensus"] = summary


def _read(path: Location, owner: str, reading: Reading) -> Labelings:
    if (array := _open_array(path)) is not None:
        return replace(_of_array(array, owner), absent=reading.ignore)
    if Path(path).suffix.lower() == ".zarr":
        labels, _, ids = read_labels(path)
        return Labelings(owner, [owner], labels[:, None], ids, reading.ignore)
    # Ignored columns are dropped afterwards, to learn which of them the file has.
    whole = replace(reading, ignore=(), keep=reading.keep + reading.ignore)
    try:
        table = read_text_table(path, whole, one_of_many=True)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    return _of_frame(table.to_pandas(), owner, reading)


def _of_array(array: Any, owner: str) -> Labelings:
    matrix = np.asarray(array, None if hasattr(array, "dtype") else object)
    if matrix.ndim not in (1, 2) or not matrix.size:
        raise DataError(f"{owner} needs a row for each object and a column for each labeling.")
    names = [owner] if matrix.ndim == 1 else [f"{owner}:{q}" for q in range(matrix.shape[1])]
    return Labelings(owner, names, encode(matrix.reshape(len(matrix), -1), names).codes)


def _of_frame(frame: Any, owner: str, reading: Reading) -> Labelings:
    if reading.id is not None and frame.index.name == reading.id:
        frame = frame.reset_index()
    frame = frame.rename(columns=str)
    columns = Columns(list(frame.columns), reading)
    ids = texts(frame[columns.id]) if columns.id else None
    names = features = columns.features
    if features == ["label", "confidence"]:  # as `write_labels` leaves them
        names, features = [owner], ["label"]
    if not names:
        raise DataError(f"{owner} has no column of labels.")
    codes = encode(frame[features], names).codes
    if ids is None and len(codes) > 2:
        for name, width in zip(features, codes.max(axis=0) + 1, strict=True):
            if width == len(codes) and name not in columns.kept:
                raise refuse_key(name, f"of {owner} differs in every row, like a key")
    return Labelings(owner, names, codes, ids, tuple(columns.absent))


def _open_array(path: Location) -> Any:
    """None unless the path holds a bare array."""
    suffix = Path(path).suffix.lower()
    if suffix == ".npy":
        try:
            return np.load(path, mmap_mode="r")
        except (ValueError, EOFError):
            raise DataError(f"{path} is no array of numbers or text.") from None
    if suffix == ".zarr":
        import zarr

        try:
            node = zarr.open(absolute(path), mode="r")
        except (FileNotFoundError, ValueError):
            raise DataError(f"There is no zarr store at {path}.") from None
        return node if isinstance(node, zarr.Array) else None
    return None
