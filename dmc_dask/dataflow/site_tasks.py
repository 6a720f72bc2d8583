"""The tasks that touch records. What they return leaves the site; the rest stays."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from dmc_dask.dataflow.sites import Holding
from dmc_dask.errors import TooFewRecords
from dmc_dask.io.atomic import Location, write_text
from dmc_dask.io.formats import release_json
from dmc_dask.io.labels import Labelled, write_labels
from dmc_dask.io.records import read_records
from dmc_dask.mixture.fitting import CACHED_CELLS
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.source import Source
from dmc_dask.privacy.gate import Withheld
from dmc_dask.privacy.local import Request, answer_round, fit_and_release
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import Release, RoundRelease


@dataclass(frozen=True)
class Answer:
    """A release, or why there is none; and the columns named in options that the site lacks."""

    release: Release | None
    refusal: str = ""
    absent: tuple[str, ...] = ()


def release_task(holding: Holding, request: Request, notes: Path | None) -> Answer:
    """notes: a folder beside the records, for the owner's note of what was withheld."""
    request = replace(request, privacy=request.privacy.at_least(holding.floor))
    absent: tuple[str, ...] = tuple(holding.reading.ignore)
    try:
        records = read_records(
            holding.data, request.family, holding.reading, threads=holding.threads, one_of_many=True
        )
        absent = records.absent
        release, withheld = fit_and_release(holding.name, records.cached(CACHED_CELLS), request)
    except TooFewRecords as error:
        return Answer(None, str(error), absent)
    log_release(holding, release, withheld)
    if notes and not holding.home:
        write_text(
            notes / f"{holding.name}.json", json.dumps(asdict(withheld)) + "\n", replace=True
        )
    return Answer(release, absent=absent)


def round_task(
    holding: Holding, model: Model, policy: Privacy, number: int, seed: int
) -> RoundRelease:
    records, policy = (
        _records_for(model, holding).cached(CACHED_CELLS),
        policy.at_least(holding.floor),
    )
    release, withheld = answer_round(holding.name, records, model, policy, number, seed)
    log_release(holding, release, withheld)
    return release


def label_task(holding: Holding, model: Model, folder: Location) -> str:
    """Write the site's labels, and say where. Their counts have not passed the gate, so stay."""
    store = f"{holding.name}.zarr"
    if holding.home is None:
        target = shown = f"{str(folder).rstrip('/')}/{store}"
    else:  # a remote site writes only where its owner said
        shown = f"labels/{_stamp()}/{store}"
        target = str(holding.home / shown)
    write_labels(target, labelled(model, _records_for(model, holding)))
    return shown


def labelled(model: Model, records: Source) -> Iterator[Labelled]:
    return records.map(lambda block: Labelled(*model.assign(model.prepare(block)), block.ids))


def log_release(holding: Holding, release: Release | RoundRelease, withheld: Withheld) -> None:
    """Keep a copy of all that a remote site releases, before it leaves."""
    if holding.home is None:
        return
    copy = f"releases/{_stamp()}.json"
    write_text(holding.home / copy, release_json(release))
    entry = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "round": getattr(release, "round", 0),
        "file": copy,
        "privacy": asdict(release.privacy),
        "withheld": asdict(withheld),
    }
    with (holding.home / "releases.log").open("a") as log:
        log.write(json.dumps(entry) + "\n")


def _records_for(model: Model, holding: Holding) -> Source:
    return read_records(
        holding.data, model.family, holding.reading, model.schema, holding.threads, one_of_many=True
    )


def _stamp() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(3)}"
