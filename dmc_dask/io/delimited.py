"""Delimited text, which Arrow parses in chunks of whole rows.

In a chunk, \\n ends each row, and a line end within a cell has become \\r. So rows can be counted,
and those that are no records found, without parsing them.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress, islice
from typing import Any, AnyStr, NamedTuple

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
_UNCLOSED = (
    "Line {} has a double quote that is not closed where its cell ends. "
    "Close it, and double any quote inside a cell."
)


def open_delimited(file: File, reading: Reading, threads: int) -> Grid:
    from dmc_dask.io.arrow import Parser

    with file.open_text(reading.encoding) as stream:
        lines = _head(_pieces(stream, 1), reading)
        parser = Parser(_separator(lines, file, reading))
        chunks = _chunks(chain(["".join(lines)], _pieces(stream, HEAD)), parser, 1)
        rows = _head((row for chunk in chunks for row in chunk.rows()), reading)
    starts = np.cumsum([1, *(1 + row.count(b"\r") for row in rows)])
    head = list(map(Row, starts.tolist(), parser.cells(rows)))
    layout = find_layout(head, reading)
    start = int(starts[starts >= layout.start][0])  # A heading may span lines.
    text = _Text(file, reading, threads, parser, layout, head, start)
    return Grid(layout.names, text.read, unnamed=layout.unnamed)


def _head(rows: Iterator[AnyStr], reading: Reading) -> list[AnyStr]:
    head, size, titles = [], 0, reading.header or 0
    for row in islice(rows, titles + HEAD_ROWS):
        head.append(row)
        if (size := size + len(row)) > HEAD and len(head) > titles + 10:
            break
    return head


def _pieces(stream: Any, size: int) -> Iterator[str]:
    """That many characters at a time, and the rest of their last line."""
    while text := stream.read(size):
        text += stream.readline(MAX_LINE) if text[-1] != "\n" else ""
        if len(text) - text.rfind("\n", 0, -1) > MAX_LINE:
            raise DataError(f"A line has over {MAX_LINE:,} characters. Check that this is a table.")
        yield text if text.endswith("\n") else text + "\n"


class _Chunk(NamedTuple):
    """bounds: the byte at which each row starts, and then the end. lines: each row's line."""

    data: bytes
    bounds: np.ndarray
    lines: np.ndarray

    def rows(self) -> list[bytes]:
        return self.data.split(b"\n")[:-1]

    def row(self, i: int) -> bytes:
        return self.data[self.bounds[i] : self.bounds[i + 1] - 1]

    def only(self, kept: np.ndarray) -> _Chunk:
        lengths = np.diff(self.bounds)
        data = np.frombuffer(self.data, np.uint8)[kept.repeat(lengths)].tobytes()
        return _Chunk(data, np.append(0, lengths[kept].cumsum()), self.lines[kept])

    def starting_like(self, text: bytes, padding: bytes) -> list[int]:
        """The rows that may be padding, or `text` within padding, by their first eight bytes."""
        data, at = np.frombuffer(self.data, np.uint8), self.bounds[:-1]
        fits = np.zeros(256, bool)
        for i in range(8):
            fits[[*padding, *text[: i + 1]]], fits[ord("\n")] = True, i > 0
            at = at[fits.take(data.take(at))]
            at += data.take(at) != ord("\n")
        return (np.searchsorted(self.bounds, at, "right") - 1).tolist()


def _chunks(pieces: Iterable[str], parser: Any, line: int) -> Iterator[_Chunk]:
    """A row whose quote is still open waits for the next chunk.

    So do any empty rows at the end, since what they mean depends on what follows.
    """
    held, padding = b"", parser.padding + b"\n"
    for piece in chain(pieces, [""]):
        data = _requoted(held + parser.encode(piece), parser, line)
        end = data.rfind(b"\n") + 1
        if piece and not data[data.rfind(b"\n", 0, end - 1) + 1 : end].strip(padding):
            filled = len(data[:end].rstrip(padding))
            if end - filled < MAX_LINE:
                end = filled and data.index(b"\n", filled) + 1
        if end:
            text = np.frombuffer(data, np.uint8, end)
            bounds = np.append(0, np.flatnonzero(text == ord("\n")) + 1)
            lines = np.arange(line, line + len(bounds))
            if b"\r" in data:
                lines += np.searchsorted(np.flatnonzero(text == ord("\r")), bounds)
            yield _Chunk(data[:end], bounds, lines[:-1])
            line = lines[-1]
        if len(held := data[end:]) > (2 * MAX_LINE if piece else 0):
            raise DataError(_UNCLOSED.format(line))


