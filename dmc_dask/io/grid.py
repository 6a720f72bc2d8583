"""What every kind of file or frame looks like to the reader: named columns, read in batches."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dmc_dask.errors import DataError
from dmc_dask.families.blocks import BLOCK_CELLS, BLOCK_RECORDS
from dmc_dask.families.cells import as_text
from dmc_dask.families.convert import check_names

MAX_COLUMNS = 200_000
_ESCAPED = re.compile(r"'+[-=+@]")


class Batch(NamedTuple):
    """columns: the chosen ones, each of numbers or unparsed cells, or the transpose of a matrix.

    lines: the line of the file on which each row starts, if the file has lines.
    decimal: the decimal mark of the unparsed cells, if it is known.
    """

    columns: Any
    lines: Sequence[int] | None = None
    decimal: str | None = None

    def id_text(self, cell: Any) -> str:
        """An id as typed, less the apostrophe that keeps it from being a formula in a CSV file."""
        text = as_text(cell)
        return text[1:] if self.lines and text[:1] == "'" and _ESCAPED.match(text) else text


@dataclass(frozen=True)
class Grid:
    """read: from {position: whether numbers are expected} to batches of those columns, in order.

    names: "" for a column that is only padding.
    named: the names are the user's own, not x0, x1, ...
    unnamed: the names that we gave to columns under an empty heading.
    """

    names: Sequence[str]
    read: Callable[[dict[int, bool]], Iterator[Batch]]
    named: bool = True
    unnamed: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        check_width(len(self.names))
        check_names([name or f"\0{i}" for i, name in enumerate(self.names)])


def check_width(n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise DataError(
            f"There are more than {MAX_COLUMNS:,} columns. Check that records are rows, "
            "or store them as a sparse matrix."
        )


def block_rows(n_columns: int) -> int:
    """The length that `Block.split` gives. A batch of this length becomes a block uncopied."""
    return min(max(BLOCK_CELLS // n_columns, 256), BLOCK_RECORDS)
