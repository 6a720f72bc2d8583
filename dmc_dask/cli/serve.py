"""`dmc serve` and `dmc worker`: the two ways in which a site answers a coordinator."""

import gc
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from dmc_dask.cli import options as opt
from dmc_dask.cli.cluster import with_tls
from dmc_dask.cli.display import announce_compilation, say
from dmc_dask.cli.privacy import with_privacy
from dmc_dask.cli.reading import with_reading
from dmc_dask.cli.study import reading_study, with_study

Name = Annotated[str, typer.Option(metavar="NAME", help="The site's name.")]
Data = Annotated[str, typer.Option(metavar="FILE", help="The site's file or folder.")]
Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="By default, one per core.")]
MaxReleases = Annotated[
    int | None,
    typer.Option(
        min=0,
        metavar="N",
        help="The most different runs, checks and labelings that this --home answers: 100.",
        rich_help_panel="Privacy",
    ),
]
ShareLabels = Annotated[
    bool | None,
    typer.Option(
        "--share-labels/--no-share-labels",
        help="Let `dmc ensemble` have each record's --id and labels, from all the columns that "
        "are not ignored here, in clusters of at least --min-records. By default only if a study "
        "says so.",
        rich_help_panel="Privacy",
        show_default=False,
    ),
]
# Python's default, which `main` raises. A site runs for long, and must not keep records as garbage.
_GC_THRESHOLD = 700
_VERDICTS = {"y": True, "yes": True, "n": False, "no": False, "r": "run", "run": "run"}


@reading_study
@with_reading
@with_privacy
def serve(
    study: Annotated[str, typer.Argument(metavar="STUDY", help="The study's TOML file.")],
    *,
    site: Name,
    data: Data,
    home: Annotated[
        Path, typer.Option(metavar="DIR", help="Has the site's key; keeps its labels and ledger.")
    ],
    mailbox: Annotated[str, typer.Option(metavar="URL", help="A folder or a URL, such as s3://.")],
    once: Annotated[bool, typer.Option("--once", help="Answer what waits, and exit.")] = False,
    review: Annotated[
        bool, typer.Option("--review", help="Describe each answer, and ask before it leaves.")
    ] = False,
    approve: Annotated[
        str | None,
        typer.Option(metavar="FINGERPRINT", help="Approve a study that has changed."),
    ] = None,
    threads: Threads = None,
    max_releases: MaxReleases = None,
    share_labels: ShareLabels = None,
    clusterer: opt.Clusterer = None,
    privacy: Any,
    reading: Any,
) -> None:
    """Answer a study's requests from its mailbox, with no open port and none of its code.

    Starting it approves the study. Its privacy options can only be stricter than the study's.
    """
    from dmc_dask.site.hosting import serve

    gc.set_threshold(_GC_THRESHOLD)
    with announce_compilation():
        serve(
            study, site, data, home, mailbox,
            once=once, review=_ask_owner if review else None, approve=approve, tell=say,
            reading=reading, privacy=privacy, max_releases=max_releases, share_labels=share_labels,
            clusterer=clusterer and opt.clusterer_named(clusterer, None), threads=threads,
        )  # fmt: skip


def _ask_owner(description: str) -> Any:
    say(description)
    while True:
        say("Send it? y: yes, n: no, r: yes, and all further answers of this run.")
        if not (line := sys.stdin.readline() if sys.stdin else ""):
            say("Error: --review got no reply, so nothing was sent. Use a terminal.", stderr=True)
            sys.exit(1)
        if (reply := line.strip().lower()) in _VERDICTS:
            return _VERDICTS[reply]


@with_study
@with_tls
@with_reading
@with_privacy
def worker(
    address: Annotated[str, typer.Argument(metavar="ADDR", help="The Dask scheduler.")],
    *,
    site: Name,
    data: Data,
    home: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where the labels and the ledger stay; by default ./NAME.dmc."
        ),
    ] = None,
    threads: Threads = None,
    max_releases: MaxReleases = None,
    share_labels: ShareLabels = None,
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
    study: Any,
) -> None:
    """Start a site's Dask worker.

    Its reading and privacy options are the owner's, and no coordinator can weaken them.
    """
    from dmc_dask.dataflow.worker import serve
    from dmc_dask.io.studies import KEY_FILE, key_in_study
    from dmc_dask.site.hosting import findings, hosted

    gc.set_threshold(_GC_THRESHOLD)
    local = hosted(
        site, data, home := home or Path(f"{site}.dmc"), study,
        reading=reading, privacy=privacy, max_releases=max_releases, share_labels=share_labels,
        clusterer=clusterer and opt.clusterer_named(clusterer, None), threads=threads,
    )  # fmt: skip
    if study:
        say("\n".join(findings(local)), stderr=True)
        if study.sites.get(site) and (home / KEY_FILE).exists():
            local = replace(local, key=key_in_study(study, home, site))
        else:
            say("The study has no key of this home, so the masks trust the coordinator.", True)
    say(f"The home of site {site} is {local.home}", stderr=True)
    serve(replace(access, scheduler=address), local, listen_address, contact_address)
