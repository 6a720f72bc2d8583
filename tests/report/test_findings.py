"""The sections that are drawn from the tables, against the pooled records."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from dmc_dask import CategoricalHMM, GaussianHMM, Privacy, Site
from dmc_dask import DistributedMixture as Distributed
from dmc_dask.cli.results import show_run
from dmc_dask.report.methods import methods
from dmc_dask.report.profiles import Profile
from dmc_dask.report.run import pages_of, run_report
from dmc_dask.report.sequences import mean_figures
from tests.browser import NAMES
from tests.report.pages import Page, as_run, fit, records, report_of, trial


@pytest.fixture(scope="module")
def exact():
    """A trial without protection, and its pooled records with their labels."""
    sites = {name: trial(500, seed) for seed, name in enumerate("abc")}
    options = {"outcomes": ["sick", "days:died"], "treatment": "arm", "privacy": Privacy.off()}
    fitted, pooled = fit(sites, **options), pd.concat(sites, names=["site", "row"]).reset_index()
    return fitted, pooled.assign(cluster=fitted.predict(pooled[list("abcd")]))


def shapes(figure, tag):
    return ElementTree.fromstring(figure.__html__()).findall(f".//{{*}}{tag}")


def points(shape):
    return np.array([pair.split(",") for pair in shape.get("points").split()], float)


def test_every_column_outcome_and_site_has_the_pooled_figures(exact, tmp_path):
    fitted, pooled = exact
    text, by_cluster = report_of(fitted, tmp_path).text, pooled.groupby("cluster")
    row = re.search(
        r" b \S+ (\S+) \((\S+)\) .*? (\S+) \((\S+)\) .*? (\S+) \((\S+)\) ",
        text.split("Every column")[1],
    )
    shown = np.array(row.groups(), float).reshape(3, 2)
    assert shown == pytest.approx(by_cluster["b"].agg(["mean", "std"]).to_numpy(), abs=0.006)
    for share in by_cluster["sick"].mean():
        assert f"{share:.1%}" in text.split("Outcomes by cluster")[1]
    counts = pd.crosstab(pooled["site"], pooled["cluster"]).loc["b"]
    assert "b " + " ".join(f"{n / 500:.0%} ({n})" for n in counts) in text
    lowest = by_cluster["sick"].mean()
    assert f"ranges from {lowest.min():.1%} in cluster {lowest.idxmin()}" in text
    assert "≈" not in text and "model's estimates" not in text


def test_the_profile_is_in_deviations_and_its_marks_lie_in_their_order(exact):
    fitted, pooled = exact
    profile, values = pages_of(as_run(fitted)).profile, pooled[list("abcd")]
    expected = ((values.groupby(pooled["cluster"]).mean() - values.mean()) / values.std()).T
    assert profile.scores == pytest.approx(expected.to_numpy(), abs=0.01)
    (figure,) = profile.figures()
    across = [float(mark.get("cx")) for mark in shapes(figure, "circle")]
    assert np.corrcoef(across, expected.to_numpy()[:, ::-1].ravel())[0, 1] > 0.9999


def test_a_survival_figure_has_the_curves_and_those_at_risk(exact):
    fitted, pooled = exact
    figure, table = pages_of(as_run(fitted)).outcomes[1].figures[0], fitted.tables_["survival"]
    curves = [line for line in shapes(figure, "polyline") if line.get("stroke-width") == "2"]
    assert len(curves) == len(shapes(figure, "polygon")) == 3
    words = [span.text for span in shapes(figure, "tspan")]
    for j, curve in enumerate(curves):
        own = table[(table["cluster"] == j) & (table["treatment"] == "")].dropna(subset="estimate")
        drawn = np.array(
            [figure.at(*pair) for pair in zip(own["time"], own["estimate"], strict=True)]
        )
        assert points(curve)[::2] == pytest.approx(drawn, abs=0.06)
        assert (np.diff(points(curve), axis=0).prod(axis=1) == 0).all()  # It goes in steps.
        assert str((pooled["cluster"] == j).sum()) in words


@pytest.mark.slow
def test_figures_are_saved_as_svg_with_names_as_text(tmp_path):
    frames = (
        trial(400, seed).rename(
            columns=dict(zip("abc", NAMES[:3], strict=True)) | {"sick": NAMES[3]}
        )
        for seed in range(3)
    )
    sites = dict(
        zip("abc", (frame.drop(columns=["days", "died", "arm"]) for frame in frames), strict=True)
    )
    fit(sites, outcomes=[NAMES[3]]).report(tmp_path / "report.html", figures=tmp_path / "figures")
    files = {path.stem: path.read_text("utf-8") for path in (tmp_path / "figures").iterdir()}
    assert files.keys() >= {"profile", "outcome1", "rounds"}
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count("<svg") == len(files) and all(text.strip() in page for text in files.values())
    roots = [ElementTree.fromstring(text) for text in files.values()]
    assert all(
        name in "".join(word for root in roots for word in root.itertext()) for name in NAMES
    )
    assert not Page(page).tags & {"script", "img"}


def test_estimates_are_called_estimates_and_a_weight_changes_no_size(tmp_path):
    shares = [[0.8, 0.1, 0.1], [0.1, 0.8, 0.1]]
    sites = [
        Site("big", records(2000, 0, shares[0]), weight=1),
        Site("small", records(300, 1, shares[1]), weight=9),
    ]
    fitted = Distributed(3, rounds=0, n_init=2, n_virtual=2000).fit(sites)
    text = report_of(fitted, tmp_path).text
    assert "are the model's estimates, not counts" in text and "From the records" not in text
    assert re.search(r"big ≈[\d.]+% ≈", text) and "The sites had chosen weights" in text
    largest = int(re.search(r"largest cluster holds an estimated (\d+)%", text)[1])
    sizes, biggest = fitted.tables_["sizes"], fitted.predict(records(9, 0, [1, 0, 0]))[0]
    assert abs(largest - 71) <= 4 and sizes["share"].idxmax() == biggest


def test_a_withheld_outcome_has_a_legend(tmp_path, capsys):
    sites = {name: records(300, i) for i, name in enumerate("abc")}
    sites = {name: own.assign(sick=(own["a"] > 25) * 1) for name, own in sites.items()}
    show_run(as_run(fitted := fit(sites, outcomes=["sick"])))
    assert fitted.tables_["outcomes"]["estimate"].isna().any()
    for text in capsys.readouterr().out, report_of(fitted, tmp_path).text:
        assert "A dash stands for a withheld figure" in text


def test_the_methods_say_what_this_run_did(exact):
    sites = {name: records(300, seed) for seed, name in enumerate("abc")}
    default, single = (
        methods(as_run(fit(sites, k, rounds=r))) for k, r in [("auto", "auto"), (3, 0)]
    )
    assert "900 records from 3 sites on 4 columns (a, b, c and d)" in default
    assert "3, was chosen from the data" in default and "set to 3" in single
    assert "Bayesian information criterion" in default and "criterion" not in single
    assert ": " not in default and "standard deviation was 2.3" in default  # whole sentences
    assert "noise was added to the totals" in default and "totals" not in single
    assert "masked" not in default and "Outcomes" not in default  # The caller held these records.
    unprotected = methods(as_run(exact[0]))
    assert "no protection" in unprotected and "noise" not in unprotected and "Bolck" in unprotected
    run = as_run(exact[0])
    remote = run.summary | {"rounds": run.summary["rounds"] | {"masked": True, "settled": False}}
    assert re.search("had not settled.* masked", methods(replace(run, summary=remote)))


@pytest.mark.slow
def test_sites_too_small_to_release_get_a_report(tmp_path):
    fitted = fit({f"s{i}": records(9, i) for i in range(40)}, 2)
    text = report_of(fitted, tmp_path).text
    assert text.startswith("2 clusters in 360 records at 40 sites")
    assert "No site released a model" in text and "sums only" in text


def test_any_of_20000_columns_can_be_looked_up():
    rng, d = np.random.default_rng(0), 20_000
    means = rng.normal(0, 0.1, (d, 3))
    means[[17, 19_999], [2, 0]] = 5, -4
    table = pd.DataFrame(
        {"column": np.repeat([f"gene{i}" for i in range(d)], 3), "cluster": [0, 1, 2] * d}
    )
    table = table.assign(level="", mean=means.ravel(), sd=1, overall=0, overall_sd=1)
    others = dict.fromkeys(["n", "missing", "q1", "median", "q3", "share"], np.nan)
    profile = Profile.of_table(table.assign(**others), 3)
    named, overview = profile.figures()
    assert {"gene17", "gene19999"} <= {span.text for span in shapes(named, "tspan")}
    assert len(named.__html__() + overview.__html__()) < 60_000
    rows = [row for page in profile.index(d, 200) for row in page]
    assert [row.name for row in rows] == [f"gene{i}" for i in range(d)]
    shown = np.array([[float(cell.text) for cell in row.cells[1:]] for row in rows])
    assert shown == pytest.approx(means, abs=0.006)


@pytest.mark.slow
def test_sequence_clusters_show_their_states_over_time():
    rng = np.random.default_rng(0)

    def course(first, then):
        return [first] * (switch := rng.integers(4, 9)) + [then] * (12 - switch)

    kinds = [("school", "work"), ("work", "home")]
    sites = {name: [course(*kinds[i % 3 == 0]) for i in range(150)] for name in "abc"}
    run = as_run(fit(sites, 2, family=CategoricalHMM(3), privacy=Privacy.off(), n_virtual=300))
    assert "States over time" in run_report(run)
    for figure, (first, then) in zip(pages_of(run).state_figures(), kinds, strict=True):
        heights = {}
        for band in shapes(figure, "polygon"):
            low, high = np.split(points(band)[:, 1], 2)
            heights[band[0].text] = (low - high[::-1]) / 130
        assert heights[first][0] == heights[then][-1] == pytest.approx(1, abs=0.01)
        assert heights[first][-1] == heights[then][0] == pytest.approx(0, abs=0.01)


@pytest.mark.slow
def test_the_means_over_time_are_those_of_the_model_s_sequences():
    rng, ramp = np.random.default_rng(0), (np.arange(7) > 2)[:, None] * 6.0
    sites = {s: [ramp * (-1) ** i + rng.normal(size=(7, 1)) for i in range(80)] for s in "ab"}
    fitted = fit(sites, 2, family=GaussianHMM(2), n_virtual=300, rounds=0)
    (figure,), (drawn, labels) = mean_figures(fitted.model_), fitted.sample(4000)
    curves = [line for line in shapes(figure, "polyline") if line.get("stroke-width") == "2"]
    for j, curve in enumerate(curves):
        means = np.mean(
            [
                own[:5, 0]
                for own, label in zip(drawn, labels, strict=True)
                if label == j and len(own) > 4
            ],
            axis=0,
        )
        assert points(curve)[:5, 1] == pytest.approx([figure.at(0, y)[1] for y in means], abs=4)
    assert len(curves) == 2
