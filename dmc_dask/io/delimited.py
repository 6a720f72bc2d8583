"""Delimited text, which Arrow parses in chunks of whole rows.

Arrow wants rows of equal width, and says neither where a row stands nor whether its quotes are
sound. So the rows that are no records are taken out of a chunk first, and the rest are mended.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress, islice
from typing import Any

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.io.files import File
from dmc_dask.io.grid import Batch, Grid
from dmc_dask.io.layout import HEAD_ROWS, Layout, Row, check_last_row, find_layout, usual_width
from dmc_dask.records.cells import MISSING_NUMBER, factorize
from dmc_dask.records.reading import Reading

MAX_LINE = 1 << 24
HEAD = 1 << 17  # characters, after which a few rows of a wide table will do
CHUNK = 1 << 20  # per thread, which stays in its cache
_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}
_QUOTED = r'"[^"]*+(?:""[^"]*+)*+'  # up to the closing quote


def open_delimited(file: File, reading: Reading, threads: int) -> Grid:
    with file.open_text(reading.encoding) as stream:
        lines, size, count = [], 0, HEAD_ROWS + (reading.header or 0)
        for line in islice(_lines(stream), count):
            lines.append(line)
            if (size := size + len(line)) > HEAD and len(lines) > count - HEAD_ROWS + 10:
                break
        separator = _separator(lines, file, reading)
        chunk = _Chunk("".join(lines), separator, 1, _lines(stream))
    head = chunk.cells()
    layout = find_layout(head, reading)
    start = int(chunk.lines[chunk.lines >= layout.start][0])  # A heading may span lines.
    text = _Text(file, reading, threads, separator, layout, head, start)
    return Grid(layout.names, text.read, unnamed=layout.unnamed)


def _lines(stream: Any) -> Iterator[str]:
    return iter(partial(_whole, stream), "")


def _whole(stream: Any, size: int = 0) -> str:
    """That many characters, and the rest of their last line."""
    text = stream.read(size) + stream.readline(MAX_LINE)
    if len(text) - text.rfind("\n", 0, -1) > MAX_LINE:
        raise DataError(f"A line has over {MAX_LINE:,} characters. Check that this is a table.")
    return text


class _Chunk:
    """Whole rows. In `data` each ends with \\n, and a line end within a cell has become \\r.

    lines: the line on which each row starts, and then the next line.
    more: further lines, of which a quoted cell that runs on takes as many as it needs.
    """

    def __init__(self, text: str, separator: str, line: int, more: Iterator[str]) -> None:
        if separator == " ":
            text = "\n".join(" ".join(row.split()) for row in text.split("\n"))
        text = text if text.endswith("\n") else text + "\n"
        self.separator = separator
        if not separator.isascii():  # Arrow takes one byte.
            quoted = f'(?<![^{separator}\n])({_QUOTED}")'
            parts = re.split(quoted, self._requoted(text, line, more))
            parts[::2] = [part.replace(separator, "\x1f") for part in parts[::2]]
            self.separator, text = "\x1f", "".join(parts)
        self._hold(text)
        if '"' in text and not self._plainly_quoted():
            self._hold(self._requoted(text, line, more))
        self.lines = line + np.arange(len(self.bounds))
        if b"\r" in self.data:
            self.lines += np.searchsorted(np.flatnonzero(self.bytes == ord("\r")), self.bounds)

    def _hold(self, text: str) -> None:
        self.data = text.encode()
        self.bytes = np.frombuffer(self.data, np.uint8)
        self.bounds = np.append(0, np.flatnonzero(self.bytes == ord("\n")) + 1)

    def rows(self) -> list[bytes]:
        return self.data.split(b"\n")[:-1]

    def cells(self) -> list[Row]:
        """Arrow parses the rows' cells as one column, since the rows differ in width."""
        from dmc_dask.io.arrow import parse_cells

        columns = [self.as_column(row) for row in self.rows()]
        cells = iter(parse_cells(b"".join(columns), self.separator))
        pairs = zip(self.lines.tolist(), columns, strict=False)
        return [Row(line, list(islice(cells, column.count(b"\n")))) for line, column in pairs]

    def as_column(self, row: bytes) -> bytes:
        """A line for each of a row's cells."""
        quoted = f'(?<![^{re.escape(self.separator)}])({_QUOTED}")'.encode()
        parts = re.split(quoted, row) if b'"' in row else [row]
        parts[::2] = [part.replace(self.separator.encode(), b"\n") for part in parts[::2]]
        return b"".join(parts) + b"\n"

    def equal_to(self, text: str, padding: str) -> np.ndarray:
        """Which rows are `text` but for padding. Their two ends rule out nearly all, quickly."""
        pad, bounds, (first, last) = padding.encode(), self.bounds, self._ends
        wanted, ending = text.encode().translate(None, pad), np.zeros(256, bool)
        ending[[*wanted[:1], *wanted[-1:], *pad]] = True
        found = np.zeros(len(first), bool) if wanted else np.diff(bounds) == 1
        for i in np.flatnonzero(ending.take(first) & ending.take(last) & ~found).tolist():
            found[i] = self.data[bounds[i] : bounds[i + 1] - 1].translate(None, pad) == wanted
        return found

    @cached_property
    def _ends(self) -> list[np.ndarray]:
        """Each row's first and last byte, within any quotes."""
        ends = [(self.bounds[:-1], 1), (self.bounds[1:] - 2, -1)]
        if b'"' in self.data:
            ends = [(at + inward * (self.bytes.take(at) == ord('"')), 0) for at, inward in ends]
        return [self.bytes.take(at, mode="clip") for at, _ in ends]

    def _plainly_quoted(self) -> bool:
        """Whether quotes enclose whole cells, within one line."""
        quotes = np.flatnonzero(self.bytes == ord('"'))
        outside = self.bytes[np.append(quotes[::2] - 1, quotes[1::2] + 1)]
        plain = (outside == ord(self.separator)) | (outside == ord("\n")) | (outside == ord('"'))
        return bool(plain.all()) and not (np.searchsorted(quotes, self.bounds) % 2).any()

    def _requoted(self, text: str, line: int, more: Iterator[str]) -> str:
        """Without padding round quoted cells. Arrow would read "1"2 as 12, so that is refused."""
        mark, pad = re.escape(self.separator), "" if self.separator == " " else " *"
        pattern = re.compile(rf'(?<![^{mark}\n]){pad}({_QUOTED})("{pad}(?=[{mark}\n]))?')
        parts, done = [], 0
        while cell := pattern.search(text, done):
            if cell[2]:
                parts += [text[done : cell.start()], cell[1].replace("\n", "\r"), '"']
                done = cell.end()
            elif cell.end() == len(text) and len(cell[1]) < MAX_LINE and (rest := _run_on(more)):
                text += rest
            else:
                line += text.count("\n", 0, cell.start())
                raise DataError(
                    f"Line {line} has a double quote that is not closed where its cell ends. "
                    "Close it, and double any quote inside a cell."
                )
        return "".join(parts) + text[done:]