def _requoted(data: bytes, parser: Any, line: int) -> bytes:
    """Without padding round quoted cells. Arrow would read "1"2 as 12, so that is refused."""
    ends = re.escape(parser.mark) + b"\n"
    # Without a branch such as (?!), Python 3.11.2 keeps the part that a failed repeat has matched.
    plain = rb'(?:[^"]*+(?<![^%b])(?:"[^"\n]*+"|(?!))++[%b]|(?!))*+[^"]*+' % (ends, ends)
    if b'"' not in data or re.fullmatch(plain, data):
        return data

    def mended(cell: re.Match[bytes]) -> bytes:
        if not cell[2] and cell.end() < len(data):
            before = data[: cell.start()]
            raise DataError(_UNCLOSED.format(line + before.count(b"\n") + before.count(b"\r")))
        return cell[1].replace(b"\n", b"\r") + (b'"' if cell[2] else b"")

    return parser.quoted.sub(mended, data)


def _separator(lines: list[str], file: File, reading: Reading) -> str:
    """The one that gives the most rows the same number of cells."""
    from dmc_dask.io.arrow import Parser

    if reading.separator:
        separator = _SEPARATORS.get(reading.separator, reading.separator)
        if len(separator) != 1 or separator in '"\r\n':
            raise DataError("--separator is one character, 'tab' or 'space'.")
        return separator
    sample = [line for line in lines[(reading.header or 1) - 1 :] if line.strip()]
    sample = sample[: 1 if reading.by_header else 60]

    def support(separator: str) -> int:
        if 2 * sum(separator in line for line in sample) < min(len(sample), 10):
            return 0
        parser = Parser(separator)
        widths = parser.widths(parser.encode("".join(sample)))
        if 2 * sum(width > 1 for width in widths) <= len(widths):
            return 0
        width, count = usual_width(widths)
        return count * (width > 1)

    best = max("\t;|,", key=support)  # a tie goes against the comma, which may mark decimals
    if support(best):
        return best
    has_numbers = re.search(r"\d\s+[-.\d]", "".join(sample[-1:]))
    return " " if (has_numbers or file.suffix != ".csv") and support(" ") else ","


def _decimal_mark(cells: str, separator: str) -> tuple[str | None, bool]:
    """The comma if some cell proves it, and else None: a point, with no grouping of digits.

    Also whether that is settled. Among semicolons, it takes a number with a mark.
    """

    def found(pattern: str) -> list[str]:
        return re.findall(rf"(?m)^ *[-+]?({pattern})(?:[eE][-+]?\d+)? *$", cells)

    def proof(numbers: list[str]) -> bool:
        return not all(
            re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+|[1-9]\d{0,2},\d{3}", n) for n in numbers
        )

    if "," not in cells and separator != ";":
        return None, True
    points, commas = found(r"\d*\.\d+"), found(r"[\d. \xa0\u202f]*,\d+")
    if proof(commas) and (not points or any("." in number for number in commas)):
        return None if proof(points) else ",", True
    if points and not proof(points) and separator == ";":
        raise DataError(
            "Every point in the numbers stands before three digits, so it may group thousands. "
            "Give the decimal mark: --decimal , or --decimal ."
        )
    return None, separator != ";" or bool(re.search(r"[.,]\d", cells))


