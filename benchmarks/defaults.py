"""The default model at three sites beside its peers on the pooled records, by mean ARI.

    python benchmarks/defaults.py [PART...]

The parts are tables, shapes, tables-auto, shapes-auto, wide, counts and speed.
Genie is included if genieclust is installed. It is no dependency of this project.
"""

import sys
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import datasets
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from timing import data_folder, seconds

from dmc_dask import DistributedMixture, Gaussian, VonMisesFisher

MOST_ROWS = 5000  # The peers are slow on more.


def read(name, file=None):
    return pd.read_csv(data_folder() / name / f"{file or name}.csv")


def split(frame, label="label", drop=()):
    records = frame.drop(columns=[label, "label", "site", *drop], errors="ignore")
    return records.to_numpy(float), pd.factorize(frame[label])[0]


def laboratories():
    return [pd.read_csv(file) for file in sorted((data_folder() / "hipc_cytometry").glob("*.csv"))]


def tables():
    for name in "iris", "wine", "breast_cancer", "digits":
        yield name, *getattr(datasets, f"load_{name}")(return_X_y=True)
    yield "penguins", *split(read("penguins").dropna(subset="body_mass_g"), drop=["sex", "year"])
    yield "heart_disease", *split(read("heart_disease").eval("label = label > 0"))
    yield "wine colour", *split(read("wine_quality"), "site")
    others = ["cell_id", "dataset", "nGene", "percent_mito"]
    yield "cell_lines", *split(read("cell_lines"), "cell_type", others)
    yield "cytometry", *split(pd.concat(laboratories()))
    for name in "pendigits", "shuttle":
        yield name, *split(read(name))
    for view in "fac", "fou", "kar", "mor", "pix", "zer":
        yield f"mfeat {view}", *split(read("mfeat", view))


def shapes():
    for file in sorted((data_folder() / "shapes").glob("*.csv.gz")):
        frame = pd.read_csv(file)
        yield (
            file.name[:-7],
            frame.drop(columns="label").to_numpy(float),
            frame["label"].to_numpy() - 1,
        )


def ours(X, k, family=None, n_sites=3, **settings):
    return DistributedMixture(k, family, **settings).fit([X[i::n_sites] for i in range(n_sites)])


def by_bic(X):
    """More components, until four in a row have not lowered the BIC."""
    fits, bics = [], []
    while not bics or len(bics) - np.argmin(bics) <= 4:
        fits.append(GaussianMixture(len(fits) + 1, random_state=0).fit(X))
        bics.append(fits[-1].bic(X) if len(fits) <= 30 else np.inf)
    return fits[np.argmin(bics)].predict(X)


def labelings(X, k, standardise):
    filled = np.where(np.isnan(X), np.nanmean(X, axis=0), X)
    scaled = (
        (filled - filled.mean(axis=0)) / (filled.std(axis=0) + 1e-12) if standardise else filled
    )
    yield "ours", ours(X, k).predict(X)
    if k == "auto":
        yield "GaussianMixture, BIC", by_bic(filled)
        yield "HDBSCAN", HDBSCAN(15).fit_predict(scaled)
        return
    yield "k-means", KMeans(k, n_init=10, random_state=0).fit_predict(scaled)
    yield "GaussianMixture", GaussianMixture(k, random_state=0).fit_predict(filled)
    try:
        from genieclust import Genie
    except ImportError:
        pass
    else:
        yield "Genie", Genie(k).fit_predict(scaled)


def compare(sets, standardise, choose=False):
    rows = {}
    for name, records, classes in sets:
        order = np.random.default_rng(0).permutation(len(records))[:MOST_ROWS]
        X, y = records[order], classes[order]
        found = labelings(X, "auto" if choose else int(y.max()) + 1, standardise)
        # A class of -1 is noise, which is fitted but not scored.
        rows[name] = {who: adjusted_rand_score(y[y >= 0], labels[y >= 0]) for who, labels in found}
        print(name, *(f"{value:.2f}" for value in rows[name].values()), file=sys.stderr, flush=True)
    table = pd.DataFrame(rows).T
    table.loc["mean"] = table.mean()
    print(table.round(2).to_string(), flush=True)


def blobs(n, d, k=5):
    return datasets.make_blobs(n, d, centers=k, center_box=(-1, 1), random_state=0)


def wide():
    views = [split(read("mfeat", view)) for view in ("fac", "fou", "kar", "pix", "zer")]
    order = np.random.default_rng(0).permutation(2000)
    five = np.hstack([X for X, _ in views])[order], views[0][1][order]
    for name, (X, y), family in (
        ("five mfeat views", five, None),
        ("3 x 1,000 x 768 blobs", blobs(3000, 768), None),
        ("3 x 60 x 20,000 blobs", blobs(180, 20_000), None),
        ("2 x 300 x 128 blobs, full", blobs(600, 128), Gaussian()),
    ):
        start = time.perf_counter()
        labels = ours(X, int(y.max()) + 1, family, 2 if family else 3).predict(X)
        print(
            f"{name:28} {adjusted_rand_score(y, labels):.2f} {time.perf_counter() - start:5.1f} s"
        )


def counts():
    sites = [split(frame)[0] for frame in laboratories()]
    X, y = split(pd.concat(laboratories()))
    for step in 10, 1:
        fitted = DistributedMixture("auto").fit([site[::step] for site in sites])
        score = adjusted_rand_score(y, fitted.predict(X))
        print(f"cytometry, {len(X) // step:,} cells: k = {fitted.n_components_}, ARI {score:.2f}")
    texts = sparse.load_npz(data_folder() / "classic4" / "counts.npz").tocsr()
    print("classic4: k =", ours(texts, "auto", VonMisesFisher(tfidf=True)).n_components_)


def speed():
    X, _ = blobs(10_000, 768)
    peer = seconds(lambda: KMeans(5, n_init=10, random_state=0).fit(X))
    print(f"10,000 x 768: {seconds(lambda: ours(X, 5, None, 4)):.2f} s; k-means {peer:.2f} s")
    for n, d in (30_000, 2), (30_000, 8), (500_000, 16):
        X, _ = datasets.make_blobs(n, d, centers=5, random_state=0)
        fits = {}, {"compound": False}, {"family": Gaussian()}
        default, simple, named = (seconds(partial(ours, X, 5, **fit)) for fit in fits)
        print(
            f"{n:,} x {d}: the default {default:.2f} s; with compound=False {simple:.2f} s; "
            f"Gaussian() {named:.2f} s"
        )


PARTS = {
    "tables": lambda: compare(tables(), standardise=True),
    "shapes": lambda: compare(shapes(), standardise=False),
    "tables-auto": lambda: compare(tables(), standardise=True, choose=True),
    "shapes-auto": lambda: compare(shapes(), standardise=False, choose=True),
    "wide": wide,
    "counts": counts,
    "speed": speed,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
