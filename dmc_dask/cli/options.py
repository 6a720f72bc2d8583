"""Options that mean the same in every command."""

import csv
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from dmc_dask.errors import DataError, DmcError

Command = Callable[..., None]

K = Annotated[
    str,
    typer.Option("-k", metavar="K", help="The number of clusters, a range such as 2-6, or 'auto'."),
]
Files = Annotated[
    list[str] | None,
    typer.Argument(metavar="FILE", help="One file or folder per site, named by its stem."),
]
Compound = Annotated[
    bool | None,
    typer.Option(
        "--compound/--no-compound",
        help="Whether a cluster may be several components. By default, where its shape needs that.",
        rich_help_panel="Model",
    ),
]
Probabilities = Annotated[
    bool, typer.Option("--probabilities", metavar="", help="Keep every cluster's probability too.")
]
Force = Annotated[
    bool, typer.Option("--force", metavar="", help="Replace an earlier result of that name.")
]
Seed = Annotated[
    int, typer.Option("--seed", metavar="N", help="The same seed and records give the same result.")
]
RunFolder = Annotated[str, typer.Option("-o", metavar="RUN", help="The folder to create.")]
LocalK = Annotated[
    str,
    typer.Option(
        "--local-k",
        metavar="K,...",
        help="Components in a site's own model: one number, or in a fit one per site.",
    ),
]
Rounds = Annotated[
    str,
    typer.Option(
        "--rounds",
        metavar="N|auto",
        help="The most exchanges of summed statistics, which lead to the pooled fit. 'auto' stops "
        "when the fit has settled; with 0, only the releases leave the sites.",
    ),
]
Outcome = Annotated[
    list[str] | None,
    typer.Option(
        "--outcome",
        metavar="COL,...",
        help="Columns to describe by cluster, and not to cluster on. A time to an event is "
        "TIME:EVENT or TIME:EVENT:UNTIL.",
    ),
]
Treatment = Annotated[
    str | None,
    typer.Option("--treatment", metavar="COL", help="Also split the outcomes by this column."),
]
AllowDifference = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-difference",
        metavar="COL,...",
        help="Columns in which the sites really differ, although it looks like a mistake.",
    ),
]
Weights = Annotated[
    list[str] | None,
    typer.Option(
        "--weight",
        metavar="SITE=W,...",
        help="A site's importance. One without counts its records.",
    ),
]
Sites = Annotated[
    list[str] | None,
    typer.Option(
        "--site",
        metavar="NAME,...",
        help="Remote sites, started by `dmc worker`.",
        rich_help_panel="Cluster",
    ),
]
Clusterer = Annotated[
    str | None,
    typer.Option(
        "--clusterer",
        metavar="NAME[:ARG=V,...]",
        help="A scikit-learn clusterer in place of mixtures, such as DBSCAN:eps=0.3.",
        rich_help_panel="Model",
    ),
]


def count(text: str, flag: str = "-k") -> int | str:
    if text.strip().lower() == "auto":
        return "auto"
    if not re.fullmatch(r"\s*0*[1-9][0-9]{0,11}\s*", text):
        raise DmcError(f"{flag} takes a positive whole number or 'auto', not {text!r}.")
    return int(text)


def cluster_counts(text: str) -> int | range | str:
    if not (ends := re.fullmatch(r"\s*([0-9]{1,12})\s*-\s*([0-9]{1,12})\s*", text)):
        return count(text)
    if not 0 < int(ends[1]) <= int(ends[2]):
        raise DmcError(f"A range for -k is written as in 2-6, not {text!r}.")
    return range(int(ends[1]), int(ends[2]) + 1)


def compound(given: bool | None) -> Any:
    return "auto" if given is None else given


def rounds(text: str) -> int | str:
    if text.strip().lower() == "auto":
        return "auto"
    if not re.fullmatch(r"\s*[0-9]{1,12}\s*", text):
        raise DmcError(f"--rounds takes a whole number, 0 or more, or 'auto', not {text!r}.")
    return int(text)


def local_counts(text: str) -> Any:
    counts = [count(part, "--local-k") for part in text.split(",")]
    return counts if len(counts) > 1 else counts[0]


def weights(given: list[str] | None) -> dict[str, float]:
    found = {}
    for entry in split_names(given):
        name, _, number = entry.rpartition("=")
        try:
            found[name] = float(number)
        except ValueError:
            raise DmcError(f"Write --weight {entry} as NAME=NUMBER.") from None
    return found


def site_weights(given: list[str] | None, sites: list[str]) -> dict[str, float]:
    for name, weight in (found := weights(given)).items():
        if name not in sites:
            raise DmcError(f"--weight names no site {name!r}. Write it as in {sites[0]}=2.")
        if not 0 < weight < float("inf"):
            raise DmcError(f"--weight needs a positive number for site {name!r}.")
    return found


