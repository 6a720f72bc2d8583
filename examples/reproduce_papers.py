"""Table 1 of Ghosh and Merugu, and the five figures of Merugu and Ghosh; see docs/papers.md.

    DMC_DATA=... python examples/reproduce_papers.py [--quick] [-o FOLDER]

Needs matplotlib, and what paper_table1.py needs. The pen-based digits are from the UCI
repository, by E. Alpaydin and F. Alimoglu; the other figures draw their own records.
"""

import argparse
import os
import time
from pathlib import Path

import known_mixtures as known
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter
from paper_table1 import table1

from dmc_dask import Gaussian, Privacy, simulate

DISTANCES = ["kl", "l1", "squared_l2"]
TITLES = {
    "kl": "KL divergence",
    "l1": "L1 distance",
    "squared_l2": "Squared L2 distance",
    "log_privacy": "Log-privacy, bits",
}
COLOURS = {
    "worst local": "#c7c7c7",
    "average local": "#969696",
    "best local": "#525252",
    "mean model": "#e69f00",
    "global": "#0072b2",
    "pooled": "#009e73",
}
# The known mixture, its records and its sites
KINDS = {
    "Gaussian": (known.vectors, 5000, 5),
    "von Mises-Fisher": (known.directions, 5000, 5),
    "discrete HMM": (known.symbols, 1000, 5),
    "continuous HMM": (known.signals, 600, 3),
}
N_DIGITS = 10_992


def plain(data, k, n_real, trials, family=None, **options):
    """The paper's Algorithm 1: no gate, k local components, as many virtual records as real."""
    settings = {"local_components": k, "n_virtual": n_real, "init": "sample", "rounds": 0}
    return simulate(data, k, family, privacy=Privacy.off(), trials=trials, **settings, **options)


def artificial(kind, trials, **options):
    make, n, sites = KINDS[kind]
    truth = make(np.random.default_rng(0))
    return plain(truth, known.K, n, trials, n_records=n, sites=sites, **options)


def digits(folder, skew, trials, sizes):
    """Distances are from the pooled fit, so next to nothing need be held out."""
    file, family = folder / "pendigits" / "pendigits.csv", Gaussian("spherical")
    options = {"label": "label", "partition": "paper", "skew": skew, "sweep": {"n_virtual": sizes}}
    return plain(file, 10, N_DIGITS, trials, family, held_out=0.001, divergences=True, **options)


def experiments(folder, trials, quick):
    """Each figure's name and its table of trials."""
    factors = [0.1, 1] if quick else [0.05, 0.2, 0.5, 1, 4]
    sizes = [round(5000 * factor) for factor in factors]
    yield "figure1", artificial("Gaussian", trials, sweep={"n_virtual": sizes}).trials
    sizes = [round(N_DIGITS * factor) for factor in factors]
    yield "figure2", digits(folder, 1, trials, sizes).trials
    yield "figure3", digits(folder, 20 / 7.5, trials, sizes).trials
    resolutions = [1, 5, 50] if quick else [1, 2, 5, 10, 50, 200, 1000]
    yield "figure4", artificial("Gaussian", trials, sweep={"local_components": resolutions}).trials
    tables = {kind: artificial(kind, trials).trials for kind in KINDS}
    yield "figure5", pd.concat(tables, names=["data"]).reset_index(0)


def spread(trials):
    """Mean and standard deviation, by measure, model and the figure's own variable."""
    return trials.groupby(["measure", "model", trials.columns[0]])["value"].agg(["mean", "std"])


def curves(trials, measures, models, label):
    figure, table = Figure((10, 3.2), layout="constrained"), spread(trials)
    for axes, measure in zip(figure.subplots(1, len(measures)), measures, strict=True):
        for model in models if measure in DISTANCES else ["global"]:
            own = table.loc[measure, model]
            colour = COLOURS[model] if measure in DISTANCES else "black"
            axes.errorbar(own.index, own["mean"], own["std"], color=colour, label=model, marker=".")
        axes.set(xscale="log", xlabel=label, title=TITLES[measure])
        if measure in DISTANCES:
            axes.set_yscale("log", nonpositive="clip")
            means = table.loc[measure].loc[models, "mean"]
            axes.set_ylim(means.min() / 1.5, means.max() * 1.5)
        if measure in ("kl", "l1"):
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(Plain(minor_thresholds=(2, 0.5)))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=6)
    return figure


class Plain(LogFormatter):
    """The minor labels that matplotlib would show, as decimals."""

    def __call__(self, x, pos=None):
        return super().__call__(x, pos) and f"{x:g}"


def bars(trials):
    figure, table = Figure((10, 7.5), layout="constrained"), spread(trials)
    for row, kind in zip(figure.subplots(len(KINDS), 3, sharey=True), KINDS, strict=True):
        for axes, measure in zip(row, DISTANCES, strict=True):
            own = table.loc[measure].xs(kind, level="data").loc[list(COLOURS)]
            axes.barh(own.index, own["mean"], xerr=own["std"], color=COLOURS.values())
            axes.set_title(f"{kind}: {TITLES[measure]}", size=10)
            axes.set_xlim(left=0)
    axes.invert_yaxis()
    return figure


def plot(name, trials):
    if name == "figure5":
        return bars(trials)
    if name == "figure4":
        models = ["mean model", "global", "pooled"]
        return curves(trials, ["log_privacy", "kl", "l1"], models, "Components at each site")
    models = list(COLOURS)[: None if name == "figure1" else -1]  # the pooled fit is at distance 0
    return curves(trials, DISTANCES, models, "Virtual records")


def findings(name, trials):
    """The means behind the figure, and in how many trials the global model beat the best site."""
    variable = trials.columns[0]
    values = trials.pivot(index=["measure", variable, "trial"], columns="model", values="value")
    values = values.loc[["log_privacy"] * (name == "figure4") + DISTANCES, list(COLOURS)]
    wins = (values["global"] < values["best local"]).groupby(level=[0, 1], sort=False).sum()
    means = values.groupby(level=[0, 1], sort=False).mean().assign(wins=wins)
    return means.to_string(float_format="{:.3g}".format, na_rep="")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", default="papers", metavar="FOLDER", help="the folder to create")
    parser.add_argument("--quick", action="store_true", help="two trials, and fewer settings")
    options, start = parser.parse_args(), time.perf_counter()
    if not os.environ.get("DMC_DATA"):
        parser.error("Set DMC_DATA to the folder of public data sets.")
    data, trials = Path(os.environ["DMC_DATA"]), 2 if options.quick else 10
    if (folder := Path(options.o)).exists():
        parser.error(f"{folder} exists. Name a new folder with -o.")
    folder.mkdir(parents=True)
    with (
        LocalCluster(threads_per_worker=1, dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster) as client,
    ):
        print(f"Dashboard: {client.dashboard_link}")
        first_paper = client.submit(table1, data.resolve(), trials)
        for name, table in experiments(data, trials, options.quick):
            table.to_csv(folder / f"{name}.csv", index=False)
            plot(name, table).savefig(folder / f"{name}.png", dpi=90)
            print(f"\n{name}, means of {trials} trials\n{findings(name, table)}", flush=True)
        first_paper.result().to_csv(folder / "table1.csv")
        print(f"\ntable1, NMI\n{first_paper.result().to_string(float_format='{:.3f}'.format)}")
    print(f"\nThe plots and tables are in {options.o}, after {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
