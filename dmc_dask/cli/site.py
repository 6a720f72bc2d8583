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
    from dmc_dask.coordinator.settings import Settings, or_none
    from dmc_dask.coordinator.sites import Site, site_name
    from dmc_dask.io.atomic import check_target, write_text
    from dmc_dask.protocol.files import release_json
    from dmc_dask.protocol.messages import ReleaseRequest, new_run
    from dmc_dask.site.ledger import Ledger

    name = Site(site or site_name(file)).name
    if study:
        family, privacy, reading = study.applied(family, privacy, reading, name)
    settings = Settings(
        opt.count(k), family, family, opt.local_counts(local_k), privacy=privacy, seed=seed
    )
    opt.refuse_input_as_output(output, file)
    check_target(output, force)
    request = ReleaseRequest(
        run=new_run(),
        family=family,
        clusters=or_none(settings.n_components),
        components=settings.local_counts(1)[0],
        privacy=privacy,
        seed=seed,
    )
    answer = _ask_own(request, name, file, reading, ledger=Ledger.within(home) if home else None)
    made, private, withheld = answer.release, answer.private, answer.private.withheld
    text = release_json(made)
    write_text(output, text, replace=force)
    the = "about" if privacy.epsilon else "the"
    say(
        f"{output} describes {the} {made.n_records:,} records of site {name} by "
        f"{counted(made.model.n_components, 'component')}, in {len(text.encode()) / 1000:,.1f} kB."
    )
    say(protection(made))
    if private.budget:
        say(f"Of the budget of {private.budget:g}, {private.spent:g} is now spent.")
    elif private.spent:
        say(f"The releases of this file have now spent an epsilon of {private.spent:g} in all.")
    if privacy.gated and not privacy.epsilon:
        say(
            f"Withheld: {withheld['records']:,} far or empty records, {withheld['components']} "
            f"small components (merged into others) and {withheld['levels']} rare levels."
        )
    if absent := made.model.absent_columns():
        say(f"Released as absent, for want of observed values: {', '.join(absent)}.")
    say(f"To see what it reveals: dmc audit {output} {file}")


@with_study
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
    study: Any,
) -> None:
    """Label a file's records with a model."""
    from dmc_dask.coordinator.sites import site_name
    from dmc_dask.io.formats import read_model
    from dmc_dask.io.labels import check_labels_target
    from dmc_dask.protocol.messages import LabelRequest, new_run
    from dmc_dask.site.ledger import Ledger

    request = LabelRequest(run=new_run(), model=read_model(model))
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
        say(f"Note: {n_empty:,} empty records are labelled -1.")
    for note in private.notes:
        say(f"Note: {note}")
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
        typer.Option(
            metavar="DIR", help="Where the labels and the ledger stay; by default ./NAME.dmc."
        ),
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="By default, one per core.")
    ] = None,
    max_releases: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="N",
            help="The most different releases, rounds and labelings while --home lasts.",
            rich_help_panel="Privacy",
        ),
    ] = 100,
    share_labels: Annotated[
        bool,
        typer.Option(
            "--share-labels",
            help="Let `dmc ensemble` have each record's --id and labels, from all the columns "
            "that are not ignored here, in clusters of at least --min-records.",
            rich_help_panel="Privacy",
        ),
    ] = False,
    clusterer: opt.Clusterer = None,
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

    Its reading and privacy options are the owner's, and no coordinator can weaken them.
    """
    from dmc_dask.coordinator.sites import Site
    from dmc_dask.dataflow.worker import serve
    from dmc_dask.io.atomic import absolute, is_url
    from dmc_dask.kernels.threads import allowed_threads
    from dmc_dask.site.ledger import Ledger
    from dmc_dask.site.local import LocalSite

    gc.set_threshold(700)  # Python's own: a worker lives long, and must not keep records as garbage
    name = Site(site).name
    if not (is_url(data) or Path(data).exists() or glob(data)):
        raise DmcError(f"{data} does not exist.")
    if privacy.epsilon and not privacy.budget:
        raise DmcError("--epsilon needs a --budget here, or a coordinator could ask without end.")
    if share_labels and (privacy.epsilon or privacy.min_bits is not None):
        raise DmcError("--epsilon and --min-bits do not cover labels, so leave out --share-labels.")
    if share_labels and not (reading.id or reading.sequence):
        raise DmcError("--share-labels needs the --id by which other sites know the same objects.")
    home = (home or Path(f"{name}.dmc")).resolve()
    with (ledger := Ledger.within(home)).open():
        pass  # A damaged ledger, or a home that cannot be written, stops the worker now.
    local = LocalSite(
        name,
        absolute(data),
        reading,
        policy=privacy,
        ledger=ledger,
        home=home,
        threads=threads or allowed_threads(),
        max_releases=max_releases,
        share_labels=share_labels,
        clusterer=opt.clusterer_named(clusterer, None) if clusterer else None,
    )
    say(f"The home of site {name} is {home}", stderr=True)
    serve(replace(access, scheduler=address), local, listen_address, contact_address)
