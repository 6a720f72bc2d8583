"""Labels of any type as small integers."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dmc_dask.errors import DataError, DmcError
from dmc_dask.kernels.jit import plain
from dmc_dask.records import cells

MAX_CLUSTERS = 10_000  # in one labeling
_FEW = 20  # a list with more columns than this, and than rows, is taken to be transposed
_MISSING = frozenset({-1, "", "-1", "-1.0", "nan", "NaN", b"", None})
Cluster = tuple[int, Hashable]  # a labeling's column, and a label in it


@dataclass(frozen=True, eq=False)
class Coded:
    """Some objects' labels: object i has values[q][codes[i, q]] in labeling q, or code -1."""

    codes: np.ndarray
    values: Sequence[Sequence[Hashable]]

    def clusters(self) -> Iterator[Cluster]:
        return ((q, value) for q, values in enumerate(self.values) for value in values)

    @property
    def starts(self) -> np.ndarray:
        """Where each labeling begins in `clusters`."""
        return np.cumsum([0, *map(len, self.values)])


def as_matrix(labelings: Any) -> tuple[Any, list[str]]:
    """Anything with rows to slice, left unread if it is lazy, and the labelings' names."""
    listed = not hasattr(labelings, "shape")
    if listed:
        labelings = np.array(labelings, dtype=object)  # so that 1 and "1" stay apart
    if len(labelings.shape) != 2 or hasattr(labelings, "tocsr"):
        raise DataError(
            "Pass a dense table with a row for each object and a column for each labeling."
        )
    if 0 in labelings.shape:
        raise DataError("There are no labels to combine.")
    n_objects, width = labelings.shape
    if listed and width > max(n_objects, _FEW):
        raise DataError(
            f"This list reads as {n_objects:,} objects in {width:,} labelings. If each entry is a "
            "labeling, pass np.column_stack(labelings); if it is an object, np.array(labelings)."
        )
    names = [str(name) for name in getattr(labelings, "columns", range(width))]
    if hasattr(labelings, "columns") or (
        isinstance(labelings, np.ndarray)
        and (labelings.dtype.kind not in "iu" or np.ma.isMaskedArray(labelings))
    ):
        labelings = encode(labelings, names).codes  # once, instead of on every pass
    return labelings, names


def as_weights(weights: Any, names: Sequence[str]) -> np.ndarray:
    """One weight per labeling, from None, a sequence, or a mapping in which 1 is implied."""
    if weights is None:
        weights = {}
    if hasattr(weights, "keys"):
        named = {str(name): weight for name, weight in weights.items()}
        if unknown := named.keys() - set(names):
            known = ", ".join(names[:20])
            raise DmcError(f"There is no labeling {min(unknown)!r} to weight. Choose from {known}.")
        weights = [named.get(name, 1) for name in names]
    weights = np.asarray(weights, float)
    if weights.shape != (len(names),) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise DmcError(f"Give each of the {len(names)} labelings one finite weight of 0 or more.")
    return weights


def encode(block: Any, names: Sequence[str]) -> Coded:
    """An array or frame of labels. -1, NaN, None and empty text are missing."""
    if hasattr(block, "columns"):
        columns = [block.iloc[:, q] for q in range(len(names))]
    elif np.ma.isMaskedArray(block):
        columns = list(np.ma.filled(block.astype(object), -1).T)
    else:
        block = np.asarray(block)
        if coded := _small_integers(block):
            return coded
        columns = list(block.T)
    import pandas as pd  # which finds the distinct labels by hashing, faster than NumPy sorts

    def spell(label: Hashable) -> Hashable:
        return None if label in _MISSING else label

    codes, values = [], []
    for name, column in zip(names, columns, strict=True):
        if isinstance(column, np.ndarray):
            kind = column.dtype if column.dtype.kind in "iufb" else object
            column = pd.Index(column.astype(kind, copy=False), dtype=kind, copy=False)
        known: dict[Hashable, int] = {}
        codes.append(cells.encode(column, spell, known, partial(check_width, name=name)))
        values.append(list(known))
    return Coded(np.ascontiguousarray(np.array(codes).T), values)


def check_width(n_clusters: int, name: str) -> None:
    if n_clusters > MAX_CLUSTERS:
        raise DataError(
            f"Labeling {name!r} has more than {MAX_CLUSTERS:,} different labels. If it holds "
            "ids or measurements, leave it out (--id or --ignore)."
        )


def _small_integers(block: np.ndarray) -> Coded | None:
    """The usual case, in which the labels can serve as their own codes."""
    if block.dtype.kind == "f":
        block = np.where(np.isnan(block), -1, block)
    elif block.dtype.kind not in "iub":
        return None
    low, high = block.min(), block.max()
    if low < -1 or high >= min(MAX_CLUSTERS, max(256, len(block) // 8)):
        return None
    codes = plain(block, np.int32)
    if block.dtype.kind == "f" and not np.array_equal(codes, block):
        return None
    return Coded(codes, [range(int(high) + 1)] * block.shape[1])
