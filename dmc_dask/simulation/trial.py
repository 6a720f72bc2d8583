"""One trial: hold some records out, deal the rest to sites, fit in every way, and score."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dmc_dask.consensus.measures import nmi
from dmc_dask.coordinator.progress import Progress
from dmc_dask.coordinator.runner import Runner
from dmc_dask.coordinator.settings import Settings
from dmc_dask.coordinator.sites import Site
from dmc_dask.dataflow.runs import flow_over
from dmc_dask.errors import DataError, TooFewRecords
from dmc_dask.io.runs import Run
from dmc_dask.kernels.seeds import generator
from dmc_dask.kernels.threads import serial_blas
from dmc_dask.mixture.divergences import Pair
from dmc_dask.mixture.fitting import fit_source
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.refit import MAX_ITERATIONS, TOLERANCE
from dmc_dask.privacy.audit import exposure, membership
from dmc_dask.privacy.local import UNKNOWN_K
from dmc_dask.privacy.policy import Privacy
from dmc_dask.records.blocks import Block
from dmc_dask.records.source import Source
from dmc_dask.simulation.datasets import Dataset, Drawn, Given
from dmc_dask.simulation.plan import MAX_SITES, Plan, Scenario
from dmc_dask.simulation.results import MEASURES, Outcome, Scores
from dmc_dask.simulation.splits import BY_CLASS, SPLITS

_DRAWS = 10_000  # behind each divergence
_TESTED = 2000  # members, and others, in a site's membership test


class _Fitted(NamedTuple):
    model: Model
    seconds: float


def run_trial(source: Given | Drawn, plan: Plan, number: int) -> list[Outcome]:
    """An outcome for each scenario. They share their records, so differences are paired."""
    seed = int(generator(plan.base.settings.seed, "trial", number).integers(2**31))
    with serial_blas():
        trial = _Trial(source.load(generator(seed, "records")), plan, seed)
        return [trial.outcome(scenario) for scenario in plan.scenarios()]


@dataclass
class _Trial:
    data: Dataset
    plan: Plan
    seed: int
    _fits: dict[tuple[int, bytes], _Fitted] = field(default_factory=dict)

    @cached_property
    def held(self) -> np.ndarray:
        n = len(self.data.records)
        n_held = round(self.plan.held_out * n)
        if not 1 < n_held < n - 1:
            raise DataError(f"{n} records are too few to hold {self.plan.held_out:.0%} out.")
        return generator(self.seed, "held out").permutation(n) < n_held

    def outcome(self, scenario: Scenario) -> Outcome:
        settings, homes = replace(scenario.settings, seed=self.seed), self._homes(scenario)
        used = np.flatnonzero(~self.held)
        rows = {str(i): used[homes[used] == i] for i in np.unique(homes[used])}
        run, at_sites, in_all = self._federate(settings, rows)
        k = settings.allowed[0] if len(settings.allowed) == 1 else run.model.n_clusters
        pooled = self._fit(k, used)
        if settings.local_components == k and settings.privacy == Privacy.off():
            # The papers' setting, in which a site releases the very model that it would use alone.
            alone = [_Fitted(r.model, at_sites / len(run.releases)) for r in run.releases]
        else:
            # Sites too small for a release are too small to fit alone, unless there are no others.
            names = [release.site for release in run.releases] or list(rows)
            alone = [self._fit(k, rows[name]) for name in names]

        fits = [_Fitted(run.mean_model, at_sites), _Fitted(run.model, in_all), pooled, *alone]
        absent = {column for fit in fits for column in fit.model.absent_columns()}
        judge = self._judge(pooled.model, absent)
        mean, joint, central, *local = (judge(f.model) | {"seconds": f.seconds} for f in fits)
        sites = run.summary["sites"].values()
        sent, later = (sum(site[name] for site in sites) for name in ("bytes_sent", "round_bytes"))
        small = run.summary["small_sites"]
        summed = sum(site["bytes_sent"] for site in small.values())
        sent, later = sent + summed, later + summed
        privacy = self._privacy(run, homes)
        scores = {
            **_ranked([own | {"bytes": 0} for own in local]),
            "mean model": mean | privacy | {"bytes": sent - later},
            "global": joint | privacy | {"bytes": sent},
            "pooled": central | {"bytes": 8 * self.data.records[~self.held].n_cells},
        }
        sizes = [len(own) for own in rows.values()]
        n_silent = (scenario.sites or homes.max() + 1) - len(run.releases) - len(small)
        return Outcome(scores, sizes, int(self.held.sum()), int(n_silent), sorted(absent))

    def _homes(self, scenario: Scenario) -> np.ndarray:
        """A site for every record, also those held out, which so resemble the site's own."""
        if self.data.homes is not None:
            if self.data.homes.max() >= MAX_SITES:
                raise DataError(f"--by names more than {MAX_SITES:,} sites. Choose another column.")
            return self.data.homes
        classes = self.data.classes
        if classes is None and scenario.split in BY_CLASS:
            k = scenario.settings.k_in_view or UNKNOWN_K
            classes = self._fit(k, np.flatnonzero(~self.held)).model.predict(self.data.records)
        elif classes is None:
            classes = np.zeros(len(self.held))
        skew = () if scenario.skew is None else (scenario.skew,)
        return SPLITS[scenario.split](classes, generator(self.seed, "split"), scenario.sites, *skew)

    def _federate(
        self, settings: Settings, rows: dict[str, np.ndarray]
    ) -> tuple[Run, float, float]:
        """The run, and the processor's seconds up to the releases and up to its end."""
        sites = [Site(name, self.data.records[own]) for name, own in rows.items()]
        flow, start = (
            flow_over(Runner(), Progress(), sites, replace(settings, findings=False)),
            time.thread_time(),
        )
        releases = flow.collect_releases(sites)
        released = time.thread_time()
        run = flow.fit(sites, releases)
        return run, released - start, time.thread_time() - start

    def _fit(self, k: int, rows: np.ndarray) -> _Fitted:
        """Without a gate, and with as many starts and iterations as the global model gets."""
        if (key := (k, rows.tobytes())) not in self._fits:
            settings, start = self.plan.base.settings, time.thread_time()
            source, rng = Source.of(self.data.records[rows]), generator(self.seed, "fit")
            effort = (settings.n_init, MAX_ITERATIONS, TOLERANCE)
            fit = fit_source(source, settings.family, k, rng, *effort, max_cached_cells=np.inf)
            self._fits[key] = _Fitted(fit.model, time.thread_time() - start)
        return self._fits[key]

    def _judge(self, pooled: Model, absent: set[str]) -> _Judge:
        records, classes = self.data.records[self.held], self.data.classes
        reference = self.data.truth or (pooled if self.plan.divergences else None)
        return _Judge(
            records,
            _without(records, absent),
            None if classes is None else classes[self.held],
            pooled.predict(records),
            reference,
            self.seed,
        )

    def _privacy(self, run: Run, homes: np.ndarray) -> Scores:
        """Means over the sites' records. A site's non-members are its held-out records."""
        bits, tests, rng = [], [], generator(self.seed, "membership")
        for release in run.releases:
            home = homes == int(release.site)
            members, others = (np.flatnonzero(home & part) for part in (~self.held, self.held))
            exposed = exposure(release.model, Source.of(self.data.records[members]))
            bits.append((exposed.log_privacy, len(members)))
            tested = (self.data.records[rng.permutation(r)[:_TESTED]] for r in (members, others))
            with suppress(TooFewRecords):
                tests.append((membership(release.model, *tested).auc, len(members)))
        measured = {"log_privacy": bits, "membership_auc": tests}
        return {name: _weighted_mean(pairs) for name, pairs in measured.items() if pairs}


