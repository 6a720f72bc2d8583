"""What one column's cells mean: numbers, levels or text. Frames and files share these rules."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dmc_dask.errors import DataError

MAX_LEVELS = 100_000
MISSING = frozenset(
    ["", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "\\N"]
)
# These can be real levels, but never numbers.
MISSING_NUMBER = MISSING | {"None", "none", "na", "Null", "missing", "-", "--", ".", "\u2013"}
_TRUTH = {"true": "True", "false": "False"}
_DECIMAL = re.compile(r"[-+]?(\d{1,15}\.\d{0,17}|\.\d{1,17}|\d(\.\d+)?[eE][-+]\d\d)")

Where = Callable[[int], str]  # a position in the column -> how a message refers to its row


class NotNumbers(DataError):
    """A column holds no numbers at all, as opposed to a stray word."""


def row_number(position: int) -> str:
    return f"row {position + 1}"


def as_text(value: Any) -> str:
    """A cell as typed, without padding; "" for the missing values of NumPy and pandas."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.replace("\0", "").strip())
    text = str(value)
    if text in ("None", "nan", "<NA>", "NaT"):
        return ""
    return str(value + 0).removesuffix(".0") if isinstance(value, float | np.floating) else text


def level_name(value: Any, decimal: str | None = None) -> str:
    """One spelling per level, so that 1, 1.0 and "1.00" agree across sites; "007" stays."""
    text = as_text(value)
    if _DECIMAL.fullmatch(number := text.replace(decimal or ".", ".")):
        return as_text(float(number) + 0.0)
    return _TRUTH.get(text.lower(), text)


@dataclass(frozen=True, repr=False)
class Factored:
    """The column cells[codes], from a reader that has already found the repeats.

    ordered: the file declares the cells, in this order, as the column's levels.
    """

    cells: np.ndarray
    codes: np.ndarray
    ordered: bool = False

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | np.ndarray) -> Factored:
        return Factored(self.cells, self.codes[rows], self.ordered)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self.cells[self.codes]


def factorize(column: Any) -> tuple[Any, np.ndarray]:
    """The distinct cells, and which of them each cell is."""
    if isinstance(column, Factored):
        present, codes = factorize(column.codes)
        return column.cells[present], codes
    if hasattr(column, "factorize"):
        codes, found = _hashed(column.factorize)
        gaps = codes < 0
        codes[gaps] = len(found)
        return [*found.array, *[None] * bool(gaps.any())], codes
    array = np.asarray(column)
    if array.dtype.kind == "i" and array.size and 0 <= array.min() <= array.max() < array.size:
        present = np.bincount(array) > 0  # several times as fast as sorting
        return np.flatnonzero(present), (np.cumsum(present) - 1)[array]
    if array.dtype.kind in "fiubMm":
        return np.unique(array, return_inverse=True)
    cells = array.tolist()
    index = {cell: i for i, cell in enumerate(_hashed(dict.fromkeys, cells))}
    return list(index), np.fromiter(map(index.__getitem__, cells), np.intp, len(cells))


def _hashed(find_distinct: Callable[..., Any], *args: Any) -> Any:
    with suppress(TypeError):
        return find_distinct(*args)
    raise DataError("A cell holds a list or another container, not a single value.")


def texts(column: Any, spell: Callable[[Any], str | None] = as_text) -> np.ndarray:
    distinct, codes = factorize(column)
    return np.array([spell(cell) for cell in distinct], object)[codes]


def check_levels(name: str, count: int) -> None:
    if count > MAX_LEVELS:
        raise DataError(
            f"Column {name!r} has more than {MAX_LEVELS:,} different values, too many for "
            "categories. Name it with --id, or leave it out with --ignore."
        )


def encode(
    column: Any, spell: Callable[[Any], Hashable], known: dict, check: Callable[[int], None]
) -> np.ndarray:
    """Each cell's number in `known`, which gains the levels that it lacks; -1 if it is missing.

    spell: a cell's level, or None if it is missing.
    check: is told the number of levels as it grows, to refuse too many early.
    """

    def number(cell: Any) -> int:
        if (level := spell(cell)) is None:
            return -1
        if level not in known:
            known[level] = len(known)
            check(len(known))
        return known[level]

    distinct, codes = factorize(column)
    return np.array(list(map(number, distinct)), np.int32)[codes]


def numbers(
    name: str,
    column: Any,
    missing: frozenset[str] = frozenset(),
    decimal: str | None = None,
    where: Where = row_number,
) -> np.ndarray:
    """A column as real numbers, NaN where missing.

    missing: codes beyond the usual ones. Those that are numbers match by value.
    decimal: the decimal mark. Only if it is known may digits be grouped, as in 1,234.
    """
    array = column if isinstance(column, Factored) else np.asarray(column)
    if isinstance(array, Factored) or array.dtype.kind in "OUST":
        array = _parse(name, array, missing, decimal, where)
    elif array.dtype.kind not in "fiub":
        raise NotNumbers(f"Column {name!r} holds {array.dtype}, not real numbers. {_CURES}")
    codes = [code for text in missing if (code := to_number(text, decimal)) is not None]
    if not codes:
        return array
    # In the column's own precision, or -99.9 would miss a float32 cell.
    found = np.isin(array, np.array(codes, array.dtype if array.dtype.kind == "f" else float))
    return np.where(found, np.nan, array)


def to_number(text: str, decimal: str | None = None) -> float | None:
    if decimal:
        group = "[.' \xa0\u202f]" if decimal == "," else "[,' \xa0\u202f]"
        if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+([{decimal}]\d*)?", text):
            text = re.sub(group, "", text)
        if decimal == "," and "." in text:
            return None
        text = text.replace(decimal, ".")
    try:
        return None if "_" in text else float(text.replace("\u2212", "-"))
    except ValueError:
        return None


_CURES = (
    "Declare it with --categorical (Tabular(categorical=[...]) in Python), "
    "name it with --id, or leave it out with --ignore."
)


def _parse(
    name: str, array: Any, missing: frozenset[str], decimal: str | None, where: Where
) -> np.ndarray:
    with suppress(ValueError, TypeError):
        cells = np.asarray(array).tolist()
        if decimal != "," and "_" not in "".join(cells):  # float() reads 1_2 as 12
            return np.fromiter(map(float, cells), float, len(cells))
    distinct, codes = factorize(array)
    absent = {text.lower() for text in MISSING_NUMBER | missing}
    spelled = [as_text(cell).lower() for cell in distinct]
    if set(spelled) - absent <= set(_TRUTH):
        return np.array([np.nan if t in absent else t == "true" for t in spelled], float)[codes]
    values = [
        np.nan if text in absent else to_number(text, decimal if isinstance(cell, str) else None)
        for cell, text in zip(distinct, spelled, strict=True)
    ]
    unread = np.array([value is None for value in values])[codes]
    if not unread.any():
        return np.array(values, float)[codes]
    first = int(unread.argmax())
    place = f"Column {name!r}, {where(first)}"
    if any(to_number(spelled[codes[first]], mark) is not None for mark in ".,"):
        raise DataError(
            f"{place} has a comma, point or space that may group digits or mark decimals. "
            "Give the decimal mark: --decimal , or --decimal ."
        )
    if all(value is None or np.isnan(value) for value in values):
        raise NotNumbers(f"{place} holds text, not a number. {_CURES}")
    raise DataError(
        f"{place} is not a number, though other cells are. Correct it, declare its spelling "
        "with --missing, or give the column to --categorical or --ignore."
    )
