"""What a run found, as plain data, from the releases and the totals alone."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import version
from itertools import chain
from typing import Any

import numpy as np

from dmc_dask import __version__
from dmc_dask.coordinator.differential import PrivateSums
from dmc_dask.coordinator.notes import run_notes, weight_notes
from dmc_dask.coordinator.progress import Progress
from dmc_dask.coordinator.refit import GlobalFit, Report
from dmc_dask.coordinator.rounds import NO_ROUNDS, Rounds
from dmc_dask.coordinator.runner import Runner
from dmc_dask.coordinator.settings import Settings
from dmc_dask.io.runs import Run
from dmc_dask.mixture.divergences import compare
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.selection import Choice
from dmc_dask.privacy.precision import exact_aucs
from dmc_dask.privacy.release import Release
from dmc_dask.protocol.files import VERSION, release_json

_SITES_PER_TASK = 16


def summarise(
    runner: Runner,
    progress: Progress,
    run: Run,
    reports: Mapping[str, Report],
    result: GlobalFit | None,
    rounds: Rounds | None,
    private: PrivateSums | None,
    choice: Choice | None,
    settings: Settings,
    left_out: dict[str, str],
    lost: dict[str, str],
) -> dict[str, Any]:
    """result: None if the starts came from the totals."""
    model, pairs = run.model, [(release, reports[release.site].model) for release in run.releases]
    pending = [
        runner.submit(
            "compare-sites", _describe, model, pairs[i : i + _SITES_PER_TASK], settings.seed
        )
        for i in range(0, len(pairs), _SITES_PER_TASK)
    ]
    described = list(chain(*progress.gather("Comparing the sites", runner, pending)))
    sites = dict(described)
    total_weight = sum(report.weight for report in reports.values())
    extra: Counter[str] = Counter()
    small: dict[str, Any] = {}
    for name, joined in rounds.participants().items() if rounds else ():
        extra[name] += rounds.sums.bytes_sent if rounds else 0
        if name not in sites:
            small[name] = {"records": joined.records, "bytes_sent": extra[name]}
    for name, site in sites.items():
        site["weight"] = reports[name].weight / total_weight
        site["round_bytes"] = extra[name]
        site["bytes_sent"] += extra[name]

    history = result.fit.history if result else rounds.history if rounds else []
    criterion = choice.criterion if choice else {}
    progress.board.refitted(history, model.cluster_weights)
    released = sum(report.n_records for report in reports.values())
    n_records = released + sum(site["records"] for site in small.values())
    sizes = n_records * model.cluster_weights
    for site in sites.values():  # this corrects for a weight that is not the site's size
        sizes += (site["records"] - released * site["weight"]) * np.array(site["cluster_shares"])
    profiles = model.profiles()
    clusters = [
        {
            "label": j,
            "weight": float(model.cluster_weights[j]),
            "records": max(round(sizes[j]), 0),
            "traits": [trait._asdict() for trait in profiles[j]],
        }
        for j in range(model.n_clusters)
    ]
    summary = {
        "format": "dmc-run",
        "version": VERSION,
        "settings": settings.to_json(),
        "seed": settings.seed,
        "versions": versions(),
        "timings": progress.seconds,
        "n_components": model.n_clusters,
        "choices": [*model.describe(), *(choice.notes(model.n_clusters) if choice else ())],
        "records": n_records,
        "n_virtual": result.n_virtual if result else 0,
        "cost": sum(site["weight"] * site["kl"] for site in sites.values()),
        "convergence": [float(value) for value in history],
        "converged": result.fit.converged if result else bool(rounds and rounds.settled),
        "criterion": [{"k": k, "value": float(value)} for k, value in criterion.items()],
        "rounds": rounds.summary() if rounds else dict(NO_ROUNDS),
        "membership": _membership(run, rounds, private, n_records),
        "clusters": clusters,
        "sites": sites,
        "small_sites": small,
        "left_out": left_out,
        "lost": lost,
    }
    if private:
        summary |= private.summary()
    notes = run_notes(replace(run, summary=summary))
    return summary | {
        "notes": [
            *notes,
            *weight_notes(reports),
            *(rounds.notes() if rounds else private.cautions() if private else ()),
        ]
    }


def _membership(
    run: Run, rounds: Rounds | None, private: PrivateSums | None, n_records: int
) -> dict[str, float]:
    """About how well the final model tells the people behind it from others."""
    if rounds and rounds.sums.exchanges:
        aucs = exact_aucs(run.model, rounds.sums.roster.people)
    else:  # The model then shows no more than what it was made from.
        policies = [private.policy] if private else [release.privacy for release in run.releases]
        aucs = exact_aucs(run.model, n_records, max(policy.auc for policy in policies))
    return {"auc": round(aucs[0], 3), "worst": round(aucs[1], 3)}


@cache
def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("numpy", "numba", "dask", "zarr")}
    return {"dmc_dask": __version__, "python": platform.python_version(), **libraries}


def _describe(
    model: Model, pairs: Sequence[tuple[Release, Model]], seed: int
) -> list[tuple[str, dict[str, Any]]]:
    described = []
    for release, own in pairs:
        local = own.conform(model.schema)
        kl, shares = compare(local, model, min(2000, 4 * release.n_records + 200), seed)
        site = {
            "records": release.n_records,
            "components": local.n_components,
            "kl": kl.value,
            "kl_standard_error": kl.standard_error,
            "bytes_sent": len(release_json(release).encode()),
            "privacy": {**asdict(release.privacy), "log_privacy_bits": release.log_privacy},
            "cluster_shares": shares.round(4).tolist(),
            "absent_columns": local.absent_columns(),
        }
        described.append((release.site, site))
    return described
