"""Models and releases from parsed JSON, which is treated as coming from a stranger."""

from __future__ import annotations

import math
from dataclasses import fields
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dmc_dask.errors import DmcError
from dmc_dask.families.base import Family, family_named
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import Release, check_site_name
from dmc_dask.protocol.files import fields_of
from dmc_dask.records.reading import ModelReading
from dmc_dask.records.schema import Schema, column_key

MAX_NUMBERS = 1 << 26  # in one array
MAX_COMPONENTS = 100_000
MAX_COLUMNS = 2_000_000

Name = Annotated[str, Field(max_length=1000)]
F = TypeVar("F", bound=BaseModel)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


class _SparseArray(_Strict):
    shape: list[Annotated[int, Field(ge=0, le=MAX_NUMBERS)]] = Field(max_length=6)
    index: list[Annotated[int, Field(ge=0, lt=MAX_NUMBERS)]] = Field(fail_fast=True)
    values: list[float] = Field(fail_fast=True)


class _Reading(_Strict):
    missing: list[Name] = []
    sequence: Name | None = None
    step: Name | None = None
    split: Name | None = None
    missing_by_site: dict[Name, list[Name]] = {}
    unrecorded: bool = False


class _SchemaFields(_Strict):
    named: bool
    columns: (
        Annotated[list[Name], Field(fail_fast=True)] | Annotated[int, Field(ge=1, le=MAX_COLUMNS)]
    )
    levels: dict[Name, list[Name]]


class _ModelFile(_SchemaFields):
    family: dict[Name, Any]
    reading: _Reading
    weights: list[Annotated[float, Field(gt=0)]] = Field(max_length=MAX_COMPONENTS, fail_fast=True)
    clusters: list[Annotated[int, Field(ge=0, lt=MAX_COMPONENTS)]] | None = Field(
        None, fail_fast=True
    )
    components: dict[Name, Any]


class _Asked(_Strict):
    clusters: int | None = Field(ge=1, le=MAX_COMPONENTS)
    components: int | None = Field(ge=1, le=MAX_COMPONENTS)


class _ReleaseFile(_ModelFile):
    site: str
    records: int = Field(ge=1, le=10**15)
    privacy: dict[Name, Any]
    log_privacy_bits: float | None
    asked: _Asked


def as_model(document: Any) -> Model:
    return _model(validated(_ModelFile, fields_of(document, "model")))


def as_release(document: Any) -> Release:
    file = validated(_ReleaseFile, fields_of(document, "release"))
    model, privacy = _model(file), as_privacy(file.privacy)
    site, asked = check_site_name(file.site), (file.asked.clusters, file.asked.components)
    return Release(site, file.records, model, privacy, file.log_privacy_bits, asked)


def as_schema(document: Any) -> Schema:
    return _schema(validated(_SchemaFields, document))


def as_family(document: Any) -> Family:
    if not isinstance(document, dict):
        raise DmcError("a family must be given by its name and settings")
    settings = dict(document)
    return _settings(family_named(str(settings.pop("name", ""))), settings)


def as_privacy(document: Any) -> Privacy:
    if not isinstance(document, dict):
        raise DmcError("a policy must be given by its settings")
    return _settings(Privacy, document)


def validated(form: type[F], document: Any, context: Any = None) -> F:
    try:
        return form.model_validate(document, context=context)
    except ValidationError as error:
        first = error.errors()[0]
    raise DmcError(f"{'.'.join(map(str, first['loc']))[:60]!r}: {first['msg']}")


def _model(file: _ModelFile) -> Model:
    family = as_family(file.family)
    schema, weights = _schema(file), np.array(file.weights)
    if set(schema.levels) != set(filter(family.is_categorical, schema.columns)):
        raise DmcError("levels are not listed for exactly the categorical columns")
    if abs(weights.sum() - 1) > 1e-6:
        raise DmcError("the weights do not sum to 1")
    components = _arrays(family.components_type, file.components)
    components.check_shapes(len(weights), schema)
    with np.errstate(all="ignore"):
        family.validate(components, schema)
    held = file.reading
    by_site = {site: tuple(codes) for site, codes in held.missing_by_site.items()}
    options = (tuple(held.missing), held.sequence, held.step, held.split)
    reading = ModelReading(*options, by_site, held.unrecorded)
    clusters = None if file.clusters is None else np.array(file.clusters, np.intp)
    if clusters is not None and not (len(clusters) == len(weights) and np.bincount(clusters).all()):
        raise DmcError("clusters must give each component a number, counted from 0 without gaps")
    return Model(family, schema, weights, components, reading, clusters)


def _arrays(kind: Any, given: dict[str, Any]) -> Any:
    if set(given) != (expected := {field.name for field in fields(kind)}):
        raise DmcError(f"the family's arrays are {', '.join(sorted(expected))}")
    return kind(**{name: _array(name, value) for name, value in given.items()})


def _settings(kind: Any, given: dict[str, Any]) -> Any:
    if unknown := set(given) - {field.name for field in fields(kind)}:
        raise DmcError(f"{kind.__name__} has no setting {min(unknown)[:40]!r}")
    try:
        return kind(**given)
    except (TypeError, AttributeError):
        raise DmcError(f"the settings of {kind.__name__} have the wrong types") from None


def _schema(file: _SchemaFields) -> Schema:
    columns = file.columns
    names = Schema.positional(columns).columns if isinstance(columns, int) else tuple(columns)
    if isinstance(columns, int) == file.named:
        raise DmcError("columns must list names if named, and else be their number")
    if file.named and not 0 < len({column_key(name) for name in names}) == len(names):
        raise DmcError("a column's name is repeated, or there is no column")
    if not set(file.levels) <= set(names):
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
