"""The one way out of a site: fit, gate, charge the budget and log, under the owner's policy.

`dmc release` and a worker's tasks both come through here.
"""

from __future__ import annotations

import hashlib
import json
import secrets
import threading
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from dmc_dask.dataflow.sites import Holding, is_path
from dmc_dask.errors import DmcError
from dmc_dask.families.base import Family
from dmc_dask.io.atomic import append_line, write_text
from dmc_dask.io.formats import release_json
from dmc_dask.io.ledger import Balance, Ledger
from dmc_dask.io.records import Records, read_records
from dmc_dask.io.suspects import named_like_key
from dmc_dask.mixture.fitting import CACHED_CELLS
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.gate import Withheld
from dmc_dask.privacy.local import Request, answer_round, fit_and_release
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import Release, RoundRelease
from dmc_dask.records.schema import Schema, column_key
from dmc_dask.records.source import Source

_LOGGING = threading.Lock()


class Released(NamedTuple):
    """Only `release` may leave the site."""

    release: Release
    withheld: Withheld
    balance: Balance | None


def held_records(holding: Holding, family: Family, schema: Schema | None = None) -> Records:
    records = read_records(
        holding.data, family, holding.reading, schema, holding.threads, one_of_many=True
    )
    # Under another spelling or separator, such a column would be released after all.
    if set(holding.own_reading.ignore) & set(records.absent):
        raise DmcError(
            "A column that the site's owner ignores is not in the file as it is read. "
            "Check the worker's --ignore, and the reading options of this run."
        )
    return records


def release_first(holding: Holding, records: Source, request: Request) -> Released:
    request = replace(request, privacy=request.privacy.at_least(holding.floor))
    release, withheld = fit_and_release(holding.name, records.cached(CACHED_CELLS), request)
    return Released(release, withheld, _let_out(holding, release, withheld))


def release_further(
    holding: Holding, model: Model, policy: Privacy, number: int, seed: int
) -> RoundRelease:
    records = held_records(holding, model.family, model.schema).cached(CACHED_CELLS)
    policy = policy.at_least(holding.floor)
    release, withheld = answer_round(holding.name, records, model, policy, number, seed)
    _let_out(holding, release, withheld)
    return release


def check_labels_may_leave(holding: Holding) -> None:
    """`dmc ensemble` takes each record's id and labels, and the ids leave as they are written."""
    floor, own = holding.floor, holding.own_reading
    if floor is None or not (floor.gated or floor.epsilon):
        return
    if floor.epsilon or floor.min_bits is not None:
        raise DmcError("Its owner's --epsilon or --min-bits lets no record's labels leave.")
    key = holding.reading.sequence or holding.reading.id
    if key is None or key in (own.sequence, own.id):
        return
    if own.id or column_key(key) in map(column_key, own.ignore) or not named_like_key(key):
        raise DmcError(
            f"Column {key!r} would leave the site as it is, so its owner must name it as the "
            "--id of `dmc worker`."
        )


def stamp() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(3)}"


def _let_out(
    holding: Holding, release: Release | RoundRelease, withheld: Withheld
) -> Balance | None:
    """Charge for a release and keep a copy, before it leaves."""
    if holding.home is None:
        return _charge(holding, release.privacy)
    text, log = release_json(release), holding.home / "releases.log"
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "round": getattr(release, "round", 0),
        "file": f"releases/{stamp()}.json",
        "sha256": hashlib.sha256(text.encode()).hexdigest(),
        "privacy": asdict(release.privacy),
        "withheld": asdict(withheld),
    }
    with _LOGGING:
        _check_limits(holding, log, entry)
        balance = _charge(holding, release.privacy)
        write_text(holding.home / str(entry["file"]), text)
        append_line(log, json.dumps(entry))
    return balance


def _check_limits(holding: Holding, log: Path, entry: dict[str, Any]) -> None:
    """Counted from the log, since a coordinator can number its requests as it likes.

    A release that repeats an earlier one byte for byte tells nothing new, and is free.
    """
    if holding.floor is None:
        return
    releases, rounds = set(), set[str]()
    for earlier in (e for e in [*_entries(log), entry] if "sha256" in e):  # not the labelings
        releases.add(earlier["sha256"])
        rounds = rounds | {earlier["sha256"]} if earlier["round"] else set()
    if len(rounds) > holding.floor.max_rounds:
        raise holding.floor.too_many_rounds()
    if holding.floor.gated and len(releases) > holding.max_releases:
        raise DmcError(
            f"It has made the {holding.max_releases} different releases that its owner allows, "
            "as many would average their noise away. The owner can raise --max-releases."
        )


def _entries(log: Path) -> list[dict[str, Any]]:
    if not log.exists():
        return []
    try:
        return [json.loads(line) for line in log.read_text(encoding="utf-8").splitlines()]
    except ValueError:
        raise DmcError("Its releases.log is damaged. The owner must mend it.") from None


def _charge(holding: Holding, policy: Privacy) -> Balance | None:
    if not (policy.epsilon and policy.delta):
        return None
    if not is_path(holding.data):
        if policy.budget:
            raise DmcError("A budget is kept for a site's file. Give the site as a path.")
        return None
    ledger = holding.ledger or Ledger.of_data(holding.data)
    return ledger.charge(policy.epsilon, policy.delta, policy.budget)
