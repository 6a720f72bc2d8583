"""Delimited text, in chunks of whole lines.

Arrow parses a chunk in which every line is a plain record. The head, and any chunk with an
empty or broken row, is gone through row by row, which finds the line to blame.
"""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, compress, islice
from typing import Any

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.io.files import File
from dmc_dask.io.grid import Batch, Grid, block_rows
from dmc_dask.io.layout import (
    HEAD_ROWS,
    Body,
    Layout,
    Row,
    check_last_row,
    find_layout,
    usual_width,
)
from dmc_dask.records.cells import MISSING_NUMBER, Factored, factorize, to_number
from dmc_dask.records.reading import Reading

MAX_LINE = 1 << 24
HEAD = 1 << 17  # characters, after which a few rows of a wide table will do
CHUNK = 1 << 22  # per thread
SMALL = 1 << 16  # not worth importing Arrow for
_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}


def open_delimited(file: File, reading: Reading, threads: int) -> Grid:
    try:
        codecs.lookup(reading.encoding or "utf-8")
    except LookupError:
        raise DataError("--encoding names no known encoding. Try cp1252 or utf-16.") from None
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    with file.open_text(reading.encoding) as stream:
        lines, size, count = [], 0, HEAD_ROWS + (reading.header or 0)
        for line in islice(_lines(stream), count):
            lines.append(line)
            if (size := size + len(line)) > HEAD and len(lines) > count - HEAD_ROWS + 10:
                break
        if lines and 4 * lines[0].count("\0") > len(lines[0]) > 1:
            raise UnicodeError
        lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]
        separator = _separator(lines, file, reading)
        head = list(_rows(lines, separator, 1, _lines(stream)))
    layout = find_layout(head, reading)
    text = _Text(file, reading, threads, separator, layout, head, len(lines))
    return Grid(layout.names, text.read, unnamed=layout.unnamed)


def _lines(stream: Any) -> Iterator[str]:
    while line := stream.readline(MAX_LINE):
        if len(line) == MAX_LINE:
            raise DataError(f"A line has over {MAX_LINE:,} characters. Check that this is a table.")
        yield line


def _squeezed(line: str) -> str:
    return " ".join(line.split()) + "\n"


def _rows(
    lines: list[str], separator: str, first_line: int, more: Iterable[str] = ()
) -> Iterator[Row]:
    """The rows that start in `lines`. If a quoted cell runs on, lines move there from `more`."""

    def taken() -> Iterator[str]:
        for line in more:
            lines.append(line)
            yield line

    count, done = len(lines), 0
    source: Iterable[str] = chain(lines[:], taken())
    source = map(_squeezed, source) if separator == " " else source
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        while done < count:
            yield Row(first_line + done, next(reader))
            done = reader.line_num
    except csv.Error:
        raise DataError(
            f"Line {first_line + done} has a double quote that is not closed where its cell "
            "ends. Close it, and double any quote inside a cell."
        ) from None


def _separator(lines: list[str], file: File, reading: Reading) -> str:
    """The one that gives the most rows the same number of cells."""
    if reading.separator:
        separator = _SEPARATORS.get(reading.separator, reading.separator)
        if len(separator) != 1 or separator in '"\r\n':
            raise DataError("--separator is one character, 'tab' or 'space'.")
        return separator
    sample = [line for line in lines[(reading.header or 1) - 1 :] if line.strip()][:60]

    def support(separator: str) -> int:
        rows: list[Row] = []
        if 2 * sum(separator in line for line in sample) >= min(len(sample), 10) > 0:
            with suppress(DataError):
                rows.extend(_rows(sample, separator, 1))
        if 2 * sum(len(row.cells) > 1 for row in rows) <= len(rows):
            return 0
        width, count = usual_width(rows)
        return count * (width > 1)

    best = max("\t;|,", key=support)  # a tie goes against the comma, which may mark decimals
    if support(best):
        return best
    has_numbers = re.search(r"\d\s+[-.\d]", "".join(sample[-1:]))
    return " " if (has_numbers or file.suffix != ".csv") and support(" ") else ","


def _spellings(columns: Iterable[Any]) -> str:
    """The distinct cells of the columns that are still text, one to a line."""
    texts = (c for c in columns if isinstance(c, Factored) or c.dtype == object)
    return "\n".join(cell.strip() for column in texts for cell in factorize(column)[0])


def _decimal_mark(cells: str, separator: str) -> str | None:
    """The comma if some cell proves it, and else None: a point, with no grouping of digits."""

    def found(pattern: str) -> list[str]:
        return re.findall(rf"(?m)^[-+]?({pattern})(?:[eE][-+]?\d+)?$", cells)

    def proof(numbers: list[str]) -> bool:
        return not all(
            re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+|[1-9]\d{0,2},\d{3}", n) for n in numbers
        )

    if "," not in cells and separator != ";":
        return None
    points, commas = found(r"\d*\.\d+"), found(r"[\d. \xa0\u202f]*,\d+")
    if proof(commas) and (not points or any("." in number for number in commas)):
        return None if proof(points) else ","
    if points and not proof(points) and separator == ";":
        raise DataError(
            "Every point in the numbers stands before three digits, so it may group thousands. "
            "Give the decimal mark: --decimal , or --decimal ."
        )
    return None


