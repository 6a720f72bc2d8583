"""A site's one record of every request, answer and refusal.

It gives replay, resuming, quotas and the privacy budget. It is an SQLite file, whose transactions
hold across threads, processes and crashes.
"""

from __future__ import annotations

import hashlib
import os
import secrets
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from dmc_dask.errors import DmcError, StorageError
from dmc_dask.io.atomic import Location, absolute, is_url
from dmc_dask.site.migration import OLD_FILES, charged_entries, logged_entries

VERSION = 2
FILE = "ledger.sqlite"


@dataclass(frozen=True)
class Entry:
    """One request and what came of it.

    key: equal for requests that get the same answer. stamp: of the data when it was asked.
    code: a refusal's. repeats: the number of the entry whose answer was given again.
    epsilon, delta: what the answer cost. budget: the owner's total at the time.
    request, answer, private: JSON. The last is for the owner, and has not left.
    """

    time: str
    kind: str
    run: str | None = None
    key: str | None = None
    stamp: str | None = None
    code: str | None = None
    repeats: int | None = None
    epsilon: float | None = None
    delta: float | None = None
    budget: float | None = None
    request: str | None = None
    answer: str | None = None
    private: str | None = None


_COLUMNS = [field.name for field in fields(Entry)]
_NAMES = ", ".join(_COLUMNS)


class Book:
    """A ledger within one transaction. Entries are numbered from 1."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql = connection.execute

    def add(self, entry: Entry) -> None:
        marks = ", ".join("?" * len(_COLUMNS))
        self._sql(f"INSERT INTO entries ({_NAMES}) VALUES ({marks})", [*vars(entry).values()])

    def entries(self) -> Iterator[tuple[int, Entry]]:
        rows = self._sql(f"SELECT number, {_NAMES} FROM entries ORDER BY number")
        return ((number, Entry(*rest)) for number, *rest in rows)

    def answered(self, key: str) -> tuple[int, Entry] | None:
        """The entry that holds the answer to this key, if one does."""
        where = "key = ? AND code IS NULL AND answer IS NOT NULL"
        row = self._sql(f"SELECT number, {_NAMES} FROM entries WHERE {where}", [key]).fetchone()
        return row and (row[0], Entry(*row[1:]))

    def opening(self, run: str) -> tuple[int, str | None]:
        """The number and the stamp of the latest request that opened the run; 0 without one."""
        where = "run = ? AND kind IN ('release', 'join') ORDER BY number DESC"
        row = self._sql(f"SELECT number, stamp FROM entries WHERE {where}", [run]).fetchone()
        return row or (0, None)

    def sums(self, run: str) -> set[str]:
        """The keys of the run's sums. Each is that of its content, its roster and its run."""
        where = "run = ? AND kind = 'sums' AND code IS NULL"
        return {key for (key,) in self._sql(f"SELECT key FROM entries WHERE {where}", [run])}

    def has_summed(self, content: str) -> bool:
        """Whether any run has had a sum of this content."""
        where = "key BETWEEN ? AND ? AND code IS NULL"
        found = self._sql(f"SELECT 1 FROM entries WHERE {where}", [f"{content} ", f"{content}!"])
        return found.fetchone() is not None

    def disclosures(self, further_run: str | None = None) -> int:
        """How many different answers that rest on the records have left.

        A run's sums count as one, and as none if the run has a release of its own.
        further_run: count as if it had new sums.
        """
        where = "kind IN ('release', 'check', 'round', 'labelings', 'sums') AND code IS NULL"
        firsts = self._sql(
            f"SELECT kind, run, min(number) FROM entries WHERE {where} GROUP BY substr(key, 1, 64)"
        ).fetchall()
        single = [run for kind, run, _ in firsts if kind != "sums"]
        runs = {run for _, run, _ in firsts} | ({further_run} if further_run else set())
        return len(single) + len(runs.difference(single))

    def edition(self, shape: str, content: str) -> int:
        """How many other contents of this shape the site had before it first had this one."""
        self._sql("CREATE TABLE IF NOT EXISTS editions (shape, content, UNIQUE (shape, content))")
        self._sql("INSERT OR IGNORE INTO editions VALUES (?, ?)", [shape, content])
        rows = self._sql("SELECT content FROM editions WHERE shape = ? ORDER BY rowid", [shape])
        return [known for (known,) in rows].index(content)

    def losses(self, run: str) -> dict[bytes, float]:
        """The rho of each differentially private sum of the run, by the hash of its request."""
        self._sql("CREATE TABLE IF NOT EXISTS losses (run, request, rho, UNIQUE (run, request))")
        return dict(self._sql("SELECT request, rho FROM losses WHERE run = ?", [run]))

    def add_loss(self, run: str, request: bytes, rho: float) -> None:
        self._sql("INSERT INTO losses VALUES (?, ?, ?)", [run, request, rho])

    def charge_for_sums(self, run: str) -> tuple[float, float] | None:
        """The epsilon and the delta that the run's first sum was charged, for all of them."""
        where = "run = ? AND kind = 'sums' AND epsilon IS NOT NULL"
        row = self._sql(f"SELECT epsilon, delta FROM entries WHERE {where}", [run]).fetchone()
        return row and (row[0], row[1])

    def secret(self) -> bytes:
        """32 random bytes that are made once, and never leave."""
        self._sql("CREATE TABLE IF NOT EXISTS secret (value)")
        if (row := self._sql("SELECT value FROM secret").fetchone()) is None:
            self._sql("INSERT INTO secret VALUES (?)", row := [secrets.token_bytes(32)])
        return bytes(row[0])

    def charges(self) -> list[tuple[str, float, float, float | None]]:
        """The time, epsilon, delta and budget of each answer that cost anything."""
        where = "epsilon IS NOT NULL ORDER BY number"
        return self._sql(
            f"SELECT time, epsilon, delta, budget FROM entries WHERE {where}"
        ).fetchall()


