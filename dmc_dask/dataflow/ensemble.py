"""Cluster each view of the objects at its site. Only ids and labels leave."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np

from dmc_dask.consensus.labelings import as_weights
from dmc_dask.consensus.settings import MAX_K, Settings
from dmc_dask.consensus.views import Recipe, cluster_view
from dmc_dask.coordinator.progress import Listener, Progress
from dmc_dask.coordinator.settings import check_count, check_family, or_none
from dmc_dask.dataflow.attendance import Attendance
from dmc_dask.dataflow.consensus import Outcome, combine
from dmc_dask.dataflow.owner import check_labels_may_leave, held_records
from dmc_dask.dataflow.runner import Runner, open_runner
from dmc_dask.dataflow.sites import Holding, Site
from dmc_dask.errors import DataError, DmcError
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.io.atomic import Location
from dmc_dask.io.labelings import Joined, Labelings, join_labelings, read_labelings
from dmc_dask.io.labels import check_labels_target
from dmc_dask.io.records import refuse_absent
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.fitting import CACHED_CELLS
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


def run_ensemble(
    views: Sequence[Site],
    recipes: Sequence[Recipe],
    segmentations: Sequence[Any],
    reading: Reading,
    settings: Settings,
    weights: Mapping[str, float] | None,
    output: Location | None,
    replace: bool = False,
    listener: Listener | None = None,
    min_sites: int | None = None,
) -> Outcome:
    """Combine the views' labelings with the old segmentations.

    A view counts as much as one segmentation, however many labelings it gives.
    """
    if output is not None:
        check_labels_target(output, replace)
    _refuse_unaligned([*(view.data for view in views), *segmentations], reading)
    old = read_labelings(segmentations, Reading(id=reading.id or reading.sequence))
    voices = [view.name for view in views] + [name for part in old for name in part.names]
    own = {view.name: view.weight for view in views if view.weight is not None}
    shares = as_weights(own | dict(weights or {}), voices)
    by_name = {view.name: recipe for view, recipe in zip(views, recipes, strict=True)}
    with Progress(listener).on_dashboard("Ensemble") as progress:
        with open_runner() as runner:
            attendance = Attendance(runner, progress, reading, min_sites)
            answers = attendance.ask(
                "Clustering each view", "cluster-view", views, view_task,
                lambda view: (by_name[view.name], settings.seed),
            )  # fmt: skip
        new, missing = list(answers.values()), attendance.missing
        joined = _join(new, old, missing, reading, any(view.data is None for view in views))
        shares = np.delete(shares, [i for i, view in enumerate(views) if view.name in missing])
        widths = [len(part.names) for part in new] + [1] * (len(shares) - len(new))
        shares = np.repeat(shares / widths, widths)
        # In this process: a task could bring one site's labels to another site's worker.
        return combine(Runner(), progress, joined, settings, shares, output, replace)


def _join(
    new: list[Labelings],
    old: list[Labelings],
    missing: Mapping[str, str],
    reading: Reading,
    remote: bool,
) -> Joined:
    refuse_absent(part.absent for part in new)
    joined = join_labelings(new + old, reading.id)
    if remote and joined.ids is None and len(new + old) > 1:
        raise DmcError("The sites sent no ids to match their rows by. Name the column with --id.")
    notes = tuple(f"Site {name!r} is left out. {cause}" for name, cause in missing.items())
    return dataclasses.replace(joined, notes=notes)


def view_task(holding: Holding, recipe: Recipe, seed: int) -> Labelings:
    """All that leaves the site is what this returns."""
    check_labels_may_leave(holding)
    records = held_records(holding, recipe.family or Gaussian())
    source = records.cached(CACHED_CELLS)
    ids = [block.ids for block in source.read() if block.ids is not None]
    codes = cluster_view(source, recipe, generator(seed, "view", holding.name))
    name, width = holding.name, codes.shape[1]
    names = [f"{name}:{i + 1}" for i in range(width)] if width > 1 else [name]
    labelings = Labelings(name, names, codes, np.concatenate(ids) if ids else None, records.absent)
    if holding.home is not None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        entry = {"time": time, "labelings": width, "records": len(codes), "id": holding.reading.id}
        with (holding.home / "releases.log").open("a") as log:
            log.write(json.dumps(entry) + "\n")
    return labelings


def _refuse_unaligned(sources: Sequence[Any], reading: Reading) -> None:
    """Without ids, rows are matched by position."""
    if reading.id or reading.sequence:
        return
    indexes = [source.index for source in sources if hasattr(source, "iloc")]
    if not all(index.equals(indexes[0]) for index in indexes):
        raise DataError("The frames' indexes differ. Name their id column: Reading(id=...).")
