"""Labelings from several owners, joined on their ids."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dmc_dask.consensus.labelings import check_width
from dmc_dask.consensus.survey import SAMPLE, canonical_order
from dmc_dask.errors import DataError, DmcError
from dmc_dask.io.atomic import Location, absolute, holds, is_url
from dmc_dask.io.columns import Columns
from dmc_dask.io.grid import Grid
from dmc_dask.io.labels import UNWRITTEN, Labelled, is_result, is_whole, read_labels, undamaged
from dmc_dask.io.records import refuse_absent
from dmc_dask.io.suspects import check_spellings, check_unnamed, refuse_key
from dmc_dask.io.tables import Grids, same_columns
from dmc_dask.records.cells import MISSING, as_text, encode, factorize, level_name
from dmc_dask.records.reading import Reading

_FRACTION = re.compile(r"[-+]?\d*[.,]\d+([eE][-+]?\d+)?")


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
        ids = self.ids.tolist()
        if "" in ids:
            raise DataError(f"Row {ids.index('') + 1} of {self.owner} has no id. Give it one.")
        if len(set(ids)) < len(ids):
            repeated = next(text for text, count in Counter(ids).items() if count > 1)
            raise DataError(
                f"The id {repeated!r} is repeated in {self.owner}. Keep one row for it."
            )


@dataclass(frozen=True, eq=False, repr=False)
class Joined:
    """Rows are sorted, by id or else by labels, so that their order cannot change the result.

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
    uses = Counter(name for part in parts for name in part.names)
    names = [n if uses[n] == 1 else f"{part.owner}:{n}" for part in parts for n in part.names]
    given = [part.ids for part in parts if part.ids is not None]
    if not given and len({len(part.codes) for part in parts}) == 1:
        codes = np.hstack([part.codes for part in parts])
        if len(codes) <= SAMPLE:  # All of them are used, so their order does not matter.
            return Joined(codes, names)
        order = canonical_order(codes)
        return Joined(codes[order], names, places=np.argsort(order))
    if len(given) < len(parts):
        raise DataError("The rows of these inputs cannot be matched. Name their id column (--id).")
    ids, objects = factorize(np.concatenate(given))
    places = np.empty(len(ids), int)
    places[sorted(range(len(ids)), key=ids.__getitem__)] = np.arange(len(ids))
    codes = np.full((len(ids), len(names)), -1, np.int32)
    row = column = 0
    for part in parts:
        n, width = part.codes.shape
        codes[places[objects[row : row + n]], column : column + width] = part.codes
        row, column = row + n, column + width
    _check_linked(parts, codes)
    return Joined(codes, names, np.array(ids, object), places, id_name)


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
            parts.append(_gathered(source.rename(columns=str), f"segmentation{i}", reading))
        else:
            parts.append(_of_array(source, f"segmentation{i}", reading))
    return parts


def store_summary(path: Location, summary: dict[str, Any]) -> None:
    import zarr

    zarr.open_group(os.fspath(path), mode="r+").attrs["consensus"] = summary


def _read(path: Location, owner: str, reading: Reading) -> Labelings:
    if (array := _open_array(path)) is not None:
        return _of_array(array[:], owner, reading)
    if _is_store(path):
        labels, _, ids, *_ = read_labels(path)
        return Labelings(owner, [owner], labels[:, None], ids, reading.ignore)
    if not (reading.id or reading.empty_rows):  # only its position then names an object
        reading = replace(reading, empty_rows="keep")
    try:
        return _gathered(path, owner, reading)
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def _of_array(array: Any, owner: str, reading: Reading) -> Labelings:
    matrix = np.asanyarray(array, None if hasattr(array, "dtype") else object)
    if matrix.ndim not in (1, 2) or not matrix.size:
        raise DataError(f"{owner} needs a row for each object and a column for each labeling.")
    names = [owner] if matrix.ndim == 1 else [f"{owner}:{q}" for q in range(matrix.shape[1])]
    reading = replace(reading, id=None, names=tuple(names), keep=tuple(names))
    return _gathered(matrix.reshape(len(matrix), -1), owner, reading)


