"""Models and releases as JSON. Whatever is read is treated as coming from a stranger."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from dataclasses import asdict, fields
from typing import Annotated, Any, Literal, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json, to_json

from dmc_dask.errors import DmcError
from dmc_dask.families.arrays import Arrays
from dmc_dask.families.base import Family, family_named
from dmc_dask.families.schema import Schema, column_key
from dmc_dask.io.atomic import Location, absolute, filesystem, holds, is_url, reaching
from dmc_dask.io.files import read_up_to
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import Release, RoundRelease, check_site_name

VERSION = 1
MAX_BYTES = 256 << 20
MAX_NUMBERS = 1 << 26  # in one array
MAX_COMPONENTS = 100_000
MAX_COLUMNS = 2_000_000

Name = Annotated[str, Field(max_length=1000)]
F = TypeVar("F", bound=BaseModel)
_TEXTS: WeakKeyDictionary[Release | RoundRelease, str] = WeakKeyDictionary()


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


class _SparseArray(_Strict):
    shape: list[Annotated[int, Field(ge=0, le=MAX_NUMBERS)]] = Field(max_length=6)
    index: list[Annotated[int, Field(ge=0, lt=MAX_NUMBERS)]] = Field(fail_fast=True)
    values: list[float] = Field(fail_fast=True)


class _Mixture(_Strict):
    family: dict[Name, Any]
    named: bool
    columns: (
        Annotated[list[Name], Field(fail_fast=True)] | Annotated[int, Field(ge=1, le=MAX_COLUMNS)]
    )
    levels: dict[Name, list[Name]]
    weights: list[Annotated[float, Field(gt=0)]] = Field(max_length=MAX_COMPONENTS, fail_fast=True)
    components: dict[Name, Any]


class _ModelFile(_Mixture):
    format: Literal["dmc-model"]
    version: int


class _Asked(_Strict):
    clusters: int | None = Field(ge=1, le=MAX_COMPONENTS)
    components: int | None = Field(ge=1, le=MAX_COMPONENTS)


class _ReleaseFile(_Mixture):
    format: Literal["dmc-release"]
    version: int
    site: str
    records: int = Field(ge=1, le=10**15)
    privacy: dict[Name, Any]
    log_privacy_bits: float | None
    asked: _Asked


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
    head["asked"] = dict(zip(_Asked.model_fields, release.asked, strict=True))
    return {"format": "dmc-release", **head, **_mixture_fields(release.model)}


def read_model(path: Location) -> Model:
    """From its file, or from the folder of its run."""
    return _read(_model_file(path), _ModelFile, "model", _model)


def missing_codes(path: Location) -> tuple[str, ...]:
    """The --missing of the run to which a model belongs; none if the model stands alone."""
    file = _model_file(path)
    if os.path.basename(file) == "model.json":
        with suppress(DmcError, OSError, LookupError, TypeError):
            summary = _document(file.removesuffix("model.json") + "summary.json", "run")
            return tuple(map(str, summary["settings"]["reading"]["missing"]))
    return ()


def _model_file(path: Location) -> str:
    path = os.fspath(path)
    is_run = ".json" not in os.path.basename(path) and holds(path, "model.json")
    return f"{path.rstrip('/')}/model.json" if is_run else path


def read_release(path: Location) -> Release:
    return _read(path, _ReleaseFile, "release", _release)


def read_round(path: Location, family: Family) -> RoundRelease:
    """For a site's own copy alone, since the shapes go unchecked."""
    file = _document(path, "round")
    arrays = {name: _array(name, value) for name, value in file["statistics"].items()}
    counts, statistics = _array("counts", file["counts"]), family.statistics_type(**arrays)
    privacy = _settings(Privacy, file["privacy"])
    return RoundRelease(file["site"], file["round"], counts, statistics, privacy)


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


def _read(path: Location, form: type[F], kind: str, build: Any) -> Any:
    absolute(path)  # refuses a password, which the message below would quote
    try:
        return build(form.model_validate(_document(path, kind)))
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))[:60]!r}: {first['msg']}"
    except DmcError as error:
        cause = str(error)
    except OSError as error:
        cause = error.strerror or "it cannot be opened"
    raise DmcError(f"{path} is no usable {kind}: {cause.rstrip('.')}.")


def _document(path: Location, kind: str) -> dict[str, Any]:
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
    if version != VERSION:
        raise DmcError("it has no known format version")
    return dict(document)


def _release(file: _ReleaseFile) -> Release:
    model, privacy = _model(file), _settings(Privacy, file.privacy)
    site, asked = check_site_name(file.site), (file.asked.clusters, file.asked.components)
    return Release(site, file.records, model, privacy, file.log_privacy_bits, asked)


def _model(file: _Mixture) -> Model:
    settings = dict(file.family)
    family = _settings(family_named(str(settings.pop("name", ""))), settings)
    schema, weights = _schema(file, family), np.array(file.weights)
    if abs(weights.sum() - 1) > 1e-6:
        raise DmcError("the weights do not sum to 1")
    expected = {field.name for field in fields(family.components_type)}
    if set(file.components) != expected:
        raise DmcError(f"{family.name} components consist of {', '.join(sorted(expected))}")
    arrays = {name: _array(name, value) for name, value in file.components.items()}
    components = family.components_type(**arrays)
    components.check_shapes(len(weights), schema)
    with np.errstate(all="ignore"):
        family.validate(components, schema)
    return Model(family, schema, weights, components)


def _settings(kind: Any, given: dict[str, Any]) -> Any:
    if unknown := set(given) - {field.name for field in fields(kind)}:
        raise DmcError(f"{kind.__name__} has no setting {min(unknown)[:40]!r}")
    try:
        return kind(**given)
    except (TypeError, AttributeError):
        raise DmcError(f"the settings of {kind.__name__} have the wrong types") from None


def _schema(file: _Mixture, family: Family) -> Schema:
    columns = file.columns
    names = Schema.positional(columns).columns if isinstance(columns, int) else tuple(columns)
    if isinstance(columns, int) == file.named:
        raise DmcError("columns must list names if named, and else be their number")
    if file.named and not 0 < len({column_key(name) for name in names}) == len(names):
        raise DmcError("a column's name is repeated, or there is no column")
    if set(file.levels) != set(filter(family.is_categorical, names)):
        raise DmcError("levels are not listed for exactly the categorical columns")
    if any(len(set(levels)) < len(levels) for levels in file.levels.values()):
        raise DmcError("a level is repeated")
    return Schema(names, {name: tuple(levels) for name, levels in file.levels.items()}, file.named)


def _array(name: str, value: Any) -> np.ndarray:
    try:
        if not isinstance(value, dict):
            return np.array(value, np.float64)
        sparse = _SparseArray.model_validate(value)
        if math.prod(sparse.shape) > MAX_NUMBERS:
            raise DmcError(f"{name} is larger than the limit of {MAX_NUMBERS:,} numbers")
        array = np.zeros(sparse.shape)
        array.reshape(-1)[sparse.index] = sparse.values
        return array
    except DmcError:
        raise
    except (ValueError, TypeError, IndexError, OverflowError):
        raise DmcError(f"{name} is not a regular array of numbers") from None
