"""What a ledger's answers were about, for the owner's audit."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from dmc_dask.records.schema import column_key
from dmc_dask.site.ledger import Entry


class Disclosed(NamedTuple):
    """As in `LedgerAudit`. threshold: the lowest `min_records` of any sum."""

    answers: Counter[str]
    summarised: dict[str, list[str]]
    summed: list[str]
    studies: list[str]
    threshold: int | None

    @classmethod
    def of(cls, answered: Iterable[Entry]) -> Disclosed:
        answers, thresholds, summed, studies = Counter[str](), [], set[str](), set[str]()
        summarised: dict[str, set[str]] = {}
        for entry in answered:
            asked, said = (json.loads(text or "{}") for text in (entry.request, entry.answer))
            joined = entry.kind == "release" and said.get("release", said) is None
            answers["join" if joined else entry.kind] += 1
            studies.add(asked.get("columns", {}).get("study") or "")
            for column in (said.get("introduction") or said).get("summary", ()):
                levels = (level for level, _ in column["levels"])
                summarised.setdefault(column["name"], set()).update(levels)
            if roster := asked.get("roster"):
                thresholds.append(roster["min_records"])
                named = {*asked["columns"]["outcomes"]}.union(*map(_columns, asked["queries"]))
                kept = set(map(column_key, json.loads(entry.private or "{}").get("kept_back", ())))
                summed.update(name for name in named if column_key(name) not in kept)
        del answers["charge"]
        shown = {name: sorted(levels) for name, levels in summarised.items()}
        threshold = min(thresholds, default=None)
        return cls(answers, shown, sorted(summed), sorted(studies - {""}), threshold)


def _columns(query: dict[str, Any]) -> list[str]:
    """Those of its model, or of its census."""
    query = query.get("of", query)
    columns = (query.get("model") or query.get("columns") or query["models"][0])["columns"]
    return [f"{columns:,} unnamed columns"] if isinstance(columns, int) else list(columns)