def _gathered(data: Any, owner: str, reading: Reading) -> Labelings:
    grids = Grids(data, reading)
    first = grids.first(lambda grid: Columns.of(grid, reading))
    if not first.features:
        raise DataError(f"{owner} has no column of labels.")
    # The columns that `write_labels` leaves hold one labeling.
    ours = first.features[:2] == ["label", "confidence"] and all(map(is_result, first.features))
    numbers: dict[str, dict[str, int]] = {n: {} for n in (["label"] if ours else first.features)}

    def parts(grid: Grid) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        columns = Columns.of(grid, reading)
        check_unnamed(columns.features, grid.unnamed, columns.kept)
        names = same_columns(first.features, columns.features)[: len(numbers)]
        gaps = [MISSING | {"-1", *map(level_name, columns.missing.get(n, ()))} for n in names]
        wanted = [*names, columns.id] if columns.id else names
        for batch in grid.read({columns.position[name]: False for name in wanted}):
            codes = [
                encode(column, partial(_label, own), numbers[name], partial(check_width, name=name))
                for name, own, column in zip(numbers, gaps, batch.columns, strict=False)
            ]
            ids = batch.ids(batch.columns[-1]) if columns.id else np.empty(0, object)
            yield np.stack(codes, axis=1), ids

    if not (found := list(grids.each(parts))):
        raise DataError(f"{owner} has a header but no labels.")
    codes, ids = map(np.concatenate, zip(*found, strict=True))
    check_spellings(numbers, first.kept)
    for name, labels in (pair for pair in numbers.items() if pair[0] not in first.kept):
        if sum(map(bool, map(_FRACTION.fullmatch, labels))) > max(10, len(labels) / 2):
            raise DataError(
                f"Column {name!r} of {owner} holds measurements rather than labels. "
                "Cluster such files with `dmc ensemble`, leave the column out with --ignore, "
                "or take its values for labels with --keep."
            )
        if not first.id and len(labels) == len(codes) > 2:
            raise refuse_key(name, f"of {owner} differs in every row, like a key")
    names = [owner] if ours else list(numbers)
    return Labelings(owner, names, codes, ids if first.id else None, (*first.absent,))


def _label(missing: frozenset[str], cell: Any) -> str | None:
    text = as_text(cell)
    if level_name(text) in missing:
        return None
    # pandas writes 1.0 in a column with gaps. But 1.10 may be another segment than 1.1.
    whole = re.fullmatch(r"(\d+)(\.0+)?", text)
    return unicodedata.normalize("NFKC", whole[1]) if whole else text  # wide digits too


class _StoredArray:
    """A zarr array whose rows are read where they are needed."""

    def __init__(self, path: Location, array: Any) -> None:
        self.path, self.array = path, array
        self.shape, self.ndim, self.chunks = array.shape, array.ndim, array.chunks
        self.store = array.store

    def __getitem__(self, rows: slice) -> np.ndarray:
        with undamaged(self.path):
            return self.array[rows]


def _is_store(path: Location) -> bool:
    return Path(path).suffix.lower() == ".zarr" or (not is_url(path) and holds(path, "zarr.json"))


def _open_array(path: Location) -> Any:
    """None unless the path holds a bare array."""
    suffix = Path(path).suffix.lower()
    if suffix == ".npy" and not is_url(path):
        try:
            return np.load(absolute(path), mmap_mode="r")
        except (ValueError, EOFError):
            raise DataError(f"{path} is no array of numbers or text.") from None
    if not _is_store(path):
        return None
    import zarr

    if not holds(path):
        raise DataError(f"There is no zarr store at {path}.")
    with undamaged(path):
        node = zarr.open(absolute(path), mode="r")
        if not isinstance(node, zarr.Array):
            return None
        if node.fill_value == UNWRITTEN and not is_whole(node):  # the array of one of our stores
            raise EOFError
    return _StoredArray(path, node)
