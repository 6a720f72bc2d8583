import numpy as np
import pytest

from dmc_dask.consensus.labelings import encode
from dmc_dask.consensus.survey import Survey, pose


@pytest.fixture
def posed():
    """The problem for some labelings, and the pattern of each labelled object."""

    def make(labelings, weights=None):
        n, width = labelings.shape
        coded = encode(labelings, [""] * width)
        survey = Survey.of(coded, 0, np.arange(n))
        catalogue, problem = pose(survey, np.ones(width) if weights is None else weights, seed=0)
        return problem, catalogue.find(catalogue.rows(coded))

    return make
