"""From the mean model to the global model, as parallel tasks."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from dmc_dask.coordinator.progress import Progress
from dmc_dask.coordinator.runner import Future, Runner
from dmc_dask.coordinator.settings import Settings, or_none
from dmc_dask.mixture.em import Fit, Totals, total
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.refit import Refit, finish
from dmc_dask.mixture.selection import MAX_CLUSTERS, Candidate, Choice, choose
from dmc_dask.mixture.shapes import Graph
from dmc_dask.mixture.virtual import VirtualSample

_FIRST_WAVE = 3  # one restart of each kind


class Report(NamedTuple):
    """What the coordinator knows of a site from its release, or of all from a private fit."""

    model: Model
    n_records: int
    weight: float


@dataclass(frozen=True, eq=False)
class GlobalFit:
    """others: the models of the restarts that found different clusters, the best first.

    choice: among the numbers of clusters, if there was one to make.
    graph: of a fine model, if clusters may be made of several components.
    finest: the most components that any release has.
    """

    fit: Fit
    n_virtual: int
    others: list[Model]
    choice: Choice | None
    graph: Graph | None
    finest: int


def refit(
    runner: Runner,
    mean_model: Model,
    reports: Collection[Report],
    settings: Settings,
    progress: Progress,
    for_rounds: bool = False,
) -> GlobalFit:
    """for_rounds: the fit is only their start, so they will find the unnamed levels' shares."""
    n_records = sum(report.n_records for report in reports)
    finest = max(report.model.n_components for report in reports)
    virtual, merged = (
        VirtualSample.of(mean_model, settings.seed, n_records),
        settings.init == "merge",
    )
    virtual = replace(virtual, named=for_rounds and not mean_model.family.sequential)
    held = runner.share(virtual)

    def prepare(k: int) -> Future:
        arguments = (settings.family, k, or_none(settings.n_virtual), n_records, merged)
        return runner.submit("draw-virtual", Refit.of, held, *arguments)

    k, choice, found = settings.allowed[0], None, []
    if len(settings.allowed) > 1:
        most = min(settings.allowed[-1], max(mean_model.n_components, k))
        choice = _choose_k(runner, prepare(most), settings.allowed, n_records, most, progress)
        k, found = choice.model.n_components, [choice.model]

    shared = prepare(k)
    if merged and not found and k > finest:  # further components could only fit the gate's noise
        k = min(k, max(finest, runner.submit("count-distinct", Refit.n_distinct, shared).result()))
    restarts = _restarts(runner, shared, k, settings.n_init, progress)
    with progress.stage("Refitting on virtual records") as step:
        fit, n_virtual = runner.submit("converge", Refit.converge, shared, restarts, found).result()
        progress.board.refitted(fit.history, fit.model.weights)
        batches, history = virtual.batches(n_virtual), []

        def e_step(model: Model) -> Totals:
            n_tasks = min(runner.slots, len(batches))
            shares = [
                batches[i * len(batches) // n_tasks : (i + 1) * len(batches) // n_tasks]
                for i in range(n_tasks)
            ]
            calls = [(held, model, n_virtual, share) for share in shares]
            pending = runner.spread("virtual-e-step", VirtualSample.expect, calls)
            step()
            totals = total(chain.from_iterable(runner.gather(pending)))
            history.append(totals.log_likelihood / totals.counts.sum())
            progress.board.refitted(history, model.weights)
            return totals

        if len(batches) > 1:
            fit = finish(fit.model, e_step, n_virtual)
        # Only rounds can give a model more detail than the releases have.
        detail = mean_model.n_components if settings.rounds == 0 else MAX_CLUSTERS
        wanted = settings.allowed[0], settings.compound, detail
        graph = runner.submit("fine-model", Refit.fine, shared, *wanted).result()
    ranked = sorted(restarts, key=lambda each: -each.merit)
    others = [each.model for each in ranked if not _alike(each.model, fit.model)]
    return GlobalFit(fit, n_virtual, others, choice, graph, finest)


def _alike(first: Model, second: Model) -> bool:
    ours, theirs = np.sort(first.weights), np.sort(second.weights)
    return len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=0.05)


def _restarts(runner: Runner, shared: Future, k: int, n_init: int, progress: Progress) -> list[Fit]:
    """Up to n_init of them: the first few are enough if they find the same clusters."""
    restarts: list[Fit] = []
    with progress.stage("Searching for the best start") as step:
        for wave in filter(None, (range(n_init)[:_FIRST_WAVE], range(n_init)[_FIRST_WAVE:])):
            if restarts and runner.submit("compare-starts", Refit.agree, shared, restarts).result():
                break
            pending = runner.spread("restart", Refit.restart, [(shared, k, i) for i in wave])
            restarts += runner.gather(pending)
            step()
    return restarts


def _choose_k(
    runner: Runner, shared: Future, allowed: range, n_records: int, most: int, progress: Progress
) -> Choice:
    with progress.stage("Choosing the number of clusters") as step:

        def candidates(counts: Sequence[int], thorough: bool) -> list[Candidate]:
            calls = [(shared, k, thorough) for k in counts]
            found = runner.gather(runner.spread("choose-k", Refit.candidate, calls))
            step()
            return found

        return choose(candidates, allowed, n_records, most)
