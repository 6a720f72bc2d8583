"""`dmc fit` and `dmc merge`: the commands that make a run."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dmc_dask.cli import options as opt
from dmc_dask.cli.cluster import MinSites, connected, with_cluster
from dmc_dask.cli.display import announce_compilation, counted, progress_bars, say
from dmc_dask.cli.privacy import with_privacy
from dmc_dask.cli.reading import with_reading
from dmc_dask.cli.study import with_mailbox, with_study
from dmc_dask.errors import DmcError

if TYPE_CHECKING:
    from dmc_dask.coordinator.settings import Settings
    from dmc_dask.coordinator.sites import Site
    from dmc_dask.io.runs import Run


@with_study
@with_mailbox
@with_cluster
@with_reading
@with_privacy
@opt.with_family
def fit(
    files: opt.Files = None,
    *,
    k: opt.K,
    output: opt.RunFolder,
    outcome: opt.Outcome = None,
    treatment: opt.Treatment = None,
    allow_difference: opt.AllowDifference = None,
    local_k: opt.LocalK = "auto",
    rounds: opt.Rounds = "auto",
    compound: opt.Compound = None,
    probabilities: opt.Probabilities = False,
    weight: opt.Weights = None,
    seed: opt.Seed = 0,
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
    """Fit one clustering to several sites' records, and label them in place.

    For example: dmc fit north.csv south.csv -k 5 --id patient --ignore diagnosis -o run
    """
    from dmc_dask.coordinator.settings import Settings

    sites = chosen_sites(files, site, access.scheduler or post, study)
    opt.refuse_input_as_output(output, *(files or ()))
    weights = opt.site_weights(weight, [site.name for site in sites])
    sites = [replace(site, weight=weights.get(site.name)) for site in sites]
    settings = Settings(
        opt.cluster_counts(k), family, family, opt.local_counts(local_k),
        rounds=opt.rounds(rounds), privacy=privacy, seed=seed, reading=reading, min_sites=min_sites,
        study=study, outcomes=opt.outcomes(outcome, treatment),
        allow_difference=opt.split_names(allow_difference),
        compound=opt.compound(compound), probabilities=probabilities,
    )  # fmt: skip
    fit_and_label(sites, settings, output, force, access, post)
    say(f"The run is in {output}; open its report.html")
    if files:
        key = f" --id {shlex.quote(reading.id)}" if reading.id else " --study STUDY" * bool(study)
        say(f"It has the labels as zarr. For a table: dmc label {output} FILE{key} -o OUT.csv")


def merge(
    files: Annotated[list[str], typer.Argument(metavar="SITE.json", help="From `dmc release`.")],
    *,
    k: opt.K,
    output: opt.RunFolder,
    compound: opt.Compound = None,
    weight: opt.Weights = None,
    allow_difference: opt.AllowDifference = None,
    seed: opt.Seed = 0,
    force: opt.Force = False,
) -> None:
    """Combine the sites' releases into one model: the coordinator's half."""
    from dmc_dask.coordinator.matching import matched_models
    from dmc_dask.coordinator.settings import Settings
    from dmc_dask.coordinator.sites import Site
    from dmc_dask.dataflow.runner import session
    from dmc_dask.dataflow.runs import flow_over
    from dmc_dask.io.formats import read_release

    opt.refuse_input_as_output(output, *files)
    with run_folder(output, force) as folder:
        releases = [read_release(file) for file in files]
        matched_models(releases, files)  # so that an error names the files
        weights = opt.site_weights(weight, [release.site for release in releases])
        sites = [Site(name, weight=value) for name, value in weights.items()]
        family = releases[0].model.family
        settings = Settings(
            opt.cluster_counts(k),
            family,
            family,
            privacy=releases[0].privacy,
            allow_difference=opt.split_names(allow_difference),
            seed=seed,
            compound=opt.compound(compound),
        )
        with progress_bars() as listener, session("Merge", listener) as (runner, progress):
            run = flow_over(runner, progress, sites, settings).fit(sites, releases)
        _finish(run, folder)
    _show(run)
    say(f"The run is in {output}; open its report.html")
    say(f"Each site labels its records with: dmc label {output}/model.json FILE -o labels.csv")


def chosen_sites(
    files: list[str] | None, names: list[str] | None, remote: Any, study: Any = None
) -> "list[Site]":
    """remote: the scheduler or the mailbox, if there is one."""
    from dmc_dask.coordinator.sites import Site, as_sites

    if names and not remote:
        raise DmcError("--site names remote sites, so it needs --scheduler or --mailbox.")
    if not files and not names:
        if study and remote:
            return as_sites([*map(Site, study.sites)])
        raise DmcError(
            "Name one file per site, remote sites with --scheduler and --site, or a --study and "
            "its --mailbox."
        )
    return as_sites([*(files or ()), *map(Site, opt.split_names(names))])


def fit_and_label(
    sites: "list[Site]",
    settings: "Settings",
    output: str,
    force: bool,
    access: Any = None,
    post: Any = None,
) -> "Run":
    from dmc_dask.coordinator.journal import journal_of
    from dmc_dask.coordinator.mail import mail_route
    from dmc_dask.dataflow.runner import session
    from dmc_dask.dataflow.runs import flow_over

    _check_output(output, force)
    with journal_of(output) as journal, run_folder(output, force) as folder:
        if journal.resumed and not post:
            say("Resuming: each site repeats its answers if nothing has changed.", stderr=True)
        with (
            mail_route(post, journal) as mail,
            connected(access, () if post else sites),
            progress_bars() as listener,
            session("Fit", listener) as (runner, progress),
        ):
            progress.board.show(name=Path(output).name)
            flow = flow_over(runner, progress, sites, settings, folder / "labels", journal, mail)
            try:
                run = flow.fit(sites, labels=True)
            finally:
                costly = settings.privacy.epsilon or any(site.remote for site in sites)
                journal.worth_keeping = bool(costly) and flow.quorum.has_asked
            _write_withheld(flow.withheld, folder / "withheld")
            _finish(run, folder)
    _show(run)
    withheld = sum(each["records"] for each in flow.withheld.values())
    if withheld:
        say(f"{counted(withheld, 'far or empty record')} got a label but entered no release.")
    if store := next(iter(run.summary["remote_labels"].values()), None):
        say(f"Each remote site keeps its labels in its own home, in {PurePath(store).parent}")
    return run


@contextmanager
def run_folder(output: str, force: bool) -> Iterator[Path]:
    from dmc_dask.io.atomic import staged

    _check_output(output, force)
    with staged(output, replace=force) as folder, announce_compilation():
        folder.mkdir()
        yield folder


def _check_output(output: str, force: bool) -> None:
    from dmc_dask.io.atomic import check_target, holds

    taken = force and (holds(output) or Path(output).is_file())
    if taken and not (holds(output, "summary.json") and holds(output, "report.html")):
        raise DmcError(f"{output} is not a run, so --force will not replace it.")
    check_target(output, force)


def _show(run: "Run") -> None:
    from dmc_dask.cli.results import show_run

    show_run(run)


def _finish(run: "Run", folder: Path) -> None:
    from dmc_dask.io.runs import write_run
    from dmc_dask.report.run import run_report

    write_run(run, folder)
    (folder / "report.html").write_text(run_report(run, folder / "figures"), encoding="utf-8")


def _write_withheld(withheld: dict[str, dict], folder: Path) -> None:
    """Whoever names the files here is their owner, and may see what the gate kept back."""
    for name, note in withheld.items():
        folder.mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(note) + "\n")
