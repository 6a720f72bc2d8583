"""Far records that are enough to hide each other are covered, and no others."""

import numpy as np
import pandas as pd
import pytest

from dmc_dask import Gaussian, Mixed
from tests.privacy.releasing import release


def with_spikes(n, seed=0):
    """Ordinary records, and n that are each far out, by anything from 30 to 30,000, in a column."""
    rng = np.random.default_rng(seed)
    records = rng.normal(size=(3000, 6))
    records[np.arange(n), np.arange(n) % 3] = np.geomspace(30, 30_000, n) * rng.choice([-1, 1], n)
    return records


def broadest(records, covariance="full"):
    model = release(records, Gaussian(covariance), k=1, local=1).model
    return model, model.components[[model.components.variances.sum(axis=1).argmax()]]


@pytest.mark.parametrize("covariance", ["full", "diag", "spherical"])
def test_new_records_of_a_heavy_tail_are_not_taken_for_impossible(covariance):
    model, _ = broadest(with_spikes(20), covariance)
    assert model.score(with_spikes(20, seed=1)) > -20  # without the tail, below -100,000
    assert model.weights.min() * 3000 >= 11


def test_mixed_columns_have_a_tail_too():
    seen, new = (pd.DataFrame(with_spikes(20, seed), columns=[*"abcdef"]) for seed in (0, 1))
    seen["sex"] = new["sex"] = np.arange(3000) % 2
    assert release(seen, Mixed(["sex"]), k=1, local=1).model.score(new) > -20


def test_the_tail_tells_no_direction_and_no_column_of_a_few():
    records = with_spikes(20)
    records[:4, 5] = 5000
    _, tail = broadest(records)
    deviations = np.sqrt(tail.variances[0])
    assert np.abs(tail.means).max() < 0.2
    assert 100 < deviations[:3].min() < deviations[:3].max() < 1.2 * deviations[:3].min()
    assert deviations[3:].max() < 1.2
    np.testing.assert_array_equal(tail.covariances[0], np.diag(tail.variances[0]))


def test_rare_values_of_nearly_constant_columns_neither_make_a_tail_nor_take_components():
    rng = np.random.default_rng(0)
    labels = rng.integers(6, size=600)
    records = np.c_[rng.normal(size=(600, 8)) + 12 * np.eye(8)[labels], np.zeros((600, 12))]
    records[np.arange(36), 8 + np.arange(36) % 12] = rng.integers(1, 16, 36)
    for seed in range(3):
        model = release(records, Gaussian(), k=6, seed=seed).model
        assert model.n_components == 6 and model.components.variances.max() < 3


def test_far_records_count_for_the_share_of_their_cluster():
    rng = np.random.default_rng(0)
    records = np.r_[rng.normal(size=(400, 10)), 1000 + rng.normal(size=(60, 10))]
    records[-20:][np.arange(20), np.arange(20) % 10] += 30
    shares = [
        release(rng.permutation(records), Gaussian("diag"), 2, 2).model.weights.min()
        for _ in range(12)
    ]
    assert np.mean(shares) * 460 == pytest.approx(60, abs=7)  # of which only 40 are in the group


def test_one_record_cannot_set_the_tails_breadth():
    records = with_spikes(20)
    records[0, 0] = 1e12
    assert np.sqrt(broadest(records)[1].variances).max() < 30_000


def test_too_few_distinct_far_records_leave_no_trace():
    records = with_spikes(10)
    records[10:20] = records[:10]
    assert broadest(records)[1].variances.max() < 2
