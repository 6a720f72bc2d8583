"""A new ledger takes over the budget and the log that format version 1 kept in its folder.

The old files are only read. If one is damaged no ledger is begun, so nothing spent is forgotten.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from dmc_dask.errors import DmcError

OLD_FILES = _LOG, _BUDGET = "releases.log", "budget.sqlite"


def logged_entries(home: Path) -> Iterator[dict[str, Any]]:
    if (log := home / _LOG).exists():
        try:
            lines = log.read_text(encoding="utf-8").splitlines()
            yield from (_logged(home, json.loads(line)) for line in lines)
        except (ValueError, LookupError, TypeError):
            raise DmcError(
                f"{log} is damaged. Mend it, so that the ledger can take it over."
            ) from None


def charged_entries(home: Path, taken_over: int) -> Iterator[dict[str, Any]]:
    """Those after the first `taken_over`, since an older install may still be charging."""
    if (budget := home / _BUDGET).exists():
        for time, epsilon, delta, total in _charges(budget)[taken_over:]:
            charge = {"epsilon": epsilon, "delta": delta, "budget": total}
            yield {"time": f"{time.replace(' ', 'T')}+00:00", "kind": "charge", **charge}


def _charges(budget: Path) -> list[Any]:
    try:
        with closing(sqlite3.connect(budget)) as old:
            # A first charge that was refused left a file without a table.
            begun = old.execute("PRAGMA user_version").fetchone()[0]
            return old.execute("SELECT * FROM charges").fetchall() if begun else []
    except sqlite3.Error:
        raise DmcError(f"{budget} is damaged, so nothing is released. Restore it.") from None


def _logged(home: Path, line: dict[str, Any]) -> dict[str, Any]:
    private = {"withheld": line.get("withheld", {}), "notes": [f"Logged as {json.dumps(line)}"]}
    entry = {"time": line["time"], "private": json.dumps(private)}
    if "labelings" in line:
        return entry | {"kind": "labelings"}
    copy = home / line["file"]
    return entry | {
        "kind": "round" if line["round"] else "release",
        "key": line["sha256"],
        "answer": copy.read_text(encoding="utf-8") if copy.exists() else None,
    }