def _run_on(more: Iterator[str]) -> str:
    """The lines up to one that may close a quoted cell."""
    text = ""
    for line in more:
        text += line.removesuffix("\n") + "\n"
        if '"' in line.replace('""', "") or len(text) > MAX_LINE:
            break
    return text


def _separator(lines: list[str], file: File, reading: Reading) -> str:
    """The one that gives the most rows the same number of cells."""
    if reading.separator:
        separator = _SEPARATORS.get(reading.separator, reading.separator)
        if len(separator) != 1 or separator in '"\r\n':
            raise DataError("--separator is one character, 'tab' or 'space'.")
        return separator
    sample = [line for line in lines[(reading.header or 1) - 1 :] if line.strip()]
    sample = sample[: 1 if reading.by_header else 60]

    def support(separator: str) -> int:
        widths = []
        if 2 * sum(separator in line for line in sample) >= min(len(sample), 10) > 0:
            with suppress(DataError):  # The sample may end within a quoted cell, so one is closed.
                chunk = _Chunk("".join(sample), separator, 1, iter(['"']))
                widths = [chunk.as_column(row).count(b"\n") for row in chunk.rows()]
        if 2 * sum(width > 1 for width in widths) <= len(widths):
            return 0
        width, count = usual_width(widths)
        return count * (width > 1)

    best = max("\t;|,", key=support)  # a tie goes against the comma, which may mark decimals
    if support(best):
        return best
    has_numbers = re.search(r"\d\s+[-.\d]", "".join(sample[-1:]))
    return " " if (has_numbers or file.suffix != ".csv") and support(" ") else ","


