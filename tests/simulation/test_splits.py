import numpy as np
import pandas as pd
import pytest

from dmc_dask.simulation.splits import SPLITS, dirichlet, even, paper, unequal

CLASSES = np.random.default_rng(0).permutation(np.arange(10_000) % 10)


def class_shares(homes):
    return pd.crosstab(homes, CLASSES, normalize="index").to_numpy()


def test_even_sites_differ_by_one_record_at_most():
    assert np.ptp(np.bincount(even(CLASSES, np.random.default_rng(0), 7))) == 1


def test_unequal_sites_have_the_asked_ratio_and_the_same_classes():
    homes = unequal(np.sort(CLASSES), np.random.default_rng(0), 4, 8)
    np.testing.assert_allclose(np.bincount(homes), np.array([8, 4, 2, 1]) * 10_000 / 15, atol=1)
    np.testing.assert_allclose(class_shares(homes), 0.1, atol=0.04)


def test_the_papers_skew_is_20_percent_for_two_classes_and_7_5_for_the_rest():
    shares = class_shares(paper(CLASSES, np.random.default_rng(0)))
    np.testing.assert_allclose(np.sort(shares), [[0.075] * 8 + [0.2] * 2] * 5, atol=1e-3)


def test_with_fewer_classes_than_sites_every_site_still_favours_one():
    homes = paper(CLASSES % 2, np.random.default_rng(0), 6, 4)
    shares = pd.crosstab(homes, CLASSES % 2, normalize="index").max(axis=1)
    np.testing.assert_allclose(shares, 0.8, atol=0.01)


@pytest.mark.parametrize("concentration", [0.2, 5])
def test_dirichlet_shares_have_the_dirichlet_variance(concentration):
    classes = np.arange(200_000) % 500
    homes = dirichlet(classes, np.random.default_rng(0), 5, concentration)
    shares = pd.crosstab(homes, classes, normalize="columns").to_numpy()
    assert shares.var() == pytest.approx(0.2 * 0.8 / (5 * concentration + 1), rel=0.1)


@pytest.mark.parametrize("split", SPLITS.values())
def test_one_site_and_more_sites_than_records(split):
    rng = np.random.default_rng(0)
    assert not split(CLASSES, rng, 1).any()
    assert set(split(np.array(["a", "b", "a"]), rng, 50)) <= set(range(50))
