import gzip

import anndata
import flowio
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from dmc_dask import CategoricalHMM, VonMisesFisher


def test_fcs_is_named_by_marker_and_compensated(tmp_path, read):
    dyes = np.random.default_rng(0).gamma(2, 100, (50, 4))
    seen, spill = dyes.copy(), np.array([[1, 0.3], [0.05, 1]])
    seen[:, [2, 1]] = dyes[:, [2, 1]] @ spill
    text = {"spillover": "2,PE-A,FITC-A," + ",".join(map(str, spill.ravel()))}
    for i, part in enumerate(np.split(seen, 2)):
        with (tmp_path / f"{i}.fcs").open("wb") as file:
            channels, markers = ["FSC-A", "FITC-A", "PE-A", "APC-A"], ["", "CD3", "CD4", ""]
            flowio.create_fcs(file, part.ravel().tolist(), channels, markers, text)
    block = read(tmp_path)
    assert block.schema.columns == ("FSC-A", "CD3", "CD4", "APC-A")
    np.testing.assert_allclose(block.values, dyes, rtol=1e-4)


def test_published_fcs_files(data, read):
    files = sorted((data / "cytonorm_fcs").glob("*.fcs"))
    block = read(data / "cytonorm_fcs")
    assert {"CD45", "CD8a", "Time"} < set(block.schema.columns)
    expected = np.vstack([flowio.FlowData(file).as_array() for file in files])
    np.testing.assert_array_equal(block.values, expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_anndata(form, suffix, tmp_path, read, refusal, monkeypatch):
    monkeypatch.setattr("dmc_dask.io.extras.annotated._SPARSE_ROWS", 7)
    rng, path = np.random.default_rng(0), tmp_path / f"a.{suffix}"
    counts, embedding = rng.poisson(1, (30, 3)).astype(np.float32), rng.normal(size=(30, 2))
    with pd.option_context("future.infer_string", False):
        obs = pd.DataFrame({"donor": ["p", "q"] * 15, "depth": 0.5}, [f"c{i}" for i in range(30)])
        cells = anndata.AnnData(form(counts), obs, pd.DataFrame(index=["CD3", "XIST", "CD3"]))
        cells.layers["twice"], cells.obsm["X_pca"] = form(2 * counts), embedding
        getattr(cells, f"write_{suffix}")(path)
    block = read(path)
    assert block.schema.columns == ("CD3", "XIST", "CD3-1") and list(block.ids) == list(obs.index)
    np.testing.assert_array_equal(block.values, counts)
    np.testing.assert_array_equal(
        read(path, layer="twice", ignore="xist").values, 2 * counts[:, ::2]
    )
    np.testing.assert_array_equal(read(path, layer="X_pca").values, embedding)
    other = read(path, id="donor", keep="depth")
    assert other.schema.columns[-1] == "depth" and list(other.ids) == list(obs["donor"])
    np.testing.assert_array_equal(other.values[:, :3], counts)
    if form is not np.asarray:
        np.testing.assert_array_equal(read(path, VonMisesFisher()).matrix.toarray(), counts)
    assert "X, X_pca, twice" in refusal(path, layer="umap")


def test_published_cells(data, read):
    cells = anndata.read_h5ad(path := data / "cell_lines/cell_lines.h5ad")
    for layer, expected in (None, cells.X), ("X_pca", cells.obsm["X_pca"]):
        block = read(path, layer=layer)
        np.testing.assert_array_equal(block.values, expected)
        assert list(block.ids) == list(cells.obs_names)


def test_fasta(write, read, refusal):
    path = write(gzip.compress(b">a first gene\r\nACg\r\nt\r\n\r\n>b\r\nNA\r\n"), "a.fa.gz")
    block = read(path, CategoricalHMM())
    assert ["".join(symbols) for symbols in block.to_data()] == ["ACGT", "NA"]
    assert list(block.ids) == ["a", "b"]
    assert "--family categorical-hmm" in refusal(path)
