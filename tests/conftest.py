import os
import uuid
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _own_state(tmp_path_factory, monkeypatch):
    """No test reads or spends the user's own privacy budgets."""
    state = tmp_path_factory.getbasetemp() / "states" / uuid.uuid4().hex
    monkeypatch.setenv("XDG_STATE_HOME", str(state))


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
