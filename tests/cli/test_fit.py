import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import zarr
from sklearn.metrics import adjusted_rand_score

from dmc_dask import load


def dmc(*arguments, cwd):
    command = [sys.executable, "-m", "dmc_dask", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("sites"), np.random.default_rng(0)
    for name, n in ("north", 300), ("south", 200), ("tiny", 6):
        truth = rng.integers(2, size=n)
        frame = pd.DataFrame(rng.normal(size=(n, 2)) + 8 * truth[:, None], columns=["[red]", "b"])
        frame.assign(key=[f"{i:04}" for i in range(n)], truth=truth).to_csv(
            folder / f"{name}.csv", index=False
        )
    return folder


@pytest.fixture(scope="module")
def fitted(folder):
    files = ["north.csv", "south.csv", "tiny.csv"]
    options = ("--id", "key", "--ignore", "truth", "--missing", -999)
    return dmc("fit", *files, "-k", 2, *options, "-o", "run", cwd=folder)


def test_fit_writes_the_run(folder, fitted):
    assert fitted.returncode == 0, fitted.stderr
    summary = json.loads((folder / "run/summary.json").read_text())
    assert not summary["left_out"] and list(summary["small_sites"]) == ["tiny"]
    assert summary["rounds"]["settled"] and summary["records"] == 506
    stated = f"an AUC of about {summary['membership']['auc']:.2f}"
    assert stated in " ".join(fitted.stdout.split())
    assert stated in (folder / "run/report.html").read_text()
    for name, site in summary["sites"].items():
        released = (folder / f"run/releases/{name}.json").stat().st_size
        assert site["bytes_sent"] == released + summary["small_sites"]["tiny"]["bytes_sent"]
    assert summary["cost"] == pytest.approx(
        np.dot([0.6, 0.4], [s["kl"] for s in summary["sites"].values()])
    )
    for name in "north", "south", "tiny":
        frame = pd.read_csv(folder / f"{name}.csv", dtype={"key": str})
        store = zarr.open_group(folder / f"run/labels/{name}.zarr")
        assert adjusted_rand_score(frame["truth"], store["labels"][:]) == 1
        assert store["ids"][:].tolist() == frame["key"].tolist()


def test_results_go_to_stdout_and_progress_to_stderr(fitted):
    assert "2 clusters from 506 records at 3 sites" in fitted.stdout
    assert "[red]" in fitted.stdout and "left out" not in fitted.stdout
    assert "http://127.0.0.1:" in fitted.stderr and "Fitting at the sites" in fitted.stderr


def test_label_applies_the_saved_model(folder, fitted):
    result = dmc("label", "run/model.json", "south.csv", "--id", "key", "-o", "out.csv", cwd=folder)
    assert result.returncode == 0, result.stderr
    expected = load(folder / "run/model.json").predict(pd.read_csv(folder / "south.csv"))
    np.testing.assert_array_equal(pd.read_csv(folder / "out.csv")["label"], expected)


def test_label_knows_the_missing_codes_of_the_fit(folder, fitted):
    (folder / "gaps.csv").write_text("[red],b\n8,8\n8,-999\n0,0\n")
    result = dmc("label", "run", "gaps.csv", "-o", "gaps-out.csv", cwd=folder)
    assert "--missing -999" in result.stdout
    whole, gap, other = pd.read_csv(folder / "gaps-out.csv")["label"]
    assert whole == gap != other


def test_label_orders_steps_as_the_fit_did(tmp_path):
    rng, restless = np.random.default_rng(0), np.arange(60) % 2
    states = (rng.random((60, 30)) < np.where(restless, 0.9, 0.1)[:, None]).cumsum(axis=1) % 2
    person, day = np.indices(states.shape).reshape(2, -1)
    rows = pd.DataFrame({"person": person, "day": day, "hr": rng.normal(6 * states).ravel()})
    rows.sample(frac=1, random_state=0).to_csv(tmp_path / "a.csv", index=False)
    rows.drop(columns="day").to_csv(tmp_path / "ordered.csv", index=False)
    options = "--family gaussian-hmm --states 2 --sequence person --step day -k 2 -o run"
    assert not dmc("fit", "a.csv", *options.split(), cwd=tmp_path).returncode
    for given, taken in (
        ("a.csv --sequence person", "--step day"),
        ("ordered.csv", "--sequence person"),
    ):
        result = dmc("label", "run", *given.split(), "-o", "out.csv", "--force", cwd=tmp_path)
        assert f"with {taken}, as in the fit" in result.stdout
        found = pd.read_csv(tmp_path / "out.csv")
        assert adjusted_rand_score(restless[found["person"]], found["label"]) == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fit north.csv -k 2 -o run", "run already exists"),
        ("fit north.csv -k 2 -o south.csv --force", "is not a run"),
        ("fit north.csv -k two -o new", "positive whole number"),
        ("fit west.csv -k 2 -o new", "'west'"),
        ("fit north.csv -k 2 --states 3 -o new", "--states does not apply"),
        ("label run/summary.json north.csv -o new.csv", "its format is dmc-run"),
        ("label run north.csv -o north.csv --force", "is or holds an input"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(folder, fitted, arguments, cause):
    before = sorted(folder.iterdir())
    result = dmc(*arguments.split(), cwd=folder)
    assert result.returncode and cause in result.stderr and "Traceback" not in result.stderr
    assert sorted(folder.iterdir()) == before


def test_the_demo_runs_without_arguments(tmp_path):
    result = dmc("demo", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "2 clusters from 569 records at 3 sites" in result.stdout
    assert re.search(r"diagnosis.*malignant.*\d%", result.stdout)
    assert re.search(r"worst concavity +0\.1\d+ \(.*\) +0\.4\d+ \(", result.stdout)
    assert ("\N{EN DASH}" in result.stdout) == ("A dash stands for" in result.stdout)
    assert not list(tmp_path.iterdir())


def test_help_loads_no_numerical_library():
    code = "import sys, dmc_dask.cli; print(*{'numpy', 'dask', 'pandas'} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()