@dataclass(frozen=True, repr=False)
class _Text:
    file: File
    reading: Reading
    threads: int
    separator: str
    layout: Layout
    head: list[Row]
    head_lines: int

    def read(self, chosen: dict[int, bool]) -> Iterator[Batch]:
        body, decimal = Body(self.layout, chosen, self.reading), self.reading.decimal
        undecided = not decimal

        def judged(batch: Batch) -> Batch:
            """The head shows the decimal mark; among semicolons, the first batch with a mark."""
            nonlocal decimal, undecided
            if undecided:
                cells = _spellings(compress(batch.columns, chosen.values()))
                decimal = _decimal_mark(cells, self.separator)
                undecided = self.separator == ";" and not re.search(r"[.,]\d", cells)
            return batch._replace(decimal=decimal)

        rows = [row for row in self.head if row.line >= self.layout.start]
        yield from map(judged, body.batch(rows, decimal))
        last, line = [row for row in rows if not row.empty][-1:], self.head_lines + 1
        with self.file.open_text(self.reading.encoding) as stream:
            for _ in range(self.head_lines):
                stream.readline()
            while text := stream.read(CHUNK * min(self.threads, 4)):
                text += next(_lines(stream), "")
                as_text = undecided and ("." in text or "," in text)
                kinds = dict.fromkeys(chosen, False) if as_text else chosen
                if not body.gap and (parsed := self._parse(text, kinds, decimal)):
                    columns, filled, count = parsed
                    yield judged(Batch(columns, line + filled, decimal))
                    end = len(text.rstrip())
                    final = io.StringIO(text[text.rfind("\n", 0, end) + 1 : end])
                    last = list(_rows(list(_lines(final)), self.separator, line + filled[-1]))
                else:
                    lines = list(_lines(io.StringIO(text)))
                    pending = _rows(lines, self.separator, line, _lines(stream))
                    while rows := list(islice(pending, block_rows(4 * len(self.layout.names)))):
                        yield from map(judged, body.batch(rows, decimal))
                        last = [row for row in rows if not row.empty][-1:] or last
                    count = len(lines)
                line += count
        for row in last:
            check_last_row(row, self.head)

    def _parse(
        self, text: str, chosen: dict[int, bool], decimal: str | None
    ) -> tuple[Any, np.ndarray, int] | None:
        """The columns, which lines they come from, and how many lines there are.

        None unless each line is blank or one plain record.
        """
        if len(text) < SMALL:
            return None
        from dmc_dask.io.arrow import parse_csv

        if self.separator == " ":
            text = "".join(map(_squeezed, io.StringIO(text)))
        data, width = text.encode(), len(self.layout.names)
        if b'"' in data and not _plainly_quoted(data, self.separator):
            return None
        codes = MISSING_NUMBER.union(code for code in self.reading.missing if code.isalpha())
        columns = parse_csv(data, self.separator, width, chosen, codes, decimal, self.threads)
        if columns is None or self._doubtful(columns, chosen):
            return None
        ends = np.frombuffer(data, np.uint8) == ord("\n")
        filled = np.arange(count := int(np.count_nonzero(ends[:-1])) + 1)
        if len(columns[0]) < count:
            if self.layout.least_width == 1:  # a blank line may then be a record
                return None
            starts = np.append(0, np.flatnonzero(ends[:-1]) + 1)
            filled = filled[~ends[starts]]
        return columns, filled, count

    def _doubtful(self, columns: Any, chosen: Iterable[int]) -> bool:
        """Whether some row may be empty or a repeat of the header."""
        rows = np.arange(len(columns[0]))
        for column, i in zip(columns, chosen, strict=True):
            heading = "".join(self.layout.header[i : i + 1])
            if isinstance(column, Factored):
                cells, codes = factorize(column[rows])
                rows = rows[np.array([cell.strip() in ("", heading) for cell in cells])[codes]]
            else:
                values = column[rows]
                rows = rows[np.isnan(values) | (values == np.float64(to_number(heading)))]
            if not len(rows):
                return False
        return True


def _plainly_quoted(data: bytes, separator: str) -> bool:
    """Whether quotes enclose whole cells, within one line. Arrow would read "1"2 as 12."""
    text = np.frombuffer(b"\n" + data + b"\n", np.uint8)
    quotes = np.flatnonzero(text == ord('"'))
    outside = np.concatenate([text[quotes[::2] - 1], text[quotes[1::2] + 1]])
    open_at_end = np.searchsorted(quotes, np.flatnonzero(text == ord("\n"))) % 2
    return not open_at_end.any() and bool(np.isin(outside, [*f'{separator}"\n'.encode()]).all())
