import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array, random_array

from dmc_dask import CategoricalHMM, Consensus, Gaussian, Mixed, VonMisesFisher
from dmc_dask.simulation import simulate
from tests.browser import NAMES, SITE, assert_readable, open_page
from tests.report.pages import fit, records, trial

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")]


def odd_names():
    sites = {name: records(300, i, columns=NAMES) for i, name in enumerate([SITE, "w" * 100])}
    return fit(sites, "auto"), [*NAMES, SITE]


def long_names_and_outcomes():
    long = {old: letter * 79 + old[0] for old, letter in [("a", "W"), ("sick", "m"), ("arm", "血")]}
    sites = {"S" * 80 + str(i): trial(400, i).rename(columns=long) for i in range(3)}
    for frame in sites.values():
        frame["q" * 80] = np.where(frame["c"] > 4, "yes", "no")
    options = {"outcomes": [long["sick"], "days:died"], "treatment": long["arm"]}
    fitted = fit(sites, family=Mixed(categorical=["q" * 80]), **options)
    return fitted, [*sites, *long.values(), "q" * 80 + " = yes", "q" * 80 + " = no", "at risk"]


def close_values_as_estimates():
    rng, depression = np.random.default_rng(0), "ST depression (0 = none)"
    values = [7.38, 0.2] + (np.arange(1200)[:, None] % 2 + rng.normal(0, 0.01, (1200, 2))) * 0.04
    frame = pd.DataFrame(values, columns=["pH", depression])
    fitted = fit({"a": frame[:600], "b": frame[600:]}, 2, rounds=0)
    return fitted, ["7.38", "7.42", depression, "Estimated share", "held up under resampling"]


def sequences():
    rng = np.random.default_rng(0)
    courses = [list(rng.choice(NAMES[i % 2 :][:3], 9)) for i in range(450)]
    sites = {name: courses[i::3] for i, name in enumerate("abc")}
    return fit(sites, 2, family=CategoricalHMM(2), n_virtual=300), ["States over time", *NAMES]


def hundred_sites_and_clusters():
    rng = np.random.default_rng(0)
    centres = 20 * rng.normal(size=(100, 4))
    sites = {
        f"site {i}": centres[rng.choice(100, 5).repeat(60)] + rng.normal(size=(300, 4))
        for i in range(100)
    }
    return fit(sites, 100, family=Gaussian("diag"), n_virtual=0, rounds=0), ["at 100 sites"]


def many_terms():
    topics = random_array((4, 20_000), density=0.01, rng=0).toarray()
    rng = np.random.default_rng(0)
    sites = {name: csr_array(rng.poisson(topics[rng.integers(4, size=300)])) for name in "ab"}
    return fit(sites, 4, family=VonMisesFisher(), n_virtual="auto"), ["4 clusters", "Its words"]


def consensus():
    labelings = pd.DataFrame(np.tile(np.arange(500)[:, None] % 100, 4), columns=NAMES)
    return Consensus(100).fit(labelings), NAMES


def simulation():
    return simulate(records(900, 0), 3, trials=2, n_virtual=1000), ["Privacy against quality"]


def sweep():
    found = simulate(records(900, 0), 3, trials=2, sweep={"n_virtual": [0, 100, "auto"]})
    return found, ["With n_virtual"]


RUNS = [odd_names, long_names_and_outcomes, sequences, hundred_sites_and_clusters, many_terms]


@pytest.mark.parametrize("make", [*RUNS, close_values_as_estimates, consensus, simulation, sweep])
def test_the_page_opens_offline_and_is_readable_on_a_phone_and_on_paper(make, tmp_path):
    fitted, words = make()
    fitted.report(path := tmp_path / "report.html")
    assert path.stat().st_size < (4_000_000 if make is many_terms else 1_500_000)
    with open_page(path.as_uri()) as page:
        page.goto(path.as_uri())
        text = page.inner_text("body")
        assert [word for word in words if word not in text] == []
        assert page.locator("img, script").count() == 0
        assert page.evaluate("document.documentElement.scrollHeight") < 15_000
        assert_readable(page)


def test_a4_has_the_folded_rows_and_no_heading_at_the_foot_of_a_page(tmp_path):
    from pypdf import PdfReader

    sites = {f"clinic{i:02}": trial(200, i) for i in range(30)}
    fit(sites, outcomes=["sick", "days:died"], treatment="arm").report(path := tmp_path / "a.html")
    with open_page(path.as_uri()) as page:
        page.goto(path.as_uri())
        assert "clinic29" not in page.inner_text("#sent")
        openers = page.locator("h2, h3, h2 + .help, h3 + .help").all_inner_texts()
        page.pdf(path=tmp_path / "a.pdf", format="A4")
    sheets = [
        "".join(sheet.extract_text().split()) for sheet in PdfReader(tmp_path / "a.pdf").pages
    ]
    sent = "".join(sheets).split("Whateachsitesent")[1]
    assert all(name in sent for name in sites) and len(sheets) > 4
    endings = tuple("".join(text.split()) for text in openers if len(text) > 4)
    assert not any(sheet.endswith(endings) for sheet in sheets)


def test_any_column_of_a_wide_table_can_be_looked_up(tmp_path):
    rng, names = np.random.default_rng(0), [f"gene{i}" for i in range(400)]
    centres = 3 * rng.normal(size=(2, 400))
    sites = {
        s: pd.DataFrame(centres[np.arange(200) % 2] + rng.normal(size=(200, 400)), columns=names)
        for s in "abc"
    }
    fitted = fit(sites, 2, family=Gaussian("diag"))
    fitted.report(path := tmp_path / "report.html")
    with open_page(path.as_uri()) as page:
        page.goto(path.as_uri())
        page.get_by_text("gene375 \N{EN DASH} gene399").click()
        cells = page.locator(".index tr", has_text="gene388").locator("td").all_inner_texts()
        assert sorted(map(float, cells[2:])) == pytest.approx(sorted(centres[:, 388]), abs=0.3)
        assert_readable(page)
