"""What messages are made of: our own objects, and how each is written and checked on arrival."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

from dmc_dask.families.base import Family
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.policy import Privacy
from dmc_dask.protocol import files, validation
from dmc_dask.records.schema import Position


def carried(kind: type, read: Callable[[Any, Any], Any]) -> PlainValidator:
    """One of our objects as it is, or else read(its document, the request that it answers)."""
    return PlainValidator(lambda v, info: v if isinstance(v, kind) else read(v, info.context))


def _requested(family: Family) -> dict[str, Any]:
    """A position stays a number, or a site would take it for the name of a column."""
    fields = files.family_fields(family)
    if given := fields.get("categorical"):
        fields["categorical"] = [int(c[1:]) if isinstance(c, Position) else c for c in given]
    return fields


AnyFamily = Annotated[
    Family,
    carried(Family, lambda document, _: validation.as_family(document)),
    PlainSerializer(_requested),
]
Policy = Annotated[
    Privacy,
    carried(Privacy, lambda document, _: validation.as_privacy(document)),
    PlainSerializer(lambda policy: asdict(policy)),
]
AnyModel = Annotated[
    Model,
    carried(Model, lambda document, _: validation.as_model(document)),
    PlainSerializer(files.model_document),
]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