class Ledger:
    """path: None for a ledger in memory, which travels with the caller's own site.

    scratch: it lasts for one run whose caller holds the records, so speed counts for more than
        a copy of each request or surviving a power cut.
    """

    def __init__(self, path: Path | None = None, scratch: bool = False) -> None:
        self.path, self.scratch = path, scratch or path is None
        self._memory: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    @classmethod
    def within(cls, home: Path) -> Ledger:
        return cls(home / FILE)

    @classmethod
    def of_data(cls, data: Location) -> Ledger:
        """The same for every command of this user, whatever the working folder or site name."""
        where = os.fspath(data) if is_url(data) else os.path.realpath(absolute(data))
        state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
        return cls.within(state / "dmc-dask" / hashlib.sha256(os.fsencode(where)).hexdigest()[:16])

    @classmethod
    def existing(cls, place: Path) -> Ledger:
        """That of a home, or of the data at `place`. One of version 1 counts."""
        for ledger in cls.within(place), cls.of_data(place):
            assert ledger.path
            if any(ledger.path.with_name(name).exists() for name in (FILE, *OLD_FILES)):
                return ledger
        raise DmcError(
            f"{place} has no ledger. Name a site's --home, or the file that it released."
        )

    @contextmanager
    def open(self) -> Iterator[Book]:
        try:
            with self._lock, ExitStack() as stack:
                connection = self._connect(stack)
                with connection:  # commits, or rolls back after an error
                    connection.execute("BEGIN IMMEDIATE")
                    self._prepare(connection)
                    self._take_over_charges(connection)
                    yield Book(connection)
        except sqlite3.Error as error:
            raise StorageError(
                f"The ledger {self.path} cannot be used ({error}), so nothing is released. "
                "Free space on its disk, or restore it."
            ) from None

    def _connect(self, stack: ExitStack) -> sqlite3.Connection:
        if self.path is None:
            if self._memory is None:
                self._memory = _connection(":memory:")
                self._memory.execute("PRAGMA page_size = 512")  # Thousands of these may travel.
            return self._memory
        if not self.scratch:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        connection = stack.enter_context(closing(_connection(self.path)))
        connection.execute(f"PRAGMA synchronous = {'OFF' if self.scratch else 'FULL'}")
        return connection

    def _prepare(self, connection: sqlite3.Connection) -> None:
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise DmcError("The ledger is of a newer version. Upgrade dmc-dask.")
        if version:
            return
        connection.execute(f"CREATE TABLE entries (number INTEGER PRIMARY KEY, {_NAMES})")
        connection.execute("CREATE INDEX by_key ON entries (key)")
        connection.execute("CREATE INDEX by_run ON entries (run)")
        connection.execute(f"PRAGMA user_version = {VERSION}")
        if self.path and not self.scratch:
            for values in logged_entries(self.path.parent):
                Book(connection).add(Entry(**values))

    def _take_over_charges(self, connection: sqlite3.Connection) -> None:
        if self.path and not self.scratch and self.path.with_name(OLD_FILES[1]).exists():
            (count,) = connection.execute("SELECT count(*) FROM entries WHERE kind = 'charge'")
            for values in charged_entries(self.path.parent, *count):
                Book(connection).add(Entry(**values))

    def __getstate__(self) -> tuple[Path | None, bool, bytes | None]:
        with self._lock:
            return self.path, self.scratch, self._memory.serialize() if self._memory else None

    def __setstate__(self, state: Any) -> None:
        self.path, self.scratch, content = state
        self._memory, self._lock = None, threading.Lock()
        if content:
            self._memory = _connection(":memory:")
            self._memory.deserialize(content)

    def __del__(self) -> None:
        if self._memory:
            self._memory.close()


def _connection(path: Path | str) -> sqlite3.Connection:
    return sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
