from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer

from dmc_dask import DistributedMixture, Gaussian, Mixture, Tabular
from dmc_dask.coordinator.findings import _finest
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


@pytest.mark.parametrize("family", [Gaussian(), Tabular()])
@pytest.mark.parametrize("apart, low, high", [(4, 0.9, 1), (0, 0, 0.6)])
def test_millions_of_people_are_judged_by_their_clusters_and_not_by_the_virtual_few(
    apart, low, high, family
):
    model = (
        Mixture(6, family).fit(blobs(apart, [1] * 6, 12_000, np.random.default_rng(0), d=16)).model_
    )
    assert low < stability(model, [(model, 1)], 2e6, 11, 0)[0].mean() <= high


def test_a_coarse_release_gives_way_to_the_fit_for_its_own_people_only():
    rng = np.random.default_rng(0)
    run = DistributedMixture(3, Gaussian()).fit([blobs(8, [1] * 3, 400, rng) for _ in "abc"])._run()
    first, *rest = run.releases
    run = replace(run, releases=[replace(first, model=first.model[:2]), *rest])
    sources = _finest(run, 11)
    np.testing.assert_allclose([share for _, share in sources], [2 / 3, 1 / 3], atol=0.01)
    assert stability(run.model, sources, 1200, 11, 0)[0].min() > 0.95
    # Two components are enough for a site that holds two of the clusters.
    run.summary["sites"][first.site]["cluster_shares"] = [0.5, 0.49, 0.01]
    assert _finest(run, 11)[0][1] == 1
