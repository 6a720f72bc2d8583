"""The default model across sites: its choices, its shapes and its number of clusters."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, make_blobs, make_circles, make_moons
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.preprocessing import scale

from dmc_dask import DistributedMixture, DmcError, Gaussian, Mixture, load
from dmc_dask.io.labels import read_labels

pytestmark = pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")


def blobs(rng, n, d, k, apart=16):
    labels, centres = rng.integers(k, size=n), np.linalg.qr(rng.normal(size=(d, k)))[0].T
    return centres[labels] * apart / np.sqrt(2) + rng.normal(size=(n, d)), labels


def dealt(X, n_sites=3):
    return [X[i::n_sites] for i in range(n_sites)]


def fit(route, X, k, **settings):
    if route == "pooled":
        return Mixture(k, **settings).fit(X)
    return DistributedMixture(k, rounds=route, **settings).fit(dealt(X))


@pytest.mark.parametrize("route", ["pooled", 0, "auto"])
def test_curved_clusters_are_made_of_several_components(route, tmp_path):
    X, labels = make_circles(2400, noise=0.04, factor=0.4, random_state=0)
    fitted = fit(route, X, 2)
    found, chances = fitted.predict(X), fitted.predict_proba(X)
    assert ari(labels, found) > 0.99
    assert fitted.n_components_ == 2 < fitted.model_.n_components
    assert any("too irregular" in line for line in fitted.choices_)
    assert np.array_equal(chances.argmax(axis=1), found)
    assert np.allclose(fitted.weights_, 0.5, atol=0.04)
    assert np.allclose(fitted.means_, 0, atol=0.1)
    spreads = [X[found == j].var(axis=0) for j in (0, 1)]
    assert np.allclose(fitted.covariances_.diagonal(0, 1, 2), spreads, rtol=0.2)
    drawn, which = fitted.sample(500)
    assert (fitted.predict(drawn) == which).mean() > 0.98
    fitted.save(tmp_path / "model.json")
    assert np.array_equal(load(tmp_path / "model.json").predict(X), found)


def test_the_user_turns_compound_clusters_on_and_off():
    X, labels = make_moons(1500, noise=0.06, random_state=0)
    assert ari(labels, Mixture(2, compound=False).fit_predict(X)) < 0.7
    assert ari(labels, Mixture(2, Gaussian()).fit_predict(X)) < 0.7
    assert ari(labels, Mixture(2, Gaussian(), compound=True).fit_predict(X)) > 0.99
    assert ari(labels, Mixture("auto").fit_predict(X)) > 0.99
    assert Mixture(3).fit(blobs(np.random.default_rng(0), 1500, 3, 3, 5)[0]).model_.clusters is None
    with pytest.raises(DmcError, match="compound"):
        Mixture(2, compound="yes").fit(X)


@pytest.mark.parametrize("d", [4, 6, 10])
def test_a_sparse_tail_is_no_compound_cluster(d):
    X = PCA(d, svd_solver="full").fit_transform(scale(load_breast_cancer().data))
    assert Mixture(2).fit(X).weights_.min() > 0.1


@pytest.mark.slow
def test_a_small_table_of_many_columns_is_not_split_into_a_core_and_a_tail():
    X, labels = load_breast_cancer(return_X_y=True)
    orders = (np.random.default_rng(seed).permutation(len(X)) for seed in range(3))
    found = [DistributedMixture(2).fit(dealt(X[order])).predict(X) for order in orders]
    assert np.median([ari(labels, own) for own in found]) > 0.5


def test_a_file_with_impossible_clusters_is_refused(tmp_path):
    Mixture(2).fit(make_moons(600, noise=0.05, random_state=0)[0]).save(path := tmp_path / "m.json")
    document = json.loads(path.read_text())
    for wrong in [0, 1], [2 * j for j in document["clusters"]]:
        path.write_text(json.dumps(document | {"clusters": wrong}))
        with pytest.raises(DmcError, match="clusters"):
            load(path)


@pytest.mark.parametrize("route", ["pooled", 0, "auto"])
def test_an_unrelated_count_column_adds_no_clusters(route):
    rng = np.random.default_rng(1)
    X, labels = blobs(rng, 1200, 3, 2)
    X = np.column_stack([X, rng.negative_binomial(2, 0.5, 1200)])
    fitted = fit(route, X, "auto")
    assert fitted.n_components_ == 2
    assert ari(labels, fitted.predict(X)) == 1


@pytest.mark.parametrize("route", ["pooled", "auto"])
def test_skewed_clusters_are_counted_and_found(route):
    logged, labels = blobs(np.random.default_rng(2), 1800, 8, 3, apart=4)
    X = np.hstack([np.exp(logged[:, :5]), logged[:, 5:]])
    fitted = fit(route, X, "auto")
    assert fitted.n_components_ == 3
    by_hand = Mixture(3, Gaussian()).fit_predict(logged)
    assert ari(labels, fitted.predict(X)) > ari(labels, by_hand) - 0.03


def test_small_sites_take_counts_with_many_zeros_for_counts():
    rng = np.random.default_rng(0)
    sick = rng.random(400) < 0.35
    X = rng.poisson(2 + 8 * sick[:, None], (400, 4)) * (rng.random((400, 4)) > 0.4)
    fitted = DistributedMixture(2).fit(dealt(X))
    assert ari(sick, fitted.predict(X)) > 0.8
    assert fitted.sample(1000)[0].min() == 0
    assert np.isnan(fitted.outlier_scores(np.full((1, 4), np.nan))).all()


def test_ten_times_the_records_give_the_same_number():
    rng = np.random.default_rng(3)
    labels = rng.integers(3, size=40_000)
    X = 9 * np.eye(6)[labels] + rng.standard_t(5, (40_000, 6))
    assert [Mixture("auto").fit(X[:n]).n_components_ for n in (4000, 40_000)] == [3, 3]


def test_the_choice_says_when_it_is_in_doubt():
    rng = np.random.default_rng(4)
    assert "no cluster structure" in Mixture("auto").fit(rng.normal(size=(800, 4))).choices_[-1]
    fitted = Mixture(range(2, 5), Gaussian()).fit(blobs(rng, 900, 6, 6)[0])
    assert list(fitted.criterion_) == [2, 3, 4]
    assert fitted.n_components_ == 4
    assert "most that was allowed" in fitted.choices_[-1]
    for wrong in range(0), range(3), range(4, 2, -1), "2-6", 2.0:
        with pytest.raises(DmcError, match="n_components"):
            Mixture(wrong).fit(np.eye(9))


def test_a_range_is_fitted_for_the_table_even_where_no_site_can_release():
    X, labels = blobs(np.random.default_rng(5), 400, 3, 3)
    fitted = DistributedMixture(range(2, 5)).fit(dealt(X, 50))
    assert not fitted.releases_
    assert ari(labels, fitted.predict(X)) == 1
    table = fitted.tables_["fit"].set_index("k")
    assert [table["criterion"][k] for k in (2, 3)] == [fitted.criterion_[k] for k in (2, 3)]


def test_sites_that_choose_different_transforms_are_merged():
    rng = np.random.default_rng(6)
    skewed = np.column_stack([rng.lognormal(1, 0.8, 600), rng.normal(0, 1, 600)])
    plain = np.column_stack([rng.normal(60, 3, 600), rng.normal(12, 1, 600)])
    fitted = DistributedMixture(2, rounds=0, compound=False).fit([skewed, plain[:400]])
    assert len(fitted.mean_model_.components.codings) == 2
    assert ari(np.arange(1200) < 600, fitted.predict(np.vstack([skewed, plain]))) == 1
    assert np.allclose(fitted.means_, [skewed.mean(axis=0), plain.mean(axis=0)], 0.15, 0.3)


def test_labels_hold_outlier_scores_and_on_request_probabilities(tmp_path):
    X, _ = blobs(np.random.default_rng(7), 600, 3, 3)
    X[0] = 500
    fitted = DistributedMixture(3, rounds=0).fit(dealt(X))
    (store,) = fitted.label([X], tmp_path / "plain").values()
    stored = read_labels(store)
    assert stored.probabilities is None
    assert stored.outlier_score[0] > 20 > stored.outlier_score[1:].max()
    (store,) = fitted.label([X], tmp_path / "all", probabilities=True).values()
    assert np.allclose(read_labels(store).probabilities, fitted.predict_proba(X), atol=1e-6)


def test_a_column_that_is_often_zero_does_not_take_the_clusters():
    for rng in np.random.default_rng(8).spawn(6):
        X, labels = blobs(rng, 200, 2, 2)
        X = np.column_stack([X, rng.normal(5, 1, 200) * (rng.random(200) > 0.4)])
        assert ari(labels, DistributedMixture(2).fit(dealt(X, 2)).predict(X)) == 1


@pytest.mark.parametrize(("k", "asked"), [(5, 5), (3, "auto")])
def test_a_table_too_wide_for_any_release_grows_its_clusters_from_the_totals(k, asked):
    X, labels = blobs(np.random.default_rng(10), 180, 300, k, apart=24)
    fitted = DistributedMixture(asked).fit(dealt(X))
    assert not fitted.releases_
    assert ari(labels, fitted.predict(X)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("asked", ["auto", range(3, 7)])
def test_unequal_clusters_of_a_wide_table_are_counted_despite_coarse_releases(asked):
    X, labels = make_blobs([200, 100, 50, 30, 20], 300, center_box=(-1, 1), random_state=0)
    fits = [DistributedMixture(asked, random_state=seed).fit(dealt(X, 4)) for seed in range(5)]
    assert all(fitted.releases_ for fitted in fits)
    assert np.median([ari(labels, fitted.predict(X)) for fitted in fits]) > 0.98


def test_a_wide_table_of_noise_has_one_cluster():
    X = np.random.default_rng(3).normal(size=(450, 100))
    assert DistributedMixture("auto").fit(dealt(X)).n_components_ == 1


@pytest.mark.slow
def test_five_views_of_digits_side_by_side(data):
    views = [pd.read_csv(data / f"mfeat/{v}.csv") for v in ("fac", "fou", "kar", "pix", "zer")]
    X, scores = np.hstack([view.drop(columns="label") for view in views]), []
    for seed in range(5):
        fitted = DistributedMixture(10, random_state=seed).fit(dealt(X))
        scores.append(ari(views[0]["label"], fitted.predict(X)))
    # The mean of many seeds is 0.85, and one varies by 0.05.
    assert np.mean(scores) > 0.79


def test_full_covariances_that_noisy_sums_would_make_singular_stay_with_the_releases():
    X, labels = blobs(np.random.default_rng(2), 600, 128, 4)
    fitted = DistributedMixture(4, Gaussian()).fit(dealt(X, 2))
    assert ari(labels, fitted.predict(X)) == 1
    assert any("too few people for a full covariance" in note for note in fitted.summary_["notes"])


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d"), [(3000, 768), (180, 20_000)])
def test_wide_blobs_are_found_in_little_memory(n, d):
    rng = np.random.default_rng(9)
    labels = rng.integers(3, size=n)
    X = rng.normal(size=(3, d))[labels] + rng.normal(size=(n, d))
    tracemalloc.start()
    fitted = DistributedMixture(3).fit(dealt(X))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ari(labels, fitted.predict(X)) == 1
    assert peak < 700e6
