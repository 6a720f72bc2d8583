"""The report of a run. A `Run` holds only what has passed the gate."""

from __future__ import annotations

from dataclasses import replace

from dmc_dask.io.runs import Run
from dmc_dask.privacy.matching import matched_models
from dmc_dask.privacy.policy import Privacy
from dmc_dask.report.component_map import component_map
from dmc_dask.report.disagreement import disagreements, own_clusters
from dmc_dask.report.plots import Point, Series, convergence, plot
from dmc_dask.report.render import MAX_ROWS, render

_STABLE = 0.75  # the usual bar for a cluster's mean Jaccard index


def run_report(run: Run) -> str:
    summary, ranked = run.summary, disagreements(run)
    sites, names = summary["sites"], [release.site for release in run.releases]
    matched = zip(run.releases, matched_models(run.releases, names), strict=True)
    releases = {release.site: replace(release, model=model) for release, model in matched}
    least = min((each["bic"] for each in summary["criterion"]), default=0)
    criterion = [
        Point(each["k"], each["bic"] - least, label="chosen" * best, marked=best)
        for each in summary["criterion"]
        for best in [each["bic"] == least]
    ]
    few = len(sites) <= 12
    trade_off = [
        Point(bits, each.kl, label=each.site * (few or each.stands_out), marked=each.stands_out)
        for each in ranked[:MAX_ROWS]
        if (bits := sites[each.site]["privacy"]["log_privacy_bits"]) is not None
    ]
    return render(
        "run.html",
        run=summary,
        darkest=max(max(site["cluster_shares"]) for site in sites.values()),
        ranked=ranked,
        owned=own_clusters(run),
        unstable=[each["label"] for each in summary["clusters"] if each["stability"] < _STABLE],
        ungated=[release.site for release in run.releases if not _protected(release.privacy)],
        map=component_map(run.model, [releases[each.site] for each in ranked]),
        convergence=convergence(summary["convergence"]),
        criterion=plot([Series(criterion)], "Clusters", "BIC above the best"),
        trade_off=plot(
            [Series(trade_off, joined=False)],
            "Log-privacy, bits",
            "Divergence from the global model, nats",
        ),
    )


def _protected(privacy: Privacy) -> bool:
    return privacy.gated or privacy.epsilon is not None
