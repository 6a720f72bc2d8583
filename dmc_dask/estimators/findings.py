"""`check` and `describe`: the sites before a fit, and a fitted model at other sites."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dmc_dask.coordinator.checks import Checks
from dmc_dask.coordinator.findings import Findings
from dmc_dask.coordinator.mail import Post, open_post, resumed
from dmc_dask.coordinator.settings import Settings, as_names
from dmc_dask.coordinator.sites import study_sites
from dmc_dask.dataflow.runs import run_check, run_describe
from dmc_dask.errors import DmcError
from dmc_dask.estimators.base import warn
from dmc_dask.families.base import Family
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.findings.outcomes import Outcome, Outcomes
from dmc_dask.io.atomic import Location
from dmc_dask.io.formats import read_model
from dmc_dask.io.stamps import is_path
from dmc_dask.io.studies import read_study
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.policy import Privacy
from dmc_dask.protocol.files import model_json
from dmc_dask.protocol.study import Study
from dmc_dask.records.reading import Reading


def check(
    sites: Any = None,
    family: Family | None = None,
    *,
    allow_difference: Sequence[str] | None = None,
    timeout: float | None = None,
    **options: Any,
) -> Checks:
    """Compare the sites' columns. The result has a `table` of them, and the `mismatches`.

    The options are those of `DistributedMixture`: outcomes, treatment, privacy, reading, min_sites,
    study, home, mailbox and once. Without a family, columns of text are taken as categories.
    """
    given = {"allow_difference": as_names(allow_difference)}
    settings, post = _settings(family or Gaussian(), timeout, given, **options)
    sites = study_sites(sites, settings.study)
    with resumed(post, "check", sites, settings.to_json()) as mail:
        return run_check(sites, settings, timeout, mail)


def describe(
    model: Any,
    sites: Any = None,
    *,
    rounds: int | str = "auto",
    timeout: float | None = None,
    **options: Any,
) -> Findings:
    """A model's `tables` at any sites. `facts["replication"]` says how well it holds there.

    model: a fitted estimator, its `model_`, or the path of a model or a run.
    rounds: the most exchanges in which it is refitted there, for the comparison.
    The options are as for `check`.
    """
    model = read_model(model) if is_path(model) else getattr(model, "model_", model)
    if not isinstance(model, Model):
        raise DmcError("describe needs a fitted model, or the path of one.")
    settings, post = _settings(model.family, timeout, {"rounds": rounds}, **options)
    sites = study_sites(sites, settings.study)
    with resumed(post, "describe", sites, settings.to_json(), post and model_json(model)) as mail:
        found = run_describe(model, sites, settings, timeout, mail)
    for note in found.notes:
        warn(note)
    return found


def _settings(
    family: Family,
    timeout: float | None,
    given: dict[str, Any],
    *,
    outcomes: Sequence[str | Outcome] | None = None,
    treatment: str | None = None,
    privacy: Privacy | None = None,
    reading: Reading | None = None,
    min_sites: int | None = None,
    study: Study | Location | None = None,
    home: Location | None = None,
    mailbox: Location | None = None,
    once: bool = False,
) -> tuple[Settings, Post | None]:
    agreed = None if study is None else read_study(study)
    settings = Settings(
        1,
        family,
        family,
        privacy=privacy or (agreed.privacy if agreed else Privacy()),
        reading=reading or Reading(),
        min_sites=min_sites,
        study=agreed,
        outcomes=Outcomes.of(outcomes, treatment),
        **given,
    )
    return settings, open_post(agreed, home, mailbox, once, timeout, warn)
