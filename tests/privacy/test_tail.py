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


@pytest.mark.parametrize("covariance", ["full", "diag", "spherical"])
def test_new_records_of_a_heavy_tail_are_not_taken_for_impossible(covariance):
    model, _ = broadest(with_spikes(20), covariance)
    assert model.score(with_spikes(20, seed=1)) > -20  # without the tail, below -100,000
    assert model.weights.min() * 3000 >= 11


def test_the_tail_tells_no_column_or_direction():
    _, tail = broadest(with_spikes(20))
    deviations = np.sqrt(tail.variances[0])
    assert np.abs(tail.means).max() < 0.2
    assert 100 < deviations.min() < deviations.max() < 1.2 * deviations.min()
    np.testing.assert_array_equal(tail.covariances[0], np.diag(tail.variances[0]))


def test_one_record_cannot_set_the_tails_breadth():
    records = with_spikes(20)
    records[0, 0] = 1e12
    assert np.sqrt(broadest(records)[1].variances).max() < 30_000


def test_too_few_distinct_far_records_leave_no_trace():
    records = with_spikes(10)
    records[10:20] = records[:10]
    assert broadest(records)[1].variances.max() < 2
