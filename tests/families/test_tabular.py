"""The default family: types, transforms, covariances, wide tables and wild rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from sklearn.metrics import adjusted_rand_score as ari

from dmc_dask import DmcError, Gaussian, Mixture, Tabular, load
from dmc_dask.errors import DataError
from dmc_dask.families.tabular.filling import filled
from dmc_dask.mixture.model import pool
from dmc_dask.records.blocks import Table


def fitted(X, k, **settings):
    return Mixture(k, Tabular(**settings)).fit(X)


def choices(mixture):
    model = mixture.model_
    return model.family.choices(model.components, model.schema)


def blobs(rng, n, d, k, apart=16):
    labels = rng.integers(k, size=n)
    centres = rng.normal(size=(k, d)) * apart / np.sqrt(2 * d)
    return centres[labels] + rng.normal(size=(n, d)), labels


def clinic(rng, n=3000):
    """Two groups of patients, with a column of each kind."""
    sick = rng.random(n) < 0.4
    frame = pd.DataFrame(
        {
            "age": rng.normal(50 + 25 * sick, 8),
            "bili": rng.lognormal(2 + 2 * sick, 0.8),
            "smoker": 1 * (rng.random(n) < 0.1 + 0.5 * sick),
            "visits": rng.negative_binomial(2, 2 / (3 + 7 * sick)) * (rng.random(n) < 0.7),
            "stage": 1 + rng.binomial(3, 0.2 + 0.5 * sick),
            "ward": np.where(rng.random(n) < 0.2 + 0.6 * sick, "icu", "day"),
        }
    )
    return frame, sick


def test_each_kind_of_column_is_found_and_shown_in_its_own_units(tmp_path):
    rng = np.random.default_rng(0)
    frame, sick = clinic(rng)
    frame = frame.mask(rng.random(frame.shape) < 0.1)
    mixture = fitted(frame, 2, categorical=["ward"])
    assert choices(mixture) == {
        "age": ("number", "none"),
        "bili": ("number", "log"),
        "smoker": ("flag", "none"),
        "visits": ("count", "none"),
        "stage": ("ordinal", "none"),
        "ward": ("category", "none"),
    }
    assert ari(sick, mixture.predict(frame)) > 0.93
    numbers = frame.drop(columns="ward")
    assert np.allclose(mixture.means_, numbers.groupby(sick).mean(), rtol=0.04)

    drawn, labels = mixture.sample(20_000)
    assert set(drawn["smoker"]) == {0, 1}
    assert set(drawn["stage"]) == {1, 2, 3, 4}
    assert (drawn["visits"] == drawn["visits"].round()).all()
    assert drawn["bili"].min() > 0
    assert (drawn["visits"] == 0).mean() == pytest.approx(
        (frame["visits"].dropna() == 0).mean(), abs=0.02
    )
    assert np.allclose(drawn[numbers.columns].groupby(labels).mean(), mixture.means_, rtol=0.08)

    mixture.save(tmp_path / "model.json")
    assert np.allclose(
        load(tmp_path / "model.json").score_samples(frame), mixture.score_samples(frame)
    )


def test_scores_are_densities_and_probabilities_of_the_users_values():
    rng = np.random.default_rng(1)
    X = np.column_stack([rng.lognormal(1, 0.9, 2000), rng.poisson(3, 2000)])
    mixture = fitted(X, 2)
    assert choices(mixture) == {"x0": ("number", "log"), "x1": ("count", "none")}
    grid = np.geomspace(1e-3, 1e4, 2000)
    masses = [
        integrate.trapezoid(
            np.exp(mixture.score_samples(np.column_stack([grid, 0 * grid + v]))), grid
        )
        for v in range(33)
    ]
    assert sum(masses) == pytest.approx(1, abs=2e-3)
    assert np.allclose(masses, stats.poisson.pmf(range(33), 3), atol=0.025)


def test_flags_are_bernoulli():
    X = 1.0 * (np.random.default_rng(2).random((500, 3)) < [0.03, 0.5, 0.9])
    expected = stats.bernoulli.logpmf(X, X.mean(axis=0)).sum(axis=1)
    assert np.allclose(fitted(X, 1).score_samples(X), expected, atol=5e-3)


@pytest.mark.parametrize(("size", "zeros"), [(1e4, 0), (2, 0), (5, 0.4)])
def test_counts_are_clustered_nearly_as_well_as_by_their_true_model(size, zeros):
    ours, best = [], []
    for rng in np.random.default_rng(3).spawn(4):
        labels, means = rng.integers(3, size=1500), rng.lognormal(1.3, 0.9, (3, 8))
        X = rng.negative_binomial(size, size / (size + means[labels]))
        X *= rng.random(X.shape) >= zeros
        chances = stats.nbinom.pmf(X, size, size / (size + means[:, None])) * (1 - zeros)
        best.append(
            ari(labels, np.log(chances + zeros * (X == 0) + 1e-300).sum(axis=2).argmax(axis=0))
        )
        ours.append(ari(labels, fitted(X, 3).predict(X)))
    assert np.mean(ours) > np.mean(best) - 0.07


def test_skewed_columns_are_clustered_as_well_as_if_they_had_been_logged():
    gaps = []
    for rng in np.random.default_rng(4).spawn(4):
        logged, labels = blobs(rng, 1500, 8, 3, apart=4.5)
        X = np.hstack([np.exp(logged[:, :5]), logged[:, 5:]])
        by_hand = Mixture(3, Gaussian()).fit_predict(logged)
        gaps.append(ari(labels, by_hand) - ari(labels, fitted(X, 3).predict(X)))
    assert np.mean(gaps) < 0.03


def test_a_column_that_looks_skewed_because_of_its_clusters_is_left_alone():
    for rng in np.random.default_rng(5).spawn(5):
        rare = rng.random(1000) < 0.15
        X = np.column_stack([rng.normal(5 + 20 * rare, 1 + rare), rng.normal(size=(1000, 2))])
        assert stats.skew(X[:, 0]) > 1.5
        assert choices(fitted(X, 2))["x0"] == ("number", "none")


def test_settings_are_binding():
    frame, _ = clinic(np.random.default_rng(6), 500)
    settings = {
        "types": {"Ward": "category", "visits": "number", "stage": "count"},
        "transforms": {"bili": "none", "AGE": "log", "visits": "none"},
    }
    chosen = choices(fitted(frame, 2, **settings))
    assert [chosen[name] for name in ("age", "bili", "visits", "stage")] == [
        ("number", "log"),
        ("number", "none"),
        ("number", "none"),
        ("count", "none"),
    ]
    with pytest.raises(DataError, match="'age' is declared a count"):
        fitted(frame, 2, categorical=["ward"], types={"age": "count"})
    with pytest.raises(DataError, match="no column 'agee'"):
        fitted(frame, 2, categorical=["ward"], transforms={"agee": "log"})
    with pytest.raises(DataError, match="ward"):
        fitted(frame, 2)
    for wrong in {"types": {"a": "date"}}, {"ranges": {"a": (2, 1)}}, {"covariance": "full"}:
        with pytest.raises(DmcError):
            Tabular(**wrong)


def test_the_covariance_has_the_freedom_that_the_records_show():
    rng = np.random.default_rng(7)
    labels, noise = rng.integers(3, size=6000), rng.normal(size=(6000, 6))
    centres, shapes = 30 * rng.normal(size=(3, 6)), rng.normal(size=(3, 6, 6))
    cases = {
        "spherical, shared": (noise, 3 * 6 + 1),
        "diagonal, shared": (noise * np.arange(1, 7), 3 * 6 + 6),
        "share one full covariance matrix.": (noise @ shapes[0], 3 * 6 + 21),
        "own full covariance matrix.": (np.einsum("ni,nij->nj", noise, shapes[labels]), 3 * 27),
    }
    for words, (deviations, n_parameters) in cases.items():
        model = fitted(centres[labels] + deviations, 3).model_
        assert abs(model.n_parameters - 2 - n_parameters) < 14
        if "full" in words:
            assert words in model.describe()[-1] or "shrunk" in model.describe()[-1]
        expected = [np.cov(deviations[labels == j].T) for j in np.argsort(-np.bincount(labels))]
        assert np.allclose(
            model.outline.components.covariances, expected, rtol=0.2, atol=0.09 * np.max(expected)
        )


@pytest.mark.parametrize("missing", [0, 0.3])
def test_wide_tables_get_factors_that_score_as_their_dense_covariance_does(missing):
    rng = np.random.default_rng(8)
    X, labels = blobs(rng, 900, 120, 3, apart=40)
    X += rng.normal(size=(900, 4)) @ rng.normal(size=(4, 120))
    mixture = fitted(np.where(rng.random(X.shape) < missing, np.nan, X), 3)
    assert ari(labels, mixture.predict(X)) == 1
    assert mixture.score(X) > Mixture(3, Gaussian("diag")).fit(X).score(X) + 40

    own = mixture.model_.components
    roots, q = np.sqrt(own.spreads[0]), own.axes.shape[1]
    dense = (np.eye(120) + own.axes @ (own.inner - np.eye(q)) @ own.axes.T) * np.outer(roots, roots)
    each = [
        stats.multivariate_normal(*pair).logpdf(X)
        for pair in zip(own.locations, dense, strict=True)
    ]
    assert np.allclose(
        mixture.score_samples(X), (each + np.log(mixture.weights_)[:, None]).max(axis=0)
    )
    drawn, which = mixture.sample(30_000)
    assert np.abs(np.cov(drawn[which == 0].T) - dense[0]).max() < 0.1 * dense[0].max()


def test_draws_that_have_turned_the_axes_are_not_stretched_along_them():
    """The lasting noise on a sum repeats its draws, and so ends up in the axes."""
    model = fitted(blobs(np.random.default_rng(8), 200, 400, 2)[0], 1).model_
    own, q = model.components, model.components.axes.shape[1]

    def deviation(components):
        drawn = replace(model, components=components).draw(1, np.random.default_rng(0))[0]
        return (drawn.values[0] - own.locations[0]) / np.sqrt(own.spreads[0])

    first = deviation(replace(own, inner=np.eye(q)[None]))
    axes = np.linalg.qr(np.column_stack([first, own.axes[:, 1:]]))[0]
    assert np.abs(deviation(replace(own, axes=axes, inner=100 * np.eye(q)[None])) @ axes).max() < 50


@pytest.mark.parametrize("k", [4, 5])
def test_wild_rows_neither_take_clusters_nor_bend_them(k):
    for rng in np.random.default_rng(9).spawn(3):
        X, labels = blobs(rng, 3000, 6, 4, apart=24)
        X[:4] = 1e4 * rng.normal(size=(4, 6))
        mixture = fitted(X, k)
        found = mixture.predict(X[4:])
        assert all(len(set(labels[4:][found == j])) == 1 for j in range(k))
        assert mixture.weights_.min() > 0.005
        assert np.abs(mixture.model_.outline.components.covariances).max() < 1.3
        scores = mixture.model_.outlier_scores(X)
        assert scores[:4].min() > 50 > 10 > scores[4:].max()


def test_a_new_value_in_a_constant_column_has_a_bounded_score():
    X, labels = blobs(np.random.default_rng(10), 600, 3, 2)
    mixture = fitted(np.column_stack([X, 0 * labels, 0 * labels + 7.25]), 2)
    changed = np.column_stack([X, 0 * labels + 16, 0 * labels + 7.25])
    assert mixture.score(changed) > -30
    assert ari(labels, mixture.predict(changed)) == 1


def test_models_with_different_codings_pool_into_their_mixture():
    rng = np.random.default_rng(11)
    skewed = np.column_stack([rng.lognormal(0, 1, 400), rng.poisson(2, 400)])
    plain = np.column_stack([rng.normal(9, 1, 400), rng.normal(size=400)])
    first, second = fitted(skewed, 2).model_, fitted(plain, 1).model_
    mean_model, _ = pool((first, 1.0), (second, 3.0))
    assert len(mean_model.components.codings) == 2
    X = np.vstack([skewed, plain])
    expected = np.logaddexp(
        first.score_samples(X) + np.log(0.25), second.score_samples(X) + np.log(0.75)
    )
    assert np.allclose(mean_model.score_samples(X), expected)
    drawn = mean_model.draw(20_000, rng)[0].values
    assert np.allclose(
        drawn.mean(axis=0), (skewed.mean(axis=0) + 3 * plain.mean(axis=0)) / 4, atol=0.1
    )


@pytest.mark.parametrize("covariance", ["full", "tied"])
def test_named_gaussians_find_wide_blobs_and_ignore_wild_rows_at_their_start(covariance):
    rng = np.random.default_rng(12)
    X, labels = blobs(rng, 6000, 200, 5)
    assert ari(labels, Mixture(5, Gaussian(covariance), n_init=1).fit_predict(X)) == 1
    X, labels = blobs(rng, 3000, 6, 4, apart=24)
    X[:4] = 1e4 * rng.normal(size=(4, 6))
    if covariance == "full":  # With one covariance for all, the wild rows are part of it.
        assert ari(labels[4:], Mixture(4, Gaussian()).fit_predict(X)[4:]) > 0.99


def test_a_wide_table_keeps_its_clusters_when_rows_have_fewer_cells_than_there_are_factors():
    rng = np.random.default_rng(3)
    X, labels = blobs(rng, 2000, 50, 4, apart=20)
    gappy = np.where(rng.random(X.shape) < 0.6, np.nan, X)
    mixture = fitted(gappy, 4)
    assert ari(labels, mixture.predict(gappy)) > 0.98
    assert np.median(mixture.model_.components.variances) == pytest.approx(1, abs=0.2)


def test_gaps_in_a_wide_table_are_filled_with_their_conditional_means():
    rng = np.random.default_rng(4)
    patterns, centre, roots = rng.normal(size=(60, 3)), rng.normal(size=60), 1 + rng.random(60)
    covariance = (np.eye(60) + patterns @ patterns.T) * np.outer(roots, roots)
    X = rng.multivariate_normal(centre, covariance, 30)
    X[rng.random(X.shape) < np.linspace(0, 1, 30)[:, None]] = np.nan
    for row, whole in zip(X, filled(X, centre, roots, patterns), strict=True):
        seen = ~np.isnan(row)
        pull = np.linalg.solve(covariance[seen][:, seen], (row - centre)[seen])
        assert np.allclose(whole, centre + covariance[:, seen] @ pull)


def test_a_sketch_does_not_overrule_the_sites_that_found_a_number():
    rng, family = np.random.default_rng(0), Tabular()
    released = Mixture(1).fit(rng.gamma(2, 5, (500, 2))).model_
    sketch = Table.of_values(rng.geometric(0.1, (2000, 2)) - 1.0, released.schema)
    assert len(family.survey(sketch).code.discrete) == 2
    assert len(family.inherit(released.components, released.weights, sketch).code.discrete) == 0


def test_a_transform_keeps_many_zeros_near_the_other_values():
    for rng in np.random.default_rng(0).spawn(5):
        values = rng.lognormal(0, 1, 1000) * (rng.random(1000) > 0.4)
        code = (
            Mixture(1).fit(np.column_stack([values, rng.normal(size=1000)])).model_.components.code
        )
        # About as many of the others as there are zeros lie below the bend.
        assert code.scales[0] >= np.quantile(values[values > 0], 0.2)
