from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from dmc_dask import Gaussian
from dmc_dask.io.records import read_records
from dmc_dask.mixture import em
from dmc_dask.mixture.starts import search, start, survey
from dmc_dask.records.reading import Reading
from tests.makers import make_case


@pytest.mark.parametrize("name", ["vmf-sphere", "gaussian-diag"])
def test_rounding_does_not_choose_among_restarts_that_found_one_optimum(name, monkeypatch):
    case, rng, exact = make_case(name, 60), np.random.default_rng(0), em.expect

    def rounded_otherwise(model, block):
        totals = exact(model, block)
        return replace(totals, log_likelihood=totals.log_likelihood * rng.normal(1, 1e-15))

    (block,) = read_records(case.data, case.family, Reading()).read()
    base, sample = survey(case.family, block)
    monkeypatch.setattr(em, "expect", rounded_otherwise)
    fits = [search(base, sample, 3, 6, np.random.default_rng(1)) for _ in range(10)]
    assert len({tuple(fit.model.weights) for fit in fits}) == 1


def test_most_starts_find_each_of_many_overlapping_clusters():
    found = []
    for rng in np.random.default_rng(0).spawn(100):
        centres = rng.normal(size=(10, 16)) * 0.75
        records = centres[rng.integers(10, size=10_000)] + rng.normal(size=(10_000, 16))
        (block,) = read_records(records, Gaussian(), Reading()).read()
        model = start(*survey(Gaussian(), block), 10, rng)
        found.append(cdist(centres, model.components.means).min(axis=1).max() < 0.8)
    assert np.mean(found) > 0.65
