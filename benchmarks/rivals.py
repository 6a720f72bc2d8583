"""One round with full Gaussians, gate on, against the published one-round methods.

    DMC_DATA=... python benchmarks/rivals.py [DATA SET ...]

Every method gets the same five sites and the true number of classes, and is scored on a held-out
fifth. The mixtures have full covariances and the same variance floors: without floors, the
likelihood of rounded values has no bound. No rival protects its records.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, softmax
from sklearn.cluster import KMeans
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import normalized_mutual_info_score
from sklearn.preprocessing import scale
from timing import data_folder

from dmc_dask import DistributedMixture, Gaussian, Mixture, Privacy
from dmc_dask.families.gaussian.floors import column_floors
from dmc_dask.families.gaussian.parameters import floored
from dmc_dask.simulation.splits import dirichlet, even

SEEDS = range(100, 103)
FULL = Gaussian("full")
STARTS = 4
MOST_RECORDS = 30_000  # larger sets are sampled anew in each trial


def table(pattern, label="label", drop=()):
    frame = pd.concat(map(pd.read_csv, sorted(data_folder().glob(pattern))))
    frame = frame.drop(columns=list(drop)).dropna()
    return frame.drop(columns=label).to_numpy(float), pd.factorize(frame[label])[0]


DATA_SETS = {
    "pendigits": lambda: table("pendigits/*.csv"),
    "cytometry": lambda: table("hipc_cytometry/*.csv"),
    "shuttle": lambda: table("shuttle/*.csv"),
    "wine": lambda: table("wine_quality/*.csv", "site", ["label"]),  # the classes: red and white
    "mfeat-kar": lambda: table("mfeat/kar.csv"),
    "breast-cancer": lambda: load_breast_cancer(return_X_y=True),
    "penguins": lambda: table("penguins/*.csv", drop=["sex", "year", "site"]),
}


def ours(sites, k, seed, _):
    return DistributedMixture(k, FULL, rounds=0, random_state=seed).fit(sites)


def with_rounds(sites, k, seed, _):
    return DistributedMixture(k, FULL, random_state=seed).fit(sites)


def ungated(sites, k, seed, _):
    return DistributedMixture(k, FULL, rounds=0, privacy=Privacy.off(), random_state=seed).fit(
        sites
    )


def pooled(sites, k, seed, _):
    return Mixture(k, FULL, n_init=8, tol=1e-4, random_state=seed).fit(np.vstack(sites))


def algorithm_1(sites, k, seed, _):
    """Merugu and Ghosh: k components at each site, and as many virtual records as real ones."""
    plain = {"local_components": k, "n_virtual": sum(map(len, sites)), "init": "sample"}
    return DistributedMixture(
        k, FULL, rounds=0, privacy=Privacy.off(), random_state=seed, **plain
    ).fit(sites)


class Normals:
    def __init__(self, weights, means, covariances):
        self.weights, self.means, self.covariances = weights / weights.sum(), means, covariances
        roots = np.linalg.cholesky(covariances)
        self.whiteners = np.array([solve_triangular(r, np.eye(len(r)), lower=True) for r in roots])
        self.peaks = -np.log(roots.diagonal(0, 1, 2) * np.sqrt(2 * np.pi)).sum(axis=1)

    def log_densities(self, records):
        pairs = zip(self.means, self.whiteners, strict=True)
        distances = [(((records - mean) @ white.T) ** 2).sum(axis=1) for mean, white in pairs]
        return self.peaks - np.transpose(distances) / 2

    def joint(self, records):
        return self.log_densities(records) + np.log(self.weights)

    def traces(self, covariances):
        return np.einsum("...ab,kab->...k", covariances, self.whiteners.mT @ self.whiteners)

    def predict(self, records):
        return self.joint(records).argmax(axis=1)

    def score(self, records):
        return logsumexp(self.joint(records), axis=1).mean()


def moments(points, shares):
    """Each column of shares gives a total, a mean, and a sum of squares about it."""
    shares = shares[:, shares.sum(axis=0) > 1e-9]
    counts = shares.sum(axis=0)
    means = shares.T @ points / counts[:, None]
    pairs = zip(means, shares.T, strict=True)
    return counts, means, np.array([(points - m).T * own @ (points - m) for m, own in pairs])


def penalised_fit(records, k, seed):
    """Zhang and Chen's local estimate: EM with covariances drawn to the site's, by n^-1/2."""
    floor, pull = column_floors(records)[0], len(records) ** -0.5
    spread = np.cov(records.T, bias=True)
    shares = np.eye(k)[KMeans(k, n_init=1, random_state=seed).fit_predict(scale(records))]
    objective = -np.inf
    for _ in range(100):
        counts, means, squares = moments(records, shares)
        covariances = (squares + 2 * pull * spread) / (counts + 2 * pull)[:, None, None]
        model = Normals(counts, means, floored(covariances, floor))
        joint, before = model.joint(records), objective
        penalty = pull * (model.traces(spread) - 2 * model.peaks).sum()
        objective, shares = logsumexp(joint, axis=1).sum() - penalty, softmax(joint, axis=1)
        if abs(objective - before) < 1e-4 * len(records):
            break
    return objective, model


def reduction(sites, k, seed, _):
    """Zhang and Chen: the mixture nearest to the mean model in transport distance with KL cost."""
    local = [
        max(
            (penalised_fit(own, min(k, len(own)), STARTS * seed + i) for i in range(STARTS)),
            key=lambda fit: fit[0],
        )[1]
        for own in sites
    ]
    weights = np.concatenate([m.weights * len(own) for m, own in zip(local, sites, strict=True)])
    means, covariances = np.vstack([m.means for m in local]), [m.covariances for m in local]
    covariances = np.vstack(covariances)

    def descend(model):
        for _ in range(100):
            # KL divergences, but for a term that does not depend on the model.
            costs = model.traces(covariances) / 2 - model.log_densities(means)
            plan = np.eye(costs.shape[1])[costs.argmin(axis=1)] * weights[:, None]
            plan = plan[:, plan.any(axis=0)]
            counts, centres, between = moments(means, plan)
            within = np.tensordot(plan.T, covariances, 1)
            last, model = model, Normals(counts, centres, ((between + within).T / counts).T)
            if np.array_equal(last.means, model.means):
                break
        return weights @ costs.min(axis=1), model

    return min(map(descend, local), key=lambda fit: fit[0])[1]


class Centres:
    def __init__(self, centres, units):
        self.centres, self.units = centres, units

    def predict(self, records):
        return cdist(records / self.units, self.centres).argmin(axis=1)


def awasthi_sheffet(records, k, seed):
    """k-means on the leading singular vectors; its clusters' cores start Lloyd's algorithm."""
    basis = np.linalg.svd(records, full_matrices=False)[2][:k]
    projected = records @ basis.T @ basis
    first = KMeans(k, n_init=STARTS, random_state=seed).fit(projected)
    distances, centres = first.transform(projected), first.cluster_centers_
    for j in range(k):
        core = 3 * distances[:, j] <= np.delete(distances, j, 1).min(axis=1, initial=np.inf)
        centres[j] = projected[core].mean(axis=0) if core.any() else centres[j]
    return KMeans(k, init=centres, n_init=1).fit(records).cluster_centers_


def k_fed(sites, k, seed, n_classes, units=1.0):
    """Dennis, Li and Smith. As they assume, each site is told how many classes it holds."""
    pairs = zip(sites, n_classes, strict=True)
    local = [awasthi_sheffet(own / units, n, seed) for own, n in pairs]
    points, seeds = np.vstack(local), local[np.argmax(list(map(len, sites)))]
    while len(seeds) < k:
        seeds = np.vstack([seeds, points[cdist(points, seeds).min(axis=1).argmax()]])
    groups = cdist(points, seeds).argmin(axis=1)
    return Centres(np.array([points[groups == j].mean(axis=0) for j in set(groups)]), units)


def k_fed_scaled(sites, k, seed, n_classes):
    """k-means depends on the columns' units, so it also runs with the pooled deviations as 1."""
    deviations = np.vstack(sites).std(axis=0)
    return k_fed(sites, k, seed, n_classes, np.where(deviations > 0, deviations, 1))


