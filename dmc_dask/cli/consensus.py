"""`dmc consensus` and `dmc ensemble`: the commands that share labels, not models."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Annotated, Any

import typer

from dmc_dask.cli import options as opt
from dmc_dask.cli.cluster import MinSites, connected, with_cluster
from dmc_dask.cli.display import announce_compilation, counted, progress_bars, say, show_table
from dmc_dask.cli.fit import chosen_sites
from dmc_dask.cli.reading import with_reading
from dmc_dask.cli.study import with_mailbox, with_study
from dmc_dask.consensus.settings import METHODS, Settings
from dmc_dask.errors import DmcError

K = Annotated[str, typer.Option("-k", metavar="K", help="The number of clusters, or 'auto'.")]
Output = Annotated[
    str, typer.Option("-o", metavar="OUT", help="The result: a .zarr, .csv or .parquet path.")
]
Method = Annotated[str, typer.Option("--method", metavar="NAME", help=f"{', '.join(METHODS)}.")]
Refine = Annotated[
    bool, typer.Option("--refine", help="Also move objects to raise agreement, as auto does.")
]
Weights = Annotated[
    list[str] | None,
    typer.Option("--weight", metavar="NAME=W,...", help="An input's importance; 1 by default."),
]
Segmentations = Annotated[
    list[str] | None,
    typer.Option("--segmentation", metavar="FILE", help="Old labelings to combine as well."),
]
_LEGEND = """\
NMI: agreement with the result, from 0 to 1. ANMI: its mean over the labelings.
Methods: hbgf is a spectral cut, lwea a linkage, greedy a search, and cspa, hgpa and mcla balanced
cuts. +refine moves objects to raise ANMI; +vote puts each where its labels are likeliest.
"""


@with_cluster
@with_reading
def consensus(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE", help="Tables or arrays with a column per labeling."),
    ],
    *,
    k: K,
    output: Output,
    method: Method = "auto",
    refine: Refine = False,
    weight: Weights = None,
    seed: opt.Seed = 0,
    force: opt.Force = False,
    access: Any,
    reading: Any,
) -> None:
    """Combine labelings of the same objects into one, joining the files on --id."""
    from dmc_dask.dataflow.runs import run_consensus
    from dmc_dask.io.labelings import open_labelings

    settings = Settings(opt.count(k), method.lower(), refine, seed)
    _check_output(output, force, files)
    labelings = open_labelings(files, reading)
    with announce_compilation(), connected(access) if access.scheduler else nullcontext():
        outcome = run_consensus(labelings, settings, opt.weights(weight), output, force)
    _finish(outcome.summary, output, force)


@with_study
@with_mailbox
@with_cluster
@with_reading
@opt.with_family
def ensemble(
    context: typer.Context,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="FILE", help="One file per view.")
    ] = None,
    *,
    k: K,
    output: Output,
    segmentation: Segmentations = None,
    local_k: opt.LocalK = "auto",
    clusterer: opt.Clusterer = None,
    method: Method = "auto",
    refine: Refine = False,
    weight: Weights = None,
    seed: opt.Seed = 0,
    force: opt.Force = False,
    site: opt.Sites = None,
    min_sites: MinSites = None,
    access: Any,
    family: Any,
    reading: Any,
    study: Any,
    post: Any,
) -> None:
    """Cluster each view of the same objects at its site, and combine the labelings."""
    from dmc_dask.coordinator.ensemble import make_recipes
    from dmc_dask.coordinator.mail import resumed
    from dmc_dask.dataflow.runs import run_ensemble

    views, old = chosen_sites(files, site, access.scheduler or post, study), segmentation or []
    if files and not (reading.id or reading.sequence or study):
        raise DmcError("Name the column that says which object a row is about, with --id.")
    settings = Settings(opt.count(k), method.lower(), refine, seed)
    _check_output(output, force, [*(files or ()), *old])
    if all(value in (None, ()) for name, value in context.params.items() if "family__" in name):
        family = None
    recipes = make_recipes(len(views), settings, opt.local_counts(local_k), family, None)
    if clusterer:
        recipes = [
            replace(each, clusterer=opt.clusterer_named(clusterer, each.k)) for each in recipes
        ]
    weights = opt.weights(weight)
    given = (views, recipes, old, reading, settings, weights, output, force)
    with (
        resumed(post, "ensemble", views, recipes, settings) as mail,
        announce_compilation(),
        connected(access, () if post else views),
        progress_bars() as listener,
    ):
        outcome = run_ensemble(*given, listener, min_sites, study, mail)
    _finish(outcome.summary, output, force)


def _finish(summary: Mapping[str, Any], output: str, force: bool) -> None:
    from dmc_dask.report.consensus import write_beside

    _show(summary)
    say(f"The labels are in {output}")
    say(f"The report is in {write_beside(output, summary, force)}")


def _show(summary: Mapping[str, Any]) -> None:
    sizes, inputs = summary["sizes"], summary["inputs"]
    say(
        f"\n{counted(len(sizes), 'cluster')} of {counted(sum(sizes), 'object')} from "
        f"{counted(len(inputs), 'labeling')}, with ANMI {summary['anmi']:.3f}.\n"
    )
    show_table(
        "Candidates",
        ["Method", "ANMI", ""],
        [
            (name, f"{anmi:.4f}", "chosen" * (name == summary["chosen"]))
            for name, anmi in summary["candidates"].items()
        ],
    )
    show_table(
        "Labelings",
        ["Name", "Objects", "Clusters", "Weight", "Agreement (NMI)"],
        [
            (
                each["name"],
                f"{each['objects']:,}",
                each["clusters"],
                f"{each['weight']:g}",
                "-" if each["agreement"] is None else f"{each['agreement']:.3f}",
            )
            for each in inputs
        ],
    )
    rows = [(label, f"{size:,}", f"{size / sum(sizes):.1%}") for label, size in enumerate(sizes)]
    show_table("Clusters", ["Label", "Objects", "Share"], rows)
    say(_LEGEND)
    for note in summary["notes"]:
        say(f"Note: {note}")


def _check_output(output: str, force: bool, inputs: list[str]) -> None:
    from dmc_dask.io.labels import check_labels_target

    opt.refuse_input_as_output(output, *inputs)
    check_labels_target(output, force)
