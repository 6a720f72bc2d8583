"""`dmc audit`: a verdict on a release or on a whole ledger, in plain words."""

import os
from dataclasses import replace
from typing import Annotated, Any

import typer

from dmc_dask.cli import options as opt
from dmc_dask.cli.display import announce_compilation, say, show_table
from dmc_dask.cli.reading import with_reading
from dmc_dask.cli.study import with_study
from dmc_dask.errors import DmcError

_NAMES = 100  # listed in the terminal


def _path(metavar: str, text: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=text)


@with_study
@with_reading
def audit(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="SITE.json|HOME",
            help="A release. For a whole ledger: a site's home, or its file if it was given none.",
        ),
    ],
    file: Annotated[
        str | None, typer.Argument(metavar="[FILE]", help="The site's file or folder.")
    ] = None,
    *,
    output: Annotated[str | None, _path("PAGE.html", "Write the verdict as a page.", "-o")] = None,
    held_out: Annotated[
        str | None,
        _path(
            "FILE", "Like records that had no part in the release; else half of FILE is refitted."
        ),
    ] = None,
    home: Annotated[str | None, _path("DIR", "The home that holds the release's ledger.")] = None,
    previous: Annotated[
        str | None, _path("OLD.json", "The release to compare with; else the ledger's last.")
    ] = None,
    min_records: Annotated[int | None, _path("N", "The limit on a group's size: 11.")] = None,
    max_auc: Annotated[float | None, _path("AUC", "The limit on membership: 0.62.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 if it fails.")] = False,
    top: Annotated[int, typer.Option(min=1, max=40, help="How many exposed records to list.")] = 5,
    seed: opt.Seed = 0,
    force: opt.Force = False,
    reading: Any,
    study: Any,
) -> None:
    """Tell a site's owner what a release, or all that the site has answered, reveals."""
    from dmc_dask.estimators import auditing
    from dmc_dask.io.atomic import check_target, write_text
    from dmc_dask.privacy.policy import Privacy
    from dmc_dask.report.audit import audit_page, headline, sections

    if output:
        opt.refuse_input_as_output(output, *filter(None, [subject, file, held_out, previous]))
        check_target(output, force)
    limits = study.privacy if study else None
    given = {"min_records": min_records, "max_auc": max_auc}
    if given := {name: value for name, value in given.items() if value is not None}:
        limits = replace(limits or Privacy(), **given)
    reading = study.reading(reading) if study else reading
    options = {"reading": reading, "limits": limits, "random_state": seed}
    found: Any
    with opt.about(" or ".join(filter(None, [file or subject, held_out]))), announce_compilation():
        if file and not os.path.isdir(subject):
            found = auditing.audit(
                subject, file, held_out, home=home, previous=previous, top=top, **options
            )
        elif subject.lower().endswith(".json") or held_out or previous or home:
            raise DmcError(
                "To audit a release, give it and the site's file: dmc audit SITE.json FILE"
            )
        else:
            records = file if os.path.isdir(subject) else subject
            found = auditing.audit_ledger(subject, records, **options)

    for title, lines, header, rows in sections(found, _NAMES):
        if lines:
            say("\n  ".join([title, *lines]))
        if rows:
            show_table("" if lines else title, header, rows)
        say("")
    if exposed := getattr(found, "most_exposed", None):
        say(f"Worst record: number {exposed[0].row:,}, with {exposed[0].bits:.1f} bits.")
        named = any(record.id for record in exposed)
        show_table(
            "Most exposed records; keep this list at the site",
            ["Record", "Bits", *["Id"] * named],
            [(r.row, f"{r.bits:.1f}", *[r.id] * named) for r in exposed],
        )
    say(f"\n{headline(found)}")
    if output:
        write_text(output, audit_page(found), replace=force)
        say(f"The page, which names no record, is {output}.")
    if strict and not found.passed:
        raise typer.Exit(1)