@dataclass(frozen=True)
class _Judge:
    """common: the held-out records in the columns that every model knows, if there are any."""

    records: Block
    common: Block | None
    classes: np.ndarray | None
    pooled_labels: np.ndarray
    reference: Model | None
    seed: int

    def __call__(self, model: Model) -> Scores:
        labels = model.predict(self.records)
        scores = {"nmi_pooled": nmi(self.pooled_labels, labels)}
        if self.common is not None:
            scores["log_likelihood"] = model.score(self.common)
        if self.classes is not None:
            scores["nmi"] = nmi(self.classes, labels)
        if self.reference is not None and self.common is self.records:
            pair = Pair.of(self.reference, model, _DRAWS, self.seed)
            scores |= {name: getattr(pair, name)().value for name in ("kl", "l1", "squared_l2")}
        return scores


def _without(records: Block, absent: set[str]) -> Block | None:
    """A model that lacks a column would else gain in likelihood by not having to explain it."""
    schema = records.schema
    if not absent:
        return records
    kept = tuple(name for name in schema.columns if name not in absent)
    levels = {name: known for name, known in schema.levels.items() if name in kept}
    named = replace(schema, named=True)  # so that columns are matched by name, not by position
    fewer = replace(named, columns=kept, levels=levels)
    return records.conform(named).conform(fewer).conform(named).conform(schema) if kept else None


def _weighted_mean(pairs: Sequence[tuple[float, int]]) -> float:
    values, weights = zip(*pairs, strict=True)
    return float(np.average(values, weights=weights))


def _ranked(local: Sequence[Scores]) -> dict[str, Scores]:
    """As in the papers, the worst and the best site are found anew for each measure."""
    ranked: dict[str, Scores] = {"worst local": {}, "average local": {}, "best local": {}}
    for name in local[0]:
        values = sorted((own[name] for own in local), reverse=not MEASURES[name].higher_is_better)
        picked = values[0], sum(values) / len(values), values[-1]
        for scores, value in zip(ranked.values(), picked, strict=True):
            scores[name] = value
    return ranked
