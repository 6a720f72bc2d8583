from dataclasses import replace

import numpy as np
import pytest
from scipy.sparse import random_array

from dmc_dask import CategoricalHMM, Gaussian, GaussianHMM, VonMisesFisher
from dmc_dask.privacy.people import People
from dmc_dask.records.convert import as_block
from dmc_dask.records.source import Source
from tests.makers import take

RNG = np.random.default_rng(0)


def n_counted(data, family=None):
    return People.of(Source.of(as_block(data, family or Gaussian(), None))).count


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


def test_two_or_three_equal_coarse_records_are_people_even_at_a_tiny_site():
    flags = np.unpackbits(np.arange(8, dtype=np.uint8)[:, None], axis=1)
    assert n_counted(flags[[0, 0, 1, 2, 3, 4, 5, 6, 7, 7]]) == 10


def visits(rows):
    ids = np.arange(len(rows)).repeat(rows).astype(str).astype(object)
    block = as_block(np.random.default_rng(0).normal(size=(len(ids), 3)), Gaussian(), None)
    return replace(block, ids=ids)


def test_rows_with_one_id_weigh_one_person_across_blocks_and_rows_without_one_count_each():
    block = visits([1, 12, 3, 4])
    block.ids[-4:] = ""
    source = Source(lambda: [block[:5], block[5:]])
    people = People.of(source)
    weights = np.concatenate([piece.weights for piece in people.weighted(source).read()])
    np.testing.assert_allclose(weights, np.r_[1, [1 / 12] * 12, [1 / 3] * 3, [1] * 4])
    assert people.count == len(set(people.numbers)) == 7


@pytest.mark.parametrize("size", [100, 2000])
def test_a_sample_favours_nobody_for_their_rows(size):
    source = Source.of(visits([1] * 200 + [100] * 200))
    people, rng = People.of(source), np.random.default_rng(0)
    samples = [people.sample(source, size, rng) for _ in range(20)]
    single, many = np.mean([np.bincount(s.ids >= 200, s.record_weights()) for s in samples], 0)
    assert single == pytest.approx(min(size / 2, 200), rel=0.1) == many
