"""Models and releases as JSON files. Only reading one loads pydantic, to validate it."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from pydantic_core import from_json, to_json

from dmc_dask.errors import DmcError
from dmc_dask.families.arrays import Arrays
from dmc_dask.families.base import Family
from dmc_dask.io.atomic import Location, absolute, filesystem, holds, is_url, reaching
from dmc_dask.io.files import read_up_to
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.release import Release, RoundRelease
from dmc_dask.records.reading import Reading

VERSION = 1
MAX_BYTES = 256 << 20

T = TypeVar("T")
_TEXTS: WeakKeyDictionary[Release | RoundRelease, str] = WeakKeyDictionary()


def model_json(model: Model) -> str:
    return _layout({"format": "dmc-model", "version": VERSION, **_mixture_fields(model)})


def release_json(release: Release | RoundRelease) -> str:
    """Made once, since a release is measured, logged and saved."""
    if release not in _TEXTS:
        _TEXTS[release] = _layout(_release_fields(release))
    return _TEXTS[release]


def _release_fields(release: Release | RoundRelease) -> dict[str, Any]:
    head = {"version": VERSION, "site": release.site, "privacy": asdict(release.privacy)}
    if isinstance(release, RoundRelease):
        body = {"counts": release.counts.tolist(), "statistics": _array_fields(release.statistics)}
        return {"format": "dmc-round", **head, "round": release.round, **body}
    head |= {"records": release.n_records, "log_privacy_bits": release.log_privacy}
    head["asked"] = dict(zip(("clusters", "components"), release.asked, strict=True))
    return {"format": "dmc-release", **head, **_mixture_fields(release.model)}


def read_model(path: Location) -> Model:
    """From its file, or from the folder of its run."""
    from dmc_dask.protocol.validation import as_model

    return _read(_model_file(path), "model", as_model)


def run_reading(path: Location) -> Reading:
    """The reading options of the run to which a model belongs; none if the model stands alone."""
    file = _model_file(path)
    if os.path.basename(file) == "model.json":
        with suppress(DmcError, OSError, LookupError, TypeError):
            summary = _document(absolute(file.removesuffix("model.json") + "summary.json"), "run")
            return Reading(**summary["settings"]["reading"])
    return Reading()


def _model_file(path: Location) -> str:
    path = os.fspath(path)
    is_run = ".json" not in os.path.basename(path) and holds(path, "model.json")
    return f"{path.rstrip('/')}/model.json" if is_run else path


def read_release(path: Location) -> Release:
    from dmc_dask.protocol.validation import as_release

    return _read(path, "release", as_release)


def read_round(path: Location, family: Family) -> RoundRelease:
    from dmc_dask.protocol.validation import as_round

    return as_round(_document(path, "round"), family)


def family_fields(family: Family) -> dict[str, Any]:
    return {"name": family.name, **asdict(family)}


def _mixture_fields(model: Model) -> dict[str, Any]:
    schema = model.schema
    return {
        "family": family_fields(model.family),
        "named": schema.named,
        "columns": schema.columns if schema.named else len(schema.columns),
        "levels": dict(schema.levels),
        "weights": model.weights.tolist(),
        "components": _array_fields(model.components),
    }


def _array_fields(arrays: Arrays) -> dict[str, Any]:
    def encode(array: np.ndarray) -> Any:
        index = np.flatnonzero(array)
        if array.size and (array.size < 1000 or len(index) > array.size / 4):
            return array.tolist()
        return {"shape": array.shape, "index": index.tolist(), "values": array.flat[index].tolist()}

    return {name: encode(array) for name, array in arrays.items()}


def _layout(document: dict[str, Any]) -> str:
    """JSON with a line per field, and per component, so that its owner can read it."""

    def lines(value: Any, indent: str) -> str:
        inner = indent + "  "
        if isinstance(value, dict) and any(
            isinstance(v, list | tuple | dict) for v in value.values()
        ):
            items = (f"{lines(key, inner)}: {lines(v, inner)}" for key, v in value.items())
            return "{\n" + ",\n".join(inner + item for item in items) + f"\n{indent}}}"
        if isinstance(value, list) and value and isinstance(value[0], list):
            return "[\n" + ",\n".join(inner + compact(row) for row in value) + f"\n{indent}]"
        return compact(value)

    def compact(value: Any) -> str:
        return to_json(value, inf_nan_mode="null", fallback=lambda v: v.tolist()).decode()

    return lines(document, "") + "\n"


def _read(path: Location, kind: str, build: Callable[[dict[str, Any]], T]) -> T:
    place = absolute(path)  # refuses a password, which the message below would quote
    try:
        return build(_document(place, kind))
    except DmcError as error:
        cause = str(error)
    except OSError as error:
        cause = error.strerror or "it cannot be opened"
    raise DmcError(f"{path} is no usable {kind}: {cause.rstrip('.')}.")


def _document(path: Location, kind: str) -> dict[str, Any]:
    """The fields of a file, other than its format and version."""
    fs, inner = filesystem(path) if is_url(path) else (None, path)
    with reaching(path), (fs.open if fs else open)(inner, "rb") as file:
        text = read_up_to(file, MAX_BYTES)
    if len(text) > MAX_BYTES:
        raise DmcError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        document = from_json(text.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise DmcError(f"it is not valid JSON ({error})") from None
    found = document.get("format") if isinstance(document, dict) else None
    if found != f"dmc-{kind}":
        known = found in ("dmc-model", "dmc-release", "dmc-round", "dmc-run")
        raise DmcError(f"its format is {found}" if known else "dmc did not write it")
    version = document.get("version")
    if isinstance(version, int) and version > VERSION:
        raise DmcError(f"its format version is newer than {VERSION}. Upgrade dmc-dask to read it")
    if type(version) is not int or version != VERSION:
        raise DmcError("it has no known format version")
    return {name: value for name, value in document.items() if name not in ("format", "version")}
