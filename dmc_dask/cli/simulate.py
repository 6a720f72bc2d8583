"""`dmc simulate`: what sites would gain and give up, shown on one data set."""

from collections.abc import Mapping
from functools import wraps
from typing import Annotated, Any

import typer

from dmc_dask.cli import options as opt
from dmc_dask.cli.cluster import connected, with_cluster
from dmc_dask.cli.display import progress_bars, say, show_table
from dmc_dask.cli.fit import run_folder
from dmc_dask.cli.privacy import with_privacy
from dmc_dask.cli.reading import with_reading
from dmc_dask.cli.study import with_study
from dmc_dask.errors import DmcError

_SWEPT = {"virtual": "n_virtual", "local_k": "local_components"}
_TABLES = {
    "Quality": ("log_likelihood", "nmi", "nmi_pooled", "kl"),
    "Privacy and cost": ("log_privacy", "membership_auc", "bytes", "seconds"),
}
_LEGEND = """\
Local: a site on its own. Mean model: all released components side by side, so more than k.
Global: what the sites get by sharing releases. Pooled: one fit to all the records.
NMI: agreement, from 0 to 1. Membership AUC: 0.5 if a release hides whose records it came from.
"""


def _option(metavar: str, text: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=text, rich_help_panel="Simulation")


def _with_swept_epsilon(command: opt.Command) -> opt.Command:
    """--bounds and --delta need an epsilon, for which a sweep of epsilon stands in."""

    @wraps(command)
    def run(**given: Any) -> None:
        if given["sweep"] and (values := _sweep(given["sweep"]).get("epsilon")):
            given["privacy__epsilon"] = values[0]
        command(**given)

    return run


@with_study
@_with_swept_epsilon
@with_cluster
@with_reading
@with_privacy
@opt.with_family
def simulate(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="The records, or a model.json to draw them from.")
    ],
    *,
    k: opt.K,
    output: opt.RunFolder,
    sites: Annotated[int | None, _option("N", "How many sites to deal the records to: 5.")] = None,
    partition: Annotated[str, _option("HOW", "even, dirichlet, unequal or paper.")] = "even",
    skew: Annotated[
        float | None,
        _option(
            "X",
            "For dirichlet the concentration (0.2), for unequal the largest site over the "
            "smallest (10), for paper how much a site favours its own classes (2.67).",
        ),
    ] = None,
    by: Annotated[str | None, _option("COL", "A column that names each record's site.")] = None,
    label: Annotated[
        str | None, _option("COL", "A column of true classes: scored against, never fitted.")
    ] = None,
    labels_from: Annotated[
        str | None, _option("FILE", "A table with --label and --by, one row for each record.")
    ] = None,
    records: Annotated[int | None, _option("N", "How many to draw from a model: 5,000.")] = None,
    sweep: Annotated[
        str | None,
        _option("NAME=A,B,...", "Try values of virtual, local-k, skew, sites, epsilon or rounds."),
    ] = None,
    trials: Annotated[int, _option("N", "Repeats, each with a new split.")] = 5,
    held_out: Annotated[float, _option("SHARE", "The records to score on.")] = 0.2,
    local_k: opt.LocalK = "auto",
    rounds: opt.Rounds = "auto",
    seed: opt.Seed = 0,
    force: opt.Force = False,
    access: Any,
    family: Any,
    privacy: Any,
    reading: Any,
    study: Any,
) -> None:
    """Deal one data set to sites, and compare each alone, a joint run, and pooling."""
    from dmc_dask import simulation
    from dmc_dask.io.formats import read_model
    from dmc_dask.simulation.results import write_simulation

    opt.refuse_input_as_output(output, file, *filter(None, [labels_from]))
    data: Any = file
    if file.lower().endswith(".json"):
        data = read_model(file)
        family = family if family.name == data.family.name else data.family
    columns = _columns(labels_from, {"label": label, "by": by})
    options = {"local_components": opt.local_counts(local_k), "sweep": sweep and _sweep(sweep)}
    n_components = opt.cluster_counts(k)
    with run_folder(output, force) as folder, connected(access):
        with progress_bars() as listener:
            found = simulation.simulate(
                data, n_components, family, sites=sites, partition=partition, skew=skew,
                n_records=records, trials=trials, held_out=held_out, rounds=opt.rounds(rounds),
                privacy=privacy, reading=reading, random_state=seed, listener=listener,
                study=study, **columns, **options,
            )  # fmt: skip
        write_simulation(found, folder)
    _show(found.summary)
    if "nmi" not in found.summary["measures"]:
        say("If a column holds true classes, name it with --label to get their NMI too.")
    say(f"The results are in {output}; open its report.html")


def _columns(file: str | None, names: dict[str, str | None]) -> dict[str, Any]:
    """The columns' names, or their values if they are in a file of their own."""
    from dmc_dask.records.reading import Reading
    from dmc_dask.simulation.datasets import read_column

    if file is None:
        return names
    if not any(names.values()):
        raise DmcError("--labels-from needs --label or --by, to name a column in it.")
    with opt.about(file):
        rows = Reading(empty_rows="keep")
        return {role: name and read_column(file, rows, name, role) for role, name in names.items()}


def _sweep(text: str) -> dict[str, list[Any]]:
    def value(part: str) -> Any:
        return part if part == "auto" else int(part) if part.isdecimal() else float(part)

    name, _, values = text.partition("=")
    name = name.strip().replace("-", "_")
    try:
        return {_SWEPT.get(name, name): [value(part.strip()) for part in values.split(",")]}
    except ValueError:
        raise DmcError("Write --sweep as a name and numbers, such as local-k=5,10,20.") from None


def _show(summary: Mapping[str, Any]) -> None:
    sweep, measures = summary["sweep"], summary["measures"]
    say(
        f"\n{summary['records']:,} records were dealt to the sites and {summary['held_out']:,} "
        f"held out. Means ± standard deviations of {summary['trials']} trials.\n"
    )
    for value in sweep["values"] if sweep else [None]:
        cells = {
            (row["model"], row["measure"]): _cell(row)
            for row in summary["results"]
            if not sweep or row[sweep["name"]] == value
        }
        for title, names in _TABLES.items():
            shown = [name for name in names if name in measures]
            show_table(
                f"{title}, with {sweep['name']} = {value}" if sweep else title,
                ["Model", *(measures[name]["title"] for name in shown)],
                [[m, *(cells.get((m, name), "-") for name in shown)] for m in summary["models"]],
            )
    say(_LEGEND)
    for note in summary["notes"]:
        say(f"Note: {note}")


def _cell(row: Mapping[str, Any]) -> str:
    if row["mean"] is None:
        return "-"
    if row["measure"] == "bytes":
        return f"{row['mean']:,.0f}"
    if row["measure"] == "seconds":  # the median, since the first trial also loads the kernels
        return f"{row['median']:.2f}"
    form = ".3f" if abs(row["mean"]) < 10 else ".2f" if abs(row["mean"]) < 1e5 else ".1e"
    return f"{row['mean']:{form}}" + ("" if row["sd"] is None else f" ± {row['sd']:{form}}")
