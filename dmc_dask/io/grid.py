"""What every kind of file or frame looks like to the reader: named columns, read in batches."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.records.blocks import BLOCK_CELLS, BLOCK_RECORDS
from dmc_dask.records.cells import as_text, row_number, texts
from dmc_dask.records.convert import check_names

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
    start: how many records of the file come before it.
    """

    columns: Any
    lines: np.ndarray | None = None
    decimal: str | None = None
    start: int = 0

    @property
    def n_rows(self) -> int:
        columns = self.columns
        return columns.matrix.shape[0] if isinstance(columns, Stacked) else len(columns[0])

    def where(self, i: int) -> str:
        line = "" if self.lines is None else f" (line {self.lines[i]})"
        return row_number(self.start + i) + line

    def rows(self, rows: slice) -> Batch:
        columns, lines = self.columns, None if self.lines is None else self.lines[rows]
        if isinstance(columns, Stacked):
            columns = Stacked(columns.matrix[rows], [column[rows] for column in columns.others])
        else:
            columns = [column[rows] for column in columns]
        return Batch(columns, lines, self.decimal, self.start + rows.start)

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

    def batches(self, chosen: dict[int, bool]) -> Iterator[Batch]:
        """As `read`, but each batch knows its start."""
        start = 0
        for batch in self.read(chosen):
            yield batch._replace(start=start)
            start += batch.n_rows


def check_width(n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise DataError(
            f"There are more than {MAX_COLUMNS:,} columns. Check that records are rows, "
            "or store them as a sparse matrix."
        )


def block_rows(n_columns: int) -> int:
    """The length that `Block.split` gives. A batch of this length becomes a block uncopied."""
    return min(max(BLOCK_CELLS // n_columns, 256), BLOCK_RECORDS)
