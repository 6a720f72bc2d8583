"""Checking that releases describe the same kind of records, before they are pooled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dmc_dask.errors import DmcError
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.release import Release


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
        width, expected = len(model.schema.columns), len(reference.schema.columns)
        if not model.schema.named:
            if width != expected:
                raise DmcError(f"{title} has {width} unnamed columns, but {other} has {expected}.")
            model = replace(model, schema=model.schema.named_like(reference.schema))
        elif (
            not model.family.has_terms(model.components)
            and len(own := model.schema.missing_from(reference.schema)) > width / 2
        ):
            raise DmcError(
                f"The columns of {title} do not match those of {other}, which lacks "
                f"{len(own)} of the {width}, such as {own[0]!r}. Columns are matched by name; "
                "for different features of the same objects, use `dmc ensemble`."
            )
        models.append(model)
    return models


def _rank(model: Model) -> tuple[bool, int]:
    return model.schema.named, len(model.schema.columns)
