"""A table or query in SQLite or PostgreSQL, streamed and never written to.

A driver's error may quote the address, the query or a cell, so none is passed on.
"""

from __future__ import annotations

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.io.atomic import with_password
from dmc_dask.io.extras import library
from dmc_dask.io.files import File
from dmc_dask.io.grid import Batch, Grid, block_rows
from dmc_dask.records.cells import Factored
from dmc_dask.records.reading import Reading

_TABLES = {
    ".sqlite": "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') "
    "AND name NOT LIKE 'sqlite_%'",
    ".postgresql": "SELECT table_name::text FROM information_schema.tables "
    "WHERE table_schema = ANY(current_schemas(false))",
}
_NAMED = 20  # tables in one message
_PAGE = 512  # SQLite's smallest
SUFFIXES = tuple(_TABLES)
# Without the last two, the rows of a large table come in another order on each pass.
_SETTINGS = (
    "default_transaction_read_only = on",
    "synchronize_seqscans = off",
    "max_parallel_workers_per_gather = 0",
)


def open_sql(file: File, reading: Reading, threads: int) -> Grid:
    with _cursor(file) as cursor:
        source = _source(cursor, file, reading)
        cursor.execute(f"SELECT * FROM {source} LIMIT 0")
        names, types = zip(*(column[:2] for column in cursor.description), strict=True)
    seen: dict[tuple, str] = {}

    def read(chosen: dict[int, bool]) -> Iterator[Batch]:
        selected = (_selected(names[i], types[i], numeric) for i, numeric in chosen.items())
        fetch, digest = _sqlite if file.suffix == ".sqlite" else _postgresql, hashlib.sha256()
        with _cursor(file) as cursor:
            cursor.execute(f"SELECT {', '.join(selected)} FROM {source}")
            for columns in fetch(cursor, list(chosen.values())):
                _absorb(digest, columns)
                yield Batch(columns, decimal=reading.decimal)
        if seen.setdefault(tuple(chosen.items()), digest.hexdigest()) != digest.hexdigest():
            raise DataError(
                "The rows or their order changed while they were in use. Run the command again, "
                "on a snapshot or with ORDER BY in the --query."
            )

    return Grid(names, read)


def rows_digest(file: File, reading: Reading) -> list[Any]:
    """PostgreSQL has no time stamp for a query's result, so the server hashes its rows."""
    with _cursor(file) as cursor:
        source = f"(SELECT * FROM {_source(cursor, file, reading)}) AS each_row"
        total = "sum(hashtextextended(each_row::text, 0))::text"
        cursor.execute(f"SELECT count(*), {total} FROM {source}")
        return cursor.fetchall()


def _absorb(digest: Any, columns: Any) -> None:
    for column in columns:
        for array in (column.cells, column.codes) if isinstance(column, Factored) else [column]:
            digest.update(
                repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            )


@contextmanager
def _cursor(file: File) -> Iterator[Any]:
    local = file.suffix == ".sqlite"
    driver = sqlite3 if local else library("adbc_driver_postgresql.dbapi", "postgres")
    if local and file.fs:
        raise DataError("SQLite cannot be read from a URL. Copy the file to this machine.")
    if local and Path(file.path).stat().st_size % _PAGE:
        raise EOFError  # SQLite would read the rest of its last page as zeros.
    connected = False
    try:
        if local:
            address = f"{Path(file.path).as_uri()}?mode=ro"
            connection = driver.connect(address, uri=True, check_same_thread=False)
        else:
            connection = driver.connect(with_password(file.path), autocommit=True)
        with closing(connection), closing(connection.cursor()) as cursor:
            for setting in () if local else _SETTINGS:
                cursor.execute(f"SET {setting}")
            connected = True
            yield cursor
    except driver.Error as error:
        if local and not isinstance(error, sqlite3.OperationalError | sqlite3.ProgrammingError):
            raise  # The file is damaged.
        if not connected:
            raise DataError(
                "The database is out of reach or refused the connection. Check its address, the "
                "user and the password, which PGPASSWORD or ~/.pgpass can give."
            ) from None
        code = getattr(error, "sqlstate", None) or getattr(error, "sqlite_errorname", "no code")
        raise DataError(
            f"The database refused the --table or --query ({code}). Check it in the database's "
            "own client: it must be one SELECT, on tables that this user may read."
        ) from None


def _source(cursor: Any, file: File, reading: Reading) -> str:
    if reading.query and reading.table:
        raise DataError("Give --table or --query, not both.")
    if reading.query:  # The line end closes any comment.
        return f"({reading.query.strip().rstrip(';')}\n) AS records"
    if reading.table:
        parts = [reading.table] if file.suffix == ".sqlite" else reading.table.split(".", 1)
        return ".".join(map(_quoted, parts))
    cursor.execute(_TABLES[file.suffix])
    if len(tables := cursor.fetchall()) != 1:
        names = sorted(repr(name) for (name,) in tables)
        shown = ", ".join(names[:_NAMED]) + ", ..." * (len(names) > _NAMED)
        found = f"{len(names)} tables: {shown}" if names else "no table"
        raise DataError(f"The database has {found}. Give --table or --query.")
    return _quoted(tables[0][0])


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _selected(name: str, kind: Any, numeric: bool) -> str:
    """PostgreSQL spells out the types that Arrow lacks, such as enums and UUIDs."""
    if kind is None or str(kind).startswith(("int", "float", "double", "bool", "string", "time")):
        return _quoted(name)
    decimal = numeric and getattr(kind, "type_name", "") == "numeric"
    return f"{_quoted(name)}::{'float8' if decimal else 'text'}"


def _sqlite(cursor: Any, numeric: list[bool]) -> Iterator[list[np.ndarray]]:
    """Any cell may have any type."""
    while rows := cursor.fetchmany(block_rows(len(numeric))):
        yield [
            np.array(cells, float if wanted and not {str, bytes} & {*map(type, cells)} else object)
            for cells, wanted in zip(zip(*rows, strict=True), numeric, strict=True)
        ]


def _postgresql(cursor: Any, numeric: list[bool]) -> Iterator[Any]:
    from dmc_dask.io.arrow import columns_of

    return (columns_of(batch, numeric) for batch in cursor.fetch_record_batch() if len(batch))
