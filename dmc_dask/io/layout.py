"""Where the header and the records stand among the rows of a text file or a sheet.

Column names leave the site, so a row becomes the header only if it cannot pass for a record.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.io.grid import check_width
from dmc_dask.records.cells import MISSING_NUMBER, as_text
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import column_key

HEAD_ROWS = 200
MAX_NAME = 500
_VALUE = re.compile(r"(?=\W*\d)[\W\d]+([eET][\W\d]+Z?)?|[-+]?inf")  # a number, date or time
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_CONTROL = re.compile(r"[\0-\x08]")  # No heading holds one, so the file is not such text.
_HEADER_CURE = (
    "If the file has no header, name its columns with --names a,b,c. "
    "If it has one, give its line with --header."
)


class Row(NamedTuple):
    line: int
    cells: list[Any]  # text, apart from the numbers and dates below the header of a sheet

    @property
    def empty(self) -> bool:
        return not any(map(str.strip, map(str, self.cells)))


@dataclass(frozen=True)
class Layout:
    """names: "" for a column of padding. header: its cells. start: the first line after it."""

    names: list[str]
    header: list[str]
    start: int
    unnamed: frozenset[str] = frozenset()

    @cached_property
    def least_width(self) -> int:
        return max(i + 1 for i, name in enumerate(self.names) if name)

    @cached_property
    def may_recur(self) -> bool:
        """Joined files repeat the header, but under a header of 0,1,2 that row is a record."""
        return any(map(_is_word, self.header))

    def records(
        self, lines: Any, empty: np.ndarray, blank: np.ndarray, reading: Reading
    ) -> np.ndarray:
        """Which rows are records. A blank row is an empty one without so much as a separator."""
        if not empty.any():
            return ~empty
        # A record without measurements would still fill an id or an ignored column.
        others = {column_key(n) for n in (reading.id, reading.sequence, *reading.ignore) if n}
        marked = not others.isdisjoint(map(column_key, self.names))
        rule = reading.empty_rows or ("skip" if marked else None)
        followed = np.logical_or.accumulate(~empty[::-1])[::-1]
        doubtful = empty & followed & ~(blank & (self.least_width > 1))
        if not rule and doubtful.any():
            raise DataError(
                f"Line {lines[doubtful.argmax()]} has only empty cells. Say whether such a row is "
                "a record that gets a label (--empty-rows keep) or not (--empty-rows skip)."
            )
        return doubtful | ~blank if rule == "keep" else ~empty


def usual_width(widths: list[int]) -> tuple[int, int]:
    """The commonest number of cells, the later of two as common, and how many rows have it."""
    return Counter(reversed(widths)).most_common(1)[0]


def find_layout(head: list[Row], reading: Reading) -> Layout:
    rows = [Row(r.line, list(map(str.strip, r.cells))) for r in head if not r.empty]
    rows = [row for row in rows if row.line >= (reading.header or 0)]
    if reading.header and (not rows or rows[0].line != reading.header):
        raise DataError(f"Line {reading.header} is empty. Give the header's line with --header.")
    if not rows:
        raise DataError("The file is empty.")
    width = usual_width([len(row.cells) for row in rows])[0]
    check_width(width)
    later = [row.cells for row in rows[len(rows) // 2 :]]
    used = [i for i in range(width) if any(i < len(cells) and cells[i] for cells in later)]
    if not reading.header:
        rows = _without_titles(rows, used, width, bool(reading.names))
    first, body = rows[0], rows[1:]
    if reading.names:
        return _given_names(first, body, width, reading)
    cells = first.cells
    if _CONTROL.search("".join(cells)):
        raise UnicodeError
    if len(cells) == width - 1 and used[-1:] == [width - 1]:
        first = Row(first.line, cells := ["", *cells])  # R leaves out the heading of its row names
    if not reading.header:
        _check_header(first, body, used)
    if body and width > 1 and re.fullmatch(r"[-=_\u2013]+", "".join(body[0].cells)):
        raise DataError(
            f"Line {body[0].line} is a rule or a row of units, not a record. Remove it."
        )
    if max(map(len, cells)) > MAX_NAME:
        raise DataError(
            f"Line {first.line} has a cell of over {MAX_NAME} characters, too long for a column "
            f"name. Check the --separator. {_HEADER_CURE}"
        )
    names = [" ".join(as_text(cell).split()) for cell in cells]
    unnamed = {i: f"column{i + 1}" for i, n in enumerate(names) if not n and any(_column(body, i))}
    names = [unnamed.get(i, name) for i, name in enumerate(names)]
    return Layout(names, cells, first.line + 1, frozenset(unnamed.values()))


def _column(rows: list[Row], i: int) -> Iterator[str]:
    return (row.cells[i] for row in rows if i < len(row.cells))


def _is_word(cell: str) -> bool:
    return cell not in MISSING_NUMBER and not _VALUE.fullmatch(cell)


def _without_titles(rows: list[Row], used: list[int], width: int, headless: bool) -> list[Row]:
    """Drop leading rows of a few words. Any that may be a record stays, to be judged as one."""
    for i, row in enumerate(rows[:-1]):
        filled = [j for j, cell in enumerate(row.cells) if cell]
        remark = len(row.cells) != width and row.cells[0].startswith("#")
        few = len(filled) <= max(2, len(used) // 2) and not set(used[1:]) <= set(filled)
        # "Exported,2024-05-01" is a title, but "Smith,,7," is a record with gaps.
        words = _is_word(row.cells[filled[0]]) and (
            len(row.cells) < width - 1
            or row.cells[filled[0]].endswith(":")
            or not any(_NUMBER.fullmatch(row.cells[j]) for j in filled)
        )
        later = rows[max(len(rows) // 2, i) + 1 :]
        recurs = few and any(row.cells[j] in _column(later, j) for j in filled)
        short = len(filled) == len(row.cells) == width - 1 > 1
        if headless:  # no later check would notice a lost record
            few &= len(row.cells) == 1
        if not remark and (short or recurs or not (few and words)):
            return rows[i:]
    return rows[-1:]


def _numeric_columns(body: list[Row], used: list[int]) -> list[int]:
    def numeric(i: int) -> bool:
        cells = list(islice((c for c in _column(body, i) if c not in MISSING_NUMBER), 10))
        return 2 * sum(not _is_word(cell) for cell in cells) > len(cells)

    return [i for i in used if numeric(i)]


def _check_header(first: Row, body: list[Row], used: list[int]) -> None:
    cells = first.cells
    numeric = [i for i in _numeric_columns(body, used) if i < len(cells)]
    may_be_record = any(_VALUE.fullmatch(cell) for cell in cells)
    if numeric and not any(_is_word(cells[i]) for i in numeric if cells[i] or i != used[0]):
        may_be_record |= any(cells[i] or i != used[0] for i in numeric)
    if not any(_is_word(cells[i]) for i in numeric):
        may_be_record |= any(_resembles(c, _column(body, i)) for i, c in enumerate(cells) if c)
    if may_be_record or not any(map(_is_word, cells)):
        raise DataError(f"Line {first.line} may be a record rather than a header. {_HEADER_CURE}")
    below = body[0].cells if body else []
    if numeric and all(i < len(below) and _is_word(below[i]) for i in numeric):
        raise DataError(
            f"Lines {first.line} and {body[0].line} both hold words above numbers, as with a title "
            "or a row of units. Remove one, or give the header's line with --header."
        )


def _resembles(cell: str, column: Iterable[str]) -> bool:
    """Whether a cell recurs below, apart from its digits, as P001 does above P002."""
    pattern = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", cell[:MAX_NAME]))))
    return any(map(pattern.fullmatch, column))


def _given_names(first: Row, body: list[Row], width: int, reading: Reading) -> Layout:
    names = list(reading.names)
    spare = range(len(names), width)
    if len(names) > width or any(any(_column([first, *body], i)) for i in spare):
        raise DataError(
            f"--names gives {len(names)} names, but the rows have {width} cells. "
            "Name every column, also those to --ignore."
        )
    if not reading.header and set(map(column_key, first.cells)) - {""} == {*map(column_key, names)}:
        return Layout(first.cells, first.cells, first.line + 1)  # this site's file has a header
    if reading.header:
        return Layout(names, first.cells, first.line + 1)
    numeric = [i for i in _numeric_columns(body, list(range(width))) if i < len(first.cells)]
    if len(numeric) > 1 and all(_is_word(first.cells[i]) for i in numeric):
        raise DataError(
            f"Line {first.line} looks like a header with other names than --names. "
            f"Leave out --names, or replace that line by adding --header {first.line}."
        )
    return Layout(names, [], first.line)


def check_last_row(last: Row, head: list[Row]) -> None:
    """A row of totals would pass for a record whenever its word stands in an unread column."""
    word = next((cell.strip() for cell in last.cells if cell.strip()), "")
    if not re.fullmatch(r"(grand )?(totals?|sum):?", word, re.IGNORECASE):
        return
    earlier = (cell.strip() for row in head if row.line < last.line for cell in row.cells)
    if word not in earlier and any(_VALUE.fullmatch(cell) for cell in last.cells):
        raise DataError(f"Line {last.line} looks like a row of totals, not a record. Remove it.")
