"""What a run found, as plain data, from the releases alone."""

from __future__ import annotations

import platform
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from itertools import chain
from typing import Any

import numpy as np

from dmc_dask import __version__
from dmc_dask.dataflow.attendance import Attendance
from dmc_dask.dataflow.refit import GlobalFit
from dmc_dask.dataflow.settings import Settings
from dmc_dask.io.formats import VERSION, release_json
from dmc_dask.io.runs import Run
from dmc_dask.mixture.divergences import compare
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.rounds import Report
from dmc_dask.privacy.release import Release

_SITES_PER_TASK = 16


def summarise(
    run: Run,
    reports: Mapping[str, Report],
    result: GlobalFit,
    order: np.ndarray,
    settings: Settings,
    attendance: Attendance,
) -> dict[str, Any]:
    """order: which of the refit's components each of the run's clusters is."""
    runner, progress, left_out = attendance.runner, attendance.progress, attendance.left_out
    lost = {name: cause for name, cause in attendance.missing.items() if name not in left_out}
    model, pairs = run.model, [(release, reports[release.site].model) for release in run.releases]
    pending = [
        runner.submit(
            "compare-sites", _describe, model, pairs[i : i + _SITES_PER_TASK], settings.seed
        )
        for i in range(0, len(pairs), _SITES_PER_TASK)
    ]
    sites = dict(chain.from_iterable(progress.gather("Comparing the sites", runner, pending)))
    total_weight = sum(report.weight for report in reports.values())
    extra: Counter[str] = Counter()
    for release in run.round_releases:
        extra[release.site] += len(release_json(release).encode())
    for name, site in sites.items():
        site["weight"] = reports[name].weight / total_weight
        site["round_bytes"] = extra[name]
        site["bytes_sent"] += extra[name]

    progress.board.refitted(result.fit.history, model.weights)
    n_records = sum(site["records"] for site in sites.values())
    sizes = np.sum([s["records"] * np.array(s["cluster_shares"]) for s in sites.values()], axis=0)
    profiles = model.family.profile(model.components, model.weights, model.schema)
    clusters = [
        {
            "label": j,
            "weight": float(model.weights[j]),
            "records": round(sizes[j]),
            "stability": round(float(result.stability[order[j]]), 3),
            "traits": [trait._asdict() for trait in profiles[j]],
        }
        for j in range(model.n_components)
    ]
    return {
        "format": "dmc-run",
        "version": VERSION,
        "settings": settings.to_json(),
        "seed": settings.seed,
        "versions": versions(),
        "timings": progress.seconds,
        "n_components": model.n_components,
        "records": n_records,
        "n_virtual": result.n_virtual,
        "cost": sum(site["weight"] * site["kl"] for site in sites.values()),
        "convergence": [float(value) for value in result.fit.history],
        "converged": result.fit.converged,
        "criterion": [{"k": k, "bic": float(value)} for k, value in result.criterion.items()],
        "clusters": clusters,
        "sites": sites,
        "left_out": left_out,
        "lost": lost,
        "notes": _absences(left_out, lost) + _notes(model, settings, sites),
    }


@cache
def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("numpy", "numba", "dask", "zarr")}
    return {"dmc_dask": __version__, "python": platform.python_version(), **libraries}


def _describe(
    model: Model, pairs: Sequence[tuple[Release, Model]], seed: int
) -> list[tuple[str, dict[str, Any]]]:
    described = []
    for release, local in pairs:
        local = local.conform(model.schema)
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


def _absences(left_out: Mapping[str, str], lost: Mapping[str, str]) -> list[str]:
    return [f"Site {name!r} is left out. {cause}" for name, cause in left_out.items()] + [
        f"Site {name!r} was lost. Its release counts, but it has no labels. {cause}"
        for name, cause in lost.items()
    ]


def _notes(model: Model, settings: Settings, sites: Mapping[str, Any]) -> list[str]:
    notes = []
    lacking: dict[str, list[str]] = {}
    for name, site in sites.items():
        for column in site["absent_columns"]:
            lacking.setdefault(column, []).append(name)
    for column, names in lacking.items():
        where = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        outcome = "plays no part" if len(names) == len(sites) else "is learned from the other sites"
        notes.append(f"Column {column!r} is absent or too sparse at {where}, so it {outcome}.")
    if settings.n_components != "auto" and model.n_components < int(settings.n_components):
        notes.append(
            f"The releases support only {model.n_components} of the {settings.n_components} "
            "components asked for, so the model has fewer."
        )
    return notes
