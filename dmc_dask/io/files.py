"""The files behind a path, folder, glob or URL, and errors about them that may leave a site."""

from __future__ import annotations

import bz2
import glob
import gzip
import io
import lzma
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from dmc_dask.errors import DataError, DmcError
from dmc_dask.io.atomic import Location, filesystem, is_url
from dmc_dask.records.schema import natural_order

T = TypeVar("T")
_PACKED: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_NOT_DATA = re.compile(r"(?i)^([._]|~\$|(readme|licen[cs]e)(\.txt)?$)|\.(md|names|crc|pdf)$")


@dataclass(frozen=True)
class File:
    """fs: its fsspec file system, unless it is local. member: it is one of a site's several."""

    path: str
    fs: Any = None
    member: bool = False
    stamp: tuple[int, int] | None = None
    zarr: bool = False  # whatever its name

    @cached_property
    def suffix(self) -> str:
        """In lower case, and without that of any compression."""
        if self.zarr:
            return ".zarr"
        name = PurePosixPath(self.path.partition("?")[0] if self.fs else self.path)
        return (name.with_suffix("") if self._packing else name).suffix.lower()

    @property
    def _packing(self) -> Any:
        return _PACKED.get(PurePosixPath(self.path).suffix.lower())

    @contextmanager
    def open(self) -> Iterator[Any]:
        with self.fs.open(self.path, "rb") if self.fs else open(self.path, "rb") as raw:
            yield self._packing.open(raw) if self._packing else raw

    @contextmanager
    def open_text(self, encoding: str | None) -> Iterator[io.TextIOWrapper]:
        with self.open() as raw, io.TextIOWrapper(raw, encoding or "utf-8") as text:
            yield text

    def check_unchanged(self) -> None:
        """A fit and its labels take several passes, which must see the same records."""
        if self.stamp and self.stamp != _stamp(self.path):
            raise DataError("The file changed while it was in use. Run the command again.")

    def safely(self, work: Callable[..., T], *args: Any) -> T:
        """Call work(*args). A library's error may quote a record or the path, so none survives."""
        try:
            return work(*args)
        except MemoryError:
            raise
        except Exception as error:
            message = _describe(error, self.suffix)
        # Raised out here, so that the original is not its context.
        prefix = f"In {PurePosixPath(self.path).name}: " if self.member else ""
        raise DataError(prefix + message)

    def stream(self, items: Iterator[T]) -> Iterator[T]:
        """The items, each produced `safely`."""
        self.safely(self.check_unchanged)
        while (item := self.safely(next, items, None)) is not None:
            yield item
        self.safely(self.check_unchanged)


def read_up_to(stream: Any, limit: int) -> bytes:
    """All of a stream, or else a little over `limit` bytes. read(limit) would reserve that many."""
    return b"".join(islice(iter(partial(stream.read, 1 << 20), b""), (limit >> 20) + 1))


def find_files(location: Location) -> list[File]:
    """One file, or those of a folder or glob in natural order: part2 comes before part10."""
    path = os.fspath(location)
    return File(path).safely(_remote if is_url(path) else _local, path)


def _local(path: str) -> list[File]:
    path = os.path.expanduser(path)
    if not os.path.exists(path) and re.search(r"[*?[]", path):
        found = glob.glob(os.path.abspath(path), recursive=True)
        names = [name for name in found if os.path.isfile(name) or _is_zarr(name, os.path.exists)]
        return _members(names, None, "")
    path = os.path.abspath(path) if path else path
    if os.path.isdir(path) and not _is_zarr(path, os.path.exists):
        return _members([str(p) for p in Path(path).rglob("*") if not p.is_dir()], None, path)
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise DataError("A pipe or device cannot be read more than once. Save it to a file.")
    return [File(path, stamp=_stamp(path), zarr=os.path.isdir(path))]


def _remote(url: str) -> list[File]:
    fs, path = filesystem(url)
    if "file" in fs.protocol:
        return _local(path)
    fs.invalidate_cache()
    if url.startswith("http"):  # a web page would pass for a folder, and a query for a glob
        return [File(path, fs)]
    if fs.isfile(path):
        return [File(path, fs)]
    if _is_zarr(path, fs.exists):
        return [File(path, fs, zarr=True)]
    if re.search(r"[*?[]", path) and not fs.isdir(path):
        return _members([name for name in fs.glob(path) if fs.isfile(name)], fs, "")
    return _members(fs.find(path), fs, path)


def _is_zarr(path: str, exists: Callable[[str], bool]) -> bool:
    return any(exists(f"{path}/{name}") for name in ("zarr.json", ".zarray", ".zgroup"))


def _members(paths: list[str], fs: Any, folder: str) -> list[File]:
    def is_data(path: str) -> bool:
        inner = PurePosixPath(path.removeprefix(folder))
        return not any(map(_NOT_DATA.search, inner.parts if folder else [inner.name]))

    stores = {re.sub(r"(?<=\.zarr)/.*", "", path) for path in paths}
    paths = sorted(filter(is_data, stores), key=lambda path: (natural_order(path), path))
    if not paths:
        raise DataError("There is no data file at that path. Check its spelling.")
    return [File(path, fs, True, None if fs else _stamp(path)) for path in paths]


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _describe(error: Exception, suffix: str) -> str:
    if isinstance(error, DmcError):
        return str(error)
    if isinstance(error, UnicodeError):
        return (
            "The file is not text in the expected encoding (UTF-8 by default). Name its own with "
            "--encoding, such as cp1252 for Western European Windows or utf-16 for Unicode text."
        )
    if isinstance(error, FileNotFoundError):
        return "There is no such file or folder. Check its spelling."
    if isinstance(error, OSError) and error.errno:
        return f"The file cannot be read: {os.strerror(error.errno)}."
    return (
        f"The file cannot be read ({type(error).__name__}). It may be out of reach, damaged, cut "
        f"short, or not the {suffix[:12] or 'text'} file that its name says. Save it again."
    )
