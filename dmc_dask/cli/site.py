"""The commands that a site's owner runs."""

from pathlib import Path
from typing import Annotated, Any

import typer

from dmc_dask.cli import options as opt
from dmc_dask.cli.display import announce_compilation, counted, say, show_table
from dmc_dask.cli.privacy import protection, with_privacy
from dmc_dask.cli.reading import with_reading
from dmc_dask.cli.study import with_study
from dmc_dask.errors import DmcError

File = Annotated[str, typer.Argument(metavar="FILE", help="The site's file or folder.")]


@with_study
@with_reading
@with_privacy
@opt.with_family
def release(
    file: File,
    *,
    k: opt.K,
    output: Annotated[str, typer.Option("-o", metavar="SITE.json", help="The file to write.")],
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="The site's name; by default FILE's stem.")
    ] = None,
    local_k: opt.LocalK = "auto",
    seed: opt.Seed = 0,
    force: opt.Force = False,
    home: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Keep the ledger here, and not in the user's state folder."
        ),
    ] = None,
    family: Any,
    privacy: Any,
    reading: Any,
    study: Any,
) -> None:
    """Fit a site's records and write what may leave it: the site's half."""
    from dmc_dask.coordinator.settings import Settings
    from dmc_dask.coordinator.sites import Site, site_name
    from dmc_dask.io.atomic import check_target, write_text
    from dmc_dask.protocol.files import release_json
    from dmc_dask.protocol.messages import ReleaseRequest, new_run
    from dmc_dask.report.audit import names_that_leave
    from dmc_dask.site.ledger import Ledger

    name = Site(site or site_name(file)).name
    if study:
        family, privacy, reading = study.applied(family, privacy, reading, name)
    settings = Settings(
        opt.cluster_counts(k), family, family, opt.local_counts(local_k), privacy=privacy, seed=seed
    )
    opt.refuse_input_as_output(output, file)
    check_target(output, force)
    request = ReleaseRequest(
        run=new_run(),
        family=settings.family,
        clusters=settings.k_in_view,
        components=settings.local_counts(1)[0],
        privacy=privacy,
        seed=seed,
    )
    answer = _ask_own(request, name, file, reading, ledger=Ledger.within(home) if home else None)
    made, private, withheld = answer.release, answer.private, answer.private.withheld
    if made is None:
        raise DmcError(private.cause)
    text = release_json(made)
    write_text(output, text, replace=force)
    the = "about" if privacy.epsilon else "the"
    say(
        f"{output} describes {the} {made.n_records:,} records of site {name} by "
        f"{counted(made.model.n_components, 'component')}, in {len(text.encode()) / 1000:,.1f} kB."
    )
    say("\n".join([*names_that_leave([made], 100), protection(made)]))
    if private.budget:
        say(f"Of the budget of {private.budget:g}, {private.spent:g} is now spent.")
    elif private.spent:
        say(f"The releases of this file have now spent an epsilon of {private.spent:g} in all.")
    if privacy.gated and not privacy.epsilon:
        say(
            f"Withheld: {withheld['records']:,} outliers, {withheld['components']} "
            f"small components (merged into others) and {withheld['levels']} rare levels or terms."
        )
    if absent := made.model.absent_columns():
        say(f"Released as absent, for want of observed values: {', '.join(absent)}.")
    say(f"To see what it reveals: dmc audit {output} {file}{' --study STUDY.toml' * bool(study)}")


@with_study
@with_reading
def label(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model.json, or its run.")],
    file: File,
    *,
    output: Annotated[
        str, typer.Option("-o", metavar="OUT", help="Ends in .zarr, .csv or .parquet.")
    ],
    probabilities: opt.Probabilities = False,
    force: opt.Force = False,
    reading: Any,
    study: Any,
) -> None:
    """Label a file's records with a model."""
    from dmc_dask.coordinator.sites import site_name
    from dmc_dask.io.formats import read_model
    from dmc_dask.io.labels import check_labels_target
    from dmc_dask.protocol.messages import LabelRequest, new_run
    from dmc_dask.site.ledger import Ledger

    request = LabelRequest(run=new_run(), model=read_model(model), probabilities=probabilities)
    opt.refuse_input_as_output(output, file)
    check_labels_target(output, force)
    reading = study.reading(reading) if study else reading
    where = {"ledger": Ledger(), "labels": output, "replace": force}  # Nothing leaves the site.
    private = _ask_own(request, site_name(file), file, reading, **where).private
    *counts, n_empty = private.label_counts
    total, labels = sum(counts) + n_empty, [*enumerate(counts), *[(-1, n_empty)] * bool(n_empty)]
    rows = [(j, f"{n:,}", f"{n / max(total, 1):.1%}") for j, n in labels]
    show_table(f"{total:,} records", ["Label", "Records", "Share"], rows)
    if n_empty:
        say(f"Note: {counted(n_empty, 'empty record')} got the label -1.")
    for note in private.notes:
        say(f"Note: {note}")
    if not (reading.id or reading.sequence or request.model.reading.sequence):
        say("No ids were written, so the labels go by row. For ids, give --id or --study.")
    say(f"The labels are in {output}")


def _ask_own(request: Any, name: str, file: str, reading: Any, **settings: Any) -> Any:
    """The answer of a site whose owner runs this command, and so sees a refusal's full cause."""
    from dmc_dask.kernels.threads import allowed_threads
    from dmc_dask.protocol.messages import Refusal
    from dmc_dask.protocol.refusals import MEANINGS
    from dmc_dask.site.answer import answer
    from dmc_dask.site.local import LocalSite

    site = LocalSite(name, file, reading, threads=allowed_threads(), one_of_many=False, **settings)
    with opt.about(file), announce_compilation():
        if isinstance(made := answer(site, request), Refusal):
            raise MEANINGS[made.code][0](made.private.cause)
    return made
