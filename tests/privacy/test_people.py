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


def questionnaire(n, rng):
    """A third of the people are well, and most of those answer 0 throughout."""
    return rng.binomial(3, rng.choice([0.02, 0.3, 0.7], n)[:, None], (n, 9))


def test_the_many_at_the_floor_of_a_scale_all_count_but_a_lone_pattern_does_not():
    rng = np.random.default_rng(0)
    tables = [questionnaire(n, rng) for n in (150, 600) * 10]
    assert np.mean([n_counted(table) / len(table) for table in tables]) > 0.96
    lone = np.tile([3, 0, 3, 0, 3, 0, 3, 0, 3], (60, 1))
    far = np.tile([9, 0, 0, 0, 0, 0, 0, 0, 0], (60, 1))  # It has many neighbours, in one column.
    for copies in lone, far:
        assert 0 < n_counted(np.r_[tables[1], copies]) - n_counted(tables[1]) < 15


def test_ids_tell_equal_coarse_records_apart_but_not_detailed_ones():
    rng, rows = np.random.default_rng(0), np.r_[np.arange(300), np.zeros(60, int)]
    ids = np.arange(360).astype(str).astype(object)
    for records, count in (rng.integers(4, size=(300, 20)), 360), (rng.normal(size=(300, 3)), 300):
        block = replace(as_block(records[rows], Gaussian(), None), ids=ids)
        assert People.of(Source.of(block)).count == count
