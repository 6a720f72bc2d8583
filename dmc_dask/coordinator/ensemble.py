"""Cluster each view of the objects at its site. Only ids and labels leave."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dmc_dask.consensus.labelings import as_weights
from dmc_dask.consensus.settings import MAX_K, Settings
from dmc_dask.consensus.views import Recipe
from dmc_dask.coordinator.consensus import Outcome, combine
from dmc_dask.coordinator.quorum import Quorum, named_columns, unknown_columns
from dmc_dask.coordinator.runner import Runner
from dmc_dask.coordinator.settings import check_count, check_family, or_none
from dmc_dask.coordinator.sites import Site
from dmc_dask.errors import DataError, DmcError
from dmc_dask.io.atomic import Location
from dmc_dask.io.labelings import Labelings, join_labelings, read_labelings
from dmc_dask.protocol.messages import LabelingsAnswer, LabelingsRequest
from dmc_dask.records.reading import Reading


def make_recipes(
    n_views: int, settings: Settings, local_clusters: Any, family: Any, clusterer: Any
) -> list[Recipe]:
    """Each of the last three is one value for all views, or a list with one for each."""

    def each(name: str, value: Any) -> Sequence[Any]:
        values = value if isinstance(value, list | tuple | np.ndarray) else [value] * n_views
        if len(values) != n_views:
            raise DmcError(f"{name} has {len(values)} entries for {n_views} views.")
        return list(values)

    recipes = []
    given = (
        each("local_clusters", local_clusters),
        each("family", family),
        each("clusterer", clusterer),
    )
    for k, own_family, own_clusterer in zip(*given, strict=True):
        check_count("local_clusters", k, 1, MAX_K, auto=True)
        if own_family is not None:
            check_family(own_family)
        if own_clusterer is not None and not hasattr(own_clusterer, "fit_predict"):
            raise DmcError("clusterer must be a scikit-learn estimator with fit_predict.")
        recipes.append(Recipe(or_none(k) or settings.k, own_family, own_clusterer))
    return recipes


def ensemble(
    quorum: Quorum,
    views: Sequence[Site],
    recipes: Sequence[Recipe],
    segmentations: Sequence[Any],
    reading: Reading,
    settings: Settings,
    weights: Mapping[str, float] | None,
    output: Location | None,
    replace: bool,
    run: str,
) -> Outcome:
    """Combine the views' labelings with the old segmentations.

    A view counts as much as one segmentation, however many labelings it gives.
    """
    _refuse_unaligned([*(view.data for view in views), *segmentations], reading)
    old = read_labelings(segmentations, Reading(id=reading.id or reading.sequence))
    voices = [view.name for view in views] + [name for part in old for name in part.names]
    own = {view.name: view.weight for view in views if view.weight is not None}
    shares = as_weights(own | dict(weights or {}), voices)
    common: dict[str, Any] = {
        "run": run,
        "columns": named_columns(reading, views),
        "seed": settings.seed,
    }
    requests = {
        view.name: LabelingsRequest(family=recipe.family, clusters=recipe.k, **common)
        for view, recipe in zip(views, recipes, strict=True)
    }
    answers = quorum.ask("Clustering each view", views, lambda view: requests[view.name])
    notes = unknown_columns(answers, views, ())
    notes += [f"Site {name!r} is left out. {cause}" for name, cause in quorum.missing.items()]
    new = [_labelings(name, a) for name, a in answers.items() if isinstance(a, LabelingsAnswer)]
    joined = dataclasses.replace(join_labelings(new + old, reading.id), notes=tuple(notes))
    if joined.ids is None and len(new + old) > 1 and any(view.remote for view in views):
        raise DmcError("The sites sent no ids to match their rows by. Their owners must give --id.")
    shares = np.delete(shares, [i for i, view in enumerate(views) if view.name not in answers])
    widths = [len(part.names) for part in new] + [1] * (len(shares) - len(new))
    shares = np.repeat(shares / widths, widths)
    # The labels are here already, and ids should travel no further than they must.
    return combine(Runner(), quorum.progress, joined, settings, shares, output, replace)


def _labelings(site: str, answer: LabelingsAnswer) -> Labelings:
    width = answer.labels.shape[1]
    names = [f"{site}:{i + 1}" for i in range(width)] if width > 1 else [site]
    ids = None if answer.ids is None else np.array(answer.ids, object)
    return Labelings(site, names, answer.labels, ids)


def _refuse_unaligned(sources: Sequence[Any], reading: Reading) -> None:
    """Without ids, rows are matched by position."""
    if reading.id or reading.sequence:
        return
    indexes = [source.index for source in sources if hasattr(source, "iloc")]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise DataError("The frames' indexes differ. Name their id column: Reading(id=...).")
