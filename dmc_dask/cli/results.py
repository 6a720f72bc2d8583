"""A run as the terminal shows it: the report's main tables."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from dmc_dask.cli.display import say, show_table
from dmc_dask.findings.stability import PATTERN
from dmc_dask.io.runs import Run
from dmc_dask.report.disagreement import differences, disagreements, own_clusters
from dmc_dask.report.findings import Pages
from dmc_dask.report.methods import choices, counted_records, membership
from dmc_dask.report.run import matched_releases, pages_of
from dmc_dask.report.words import counted, fixed, listed, percent, size, trait_values, whole

_MAX_CLUSTERS = 6  # side by side, in a line of the terminal
_MAX_APART = 5  # sites whose differences are named


def show_run(run: Run) -> None:
    summary, found = run.summary, pages_of(run)
    sites = summary["sites"] | summary["small_sites"]
    records = counted_records(run)
    say(f"\n{counted(found.k, 'cluster')} from {records} at {counted(len(sites), 'site')}.")
    say("\n".join([*choices(run), ""]))
    if curve := summary["criterion"]:
        least = min(point["value"] for point in curve)
        rows = [(p["k"], whole(p["value"] - least), "chosen" * (p["k"] == found.k)) for p in curve]
        show_table("Choice of k (lower is better)", ["k", "Criterion above the best", ""], rows)
    show_findings(found)
    main = _main_clusters(found)
    blank = {name: None for name in summary["small_sites"] if name not in main}
    if told := [(s, *_site_cells(sites[s]), main.get(s, "")) for s in sites if s not in blank]:
        show_table("Sites", ["Site", "Records", "Components", "Sent", "KL", "Main clusters"], told)
    if blank:
        say(f"{counted(len(blank), 'site')} joined only the sums: {listed([*blank])}.")
    if found.counted and summary["findings"]["min_records"]:
        say("The clusters' counts carry noise, so they need not add up to the sites' records.")
    say("Stability: 1 if resampling always finds the cluster again. ≈: an estimate, not a count.")
    if told:
        say("Components: in the site's own release. KL: how far the result lies from that release.")
    say(f"\n{membership(run)}\n")
    for note in (*summary["notes"], *_doubts(run, found)):
        say(f"Note: {note}")
    if apart := [each.site for each in disagreements(run) if each.stands_out]:
        releases = matched_releases(run)
        for site in apart[:_MAX_APART]:
            how = _traits(differences(releases[site].model, run.mean_model))
            say(f"Note: Site {site!r} differs from the rest. Its release estimates {how}.")
        if rest := apart[_MAX_APART:]:
            say(f"Note: So do {listed(rest)}; see the report.")


def show_findings(found: Pages) -> None:
    """The clusters, and their outcomes."""
    rows = [
        (
            c["cluster"],
            percent(c["share"], 1),
            whole(c["n"]),
            fixed(c[found.firmness], 2),
            " ".join(c["words"][:8]) if "words" in c else _traits(c["traits"]),
        )
        for c in found.clusters
    ]
    show_table(
        "Clusters" if found.counted else "Clusters, as the model estimates them",
        [
            "Label",
            "Share",
            found.unit.capitalize(),
            found.firmness.capitalize(),
            "What sets it apart (overall)",
        ],
        rows,
    )
    if found.outcomes:
        shown = range(min(found.k, _MAX_CLUSTERS))
        show_table(
            "Outcomes, with 95% intervals",
            ["Outcome", *(f"Cluster {j}" for j in shown)],
            [
                (
                    row.name,
                    *(
                        " ".join([c.text, *map("({})".format, c.details)])
                        for c in row.cells[: len(shown)]
                    ),
                )
                for outcome in found.outcomes
                for row in outcome.rows[: outcome.n_main]
            ],
        )
    if found.withheld:
        say(found.withheld + "\n")


def _doubts(run: Run, found: Pages) -> Iterator[str]:
    if weak := [c["cluster"] for c in found.clusters if round(c["stability"], 2) < PATTERN]:
        yield (
            f"Stability is below {PATTERN} for cluster{'s' * (len(weak) > 1)} {listed(weak)}. "
            "Another sample of people would often be divided otherwise, so do not rely on "
            f"{'them' if weak[1:] else 'it'}."
        )
    if owned := own_clusters(run):
        pairs = listed([f"#{j} at {site}" for site, own in owned.items() for j in own])
        yield (
            f"Some clusters lie mostly at one site: {pairs}. They may show how the sites measure "
            "or recruit, rather than kinds of people."
        )


def _traits(traits: list[dict[str, Any]]) -> str:
    return ", ".join("{} {} ({})".format(each["name"], *trait_values(each)) for each in traits[:3])


def _site_cells(site: Mapping[str, Any]) -> tuple:
    kl = fixed(site["kl"], 2) if "kl" in site else ""
    return whole(site["records"]), site.get("components", 0), size(site["bytes_sent"]), kl


def _main_clusters(found: Pages) -> dict[str, str]:
    table = found.tables["sites"]
    table = table[table["share"] >= 0.005].sort_values("share", ascending=False)
    main: dict[str, list[str]] = {}
    for row in table.itertuples():
        main.setdefault(row.site, []).append(
            f"#{row.cluster} {'≈' * row.estimated}{percent(row.share)}"
        )
    return {site: ", ".join(own[:3]) for site, own in main.items()}
