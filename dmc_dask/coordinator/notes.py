"""What a user should be told of a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from dmc_dask.coordinator.refit import Report
from dmc_dask.io.runs import Run
from dmc_dask.mixture.outlines import listed
from dmc_dask.privacy.release import Release
from dmc_dask.protocol.sums import Introduction

_FEW_COPIES = 0.05  # of the records; real exports often hold a few percent of rows twice


def run_notes(run: Run) -> Iterator[str]:
    summary, sites, k = run.summary, run.summary["sites"], run.model.n_clusters
    summed = summary["rounds"]["exchanges"] > 0
    for name, cause in summary["left_out"].items():
        yield f"Site {name!r} is left out. {cause}"
    counts = "The rounds may lack it, and" if summed else "Its release counts, but"
    for name, cause in summary["lost"].items():
        yield f"Site {name!r} was lost. {counts} it has no labels. {cause}"
    yield from _absent_columns(sites, run.model.absent_columns(), summed)
    if isinstance(asked := summary["settings"]["n_components"], int) and k < asked:
        yield (
            f"The {'records' if summed else 'releases'} support only {k} of the {asked} clusters "
            "asked for, so the model has fewer."
        )
    made_for = max((release.asked[0] or k for release in run.releases), default=k)
    if made_for < k and not summed:
        yield (
            f"The releases were made with -k {made_for}, so they may be too coarse for {k} "
            f"clusters. Have the sites release again with -k {k}."
        )
    coarse = all(r.model.n_components == 1 and r.asked[1] is None for r in run.releases)
    if k > 1 and coarse and not summed:
        noisy = any(release.privacy.epsilon for release in run.releases)
        yield (
            "No site had the records for more than one component, so the clusters only tell the "
            f"sites apart{', or their noise. Try a larger epsilon' if noisy else ''}."
        )


def weight_notes(reports: Mapping[str, Report]) -> Iterator[str]:
    """Whoever gives one site a weight of 2 hardly means it to count for two records."""
    unweighted = [name for name, report in reports.items() if report.weight == report.n_records]
    slight = [name for name, report in reports.items() if report.weight < report.n_records / 10]
    if unweighted and slight:
        total = sum(report.weight for report in reports.values())
        share = sum(reports[name].weight for name in slight) / total
        yield (
            f"Only {share:.1%} of the weight lies with {listed(slight)}, since a site without a "
            f"weight counts its records. Give a weight to {listed(unweighted)} too."
        )


def copies_note(
    releases: Mapping[str, Release], joined: Mapping[str, Introduction]
) -> Iterator[str]:
    """A release states its site's ids, or for want of those its rows."""
    records = sum(release.n_records for release in releases.values())
    if (copies := records - sum(joined[site].people for site in releases)) > _FEW_COPIES * records:
        yield (
            f"{copies:,} records are copies of others, and count as the same people in the fit and "
            "the tables. If they are different people, give their --id. A record too detailed to "
            "recur by chance counts once even then."
        )


def _absent_columns(sites: Mapping[str, Any], unused: list[str], summed: bool) -> Iterator[str]:
    lacking: dict[str, list[str]] = {}
    for name, site in sites.items():
        for column in site["absent_columns"]:
            lacking.setdefault(column, []).append(name)
    for column, names in lacking.items():
        source = "the totals" if summed and len(names) == len(sites) else "the other sites"
        outcome = "plays no part" if column in unused else f"is learned from {source}"
        yield f"Column {column!r} is absent or too sparse at {listed(names)}, so it {outcome}."
