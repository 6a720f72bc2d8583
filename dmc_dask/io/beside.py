"""Columns whose types no family has declared: outcomes, and any table that is only checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from dmc_dask.errors import ColumnsError, DataError
from dmc_dask.families.base import Family
from dmc_dask.families.mixed import Mixed
from dmc_dask.io.records import Records, read_records
from dmc_dask.records.blocks import Table, concatenate
from dmc_dask.records.cells import factorize
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import Schema, column_key


def offers(reading: Reading, column: str) -> bool:
    """Whether an owner's reading leaves a column open to requests. A study lists all that are."""
    key, declared = column_key(column), {column_key(each.name) for each in reading.declared}
    if key in declared:
        return True
    closed = (*reading.ignore, reading.id, reading.sequence, reading.step)
    listed = not reading.columns or key in map(column_key, reading.columns)
    return listed and key not in map(column_key, filter(None, closed))


def read_as_found(data: Any, family: Family, reading: Reading, threads: int = 1) -> Records:
    """As `read_records` for one of many sites, but a table's columns of text are categories."""
    try:
        records = read_records(data, family, reading, threads=threads, one_of_many=True)
        next(iter(records.read()), None)
        return records
    except ColumnsError as error:
        if not error.text or family.sequential or family.allows_sparse:
            raise
        family = Mixed([*getattr(family, "categorical", ()), *error.text])
    return read_records(data, family, reading, threads=threads, one_of_many=True)


def read_beside(
    data: Any, reading: Reading, names: Sequence[str], n_records: int, sequences: np.ndarray | None
) -> Table:
    """Those of the named columns that the reading offers, with a row for each record.

    sequences: their ids, if the records are sequences. Each takes its first row's cells.
    """
    offered = tuple(name for name in names if offers(reading, name))
    keys = set(map(column_key, offered))
    nothing = Table.of_values(np.empty((n_records, 0)), Schema(()))
    if not offered:
        return nothing
    codes = [
        f"{c.name}={code}"
        for c in reading.declared
        if column_key(c.name) in keys
        for code in c.missing
    ]
    categories = [c.name for c in reading.declared if c.levels and column_key(c.name) in keys]
    own = replace(
        reading,
        columns=offered,
        ignore=(),
        missing=(*reading.missing, *codes),
        id=reading.id if sequences is None else reading.sequence or reading.id,
        sequence=None,
        step=None,
        split=None,
    )
    try:
        table = concatenate(list(read_as_found(data, Mixed(categories), own).read()))
    except ColumnsError as error:
        if error.text:
            raise
        return nothing
    assert isinstance(table, Table)
    table = _filled(table)
    if sequences is not None and table.ids is not None:
        ids, first = np.unique(table.ids, return_index=True)
        table = table[first[np.searchsorted(ids, sequences)]]
    if len(table) != n_records:
        raise DataError("The outcomes must have one row for each record. Give --id or --sequence.")
    return table


def _filled(table: Table) -> Table:
    """An outcome is often entered at one visit, so a person's only value stands for their gaps."""
    cells, low, high = _by_person(table)
    cells, d = np.where(low == high, low, cells), table.values.shape[1]
    codes = np.nan_to_num(cells[:, d:], nan=-1).astype(np.int32)
    return replace(table, values=np.ascontiguousarray(cells[:, :d]), codes=codes)


def varying(table: Table) -> list[str]:
    """The columns in which some person has different values."""
    names, (_, low, high) = (*table.schema.numeric, *table.schema.categorical), _by_person(table)
    return list(compress(names, np.ravel((low < high).any(axis=0))))


def _by_person(table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each cell as a number, and the least and the greatest of its column under its row's id."""
    cells = np.hstack([table.values, np.where(table.codes < 0, np.nan, table.codes)])
    n = len(table)
    if table.ids is None or len(set(table.ids.tolist())) == n:
        return cells, cells, cells
    people = np.where(table.ids == "", n + np.arange(n), factorize(table.ids)[1])
    low, high = np.full((2, 2 * n, cells.shape[1]), np.nan)
    np.fmin.at(low, people, cells)
    np.fmax.at(high, people, cells)
    return cells, low[people], high[people]
