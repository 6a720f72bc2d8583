import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError

from dmc_dask import DistributedMixture, DmcError, Gaussian, Mixed, Privacy
from dmc_dask.report.component_map import component_map
from dmc_dask.report.disagreement import _median_of_others, disagreements, own_clusters
from dmc_dask.report.run import run_report
from tests.browser import NAMES, SITE
from tests.makers import MAKERS, make_case, split
from tests.report.pages import Page, as_run, fit, records, report_of

SECTIONS = {"profiles", "map", "by-site", "disagreement", "sent", "convergence", "privacy"}


@pytest.fixture(scope="module")
def fitted():
    return fit({"north": records(500, 0), "south": records(300, 1), "east": records(400, 2)})


def test_the_answer_comes_first_and_the_figures_are_the_summary_s(fitted, tmp_path):
    page = report_of(fitted, tmp_path)
    assert page.text.startswith("3 clusters in 1,200 records at 3 sites")
    assert page.ids >= SECTIONS and "choice-of-k" not in page.ids
    for name, site in fitted.summary_["sites"].items():
        sent = f"{site['bytes_sent'] / 1000:.3g} kB"
        assert f"{name} {site['records']} {site['components']} {sent} groups of 11+" in page.text
    assert " covariance matrix" in page.text.partition("The clusters")[0]
    assert "disagrees" not in page.text and "gate was off" not in page.text


