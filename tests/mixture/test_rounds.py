"""Rounds on each site's own noisy statistics, as under differential privacy."""

import numpy as np
import pytest

from dmc_dask import DistributedMixture, Mixture
from dmc_dask.mixture.em import Totals, expect, m_step
from dmc_dask.mixture.rounds import Report, continue_em
from dmc_dask.records.convert import as_block
from tests.makers import MAKERS, make_case, take


def fitted(name):
    case = make_case(name, n=300)
    model = Mixture(3, case.family, n_init=2).fit(case.data).model_
    return case, model, model.prepare(as_block(case.data, case.family, model.schema))


@pytest.mark.parametrize("name", MAKERS)
def test_a_cluster_that_every_site_withholds_survives(name):
    case, start, block = fitted(name)
    site, shown = Report(start[np.arange(2)], 300, 300), np.array([1.0, 1.0, 0.0])
    model = start
    for _ in range(5):
        totals = expect(model, block)
        answer = site, totals.counts * shown, totals.statistics.scaled(shown)
        model = continue_em(model, [answer])
    np.testing.assert_allclose(model.weights, start.weights, atol=0.03)
    assert np.mean(model.predict(case.data) == start.predict(case.data)) > 0.97


def test_rounds_average_out_their_noise():
    _, start, block = fitted("vmf-embeddings")
    site, rng, errors = Report(start, 300, 300), np.random.default_rng(0), {}
    for exact in True, False:
        model = start
        for _ in range(5):
            totals = expect(model, block)
            noisy = type(totals.statistics)(totals.statistics.sums + rng.normal(size=(3, 50)))
            plain = m_step(model, Totals(totals.counts, 0.0, noisy))
            model = plain if exact else continue_em(model, [(site, totals.counts, noisy)])
        errors[exact] = np.sum((model.components.directions - start.components.directions) ** 2)
    assert errors[False] < 0.5 * errors[True]


def test_rounds_reach_the_fixed_point_of_em():
    _, start, block = fitted("gaussian-full")
    model = m_step(start, expect(start, block[:30]))
    for _ in range(20):
        totals = expect(model, block)
        answer = Report(start, 300, 300), totals.counts, totals.statistics
        model = continue_em(model, [answer])
    np.testing.assert_allclose(model.components.means, start.components.means, atol=1e-3)
    np.testing.assert_allclose(model.weights, start.weights, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", MAKERS)
def test_rounds_do_not_lower_the_held_out_likelihood(name):
    case = make_case(name, n=1600)
    fresh, scores = take(case.data, np.arange(600, 1600)), []
    for seed in range(4):
        order = np.random.default_rng(seed).permutation(600)
        sites = [take(case.data, rows) for rows in np.split(order, 3)]
        mixture = DistributedMixture(3, case.family, n_init=2, random_state=seed)
        scores.append([mixture.set_params(rounds=r).fit(sites).score(fresh) for r in (0, 5)])
    before, after = np.transpose(scores)
    assert after.mean() >= before.mean() - np.ptp(before)
