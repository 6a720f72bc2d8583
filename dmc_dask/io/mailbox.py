"""A mailbox: a folder or an fsspec URL that holds envelopes, and is trusted with nothing.

The coordinator writes below requests/SITE/ and each site below answers/SITE/, so a store's
credentials can be limited by prefix.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from dmc_dask.errors import DmcError, StorageError
from dmc_dask.io.atomic import Location, absolute, filesystem, is_url
from dmc_dask.io.files import read_up_to
from dmc_dask.protocol.envelopes import MAX_BYTES, Address, Box, Rejected

T = TypeVar("T")
U = TypeVar("U")
# The least and the most seconds between two looks. A look at a store costs a request.
_PAUSES = {False: (0.01, 0.1), True: (0.1, 3.0)}
_CONNECTIONS = 8


class Mailbox:
    def __init__(self, place: Location) -> None:
        self.place = os.fspath(place).removeprefix("file://")
        self.remote = is_url(self.place)
        self._fs: Any
        self._fs, root = filesystem(self.place) if self.remote else (None, absolute(self.place))
        self._root = root.rstrip("/")

    @property
    def absent(self) -> bool:
        """Only of a folder. A store shows a party just its own prefixes, and none that is empty."""
        return not self.remote and not os.path.lexists(self._root or "/")

    def pause(self, waited: float) -> float:
        """Seconds until the next look. A twentieth of the wait so far hardly lengthens it."""
        least, most = _PAUSES[self.remote]
        return min(max(waited / 20, least), most)

    def each(self, work: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """Side by side where each waits for a network."""
        if not self.remote:
            return list(map(work, items))
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            return list(pool.map(work, items))

    def names(self, box: Box, site: str) -> list[str]:
        """Without hidden files, which are drafts, or were left by a file manager."""
        folder, found = f"{self._root}/{box}/{site}", []
        with self._reaching(f"list {box}/{site}/"), suppress(FileNotFoundError):
            if self._fs:
                self._fs.invalidate_cache()
                found = [p.rpartition("/")[2] for p in self._fs.ls(folder, detail=False)]
            else:
                found = os.listdir(folder)
        return sorted(name for name in found if name and not name.startswith("."))

    def get(self, address: Address) -> bytes | None:
        """None if there is no such file."""
        path = f"{self._root}/{address.path}"
        with self._reaching(f"read {address.path}"), suppress(FileNotFoundError):
            if self._fs:
                self._fs.invalidate_cache()
                facts = self._fs.info(path)
                size, plain = facts["size"] or 0, facts["type"] == "file"
            else:
                size, plain = os.stat(path).st_size, os.path.isfile(path)
            if not plain:  # Opening a pipe would hang.
                raise Rejected("no envelope: it is not an ordinary file")
            if size > MAX_BYTES:
                raise Rejected(f"oversized: it is larger than {MAX_BYTES >> 20} MiB")
            with (self._fs.open if self._fs else open)(path, "rb") as file:
                return read_up_to(file, MAX_BYTES)
        return None

    def put(self, address: Address, envelope: bytes) -> None:
        path = f"{self._root}/{address.path}"
        with self._reaching(f"write {address.path}"):
            if not self._fs:
                replace_file(Path(path), envelope)
                return
            try:
                self._fs.pipe_file(path, envelope)
            except FileNotFoundError:  # Only now, since on S3 `makedirs` creates the bucket.
                self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                self._fs.pipe_file(path, envelope)

    def remove(self, address: Address) -> None:
        with self._reaching(f"remove {address.path}"), suppress(FileNotFoundError):
            (self._fs.rm_file if self._fs else os.unlink)(f"{self._root}/{address.path}")

    @contextmanager
    def _reaching(self, action: str) -> Iterator[None]:
        try:
            yield
        except DmcError:
            raise
        except Exception as error:  # Each store's client has errors of its own.
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            cure = " Check the store's address and credentials." * self.remote
            message = f"Cannot {action} in the mailbox {self.place}: {cause}.{cure}"
            raise StorageError(message) from None


def replace_file(path: Path, content: bytes) -> None:
    """A reader sees all of the content or none. It may not survive a power cut, but is resent."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
