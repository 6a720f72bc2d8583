import numpy as np
import pytest
from scipy.sparse import random_array

from dmc_dask import CategoricalHMM, Gaussian, GaussianHMM, VonMisesFisher
from dmc_dask.privacy.copies import count_votes
from dmc_dask.records.convert import as_block
from tests.makers import take

RNG = np.random.default_rng(0)


def n_counted(data, family=None):
    return count_votes(as_block(data, family or Gaussian(), None)).sum()


@pytest.mark.parametrize(
    "data, family",
    [
        (RNG.normal(size=(40, 2)), Gaussian()),
        (RNG.integers(100, size=(40, 16)), Gaussian()),
        (random_array((40, 500), density=0.05, format="csr", rng=0), VonMisesFisher()),
        (list(RNG.integers(4, size=(40, 30))), CategoricalHMM(2)),
        (list(RNG.normal(size=(40, 10, 1))), GaussianHMM(2)),
    ],
)
def test_a_detailed_record_counts_once_however_often_it_is_repeated(data, family):
    for rows in np.arange(40).repeat(12), np.r_[np.arange(40), np.zeros(60, int)]:
        assert n_counted(take(data, rows), family) == 40


def test_coarse_records_that_agree_are_different_people():
    answers = RNG.integers(3, size=(2000, 4))
    assert n_counted(answers) == n_counted((answers - answers.mean(axis=0)) / 0.817) == 2000
    assert n_counted(RNG.integers(18, 90, size=(2000, 1))) == 2000
    assert n_counted(np.r_[RNG.normal(size=(60, 5)), np.zeros((40, 5))]) == 100
    assert n_counted([np.full(30, i % 3) for i in range(60)], CategoricalHMM(2)) == 60


def test_minus_zero_and_every_nan_are_one_value():
    rows = np.array([[0.0, np.nan], [-0.0, -np.nan], [0.0, 1.0]])
    prints = as_block(rows, Gaussian(), None).fingerprints()
    assert prints[0] == prints[1] != prints[2]