def test_a_report_needs_a_fit_and_replaces_nothing_unasked(fitted, tmp_path):
    with pytest.raises(NotFittedError):
        DistributedMixture().report(tmp_path / "a.html")
    (tmp_path / "a.html").write_text("mine")
    with pytest.raises(DmcError, match="already exists"):
        fitted.report(tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text() == "mine"


def test_the_choice_of_k_is_shown_where_it_was_made(tmp_path):
    page = report_of(fit({"a": records(400, 0), "b": records(400, 1)}, "auto"), tmp_path)
    assert "choice-of-k" in page.ids and "chosen (3, 0)" in page.text


def test_one_site_and_one_cluster_without_the_gate(tmp_path):
    page = report_of(fit({"a": records(100, 0)}, 1, privacy=Privacy.off()), tmp_path)
    assert "1 cluster in 100 records at 1 site" in page.text
    assert "The privacy gate was off at a" in page.text and "disagreement" not in page.ids


def test_differential_privacy_is_named(tmp_path):
    pytest.importorskip("opendp")
    privacy = Privacy(epsilon=2, bounds=(-5, 45))
    page = report_of(fit({"a": records(3000, 0), "b": records(3000, 1)}, privacy=privacy), tmp_path)
    assert "ε = 2" in page.text and "groups of" not in page.text
    assert re.match(r"3 clusters in about [\d,]+ ", page.text)
    assert "We clustered about " in page.text and "With an epsilon of 2, every count" in page.text


def test_names_stay_text(tmp_path):
    sites = {name: records(300, i, columns=NAMES) for i, name in enumerate([SITE, "b"])}
    page = report_of(fit(sites), tmp_path)
    assert all(name in page.text for name in [*NAMES, SITE])
    assert not page.tags & {"script", "img"}


def test_sites_may_lack_columns_or_their_names(tmp_path):
    sites = {"a": records(300, 0), "b": records(300, 1).drop(columns="d")}
    with pytest.warns(match="'d' is absent"):
        fitted = fit(sites | {"c": records(300, 2).to_numpy()})
    assert "Column 'd' is absent or too sparse at b" in report_of(fitted, tmp_path).text


@pytest.mark.parametrize("name", MAKERS)
def test_every_family_is_mapped_with_components_beside_their_clusters(name):
    case = make_case(name, n=450)
    fitted = fit(dict(zip("ab", split(case, 2), strict=True)), family=case.family, n_virtual=600)
    drawn = component_map(fitted.model_, fitted.releases_)
    centres, dots = (np.array([d[:2] for d in each]) for each in (drawn.clusters, drawn.local))
    nearest = np.linalg.norm(dots[:, None] - centres, axis=2).argmin(axis=1)
    own = [dot.cluster for dot in drawn.local]
    assert set(own) == {0, 1, 2}
    assert np.average(nearest == own, weights=[dot.share for dot in drawn.local]) > 0.9
    assert (dots > 0).all() and (dots < [drawn.width, drawn.height]).all()
    assert not re.search(r"\b(nan|inf)\b", run_report(as_run(fitted)))


def test_the_map_keeps_the_order_of_the_distances(fitted):
    drawn = np.array([d[:2] for d in component_map(fitted.model_, fitted.releases_).clusters])
    pairs = [(0, 1), (0, 2), (1, 2)]
    real, shown = (
        np.argsort([np.linalg.norm(points[i] - points[j]) for i, j in pairs])
        for points in (fitted.means_, drawn)
    )
    assert real.tolist() == shown.tolist()


@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
@pytest.mark.parametrize("change", [lambda x: x + 4, lambda x: x * 10 + 9], ids=["shift", "units"])
def test_a_site_with_other_measurements_stands_out_in_that_column(change, tmp_path):
    sites, ratios = {f"s{i}": records(600, i) for i in range(5)}, []
    for seed in range(9, 13):
        odd = records(600, seed)
        sites["odd"] = odd.assign(d=change(odd["d"]))
        fitted = fit(sites, family=Gaussian(), allow_difference=["d"])
        assert [each.site for each in disagreements(as_run(fitted)) if each.stands_out] == ["odd"]
        text = report_of(fitted, tmp_path).text
        assert "Site odd disagrees with the rest, most of all in d" in text
        own = float(re.search(r"in brackets\): d ↑\s(\S+)", text)[1])
        ratios.append(own / sites["odd"]["d"].mean())
    assert np.mean(ratios) == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_a_site_does_not_stand_out_for_being_small(seed):
    sites = {f"s{i}": records(4000, i) for i in range(3)} | {"small": records(60, 10 + seed)}
    assert not any(each.stands_out for each in disagreements(as_run(fit(sites))))


@pytest.mark.parametrize("shares", [[1, 0, 0], None], ids=["levels", "clusters"])
def test_a_site_does_not_stand_out_for_what_it_is_too_small_to_release(shares):
    rng, sizes = np.random.default_rng(0), {"a": 900, "b": 900, "c": 900, "small": 30}
    levels = {name: rng.choice(list("uvwxyz"), (n, 3)) for name, n in sizes.items()}
    sites = {
        name: records(n, i, shares).join(pd.DataFrame(levels[name], columns=list("pqr")))
        for i, (name, n) in enumerate(sizes.items())
    }
    run = as_run(fit(sites, 1 if shares else 3, family=Mixed(list("pqr"))))
    assert len(run.releases[-1].model.schema.levels["p"]) < 6
    assert not any(each.stands_out for each in disagreements(run))


def test_a_cluster_of_one_site_is_named_and_counts_as_another_mix():
    sites = {f"s{i}": records(600, i, [0.5, 0.5, 0]) for i in range(2)}
    run = as_run(fit(sites | {"own": records(600, 2, [0.2, 0.2, 0.6])}))
    assert own_clusters(run) == {"own": [2]}
    expected = 0.4 * np.log(0.2 / 0.4) + 0.6 * np.log(0.6 / 0.2)
    assert disagreements(run)[0].mix == pytest.approx(expected, abs=0.08)


@pytest.mark.parametrize("n", range(2, 8))
def test_median_of_others(n):
    values = np.random.default_rng(n).integers(5, size=n).astype(float)
    expected = [np.median(np.delete(values, i)) for i in range(n)]
    assert _median_of_others(values).tolist() == expected


def test_the_page_stops_growing_with_the_sites():
    fitted = fit({"a": records(300, 0)}, privacy=Privacy.off())  # else copies would be refused

    def report(n_sites):
        run, first = as_run(fitted), fitted.releases_[0]
        releases = [replace(first, site=f"site {i:04}") for i in range(n_sites)]
        sites = {release.site: run.summary["sites"][first.site] for release in releases}
        rows = pd.concat(run.tables["sites"].assign(site=name) for name in sites)
        tables, summary = run.tables | {"sites": rows}, run.summary | {"sites": sites}
        return run_report(replace(run, releases=releases, summary=summary, tables=tables))

    many, more = report(1000), report(3000)
    assert len(more) < 1.01 * len(many) < 500_000
    assert "And 800 more" in Page(many).text
