"""`dmc audit`: what a release holds and reveals, in plain words."""

from typing import Annotated, Any

import typer

from dmc_dask.cli import options as opt
from dmc_dask.cli.display import announce_compilation, counted, say, show_table
from dmc_dask.cli.privacy import protection
from dmc_dask.cli.reading import with_reading
from dmc_dask.cli.site import File
from dmc_dask.cli.study import with_study

_CURES = "fewer columns, --covariance diag for Gaussians, or --epsilon"
_VERDICTS = (
    (0.55, "hardly better than guessing"),
    (0.65, "a little better than guessing"),
    (0.8, f"clearly better than guessing: consider {_CURES}"),
    (2.0, f"reliably: do not send this; use {_CURES}"),
)


@with_study
@with_reading
def audit(
    release: Annotated[str, typer.Argument(metavar="SITE.json", help="The release to examine.")],
    file: File,
    *,
    held_out: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Like records that had no part in the release; else half of FILE is refitted.",
        ),
    ] = None,
    top: Annotated[int, typer.Option(min=1, max=40, help="How many exposed records to list.")] = 5,
    seed: opt.Seed = 0,
    reading: Any,
    study: Any,
) -> None:
    """Tell a site's owner what a release reveals. The answer names records: keep it at the site."""
    from dmc_dask.estimators.auditing import audit as examine

    reading = study.reading(reading) if study else reading
    with opt.about(file if held_out is None else f"{file} or {held_out}"), announce_compilation():
        found = examine(release, file, held_out, reading=reading, top=top, random_state=seed)
    say("\n".join(_holds(found)))
    say("\n".join(_reveals(found, refitted=held_out is None)))
    named = any(record.id for record in found.most_exposed)
    show_table(
        "Most exposed records",
        ["Record", "Bits", "Below the mean", *["Id"] * named],
        [
            (r.row, f"{r.bits:.1f}", f"{found.log_privacy - r.bits:.1f}", *[r.id] * named)
            for r in found.most_exposed
        ],
    )


def _holds(found: Any) -> list[str]:
    release, model = found.release, found.release.model
    n_levels = sum(map(len, model.schema.levels.values()))
    names = f"the names of {len(model.schema.columns):,} columns" if model.schema.named else ""
    levels = f"{n_levels:,} levels or symbols" if n_levels else ""
    parts = [f"a count of {release.n_records:,} records", names, levels]
    lines = [
        f"What leaves site {release.site}",
        f"  The share, centre and spread of {counted(model.n_components, 'group')} of records "
        f"({model.family.name} components), and {', '.join(filter(None, parts))}.",
        f"  {protection(release)}",
        f"  Smallest group: about {found.smallest_group:,} records, by its stated share.",
        f"  Size: {found.release_bytes:,} bytes, against {found.data_bytes:,} bytes of data "
        f"({found.release_bytes / found.data_bytes:.1%}).",
    ]
    if found.n_records != release.n_records and not release.privacy.epsilon:
        lines.append(
            f"  Note: the file has {found.n_records:,} records, so the release was not made from "
            "it as it is now. The figures below may not describe this release."
        )
    return lines


def _reveals(found: Any, refitted: bool) -> list[str]:
    worst, test = found.most_exposed[0], found.membership
    lines = [
        "\nWhat it reveals",
        f"  Log-privacy: {found.log_privacy:.1f} bits. Each bit doubles the guesses that it takes "
        f"to hit a typical record from the release, where a hit is {found.unit}.",
        f"  Worst record: number {worst.row:,}, with {worst.bits:.1f} bits.",
    ]
    if test is None:
        return [*lines, "  Membership: not tested, as half of the site is too small to release.\n"]
    verdict = next(text for limit, text in _VERDICTS if test.auc < limit)
    how = "by refitting on half of the records" if refitted else "against the held-out records"
    return [
        *lines,
        f"  Membership: AUC {test.auc:.3f} +/- {test.standard_error:.3f} (plain {test.plain:.3f}, "
        f"calibrated {test.calibrated:.3f}; 0.5 is guessing), {how}.",
        f"  Someone who already holds a record can tell whether it is at this site {verdict}.\n",
    ]
