"""Models and releases from files, and reading a table as a model's own records were read."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from dmc_dask.errors import DmcError
from dmc_dask.io.atomic import Location, absolute, filesystem, holds, is_url, reaching
from dmc_dask.io.files import read_up_to
from dmc_dask.io.records import has_column
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.release import Release
from dmc_dask.protocol.files import MAX_BYTES, fields_of, parse
from dmc_dask.protocol.validation import as_model, as_release
from dmc_dask.records.reading import ModelReading, Reading
from dmc_dask.records.schema import column_key

T = TypeVar("T")


def read_model(path: Location) -> Model:
    """From its file, or from the folder of its run."""
    file = os.fspath(path)
    if ".json" not in os.path.basename(file) and holds(file, "model.json"):
        file = f"{file.rstrip('/')}/model.json"
    model, version = _read(file, "model", lambda found: (as_model(found), found["version"]))
    run = file.removesuffix("model.json") or "."
    if version == 1 and os.path.basename(file) == "model.json" and holds(run, "summary.json"):
        # Version 1 kept the reading in the run's summary.
        reading = _read(f"{run.rstrip('/')}/summary.json", "summary", _summary_reading)
        kept = ModelReading.of(reading, model.schema.columns, model.family.sequential)
        model = replace(model, reading=kept)
    return model


def read_release(path: Location) -> Release:
    return _read(path, "release", as_release)


def model_options(model: Model, data: Any, given: Reading, site: str = "") -> dict[str, Any]:
    """Those of a model's reading options that apply to a file or frame, and are not `given`."""

    def has(column: str) -> bool:
        if column_key(column) in map(column_key, given.ignore):
            return False
        if isinstance(data, str | os.PathLike):
            return has_column(os.fspath(data), given, column)
        return column_key(column) in (column_key(str(c)) for c in getattr(data, "columns", ()))

    held = model.reading
    options = {
        "missing": not given.missing and held.missing_by_site.get(site, held.missing),
        "sequence": held.sequence and not (given.sequence or given.id) and has(held.sequence),
        "step": held.step and not given.step and has(held.step),
        "split": held.split and not (given.split or given.step) and has(model.schema.columns[0]),
    }
    return {name: getattr(held, name) if v is True else v for name, v in options.items() if v}


def _summary_reading(document: Any) -> Reading:
    try:
        return Reading(**fields_of(document, "run")["settings"]["reading"])
    except (LookupError, TypeError):
        raise DmcError("it lacks the run's reading options") from None


def _read(path: Location, kind: str, build: Callable[[Any], T]) -> T:
    place = absolute(path)  # refuses a password, which the message below would quote
    try:
        fs, inner = filesystem(place) if is_url(place) else (None, place)
        with reaching(place), (fs.open if fs else open)(inner, "rb") as file:
            return build(parse(read_up_to(file, MAX_BYTES)))
    except DmcError as error:
        cause = str(error)
    except OSError as error:
        cause = error.strerror or "it cannot be opened"
    raise DmcError(f"{path} is no usable {kind}: {cause.rstrip('.')}.")
