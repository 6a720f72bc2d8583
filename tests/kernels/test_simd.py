import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import kstest

from dmc_dask.families.kmeans import kmeans
from dmc_dask.families.posterior import posterior
from dmc_dask.kernels.draws import categories, normals


@pytest.mark.parametrize("n", [1, 8, 1003])
def test_posteriors_agree_with_scipy(n):
    rng = np.random.default_rng(n)
    scores, log_weights = rng.normal(-1e3, 30, (7, n)), np.log(rng.dirichlet(np.ones(7)))
    scores[0, 0] = -np.inf
    joint = scores + log_weights[:, None]
    log_likelihood = posterior(scores, log_weights)
    np.testing.assert_allclose(scores, softmax(joint, axis=0), rtol=1e-12)
    np.testing.assert_allclose(log_likelihood, logsumexp(joint, axis=0), rtol=1e-15)


def test_kmeans_ends_at_a_fixed_point():
    rng = np.random.default_rng(0)
    points, weights = rng.normal(size=(150, 3)), rng.random(150)
    groups = kmeans(points, weights, 4, rng, max_iter=100)
    centres = [np.average(points[groups == j], 0, weights[groups == j]) for j in range(4)]
    nearest = np.linalg.norm(points[:, None] - centres, axis=2).argmin(axis=1)
    np.testing.assert_array_equal(groups, nearest)


def test_normals_are_normal_and_independent():
    values = normals(50_001, 3, np.random.default_rng(0))
    assert kstest(values.ravel(), "norm").pvalue > 0.01
    flat = values.ravel()
    for lag in 1, 8:  # the two halves of a Box-Muller pair lie eight apart
        assert kstest(flat[lag::16][:9000] ** 2 + flat[::16][:9000] ** 2, "chi2", [2]).pvalue > 0.01


def test_categories_invert_the_distribution():
    probabilities = np.random.default_rng(0).dirichlet(np.full(40, 0.1))
    expected = np.searchsorted(
        np.cumsum(probabilities), np.random.default_rng(1).random(9999), "right"
    )
    np.testing.assert_array_equal(
        categories(probabilities, 9999, np.random.default_rng(1)), expected
    )