METHODS = {
    "ours": ours,
    "Algorithm 1": algorithm_1,
    "reduction": reduction,
    "k-FED": k_fed,
    "k-FED, scaled": k_fed_scaled,
    "(ours, no gate)": ungated,
    "(ours, with rounds)": with_rounds,
    "(pooled)": pooled,
}


def trial(records, classes, split, seed, methods):
    """Each method's name, held-out log-likelihood and NMI."""
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(records))[:MOST_RECORDS]
    held, used = np.split(rows, [len(rows) // 5])
    homes, k = split(classes[used], rng), classes.max() + 1
    parts = [part for site in range(5) if len(part := used[homes == site]) > 1]
    sites, n_classes = [records[p] for p in parts], [len(set(classes[p])) for p in parts]
    for name, method in methods.items():
        model = method(sites, k, seed, n_classes)
        labels = model.predict(records[held])
        nmi = normalized_mutual_info_score(classes[held], labels, average_method="geometric")
        yield name, model.score(records[held]) if hasattr(model, "score") else np.nan, nmi


def measure(data_sets, methods=METHODS, seeds=SEEDS):
    rows = []
    for name, load in data_sets.items():
        records, classes = load()
        for split, seed in ((split, seed) for split in (even, dirichlet) for seed in seeds):
            scores = trial(records, classes, split, seed, methods)
            rows += [(name, split.__name__, seed, *score) for score in scores]
    return pd.DataFrame(rows, columns=["data", "split", "trial", "method", "likelihood", "NMI"])


def show(results):
    for name in "likelihood", "NMI":
        means = results.pivot_table(name, ["data", "split"], "method", sort=False)
        means = means.dropna(axis=1, how="all")
        rivals = means.filter(regex=r"^\w")  # those in brackets are only for reference
        means.loc[("mean", ""), :] = means.mean()
        means.loc[("best in", ""), :] = rivals.eq(rivals.max(axis=1), axis=0).sum()
        print(f"\nHeld-out {name}\n{means.to_string(float_format='{:.3f}'.format, na_rep='')}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # of sites too small for k components, or for the gate
    show(measure({name: DATA_SETS[name] for name in sys.argv[1:] or DATA_SETS}))
