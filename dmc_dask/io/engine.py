"""DuckDB, set up so that it downloads nothing, writes nothing and keeps no records."""

from __future__ import annotations

import io
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

BUFFER = 1 << 23
_LOCK = threading.Lock()


def connect(threads: int) -> Any:
    import duckdb

    return duckdb.connect(
        config={
            "threads": threads,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "enable_external_file_cache": False,
            "python_enable_replacements": False,
            "temp_directory": "",
        }
    )


def cursor(threads: int) -> Any:
    """A connection to a shared database, since opening one costs more than a small file."""
    with _LOCK:
        return _shared(threads).cursor()


@cache
def _shared(threads: int) -> Any:
    database = connect(threads)
    # Or each thread would hold whole row groups, and more ahead of them.
    database.execute("set global disable_parquet_prefetching = true")
    # The first buffer that DuckDB reads makes it register a file system, which threads would race.
    database.read_csv(io.BytesIO(b""), auto_detect=False, columns={"c": "DOUBLE"})
    return database


def parse_csv(
    data: bytes,
    separator: str,
    width: int,
    chosen: dict[int, bool],
    missing: Iterable[str],
    decimal: str | None,
    threads: int,
) -> list[np.ndarray] | None:
    """The columns {position: whether it is numeric} as floats or text; None if DuckDB objects.

    Its own options for missing cells would also blank an id such as NA, so they are not used.
    """
    import duckdb

    codes = ", ".join("'" + code.replace("'", "''") + "'" for code in missing)
    # A point among decimal commas may group digits, which is not for DuckDB to decide.
    number = "replace(replace({0}, '.', 'x'), ',', '.')" if decimal == "," else "{0}"
    spelled = f"coalesce(try_cast({number} as double), "
    spelled += f"(case when trim({{0}}) in ({codes}) then 'nan' else {number} end)::double, 'nan')"
    attempts = [("DOUBLE", "{0}"), ("VARCHAR", spelled)]
    for kind, value in attempts[decimal == "," :]:
        select = (
            (value if numeric else "coalesce({0}, '')").format(f"c{i}") + f" as c{i}"
            for i, numeric in chosen.items()
        )
        with suppress(duckdb.Error), cursor(threads) as database:
            table = database.read_csv(
                io.BytesIO(data),
                auto_detect=False,
                header=False,
                sep=separator,
                quotechar='"',
                escapechar='"',
                columns={f"c{i}": kind if chosen.get(i) else "VARCHAR" for i in range(width)},
                buffer_size=BUFFER,
                max_line_size=BUFFER // 2,
            )
            columns = table.select(", ".join(select)).fetchnumpy().values()
            return [np.ma.filled(column, np.nan) for column in columns]
    return None
