"""From the mean model to the global model, as parallel tasks."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain

import numpy as np

from dmc_dask.coordinator.progress import Progress
from dmc_dask.coordinator.runner import Future, Runner
from dmc_dask.coordinator.settings import Settings, or_none
from dmc_dask.mixture.em import Fit, Totals, total
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.refit import Refit, finish
from dmc_dask.mixture.rounds import Report
from dmc_dask.mixture.selection import MAX_CHOSEN, PATIENCE
from dmc_dask.mixture.virtual import VirtualSample

_FIRST_WAVE = 3  # one restart of each kind


@dataclass(frozen=True, eq=False)
class GlobalFit:
    """criterion: the BIC of each number of clusters tried, if that number was chosen.

    others: the models of the restarts that found different clusters, the best first.
    """

    fit: Fit
    n_virtual: int
    criterion: dict[int, float]
    others: list[Model]


def refit(
    runner: Runner,
    mean_model: Model,
    reports: Collection[Report],
    settings: Settings,
    progress: Progress,
) -> GlobalFit:
    n_records = sum(report.n_records for report in reports)
    finest = max(report.model.n_components for report in reports)
    virtual, merged = VirtualSample.of(mean_model, settings.seed), settings.init == "merge"
    held = runner.share(virtual)

    def prepare(k: int) -> Future:
        arguments = (settings.family, k, or_none(settings.n_virtual), n_records, merged)
        return runner.submit("draw-virtual", Refit.of, held, *arguments)

    k, criterion, found = or_none(settings.n_components), dict[int, float](), []
    if k is None:
        most = min(MAX_CHOSEN, mean_model.n_components)
        criterion, chosen = _choose_k(runner, prepare(most), most, progress)
        k, found = chosen.n_components, [chosen]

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
    ranked = sorted(restarts, key=lambda each: -each.score)
    others = [each.model for each in ranked if not _alike(each.model, fit.model)]
    return GlobalFit(fit, n_virtual, criterion, others)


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
    runner: Runner, shared: Future, most: int, progress: Progress
) -> tuple[dict[int, float], Model]:
    """Try k = 1, 2, ... until the criterion has stopped improving."""
    criterion: dict[int, float] = {}
    models = {}
    with progress.stage("Choosing the number of clusters") as step:
        for first in range(1, most + 1, PATIENCE):
            tried = range(first, min(first + PATIENCE, most + 1))
            pending = runner.spread("choose-k", Refit.criterion, [(shared, k) for k in tried])
            for k, (value, model) in zip(tried, runner.gather(pending), strict=True):
                criterion[k], models[k] = value, model
                step()
            chosen = min(criterion, key=criterion.__getitem__)
            if chosen + PATIENCE <= tried[-1]:
                break
    return criterion, models[chosen]
