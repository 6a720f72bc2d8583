"""Labelings from several owners, joined on their ids."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dmc_dask.consensus.labelings import encode
from dmc_dask.errors import DataError, DmcError
from dmc_dask.io.atomic import Location
from dmc_dask.io.labels import Labelled, read_labels
from dmc_dask.io.reading import Reading
from dmc_dask.io.tables import read_text_table


@dataclass(frozen=True, eq=False, repr=False)
class Labelings:
    """One owner's labelings. codes: (objects, labelings) integers, -1 where missing."""

    owner: str
    names: list[str]
    codes: np.ndarray
    ids: np.ndarray | None = None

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
            raise DataError(f"The id {repeated!r} is repeated in {self.owner}. Keep one row for it.")


@dataclass(frozen=True, eq=False, repr=False)
class Joined:
    """Rows are sorted by id, so that the order of files and rows cannot change the result.

    ids: as first given. places: the row of each of those.
    """

    codes: np.ndarray
    names: list[str]
    ids: np.ndarray | None = None
    places: np.ndarray | None = None
    id_name: str | None = None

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
    """`Joined` files, or the array itself if there is just one, so that it can be streamed."""
    if len(paths) == 1 and (array := _open_array(paths[0])) is not None and array.ndim == 2:
        _refuse_id(paths[0], reading)
        return array
    return join_labelings(read_labelings(paths, reading), reading.id)


def read_labelings(paths: Sequence[Location], reading: Reading) -> list[Labelings]:
    """From tables with a column per labeling, arrays, or this program's own label files."""
    if len({os.path.normpath(path) for path in paths}) < len(paths):
        raise DmcError("A file is named twice. To make it count for more, give it a weight.")
    stems = Counter(Path(path).stem for path in paths)
    return [
        _read(path, Path(path).stem if stems[Path(path).stem] == 1 else str(path), reading)
        for path in paths
    ]


def frame_labelings(frame: Any, owner: str, id_name: str | None) -> Labelings:
    ids = None
    if id_name is not None:
        if id_name not in frame.columns:
            raise DataError(f"{owner} has no column {id_name!r} to join on.")
        ids = frame[id_name].astype("string").to_numpy(object, na_value=None)
        frame = frame.drop(columns=id_name)
    if list(frame.columns) == ["label", "confidence"]:  # as `write_labels` leaves them
        frame = frame[["label"]].set_axis([owner], axis=1)
    names = [str(name) for name in frame.columns]
    if not names:
        raise DataError(f"{owner} has no column of labels.")
    codes = encode(frame, names).codes
    for name, column in zip(names, codes.T, strict=True):
        if ids is None and len(column) > 2 and len(np.unique(column)) == len(column):
            raise DataError(
                f"Every row of column {name!r} in {owner} differs. If it holds ids, pass it as "
                "--id; otherwise leave it out with --ignore."
            )
    return Labelings(owner, names, codes, ids)


def store_summary(path: Location, summary: dict[str, Any]) -> None:
    import zarr

    zarr.open_group(os.fspath(path), mode="r+").attrs["consensus"] = summary


def _read(path: Location, owner: str, reading: Reading) -> Labelings:
    if (array := _open_array(path)) is not None:
        _refuse_id(path, reading)
        matrix = np.asarray(array).reshape(array.shape[0], -1)
        names = [f"{owner}:{q}" for q in range(matrix.shape[1])]
        return Labelings(owner, names, encode(matrix, names).codes)
    if Path(path).suffix.lower() == ".zarr":
        labels, _, ids = read_labels(path)
        return Labelings(owner, [owner], labels[:, None], ids)
    table = read_text_table(path, reading)
    return frame_labelings(table.to_pandas(), owner, reading.id)


def _open_array(path: Location) -> Any:
    """None unless the path holds a bare array."""
    suffix = Path(path).suffix.lower()
    if suffix == ".npy":
        try:
            return np.load(path, mmap_mode="r")
        except ValueError:
            raise DataError(f"{path} is no array of numbers or text.") from None
    if suffix == ".zarr":
        import zarr

        try:
            node = zarr.open(os.fspath(path), mode="r")
        except (FileNotFoundError, ValueError):
            raise DataError(f"There is no zarr store at {path}.") from None
        return node if isinstance(node, zarr.Array) else None
    return None


def _refuse_id(path: Location, reading: Reading) -> None:
    if reading.id is not None:
        raise DataError(f"{path} is a bare array, with no column {reading.id!r} to join on.")
