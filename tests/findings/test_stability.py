import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer

from dmc_dask import Gaussian, Mixture
from dmc_dask.findings.stability import stability
from tests.resampling import blobs, gaps_to_a_pooled_bootstrap


@pytest.mark.slow
@pytest.mark.parametrize(
    "apart, shares, n",
    [
        (8, [1, 1, 1], 900),
        (4, [1, 1, 1], 600),
        (2.5, [1, 1, 1], 900),
        (3, [6, 3, 1], 900),
        (0, [1], 900),
        (8, [1, 1], 900),
    ],
)
def test_stability_is_near_the_jaccard_index_of_a_pooled_bootstrap(apart, shares, n):
    rng = np.random.default_rng(0)
    tables = (blobs(apart, shares, n, rng) for _ in range(3))
    assert np.abs([gaps_to_a_pooled_bootstrap(X, 3, Gaussian(), rng) for X in tables]).mean() < 0.1


@pytest.mark.slow
def test_so_it_is_on_a_small_real_table():
    rng, X = np.random.default_rng(0), load_breast_cancer().data[:, [0, 1, 4, 7, 23]]
    assert (
        np.abs([gaps_to_a_pooled_bootstrap(X, 2, Gaussian(), rng) for _ in range(2)]).mean() < 0.1
    )


@pytest.mark.parametrize("apart, low, high", [(4, 0.9, 1), (0, 0, 0.6)])
def test_millions_of_people_are_judged_by_their_clusters_and_not_by_the_virtual_few(
    apart, low, high
):
    model = (
        Mixture(6, Gaussian())
        .fit(blobs(apart, [1] * 6, 12_000, np.random.default_rng(0), d=16))
        .model_
    )
    assert low < stability(model, model, 2e6, 11, 0)[0].mean() <= high
