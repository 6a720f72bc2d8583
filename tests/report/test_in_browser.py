import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array, random_array

from dmc_dask import Consensus, Gaussian, VonMisesFisher
from dmc_dask.simulation import simulate
from tests.browser import NAMES, SITE, open_page
from tests.report.pages import fit, records

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")]


def odd_names():
    sites = {name: records(300, i, columns=NAMES) for i, name in enumerate([SITE, "w" * 100])}
    return fit(sites, "auto"), [*NAMES, SITE]


def hundred_sites_and_clusters():
    rng = np.random.default_rng(0)
    centres = 20 * rng.normal(size=(100, 4))
    sites = {
        f"site {i}": centres[rng.choice(100, 5).repeat(60)] + rng.normal(size=(300, 4))
        for i in range(100)
    }
    return fit(sites, 100, family=Gaussian("diag"), n_virtual=0), ["at 100 sites", "site 99"]


def many_terms():
    topics = random_array((4, 20_000), density=0.01, rng=0).toarray()
    rng = np.random.default_rng(0)
    sites = {name: csr_array(rng.poisson(topics[rng.integers(4, size=300)])) for name in "ab"}
    return fit(sites, 4, family=VonMisesFisher(), n_virtual="auto"), ["4 clusters"]


def consensus():
    labelings = pd.DataFrame(np.tile(np.arange(500)[:, None] % 100, 4), columns=NAMES)
    return Consensus(100).fit(labelings), NAMES


def simulation():
    return simulate(records(900, 0), 3, trials=2, n_virtual=1000), ["Privacy against quality"]


def sweep():
    found = simulate(records(900, 0), 3, trials=2, sweep={"n_virtual": [0, 100, "auto"]})
    return found, ["With n_virtual"]


@pytest.mark.parametrize(
    "make", [odd_names, hundred_sites_and_clusters, many_terms, consensus, simulation, sweep]
)
def test_the_page_opens_offline_and_fits_the_window(make, tmp_path):
    fitted, words = make()
    fitted.report(path := tmp_path / "report.html")
    assert path.stat().st_size < 1_000_000
    with open_page(path.as_uri()) as page:
        page.goto(path.as_uri())
        text = page.inner_text("body")
        assert all(word in text for word in words)
        assert page.locator("img, script").count() == 0
        assert page.evaluate("document.documentElement.scrollHeight") < 8000
        for width in 1100, 400:
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
