"""Models and releases as JSON documents. `validation.py` reads them back."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from pydantic_core import from_json, to_json

from dmc_dask.errors import DmcError
from dmc_dask.families.arrays import Arrays
from dmc_dask.families.base import Family
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.release import Release
from dmc_dask.records.schema import Schema

VERSION = 2
MAX_BYTES = 256 << 20

_TEXTS: WeakKeyDictionary[Release, str] = WeakKeyDictionary()


def model_json(model: Model) -> str:
    return _layout(model_document(model))


def release_json(release: Release) -> str:
    """Made once, since a release is both measured and saved."""
    if release not in _TEXTS:
        _TEXTS[release] = _layout(release_document(release))
    return _TEXTS[release]


def model_document(model: Model) -> dict[str, Any]:
    return {"format": "dmc-model", "version": VERSION, **_mixture_fields(model)}


def release_document(release: Release) -> dict[str, Any]:
    head = {"version": VERSION, "site": release.site, "privacy": asdict(release.privacy)}
    head |= {"records": release.n_records, "log_privacy_bits": release.log_privacy}
    head["asked"] = dict(zip(("clusters", "components"), release.asked, strict=True))
    return {"format": "dmc-release", **head, **_mixture_fields(release.model)}


def family_fields(family: Family) -> dict[str, Any]:
    return {"name": family.name, **asdict(family)}


def schema_fields(schema: Schema) -> dict[str, Any]:
    columns = list(schema.columns) if schema.named else len(schema.columns)
    return {"named": schema.named, "columns": columns, "levels": dict(schema.levels)}


def parse(text: bytes) -> Any:
    """JSON from a stranger. The parser itself limits its nesting and the length of a number."""
    if len(text) > MAX_BYTES:
        raise DmcError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return from_json(text.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise DmcError(f"it is not valid JSON ({error})") from None


def fields_of(document: Any, kind: str) -> dict[str, Any]:
    """The fields of a document of any version up to ours, other than its format and version."""
    found = document.get("format") if isinstance(document, dict) else None
    if found != f"dmc-{kind}":
        known = found in ("dmc-model", "dmc-release", "dmc-round", "dmc-run")
        raise DmcError(f"its format is {found}" if known else "dmc did not write it")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise DmcError("it has no known format version")
    if version > VERSION:
        raise DmcError(f"its format version is newer than {VERSION}. Upgrade dmc-dask to read it")
    fields = {name: value for name, value in document.items() if name not in ("format", "version")}
    if version == 1 and kind in ("model", "release"):
        fields["reading"] = {"unrecorded": True}
        if isinstance(arrays := fields.get("components"), dict):  # This array was always zero.
            fields["components"] = {name: array for name, array in arrays.items() if name != "rare"}
    if version == 1 and isinstance(policy := fields.get("privacy"), dict):
        fields["privacy"] = policy | {"max_auc": 1}  # It had no such limit.
    return fields


def _mixture_fields(model: Model) -> dict[str, Any]:
    return {
        "family": family_fields(model.family),
        **schema_fields(model.schema),
        "reading": {name: value for name, value in vars(model.reading).items() if value},
        "weights": model.weights.tolist(),
        **({} if model.clusters is None else {"clusters": model.clusters.tolist()}),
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