def outcomes(columns: list[str] | None, treatment: str | None) -> Any:
    from dmc_dask.findings.outcomes import Outcomes

    return Outcomes.of(split_names(columns), treatment)


def refuse_input_as_output(output: str, *inputs: str) -> None:
    if any(Path(file).resolve().is_relative_to(Path(output).resolve()) for file in inputs):
        raise DmcError(f"{output} is or holds an input. Write the result elsewhere.")


@contextmanager
def about(file: str) -> Iterator[None]:
    """Name the file in errors about its records."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{file}: {error}") from None


def option_group(
    parameter: str, panel: str, options: dict[str, tuple[Any, str, str]], build: Callable[..., Any]
) -> Callable[[Command], Command]:
    """A decorator that replaces a command's `parameter` by several options.

    options: by name, the type, metavar and help. The command receives build(**those given).
    """

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(*args: Any, **given: Any) -> None:
            values = {name: given.pop(f"{parameter}__{name}", None) for name in options}
            chosen = {
                name: split_names(value) if isinstance(value, list) else value
                for name, value in values.items()
                if value is not None
            }
            command(*args, **given, **{parameter: build(**chosen)})

        signature = inspect.signature(command, eval_str=True)
        parameters = [p for p in signature.parameters.values() if p.name != parameter]
        for name, (kind, metavar, text) in options.items():
            flag = "--" + name.replace("_", "-")
            option = typer.Option(flag, metavar=metavar, help=text, rich_help_panel=panel)
            annotation, only = Annotated[kind | None, option], inspect.Parameter.KEYWORD_ONLY
            parameters.append(
                inspect.Parameter(f"{parameter}__{name}", only, default=None, annotation=annotation)
            )
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def split_names(values: list[str] | None) -> tuple[str, ...]:
    """The names in a repeated option of comma lists. Double quotes protect a comma."""
    rows = csv.reader((value.replace("\n", ",") for value in values or ()), skipinitialspace=True)
    return tuple(name.strip() for row in rows for name in row if name.strip())


def clusterer_named(text: str, k: int | None) -> Any:
    from ast import literal_eval

    from sklearn.utils import all_estimators

    name, _, arguments = text.partition(":")
    kinds = {n: kind for n, kind in all_estimators("cluster") if hasattr(kind, "fit_predict")}
    kinds.pop("FeatureAgglomeration", None)  # it clusters columns
    if name not in kinds:
        raise DmcError(f"There is no clusterer {name!r}. Choose from {', '.join(kinds)}.")
    clusterer = kinds[name]()
    known = clusterer.get_params()
    given: dict[str, Any] = {}
    for entry in split_names([arguments]):
        key, _, given[key] = entry.partition("=")
        if key not in known:
            raise DmcError(f"{name} has no argument {key!r}. Choose from {', '.join(known)}.")
        with suppress(ValueError, SyntaxError):  # a bare word is text
            given[key] = literal_eval(given[key])
    if "n_clusters" in known and "n_clusters" not in given:
        if k is None:
            raise DmcError(f"{name} needs a number of clusters. Give --local-k, or n_clusters=K.")
        given["n_clusters"] = k
    return clusterer.set_params(**given)


def _family(family: str | None = None, **given: Any) -> Any:
    from dmc_dask.families.base import family_named

    family = (family or ("gaussian" if "covariance" in given else "tabular")).lower()
    kind = family_named("mixed" if family == "gaussian" and "categorical" in given else family)
    settings = {"states": "n_states", "mix": "n_mix", "type": "types", "transform": "transforms"}
    for name in given:
        if settings.get(name, name) not in {field.name for field in fields(kind)}:
            raise DmcError(f"--{name} does not apply to --family {family}.")
        if name in ("type", "transform"):
            if not all("=" in entry for entry in given[name]):
                raise DmcError(f"Write --{name} as COLUMN={name.upper()}.")
            given[name] = {c: v.strip().lower() for c, v in (e.rsplit("=", 1) for e in given[name])}
    return kind(**{settings.get(name, name): value for name, value in given.items()})


with_family = option_group(
    "family",
    "Model",
    {
        "family": (
            str,
            "NAME",
            "tabular (the default), gaussian, vmf, categorical-hmm or gaussian-hmm.",
        ),
        "covariance": (
            str,
            "TYPE",
            "full, tied, diag or spherical, for Gaussians on the columns as they are.",
        ),
        "categorical": (list[str], "COL,...", "Columns that hold categories, not quantities."),
        "type": (list[str], "COL=TYPE,...", "number, flag, count, ordinal or category."),
        "transform": (list[str], "COL=NAME,...", "none, log or asinh, for a column of numbers."),
        "tfidf": (bool, "", "Weight raw term counts by tf-idf (vmf)."),
        "states": (int, "N", "Hidden states of each HMM."),
        "mix": (int, "N", "Gaussians in each state's emission (gaussian-hmm)."),
    },
    _family,
)
