"""Files of every format version must open for good. Add a folder for a new one; change none."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dmc_dask import load
from dmc_dask.io.formats import read_release
from dmc_dask.io.labels import read_labels

STORED = Path(__file__).with_name("stored")
TABLE = pd.DataFrame({"a": [0.5, 4.0], "b": [2.0, -1.0], "c": ["u", "v"]})
RECORDS = {
    "gaussian": TABLE,
    "mixed": TABLE,
    "vmf": TABLE,
    "categorical-hmm": [np.array([0, 0, 1]), np.array([2, 1, 2, 2])],
    "gaussian-hmm": [np.array([[0.1], [-0.5]]), np.array([[3.0], [2.5], [4.0]])],
}
pytestmark = pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda path: path.name)


@pytest.mark.parametrize("family", RECORDS)
def test_models_and_releases_score_as_when_they_were_written(folder, family):
    release = read_release(folder / f"{family}.release.json")
    assert (release.site, release.n_records, release.privacy.min_records) == ("north", 60, 11)
    models = {"model": load(folder / f"{family}.model.json"), "release": release.model}
    scores = {kind: model.score(RECORDS[family]) for kind, model in models.items()}
    assert scores == pytest.approx(json.loads((folder / "scores.json").read_text())[family], 1e-9)


def test_labels_open_whole(folder):
    stored = [array.tolist() for array in read_labels(folder / "labels.zarr")]
    assert stored == [[1, -1, 0], [0.75, 0, 1], ["a", "007", "é"]]
