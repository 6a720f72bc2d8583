import os
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets."""
    if not os.environ.get("DMC_DATA"):
        pytest.skip("set DMC_DATA to the folder of public data sets")
    return Path(os.environ["DMC_DATA"])


@pytest.fixture
def blobs():
    """Two unit-variance blobs of 100 records, at (0, 0) and (8, 8), and their labels."""
    labels = np.repeat([0, 1], 100)
    return np.random.default_rng(0).normal(size=(200, 2)) + 8 * labels[:, None], labels
