"""`dmc fit` and `dmc merge`: the commands that make a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from dmc_dask.cli import options as opt
from dmc_dask.cli.privacy import with_privacy
from dmc_dask.cli.reading import with_reading
from dmc_dask.errors import DmcError


@with_reading
@with_privacy
@opt.with_family
def fit(
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE...", help="One file or folder per site.")
    ] = None,
    *,
    k: opt.K,
    output: opt.RunFolder,
    local_k: opt.LocalK = "auto",
    rounds: opt.Rounds = 0,
    weight: opt.Weights = None,
    seed: opt.Seed = 0,
    force: opt.Force = False,
    scheduler: opt.Scheduler = None,
    site: opt.Sites = None,
    family: Any,
    privacy: Any,
    reading: Any,
) -> None:
    """Fit one clustering to several sites' records, and label them in place."""
    from dataclasses import replace

    from dmc_dask.dataflow.settings import Settings

    sites = chosen_sites(files, site, scheduler)
    opt.refuse_input_as_output(output, *(files or ()))
    weights = opt.site_weights(weight, [site.name for site in sites])
    sites = [replace(site, weight=weights.get(site.name)) for site in sites]
    settings = Settings(
        opt.count(k), family, family, opt.local_counts(local_k),
        rounds=rounds, privacy=privacy, seed=seed, reading=reading,
    )  # fmt: skip
    fit_and_label(sites, settings, output, force, scheduler)


def merge(
    files: Annotated[list[str], typer.Argument(metavar="SITE.json...", help="From `dmc release`.")],
    *,
    k: opt.K,
    output: opt.RunFolder,
    weight: opt.Weights = None,
    seed: opt.Seed = 0,
    force: opt.Force = False,
) -> None:
    """Combine the sites' releases into one model: the coordinator's half."""
    from dmc_dask.cli.display import progress_bars, say, show_run
    from dmc_dask.dataflow.flow import Flow
    from dmc_dask.dataflow.progress import Progress
    from dmc_dask.dataflow.runner import open_runner
    from dmc_dask.dataflow.settings import Settings
    from dmc_dask.io.formats import read_release

    opt.refuse_input_as_output(output, *files)
    with run_folder(output, force) as folder:
        releases = [read_release(file) for file in files]
        weights = opt.site_weights(weight, [release.site for release in releases])
        family = releases[0].model.family
        settings = Settings(opt.count(k), family, family, privacy=releases[0].privacy, seed=seed)
        with open_runner() as runner, progress_bars() as listener:
            run = Flow(runner, settings, Progress(listener)).merge(releases, weights, files)
        _finish(run, folder)
    show_run(run.summary)
    say(f"The run is in {output}")
    say(f"Each site labels its records with: dmc label {output}/model.json FILE -o labels.zarr")


def chosen_sites(files: list[str] | None, names: list[str] | None, scheduler: str | None) -> Any:
    from dmc_dask.dataflow.sites import Site, as_sites

    if names and not scheduler:
        raise DmcError("--site names remote sites, so it needs --scheduler.")
    if not files and not names:
        raise DmcError("Name one file per site, or remote sites with --scheduler and --site.")
    return as_sites([*(files or ()), *map(Site, opt.split_names(names))])


def fit_and_label(
    sites: Any, settings: Any, output: str, force: bool, scheduler: str | None, kept: bool = True
) -> Any:
    from dmc_dask.cli.display import progress_bars, say, show_run
    from dmc_dask.dataflow.cluster import connect, dashboard_link
    from dmc_dask.dataflow.flow import Flow, label
    from dmc_dask.dataflow.progress import Progress
    from dmc_dask.dataflow.runner import open_runner

    with run_folder(output, force) as folder, connect(scheduler, sites) as client:
        say(f"Dashboard: {dashboard_link(client)}", stderr=True)
        with open_runner() as runner, progress_bars() as listener:
            progress = Progress(listener)
            run = Flow(runner, settings, progress).fit(sites, notes=folder / "withheld")
            stores = label(runner, run.model, sites, settings.reading, folder / "labels", progress)
        remote = {site.name: stores[site.name] for site in sites if site.data is None}
        run.summary["remote_labels"] = remote
        withheld = _withheld(folder / "withheld")
        _finish(run, folder)
    show_run(run.summary)
    for line in withheld:
        say(line)
    for name, store in remote.items():
        say(f"Site {name} keeps its labels in its own folder, as {store}")
    if kept:
        say(f"The run is in {output}")
    return run


@contextmanager
def run_folder(output: str, force: bool) -> Iterator[Path]:
    from dmc_dask.cli.display import announce_compilation
    from dmc_dask.io.atomic import staged

    target = Path(output)
    if (
        force
        and target.is_dir()
        and any(target.iterdir())
        and not (target / "summary.json").exists()
    ):
        raise DmcError(f"{output} is not a run, so --force will not replace it.")
    with staged(output, replace=force) as folder, announce_compilation():
        folder.mkdir()
        yield folder


def _finish(run: Any, folder: Path) -> None:
    from dmc_dask.io.runs import write_run

    write_run(run, folder)


def _withheld(folder: Path) -> list[str]:
    """Whoever names the files here is their owner, and may see what the gate kept back."""
    import json

    notes = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}
    records = sum(note["records"] for note in notes.values())
    if not records:
        return []
    return [
        f"The gate left {records:,} far or empty records out of the releases; all are labelled."
    ]