@dataclass(frozen=True, repr=False)
class _Text:
    file: File
    reading: Reading
    threads: int
    parser: Any
    layout: Layout
    head: list[Row]
    start: int

    def read(self, chosen: dict[int, bool]) -> Iterator[Batch]:
        parser, width, last = self.parser, len(self.layout.names), None
        numeric = [chosen.get(i) for i in range(width)]
        body = (compress(row.cells, numeric) for row in self.head if row.line >= self.start)
        seen, decimal, settled = set(chain(*body)), self.reading.decimal, True
        if not decimal:
            decimal, settled = _decimal_mark("\n".join(seen), parser.separator)
        # To look for a code that starts as numbers do slows Arrow by a tenth.
        codes = [code for code in MISSING_NUMBER if code in seen or not code.startswith(("-", "."))]
        codes += filter(str.isalpha, self.reading.missing)
        for chunk in self._chunks():
            chunk = self._records(chunk)
            if not chunk.data:
                continue
            as_text = not settled and (b"." in chunk.data or b"," in chunk.data)
            kinds = dict.fromkeys(chosen, False) if as_text else chosen
            parse = partial(parser.columns, width, kinds, codes, decimal)
            if (columns := parse(chunk.data, self.threads)) is None:
                # On one thread, since a row may also have been too long for a thread's share.
                columns = parse(self._evened(chunk), 1)
            if as_text:
                cells = (factorize(c)[0] for c in compress(columns, chosen.values()))
                decimal, settled = _decimal_mark("\n".join(chain(*cells)), parser.separator)
            yield Batch(columns, chunk.lines, decimal)
            last = int(chunk.lines[-1]), chunk.row(len(chunk.lines) - 1)
        if last and re.search(b"(?i)total|sum", last[1]):
            check_last_row(Row(last[0], parser.cells([last[1]])[0]), self.head)

    def _chunks(self) -> Iterator[_Chunk]:
        # Each column of a chunk has a fixed price, so a wide table takes larger ones.
        size = min(max(CHUNK, 4000 * len(self.layout.names)), 4 * MAX_LINE) * min(self.threads, 4)
        with self.file.open_text(self.reading.encoding) as stream:
            for _ in range(self.start - 1):
                stream.readline()
            yield from _chunks(_pieces(stream, size), self.parser, self.start)

    def _records(self, chunk: _Chunk) -> _Chunk:
        """Without the rows that are no records."""
        parser, layout = self.parser, self.layout
        header = parser.encode(parser.separator.join(layout.header)).translate(None, b' "')
        header = header.replace(b"\n", b"\r") if layout.may_recur else b""
        blank = np.diff(chunk.bounds) == 1
        empty, repeated = blank.copy(), np.zeros_like(blank)
        for i in chunk.starting_like(header, parser.padding):
            row = chunk.row(i)
            empty[i] = not row.strip(parser.padding)
            blank[i] = not row.strip(b" \t".replace(parser.mark, b""))
            repeated[i] = not empty[i] and row.translate(None, b' "') == header
        kept = layout.records(chunk.lines, empty, blank, self.reading) & ~repeated
        return chunk if kept.all() else chunk.only(kept)

    def _evened(self, chunk: _Chunk) -> bytes:
        """Rows may differ in their number of empty cells beyond the last column, and no more."""
        width, least, mark = len(self.layout.names), self.layout.least_width, self.parser.mark
        rows, widths = chunk.rows(), self.parser.widths(chunk.data)
        evened = [b"\n"] * len(rows)
        for i in (i for i, row in enumerate(rows) if row.strip(self.parser.padding)):
            row, *spare = rows[i].rsplit(mark, max(widths[i] - width, 0))
            if widths[i] < least or not {cell.strip() for cell in spare} <= {b"", b'""'}:
                raise DataError(
                    f"Line {chunk.lines[i]} has {widths[i]} cell{'s' * (widths[i] > 1)}, but there "
                    f"are {least} columns. Complete or remove the line, quote any cell that holds "
                    "the separator, or check the --separator."
                )
            evened[i] = row + mark * (width - widths[i]) + b"\n"
        return b"".join(evened)
