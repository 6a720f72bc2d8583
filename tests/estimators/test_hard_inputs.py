"""Small inputs that break Gaussian mixtures, pooled and across sites."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

from dmc_dask import DistributedMixture, Gaussian, Mixture
from dmc_dask.errors import DmcWarning

TYPES = ["full", "tied", "diag", "spherical"]


@pytest.fixture(params=["pooled", "sites"])
def fit(request):
    def run(records, k=2, covariance="full", seed=0):
        if request.param == "pooled":
            return Mixture(k, Gaussian(covariance), random_state=seed).fit(records)
        estimator = DistributedMixture(k, Gaussian(covariance), n_init=2, random_state=seed)
        return estimator.fit([records[::2], records[1::2]])

    return run


def recovers(model, records, labels):
    return adjusted_rand_score(labels, model.predict(records)) == 1


@pytest.mark.parametrize("covariance", TYPES)
@pytest.mark.parametrize(("offset", "dtype"), [(3e4, np.float32), (1.7e9, np.float64)])
def test_a_large_offset(fit, blobs, covariance, offset, dtype):
    variances = []
    for step in range(3):  # each gets other noise from the gate, whose error here is about 0.2
        records = (blobs[0] + offset + step).astype(dtype)
        model = fit(records, covariance=covariance)
        assert recovers(model, records, blobs[1])
        variances.append(model.model_.components.variances[np.argsort(model.means_[:, 0])])
    np.testing.assert_allclose(np.mean(variances, axis=0), 1, atol=0.5)


@pytest.mark.parametrize("covariance", TYPES)
def test_tiny_units(fit, blobs, covariance):
    records = blobs[0] * 1e-6
    assert recovers(fit(records, covariance=covariance), records, blobs[1])


@pytest.mark.parametrize("covariance", TYPES[:3])
@pytest.mark.parametrize("seed", range(3))
def test_noise_in_larger_units(fit, blobs, covariance, seed):
    records = np.c_[blobs[0][:, 0], np.random.default_rng(seed + 1).normal(0, 1e4, 200)]
    assert recovers(fit(records, covariance=covariance, seed=seed), records, blobs[1])


@pytest.mark.parametrize("covariance", TYPES)
@pytest.mark.parametrize("value", [0, 5, 1e9])
def test_a_constant_column(fit, blobs, covariance, value):
    records = np.c_[blobs[0], np.full(200, value)]
    assert recovers(fit(records, covariance=covariance), records, blobs[1])


@pytest.mark.parametrize("covariance", TYPES[:3])
@pytest.mark.parametrize("value", [0, 5, 1000])
def test_a_column_that_is_constant_at_one_site(fit, blobs, covariance, value):
    records = np.c_[blobs[0], np.random.default_rng(1).normal(size=200)]
    records[::2, 2] = value
    assert recovers(fit(records, covariance=covariance), records, blobs[1])


@pytest.mark.parametrize("covariance", TYPES)
def test_a_repeated_value_captures_no_component(fit, blobs, covariance):
    wrong = 0
    for seed in range(3):
        rng = np.random.default_rng(seed)
        records = np.c_[blobs[0], rng.exponential(size=200) * (rng.random(200) > 0.4)]
        differ = (fit(records, covariance=covariance, seed=seed).predict(records) != blobs[1]).sum()
        wrong += min(differ, 200 - differ)
    assert wrong <= 1  # One record lies so far out in the tail that the noise can decide its label.


@pytest.mark.parametrize("seed", range(3))
def test_a_far_cluster_does_not_hide_two_near_ones_among_noise(fit, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=900)
    records = rng.normal(size=(900, 4))
    records[:, 0] += np.array([0, 10, 45])[labels]
    assert recovers(fit(records, k=3, seed=seed), records, labels)


def test_three_distinct_rows(fit):
    rows = np.array([[10.0, 20], [30, 10], [20, 40]])
    with pytest.warns(DmcWarning, match="only 3 of the 5"):
        models = [fit((rows + step).repeat(40, axis=0), k=5) for step in range(10)]
    assert all(len({*m.predict(rows + i)}) == 3 for i, m in enumerate(models))
    # Noise leaves a twin in about one fit of 200.
    assert sum(sorted(m.predict(rows + i)) == [0, 1, 2] for i, m in enumerate(models)) >= 9
    assert sum(model.n_components_ == 3 for model in models) >= 9
    assert all(np.linalg.norm(model.means_, axis=1).min() > 10 for model in models)
    nearest = [
        np.abs(release.model.components.means[:, None] - rows - step).max(axis=2).min()
        for step, model in enumerate(models)
        for release in getattr(model, "releases_", [])
    ]
    if isinstance(models[0], DistributedMixture):
        assert np.median(nearest) > 1e-3 and min(nearest) > 1e-6


def test_an_outlier_is_not_released_but_is_labelled():
    outlier = np.array([612.5, -405])
    records = np.vstack([np.random.default_rng(0).normal(size=(5000, 2)), outlier])
    model = DistributedMixture(3, n_init=2).fit([records])
    components = model.releases_[0].model.outline.components
    assert np.abs(components.means).max() < 5
    assert np.linalg.eigvalsh(components.covariances).max() < 5
    assert model.predict([outlier])[0] >= 0


@pytest.mark.parametrize("covariance", TYPES)
def test_missing_cells_and_an_empty_row(fit, blobs, covariance):
    records, labels = blobs
    records[np.random.default_rng(1).random(records.shape) < 0.1] = np.nan
    records[0] = np.nan
    model, seen = fit(records, covariance=covariance), ~np.isnan(records).all(axis=1)
    assert recovers(model, records[seen], labels[seen])
    np.testing.assert_allclose(model.predict_proba(records[:1])[0], model.weights_)


@pytest.mark.parametrize("covariance", TYPES)
@pytest.mark.parametrize("n_virtual", ["auto", 0])
def test_a_column_absent_at_a_site_is_learned_from_the_others(blobs, covariance, n_virtual):
    frame = pd.DataFrame(blobs[0] + [0, 100], columns=["a", "b"])
    model = DistributedMixture(2, Gaussian(covariance), n_virtual=n_virtual, n_init=2)
    with pytest.warns(DmcWarning, match="'b' is absent .* at site0, so it is learned"):
        model.fit([frame[::2][["a"]], frame[1::2]])
    assert recovers(model, frame, blobs[1])
    np.testing.assert_allclose(np.sort(model.means_, axis=0), [[0, 100], [8, 108]], atol=0.7)


def test_a_rare_cluster_at_a_large_site_is_released():
    rng = np.random.default_rng(0)
    records = rng.normal(size=(300_000, 3))
    records[rng.choice(len(records), 100, replace=False)] += 50
    model = DistributedMixture(2, n_init=2).fit([records])
    np.testing.assert_allclose(model.means_[1], 50, atol=2)


@pytest.mark.parametrize("covariance", ["full", "tied", "diag"])
def test_a_few_other_values_in_a_constant_column_do_not_sway_their_labels(fit, blobs, covariance):
    records = np.c_[blobs[0], np.zeros(200)]
    model = fit(records, covariance=covariance)
    records[:, 2] = np.resize([-3, 0, 16], 200)
    assert recovers(model, records, blobs[1])
