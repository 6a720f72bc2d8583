"""The files behind a path, folder, glob or URL, and errors about them that may leave a site."""

from __future__ import annotations

import bz2
import codecs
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
from urllib.parse import unquote

from dmc_dask.errors import ColumnsError, DataError, DmcError
from dmc_dask.io.atomic import Location, filesystem, is_database, is_url, without_password
from dmc_dask.records.schema import natural_order

T = TypeVar("T")
_PACKED: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_NOT_DATA = re.compile(
    r"(?i)^([._]|~\$|(readme|licen[cs]e)(\.txt)?$)|\.(md|names|crc|pdf|sas7bcat)$"
)
_STORES = {"zarr.json": ".zarr", ".zarray": ".zarr", ".zgroup": ".zarr", "_delta_log": ".delta"}
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class File:
    """fs: its fsspec file system, unless it is local. member: it is one of a site's several.

    kind: the suffix that it counts as having, whatever its name.
    partition: the columns and values that its folders name, as in grade=1/.
    """

    path: str
    fs: Any = None
    member: bool = False
    stamp: tuple[int, int] | None = None
    kind: str | None = None
    partition: tuple[tuple[str, str], ...] = ()

    @cached_property
    def suffix(self) -> str:
        """In lower case, and without that of any compression."""
        name = PurePosixPath(self.path.partition("?")[0] if self.fs else self.path)
        return self.kind or (name.with_suffix("") if self._packing else name).suffix.lower()

    @property
    def url(self) -> str:
        return self.fs.unstrip_protocol(self.path) if self.fs else self.path

    @property
    def _packing(self) -> Any:
        return _PACKED.get(PurePosixPath(self.path).suffix.lower())

    @contextmanager
    def open(self) -> Iterator[Any]:
        with self.fs.open(self.path, "rb") if self.fs else open(self.path, "rb") as raw:
            yield self._packing.open(raw) if self._packing else raw

    @contextmanager
    def path_or_stream(self) -> Iterator[Any]:
        """For a library that is faster when it opens a file itself."""
        with self.open() as stream:
            yield stream if self.fs or self._packing else self.path

    @contextmanager
    def open_text(self, encoding: str | None) -> Iterator[io.TextIOWrapper]:
        try:
            name = codecs.lookup(encoding or "utf-8").name
        except LookupError:
            raise DataError("--encoding names no known encoding. Try cp1252 or utf-16.") from None
        name = "utf-8-sig" if name == "utf-8" else name
        with self.open() as raw, io.TextIOWrapper(raw, name) as text:
            yield text

    def check_unchanged(self) -> None:
        """A fit and its labels take several passes, which must see the same records."""
        if self.stamp and self.stamp != _stamp(self.path):
            raise DataError("The file changed while it was in use. Run the command again.")

    def safely(self, work: Callable[..., T], *args: Any) -> T:
        """Call work(*args). A library's error may quote a record or the path, so none survives."""
        try:
            return work(*args)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A panic in a library's Rust code is no Exception.
            message = _describe(error, self.suffix)
            text = error.text if isinstance(error, ColumnsError) else None
        # Raised out here, so that the original is not its context.
        prefix = f"In {PurePosixPath(self.path).name}: " if self.member else ""
        raise DataError(prefix + message) if text is None else ColumnsError(prefix + message, text)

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
    if is_database(path):
        return [File(without_password(path), kind=".postgresql")]
    return File(path).safely(_remote if is_url(path) else _local, path)


def site_name(location: Location) -> str:
    """A file's name without its suffixes; for a glob its folder's, and for a database its own."""
    text = os.fspath(location)
    if is_database(text):
        host_and_name = text.partition("://")[2].rpartition("@")[2].partition("?")[0]
        return unquote(host_and_name.partition("/")[2]) or "database"
    path = Path(text.partition("?")[0] if text.startswith("http") and is_url(text) else text)
    while re.search(r"[*?]", path.name):
        path = path.parent
    stem = Path(path.stem).stem if path.suffix.lower() in _PACKED else path.stem
    return stem or path.resolve().name


