import runpy
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter

from dmc_dask import Consensus, DistributedMixture, Mixture
from tests.browser import NAMES, SITE
from tests.report.pages import Page, fit, records

EXAMPLES = Path(__file__).parents[2] / "examples"


def shown(value):
    bundle, _ = DisplayFormatter().format(value)
    return Page(bundle["text/html"])


def test_models_releases_and_mixtures_show_their_clusters():
    frame = records(300, 0, columns=NAMES)
    # Only columns that set a cluster apart are shown, so each must do that.
    frame[NAMES[1]] += 9 * (frame[NAMES[0]] < 4.5)
    frame[NAMES[3]] += 9 * frame[NAMES[0]].between(4.5, 20)
    fitted = fit({SITE: frame})
    for value in fitted, fitted.model_, fitted.releases_[0], Mixture(3).fit(frame):
        page = shown(value)
        assert all(name in page.text for name in NAMES) and not page.tags & {"img", "script"}
    assert f"Release of site {SITE}" in shown(fitted.releases_[0]).text
    assert f"{SITE} 300" in shown(fitted).text


def test_a_consensus_shows_its_sizes_and_candidates():
    fitted = Consensus(2).fit(pd.DataFrame(np.repeat([[0, 5], [1, 6]], [30, 10], axis=0)))
    text = shown(fitted).text
    assert "0 30 75%" in text and f"{fitted.method_} (chosen) 1.0000" in text


@pytest.mark.parametrize("kind", [Mixture, DistributedMixture, Consensus])
def test_before_a_fit_the_settings_are_shown(kind):
    assert "random_state" in shown(kind(4)).text


@pytest.mark.slow
def test_the_example_notebook_runs(tmp_path):
    from nbclient import execute

    notebook = nbformat.read(EXAMPLES / "dashboard.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    cells = execute(notebook, cwd=tmp_path, timeout=300).cells
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    html = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert '/dmc"' in html and "records at 4 sites" in html and "(chosen)" in html
    assert (tmp_path / "digits.html").exists()


@pytest.mark.slow
def test_the_cytometry_example_runs(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path(str(EXAMPLES / "cytometry.py"))["agreement"] > 0.6
    assert "121,410 records at 5 sites" in (tmp_path / "cytometry.html").read_text("utf-8")
