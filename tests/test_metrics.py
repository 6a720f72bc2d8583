from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import rel_entr
from sklearn.metrics import normalized_mutual_info_score

from dmc_dask import (
    CategoricalHMM,
    DistributedMixture,
    Gaussian,
    Mixed,
    Mixture,
    Privacy,
    VonMisesFisher,
    metrics,
)
from dmc_dask.errors import DmcError
from dmc_dask.families.hmm.lengths import N_BINS, bins
from dmc_dask.mixture.model import pool
from tests.makers import make_case, split
from tests.simulation.cases import CASES

DIVERGENCES = (metrics.kl, metrics.l1, metrics.squared_l2)


def integrals(p, q, cell):
    """The three divergences of two densities given on a grid."""
    return rel_entr(p, q).sum() * cell, np.abs(p - q).sum() * cell, ((p - q) ** 2).sum() * cell


def assert_agree(p, q, expected, exact):
    for divergence, wanted, is_exact in zip(DIVERGENCES, expected, exact, strict=True):
        value, error = divergence(p, q)
        assert (error == 0) == is_exact
        assert value == pytest.approx(wanted, rel=1e-4, abs=4 * error)
        assert error < 0.05 * wanted


def plane(k, covariance, seed):
    rng = np.random.default_rng(seed)
    records = rng.normal(size=(300, 2)) @ [[1, 0.5], [0, 1]] + 2 * rng.integers(2, size=(300, 1))
    return Mixture(k, Gaussian(covariance)).fit(records + seed / 2)


def on_plane(*models):
    axis, step = np.linspace(-12, 16, 500, retstep=True)
    grid = np.dstack(np.meshgrid(axis, axis))

    def density(model):
        parts = zip(
            model.weights, model.components.means, model.components.covariances, strict=True
        )
        return sum(w * stats.multivariate_normal(mean, cov).pdf(grid) for w, mean, cov in parts)

    return *(density(getattr(model, "model_", model)) for model in models), step**2


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("kinds", [("full", "full"), ("diag", "spherical"), ("diag", "tied")])
def test_gaussians_match_quadrature(k, kinds):
    p, q = plane(k, kinds[0], 0), plane(k, kinds[1], 1)
    assert_agree(p, q, integrals(*on_plane(p, q)), exact=(k == 1, False, True))


@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_all_three_are_exact_for_a_shifted_gaussian(covariance):
    p = plane(1, covariance, 0).model_
    q = replace(p, components=replace(p.components, means=p.components.means + np.array([1, -0.3])))
    assert_agree(p, q, integrals(*on_plane(p, q)), exact=(True, True, True))


@pytest.mark.parametrize("k", [1, 2])
def test_directions_match_quadrature(k):
    def circle(angles):
        return np.column_stack([np.cos(angles), np.sin(angles)])

    rng = np.random.default_rng(0)
    angles, step = np.linspace(0, 2 * np.pi, 2000, endpoint=False, retstep=True)
    p, q = (
        Mixture(k, VonMisesFisher()).fit(circle(rng.vonmises([turn, turn + 2] * 200, 6)))
        for turn in (0, 0.5)
    )

    def density(fitted):
        parts = zip(fitted.weights_, fitted.directions_, fitted.concentrations_, strict=True)
        return sum(
            w * stats.vonmises_fisher(mu, kappa).pdf(circle(angles)) for w, mu, kappa in parts
        )

    assert_agree(p, q, integrals(density(p), density(q), step), exact=(k == 1, False, True))


@pytest.mark.parametrize("states", [(2, 2), (2, 3)])
def test_symbol_sequences_match_enumeration(states):
    rng = np.random.default_rng(0)
    p, q = (
        Mixture(2, CategoricalHMM(n)).fit(list(rng.choice(3, (150, 4), p=chances)))
        for n, chances in zip(states, ([0.6, 0.3, 0.1], [0.3, 0.3, 0.4]), strict=True)
    )
    everything = list(np.array(list(product(range(3), repeat=4))))
    expected = integrals(*(np.exp(model.score_samples(everything)) for model in (p, q)), 1)
    assert_agree(p, q, expected, exact=(False, False, states[0] == states[1]))


@pytest.mark.parametrize("k", [1, 2])
def test_numbers_with_categories_match_quadrature(k):
    def fitted(chances):
        rng = np.random.default_rng(0)
        frame = pd.DataFrame({name: rng.choice(list("xyz"), 400, p=chances) for name in "ab"})
        frame["size"] = rng.normal(frame["a"] == "x", 1)
        return Mixture(k, Mixed(["a", "b"])).fit(frame)

    p, q = fitted([0.6, 0.3, 0.1]), fitted([0.2, 0.4, 0.4])
    axis, step = np.linspace(-8, 9, 300, retstep=True)
    grid = pd.DataFrame(product("xyz", "xyz", axis), columns=["a", "b", "size"])
    expected = integrals(*(np.exp(model.score_samples(grid)) for model in (p, q)), step)
    assert_agree(p, q, expected, exact=(k == 1, False, True))


