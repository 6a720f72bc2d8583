"""The coordinator's flows, joined to the sites and run on the current Dask client or on threads."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dmc_dask.consensus.settings import Settings as ConsensusSettings
from dmc_dask.consensus.views import Recipe
from dmc_dask.coordinator.checks import Checks, check
from dmc_dask.coordinator.consensus import Outcome, combine
from dmc_dask.coordinator.describe import describe
from dmc_dask.coordinator.ensemble import ensemble
from dmc_dask.coordinator.findings import Findings
from dmc_dask.coordinator.flow import Flow, label
from dmc_dask.coordinator.journal import Journal
from dmc_dask.coordinator.mail import MailRoute
from dmc_dask.coordinator.progress import Listener, Progress
from dmc_dask.coordinator.quorum import Quorum, named_columns
from dmc_dask.coordinator.runner import Runner
from dmc_dask.coordinator.settings import Settings
from dmc_dask.coordinator.sites import Site
from dmc_dask.dataflow.route import TaskRoute, own_sites
from dmc_dask.dataflow.runner import session
from dmc_dask.errors import DmcError
from dmc_dask.io.atomic import Location
from dmc_dask.io.formats import model_options
from dmc_dask.io.labels import check_labels_target
from dmc_dask.mixture.model import Model
from dmc_dask.protocol.messages import CheckRequest, LabelAnswer, new_run
from dmc_dask.protocol.study import Study
from dmc_dask.records.reading import Reading


def flow_over(
    runner: Runner,
    progress: Progress,
    sites: Sequence[Site],
    settings: Settings,
    labels: Path | None = None,
    journal: Journal | None = None,
    mail: MailRoute | None = None,
) -> Flow:
    """labels: a new folder, in which the caller's own sites keep their labels."""
    own = own_sites(
        sites,
        settings.reading,
        settings.study,
        labels=labels,
        journal=journal.folder if journal else None,
        spends_budget=bool(settings.privacy.epsilon),
    )
    k = settings.n_components
    progress.board.show(k=f"{k[0]} to {k[-1]}" if isinstance(k, range) else str(k))
    quorum = Quorum(mail or TaskRoute(runner, own), progress, settings.min_sites)
    return Flow(runner, quorum, settings, journal.run if journal else _run(mail))


def run_labels(
    model: Model,
    sites: Sequence[Site],
    reading: Reading,
    folder: Location,
    replace: bool,
    min_sites: int | None = None,
    timeout: float | None = None,
    study: Study | None = None,
    mail: MailRoute | None = None,
    probabilities: bool = False,
) -> tuple[dict[str, LabelAnswer], dict[str, str]]:
    """The sites' answers, and why any other site has none."""
    reading = study.expected(reading) if study else reading
    own = own_sites(sites, reading, study, labels=folder, replace=replace)
    for site in own.values():
        check_labels_target(str(site.labels), replace)
    with session("Labels", timeout=timeout) as (runner, progress):
        quorum = Quorum(
            mail or TaskRoute(runner, own), progress, min_sites and min(min_sites, len(sites))
        )
        return label(
            quorum, model, sites, named_columns(reading, sites), _run(mail), probabilities
        ), quorum.missing


def run_check(
    sites: Sequence[Site],
    settings: Settings,
    timeout: float | None = None,
    mail: MailRoute | None = None,
    listener: Listener | None = None,
) -> Checks:
    """settings: of a fit, whose number of clusters plays no part."""
    _refuse_epsilon(settings, "checked")
    own = own_sites(sites, settings.reading, settings.study)
    columns = named_columns(settings.reading, sites, settings.outcomes.columns)
    request = CheckRequest(
        run=_run(mail), columns=columns, family=settings.family, privacy=settings.privacy
    )
    with session("Check", listener, timeout=timeout) as (runner, progress):
        quorum = Quorum(mail or TaskRoute(runner, own), progress, settings.min_sites)
        return check(quorum, sites, request, (*settings.allow_difference, *settings.reading.keep))


def run_describe(
    model: Model,
    sites: Sequence[Site],
    settings: Settings,
    timeout: float | None = None,
    mail: MailRoute | None = None,
    listener: Listener | None = None,
) -> Findings:
    """settings: those of a fit that concern the sites. The model brings its family and reading."""
    _refuse_epsilon(settings, "described")
    own = own_sites(sites, settings.reading, settings.study)
    for name, site in own.items():
        options = model_options(model, site.data, site.reading, name)
        own[name] = dataclasses.replace(site, reading=dataclasses.replace(site.reading, **options))
    with session("Describe", listener, timeout=timeout) as (runner, progress):
        quorum = Quorum(mail or TaskRoute(runner, own), progress, settings.min_sites)
        return describe(quorum, runner, sites, model, settings, _run(mail))


def _refuse_epsilon(settings: Settings, verb: str) -> None:
    """Every site would refuse, so nobody waits for that."""
    if (policy := settings.privacy).epsilon:
        cause = (
            f"With an epsilon, only the sums of a private fit leave, so the sites cannot be {verb}"
            ". Nothing was asked or spent."
        )
        notes = settings.study.noise_note(policy) if settings.study else []
        raise DmcError(" ".join([cause, *notes]))


def run_consensus(
    labelings: Any,
    settings: ConsensusSettings,
    weights: Any = None,
    output: Location | None = None,
    replace: bool = False,
) -> Outcome:
    """Combine labelings: a table of any kind, or `Joined` files, whose ids are kept."""
    if output is not None:
        check_labels_target(output, replace)
    with session("Consensus") as (runner, progress):
        given = (labelings, settings, weights, output, replace)
        return runner.attempt(lambda: combine(runner, progress, *given))


def run_ensemble(
    views: Sequence[Site],
    recipes: Sequence[Recipe],
    segmentations: Sequence[Any],
    reading: Reading,
    settings: ConsensusSettings,
    weights: Mapping[str, float] | None,
    output: Location | None,
    replace: bool = False,
    listener: Listener | None = None,
    min_sites: int | None = None,
    study: Study | None = None,
    mail: MailRoute | None = None,
) -> Outcome:
    if output is not None:
        check_labels_target(output, replace)
    if study:
        reading = dataclasses.replace(study.expected(reading), id=reading.id or study.id)
        recipes = [_typed(*pair, study) for pair in zip(views, recipes, strict=True)]
    own = own_sites(views, reading, study)
    for view, recipe in zip(views, recipes, strict=True):
        if not view.remote:
            own[view.name] = dataclasses.replace(own[view.name], clusterer=recipe.clusterer)
        elif recipe.clusterer is not None:
            raise DmcError(
                f"Site {view.name!r} is remote, so only its owner can choose a clusterer, with the "
                "--clusterer of `dmc worker`."
            )
    with session("Ensemble", listener) as (runner, progress):
        quorum = Quorum(mail or TaskRoute(runner, own), progress, min_sites)
        given = (segmentations, reading, settings, weights, output, replace)
        return ensemble(quorum, views, recipes, *given, _run(mail))


def _typed(view: Site, recipe: Recipe, study: Study) -> Recipe:
    """A view of numbers alone keeps the default of ensembles, which is no family."""
    if recipe.family is None and not any(c.levels for c in study.offered(view.name)):
        return recipe
    return dataclasses.replace(
        recipe, family=study.applied(recipe.family, None, None, view.name)[0]
    )


def _run(mail: MailRoute | None) -> str:
    return mail.run if mail else new_run()
