"""The shared-model flow, from the sites' records to their labels."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from dmc_dask.coordinator.checks import Checks, stop_if_respelled
from dmc_dask.coordinator.choice import from_refit, from_totals
from dmc_dask.coordinator.differential import PrivateSums, apart_note, why_apart
from dmc_dask.coordinator.findings import counted, with_findings
from dmc_dask.coordinator.matching import matched, matched_models
from dmc_dask.coordinator.notes import copies_note
from dmc_dask.coordinator.outcomes import Survey
from dmc_dask.coordinator.quorum import (
    Quorum,
    cause_of,
    lacking_outcomes,
    named_columns,
    unknown_columns,
)
from dmc_dask.coordinator.refit import GlobalFit, Report, refit
from dmc_dask.coordinator.rounds import Rounds
from dmc_dask.coordinator.runner import Runner
from dmc_dask.coordinator.settings import Settings
from dmc_dask.coordinator.sites import Site
from dmc_dask.coordinator.summary import summarise
from dmc_dask.coordinator.sums import Exhausted, Sums, renewed_noise
from dmc_dask.errors import TooFewRecords
from dmc_dask.findings.summaries import summarise_model
from dmc_dask.findings.tables import Counts
from dmc_dask.io.runs import Run
from dmc_dask.mixture.model import Model, pool
from dmc_dask.privacy.local import MAX_STARTS
from dmc_dask.privacy.release import Release
from dmc_dask.protocol.messages import (
    Answer,
    Columns,
    LabelAnswer,
    LabelRequest,
    ReleaseAnswer,
    ReleaseRequest,
    new_run,
)
from dmc_dask.protocol.refusals import Code
from dmc_dask.protocol.sums import Introduction
from dmc_dask.records.reading import ModelReading
from dmc_dask.records.schema import Schema, union

_COMPARED = 50  # releases, where there are no summaries; each takes some milliseconds
_MANY = 50  # sites. One's poor optimum is then outvoted, and the rounds mend what is left.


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
        self.introductions: dict[str, Introduction] = {}
        self.sums: Sums | None = None  # if the sites can give any
        self.private: PrivateSums | None = None  # in their place, if all have an epsilon
        self.rounds: Rounds | None = None
        self.survey = Survey(settings.outcomes)

    def fit(
        self, sites: Sequence[Site], releases: Sequence[Release] | None = None, labels: bool = False
    ) -> Run:
        """Merugu and Ghosh's Algorithm 1, followed by any rounds, the tables and the labels.

        releases: if the sites have made them already.
        """
        # Each site fits its records in place, and releases a gated model.
        releases = self.collect_releases(sites) if releases is None else releases
        reports = _weighed(releases, sites)
        columns = _all_columns(releases, reports, self._unreleased_columns())
        # The fit stops here if the sites clearly record a column in different ways.
        checks = self._checks(reports)
        if self.private:  # The sites share the noise of one fine model, which stands for releases.
            reports = {"": self.private.fit(columns.sorted(), self.settings)}
        # One site's release is its fit already, so it needs sums only for the tables.
        if self.sums and (len(sites) > 1 or self.settings.rounds != "auto" or not releases):
            self.rounds = Rounds(self.sums, self.settings)
        rounds = self.rounds
        if rounds and (not releases or rounds.outdoes(releases, columns)):
            chosen, refitted = from_totals(rounds, columns.sorted()), None
            mean_model = chosen.model
            if releases:
                mean_model = self.runner.attempt(lambda: self._mean_model(reports, columns))
        else:
            # The mean model is the weighted mean of those. EM fits the global model to its draws.
            mean_model, refitted = self.runner.attempt(lambda: self._merge(reports, columns))
            # Secure sums of all the sites' statistics take it on to the fit of their records.
            chosen = from_refit(refitted, rounds, self.settings)
        model = chosen.model
        # The largest cluster is number 0, and each site labels its records.
        columns = replace(columns, levels=model.schema.levels)
        readings = {name: joined.reading for name, joined in self.introductions.items()}
        reading = ModelReading.of_sites(readings | {r.site: r.model.reading for r in releases})
        model = replace(model.largest_first().conform(columns), reading=reading)
        # One more sum counts every column and outcome by cluster.
        counts = self._count(model, chosen.others, checks)
        request = self._columns(sites), self.run, self.settings.probabilities
        stores = label(self.quorum, model, sites, *request) if labels else {}

        run = Run(model, mean_model.conform(columns), list(releases), {})
        sums = self.sums or self.private
        summed = sums.roster.places if sums and sums.exchanges else {}
        left_out = {s: cause for s, cause in self.left_out.items() if s not in summed}
        lost = {s: cause for s, cause in self.quorum.missing.items() if s not in left_out}
        found = (
            run,
            reports,
            refitted,
            rounds,
            self.private,
            chosen.choice,
            self.settings,
            left_out,
            lost,
        )
        summary = self.runner.attempt(lambda: summarise(self.runner, self.progress, *found))
        summary["notes"] += self.notes
        remote = {site.name for site in sites if site.remote}
        summary["remote_labels"] = {s: made.store for s, made in stores.items() if s in remote}
        run = replace(run, summary=summary)
        if not self.settings.findings:
            return run
        given = (run, counts, chosen.others, checks, self.settings, [site.name for site in sites])
        with self.progress.stage("Making the tables"):
            return with_findings(self.runner, *given, self.private.bounds if self.private else None)

    def collect_releases(self, sites: Sequence[Site]) -> list[Release]:
        """Of the sites that have one; `left_out` says why any other has none.

        With rounds in view the sites also join the sums, whether or not they have a release.
        """
        settings, counts = self.settings, self.settings.local_counts(len(sites))
        join: Any = "masked" if any(site.remote for site in sites) else "plain"
        if settings.rounds == 0:
            join = "no"

        @cache
        def request(count: int | None, join: Any) -> ReleaseRequest:
            return ReleaseRequest(
                run=self.run,
                columns=self._columns(sites),
                family=settings.local_family,
                clusters=settings.k_in_view,
                components=count,
                privacy=settings.privacy,
                seed=settings.seed,
                join=join,
                check=settings.findings and len(sites) > 1,
                n_starts=1 if len(sites) > _MANY and join != "no" else MAX_STARTS,
            )

        def ask(apart: Collection[str]) -> dict[str, Answer]:
            asked = {
                site.name: request(count, "no" if site.name in apart else join)
                for site, count in zip(sites, counts, strict=True)
            }
            title = "Fitting at the sites"
            return self.quorum.ask(title, sites, lambda site: asked[site.name], [Code.TOO_FEW])

        answers = ask(())
        # Sites with an epsilon have only introduced themselves. They release if they cannot share.
        waiting, reason = why_apart(answers, sites, settings)
        if waiting and reason:
            answers = ask(waiting)
        if join != "no":
            self.notes += apart_note(answers, reason)
        given = {name: a for name, a in answers.items() if isinstance(a, ReleaseAnswer)}
        releases = {name: a.release for name, a in given.items() if a.release}
        refused = {name: cause_of(a) for name, a in answers.items() if name not in releases}
        self.introductions = {s: a.introduction for s, a in given.items() if a.introduction}
        joined = (self.quorum, self.runner, sites, request(counts[0], join), self.introductions)
        if waiting and not reason:
            self.private = PrivateSums(*joined)
        # A site with an epsilon gives no other totals, and a fit to the others' would forget it.
        elif given and len(self.introductions) == len(given):
            sums = Sums(*joined)
            if sums.allowed and (releases or any(i.columns for i in self.introductions.values())):
                self.sums = sums
                sums.carry(self.survey.steps())
                self.notes += renewed_noise(sums.roster)
        taking_part = {*releases, *(self.sums.roster.places if self.sums else ())}
        taking_part.update(waiting if self.private else ())
        if len(taking_part) < (settings.min_sites or 1):
            name, reason = next(iter((self.quorum.missing | refused).items()))
            few = f"Fewer than {settings.min_sites} sites have" if releases else "No site has"
            raise TooFewRecords(f"{few} anything to release. Site {name!r}: {reason}")
        schemas = [
            *(r.model.schema for r in releases.values()),
            *self._unreleased_columns().values(),
        ]
        used = {name for schema in schemas for name in schema.columns}
        needed = getattr(settings.family, "categorical", ())
        self.notes += lacking_outcomes(answers, settings.outcomes.columns)
        self.notes += unknown_columns(answers, sites, used, needed)
        self.notes += dict.fromkeys(note for a in given.values() for note in a.private.notes)
        self.notes += copies_note(releases, self.introductions) if self.sums else ()
        self.left_out = self.quorum.missing | refused
        self.withheld = {s: a.private.withheld for s, a in answers.items() if a.private.withheld}
        return list(releases.values())

    def _checks(self, reports: Mapping[str, Report]) -> Checks:
        """From the sites' summaries, or for want of those from their releases."""
        allowed = (*self.settings.allow_difference, *self.settings.reading.keep)
        if self.introductions or len(reports) < 2 or not self.settings.findings:
            checks = Checks({s: i.summary for s, i in sorted(self.introductions.items())}, allowed)
        else:
            largest = sorted(reports, key=lambda site: -reports[site].n_records)[:_COMPARED]
            each = {s: summarise_model(reports[s].model, reports[s].n_records) for s in largest}
            checks = Checks(dict(sorted(each.items())), allowed, estimated=True)
        checks.stop_if_clear()
        return checks

    def _count(self, model: Model, others: Sequence[Model], checks: Checks) -> Counts | str:
        """What the sites count for the tables, or why they cannot."""
        if not self.settings.findings:
            return ""
        if self.sums is None:
            if self.introductions and not self.private:
                return "The sites' policies allow no sums."
            if self.settings.rounds == 0:
                return "Only the releases left the sites, as in `dmc merge` or with --rounds 0."
            return "Under an epsilon, only differentially private statistics leave a site."
        if not model.family.sequential:
            stop_if_respelled(model.schema, checks.allowed)
        if self.settings.rounds == self.sums.exchanges == 1 and not self.settings.outcomes.each:
            return (
                "The one exchange of --rounds 1 went to the fit. A second would count the tables."
            )
        try:
            return counted(self.sums, model, self.survey, others)
        except Exhausted as error:
            return str(error)

    def _unreleased_columns(self) -> dict[str, Schema]:
        """Those of each site that joins the sums without a release."""
        joined = self.introductions.items() if self.sums or self.private else ()
        return {name: each.columns for name, each in joined if each.columns}

    def _mean_model(self, reports: Mapping[str, Report], columns: Schema) -> Model:
        with self.progress.stage("Merging the releases"):
            weighted = [(report.model, report.weight) for report in reports.values()]
            mean_model: Model = self.runner.reduce("mean-model", pool, weighted).result()[0]
        return mean_model.conform(columns.sorted())

    def _merge(self, reports: Mapping[str, Report], columns: Schema) -> tuple[Model, GlobalFit]:
        mean_model = self._mean_model(reports, columns)
        given = (mean_model, reports.values(), self.settings, self.progress)
        found = refit(self.runner, *given, self.rounds is not None)
        return mean_model, found

    def _columns(self, sites: Sequence[Site]) -> Columns:
        return named_columns(self.settings.reading, sites, self.settings.outcomes.columns)


