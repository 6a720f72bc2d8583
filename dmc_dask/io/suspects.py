"""Columns that would spoil a fit: keys, undeclared text, and levels typed in two ways."""

from __future__ import annotations

import re
import shlex
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from dmc_dask.errors import ColumnsError, DataError
from dmc_dask.io.columns import OUTCOME, Columns
from dmc_dask.records.blocks import Block, Table
from dmc_dask.records.cells import MISSING, texts
from dmc_dask.records.schema import Schema, column_key

_INDEX_NAME = re.compile(r"Unnamed: \d+(\.\d+)?|\.\.\.\d+|")
_KEY_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|key|uid|mrn)|id[\W_].*|index|idx|row|no\.?|nr\.?|#"
    r"|(row|record|case|sample|serial|patient|subject)[\W_]?(id|no\.?|nr|num|number))"
    r"|.*[a-z](Id|ID)"
)
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}.*|\d\d?:\d\d.*")
MAX_LISTED = 30
# Fewer whole numbers than this may well be distinct, or in order, by chance.
MIN_RUN, MIN_ORDERED = 10, 50


def refuse_key(name: str, looks: str) -> DataError:
    return DataError(
        f"Column {name!r} {looks}, and would drive the clusters. Name it with --id, leave it "
        "out with --ignore, or cluster on it all the same with --keep."
    )


def refuse_text(found: Mapping[str, Any], columns: Columns) -> DataError:
    """One message for all the undeclared columns of text, given some cells of each."""
    options: dict[str, list[str]] = {"id": [], "ignore": [], "categorical": []}
    names, is_prose = list(found)[:MAX_LISTED], False
    for name in names:
        cells = [cell for cell in texts(found[name]) if cell not in MISSING]
        n_distinct, is_dated = len(set(cells)), all(map(_DATE.fullmatch, cells))
        has_spaces = any(" " in cell for cell in cells)
        if n_distinct <= len(cells) / 3 and not is_dated:
            option = "categorical"
        elif n_distinct == len(found[name]) and not (is_dated or has_spaces):
            option = "ignore" if columns.id or columns.sequence or options["id"] else "id"
        else:
            option, is_prose = "ignore", is_prose or (has_spaces and not is_dated)
        options[option].append(f'"{name}"' if "," in name and option != "id" else name)
    listed = ", ".join(map(repr, names)) + ", ..." * (len(found) > len(names))
    guess = [f"--{o} {shlex.quote(','.join(given))}" for o, given in options.items() if given]
    sentences = [
        f"Columns {listed} hold text." if len(names) > 1 else f"Column {listed} holds text.",
        *(
            f"--{option} names {name!r}, which is no column here. {columns.hint(name)}"
            for name, option in list(columns.absent.items())[:MAX_LISTED]
        ),
    ]
    if {"ignore", OUTCOME}.intersection(columns.absent.values()):
        # The text may be the very column that was to be left out, so no guess is safe.
        sentences.append("If that name is right, declare the text columns, or leave them out.")
        return ColumnsError(" ".join(sentences), tuple(found))
    sentences.append(
        "Declare categories with --categorical (Tabular(categorical=[...]) in Python), name the "
        "records' id with --id, and leave out the rest with --ignore."
    )
    if is_prose and len(found) == len(columns.features):
        sentences.append(
            "To cluster documents, count their words by a vocabulary that all sites share, save "
            "the counts with scipy.sparse.save_npz, and use --family vmf."
        )
    else:
        sentences.append(f"To judge by the first rows, add: {' '.join(guess)}")
    return ColumnsError(" ".join(sentences), tuple(found))


def named_like_key(name: str) -> bool:
    return bool(_KEY_NAME.fullmatch(name))


def check_unnamed(names: Iterable[str], unnamed: Collection[str], kept: Collection[str]) -> None:
    for name in names:
        if name not in kept and (name in unnamed or _INDEX_NAME.fullmatch(name)):
            raise refuse_key(name, "has no heading of its own, like a saved index")


def check_keys(table: Table, kept: Collection[str]) -> None:
    """Judge by a site's first records."""
    whole = (table.values[:20] == np.round(table.values[:20])).all(axis=0)
    for i in np.flatnonzero(whole):
        name = table.schema.numeric[i]
        if name not in kept and _is_key(name, table.values[:, i]):
            raise refuse_key(name, "looks like a row number or key")


def _is_key(name: str, values: np.ndarray) -> bool:
    if (values != np.round(values)).any():
        return False
    n, distinct = len(values), np.unique(values)
    if named_like_key(name):
        return len(distinct) > min(n // 2, MIN_ORDERED)
    if len(distinct) < n or n < MIN_RUN:
        return False
    # Measurements that fill half of their range would tie.
    spread = (distinct[-1] - distinct[0] + 1) / n
    ordered = np.array_equal(values, distinct) or np.array_equal(values[::-1], distinct)
    return bool(spread == 1 or (n >= MIN_ORDERED and (ordered or spread < n / 50 or spread < 2)))


def check_spellings(columns: Mapping[str, Iterable[str]], kept: Collection[str]) -> None:
    for name, levels in columns.items():
        words = _words(levels)
        if name not in kept and len(set(words)) < len(words):
            raise DataError(
                f"Column {name!r} has levels that differ only in case, spacing or a final point. "
                "Spell them alike, or keep them apart with --keep."
            )


def respelled(block: Block, model: Schema, kept: Collection[str]) -> str | None:
    """A complaint if records spell a level otherwise than a model, to which it is then unknown."""
    if not isinstance(block, Table):  # the symbols of a sequence may well differ in case
        return None
    known = {column_key(name): levels for name, levels in model.levels.items()}
    for name, levels in block.schema.levels.items():
        theirs = known.get(column_key(name), ())
        new = _words(set(levels).difference(theirs))
        if new and column_key(name) not in map(column_key, kept) and {*new} & {*_words(theirs)}:
            return (
                f"Column {name!r} has a level that differs from one of the model's only in case, "
                "spacing or a final point, and so counts as unknown."
            )
    return None


def _words(levels: Iterable[str]) -> list[str]:
    """Short codes such as Aa and AA differ on purpose; Male and male hardly do."""
    words = [unicodedata.normalize("NFKC", level).casefold().rstrip(".") for level in levels]
    return [word for word in words if len(word) > 2]
