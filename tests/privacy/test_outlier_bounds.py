import numpy as np
import pytest

from dmc_dask.privacy.outliers import Support, outlier_bounds

SUPPORT = Support(11, 5, 3)


def test_a_large_group_is_fenced_by_its_eleventh_values_and_gaps_play_no_part():
    values = np.random.default_rng(0).normal(size=(200, 3))
    values[:50, 1] = np.nan
    for column, found in zip(values.T, outlier_bounds(values, SUPPORT).T, strict=True):
        low, high = np.sort(column[~np.isnan(column)])[[10, -11]]
        np.testing.assert_allclose(found, [low - 3 * (high - low), high + 3 * (high - low)])


@pytest.mark.parametrize("n, n_far", [(8, 4), (11, 10), (30, 10), (100, 10)])
@pytest.mark.parametrize("side", [-1, 1])
def test_no_minority_of_under_eleven_stretches_them(n, n_far, side):
    rng = np.random.default_rng(0)
    near = rng.normal(size=n)
    low, high = outlier_bounds(np.r_[near, side * 600 + rng.normal(size=n_far)], SUPPORT)
    assert -50 < low < near.min() and near.max() < high < 50


def test_a_flag_that_a_third_hold_is_not_far():
    assert outlier_bounds(np.r_[np.zeros(14), np.ones(7)], SUPPORT)[1] >= 1
