"""Columns that would spoil a fit without any error: keys, and levels typed in two ways."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.families.blocks import Table

_INDEX_NAME = re.compile(r"Unnamed: \d+(\.\d+)?|\.\.\.\d+|")
_KEY_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|key|uid|mrn)|id[\W_].*|index|idx|row|no\.?|nr\.?|#"
    r"|(row|record|case|sample|serial|patient|subject)[\W_]?(id|no\.?|nr|num|number))"
    r"|.*[a-z](Id|ID)"
)
# Fewer whole numbers than this may well be distinct, or in order, by chance.
MIN_RUN, MIN_ORDERED = 10, 50


def refuse_key(name: str, looks: str) -> DataError:
    return DataError(
        f"Column {name!r} {looks}, and would drive the clusters. Name it with --id, leave it "
        "out with --ignore, or cluster on it all the same with --keep."
    )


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
    """Short codes such as Aa and AA differ on purpose; Male and male hardly do."""
    for name, levels in columns.items():
        words = [unicodedata.normalize("NFKC", level).casefold().rstrip(".") for level in levels]
        words = [word for word in words if len(word) > 2]
        if name not in kept and len(set(words)) < len(words):
            raise DataError(
                f"Column {name!r} has levels that differ only in case or a final point. "
                "Spell them alike, or keep them apart with --keep."
            )
