"""Public tables as they were published."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import normalized_mutual_info_score

from dmc_dask import DistributedMixture, Gaussian, Mixture
from dmc_dask.io.labels import read_labels
from tests.cli.test_fit import dmc

pytestmark = pytest.mark.slow
HEART = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,label"


def test_four_hospitals_without_a_header(data, tmp_path):
    files = sorted((data / "heart_disease/original").glob("processed.*.data"))
    options = ["--names", HEART, "--ignore", "label", "--missing", "chol=0"]
    options += ["--categorical", "sex,cp,fbs,restecg,exang,slope,thal"]
    result = dmc("fit", *files, *options, "-k", "auto", "-o", "run", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "'chol' is absent or too sparse at processed.switzerland" in result.stdout
    ill = np.concatenate([pd.read_csv(file, header=None)[13] > 0 for file in files])
    stores = [read_labels(tmp_path / f"run/labels/{file.stem}.zarr") for file in files]
    labels = np.concatenate([store.labels for store in stores])
    assert max((labels == ill).mean(), (labels == ~ill).mean()) >= 0.78


def test_wine_with_semicolons(data, tmp_path):
    files = sorted((data / "wine_quality/original").glob("*.csv"))
    result = dmc("fit", *files, "--ignore", "quality", "-k", "auto", "-o", "run", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    red, white = json.loads((tmp_path / "run/summary.json").read_text())["sites"].values()
    assert (red["records"], white["records"]) == (1599, 4898)
    assert np.minimum(red["cluster_shares"], white["cluster_shares"]).sum() < 0.1


OTHER_CUT = "Across sites, the compound clusters more often cut the largest class."


@pytest.mark.parametrize(
    "family",
    [Gaussian("full"), pytest.param(None, marks=pytest.mark.xfail(reason=OTHER_CUT))],
    ids=["gaussian", "default"],
)
def test_shuttle_over_five_sites(data, family):
    frame = pd.read_csv(data / "shuttle/shuttle.csv")
    truth, scores = frame.pop("label"), []
    for seed in range(5):
        joint = DistributedMixture(7, family, random_state=seed)
        joint.fit([frame[i::5] for i in range(5)])
        pooled = Mixture(7, family, random_state=seed).fit(frame)
        scores.append(
            [normalized_mutual_info_score(truth, m.predict(frame)) for m in (joint, pooled)]
        )
    joint, pooled = np.mean(scores, axis=0)
    assert joint >= pooled - 0.03
