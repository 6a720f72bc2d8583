"""Far records that are enough to hide each other are covered, and no others."""

import numpy as np
import pytest

from dmc_dask import Gaussian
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


def test_too_few_distinct_far_records_leave_no_trace():
    records = with_spikes(10)
    records[10:20] = records[:10]
    assert broadest(records)[1].variances.max() < 2


@pytest.mark.parametrize("covariance", ["full", "diag", "spherical"])
def test_spikes_that_are_too_few_for_a_group_tell_no_direction_column_or_size(covariance):
    for seed in range(3):
        records = with_spikes(20, seed)
        records[:4, 5], records[4, 0] = 5000, 1e12
        model, widest = broadest(records, covariance)
        assert np.abs(model.components.means).max() < 0.2 and widest.variances.max() < 1.3


def test_outliers_that_are_enough_to_hide_each_other_get_a_component():
    """One component is asked for, and it cannot stretch to those of its records that are far."""
    for seed in range(3):
        rng = np.random.default_rng(seed)
        records = np.r_[rng.normal(size=(20_000, 6)), 4 * rng.normal(size=(150, 6))]
        model, widest = broadest(records)
        assert model.n_components > 1 and widest.variances.min() > 5