def test_signals_match_quadrature():
    def fitted(seed):
        family, sequences, _ = make_case("gaussian-hmm-mixed-gaps", 60, seed)
        model = Mixture(2, family).fit([steps[:, :1] + seed for steps in sequences]).model_
        two_steps = np.eye(N_BINS)[[bins(2)] * 2]
        return replace(model, components=replace(model.components, lengths=two_steps))

    p, q = fitted(0), fitted(1)
    axis, step = np.linspace(-7, 16, 250, retstep=True)
    grid = list(np.dstack(np.meshgrid(axis, axis)).reshape(-1, 2, 1))
    expected = integrals(*(np.exp(model.score_samples(grid)) for model in (p, q)), step**2)
    assert_agree(p, q, expected, exact=(False, False, True))


def test_standard_errors_match_the_spread_over_seeds():
    p, q = plane(2, "full", 0), plane(3, "diag", 1)
    for divergence in metrics.kl, metrics.l1:
        values, errors = np.transpose([divergence(p, q, 500, seed) for seed in range(100)])
        assert values.std() == pytest.approx(errors.mean(), rel=0.25)


def test_theorem_1_the_cost_splits_at_the_mean_model():
    """The mean KL from the local models to any model is theirs to the mean model, plus its own."""
    local, weights = [plane(2, "full", seed).model_ for seed in range(3)], [0.5, 0.3, 0.2]
    mean_model, _ = pool(*zip(local, weights, strict=True))
    for other in plane(1, "full", 4), plane(3, "diag", 0), local[0]:
        for divergence in metrics.kl, metrics.squared_l2:  # both are Bregman divergences
            terms = [divergence(own, other) for own in local]
            terms += [divergence(own, mean_model) for own in local]
            terms += [divergence(mean_model, other)]
            values, errors = np.transpose(terms) * [*weights, *np.negative(weights), -1]
            assert abs(values.sum()) < 1e-12 + 3 * np.abs(errors).sum() < 0.2 * values[:3].sum()


@pytest.mark.parametrize("name", CASES)
def test_theorem_2_the_mean_model_beats_the_average_site(name):
    case = make_case(name, 450)
    truth = Mixture(3, case.family, n_init=1).fit(case.data)
    # Noisy releases of text hardly overlap the truth, and L1 is then 2 for all models alike.
    privacy = Privacy.off() if name in ("vmf-text", "vmf-tfidf") else Privacy()
    joint = DistributedMixture(3, case.family, n_virtual=300, n_init=1, privacy=privacy)
    joint.fit(split(case, 3))
    for divergence in DIVERGENCES:
        local = [divergence(truth, release, 2000).value for release in joint.releases_]
        assert 0 < float(divergence(truth, joint.mean_model_, 2000)) < np.mean(local)
        assert divergence(truth, truth, 100).value <= 1e-9 * np.mean(local)


def test_columns_are_matched_by_name(blobs):
    frame = pd.DataFrame(blobs[0] * [1, 5], columns=["a", "b"])
    p, swapped = Mixture(1).fit(frame), Mixture(1).fit(frame[["b", "a"]])
    assert metrics.kl(p, swapped).value == pytest.approx(0, abs=1e-9)
    assert metrics.kl(p, Mixture(1).fit(frame.to_numpy())).value == pytest.approx(0, abs=1e-9)


def test_models_that_cannot_be_compared_are_refused(blobs):
    frame = pd.DataFrame(blobs[0], columns=["a", "b"])
    others = {
        "different columns": Mixture(2).fit(frame.rename(columns={"b": "c"})),
        "a vmf model": Mixture(2, VonMisesFisher()).fit(frame),
        "nothing of column 'b'": Mixture(2).fit(frame.assign(b=np.nan)),
        "Fit it first": Mixture(2),
    }
    for message, other in others.items():
        with pytest.raises(DmcError, match=message):
            metrics.kl(Mixture(2).fit(frame), other)


def test_nmi_and_anmi_match_scikit_learn():
    labelings = np.random.default_rng(0).integers(4, size=(50, 3))
    ours = labelings[:, 0] // 2
    each = [normalized_mutual_info_score(c, ours, average_method="geometric") for c in labelings.T]
    assert metrics.nmi(labelings[:, 1], ours) == pytest.approx(each[1])
    assert metrics.anmi(labelings, ours) == pytest.approx(np.mean(each))
