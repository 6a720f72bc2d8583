"""`dmc check` and `dmc describe`: the sites before a fit, and a fitted model at other sites."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from dmc_dask.cli import options as opt
from dmc_dask.cli.cluster import MinSites, connected, with_cluster
from dmc_dask.cli.display import announce_compilation, progress_bars, say, show_table
from dmc_dask.cli.fit import chosen_sites
from dmc_dask.cli.privacy import with_privacy
from dmc_dask.cli.reading import with_reading
from dmc_dask.cli.study import with_mailbox, with_study
from dmc_dask.errors import DmcError

if TYPE_CHECKING:
    from dmc_dask.coordinator.checks import Checks

_SIDE_BY_SIDE = 8  # sites in the terminal; -o has them all
_COLUMNS = 30


@with_study
@with_mailbox
@with_cluster
@with_reading
@with_privacy
@opt.with_family
def check(
    files: opt.Files = None,
    *,
    output: Annotated[
        str | None, typer.Option("-o", metavar="OUT.csv", help="Also write the whole table.")
    ] = None,
    outcome: opt.Outcome = None,
    treatment: opt.Treatment = None,
    allow_difference: opt.AllowDifference = None,
    force: opt.Force = False,
    site: opt.Sites = None,
    min_sites: MinSites = None,
    access: Any,
    family: Any,
    privacy: Any,
    reading: Any,
    study: Any,
    post: Any,
) -> None:
    """Compare the sites' columns before a fit. It fails if they seem not to match."""
    from dmc_dask.coordinator.mail import resumed
    from dmc_dask.coordinator.settings import Settings
    from dmc_dask.dataflow.runs import run_check
    from dmc_dask.io.atomic import check_target, write_text
    from dmc_dask.io.runs import table_csv

    sites = chosen_sites(files, site, access.scheduler or post, study)
    if output:
        opt.refuse_input_as_output(output, *(files or ()))
        check_target(output, force)
    settings = Settings(
        1, family, family, privacy=privacy, reading=reading, min_sites=min_sites, study=study,
        outcomes=opt.outcomes(outcome, treatment),
        allow_difference=opt.split_names(allow_difference),
    )  # fmt: skip
    with (
        resumed(post, "check", sites, settings.to_json()) as mail,
        connected(access, () if post else sites),
        announce_compilation(),
        progress_bars() as listener,
    ):
        checks = run_check(sites, settings, None, mail, listener)
    if output:
        write_text(output, table_csv(checks.table), replace=force)
    _show_checks(checks)
    if checks.mismatches:
        raise checks.error(checks.mismatches)
    compared = len(checks.summaries) - len(checks.silent)
    say(
        f"No mismatch was found among {compared} sites."
        if compared > 1
        else "Too few sites could be compared."
    )


