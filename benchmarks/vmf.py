"""von Mises-Fisher mixtures: speed beside NumPy and SciPy, and quality.

OPENBLAS_NUM_THREADS=1 DMC_DATA=... python benchmarks/vmf.py speed across_sites text synthetic
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, issparse, load_npz
from scipy.special import softmax
from scipy.stats import vonmises_fisher
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import normalized_mutual_info_score as nmi
from sklearn.preprocessing import normalize
from timing import data_folder, seconds, seconds_per_iteration

from dmc_dask import DistributedMixture, Mixture, VonMisesFisher
from dmc_dask.families.vmf.bessel import log_normaliser
from dmc_dask.families.vmf.sampling import draw
from dmc_dask.mixture.starts import sample_size
from dmc_dask.simulation.splits import dirichlet, even

TEXT_SETS = {"classic4": 4, "re0": 13, "yahoo_k1": 20}
N_SITES = 5
N_SEEDS = 3


def text_set(name):
    counts = csr_array(load_npz(data_folder() / name / "counts.npz"))
    return counts, pd.read_csv(data_folder() / name / "labels.csv")["label"].to_numpy()


def known_mixture(d, concentrations, rng):
    """Equally likely components with random directions: a sampler, and the log density."""
    directions = normalize(rng.normal(size=(len(concentrations), d)))
    offsets = log_normaliser(d, concentrations) - np.log(len(directions))
    return (
        lambda n: draw(directions, concentrations, rng.integers(len(directions), size=n), rng),
        lambda X: np.logaddexp.reduce(X @ directions.T * concentrations + offsets, axis=1),
    )


def plain_fit(X, k, n_iter):
    """Labels from annealing, with as many steps as ours on the sample of our starts, and then EM.

    It is spared the joining and reseeding of groups and our trial run, but cools the whole sample.
    """
    rng, X = np.random.default_rng(0), normalize(X)
    sample = X[np.sort(rng.permutation(X.shape[0])[: sample_size(k)])]
    shares = rng.random((sample.shape[0], 2 * k))
    for step, spread in enumerate(np.geomspace(1.3, 6, 37)):
        sums = sample.T @ (shares if step < 29 else shares[:, :k])
        directions = sums / np.linalg.norm(sums, axis=0)
        cosines = sample @ directions
        cosines -= cosines.mean(axis=1, keepdims=True)
        sharpness = spread / cosines.std()
        shares = softmax(cosines * sharpness, axis=1)
    return plain_em(X, shares.mean(axis=0), directions.T, np.full(k, sharpness), n_iter)


def plain_em(X, weights, directions, concentrations, n_iter):
    """EM as one would write it. It borrows our normaliser, since SciPy's underflows."""
    d = X.shape[1]
    for _ in range(n_iter):
        offsets = log_normaliser(d, concentrations) + np.log(weights)
        shares = softmax(X @ directions.T * concentrations + offsets, axis=1)
        counts, sums = shares.sum(axis=0), (X.T @ shares).T if issparse(X) else shares.T @ X
        norms = np.linalg.norm(sums, axis=1)
        lengths = np.full(len(norms), norms.sum() / counts.sum()) if issparse(X) else norms / counts
        weights, directions = counts / counts.sum(), sums / norms[:, None]
        concentrations = lengths * (d - lengths**2) / (1 - lengths**2)
    return shares.argmax(axis=1)


def fit(X, k, n_iter):
    return Mixture(k, VonMisesFisher(), n_init=1, max_iter=n_iter, tol=0).fit(X)


def speed():
    rng = np.random.default_rng(0)
    cases = {
        name: (csr_array(TfidfTransformer().fit_transform(text_set(name)[0])), k)
        for name, k in TEXT_SETS.items()
    }
    for n, d, k, kappa in [(200_000, 3, 5, 20), (50_000, 100, 10, 50), (20_000, 768, 20, 300)]:
        cases[f"dense {n} x {d}"] = known_mixture(d, np.full(k, kappa), rng)[0](n), k
    cases["overlapping 20000 x 768"] = known_mixture(768, np.full(20, 30), rng)[0](20_000), 20
    print("Milliseconds per EM iteration")
    for name, (X, k) in cases.items():
        ours = seconds_per_iteration(partial(fit, X, k), many=62)
        start = fit(X, k, 1)
        parameters = start.weights_, start.directions_, start.concentrations_
        plain = seconds_per_iteration(partial(plain_em, X, *parameters))
        print(f"  {name}, k={k}: {1e3 * ours:.2f}, plain {1e3 * plain:.2f}, {plain / ours:.1f}x")

    fitted = fit(known_mixture(768, np.array([300]), rng)[0](1000), 1, 1)
    components = fitted.model_.components
    peer = vonmises_fisher(components.directions[0], components.concentrations[0])
    ours, theirs = seconds(lambda: fitted.sample(10_000)), seconds(lambda: peer.rvs(10_000))
    print(f"10,000 draws at d=768: {ours:.3f} s, SciPy {theirs:.3f} s, {theirs / ours:.1f}x")


