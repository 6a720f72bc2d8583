"""Formats that bring their own names or ids, from the fit to the labels."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.metrics import adjusted_rand_score
from typer.testing import CliRunner

from dmc_dask import load
from dmc_dask.cli import app


@pytest.fixture
def dmc(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False).output


def test_terms_name_the_clusters_of_sites_with_different_vocabularies(dmc, tmp_path):
    rng, topics = np.random.default_rng(0), np.arange(300) % 2
    words = np.array(["wing", "lift", "drag", "gene", "cell", "acid"])
    rates = np.where(np.arange(6) // 3 == topics[:, None], 3, 0.1)
    for site, order in ("a", [0, 1, 2, 3, 4, 5]), ("b", [5, 3, 1, 0, 4]):
        scipy.sparse.save_npz(f"{site}.npz", scipy.sparse.csr_array(rng.poisson(rates)[:, order]))
        (tmp_path / f"{site}.txt").write_text("\n".join(words[order]))
        dmc(f"release {site}.npz --terms {site}.txt --family vmf -k 2 -o {site}.json")
    assert "wing" in dmc("merge a.json b.json -k 2 -o run")
    dmc("label run b.npz --terms b.txt -o b.csv")
    assert adjusted_rand_score(topics, pd.read_csv("b.csv")["label"]) > 0.9


def test_fasta_ids_reach_the_labels(dmc, tmp_path):
    rng = np.random.default_rng(0)
    genes = ("".join(rng.choice([*["AT", "GC"][i % 2]], 20)) for i in range(80))
    (tmp_path / "a.fasta").write_text("".join(f">g{i} x\n{gene}\n" for i, gene in enumerate(genes)))
    dmc("fit a.fasta --family categorical-hmm --states 2 -k 2 -o run")
    dmc("label run a.fasta -o a.csv")
    found = pd.read_csv("a.csv")
    assert found["id"][79] == "g79" and adjusted_rand_score(found.index % 2, found["label"]) == 1


def test_an_embedding_of_published_cells(dmc, data, tmp_path):
    (tmp_path / "cells.h5ad").symlink_to(data / "cell_lines/cell_lines.h5ad")
    dmc("fit cells.h5ad --layer X_pca --covariance tied -k 2 -o run")
    assert load("run/model.json").feature_names_in_[0] == "X_pca_0"
    dmc("label run cells.h5ad --layer X_pca -o cells.csv")
    truth = pd.read_csv(data / "cell_lines/cell_lines.csv", index_col="cell_id")["cell_type"]
    found = pd.read_csv("cells.csv", index_col="id")["label"]
    assert adjusted_rand_score(truth[found.index], found) > 0.9
