"""SAS, SPSS, Stata and R files, with their value labels and declared missing values."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.io.arrays import open_in_memory
from dmc_dask.io.columns import Columns
from dmc_dask.io.extras import library
from dmc_dask.io.files import File
from dmc_dask.io.grid import Batch, Grid
from dmc_dask.records.cells import Factored, level_name
from dmc_dask.records.declared import declarations
from dmc_dask.records.reading import Reading

READERS = {".sas7bdat": "sas7bdat", ".xpt": "xport", ".sav": "sav", ".zsav": "sav", ".dta": "dta"}
_MOST_PACKED = 1000  # rows per byte; zlib, which .zsav uses, packs no tighter
_XPORT_RECORD = 80
_Labels = Mapping[Any, str]


def open_readstat(file: File, reading: Reading, threads: int) -> Grid:
    pyreadstat = library("pyreadstat", "stats")

    def load(**options: Any) -> Any:
        read = getattr(pyreadstat, f"read_{READERS[file.suffix]}")
        try:
            with file.path_or_stream() as source:
                return read(source, encoding=reading.encoding, **options)
        except pyreadstat.ReadstatError as error:
            raise UnicodeError if "encoding" in str(error) else error from None

    meta = load(metadataonly=True)[1]
    with file.open() as stream:
        size = stream.seek(0, io.SEEK_END)
    # The library reserves room for the rows that a header claims, and a transport file that is
    # cut short just has fewer.
    claimed = (meta.number_rows or 0) * (1 if file.suffix == ".zsav" else _MOST_PACKED)
    if claimed > size * _MOST_PACKED or (file.suffix == ".xpt" and size % _XPORT_RECORD):
        raise EOFError
    labels = dict(meta.variable_value_labels)
    if file.suffix == ".sas7bdat" and (catalog := _catalog(file)):
        formats = pyreadstat.read_sas7bcat(catalog, encoding=reading.encoding)[1].value_labels
        labels = {
            name: formats[own] for name, own in meta.variable_to_label.items() if own in formats
        }
    return _grid(meta.column_names, lambda names: load(usecols=names)[0], labels, reading)


def _catalog(file: File) -> Path | None:
    """SAS keeps value labels in a file of their own."""
    path = Path(file.path)
    beside = [] if file.fs else [path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")]
    return next(filter(Path.exists, beside), None)


def open_rds(file: File, reading: Reading, threads: int) -> Grid:
    import pandas as pd

    rdata = library("rdata", "stats")
    labelled: list[tuple[Any, _Labels]] = []
    labels: dict[str, _Labels] = {}

    def haven(values: Any, attributes: Any) -> Any:
        """A column that R's haven package brought from SPSS, Stata or SAS."""
        cells = pd.Series(values)
        low, high = attributes.get("na_range", (None, None))
        gaps = cells.isin(attributes.get("na_values", ())) | (
            low is not None and cells.between(low, high)
        )
        codes = attributes.get("labels")
        names = (
            {}
            if codes is None
            else dict(zip(codes.values, codes[codes.dims[0]].values, strict=True))
        )
        labelled.append((cells := cells.mask(gaps).to_numpy(), names))
        return cells

    def frame(columns: Any, attributes: Any) -> Any:
        labels.update({n: own for n, c in columns.items() for cells, own in labelled if c is cells})
        return rdata.conversion.dataframe_constructor(columns, attributes)

    classes = {
        **rdata.conversion.DEFAULT_CLASS_MAP,
        "data.frame": frame,
        "haven_labelled": haven,
        "Date": lambda days, _: pd.to_datetime(days, unit="D"),
        "POSIXct": lambda seconds, _: pd.to_datetime(seconds, unit="s"),
    }
    with file.open() as stream, warnings.catch_warnings(action="ignore"):  # of tibbles and the like
        parsed = rdata.parser.parse_data(stream.read(), extension=".rds")
        found = rdata.conversion.convert(
            parsed, classes, default_encoding=reading.encoding or "utf-8"
        )
    if getattr(found, "ndim", 0) != 2:
        raise DataError("The R object is no data frame or matrix. Save one with saveRDS.")
    if isinstance(found, np.ndarray):
        return open_in_memory(found, reading)
    table = found.to_pandas() if hasattr(found, "to_pandas") else found  # a matrix with names
    table = table.rename(columns=str)
    spare = frozenset() if "row.names" in table else frozenset(["row.names"])
    table = table.assign(**dict.fromkeys(spare, table.index))
    return replace(_grid(list(table), lambda _: table, labels, reading), spare=spare)


def _grid(names: list[str], load: Any, labels: Mapping[str, _Labels], reading: Reading) -> Grid:
    """A labelled column gives its labels as a category, and else its codes."""

    def read(chosen: dict[int, bool]) -> Iterator[Batch]:
        table, columns = load([names[i] for i in chosen]), Columns(names, reading)

        def column(name: str, numeric: bool) -> Any:
            if (
                numeric
                or name not in labels
                or name in (columns.id, columns.sequence, columns.step)
            ):
                return factor(table[name])
            (declared,) = declarations(reading.declared, [name])
            kept = columns.missing.get(name, frozenset()).union(declared.levels if declared else ())
            return _labelled(table[name], labels[name], kept)

        yield Batch([column(names[i], numeric) for i, numeric in chosen.items()])

    return Grid(names, read)


def factor(column: Any) -> Any:
    """A column of a frame, with the order of its categories if it has any."""
    if not hasattr(column, "cat"):
        if column.dtype.kind in "fiub" and column.hasnans:  # R's NA is a NaN that NumPy warns of.
            return np.where(column.isna(), np.nan, column.to_numpy(float, na_value=np.nan))
        return column.to_numpy()
    used = column.cat.remove_unused_categories().cat
    cells = np.array([*used.categories, ""], object)
    return Factored(cells, used.codes.to_numpy(int) % len(cells), ordered=True)


def _labelled(column: Any, labels: _Labels, kept: frozenset[str]) -> Factored:
    """In the order of the codes. kept: those that --missing or a study names, and that stay."""
    coded, named = factor(column.astype("category")), set(map(level_name, kept))
    cells = [code if level_name(code) in named else labels.get(code, code) for code in coded.cells]
    return replace(coded, cells=np.array(cells, object))