def across_sites():
    """The default fit on four sites, beside one start and ten iterations on the pooled records."""
    rng, cases = np.random.default_rng(0), {}
    for n, d, k in (200_000, 3, 8), (50_000, 64, 8), (500_000, 64, 8):
        labels, directions = rng.integers(k, size=n), normalize(rng.normal(size=(k, d)))
        cases[f"dense {n} x {d}"] = draw(directions, np.full(k, 40.0), labels, rng), labels, k
    for name, k in TEXT_SETS.items():
        counts, labels = text_set(name)
        cases[name] = csr_array(TfidfTransformer().fit_transform(counts)), labels, k
    for name, (X, labels, k) in cases.items():
        fitted = DistributedMixture(k, VonMisesFisher())
        ours = seconds(partial(fitted.fit, [X[i::4].copy() for i in range(4)]), 2)
        plain = seconds(partial(plain_fit, X, k, 10), 1)
        found = nmi(labels, fitted.predict(X)), nmi(labels, plain_fit(X, k, 10))
        print(f"{name}: {ours:.2f} s, plain {plain:.2f} s, {plain / ours:.1f}x")
        print("  NMI {:.3f}, plain {:.3f}".format(*found))


def text_trial(X, labels, k, family, seed):
    rng = np.random.default_rng(seed)
    row = {"pooled": nmi(labels, Mixture(k, family, random_state=seed).fit_predict(X))}
    for split, owners in {
        "even": even(labels, rng, N_SITES),
        "skewed": dirichlet(labels, rng, N_SITES),
    }.items():
        sites = [X[owners == site] for site in np.unique(owners)]
        fitted = DistributedMixture(k, family, rounds=0, random_state=seed).fit(sites)
        row[split] = nmi(labels, fitted.predict(X))
        row[f"{split} site"] = np.mean([nmi(labels, r.model.predict(X)) for r in fitted.releases_])
        if split == "even":
            row["5 rounds"] = nmi(labels, fitted.set_params(rounds=5).fit(sites).predict(X))
    return row


def text():
    print(f"NMI on all records, mean of {N_SEEDS} seeds")
    rows = {}
    for name, k in TEXT_SETS.items():
        counts, labels = text_set(name)
        inputs = {
            "counts": (counts, VonMisesFisher(tfidf=True)),
            "weighted": (csr_array(TfidfTransformer().fit_transform(counts)), VonMisesFisher()),
        }
        for form, (X, family) in inputs.items():
            trials = [text_trial(X, labels, k, family, seed) for seed in range(N_SEEDS)]
            rows[name, form] = pd.DataFrame(trials).mean()
    print(pd.DataFrame(rows).T.round(3).to_string())


def synthetic():
    """Merugu and Ghosh's setting: 5,000 records of 100 dimensions, five sites, five clusters."""
    rows = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        sample, log_density = known_mixture(100, rng.uniform(40, 120, 5), rng)
        X, fresh = sample(5000), sample(20_000)
        sites, family = np.split(X, N_SITES), VonMisesFisher()
        fitted = DistributedMixture(5, family, rounds=0, random_state=seed).fit(sites)
        scores = {
            "pooled": Mixture(5, family).fit(X).score(fresh),
            "global": fitted.score(fresh),
            "best site, ungated": max(Mixture(5, family).fit(s).score(fresh) for s in sites),
            "best release": max(release.model.score(fresh) for release in fitted.releases_),
        }
        rows.append(log_density(fresh).mean() - pd.Series(scores))
    print("KL divergence from the truth, in nats, over ten trials")
    print(pd.DataFrame(rows).agg(["mean", "min", "max"]).round(3).to_string())


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, across_sites, text, synthetic)}
    for part in sys.argv[1:] or parts:
        parts[part]()
