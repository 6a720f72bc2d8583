from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.metrics import adjusted_rand_score

from dmc_dask import Gaussian, GaussianHMM, Mixture, VonMisesFisher
from dmc_dask.coordinator.detour import Detour
from dmc_dask.families.posterior import one_hot
from dmc_dask.mixture import moves
from dmc_dask.mixture.em import expect, m_step, over, run_em, tally
from dmc_dask.mixture.noisy import NoisyTotals
from dmc_dask.mixture.terms import denoised
from dmc_dask.privacy.totals import model_digest
from dmc_dask.records.convert import as_block
from dmc_dask.records.source import Source


def topics():
    rng = np.random.default_rng(0)
    rates = np.kron(np.eye(3), np.full(100, 0.2)) + 0.005
    labels = np.repeat([0, 1, 2], [120, 50, 30])
    counts = csr_array(rng.poisson(rates[labels]).astype(float))
    return Mixture(3, VonMisesFisher(), random_state=0).fit(counts).model_.largest_first()


def test_the_largest_topic_is_halved_and_merging_undoes_it():
    model, rng = topics(), np.random.default_rng(1)
    finer = moves.halved(model, 4, rng)
    assert np.allclose(finer.weights, [0.3, 0.25, 0.15, 0.3], atol=0.01)
    assert 0.9 < finer.components.directions[0] @ finer.components.directions[3] < 0.999
    back = moves.merged(finer, 3, rng).largest_first()
    assert np.allclose(back.weights, model.weights)
    assert (back.components.directions * model.components.directions).sum(axis=1).min() > 0.99


def test_a_move_parts_clusters_of_sequences_that_share_their_chains():
    rng, labels = np.random.default_rng(0), np.arange(120) % 4
    records = [rng.normal(8 * label, 1, (12, 1)) for label in labels]
    fitted = Mixture(1, GaussianHMM(4), random_state=0).fit(records)
    twins = replace(fitted.model_[np.zeros(4, int)], weights=np.full(4, 0.25))
    found = []
    for _ in range(10):
        fitted.model_ = moves.moved(twins, 4, 120, np.zeros(4), rng)
        found.append(adjusted_rand_score(labels, fitted.predict(records)))
    assert max(found) > 0.95


def test_denoised_sums_are_closer_than_any_threshold_brings_them():
    rng = np.random.default_rng(0)
    for signs in 1, rng.choice([-1, 1], 5000):
        sums = signs * rng.gamma(0.5, 60 / np.arange(1, 5001) ** 0.6, (8, 5000))
        noisy = rng.normal(sums)
        cut = min(np.mean((noisy * (abs(noisy) > t) - sums) ** 2) for t in np.arange(0, 5, 0.5))
        assert np.mean((denoised(noisy, 1.0) - sums) ** 2) < 0.9 * cut


def test_the_last_bit_of_a_round_share_does_not_change_the_noise():
    model, shares = topics(), np.array([0.5, 0.25, 0.25])
    exact, below, other = (
        model_digest(replace(model, weights=weights))
        for weights in (shares, np.nextafter(shares, 0), np.array([0.5, 0.251, 0.249]))
    )
    assert exact == below != other


def test_a_detour_finds_a_topic_that_plain_steps_do_not():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1, 2], [120, 50, 30])
    counts = csr_array(rng.poisson((np.kron(np.eye(3), np.full(100, 0.1)) + 0.01)[labels]) * 1.0)
    model = Mixture(3, VonMisesFisher(), random_state=0).fit(counts).model_
    records = model.prepare(as_block(counts, model.family))
    wrong = np.where(labels == 0, np.arange(200) % 2, 2)  # One topic is cut, and two are joined.
    stuck = run_em(
        m_step(model, tally(model, records, one_hot(wrong, 3))), over(Source.of(records)), 20, 0
    ).model
    detour = Detour(stuck, 3, 0, rng)
    while not detour.ended:
        totals = expect(detour.candidate, records)
        detour.advance(NoisyTotals(detour.candidate, 200, totals.counts, totals))
    assert adjusted_rand_score(labels, stuck.labels(records)) < 0.7
    assert adjusted_rand_score(labels, detour.model.labels(records)) > 0.95


@pytest.mark.parametrize("family", [Gaussian(), Gaussian("diag"), None])
def test_twins_become_one_and_the_density_stays(family):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 3)) + 6 * np.eye(3)[rng.integers(3, size=900)]
    model = Mixture(3, family, random_state=0).fit(X).model_
    assert moves.without_twins(model, 900, rng) is model
    twice = np.array([0, 1, 0, 2])
    twins = replace(model[twice], weights=model.weights[twice] * [0.75, 1, 0.25, 1])
    found = moves.without_twins(twins, 900, rng)
    np.testing.assert_allclose(found.weights, model.weights, atol=1e-3)
    block = as_block(X, model.family, model.schema)
    assert abs(found.log_likelihood(block).mean() - model.log_likelihood(block).mean()) < 0.005
