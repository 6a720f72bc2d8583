"""A model's file holds how its records were read, so it labels alike wherever it goes."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dmc_dask import load
from dmc_dask.io.labels import read_labels
from tests.makers import make_case
from tests.privacy.commands import dmc, write_site


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_code(name, code, seed):
    """The site's records with true gaps. Its file has the code in their place."""
    frame = write_site(f"{name}.csv", seed=seed).round().mask(np.eye(7, 2)[np.arange(300) % 7] > 0)
    frame.fillna(code).to_csv(f"{name}.csv", index=False)
    return frame


def labels(model, file):
    dmc(f"label {model} {file} -o labels.zarr --force")
    return read_labels("labels.zarr").labels.tolist()


@pytest.mark.parametrize("code", ["-999", "a=-999,b=-999"])
def test_missing_codes_go_with_a_copied_or_merged_model(code):
    frames = [with_code(name, -999, i) for i, name in enumerate(["north", "south"])]
    dmc(f"fit north.csv south.csv -k 2 --missing={code} -o run")
    shutil.copy("run/model.json", "copy.json")
    dmc("merge run/releases/north.json run/releases/south.json -k 2 -o merged")
    Path("run/summary.json").write_text("{")
    for model in "copy.json", "merged", "run":
        expected, coded = load(model).predict(frames[0]).tolist(), frames[0].fillna(-999)
        assert labels(model, "north.csv") == expected
        for records in "north.csv", coded, coded.to_numpy():
            assert load(model).predict(records).tolist() == expected


def test_one_sites_code_is_a_value_at_another():
    frames = {"north": with_code("north", -999, 0), "south": with_code("south", 50, 1)}
    frames["north"].iloc[0] = [50, np.nan]
    frames["north"].fillna(-999).to_csv("north.csv", index=False)
    dmc("release north.csv -k 2 --missing=-999 -o north.json")
    dmc("release south.csv -k 2 --missing=50 -o south.json")
    dmc("merge north.json south.json -k 2 -o run")
    for name, frame in frames.items():
        assert labels("run", f"{name}.csv") == load("run").model_.predict(frame).tolist()


def test_the_sequence_and_step_go_with_the_model():
    sequences = make_case("categorical-hmm", 120).data
    rows = [(f"p{i:03}", t, s) for i, steps in enumerate(sequences) for t, s in enumerate(steps)]
    table = pd.DataFrame(rows, columns=["person", "day", "state"])
    table = table.sample(frac=1, random_state=0).sort_values("person", kind="stable")
    table.to_csv("north.csv", index=False)
    dmc("fit north.csv -k 3 --family categorical-hmm --sequence person --step day -o run")
    shutil.copy("run/model.json", "copy.json")
    expected = load("copy.json").predict(sequences).tolist()
    assert labels("copy.json", "north.csv") == expected
    assert load("copy.json").predict(table).tolist() == expected
