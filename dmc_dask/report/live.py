"""The contents of the dashboard's `dmc` tab."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dmc_dask.report.plots import convergence
from dmc_dask.report.render import render

# Bokeh wraps the markup in a box that is only as wide as its text.
STYLE = render("style.css") + ".bk-clearfix { width: 100%; }"


def show_runs(runs: Sequence[Mapping[str, Any]]) -> str:
    plots = [convergence(run.get("convergence", ())) for run in runs]
    return render("live.html", runs=list(zip(runs, plots, strict=True)))
