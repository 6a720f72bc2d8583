from itertools import product

import numpy as np
import pytest

from dmc_dask import Gaussian
from dmc_dask.families.gaussian.parameters import GaussianComponents
from dmc_dask.mixture.merge import SigmaPoints, merge, thinned
from dmc_dask.mixture.model import Model
from dmc_dask.records.schema import Schema


def line_model(means, variances, weights):
    components = GaussianComponents(means[:, None], variances[:, None], np.zeros(1), np.zeros(1))
    return Model(Gaussian("diag"), Schema.positional(1), weights / weights.sum(), components)


def test_divergences_are_the_closed_form():
    rng = np.random.default_rng(0)
    m, v = rng.normal(size=5), rng.uniform(0.5, 2, 5)
    expected = 0.5 * (np.log(v / v[:, None]) + (v[:, None] + (m[:, None] - m) ** 2) / v - 1)
    found = SigmaPoints.of(line_model(m, v, np.ones(5)), rng).divergences
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_the_search_is_as_good_as_the_best_of_all_groupings(seed):
    rng = np.random.default_rng(seed)
    m, v, w = rng.uniform(0, 30, 7), rng.uniform(0.2, 2, 7), rng.dirichlet(np.full(7, 3))

    def score(groups):
        masses = np.bincount(groups, w)
        means = np.bincount(groups, w * m) / masses
        variances = np.bincount(groups, w * (v + m**2)) / masses - means**2
        return masses @ (np.log(masses) - 0.5 * np.log(2 * np.pi * np.e * variances))

    best = max(score(np.array(g)) for g in product(range(3), repeat=7) if len(set(g)) == 3)
    model = line_model(m, v, w)
    fits = [
        merge(SigmaPoints.of(model, rng), model[np.arange(1)], 3, rng, i == 0) for i in range(8)
    ]
    assert max(fit.score for fit in fits) > best - 1e-3


def test_thinning_keeps_the_heavy_components_at_their_weight():
    weights = np.r_[np.ones(900), 100]
    model = thinned(
        line_model(np.arange(901.0), np.ones(901), weights), 50, np.random.default_rng(0)
    )
    assert model.n_components <= 50 and model.components.means[-1] == 900
    assert model.weights[-1] == pytest.approx(0.1, abs=0.021)


def test_held_out_components_favour_only_the_real_groups():
    rng = np.random.default_rng(0)
    means = np.repeat(10 * np.eye(3, 20), 7, axis=0) + rng.normal(size=(21, 20))
    components = GaussianComponents(means, np.ones((21, 20)), np.zeros(20), np.zeros(20))
    released = Model(Gaussian("spherical"), Schema.positional(20), np.full(21, 1 / 21), components)
    bundles, base = SigmaPoints.of(released, rng), released[np.arange(1)]
    fits = {k: merge(bundles, base, k, rng, by_ward=True) for k in (2, 3, 6)}
    assert max(fits, key=lambda k: fits[k].score) == 6
    assert max(fits, key=lambda k: bundles.held_out_score(fits[k].model)) == 3
