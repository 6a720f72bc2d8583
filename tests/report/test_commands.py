import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from dmc_dask.cli import app
from tests.report.pages import Page, records


@pytest.fixture
def dmc(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    truth, rng = np.arange(300) % 3, np.random.default_rng(0)
    labelings = {"a": truth, "b": truth, "c": 2 - truth, "dice": rng.integers(3, size=300)}
    pd.DataFrame(labelings).to_csv("labels.csv", index=False)
    for seed, name in enumerate("ab"):
        records(300, seed).to_csv(f"{name}.csv", index=False)

    def run(line):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


def text(path):
    return Page(path.read_text(encoding="utf-8")).text


def test_fit_and_merge_write_a_report(dmc, tmp_path):
    dmc("fit a.csv b.csv -k 3 -o fitted")
    dmc("merge fitted/releases/a.json fitted/releases/b.json -k 3 -o merged")
    for run in "fitted", "merged":
        assert text(tmp_path / run / "report.html").startswith("3 clusters in 600 records at 2")
        assert (tmp_path / run / "figures/profile.svg").read_text().startswith("<svg xmlns=")
    assert "Replication" in dmc("describe fitted a.csv b.csv -o again")
    assert "Cluster 0" in text(tmp_path / "again/report.html").split("The clusters")[0]
    assert (tmp_path / "again/figures/profile.svg").exists()


def test_simulate_writes_a_report(dmc, tmp_path):
    dmc("simulate a.csv --sites 2 -k 3 --trials 1 -o run")
    assert "240 records were dealt to 2 sites" in text(tmp_path / "run/report.html")


@pytest.mark.parametrize("output", ["out.zarr", "out.csv", "out.parquet"])
def test_a_consensus_report_lies_beside_the_labels(dmc, tmp_path, output):
    assert f"{output}.report.html" in dmc(f"consensus labels.csv -k 3 -o {output}")
    page = text(tmp_path / f"{output}.report.html")
    assert page.startswith("3 clusters of 300 objects, from 4 labelings")
    assert "Labeling dice disagrees with the rest." in page


def test_an_old_report_is_replaced_only_by_force(dmc, tmp_path):
    old = tmp_path / "out.csv.report.html"
    old.write_text("old")
    assert "out.csv.2.report.html" in dmc("consensus labels.csv -k 3 -o out.csv")
    assert old.read_text() == "old" and "3 clusters" in text(tmp_path / "out.csv.2.report.html")
    dmc("consensus labels.csv -k 3 -o out.csv --force")
    assert "3 clusters" in text(old)
