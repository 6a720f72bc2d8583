"""Files of every format version must open for good. Add a folder for a new one; change none."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dmc_dask import DmcError, load
from dmc_dask.io.formats import read_release
from dmc_dask.io.labels import read_labels
from dmc_dask.site.ledger import Ledger
from tests.privacy.commands import dmc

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
    stored = [array.tolist() for array in read_labels(folder / "labels.zarr")[:3]]
    assert stored == [[1, -1, 0], [0.75, 0, 1], ["a", "007", "é"]]


def test_a_run_labels_as_it_did_with_its_missing_codes(folder, tmp_path):
    dmc(f"label {folder}/run {folder}/north.csv -o {tmp_path}/labels.zarr")
    then, now = read_labels(folder / "run/labels/north.zarr"), read_labels(tmp_path / "labels.zarr")
    assert now.labels.tolist() == then.labels.tolist()
    load(folder / "run").save(tmp_path / "copy.json")
    assert (
        load(tmp_path / "copy.json").predict(folder / "north.csv").tolist() == then.labels.tolist()
    )


def test_a_runs_releases_merge_again(folder, tmp_path):
    releases = " ".join(map(str, (folder / "run/releases").iterdir()))
    dmc(f"merge {releases} -k 2 -o {tmp_path}/run")
    centres = [np.sort(load(run).means_, axis=0) for run in (tmp_path / "run", folder / "run")]
    assert centres[0] == pytest.approx(centres[1], abs=0.5)


def test_a_run_whose_reading_is_damaged_is_not_read_without_it(folder, tmp_path):
    summary = shutil.copytree(folder / "run", tmp_path / "run") / "summary.json"
    summary.write_text(summary.read_text()[:300])
    with pytest.raises(DmcError, match=r"summary\.json is no usable summary"):
        load(tmp_path / "run")


def test_a_home_keeps_every_release_that_it_logged(folder, tmp_path):
    home = shutil.copytree(folder / "home", tmp_path / "home")
    logged = map(json.loads, (home / "releases.log").read_text().splitlines())
    copies = [json.loads((home / line["file"]).read_text()) for line in logged]
    for _ in range(2):  # The second reading must not take them over again.
        entries = list(map(json.loads, dmc(f"ledger {home} --json").splitlines()))
        assert [entry["answer"] for entry in entries if "answer" in entry] == copies
    with Ledger.within(home).open() as book:
        assert book.disclosures() == len(copies) == 3


@pytest.mark.parametrize("kept_in", ["home", "state folder"])
@pytest.mark.parametrize("option", ["", "--budget 2.5"])
def test_a_budget_that_was_spent_stays_spent(folder, tmp_path, kept_in, option):
    home, file = tmp_path / "home", folder / "north.csv"
    shutil.copytree(
        folder / "home", home if kept_in == "home" else Ledger.of_data(file).path.parent
    )
    release = f"release {file} -k 1 --bounds=-5:15 --home {home} {option} -o {tmp_path}/a.json"
    with pytest.raises(DmcError, match=r"budget of 2\.5 .* 2 is spent"):
        dmc(f"{release} --epsilon 1")
    with pytest.raises(DmcError, match="2 is spent"):  # The old home is known from now on.
        dmc(f"{release} --epsilon 1 --home {tmp_path}/new")
    pytest.importorskip("opendp")
    assert "2.5 is now spent" in dmc(f"{release} --epsilon 0.5")


def test_a_release_that_does_not_hold_its_reading_takes_that_of_the_others(folder, tmp_path):
    options = "--site new --missing=-999 -k 2 --covariance full"
    dmc(f"release {folder}/north.csv {options} -o {tmp_path}/new.json")
    dmc(f"merge {tmp_path}/new.json {folder}/run/releases/north.json -k 2 -o {tmp_path}/run")
    said = dmc(f"label {tmp_path}/run {folder}/north.csv -o {tmp_path}/labels.csv")
    assert "read with --missing -999" in said and "format version 1" in said


def test_what_an_older_install_charges_later_counts_too(folder, tmp_path):
    home = shutil.copytree(folder / "home", tmp_path / "home")
    assert "epsilon of 2 " in dmc(f"ledger {home}")
    with closing(sqlite3.connect(home / "budget.sqlite")) as old, old:
        old.execute("INSERT INTO charges VALUES (datetime('now'), 0.5, 1e-6, 2.5)")
    assert all("epsilon of 2.5 " in dmc(f"ledger {home}") for _ in range(2))
