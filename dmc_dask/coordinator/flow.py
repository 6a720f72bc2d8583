"""The shared-model flow, from the sites' records to their labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dmc_dask.coordinator.quorum import Quorum, cause_of, named_columns, unknown_columns
from dmc_dask.coordinator.refit import GlobalFit, refit
from dmc_dask.coordinator.runner import Runner
from dmc_dask.coordinator.settings import Settings, or_none
from dmc_dask.coordinator.sites import Site
from dmc_dask.coordinator.summary import summarise
from dmc_dask.errors import TooFewRecords
from dmc_dask.io.runs import Run
from dmc_dask.mixture.model import Model, pool
from dmc_dask.mixture.rounds import Report, continue_em
from dmc_dask.privacy.matching import matched_models
from dmc_dask.privacy.release import Release, RoundRelease
from dmc_dask.protocol.messages import (
    Columns,
    LabelAnswer,
    LabelRequest,
    Refusal,
    ReleaseAnswer,
    ReleaseRequest,
    RoundAnswer,
    RoundRequest,
    new_run,
)
from dmc_dask.protocol.refusals import Code
from dmc_dask.records.reading import ModelReading
from dmc_dask.records.schema import Schema, union


class Flow:
    """One run. run: the id of an unfinished one, whose answers the sites then repeat."""

    def __init__(
        self, runner: Runner, quorum: Quorum, settings: Settings, run: str | None = None
    ) -> None:
        self.runner, self.quorum, self.progress = runner, quorum, quorum.progress
        self.settings, self.run = settings, run or new_run()
        self.left_out: dict[str, str] = {}  # why a site has no release
        self.withheld: dict[str, dict] = {}  # at the sites whose records the caller holds
        self.notes: list[str] = []

    def fit(
        self, sites: Sequence[Site], releases: Sequence[Release] = (), labels: bool = False
    ) -> Run:
        """Merugu and Ghosh's Algorithm 1, followed by any further rounds and the labels.

        releases: if the sites have made them already.
        """
        # Each site fits its records in place, and releases a gated model.
        releases = releases or self.collect_releases(sites)
        reports, columns = _weighed(releases, sites)
        # The mean model is the weighted mean of those. EM fits the global model to its draws.
        mean_model, refitted = self.runner.attempt(lambda: self._merge(reports, columns))
        # Each further round is an EM step on the sites' own records.
        model, further = refitted.fit.model, []
        for number in range(1, self.settings.rounds + 1):
            answers = self._round([site for site in sites if site.name in reports], model, number)
            model = _continued(model, answers, reports)
            further += answers
        # The largest cluster is number 0, and each site labels its records.
        order = model.size_order()
        reading = ModelReading.of_sites({r.site: r.model.reading for r in releases})
        model = replace(model[order].conform(columns), reading=reading)
        stores = label(self.quorum, model, sites, self._columns(sites), self.run) if labels else {}

        run = Run(model, mean_model.conform(columns), list(releases), further, {})
        lost = {s: cause for s, cause in self.quorum.missing.items() if s not in self.left_out}
        found = (run, reports, refitted, order, self.settings, self.left_out, lost)
        summary = self.runner.attempt(lambda: summarise(self.runner, self.progress, *found))
        summary["notes"] += self.notes
        remote = {site.name for site in sites if site.remote}
        summary["remote_labels"] = {s: made.store for s, made in stores.items() if s in remote}
        return replace(run, summary=summary)

    def collect_releases(self, sites: Sequence[Site]) -> list[Release]:
        """Of the sites that have one; `left_out` says why any other has none."""
        settings, counts = self.settings, self.settings.local_counts(len(sites))
        requests = {
            count: ReleaseRequest(
                run=self.run,
                columns=self._columns(sites),
                family=settings.local_family,
                clusters=or_none(settings.n_components),
                components=count,
                privacy=settings.privacy,
                seed=settings.seed,
            )
            for count in set(counts)
        }
        by_name = {site.name: requests[count] for site, count in zip(sites, counts, strict=True)}
        answers = self.quorum.ask(
            "Fitting at the sites", sites, lambda site: by_name[site.name], [Code.TOO_FEW]
        )
        releases = [a.release for a in answers.values() if isinstance(a, ReleaseAnswer)]
        refused = {name: cause_of(a) for name, a in answers.items() if isinstance(a, Refusal)}
        if len(releases) < (settings.min_sites or 1):
            name, reason = next(iter(refused.items()))
            few = f"Fewer than {settings.min_sites} sites have" if releases else "No site has"
            raise TooFewRecords(f"{few} anything to release. Site {name!r}: {reason}")
        used = {name for release in releases for name in release.model.schema.columns}
        self.notes += unknown_columns(answers, sites, used)
        self.left_out = self.quorum.missing | refused
        self.withheld = {s: a.private.withheld for s, a in answers.items() if a.private.withheld}
        return releases

    def _merge(self, reports: Mapping[str, Report], columns: Schema) -> tuple[Model, GlobalFit]:
        with self.progress.stage("Merging the releases"):
            weighted = [(report.model, report.weight) for report in reports.values()]
            mean_model = self.runner.reduce("mean-model", pool, weighted).result()[0]
        mean_model = mean_model.conform(columns.sorted())
        found = refit(self.runner, mean_model, reports.values(), self.settings, self.progress)
        return mean_model, found

    def _round(self, sites: Sequence[Site], model: Model, number: int) -> list[RoundRelease]:
        request = RoundRequest(
            run=self.run,
            columns=self._columns(sites),
            model=model,
            number=number,
            privacy=self.settings.privacy,
            seed=self.settings.seed,
        )
        answers = self.quorum.ask(f"Round {number}", sites, lambda _: request)
        return [a.release for _, a in sorted(answers.items()) if isinstance(a, RoundAnswer)]

    def _columns(self, sites: Sequence[Site]) -> Columns:
        return named_columns(self.settings.reading, sites)


def label(
    quorum: Quorum, model: Model, sites: Sequence[Site], columns: Columns, run: str
) -> dict[str, LabelAnswer]:
    """Each site labels its records into its own store."""
    request = LabelRequest(run=run, columns=columns, model=model)
    answers = quorum.ask("Labelling at the sites", sites, lambda _: request)
    return {name: made for name, made in answers.items() if isinstance(made, LabelAnswer)}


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
