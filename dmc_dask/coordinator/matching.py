"""Checking that releases describe the same kind of records, before they are pooled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dmc_dask.errors import DmcError
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.release import Release
from dmc_dask.records.schema import Schema


def matched_models(releases: Sequence[Release], titles: Sequence[str]) -> list[Model]:
    """The releases' models; one without column names takes those of the others, by position.

    titles: how an error refers to each release.
    """
    widest = max(range(len(releases)), key=lambda i: _rank(releases[i].model))
    reference, other = releases[widest].model, titles[widest]
    models, seen, contents = [], dict[str, str](), dict[int, str]()
    for release, title in zip(releases, titles, strict=True):
        model, key = release.model, release.site.casefold()
        if key in seen:
            raise DmcError(f"{title} repeats site {release.site!r} from {seen[key]}. Use only one.")
        seen[key] = title
        # With noise, no two sites release the same numbers by chance.
        numbers = release.log_privacy, *(array.tobytes() for _, array in model.components.items())
        if release.privacy.gated and contents.setdefault(hash(numbers), title) != title:
            raise DmcError(f"{title} repeats {contents[hash(numbers)]} under another site's name.")
        if model.family != reference.family:
            raise DmcError(
                f"{title} has family {model.family}, but {other} has {reference.family}."
            )
        if not (model.schema.named and model.family.has_terms(model.components)):
            model = replace(model, schema=matched(model.schema, title, reference.schema, other))
        models.append(model)
    return models


def matched(schema: Schema, title: str, reference: Schema, other: str) -> Schema:
    """A site's columns, if they are mostly those of `reference`. title, other: for an error."""
    width, expected = len(schema.columns), len(reference.columns)
    if not (schema.named and reference.named):
        if width != expected:
            raise DmcError(f"{title} has {width} unnamed columns, but {other} has {expected}.")
        return schema.named_like(reference)
    if len(own := schema.missing_from(reference)) > width / 2:
        raise DmcError(
            f"The columns of {title} do not match those of {other}, which lacks "
            f"{len(own)} of the {width}, such as {own[0]!r}. Columns are matched by name; "
            "for different features of the same objects, use `dmc ensemble`."
        )
    return schema


def _rank(model: Model) -> tuple[bool, int]:
    return model.schema.named, len(model.schema.columns)
