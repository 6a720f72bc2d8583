import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from typer.testing import CliRunner

from dmc_dask import Mixture
from dmc_dask.cli import app
from dmc_dask.errors import DmcError
from tests.makers import make_case

CASE = make_case("gaussian-full")


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(CASE.data, columns=list("abcd"))
    frame.assign(label=CASE.labels).to_csv("all.csv", index=False)


def simulate(line):
    line = f"simulate -k 3 -o run --trials 1 {line}"
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout, pd.read_csv("run/results.csv", index_col=["model", "measure"])


def test_a_run_holds_the_tables_and_a_summary():
    shown, table = simulate("all.csv --sites 3 --label label --trials 2")
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["format"], summary["partition"]["sites"]) == ("dmc-simulation", 3)
    pd.testing.assert_frame_equal(pd.DataFrame(summary["results"]), table.reset_index())
    assert len(pd.read_csv("run/trials.csv")) == 2 * len(table)
    assert table.loc[("global", "nmi"), "mean"] == pytest.approx(1)
    assert f"{table.loc[('global', 'log_likelihood'), 'mean']:.3f} ±" in shown


def test_an_ignored_column_plays_no_part_and_nmi_is_with_the_pooled_fit():
    shown, table = simulate("all.csv --sites 3 --ignore label")
    assert ("global", "nmi") not in table.index
    assert table.loc[("global", "nmi_pooled"), "mean"] == pytest.approx(1)
    assert "--label" in shown


def test_a_sweep_adds_a_column():
    shown, table = simulate("all.csv --label label --sites 2 --rounds 0 --sweep local-k=1,auto")
    sent = table.query("model == 'global' and measure == 'bytes'")
    assert sent["local_components"].tolist() == ["1", "auto"]
    assert sent["mean"].is_monotonic_increasing
    assert "local_components = auto" in shown


@pytest.mark.slow
def test_epsilon_is_swept_within_the_given_bounds():
    _, table = simulate("all.csv --ignore label --sites 2 --bounds=-15:15 --sweep epsilon=0.5,50")
    scores = table.query("model == 'global' and measure == 'log_likelihood'")
    assert scores["epsilon"].tolist() == [0.5, 50]
    assert scores["mean"].is_monotonic_increasing


def test_records_are_drawn_from_a_model_file():
    Mixture(3).fit(CASE.data).save("model.json")
    _, table = simulate("model.json --records 2000")
    assert 0 < table.loc[("global", "kl"), "mean"] < table.loc[("best local", "kl"), "mean"]


@pytest.mark.slow
def test_a_matrix_takes_its_classes_and_sites_from_another_file():
    rates = np.kron(np.eye(3), np.ones(20))[CASE.labels] / 2 + 0.02
    sparse.save_npz("counts.npz", sparse.csr_array(np.random.default_rng(0).poisson(rates)))
    with pytest.raises(DmcError, match="--labels-from"):
        simulate("counts.npz --family vmf --label label")
    _, table = simulate("counts.npz --family vmf --label label --by label --labels-from all.csv")
    assert table.loc[("global", "nmi"), "mean"] > 0.9 > table.loc[("best local", "nmi"), "mean"]


@pytest.mark.parametrize("mistake", ["--label lable", "--ignore label --sweep sites=two"])
def test_a_failure_leaves_nothing_behind(mistake):
    with pytest.raises(DmcError):
        simulate(f"all.csv {mistake}")
    assert [path.name for path in Path().iterdir()] == ["all.csv"]


def test_a_run_is_not_replaced_unasked():
    Path("run").mkdir()
    Path("run/summary.json").write_text("{}")
    with pytest.raises(DmcError, match="already exists"):
        simulate("all.csv --ignore label")
    assert Path("run/summary.json").read_text() == "{}"
