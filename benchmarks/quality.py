"""The papers' single round (rounds=0) against pooling, on public data, for Gaussian mixtures."""

import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from sklearn.mixture import GaussianMixture
from timing import data_folder

from dmc_dask import DistributedMixture, Gaussian, Mixture
from dmc_dask.simulation.splits import dirichlet, even


def table(name):
    return pd.read_csv(data_folder() / name / f"{name}.csv")


def compare(
    title, frame, k, covariance, partition, peer, metric=normalized_mutual_info_score, seeds=5
):
    labels = frame["label"].to_numpy()
    records = frame.drop(columns=["label", "site"], errors="ignore").to_numpy(float)
    rows = []
    for seed in range(seeds):
        home = partition(labels, np.random.default_rng(seed))
        ours = DistributedMixture(k, Gaussian(covariance), rounds=0, random_state=seed)
        ours.fit([records[home == site] for site in np.unique(home)])
        models = ours, peer(seed).fit(records)
        rows.append([(m.score(records), metric(labels, m.predict(records))) for m in models])
    (ours, pooled), worst = np.mean(rows, axis=0), np.min(rows, axis=0)[0, 1]
    print(
        f"{title:34} one round {ours[0]:8.3f} / {ours[1]:.3f} (worst {worst:.3f})   "
        f"pooled {pooled[0]:8.3f} / {pooled[1]:.3f}",
        flush=True,
    )


def cytometry():
    files = sorted((data_folder() / "hipc_cytometry").glob("*.csv"))
    frame = pd.concat([pd.read_csv(file).assign(site=file.stem) for file in files])
    home = frame["site"].to_numpy()
    compare(
        "cytometry, full",
        frame,
        10,
        "full",
        lambda *_: home,
        lambda s: GaussianMixture(10, random_state=s),
    )


def pendigits():
    def peer(seed):
        return GaussianMixture(10, covariance_type="spherical", n_init=3, random_state=seed)

    for partition in even, dirichlet:
        compare(
            f"pendigits, spherical, {partition.__name__}",
            table("pendigits"),
            10,
            "spherical",
            partition,
            peer,
        )


def penguins():
    frame = table("penguins").drop(columns=["sex", "year"])
    home = frame["site"].to_numpy()
    compare(
        "penguins, full (ARI)",
        frame,
        3,
        "full",
        lambda *_: home,
        lambda s: Mixture(3, Gaussian("full"), random_state=s),
        adjusted_rand_score,
        seeds=10,
    )


def shuttle():
    compare(
        "shuttle, full, even",
        table("shuttle"),
        7,
        "full",
        even,
        lambda s: Mixture(7, Gaussian("full"), random_state=s),
    )


if __name__ == "__main__":
    print("Mean log-likelihood / NMI. Pooled is scikit-learn, or Mixture for penguins and shuttle.")
    for benchmark in cytometry, pendigits, penguins, shuttle:
        benchmark()
