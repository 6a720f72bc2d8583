import numpy as np
import pytest
from sklearn.metrics.cluster import contingency_matrix

from dmc_dask import DistributedMixture, Gaussian, Mixture


def pooled_bootstrap(X, labels, k, rng, n_resamples=20):
    found = []
    for seed in range(n_resamples):
        again = Mixture(k, Gaussian(), random_state=seed).fit(X[rng.integers(len(X), size=len(X))])
        both = contingency_matrix(labels, again.predict(X))
        found.append((both / (both.sum(axis=0) + both.sum(axis=1)[:, None] - both)).max(axis=1))
    return np.mean(found, axis=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "apart, n_true, n",
    [
        (8, 3, 900),
        (4, 3, 600),
        pytest.param(
            2.5, 3, 900, marks=pytest.mark.xfail(reason="It is too low for such overlap.")
        ),
        (0, 1, 900),
        (8, 2, 900),
    ],
)
def test_stability_is_near_the_jaccard_index_of_a_pooled_bootstrap(apart, n_true, n):
    rng, gaps = np.random.default_rng(0), []
    for _ in range(3):
        X = np.eye(n_true, 4)[rng.integers(n_true, size=n)] * apart / 2**0.5 + rng.normal(
            size=(n, 4)
        )
        fitted = DistributedMixture(3, Gaussian()).fit(np.split(X, 3))
        oracle = pooled_bootstrap(X, fitted.predict(X), fitted.n_components_, rng)
        gaps.append(fitted.tables_["sizes"]["stability"].to_numpy() - oracle)
    assert np.abs(np.concatenate(gaps)).mean() < 0.1
