"""A site's privacy budget and what was spent of it, on disk.

It is an SQLite file, whose transactions hold across threads, processes and crashes.
"""

from __future__ import annotations

import hashlib
import math
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dmc_dask.errors import DmcError
from dmc_dask.io.atomic import Location, absolute, is_url

VERSION = 1


class Balance(NamedTuple):
    spent: float
    budget: float


@dataclass(frozen=True)
class Ledger:
    path: Path

    @classmethod
    def within(cls, home: Path) -> Ledger:
        return cls(home / "budget.sqlite")

    @classmethod
    def of_data(cls, data: Location) -> Ledger:
        """The same for every command of this user, whatever the working folder or site name."""
        where = os.fspath(data) if is_url(data) else os.path.realpath(absolute(data))
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
        return cls.within(state / "dmc-dask" / hashlib.sha256(os.fsencode(where)).hexdigest()[:16])

    def charge(self, epsilon: float, delta: float, budget: float | None) -> Balance | None:
        """Spend epsilon or refuse. Without `budget` the last one holds, if there ever was one."""
        if budget is None and not self.path.exists():
            return None
        with self._transaction() as book:
            rows = book.execute("SELECT epsilon, budget FROM charges ORDER BY rowid").fetchall()
            if not (rows or budget):
                return None
            spent, budget = math.fsum(row[0] for row in rows), budget or rows[-1][1]
            if spent + epsilon > budget * (1 + 1e-12):
                raise DmcError(
                    f"The privacy budget of {budget:g} does not cover another epsilon of "
                    f"{epsilon:g}: {spent:g} is spent. Only the site's owner can raise it."
                )
            row = (epsilon, delta, budget)
            book.execute("INSERT INTO charges VALUES (datetime('now'), ?, ?, ?)", row)
        return Balance(spent + epsilon, budget)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self.path, timeout=60, isolation_level=None)) as book:
                book.execute("BEGIN IMMEDIATE")
                version = book.execute("PRAGMA user_version").fetchone()[0]
                if version > VERSION:
                    raise DmcError("The budget's ledger is of a newer version. Upgrade dmc-dask.")
                if not version:
                    book.execute("CREATE TABLE charges (time, epsilon, delta, budget)")
                    book.execute(f"PRAGMA user_version = {VERSION}")
                yield book
                book.execute("COMMIT")
        except sqlite3.Error as error:
            raise DmcError(
                f"The budget's ledger cannot be used ({error}), so nothing is released. "
                "The site's owner must restore its budget.sqlite."
            ) from None