def _decimal_mark(cells: str, separator: str) -> str | None:
    """The comma if some cell proves it, and else None: a point, with no grouping of digits."""

    def found(pattern: str) -> list[str]:
        return re.findall(rf"(?m)^ *[-+]?({pattern})(?:[eE][-+]?\d+)? *$", cells)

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
    start: int

    def read(self, chosen: dict[int, bool]) -> Iterator[Batch]:
        """The head shows the decimal mark; among semicolons, the first chunk with a mark does."""
        from dmc_dask.io.arrow import parse_csv

        codes = MISSING_NUMBER.union(code for code in self.reading.missing if code.isalpha())
        width = len(self.layout.names)
        decimal, undecided, last = self.reading.decimal, False, None

        def judge(cells: str) -> tuple[str | None, bool]:
            no_mark = self.separator == ";" and not re.search(r"[.,]\d", cells)
            return _decimal_mark(cells, self.separator), no_mark

        if not decimal:
            body = [row.cells for row in self.head if row.line >= self.start]
            numeric = list(compress(chosen, chosen.values()))
            decimal, undecided = judge("\n".join(r[i] for r in body for i in numeric if i < len(r)))
        for chunk in self._chunks():
            data, lines = self._records(chunk)
            if not len(lines):
                continue
            as_text = undecided and (b"." in data or b"," in data)
            kinds = dict.fromkeys(chosen, False) if as_text else chosen
            parse = partial(parse_csv, chunk.separator, width, kinds, codes, decimal)
            if (columns := parse(data, self.threads)) is None:
                # On one thread, since a row may also have been too long for a thread's share.
                columns = parse(self._evened(chunk, data, lines), 1)
            if as_text:
                cells = (factorize(column)[0] for column in compress(columns, chosen.values()))
                decimal, undecided = judge("\n".join(map("\n".join, cells)))
            yield Batch(columns, lines, decimal)
            last = data[data.rfind(b"\n", 0, -1) + 1 :].decode(), int(lines[-1])
        if last and re.search("(?i)total|sum", last[0]):
            (row,) = _Chunk(last[0], chunk.separator, last[1], iter(())).cells()
            check_last_row(row, self.head)

    def _chunks(self) -> Iterator[_Chunk]:
        """Only the last ends in empty rows, since what they mean depends on what follows."""
        # Each column of a chunk has a fixed price, so a wide table takes larger ones.
        size, line = max(CHUNK, 1000 * len(self.layout.names)), self.start
        size = min(size, 4 * MAX_LINE) * min(self.threads, 4)

        def ends_empty(text: str) -> bool:
            return not text[text.rfind("\n", 0, -1) + 1 :].strip(f'{self.separator} \t"\n')

        with self.file.open_text(self.reading.encoding) as stream:
            for _ in range(self.start - 1):
                stream.readline()
            while more := (text := _whole(stream, size)):
                while more and len(text) < size + MAX_LINE and ends_empty(text):
                    text += (more := _whole(stream, size // 64))
                yield (chunk := _Chunk(text, self.separator, line, _lines(stream)))
                line = chunk.lines[-1]

    def _records(self, chunk: _Chunk) -> tuple[bytes, np.ndarray]:
        """The rows that are records, and their lines."""
        empty = chunk.equal_to("", f'{chunk.separator} \t"')
        blank = chunk.equal_to("", " \t".replace(self.separator, "")) if empty.any() else empty
        kept = self.layout.records(chunk.lines, empty, blank, self.reading)
        if self.layout.may_recur:
            kept &= ~chunk.equal_to(chunk.separator.join(self.layout.header), ' "')
        if kept.all() and not empty.any():
            return chunk.data, chunk.lines[:-1]
        rows = np.where(empty, b"", np.array(chunk.rows(), object))[kept]
        return b"\n".join([*rows, b""]), chunk.lines[:-1][kept]

    def _evened(self, chunk: _Chunk, data: bytes, lines: np.ndarray) -> bytes:
        """Rows may differ in their number of empty cells beyond the last column, and no more."""
        width, least, rows = len(self.layout.names), self.layout.least_width, []
        for row, line in zip(data.split(b"\n"), lines, strict=False):
            cells = chunk.as_column(row).split(b"\n")[:-1]
            if (row and len(cells) < least) or b"".join(cells[width:]).strip(b' "'):
                raise DataError(
                    f"Line {line} has {len(cells)} cell{'s' * (len(cells) > 1)}, but there are "
                    f"{least} columns. Complete or remove the line, quote any cell that holds the "
                    "separator, or check the --separator."
                )
            rows.append(chunk.separator.encode().join((cells + [b""] * width)[:width]) + b"\n")
        return b"".join(rows)
