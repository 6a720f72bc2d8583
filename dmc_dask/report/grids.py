"""Tables with a column for each cluster or site, which the `grid` macro lays out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Cell(NamedTuple):
    """details: smaller lines below the text. shade: from -2, far below the usual, to 2."""

    text: str
    details: Sequence[str] = ()
    shade: int = 0


class Row(NamedTuple):
    name: str
    cells: Sequence[Cell]


def row_name(column: str, level: str) -> str:
    return f"{column} = {level}" if level else column