def label(
    quorum: Quorum,
    model: Model,
    sites: Sequence[Site],
    columns: Columns,
    run: str,
    probabilities: bool = False,
) -> dict[str, LabelAnswer]:
    """Each site labels its records into its own store."""
    request = LabelRequest(run=run, columns=columns, model=model, probabilities=probabilities)
    answers = quorum.ask("Labelling at the sites", sites, lambda _: request)
    return {name: made for name, made in answers.items() if isinstance(made, LabelAnswer)}


def _weighed(releases: Sequence[Release], sites: Sequence[Site]) -> dict[str, Report]:
    """Each site's model and weight.

    They are in order of name, so that the order in which the sites were listed does not matter.
    """
    titles = [f"site {release.site!r}" for release in releases]
    models = matched_models(releases, titles) if releases else []
    weights = {site.name: site.weight for site in sites}
    reports = {
        r.site: Report(model, r.n_records, weights.get(r.site) or r.n_records)
        for r, model in zip(releases, models, strict=True)
    }
    return dict(sorted(reports.items()))


def _all_columns(
    releases: Sequence[Release], reports: Mapping[str, Report], others: Mapping[str, Schema]
) -> Schema:
    """Those of the releases, and of the `others`, which are the sites without one."""
    if releases:
        first, known = releases[0].site, union(reports[r.site].model.schema for r in releases)
    else:
        first, known = max(others.items(), key=lambda site: (site[1].named, len(site[1].columns)))
    distinct = {repr(own): (f"site {name!r}", own) for name, own in others.items()}.values()
    return union(
        [known, *(matched(own, title, known, f"site {first!r}") for title, own in distinct)]
    )
