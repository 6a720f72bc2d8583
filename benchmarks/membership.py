"""How well a likelihood-ratio test tells a site's members from other people, under the defaults.

Each row releases many random sites of one population. A record's score under a release is its
log-likelihood, less its mean under the other releases that it had no part in; a second test also
divides by its deviation under those. The figures are those of the better test.

Name some rows to run only those. With --open, there is no limit on the AUC.
"""

import sys

import numpy as np
import pandas as pd
from scipy.sparse import load_npz
from sklearn.metrics import roc_auc_score
from timing import data_folder

from dmc_dask import CategoricalHMM, Gaussian, GaussianHMM, Mixed, Privacy, Tabular, VonMisesFisher
from dmc_dask.errors import TooFewRecords
from dmc_dask.privacy.local import Request, fit_and_release
from dmc_dask.records.convert import as_block
from dmc_dask.records.source import Source

N_RELEASES = 24


def table(name):
    frame = pd.read_csv(data_folder() / name)
    return frame.drop(columns=["label", "site"], errors="ignore")


def sequences(name):
    frame = table(f"{name}/{name}.csv").drop(columns="step")
    runs = [rows.drop(columns="sequence").to_numpy() for _, rows in frame.groupby("sequence")]
    return [run[:, 0] if run.shape[1] == 1 else run for run in runs]


def blobs(d, k=3, n=2000):
    rng = np.random.default_rng(0)
    return rng.normal(size=(n, d)) + rng.normal(size=(k, d))[rng.integers(k, size=n)]


def mixed(n=2000):
    """Fifteen numbers, five of them skewed, and ten columns of three levels."""
    values = blobs(25, n=n)
    values[:, :5] = np.exp(values[:, :5] / 2)
    values[:, 15:] = np.digitize(values[:, 15:], [-0.7, 0.7])
    return values


def text(name):
    return load_npz(data_folder() / name / "counts.npz").tocsr()


# The records, the family, a site's size and k
ROWS = {
    "tabular-mixed": (mixed, Tabular(range(15, 25)), 300, 3),
    "tabular-kar": (lambda: table("mfeat/kar.csv"), Tabular(), 400, 10),
    "tabular-wide": (lambda: blobs(200), Tabular(), 100, 3),
    "mixed": (mixed, Mixed(range(15, 25)), 300, 3),
    "kar": (lambda: table("mfeat/kar.csv"), Gaussian(), 400, 10),
    "kar-diag": (lambda: table("mfeat/kar.csv"), Gaussian("diag"), 400, 10),
    "wide": (lambda: blobs(200), Gaussian(), 100, 3),
    "fac": (lambda: table("mfeat/fac.csv").iloc[:, :200], Gaussian(), 100, 3),
    "directions": (lambda: table("mfeat/kar.csv"), VonMisesFisher(), 400, 10),
    "re0": (lambda: text("re0"), VonMisesFisher(tfidf=True), 300, 13),
    "classic4": (lambda: text("classic4"), VonMisesFisher(tfidf=True), 300, 4),
    "mvad": (lambda: sequences("mvad"), CategoricalHMM(5), 200, 4),
    "vowels": (lambda: sequences("japanese_vowels"), GaussianHMM(5), 200, 9),
    "pendigits": (lambda: table("pendigits/pendigits.csv"), Gaussian(), 2200, 10),
    "small": (lambda: blobs(8), Gaussian(), 40, 3),
}


def attack(scores, members):
    """The AUC, and the members found at 1% false alarms. Both arguments are (releases, records)."""
    tests = [[], []]
    for i, own in enumerate(scores):
        others = np.ma.array(np.delete(scores, i, 0), mask=np.delete(members, i, 0))
        ratio = (own - others.mean(axis=0)).filled(0)
        spread = np.ma.masked_equal(others.std(axis=0), 0).filled(1)
        for test, score in zip(tests, [ratio, ratio / spread], strict=True):
            found = (score[members[i]] > np.quantile(score[~members[i]], 0.99)).mean()
            test.append([roc_auc_score(members[i], score), found])
    return np.mean(tests, axis=1).max(axis=0)


def measure(records, family, n, k, privacy):
    rng, block = np.random.default_rng(0), as_block(records, family, None)
    block = block[rng.permutation(len(block))[: max(3 * n, 2000)]]
    scores, members, components = [], [], []
    for seed in range(N_RELEASES):
        own = rng.permutation(len(block)) < n
        try:
            made, _ = fit_and_release(
                "s", Source.of(block[own]), Request(family, k, None, privacy, seed)
            )
        except TooFewRecords:
            continue
        scores.append(made.model.log_likelihood(made.model.prepare(block)))
        members.append(own)
        components.append(made.model.n_components)
    if len(scores) < N_RELEASES / 2:
        return f"{N_RELEASES - len(scores)} of {N_RELEASES} sites release nothing"
    auc, found = attack(np.array(scores), np.array(members))
    return f"AUC {auc:.3f}, {found:.1%} found; {np.mean(components):.1f} components"


if __name__ == "__main__":
    privacy = Privacy(max_auc=1) if "--open" in sys.argv else Privacy()
    for name in [name for name in ROWS if name in sys.argv] or ROWS:
        make, family, n, k = ROWS[name]
        print(f"{name:14} {n:5} {measure(make(), family, n, k, privacy)}", flush=True)
