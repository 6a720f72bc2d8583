"""The tasks that touch records. What they return leaves the site; the rest stays."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

from dmc_dask.dataflow.owner import held_records, release_first
from dmc_dask.dataflow.sites import Holding, site_log
from dmc_dask.errors import TooFewRecords
from dmc_dask.io.atomic import Location, write_text
from dmc_dask.io.labels import Labelled, write_labels
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.local import Request
from dmc_dask.privacy.release import Release, check_site_name
from dmc_dask.records.source import Source

_LABELLING = threading.Lock()  # so that a killed client's task cannot overtake its successor's


@dataclass(frozen=True)
class Answer:
    """A release, or why there is none; and the columns named in options that the site lacks."""

    release: Release | None
    refusal: str = ""
    absent: tuple[str, ...] = ()


def release_task(holding: Holding, request: Request, notes: Path | None) -> Answer:
    """notes: a folder beside the records, for the owner's note of what was withheld."""
    absent: tuple[str, ...] = tuple(holding.reading.ignore)
    try:
        records = held_records(holding, request.family)
        absent = records.absent
        release, withheld, _ = release_first(holding, records, request)
    except TooFewRecords as error:
        return Answer(None, str(error), absent)
    if notes and not holding.home:
        write_text(
            notes / f"{holding.name}.json", json.dumps(asdict(withheld)) + "\n", replace=True
        )
    site_log.info("Released a model of %s records.", release.n_records)
    return Answer(release, absent=absent)


def label_task(holding: Holding, model: Model, folder: Location, run: str, replace: bool) -> str:
    """Write the site's labels, and say where. Their counts have not passed the gate, so stay.

    run: an id, which names the folder at a remote site.
    """
    store = f"{holding.name}.zarr"
    if holding.home is None:
        target = shown = f"{str(folder).rstrip('/')}/{store}"
    else:  # a remote site writes only where its owner said
        shown = f"labels/{check_site_name(run)}/{store}"
        target = str(holding.home / shown)
    records = held_records(holding, model.family, model.schema)
    with _LABELLING if holding.home else nullcontext():
        write_labels(target, labelled(model, records), replace=replace)
    site_log.info("Wrote %s", shown)
    return shown


def labelled(model: Model, records: Source) -> Iterator[Labelled]:
    return records.map(lambda block: Labelled(*model.assign(model.prepare(block)), block.ids))
