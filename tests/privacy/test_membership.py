"""A release holds its members to `max_auc`, against an attacker who knows the true population."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from dmc_dask import DistributedMixture, Gaussian, GaussianHMM, Mixture, Privacy, Tabular
from dmc_dask.errors import TooFewRecords
from tests.makers import MAKERS, make_case, take
from tests.privacy.releasing import release


def attack(data, family, n, k, privacy, n_releases):
    def fit(records):
        return release(records, family, k, k, privacy).model

    return ratio_test(data, fit, n, n_releases)


def ratio_test(data, fit, n, n_fits):
    """The AUC and the share found, by the likelihood ratio to fits without the record."""
    rng, size = np.random.default_rng(0), data.shape[0] if hasattr(data, "shape") else len(data)
    members = np.array([rng.permutation(size) < n for _ in range(n_fits)])
    models = (fit(take(data, np.flatnonzero(m))) for m in members)
    scores, others = np.array([model.score_samples(data) for model in models]), ~members
    references = (scores * others).sum(axis=0) - scores * others
    ratios = scores - references / (others.sum(axis=0) - others)
    ratios -= np.median(ratios, axis=1, keepdims=True)
    found = (ratios[members] > np.quantile(ratios[~members], 0.99)).mean()
    return roc_auc_score(members.ravel(), ratios.ravel()), found


@pytest.mark.parametrize(
    "family, n, d, n_releases",
    [  # The nearer a figure lies to its bound, the more releases it takes to tell.
        (Gaussian(), 400, 24, (200, 24, 80)),
        (Gaussian(), 150, 200, (48, 24, 12)),
        (Tabular(), 120, 20, (48, 24, 36)),
    ],
    ids=["full", "wide", "tabular"],
)
def test_the_limit_holds_and_is_what_holds_it(family, n, d, n_releases):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(5 * n, d)) @ (np.eye(d) + rng.normal(size=(d, d)) / d**0.5 * (d < 100))
    default, strict, free = (
        attack(data, family, n, 1, Privacy(max_auc=limit), many)
        for limit, many in zip((0.62, 0.58, 1), n_releases, strict=True)
    )
    assert default[0] <= 0.63 and default[1] <= 0.04
    assert strict[0] <= 0.6 and free[0] > 0.65


@pytest.mark.slow
def test_it_holds_where_each_sequence_has_a_level_of_its_own():
    rng = np.random.default_rng(0)
    data = list(rng.normal(size=(300, 1, 30)) + 0.3 * rng.normal(size=(300, 20, 30)))
    assert attack(data, GaussianHMM(1), 60, 1, Privacy(), 70)[0] <= 0.63


@pytest.mark.slow
@pytest.mark.parametrize("name", MAKERS)
def test_every_family_keeps_to_the_default_limit(name):
    case = make_case(name, 900)
    n_releases = 24 if case.family.sequential else 96  # Chains take long to fit.
    auc, found = attack(case.data, case.family, 150, 3, Privacy(), n_releases)
    assert auc <= 0.63 and found <= 0.04


@pytest.mark.slow
def test_the_final_model_shows_what_the_run_states_and_no_more_than_pooling():
    rng, family, stated = np.random.default_rng(0), Gaussian("diag"), []
    data = rng.normal(size=(1200, 20)) + 3 * rng.integers(2, size=(1200, 1))

    def across_sites(records):
        fitted = DistributedMixture(2, family).fit(np.split(records, 3))
        stated.append(fitted.summary_["membership"]["auc"])
        return fitted

    final, pooled = (
        ratio_test(data, fit, 240, 16)[0] for fit in (across_sites, Mixture(2, family).fit)
    )
    assert 0.62 < final < pooled + 0.005  # the same samples, so that most of the error cancels
    assert np.mean(stated) == pytest.approx(pooled, abs=0.02)


@pytest.mark.filterwarnings("ignore:The model is mostly noise")
@pytest.mark.parametrize(
    "rounds, privacy, most",
    [(0, Privacy(), 0.62), ("auto", Privacy(epsilon=0.2, bounds=(-4, 4)), 0.55)],
)
def test_without_plain_totals_the_run_states_the_limit_of_what_left(rounds, privacy, most):
    sites = list(np.random.default_rng(0).normal(size=(3, 40, 30)))
    fitted = DistributedMixture(1, Gaussian("diag"), rounds=rounds, privacy=privacy).fit(sites)
    assert fitted.summary_["membership"] == {"auc": most, "worst": most}


def test_a_group_too_small_for_its_family_gets_fewer_parameters():
    rng = np.random.default_rng(0)
    shape = np.eye(12) + 0.5
    data = np.r_[rng.normal(size=(3000, 12)) @ shape, 100 + rng.normal(size=(30, 12)) @ shape]
    model = release(data, Gaussian(), 2, 2).model
    large, small = model.components.covariances[model.size_order()]
    truth = Mixture(1, Gaussian()).fit(data[:3000]).covariances_[0]
    # The small group borrows the site's covariance; thirty records alone would be off by half.
    assert np.abs(large / truth - 1).max() < 0.25 and np.abs(small / truth - 1).max() < 0.25


def test_a_site_that_can_say_nothing_within_the_limit_releases_nothing():
    data = np.random.default_rng(0).normal(size=(40, 1000))
    with pytest.raises(TooFewRecords, match=r"AUC of 0\.62"):
        release(data, Gaussian("diag"))
    assert release(data, Gaussian("diag"), privacy=Privacy(max_auc=1)).n_records == 40
