"""The shared-model flow, from the sites' records to their labels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dmc_dask.coordinator.progress import Progress
from dmc_dask.coordinator.refit import refit
from dmc_dask.coordinator.settings import Settings
from dmc_dask.coordinator.summary import summarise
from dmc_dask.dataflow.attendance import Attendance
from dmc_dask.dataflow.owner import release_further, stamp
from dmc_dask.dataflow.resume import Journal, remembered
from dmc_dask.dataflow.runner import Runner
from dmc_dask.dataflow.site_tasks import label_task, release_task
from dmc_dask.dataflow.sites import Site
from dmc_dask.errors import DmcError, TooFewRecords
from dmc_dask.io.atomic import Location
from dmc_dask.io.records import refuse_absent
from dmc_dask.io.runs import Run
from dmc_dask.mixture.model import Model, pool
from dmc_dask.mixture.rounds import Report, continue_em
from dmc_dask.privacy.matching import matched_models
from dmc_dask.privacy.release import Release, RoundRelease
from dmc_dask.records.schema import Schema, union


class Flow:
    """One run. journal: lets the sites repeat their answers if it is resumed."""

    def __init__(
        self, runner: Runner, settings: Settings, progress: Progress, journal: Journal | None = None
    ) -> None:
        self.runner, self.settings, self.progress = runner, settings, progress
        self.journal = journal
        self.attendance = Attendance(runner, progress, settings.reading, settings.min_sites)

    def fit(
        self, sites: Sequence[Site], releases: Sequence[Release] = (), labels: Path | None = None
    ) -> Run:
        """Merugu and Ghosh's Algorithm 1, followed by any further rounds and the labels.

        releases: if the sites have made them already. labels: a folder, if they are wanted.
        """
        # Each site fits its records in place, and releases a gated model.
        releases = releases or self.collect_releases(sites)
        reports, columns = _weighed(releases, sites)
        # 1. The mean model is the weighted mean of those.
        mean_model = self._mean_model(reports).conform(columns.sorted())
        # 2 and 3. Virtual records are drawn from it, and EM fits the global model to them.
        refitted = refit(self.runner, mean_model, reports.values(), self.settings, self.progress)
        # Each further round is an EM step on the sites' own records.
        model, further = refitted.fit.model, []
        for number in range(1, self.settings.rounds + 1):
            answers = self._round([site for site in sites if site.name in reports], model, number)
            model = _continued(model, answers, reports)
            further += answers
        # The largest cluster is number 0, and each site labels its records.
        order = model.size_order()
        model = model[order].conform(columns)
        remote_labels = self._label(sites, model, labels) if labels else {}

        run = Run(model, mean_model.conform(columns), list(releases), further, {})
        summary = summarise(run, reports, refitted, order, self.settings, self.attendance)
        return replace(run, summary=summary | {"remote_labels": remote_labels})

    def collect_releases(self, sites: Sequence[Site]) -> list[Release]:
        """Of the sites that have one; the attendance notes why any other has none."""
        requests = {
            site.name: replace(request, fitted=site.model)
            for site, request in zip(sites, self.settings.requests(len(sites)), strict=True)
        }
        notes = self.journal.withheld if self.journal else None
        answers = self.attendance.ask(
            "Fitting at the sites", "fit-site", sites, self._resumable(release_task),
            lambda site: (requests[site.name], notes),
        )  # fmt: skip
        releases = [answer.release for answer in answers.values() if answer.release]
        refused = {name: answer.refusal for name, answer in answers.items() if not answer.release}
        if len(releases) < (self.settings.min_sites or 1):
            name, reason = next(iter(refused.items()))
            few = f"Fewer than {self.settings.min_sites} sites have" if releases else "No site has"
            raise TooFewRecords(f"{few} anything to release. Site {name!r}: {reason}")
        refuse_absent(answer.absent for answer in answers.values())
        self.attendance.left_out = self.attendance.missing | refused
        return releases

    def _mean_model(self, reports: Mapping[str, Report]) -> Model:
        with self.progress.stage("Merging the releases"):
            weighted = [(report.model, report.weight) for report in reports.values()]
            return self.runner.reduce("mean-model", pool, weighted).result()[0]

    def _round(self, sites: Sequence[Site], model: Model, number: int) -> list[RoundRelease]:
        answers = self.attendance.ask(
            f"Round {number}", "round", sites, self._resumable(release_further),
            lambda _: (model, self.settings.privacy, number, self.settings.seed),
        )  # fmt: skip
        return [answers[name] for name in sorted(answers)]

    def _label(self, sites: Sequence[Site], model: Model, folder: Path) -> dict[str, str]:
        """Returns where the remote sites keep their labels; the others' are in `folder`."""
        run = self.journal.run if self.journal else None
        # All that there can be to replace is this run's own earlier attempt.
        stores = label(self.attendance, model, sites, folder, replace=True, run=run)
        for site in sites:
            if site.data is None or site.name not in stores:
                continue
            if not Path(stores.pop(site.name)).exists():
                raise DmcError(
                    f"Site {site.name!r} was labelled by a worker that does not share this "
                    "machine's disk. Write the run to a shared folder, or serve the site with "
                    "`dmc worker`."
                )
        return stores

    def _resumable(self, task: Callable[..., Any]) -> Callable[..., Any]:
        return partial(remembered, self.journal, task) if self.journal else task


def label(
    attendance: Attendance,
    model: Model,
    sites: Sequence[Site],
    folder: Location,
    replace: bool,
    run: str | None = None,
) -> dict[str, str]:
    """Each site labels its records into its own store; returns where, by site."""
    given = (model, folder, run or stamp(), replace)
    return attendance.ask(
        "Labelling at the sites", "label-site", sites, label_task, lambda _: given
    )


def _weighed(
    releases: Sequence[Release], sites: Sequence[Site]
) -> tuple[dict[str, Report], Schema]:
    """Each site's model and weight, and the columns of them all.

    They are in order of name, so that the order in which the sites were listed does not matter.
    """
    models = matched_models(releases, [f"site {release.site!r}" for release in releases])
    weights = {site.name: site.weight for site in sites}
    reports = {
        r.site: Report(model, r.n_records, weights.get(r.site) or r.n_records)
        for r, model in zip(releases, models, strict=True)
    }
    return dict(sorted(reports.items())), union(model.schema for model in models)


def _continued(
    model: Model, answers: Sequence[RoundRelease], reports: Mapping[str, Report]
) -> Model:
    """A lost site counts as withholding everything, so its first release answers for it."""
    given = {answer.site: (answer.counts, answer.statistics) for answer in answers}
    zeros = 0 * answers[0].counts
    nothing = (zeros, answers[0].statistics.scaled(zeros))
    exact = not any(answer.privacy.gated or answer.privacy.epsilon for answer in answers)
    each: list[Any] = [(report, *given.get(name, nothing)) for name, report in reports.items()]
    return continue_em(model, each, exact)
