"""Telling whether a site's data has changed, without fetching its records."""

from __future__ import annotations

import hashlib
import os
import posixpath
from contextlib import suppress
from pathlib import Path
from typing import Any

from dmc_dask.errors import DmcError
from dmc_dask.io.extras.sql import rows_digest
from dmc_dask.io.files import File, find_files
from dmc_dask.records.reading import Reading


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def data_stamp(data: Any, reading: Reading) -> str | None:
    """Text that changes whenever the data does; None if nothing can be relied on to."""
    if not is_path(data):
        return None
    files = [*find_files(data), *(find_files(reading.terms) if reading.terms else ())]
    states = [_state(file, reading) for file in files]
    states += filter(None, (reading.table, reading.query))  # They choose among the data.
    return None if None in states else hashlib.sha256(repr(states).encode()).hexdigest()[:32]


def file_hashes(data: Any) -> dict[str, tuple[str, int]]:
    """The SHA-256 and the size of each file of the data, as it is stored. A database has none."""
    found = {}
    for file in find_files(data):
        if file.suffix == ".postgresql":
            continue
        root = Path(file.path)  # A zarr store is a folder.
        local = (str(path) for path in sorted([root, *root.rglob("*")]) if path.is_file())
        for path in file.fs.find(file.path) if file.fs else local:
            with file.fs.open(path, "rb") if file.fs else open(path, "rb") as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()
                # A URL's query may hold a key.
                name = posixpath.relpath(path, posixpath.dirname(file.path)).partition("?")[0]
                found[name if name not in found else path] = digest, stream.tell()
    return found


def _state(file: File, reading: Reading) -> Any:
    if file.suffix == ".postgresql":
        return file.safely(rows_digest, file, reading)
    if file.fs is None:
        root = Path(os.path.abspath(file.path))
        paths = sorted(root.rglob("*")) if root.is_dir() else [root]
        log = Path(f"{root}-wal")  # SQLite's latest changes may be only here.
        paths += [log] if log.exists() and log.stat().st_size else []
        found = [(path, path.stat()) for path in paths]
        # A copy can keep a file's size and modification time, but not its change time.
        return [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in found]
    if "http" in file.fs.protocol:
        return None
    with suppress(OSError, DmcError):
        return [(name, file.fs.ukey(name)) for name in file.fs.find(file.path)]
    return None
