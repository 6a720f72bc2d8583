from dataclasses import replace

import numpy as np
import pytest

from dmc_dask.io.records import read_records
from dmc_dask.mixture import em
from dmc_dask.mixture.starts import search, survey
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
