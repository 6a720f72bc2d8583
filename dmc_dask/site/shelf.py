"""Where sites keep their records between the rounds of a run."""

from __future__ import annotations

import threading
import time
import uuid
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

from dmc_dask.privacy.counted import CountedRecords
from dmc_dask.privacy.steps import PrivateRecords

R = TypeVar("R", CountedRecords, PrivateRecords)

MAX_CELLS = 1 << 26  # half a gigabyte for all of a process's sites; further records are streamed
_IDLE_SECONDS = 300
_SHELVES: WeakValueDictionary[str, Shelf] = WeakValueDictionary()
_LOCK = threading.Lock()


class Shelf:
    """Holds one set of records for each site. Losing them costs only the time to read them again.

    It is never copied: in another process it stands for that process's own shelf of the same name,
    which is emptied once it has been idle for some minutes.
    """

    def __init__(self, name: str | None = None) -> None:
        self.name, self.used = name or uuid.uuid4().hex, time.monotonic()
        self._held: dict[str, tuple[Hashable, Any]] = {}
        self._cells = 0
        _SHELVES[self.name] = self

    def take(self, site: str, key: Hashable, read: Callable[[float], R], streams: bool) -> R:
        """The site's records for `key`, or else read(the cells for which there is room).

        streams: whether records for which there is no room take no memory, as a file's do.
        """
        self.used = time.monotonic()
        with _LOCK:
            held = self._held.get(site)
            if held and held[0] == key:
                return cast(R, held[1])
            self._drop(site)
        records = read(MAX_CELLS - self._cells)
        if not (records.kept_cells or streams):
            return records
        with _LOCK:
            self._drop(site)
            self._held[site] = key, records
            self._cells += records.kept_cells
        return records

    def key_of(self, site: str) -> Any:
        held = self._held.get(site)
        return held and held[0]

    def clear(self, site: str) -> None:
        with _LOCK:
            self._drop(site)

    def _drop(self, site: str) -> None:
        if held := self._held.pop(site, None):
            self._cells -= held[1].kept_cells

    def __reduce__(self) -> tuple[Callable[[str], Shelf], tuple[str]]:
        return _named, (self.name,)


def _named(name: str) -> Shelf:
    with _LOCK:
        if (shelf := _SHELVES.get(name)) is None:
            _keep(shelf := Shelf(name))
        return shelf


def _keep(shelf: Shelf) -> None:
    """The timer holds the only lasting reference, so the shelf goes when it is not renewed."""
    if time.monotonic() - shelf.used < _IDLE_SECONDS:
        timer = threading.Timer(_IDLE_SECONDS / 4, _keep, [shelf])
        timer.daemon = True
        timer.start()
