import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import LocalCluster
from typer.testing import CliRunner

from dmc_dask.cli import app
from dmc_dask.errors import DmcError
from dmc_dask.io.labels import open_labels, read_labels
from tests.consensus.samples import noisy, ragged, reference_nmi

DMC = Path(sys.executable).with_name("dmc")


@pytest.fixture
def dmc(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


def save(name, values, rows, prefix="c"):
    frame = pd.DataFrame(values).add_prefix(prefix).rename(index="{:04}".format)
    frame.iloc[rows].to_csv(name, index_label="id")


def by_id(path):
    labels, _, ids, *_ = read_labels(path)
    return pd.Series(labels, ids).sort_index()


def test_the_order_of_files_and_rows_does_not_matter(dmc):
    labelings, rng = ragged(300), np.random.default_rng(0)
    for name in "ab":
        save(f"{name}1.csv", labelings[:, :3], rng.permutation(300), "s")
        save(f"{name}2.csv", labelings[:, 3:], rng.permutation(250), "t")
    shown = dmc("consensus a1.csv a2.csv --id id -k 4 -o a.zarr --weight t1=2")
    dmc("consensus b2.csv b1.csv --id id -k 4 -o b.zarr --weight t1=2")
    pd.testing.assert_series_equal(by_id("a.zarr"), by_id("b.zarr"))
    assert read_labels("a.zarr").ids.tolist() == pd.read_csv("a1.csv", dtype=str)["id"].tolist()
    summary = open_labels("a.zarr").attrs["consensus"]
    assert [each["weight"] for each in summary["inputs"]] == [1, 1, 1, 1, 2, 1]
    assert all(f"{anmi:.4f}" in shown for anmi in summary["candidates"].values())
    assert all(f"{each['agreement']:.3f}" in shown for each in summary["inputs"])


def test_unlabelled_objects_are_reported(dmc, tmp_path):
    (tmp_path / "in.csv").write_text("id,a,b\n007,x,1\n7,x,1\n8,y,2\n9,,-1\n")
    assert "1 of 4 objects" in dmc("consensus in.csv --id id -k auto -o out.csv")
    rows = (tmp_path / "out.csv").read_text().split()
    assert rows == ["id,label,confidence", "007,0,1", "7,0,1", "8,1,1", "9,-1,0"]


def test_zarr_to_zarr_and_force(dmc):
    labelings, truth = noisy(500)
    for name in ("in.zarr", "other.zarr"):
        zarr.create_array(name, data=labelings)
    dmc("consensus in.zarr -k 3 -o out.zarr")
    with pytest.raises(DmcError, match="already exists"):
        dmc("consensus in.zarr -k 10 -o out.zarr")
    dmc("consensus in.zarr -k 10 -o out.zarr --method mcla --force")
    assert reference_nmi(read_labels("out.zarr").labels, truth) == pytest.approx(1)
    with pytest.raises(DmcError, match="no store of labels"):
        dmc("consensus in.zarr -k 10 -o other.zarr --force")


@pytest.mark.parametrize(
    ("options", "labelings"),
    [("", 9), ("--covariance diag --local-k 3,4", 9), ("--clusterer KMeans:n_init=5", 3)],
)
def test_ensemble(dmc, options, labelings):
    rng, truth = np.random.default_rng(0), np.arange(300) % 3
    for name in "ab":
        values = 9 * np.eye(3)[truth] + rng.normal(size=(300, 3))
        save(f"{name}.csv", values, rng.permutation(300)[:280])
    save("old.csv", np.array(list("xyz"))[truth], rng.permutation(300))
    dmc(f"ensemble a.csv b.csv --segmentation old.csv --id id -k 3 -o out.zarr {options}")
    assert reference_nmi(by_id("out.zarr").to_numpy(), truth) == pytest.approx(1)
    assert len(open_labels("out.zarr").attrs["consensus"]["inputs"]) == labelings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--id"),
        ("--id id --clusterer Best", "no clusterer 'Best'"),
        ("--id id --clusterer DBSCAN:radius=2", "no argument 'radius'"),
        ("--id id --weight a", "NAME=NUMBER"),
        ("--id id --ignore c9", "'c9'"),
    ],
)
def test_ensemble_mistakes(dmc, options, message):
    save("a.csv", np.random.default_rng(0).normal(size=(50, 2)), slice(None))
    with pytest.raises(DmcError, match=message):
        dmc(f"ensemble a.csv -k 2 -o out.zarr {options}")


@pytest.mark.slow
def test_six_views_of_digits(dmc, data):
    rng, names = np.random.default_rng(0), ["fac", "fou", "kar", "mor", "pix", "zer"]
    for name in names:
        frame = pd.read_csv(data / "mfeat" / f"{name}.csv")
        truth = frame.pop("label").to_numpy()
        save(f"{name}.csv", frame, rng.permutation(2000))
    dmc(f"ensemble {'.csv '.join(names)}.csv --id id -k 10 -o out.zarr")
    assert reference_nmi(by_id("out.zarr").to_numpy(), truth) >= 0.83


@pytest.mark.slow
def test_views_at_remote_sites(dmc, tmp_path):
    rng, truth, workers = np.random.default_rng(0), np.arange(300) % 3, []
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        ExitStack() as stack,
    ):
        address = cluster.scheduler_address
        for name in "ab":
            save(
                f"{name}.csv",
                9 * np.eye(3)[truth] + rng.normal(size=(300, 3)),
                rng.permutation(300),
            )
            line = f"worker {address} --site {name} --data {name}.csv --id id --share-labels"
            workers.append(stack.enter_context(subprocess.Popen([DMC, *line.split()])))
            stack.callback(workers[-1].terminate)
        cluster.wait_for_workers(2, timeout=60)
        dmc(f"ensemble --scheduler {address} --site a,b -k 3 -o out.zarr")
    assert reference_nmi(by_id("out.zarr").to_numpy(), truth) == pytest.approx(1)
    assert "labelings" in dmc("ledger a.dmc")
