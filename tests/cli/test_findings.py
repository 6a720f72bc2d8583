import json
import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from dmc_dask import DmcError
from dmc_dask.cli import app
from tests.studies import serving, write_study
from tests.trials import COLUMNS, DEATHS, dealt, trial

FILES = ["north.csv", "south.csv", "east.csv"]
HEADINGS = {
    "clusters": "column, level, cluster, n, missing, mean, sd, q1, median, q3, share",
    "outcomes": "outcome, level, cluster, estimate, low, high",
    "sites": "site, cluster, share",
    "fit": "k, log_likelihood, parameters, aic, bic, sabic, icl, entropy, smallest",
}


def dmc(*words):
    result = CliRunner().invoke(app, list(words), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def write(frame):
    for name, own in zip(FILES, dealt(frame, 3), strict=True):
        own.to_csv(name, index=False)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_run_has_its_tables_and_describe_makes_them_again():
    frame = trial(1500, 8)[0].rename(columns={"a": "=SUM(b)"})
    write(frame.replace({"drug": "@drug"}))
    options = ["--outcome", "died,stay,days:event", "--treatment", "arm"]
    dmc("fit", *FILES, "-k", "3", *options, "-o", "run")
    said = dmc("describe", "run", *FILES, *options, "-o", "again")
    assert said.count("replicates well") == 3
    for folder in "run", "again":
        found = {path.stem: pd.read_csv(path) for path in Path(folder, "tables").iterdir()}
        for name, headings in HEADINGS.items():
            assert set(headings.split(", ")) <= set(found[name])
        assert set(found["clusters"]["column"]) == {"'=SUM(b)", "b", "c"}
        assert set(found["survival"]["treatment"].dropna()) == {"'@drug", "placebo"}
        deaths = found["outcomes"].query("outcome == 'died' and level == 1 and treatment.isna()")
        np.testing.assert_allclose(np.sort(deaths["estimate"]), DEATHS, atol=0.07)
        summary = json.loads(Path(folder, "summary.json").read_text())
        assert summary["findings"]["source"] == "records"
    with pytest.raises(DmcError, match="will not replace"):
        dmc("describe", "run", *FILES, "-o", "again/tables", "--force")


def test_a_study_gives_the_outcomes_and_the_treatment():
    write(trial(1500, 8)[0].assign(died=lambda f: f["died"].mask(f.index % 10 == 0, 9)))
    numbers = "".join(f'{name} = {{ type = "number", range = [-10, 20] }}\n' for name in COLUMNS)
    Path("s.toml").write_text(
        f'name = "s"\ntreatment = "arm"\n[columns]\n{numbers}[outcomes]\n'
        'died = { type = "category", levels = [0, 1], missing = [9] }\n'
        'days = { type = "time", range = [0, 600], event = "event", until = 200 }\n'
        'event = { type = "category", levels = [0, 1] }\n'
        'arm = { type = "category", levels = ["placebo", "drug"] }\n'
    )
    dmc("fit", *FILES, "-k", "3", "--study", "s.toml", "-o", "run")
    effects = pd.read_csv("run/tables/effects.csv")
    assert set(effects["reference"]) == {"placebo"} and set(effects["outcome"]) >= {"died", "days"}
    assert pd.read_csv("run/tables/outcomes.csv").query("outcome == 'died'")["n"][
        :3
    ].sum() == pytest.approx(1350, abs=30)
    with pytest.raises(DmcError, match="no outcome 'stay'"):
        dmc("fit", *FILES, "-k", "3", "--study", "s.toml", "--outcome", "stay", "-o", "other")


def test_check_sets_the_sites_side_by_side_and_fails_on_a_mismatch():
    frame = trial(1500)[0][["a", "b", "arm"]].assign(weight=lambda f: 70 + 4 * f["a"] + 5 * f["b"])
    write(frame)
    said = dmc("check", *FILES, "-o", "check.csv")
    assert "No mismatch" in said and "placebo: " in said and said.count("south") == 4
    assert set(pd.read_csv("check.csv")["site"]) == {"north", "south", "east"}
    pd.read_csv("south.csv").eval("weight = weight * 2.2").to_csv("south.csv", index=False)
    with pytest.raises(DmcError, match="'weight' may be in other units at site 'south'"):
        dmc("check", *FILES)
    assert "No mismatch" in dmc("check", *FILES, "--allow-difference", "weight")


@pytest.mark.skipif("DMC_DATA" not in os.environ, reason="needs DMC_DATA")
def test_check_finds_the_cholesterol_of_zero_in_zurich():
    frame = pd.read_csv(Path(os.environ["DMC_DATA"], "heart_disease/heart_disease.csv"))
    for name, own in frame.groupby("site"):
        own.drop(columns=["site", "label"]).to_csv(f"{name}.csv", index=False)
    hospitals = [f"{name}.csv" for name in frame["site"].unique()]
    with pytest.raises(
        DmcError, match=r"'chol' is 0 for (9.|100)% of the people at site 'switzerland'"
    ):
        dmc("check", *hospitals)
    assert "No mismatch" in dmc("check", *hospitals, "--missing", "chol=0")


@pytest.mark.slow
def test_check_fit_and_describe_go_through_a_mailbox_by_hand(tmp_path):
    write_study(tmp_path, sizes := {"north": 300, "south": 300, "east": 5})

    def by_hand(*words):
        mailed = ("--study", "study.toml", "--home", "hub", "--mailbox", "mail", "--once")
        for trips in range(20):
            if "Waiting for" not in (said := dmc(*words, *mailed)):
                return trips, said
            for site in sizes:
                dmc(*serving(site), "--once")

    trips, said = by_hand("check")
    assert trips == 1 and "No mismatch was found among 2 sites" in said
    assert by_hand("fit", "-k", "2", "--rounds", "3", "-o", "run")[0] == 5
    assert by_hand("describe", "run", "--rounds", "0", "-o", "again")[0] == 2
    for folder in "run", "again":
        deaths = pd.read_csv(f"{folder}/tables/outcomes.csv").query("level == 1")["estimate"]
        np.testing.assert_allclose(np.sort(deaths), [0.1, 0.6], atol=0.08)
    large, tiny = (" ".join(dmc("audit", home).split()) for home in ("north", "east"))
    for said, summarised in (large, True), (tiny, False):
        assert re.search(r"In secure sums: [^.]*died", said) and "with the fingerprint" in said
        assert bool(re.search(r"unmasked, of: [^.]*died", said)) == summarised
    assert "release (1)" in large and "release (" not in tiny


@pytest.mark.parametrize("rounds", ["auto", "0"])
def test_under_an_epsilon_the_tables_claim_no_more_than_is_known(rounds):
    write(trial(3000, 8)[0][COLUMNS].clip(0, 6))
    private = "--epsilon", "4", "--bounds", "0:6", "--rounds", rounds
    said = dmc("fit", *FILES, "-k", "2", *private, "-o", "run")
    assert "from about " in said and "an epsilon of 4" in said
    assert ("3 sites joined only the sums" in said) == (rounds == "auto") != ("Sent" in said)
    clusters, sizes = (pd.read_csv(f"run/tables/{name}.csv") for name in ("clusters", "sizes"))
    assert clusters["se"].isna().all() and sizes["se"].isna().all()
    assert clusters[["mean", "q1", "median", "q3"]].stack().between(0, 6).all()


def test_check_says_that_quartiles_leave_out_a_spike():
    frame = trial(900)[0][["a", "b"]] + 50
    write(frame.assign(a=frame["a"].mask(frame.index % 4 == 0, 0)))
    assert "the quartiles of a leave out" in dmc("check", *FILES)


@pytest.mark.parametrize("options", [("--study", "s.toml"), ("--outcome", "early")])
def test_an_outcome_that_one_site_spells_otherwise_stops_the_check_and_the_fit(options):
    frame = trial(750)[0][COLUMNS].assign(early=lambda f: np.where(f.index % 8, "No", "Yes"))
    write(frame)
    numbers = "".join(f'{name} = {{ type = "number", range = [-10, 20] }}\n' for name in COLUMNS)
    early = 'early = { type = "category", levels = ["No", "Yes"] }'
    Path("s.toml").write_text(f'name = "s"\n[columns]\n{numbers}[outcomes]\n{early}\n')
    assert "No mismatch" in dmc("check", *FILES, *options)
    pd.read_csv("south.csv").replace("Yes", "Y").to_csv("south.csv", index=False)
    for command in ["check"], ["fit", "-k", "2", "-o", "run"]:
        with pytest.raises(DmcError, match=r"'early'.* at site 'south'"):
            dmc(*command, *FILES, *options)


def test_a_few_gaps_do_not_read_as_none_and_noisy_counts_say_so():
    write(trial(450, 8)[0][COLUMNS].assign(a=lambda f: f["a"].mask(f.index < 3)))
    assert "few or none" in dmc("check", *FILES, "-o", "check.csv")
    said = dmc("fit", *FILES, "-k", "3", "-o", "run")
    assert "Stability is below" not in said and "mostly at one site" not in said
    for table in "check.csv", "run/tables/clusters.csv":
        assert not (pd.read_csv(table)["missing"] == 0).any()
    dmc("describe", "run", *FILES, "--rounds", "0", "-o", "again")
    assert "3 clusters in about " in Path("again/report.html").read_text()


@pytest.mark.slow
def test_clusters_that_are_the_sites_or_are_unstable_get_a_note():
    frame, truth = trial(600, 8)
    for j, name in enumerate(FILES):
        frame.loc[truth == j, COLUMNS].to_csv(name, index=False)
    assert "mostly at one site" in dmc("fit", *FILES, "-k", "3", "-o", "run")
    write(trial(600, 0)[0][COLUMNS])
    assert "Stability is below 0.6" in dmc("fit", *FILES, "-k", "4", "-o", "noise")
