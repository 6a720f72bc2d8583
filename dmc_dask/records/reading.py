"""How to read a site's records."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from dmc_dask.errors import DmcError
from dmc_dask.records.declared import Column
from dmc_dask.records.schema import column_key

_LISTS = ("ignore", "names", "missing", "keep", "columns")
_CHOICES = {"decimal": (".", ","), "empty_rows": ("skip", "keep")}


@dataclass(frozen=True)
class Reading:
    """The options that every command shares for reading files and frames.

    id: a column that names each record; it is kept as text beside the labels.
    ignore: columns to leave out.
    sequence, step: the columns that group and order the rows of a long table.
    names: the column names of a file that has no header.
    missing: further spellings of a missing cell: "-999" in any column, or "chol=0" in one.
    columns: if any, the only ones to cluster on, as a study lists them. A file may lack some.
    declared: the columns' types, ranges and levels from a study, to which records are held.
    study: that study's fingerprint.
    by_header: take the separator from the header alone, as differential privacy needs.
    described: those of `ignore` that are left out because they are outcomes.
    layer: the layer or embedding of AnnData to read instead of X.
    table, query: the table or the SELECT statement that gives a database's records.
    terms: a text file that names the columns of a matrix, one to a line.

    The others are needed only when an error asks for them.

    keep: columns to cluster on although they look like row numbers or keys.
    header: the line that holds the column names, counted from 1.
    separator, decimal, encoding: how a text file is written.
    sheet: the sheet of a workbook.
    empty_rows: whether to "skip" a row of empty cells or "keep" it as a record.
    split: what parts the symbols of a sequence held in one cell; "chars" for nothing.
    """

    id: str | None = None
    ignore: tuple[str, ...] = ()
    sequence: str | None = None
    step: str | None = None
    names: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    header: int | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    empty_rows: str | None = None
    split: str | None = None
    columns: tuple[str, ...] = ()
    declared: tuple[Column, ...] = ()
    study: str | None = None
    layer: str | None = None
    by_header: bool = False
    described: tuple[str, ...] = field(default=(), repr=False)
    # These are the owner's secrets or paths, which nothing shows or stores.
    table: str | None = field(default=None, repr=False)
    query: str | None = field(default=None, repr=False)
    terms: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in _LISTS:
            given = getattr(self, name)
            values = [given] if isinstance(given, str | int | float) else given
            object.__setattr__(self, name, () if values is None else tuple(map(str, values)))
        if self.terms is not None and "://" not in str(self.terms):  # Workers have other folders.
            object.__setattr__(self, "terms", os.path.abspath(os.path.expanduser(self.terms)))
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                raise DmcError(f"--{name.replace('_', '-')} is {choices[0]!r} or {choices[1]!r}.")
        if self.header is not None and self.header < 1:
            raise DmcError("--header counts lines from 1. For a file without one, give --names.")


@dataclass(frozen=True)
class ModelReading:
    """The options without which a model would score a table wrongly. Its file holds them.

    missing_by_site: each site's own codes, where the sites did not all give the same ones.
    unrecorded: whether it comes, even in part, from a file of version 1, which held none of this.
    """

    missing: tuple[str, ...] = ()
    sequence: str | None = None
    step: str | None = None
    split: str | None = None
    missing_by_site: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    unrecorded: bool = False

    @classmethod
    def of(cls, reading: Reading, columns: Iterable[str], sequential: bool) -> ModelReading:
        """Codes for other columns than the model's are left out, since they name those columns."""
        keys = {"", *map(column_key, columns)}
        codes = (code for code in reading.missing if column_key(code.rpartition("=")[0]) in keys)
        sequence = (reading.sequence or reading.id) if sequential else None
        return cls(tuple(sorted(set(codes))), sequence, reading.step, reading.split)

    @classmethod
    def of_sites(cls, readings: Mapping[str, ModelReading]) -> ModelReading:
        by_site = {s: readings[s].missing for s in sorted(readings) if not readings[s].unrecorded}
        options = {
            option: next(filter(None, (getattr(readings[name], option) for name in by_site)), None)
            for option in ("sequence", "step", "split")
        }
        return cls(
            missing=tuple(sorted({code for codes in by_site.values() for code in codes})),
            missing_by_site=by_site if len(set(by_site.values())) > 1 else {},
            unrecorded=len(by_site) < len(readings),
            **options,
        )
