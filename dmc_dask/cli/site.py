"""The commands that a site's owner runs."""

import gc
from dataclasses import replace
from glob import glob
from pathlib import Path
from typing import Annotated, Any

import typer

from dmc_dask.cli import options as opt
from dmc_dask.cli.cluster import with_tls
from dmc_dask.cli.display import announce_compilation, counted, say, show_table
from dmc_dask.cli.privacy import protection, with_privacy
from dmc_dask.cli.reading import with_reading
from dmc_dask.errors import DataError, DmcError

File = Annotated[str, typer.Argument(metavar="FILE", help="The site's file or folder.")]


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
        typer.Option(metavar="DIR", help="Keep a log and the budget here, as `dmc worker` does."),
    ] = None,
    family: Any,
    privacy: Any,
    reading: Any,
) -> None:
    """Fit a site's records and write what may leave it: the site's half."""
    from dmc_dask.coordinator.settings import Settings
    from dmc_dask.dataflow.owner import release_first
    from dmc_dask.dataflow.sites import Holding, Site, site_name
    from dmc_dask.io.atomic import check_target, write_text
    from dmc_dask.io.formats import release_json
    from dmc_dask.io.ledger import Ledger
    from dmc_dask.io.records import read_records
    from dmc_dask.kernels.threads import allowed_threads

    name = Site(site or site_name(file)).name
    settings = Settings(
        opt.count(k), family, family, opt.local_counts(local_k), privacy=privacy, seed=seed
    )
    opt.refuse_input_as_output(output, file)
    check_target(output, force)
    if home:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    holding = Holding(name, file, home=home, ledger=Ledger.within(home) if home else None)
    with opt.about(file), announce_compilation():
        records = read_records(file, family, reading, threads=allowed_threads())
        made, withheld, balance = release_first(holding, records, *settings.requests(1))
    text = release_json(made)
    write_text(output, text, replace=force)
    the = "about" if privacy.epsilon else "the"
    say(
        f"{output} describes {the} {made.n_records:,} records of site {name} by "
        f"{counted(made.model.n_components, 'component')}, in {len(text.encode()) / 1000:,.1f} kB."
    )
    say(protection(made))
    if balance:
        say(f"Of the budget of {balance.budget:g}, {balance.spent:g} is now spent.")
    if privacy.gated and not privacy.epsilon:
        say(
            f"Withheld: {withheld.records:,} far or empty records, {withheld.components} small "
            f"components (merged into others) and {withheld.levels} rare levels or symbols."
        )
    if absent := made.model.absent_columns():
        say(f"Released as absent, for want of observed values: {', '.join(absent)}.")
    say(f"To see what it reveals: dmc audit {output} {file}")


@with_reading
def label(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model.json, or its run.")],
    file: File,
    *,
    output: Annotated[
        str, typer.Option("-o", metavar="OUT", help="Ends in .zarr, .csv or .parquet.")
    ],
    force: opt.Force = False,
    reading: Any,
) -> None:
    """Label a file's records with a model."""
    from dmc_dask.coordinator.notes import Outline, labelling_notes
    from dmc_dask.dataflow.site_tasks import labelled
    from dmc_dask.io.formats import read_model, run_reading
    from dmc_dask.io.labels import write_labels
    from dmc_dask.io.records import read_records
    from dmc_dask.io.suspects import respelled
    from dmc_dask.kernels.threads import allowed_threads

    fitted = read_model(model)
    reading = _like_the_fit(reading, run_reading(model), file)
    opt.refuse_input_as_output(output, file)
    outlines: list[Outline] = []

    def outlining(block: Any) -> Any:
        if not outlines or block.schema != outlines[-1].schema:
            if complaint := respelled(block, fitted.schema, reading.keep):
                raise DataError(f"{complaint} Spell them alike, or keep them apart with --keep.")
            outlines.append(Outline.of_records(block))
        return block

    with opt.about(file), announce_compilation():
        records = read_records(file, fitted.family, reading, fitted.schema, allowed_threads())
        parts = labelled(fitted, records.through(outlining))
        id_name = reading.sequence or reading.id
        counts = write_labels(
            output, parts, replace=force, n_labels=fitted.n_components, id_name=id_name
        )
    total = max(counts.sum(), 1)
    names = [*range(len(counts) - 1), -1]
    rows = [
        (j, f"{n:,}", f"{n / total:.1%}") for j, n in zip(names, counts, strict=True) if n or j >= 0
    ]
    show_table(f"{counts.sum():,} records", ["Label", "Records", "Share"], rows)
    if counts[-1]:
        say(f"Note: {counts[-1]:,} empty records are labelled -1.")
    for note in labelling_notes(fitted, outlines):
        say(f"Note: {note}")
    say(f"The labels are in {output}")


def _like_the_fit(reading: Any, fits: Any, file: str) -> Any:
    """Add those of the fit's options without which the file would be misread, and say so."""
    from dmc_dask.io.records import has_column
    from dmc_dask.records.schema import column_key

    taken = {"missing": fits.missing} if fits.missing and not reading.missing else {}
    ignored = set(map(column_key, reading.ignore))
    for role, own in ("sequence", reading.sequence or reading.id), ("step", reading.step):
        name = getattr(fits, role)
        if name and not own and column_key(name) not in ignored and has_column(file, reading, name):
            taken[role] = name
    if taken:
        shown = (f"--{o} {v if isinstance(v, str) else ','.join(v)}" for o, v in taken.items())
        say(f"Reading with {' '.join(shown)}, as the fit did.", stderr=True)
    return replace(reading, **taken)


@with_tls
@with_reading
@with_privacy
def worker(
    address: Annotated[str, typer.Argument(metavar="ADDR", help="The Dask scheduler.")],
    *,
    site: Annotated[str, typer.Option(metavar="NAME", help="The site's name.")],
    data: Annotated[str, typer.Option(metavar="FILE", help="The site's file or folder.")],
    home: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where labels and logs stay; by default ./NAME.dmc."),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="By default, one per core.")
    ] = None,
    max_releases: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="N",
            help="The most different releases, rounds included, while --home lasts.",
            rich_help_panel="Privacy",
        ),
    ] = 100,
    listen_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="By default any port of the interface that leads to the scheduler.",
            rich_help_panel="Cluster",
        ),
    ] = None,
    contact_address: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Where the cluster reaches this worker, if not where it listens.",
            rich_help_panel="Cluster",
        ),
    ] = None,
    access: Any,
    privacy: Any,
    reading: Any,
) -> None:
    """Start a site's Dask worker.

    Its privacy options are a floor that no coordinator can lower.
    """
    from dmc_dask.dataflow.sites import Holding, Site
    from dmc_dask.dataflow.worker import serve
    from dmc_dask.io.atomic import absolute, is_url
    from dmc_dask.io.ledger import Ledger
    from dmc_dask.kernels.threads import allowed_threads

    gc.set_threshold(700)  # Python's own: a worker lives long, and must not keep records as garbage
    name = Site(site).name
    if not (is_url(data) or Path(data).exists() or glob(data)):
        raise DmcError(f"{data} does not exist.")
    if privacy.epsilon and not privacy.budget:
        raise DmcError("--epsilon needs a --budget here, or a coordinator could ask without end.")
    ledger = Ledger.within(home.resolve()) if home else None
    home = (home or Path(f"{name}.dmc")).resolve()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    holding = Holding(
        name, absolute(data), reading, privacy, home, threads or allowed_threads(),
        ledger=ledger, max_releases=max_releases,
    )  # fmt: skip
    say(f"The home of site {name} is {home}", stderr=True)
    serve(replace(access, scheduler=address), holding, listen_address, contact_address)
