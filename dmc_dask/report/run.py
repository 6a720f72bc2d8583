"""The report of a run. A `Run` holds only what has left the sites."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dmc_dask.coordinator.matching import matched_models
from dmc_dask.io.atomic import Location
from dmc_dask.io.runs import Run
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.release import Release
from dmc_dask.report.component_map import component_map, draw_map
from dmc_dask.report.disagreement import differences, disagreements, own_clusters
from dmc_dask.report.findings import Pages
from dmc_dask.report.methods import choices, counted_records, membership, methods
from dmc_dask.report.plots import Axis, Plot, Point, Series, convergence, plot
from dmc_dask.report.render import MAX_ROWS

_EXPLAINED = 12  # sites whose differences are named


def pages_of(run: Run) -> Pages:
    summary, facts = run.summary, run.summary["findings"]
    # Records need not be people. An owner's id shows in a count that noise cannot explain.
    fewer = facts["people"] < 0.98 * summary["records"] - 3 * facts["min_records"]
    by_person = fewer or summary["settings"]["reading"].get("id")
    return Pages(run.model, run.tables, facts, "people" if by_person else "records")


def run_report(run: Run, figures: Location | None = None, overwrite: bool = False) -> str:
    """figures: a folder in which to save the page's figures."""
    summary, found, ranked = run.summary, pages_of(run), disagreements(run)
    releases, apart = matched_releases(run), [each.site for each in ranked if each.stands_out]
    layout = component_map(run.model, [releases[each.site] for each in ranked]) if ranked else None
    trade_off = [
        Point(bits, each.kl, 0, each.site * (len(ranked) <= 12 or each.stands_out), each.stands_out)
        for each in ranked[:MAX_ROWS]
        if (bits := releases[each.site].log_privacy) is not None
    ]
    drawn = {
        "map": layout and draw_map(layout, run.model, apart),
        "rounds": convergence(summary["rounds"]["convergence"], "Round"),
        "choice-of-k": _choice(summary["criterion"], found.k),
        "privacy": plot([Series(trade_off, joined=False)], "Log-privacy, bits", "Divergence, nats"),
    }
    drawn["convergence"] = None if drawn["rounds"] else convergence(summary["convergence"])
    for name, figure in drawn.items():
        found.save(name, [figure])
    return found.page(
        "run.html",
        figures,
        overwrite,
        run=summary,
        records=counted_records(run),
        choices=choices(run),
        fits=run.tables["fit"].to_dict("records"),
        ranked=ranked,
        apart=apart,
        differences={s: differences(releases[s].model, run.mean_model) for s in apart[:_EXPLAINED]},
        owned=own_clusters(run),
        ungated=[release.site for release in run.releases if not _protected(release.privacy)],
        layout=layout,
        drawn=drawn,
        methods=methods(run),
        membership=membership(run),
    )


def matched_releases(run: Run) -> dict[str, Release]:
    """By site, with the columns under common names."""
    names = [release.site for release in run.releases]
    models = matched_models(run.releases, names) if names else []
    return {r.site: replace(r, model=model) for r, model in zip(run.releases, models, strict=True)}


def _choice(criterion: list[dict[str, Any]], chosen: int) -> Plot | None:
    if not criterion:
        return None
    least, ks = min(each["value"] for each in criterion), [each["k"] for each in criterion]
    points = [
        Point(k, each["value"] - least, label="chosen" * (k == chosen), marked=k == chosen)
        for k, each in zip(ks, criterion, strict=True)
    ]
    counts = Axis.counting("Clusters", range(min(ks), max(ks) + 1), min(ks))
    return plot([Series(points)], counts, "Criterion above the best")


def _protected(privacy: Privacy) -> bool:
    return privacy.gated or privacy.epsilon is not None
