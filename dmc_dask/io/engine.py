"""DuckDB, set up so that it downloads nothing, writes nothing and keeps no records."""

from __future__ import annotations

import io
import threading
from functools import cache
from typing import Any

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
    # The first buffer that DuckDB reads makes it register a file system, which threads would race.
    database.read_csv(io.BytesIO(b""), auto_detect=False, columns={"c": "DOUBLE"})
    return database
