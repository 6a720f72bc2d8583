"""What every kind of file or frame looks like to the reader: named columns, read in batches."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.records.blocks import BLOCK_CELLS, BLOCK_RECORDS
from dmc_dask.records.cells import as_text, texts
from dmc_dask.records.convert import as_vectors, check_names, vector_names
from dmc_dask.records.schema import column_key

MAX_COLUMNS = 200_000
_TIDY = re.compile(r"[!-&(-~]*")  # ASCII without spaces or apostrophes, as most ids are
_ESCAPED = re.compile(r"'+[-=+@]")


@dataclass(frozen=True, repr=False)
class Stacked(Sequence):
    """The columns of a dense or sparse matrix, which stay together for speed, and then others."""

    matrix: Any
    others: list[Any]

    def __len__(self) -> int:
        return self.matrix.shape[1] + len(self.others)

    def __getitem__(self, index: Any) -> Any:
        at, width = range(len(self))[index], self.matrix.shape[1]
        if isinstance(at, range):
            return self.matrix.T if at == range(width) else [self[i] for i in at]
        if at >= width:
            return self.others[at - width]
        sparse = hasattr(self.matrix, "toarray")
        return self.matrix[:, [at]].toarray()[:, 0] if sparse else self.matrix[:, at]


class Batch(NamedTuple):
    """columns: the chosen ones, each of numbers or unparsed cells, in a list or `Stacked`.

    lines: the line of the file on which each row starts, if the file has lines.
    decimal: the decimal mark of the unparsed cells, if it is known.
    """

    columns: Any
    lines: np.ndarray | None = None
    decimal: str | None = None

    @property
    def n_rows(self) -> int:
        columns = self.columns
        return columns.matrix.shape[0] if isinstance(columns, Stacked) else len(columns[0])

    def rows(self, rows: slice) -> Batch:
        columns, lines = self.columns, None if self.lines is None else self.lines[rows]
        if isinstance(columns, Stacked):
            columns = Stacked(columns.matrix[rows], [column[rows] for column in columns.others])
        else:
            columns = [column[rows] for column in columns]
        return Batch(columns, lines, self.decimal)

    def ids(self, column: Any) -> np.ndarray:
        """Ids as typed, less the apostrophe that keeps one from being a formula in a CSV file."""

        def spell(cell: Any) -> str:
            text = as_text(cell)
            return text[1:] if self.lines is not None and _ESCAPED.match(text) else text

        cells = np.asarray(column)
        if cells.dtype.kind in "iu":
            return np.array(list(map(str, cells.tolist())), object)
        with suppress(TypeError):
            if cells.dtype == object and _TIDY.fullmatch("".join(cells)):
                return cells
        return texts(column, spell)


@dataclass(frozen=True)
class Grid:
    """read: from {position: whether numbers are expected} to batches of those columns, in order.

    names: "" for a column that is only padding.
    named: the names are the user's own, not x0, x1, ...
    unnamed: the names that we gave to columns under an empty heading.
    spare: columns that are read only if an option names them, such as a cell's annotations.
    id, split: what the format itself says, where those options are not given.
    """

    names: Sequence[str]
    read: Callable[[dict[int, bool]], Iterator[Batch]]
    named: bool = True
    unnamed: frozenset[str] = frozenset()
    spare: frozenset[str] = frozenset()
    id: str | None = None
    split: str | None = None

    def __post_init__(self) -> None:
        check_width(len(self.names))
        check_names([name or f"\0{i}" for i, name in enumerate(self.names)])

    def beside(self, name: str, cells: Callable[[np.ndarray], Any], spare: bool = False) -> Grid:
        """With a column that the file only implies: cells(row numbers). Its own comes first."""
        if column_key(name) in map(column_key, self.names):
            return self
        added = len(self.names)

        def read(chosen: dict[int, bool]) -> Iterator[Batch]:
            own, row = {i: numeric for i, numeric in chosen.items() if i != added}, 0
            for batch in self.read(own or {0: False}):
                found = dict(zip(own, batch.columns, strict=False))
                found[added] = cells(np.arange(row, row := row + batch.n_rows))
                yield batch._replace(columns=[found[i] for i in chosen])

        return replace(
            self,
            names=[*self.names, name],
            read=lambda chosen: read(chosen) if added in chosen else self.read(chosen),
            spare=self.spare | ({name} if spare else set()),
        )

    def spread(self, lists: Sequence[int]) -> Grid:
        """With a column for each element of the vectors in the columns at these positions."""
        parts = {}
        for i in lists:
            cells = (cell for batch in self.read({i: True}) for cell in batch.columns[0])
            parts[i] = vector_names(self.names[i], cells)
        places = [(i, j) for i in range(len(self.names)) for j in range(len(parts.get(i, "-")))]

        def read(chosen: dict[int, bool]) -> Iterator[Batch]:
            wanted = [places[at] for at in chosen]
            own, row = {places[at][0]: numeric for at, numeric in chosen.items()}, 0
            for batch in self.read(own):
                found = dict(zip(own, batch.columns, strict=True))
                for i in found.keys() & parts.keys():
                    found[i] = as_vectors(self.names[i], found[i], len(parts[i]), row).T.copy()
                row += batch.n_rows
                yield batch._replace(
                    columns=[found[i][j] if i in parts else found[i] for i, j in wanted]
                )

        names = [parts[i][j] if i in parts else self.names[i] for i, j in places]
        return replace(self, names=names, read=read) if parts else self


def check_width(n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise DataError(
            f"There are more than {MAX_COLUMNS:,} columns. Check that records are rows, "
            "or store them as a sparse matrix."
        )


def block_rows(n_columns: int) -> int:
    """The length that `Block.split` gives. A batch of this length becomes a block uncopied."""
    return min(max(BLOCK_CELLS // n_columns, 256), BLOCK_RECORDS)
