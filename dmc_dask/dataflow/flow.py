"""The shared-model flow, from the sites' records to their labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dmc_dask.dataflow.progress import Progress
from dmc_dask.dataflow.refit import refit
from dmc_dask.dataflow.runner import Runner
from dmc_dask.dataflow.settings import Settings
from dmc_dask.dataflow.site_tasks import label_task, release_task, round_task
from dmc_dask.dataflow.sites import Site
from dmc_dask.dataflow.summary import summarise
from dmc_dask.errors import TooFewRecords
from dmc_dask.families.schema import union
from dmc_dask.io.atomic import Location
from dmc_dask.io.reading import Reading
from dmc_dask.io.records import refuse_absent
from dmc_dask.io.runs import Run
from dmc_dask.mixture.model import Model, pool
from dmc_dask.mixture.rounds import Report, continue_em
from dmc_dask.privacy.matching import matched_models
from dmc_dask.privacy.release import Release, RoundRelease


@dataclass(frozen=True)
class Flow:
    runner: Runner
    settings: Settings
    progress: Progress

    def fit(self, sites: Sequence[Site], notes: Path | None = None) -> Run:
        releases, left_out = self.release(sites, notes)
        sites = [site for site in sites if site.name not in left_out]
        weights = {site.name: site.weight for site in sites if site.weight}
        return self.merge(releases, weights, sites=sites, left_out=left_out)

    def release(
        self, sites: Sequence[Site], notes: Path | None
    ) -> tuple[list[Release], dict[str, str]]:
        """Each site fits in place. Returns the releases, and why any site has none."""
        settings = self.settings
        requests = {
            site.name: replace(request, fitted=site.model)
            for site, request in zip(sites, settings.requests(len(sites)), strict=True)
        }
        pending = self.runner.at_sites(
            "fit-site", sites, settings.reading, release_task, lambda s: (requests[s.name], notes)
        )
        answers = self.progress.gather("Fitting at the sites", self.runner, pending)
        left_out = {s.name: a.refusal for s, a in zip(sites, answers, strict=True) if not a.release}
        if len(left_out) == len(sites):
            name, reason = next(iter(left_out.items()))
            raise TooFewRecords(f"No site has anything to release. Site {name!r}: {reason}")
        refuse_absent(answer.absent for answer in answers)
        return [answer.release for answer in answers if answer.release], left_out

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
            model = continue_em(model, [(reports[a.site], a.counts, a.statistics) for a in answers])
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
        pending = self.runner.at_sites(
            "round", sites, settings.reading, round_task, lambda _: arguments
        )
        return self.progress.gather(f"Round {number}", self.runner, pending)


def label(
    runner: Runner,
    model: Model,
    sites: Sequence[Site],
    reading: Reading,
    folder: Location,
    progress: Progress,
) -> dict[str, Any]:
    """Each site labels its records into its own store; returns where, by site."""
    pending = runner.at_sites("label-site", sites, reading, label_task, lambda _: (model, folder))
    stores = progress.gather("Labelling at the sites", runner, pending)
    return {site.name: store for site, store in zip(sites, stores, strict=True)}