def _local(path: str) -> list[File]:
    """Paths are written with / on every system, as those of URLs are."""
    given = os.path.expanduser(path)
    path = _posix(os.path.abspath(given)) if given else given
    if not os.path.exists(path) and re.search(r"[*?[]", given):
        found = map(_posix, glob.glob(path, recursive=True))
        names = [n for n in found if os.path.isfile(n) or _store(n, os.path.exists)]
        return _members({name: os.path.getsize(name) for name in names}, None, path)
    kind = _store(path, os.path.exists)
    if os.path.isdir(path) and not kind:
        files = (p for p in Path(path).rglob("*") if not p.is_dir())
        return _members({_posix(str(p)): p.stat().st_size for p in files}, None, path)
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise DataError("A pipe or device cannot be read more than once. Save it to a file.")
    return [File(path, stamp=_stamp(path), kind=kind)]


def _posix(path: str) -> str:
    return path.replace(os.sep, "/")


def _remote(url: str) -> list[File]:
    fs, path = filesystem(url)
    if url.startswith(("file://", "local://")):
        return _local(path)
    fs.invalidate_cache()
    # A web page would pass for a folder, and a query for a glob.
    if path.startswith(("http://", "https://")) or fs.isfile(path):
        return [File(path, fs)]
    if kind := _store(path, fs.exists):
        return [File(path, fs, kind=kind)]
    pattern = re.search(r"[*?[]", path) and not fs.isdir(path)
    found = (fs.glob if pattern else fs.find)(path, detail=True)
    return _members({n: f["size"] for n, f in found.items() if f["type"] == "file"}, fs, path)


def _store(path: str, exists: Callable[[str], bool]) -> str | None:
    """The kind of a folder that is one table."""
    return next((kind for name, kind in _STORES.items() if exists(f"{path}/{name}")), None)


def _members(sizes: dict[str, int], fs: Any, given: str) -> list[File]:
    """The files of a `given` folder or glob, less the parts of no bytes that Spark may leave."""
    folder = given.rstrip("/") + "/"
    is_folder = all(path.startswith(folder) for path in sizes)
    depth = (folder if is_folder else re.split(r"[*?[]", given)[0]).count("/")
    if any("_delta_log" in path.split("/")[depth:] for path in sizes):
        raise DataError("There is a Delta table within. Give that table's own folder.")

    def is_data(path: str) -> bool:
        return not any(map(_NOT_DATA.search, path.split("/")[depth if is_folder else -1 :]))

    def member(path: str) -> File:
        pairs = (part.split("=", 1) for part in path.split("/")[depth:-1] if "=" in part)
        partition = tuple((unquote(k), unquote(v.replace(_NO_VALUE, ""))) for k, v in pairs)
        kind = None if fs else _store(path, os.path.exists)
        return File(path, fs, True, None if fs else _stamp(path), kind, partition)

    stores = {re.sub(r"(?<=\.zarr)/.*", "", path) for path, size in sizes.items() if size != 0}
    paths = sorted(filter(is_data, stores), key=lambda path: (natural_order(path), path))
    if not paths:
        raise DataError("There is no data file at that path. Check its spelling.")
    return list(map(member, paths))


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _describe(error: BaseException, suffix: str) -> str:
    if isinstance(error, DmcError):
        return str(error)
    if isinstance(error, UnicodeError):
        return (
            "The file is not text in the expected encoding (UTF-8 by default). Name its own with "
            "--encoding, such as cp1252 for Western European Windows or utf-16 for Unicode text. "
            "If it is no text at all, its format is not one that can be read."
        )
    if isinstance(error, MemoryError):
        return "The file asks for more memory than there is. It is too large, or damaged."
    if isinstance(error, FileNotFoundError):
        return "There is no such file or folder. Check its spelling."
    if isinstance(error, OSError) and error.errno:
        return f"The file cannot be read: {os.strerror(error.errno)}."
    return (
        f"The file cannot be read ({type(error).__name__}). It may be out of reach, damaged, cut "
        f"short, or not the {suffix[:12] or 'text'} file that its name says. Save it again."
    )
