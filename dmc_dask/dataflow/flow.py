"""The shared-model flow, from the sites' records to their labels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dmc_dask.dataflow.attendance import Attendance
from dmc_dask.dataflow.owner import release_further
from dmc_dask.dataflow.progress import Progress
from dmc_dask.dataflow.refit import refit
from dmc_dask.dataflow.resume import Journal, remembered
from dmc_dask.dataflow.runner import Runner
from dmc_dask.dataflow.settings import Settings
from dmc_dask.dataflow.site_tasks import label_task, release_task
from dmc_dask.dataflow.sites import Site
from dmc_dask.dataflow.summary import summarise
from dmc_dask.errors import TooFewRecords
from dmc_dask.families.schema import union
from dmc_dask.io.atomic import Location
from dmc_dask.io.records import refuse_absent
from dmc_dask.io.runs import Run
from dmc_dask.mixture.model import Model, pool
from dmc_dask.mixture.rounds import Report, continue_em
from dmc_dask.privacy.matching import matched_models
from dmc_dask.privacy.release import Release, RoundRelease


@dataclass(frozen=True)
class Flow:
    """journal: lets the sites repeat their answers if the run is resumed."""

    runner: Runner
    settings: Settings
    progress: Progress
    journal: Journal | None = None

    @cached_property
    def attendance(self) -> Attendance:
        settings = self.settings
        return Attendance(self.runner, self.progress, settings.reading, settings.min_sites)

    def fit(self, sites: Sequence[Site], notes: Path | None = None) -> Run:
        releases, left_out = self.release(sites, notes)
        sites = [site for site in sites if site.name not in left_out]
        weights = {site.name: site.weight for site in sites if site.weight}
        run = self.merge(releases, weights, sites=sites, left_out=left_out)
        self.attendance.record(run.summary)
        return run

    def release(
        self, sites: Sequence[Site], notes: Path | None
    ) -> tuple[list[Release], dict[str, str]]:
        """Each site fits in place. Returns the releases, and why any site has none."""
        settings = self.settings
        requests = {
            site.name: replace(request, fitted=site.model)
            for site, request in zip(sites, settings.requests(len(sites)), strict=True)
        }
        answers = self._ask(
            "Fitting at the sites", "fit-site", sites, release_task,
            lambda site: (requests[site.name], notes),
        )  # fmt: skip
        releases = [answer.release for answer in answers.values() if answer.release]
        refused = {name: answer.refusal for name, answer in answers.items() if not answer.release}
        if len(releases) < (settings.min_sites or 1):
            name, reason = next(iter(refused.items()))
            few = f"Fewer than {settings.min_sites} sites have" if releases else "No site has"
            raise TooFewRecords(f"{few} anything to release. Site {name!r}: {reason}")
        refuse_absent(answer.absent for answer in answers.values())
        return releases, self.attendance.missing | refused

    def merge(
        self,
        releases: Sequence[Release],
        importance: Mapping[str, float],
        titles: Sequence[str] = (),
        sites: Sequence[Site] = (),
        left_out: Mapping[str, str] | None = None,
    ) -> Run:
        """The coordinator's half: mean model, virtual records, global model.

        titles: how errors refer to the releases. sites: needed only for further rounds.
        """
        runner, settings, progress = self.runner, self.settings, self.progress
        models = matched_models(releases, titles or [f"site {r.site!r}" for r in releases])
        columns = union(model.schema for model in models)
        # In order of name, so that the order in which sites were listed does not matter.
        reports = {
            release.site: Report(
                model, release.n_records, importance.get(release.site, release.n_records)
            )
            for release, model in sorted(
                zip(releases, models, strict=True), key=lambda p: p[0].site
            )
        }
        with progress.stage("Merging the releases"):
            weighted = [(report.model, report.weight) for report in reports.values()]
            mean_model, _ = runner.reduce("mean-model", pool, weighted).result()
            mean_model = mean_model.conform(columns.sorted())

        result = refit(runner, mean_model, reports.values(), settings, progress)
        model, further = result.fit.model, []
        for number in range(1, settings.rounds + 1):
            answers = self._round(sites, model, number)
            exact = not any(answer.privacy.gated or answer.privacy.epsilon for answer in answers)
            model = continue_em(model, _with_stand_ins(answers, reports), exact)
            further += answers

        order = model.size_order()
        run = Run(
            model[order].conform(columns), mean_model.conform(columns), list(releases), further, {}
        )
        summary = summarise(runner, run, reports, result, order, settings, left_out or {}, progress)
        return replace(run, summary=summary)

    def _round(self, sites: Sequence[Site], model: Model, number: int) -> list[RoundRelease]:
        settings = self.settings
        arguments = (model, settings.privacy, number, settings.seed)
        sites = sorted(sites, key=lambda site: site.name)
        answers = self._ask(f"Round {number}", "round", sites, release_further, lambda _: arguments)
        return list(answers.values())

    def _ask(
        self,
        title: str,
        stage: str,
        sites: Sequence[Site],
        task: Callable[..., Any],
        arguments: Callable[[Site], tuple],
    ) -> dict[str, Any]:
        if self.journal is None:
            return self.attendance.ask(title, stage, sites, task, arguments)
        return self.attendance.ask(
            title, stage, sites, remembered, lambda site: (self.journal, task, *arguments(site))
        )


def label(
    attendance: Attendance,
    model: Model,
    sites: Sequence[Site],
    folder: Location,
    run: str | None = None,
) -> dict[str, str]:
    """Each site labels its records into its own store; returns where, by site."""
    return attendance.ask(
        "Labelling at the sites", "label-site", sites, label_task, lambda _: (model, folder, run)
    )


def _with_stand_ins(answers: Sequence[RoundRelease], reports: Mapping[str, Report]) -> list[Any]:
    """A lost site counts as withholding everything, so its first release answers for it."""
    given = {answer.site: (answer.counts, answer.statistics) for answer in answers}
    zeros = 0 * answers[0].counts
    nothing = (zeros, answers[0].statistics.scaled(zeros))
    return [(report, *given.get(name, nothing)) for name, report in reports.items()]
