"""The jobs of a clinical study that everything.py times: checks, tables, outcomes and a mailbox."""

from functools import partial
from itertools import count
from pathlib import Path

import pandas as pd
import pooled
from federated import command
from operations import rows
from stepmix.stepmix import StepMix
from stepmix.utils import get_mixed_descriptor

import dmc_dask as dmc
from tests.clusters import Processes
from tests.studies import serving, write_study

NAMES = ("north", "south", "east", "west")
NUMBERS, FAMILY = ["age", "bili", "admissions", "stage"], dmc.Tabular(["sex"])


def write_sites(scale, folder):
    """A study with its sites' files, and for runs without one, their clustered columns alone."""
    study = write_study(folder, dict.fromkeys(NAMES, rows(5000, scale, 60)))
    frames = [pd.read_csv(folder / f"{name}.csv")[[*NUMBERS, "sex", "died"]] for name in NAMES]
    (folder / "plain").mkdir()
    for name, frame in zip(NAMES, frames, strict=True):
        frame.to_csv(folder / "plain" / f"{name}.csv", index=False)
    return study, frames, sorted((folder / "plain").iterdir())


def three_steps(frame):
    coded = frame.assign(sex=frame["sex"] == "F")
    columns, kinds = get_mixed_descriptor(coded, gaussian_diag=NUMBERS, binary=["sex"])
    steps = {"structural": "binary", "n_steps": 3, "correction": "BCH"}
    StepMix(2, measurement=kinds, random_state=0, progress_bar=0, **steps).fit(
        columns, frame[["died"]]
    )


def study(scale, folder):
    file, frames, _ = write_sites(scale, folder)
    whole = pd.concat(frames, ignore_index=True)
    columns, model = whole.drop(columns="died"), partial(dmc.DistributedMixture, 2, FAMILY)
    peer, ours = {"StepMix": partial(three_steps, whole)}, model(outcomes="died")
    summaries = {"(pandas)": lambda: [frame.describe(include="all") for frame in frames]}
    yield "check", partial(dmc.check, frames), summaries
    yield "draft_study", partial(dmc.draft_study, frames[0]), {"(pandas)": frames[0].describe}
    yield "fit with outcomes", partial(ours.fit, frames), peer
    many = [whole[i :: len(whole) // 40] for i in range(min(len(whole) // 40, 100))]
    theirs = {"StepMix": partial(three_steps, pd.concat(many))}
    yield "fit with outcomes, sites of 40", partial(model(outcomes="died").fit, many), theirs
    sites = [frame.drop(columns="died") for frame in frames]
    once = {"(our fit with rounds=0)": partial(model(rounds=0).fit, sites)}
    yield "summed rounds", partial(model().fit, sites), once
    fitted = pooled.fit("mixed", columns, 2)
    tables = {"(scikit-learn and pandas)": partial(pooled.tables, "mixed", fitted, columns)}
    yield "describe", partial(dmc.describe, ours, frames, outcomes=["died"]), tables

    seeds, where = count(), {"study": file, "home": folder / "hub", "mailbox": folder / "mail"}

    def served():  # With the same seed, the sites would only repeat their answers.
        dmc.DistributedMixture(2, random_state=next(seeds), **where).fit()

    with Processes(folder) as host:
        serve(host)
        yield "fit through a mailbox", served, peer


def serve(host):
    for server in [host.dmc(*serving(name)) for name in NAMES]:
        server.wait_for("is ready")


def study_commands(scale, folder):
    file, _, files = write_sites(scale, folder)
    run = folder / "run"

    def script(job):
        call = [Path(pooled.__file__), job, "mixed", 2, folder / "model", folder / "out", *files]
        return {"(scikit-learn and pandas)": call}

    def forced(name, *arguments):
        return command(name, *arguments, "--force")

    fit = forced("fit", *files, "--categorical", "sex", "--outcome", "died", "-k", 2, "-o", run)
    yield "dmc fit --outcome", fit, script("both")
    yield "dmc check", command("check", *files), script("summaries")
    ours = forced("describe", run, *files, "--outcome", "died", "-o", folder / "tables")
    yield "dmc describe", ours, script("tables")
    yield "dmc study", forced("study", files[0], "-o", folder / "draft.toml"), script("summaries")
    yield "dmc key", command("key", "--home", folder / "hub"), {"(Python)": ["-c", "import numpy"]}
    mail = ("--mailbox", folder / "mail")
    with Processes(folder) as host:
        serve(host)
        where = ("--study", file, "--home", folder / "hub", *mail, "--seed", count())
        yield "dmc fit --study", forced("fit", *where, "-k", 2, "-o", run), script("both")
    own = ("--site", NAMES[0], "--data", folder / f"{NAMES[0]}.csv", "--home", folder / NAMES[0])
    yield "dmc serve --once", command("serve", file, *own, *mail, "--once"), script("summaries")
    yield "dmc audit of a ledger", command("audit", folder / NAMES[0]), script("summaries")