@with_study
@with_mailbox
@with_cluster
@with_reading
@with_privacy
def describe(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model.json, or its run.")],
    files: opt.Files = None,
    *,
    output: Annotated[str, typer.Option("-o", metavar="DIR", help="The folder to create.")],
    outcome: opt.Outcome = None,
    treatment: opt.Treatment = None,
    rounds: Annotated[
        str,
        typer.Option(
            metavar="N|auto",
            help="The most exchanges in which the model is refitted there, to see what replicates.",
        ),
    ] = "auto",
    force: opt.Force = False,
    site: opt.Sites = None,
    min_sites: MinSites = None,
    access: Any,
    privacy: Any,
    reading: Any,
    study: Any,
    post: Any,
) -> None:
    """Make a model's tables at any sites, and say how well its clusters replicate there."""
    from dmc_dask.cli.results import show_findings
    from dmc_dask.coordinator.mail import resumed
    from dmc_dask.coordinator.settings import Settings
    from dmc_dask.dataflow.runs import run_describe
    from dmc_dask.io.atomic import check_target, holds, staged
    from dmc_dask.io.formats import read_model
    from dmc_dask.io.runs import write_findings
    from dmc_dask.protocol.files import VERSION, model_json
    from dmc_dask.report.findings import Pages

    fitted, sites = read_model(model), chosen_sites(files, site, access.scheduler or post, study)
    opt.refuse_input_as_output(output, model, *(files or ()))
    if force and holds(output) and (holds(output, "model.json") or not holds(output, "tables")):
        raise DmcError(f"{output} is not from `dmc describe`, so --force will not replace it.")
    check_target(output, force)
    settings = Settings(
        1, fitted.family, fitted.family, rounds=opt.rounds(rounds), privacy=privacy,
        reading=reading, min_sites=min_sites, study=study,
        outcomes=opt.outcomes(outcome, treatment),
    )  # fmt: skip
    with (
        resumed(post, "describe", sites, settings.to_json(), model_json(fitted)) as mail,
        staged(output, replace=force) as folder,
        connected(access, () if post else sites),
        announce_compilation(),
        progress_bars() as listener,
    ):
        found = run_describe(fitted, sites, settings, None, mail, listener)
        summary = {"format": "dmc-description", "version": VERSION, "findings": found.facts}
        summary |= {"replication": found.facts["replication"], "notes": found.notes}
        write_findings(summary, found.tables, folder)
        shown = Pages(fitted, found.tables, found.facts)
        page = shown.page("description.html", folder / "figures", notes=found.notes)
        (folder / "report.html").write_text(page, encoding="utf-8")
    show_findings(shown)
    for line in (*found.facts["replication"], *(f"Note: {note}" for note in found.notes)):
        say(line)
    say(f"The tables are in {output}; open its report.html")


def _show_checks(checks: "Checks") -> None:
    from dmc_dask.mixture.outlines import listed

    table = checks.table
    sizes = table.groupby("site", sort=False)["n"].max()
    shown = {*sizes.nlargest(_SIDE_BY_SIDE).index}
    suspects = {(each.site, each.column) for each in checks.mismatches}
    rows = [
        (column, site, f"{own['n'].iloc[0]:,.0f}", _gaps(own), _values(own))
        for (column, site), own in table[
            table["site"].isin(shown | {s for s, _ in suspects})
        ].groupby(["column", "site"], sort=False)
        if site in shown or (site, column) in suspects
    ]
    for column in list(dict.fromkeys(row[0] for row in rows))[:_COLUMNS]:
        header = ["Site", "People", "Gaps", "Median (quartiles), or levels"]
        show_table(column, header, [row[1:] for row in rows if row[0] == column])
    if len(sizes) > _SIDE_BY_SIDE or table["column"].nunique() > _COLUMNS:
        say("Only the largest sites and the first columns are shown. -o writes them all.")
    summaries = [(column, site) for site, own in checks.summaries.items() for column in own]
    noise, site = max(((c.noise, site) for c, site in summaries if site in shown), default=(0, ""))
    if noise >= 0.03:
        say(
            f"Note: these figures carry noise, most of all at site {site!r}, where a share may be "
            f"off by {noise * 100:.0f} points and a median by as many percentiles."
        )
    spiked = [c.name for c, _ in summaries if c.codes and c.quantiles and not c.levels]
    if spiked := list(dict.fromkeys(spiked)):
        say(f"Note: the quartiles of {listed(spiked)} leave out the values listed beside them.")
    if checks.silent:
        say(f"Note: too few people to summarise so many columns at {listed(checks.silent)}.")
    for remark in checks.remarks:
        say(f"Note: {remark}")


def _gaps(rows: Any) -> str:
    return f"{share:.0%}" if (share := rows["missing"].iloc[0]) > 0 else "few or none"


def _values(rows: Any) -> str:
    numbers, levels = rows[rows["level"] == ""].dropna(subset="median"), rows[rows["level"] != ""]
    parts = [f"{row.level}: {row.share:.0%}" for row in levels.itertuples()][:12]
    for row in numbers.itertuples() if levels["share"].sum() < 0.9 else ():
        quartiles = f" ({row.q1:.4g} to {row.q3:.4g})" if row.q1 <= row.q3 else ""
        parts.insert(0, f"{row.median:.4g}{quartiles}")
    return ", ".join(parts)
