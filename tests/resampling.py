"""Stability beside a bootstrap of the pooled records."""

import numpy as np
from sklearn.metrics.cluster import contingency_matrix

from dmc_dask import DistributedMixture, Mixture


def blobs(apart, shares, n, rng, d=4):
    truth = rng.choice(len(shares), n, p=np.divide(shares, sum(shares)))
    return np.eye(len(shares), d)[truth] * apart / 2**0.5 + rng.normal(size=(n, d))


def gaps_to_a_pooled_bootstrap(X, k, family, rng, n_resamples=20):
    """For each cluster of a fit to the records, which are dealt to three sites."""
    fitted = DistributedMixture(k, family).fit(np.array_split(rng.permutation(X), 3))
    labels, found = fitted.predict(X), []
    for seed in range(n_resamples):
        again = Mixture(k, family, random_state=seed).fit(X[rng.integers(len(X), size=len(X))])
        both = contingency_matrix(labels, again.predict(X))
        found.append((both / (both.sum(axis=0) + both.sum(axis=1)[:, None] - both)).max(axis=1))
    return fitted.tables_["sizes"]["stability"].to_numpy()[np.unique(labels)] - np.mean(found, 0)
