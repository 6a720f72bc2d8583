"""How models, releases and fitted estimators show in a notebook."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from dmc_dask.io.runs import Run
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.release import Release
from dmc_dask.protocol.files import release_json
from dmc_dask.report.findings import traits
from dmc_dask.report.methods import counted_records
from dmc_dask.report.render import render
from dmc_dask.report.run import pages_of


def show_model(model: Model, title: str = "Model", release: Mapping[str, Any] | None = None) -> str:
    return render(
        "show_model.html", title=title, model=model, traits=traits(model), release=release
    )


def show_release(release: Release) -> str:
    facts = {
        "records": release.n_records,
        "bytes_sent": len(release_json(release).encode()),
        "privacy": asdict(release.privacy),
    }
    return show_model(release.model, f"Release of site {release.site}", facts)


def show_run(run: Run, title: str) -> str:
    return pages_of(run).page(
        "show_run.html", title=title, run=run.summary, records=counted_records(run)
    )


def show_consensus(summary: Mapping[str, Any], title: str) -> str:
    return render("show_consensus.html", title=title, consensus=summary)
