"""`audit`: what a release holds and reveals, for its site's owner."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dmc_dask.errors import DataError, TooFewRecords
from dmc_dask.io.atomic import Location
from dmc_dask.io.files import find_files
from dmc_dask.io.formats import read_release
from dmc_dask.io.records import read_records
from dmc_dask.io.stamps import is_path
from dmc_dask.kernels.seeds import generator
from dmc_dask.kernels.threads import allowed_threads
from dmc_dask.mixture.fitting import CACHED_CELLS
from dmc_dask.privacy.audit import (
    MAX_TESTED,
    Exposed,
    Membership,
    exposure,
    membership,
    membership_by_refitting,
)
from dmc_dask.privacy.protections import protection_of
from dmc_dask.privacy.release import Release
from dmc_dask.protocol.files import release_json
from dmc_dask.records.reading import Reading
from dmc_dask.records.source import Source


@dataclass(frozen=True)
class Audit:
    """It names records, so it is to stay at the site.

    smallest_group: the records behind the smallest component, as the release states them.
    log_privacy: the mean over the records of log2(1 / p(record)), in bits.
    unit: what p is the probability of. Bits compare only under the same unit.
    most_exposed: the records with the fewest bits, worst first.
    membership: None if the site is too small to test.
    """

    release: Release
    n_records: int
    smallest_group: int
    log_privacy: float
    unit: str
    most_exposed: list[Exposed]
    release_bytes: int
    data_bytes: int
    membership: Membership | None


def audit(
    release: Release | Location,
    records: Any,
    held_out: Any = None,
    *,
    reading: Reading | None = None,
    top: int = 5,
    random_state: int = 0,
) -> Audit:
    """Measure a release, or its file, against the records that it was made from.

    records, held_out: paths, or data in memory. Held-out records come from the same population
        and had no part in the release. Without them, half of the site is released afresh.
    """
    made = release if isinstance(release, Release) else read_release(release)
    model, rng = made.model, generator(random_state, "audited")

    def read(data: Any) -> Source:
        source = read_records(
            data, model.family, reading or Reading(), model.schema, allowed_threads()
        ).cached(CACHED_CELLS)
        if lacking := model.schema.missing_from(next(iter(source.read())).schema):
            raise DataError(f"Column {lacking[0]!r} of the release is not among the records'.")
        return source

    source, test = read(records), None
    found = exposure(model, source, top)
    members, _ = source.sample(MAX_TESTED, rng)
    if held_out is not None:
        test = membership(model, members, read(held_out).sample(MAX_TESTED, rng)[0])
    else:
        with suppress(TooFewRecords):
            test = membership_by_refitting(made, members, random_state)
    return Audit(
        release=made,
        n_records=found.n_records,
        smallest_group=round(model.weights.min() * made.n_records),
        log_privacy=found.log_privacy,
        unit=protection_of(model.family).density_unit(model.schema),
        most_exposed=found.most_exposed,
        release_bytes=len(release_json(made).encode()),
        # Records in memory or in a database count 8 bytes to a cell.
        data_bytes=(_bytes(records) if is_path(records) else 0)
        or 8 * sum(source.map(lambda b: b.n_cells)),
        membership=test,
    )


def _bytes(location: Location) -> int:
    total = 0
    for file in find_files(location):
        if file.fs:
            total += file.fs.du(file.path)
        else:  # a zarr store is a folder
            parts = [Path(file.path), *Path(file.path).rglob("*")]
            total += sum(os.path.getsize(part) for part in parts if part.is_file())
    return total
