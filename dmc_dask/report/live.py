"""The dashboard's `dmc` tab."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from dmc_dask.report.plots import convergence
from dmc_dask.report.render import render


def live_page(contents: str, patience: float) -> str:
    """The page, which asks for new contents as they change. patience: for those, in seconds."""
    return render("dashboard.html", contents=contents, patience=patience)


def live_contents(runs: Sequence[Mapping[str, Any]], sites: Mapping[str, str]) -> str:
    """sites: those that have connected, each with why it is not ready, or else with ""."""
    cards = [
        dict(
            run,
            started=datetime.fromtimestamp(run["started"], UTC),
            convergence=convergence(run.get("convergence", ())),
            rounds=convergence(run.get("rounds", ()), "Round"),
        )
        for run in runs
    ]
    ordered = sorted(sites.items(), key=lambda site: (not site[1], site[0]))
    return render("live.html", runs=cards, connected=ordered)
