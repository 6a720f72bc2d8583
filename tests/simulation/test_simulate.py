import json

import numpy as np
import pandas as pd
import pytest
from distributed import Client

from dmc_dask import CategoricalHMM, Gaussian, Mixture, Privacy, Reading, simulate
from dmc_dask.errors import DmcError
from dmc_dask.simulation.results import MODELS
from tests.makers import make_case
from tests.simulation.cases import CASES

pytestmark = pytest.mark.slow

QUICK = {"trials": 2, "n_virtual": 1000, "n_init": 2}
CASE = make_case("gaussian-full", 900)
FRAME = pd.DataFrame(CASE.data, columns=list("abcd")).assign(kind=CASE.labels)


def untimed(found):
    return found.trials.query("measure != 'seconds'")


@pytest.mark.parametrize("name", CASES)
def test_sites_of_one_class_each_gain_from_sharing(name):
    family, data, labels = make_case(name, 450)
    means = simulate(data, 3, family, by=labels, label=labels, **QUICK | {"trials": 1}).wide()
    assert tuple(means.index) == MODELS
    assert means.loc["global", "nmi"] > 0.85 > means.loc["best local", "nmi"]
    likelihood = means["log_likelihood"]
    assert likelihood["worst local"] < likelihood["average local"] < likelihood["best local"]
    gain, cost = likelihood["global"] - likelihood[["best local", "pooled"]]
    assert gain > 3 * abs(cost)


def test_the_table_holds_the_spread_of_the_trials():
    found = simulate(FRAME, 3, label="kind", **QUICK | {"trials": 3})
    values = found.trials.query("model == 'global' and measure == 'log_likelihood'")["value"]
    row = found.table.set_index(["model", "measure"]).loc["global", "log_likelihood"]
    assert values.nunique() == 3
    expected = values.mean(), np.std(values, ddof=1), np.median(values), min(values), max(values), 3
    np.testing.assert_allclose(row, expected)
    assert json.loads(json.dumps(found.summary, allow_nan=False))["records"] == 720
    assert found.wide().loc["global", "membership_auc"] < 0.65
    assert found.wide().loc["pooled", "bytes"] == 720 * 4 * 8  # so `kind` was not fitted


def test_scores_are_on_records_that_no_model_saw():
    entropy = 5 * np.log(2 * np.pi * np.e) / 2
    draws = [
        simulate(noise, 8, Gaussian(), sites=2, privacy=Privacy.off(), **QUICK).wide()
        for noise in np.random.default_rng(0).normal(size=(12, 200, 5))
    ]
    means = sum(draws) / len(draws)
    assert (means["log_likelihood"] < -entropy - 0.3).all()
    assert means.loc["global", "log_privacy"] * np.log(2) < entropy - 0.3
    assert means.loc["global", "membership_auc"] > 0.7


def test_a_known_mixture_gives_divergences_that_match_the_likelihoods():
    truth = Mixture(3).fit(CASE.data)
    found = simulate(truth, 3, n_records=1000, held_out=0.9, **QUICK)
    means = found.wide()
    assert (found.summary["records"], found.summary["reference"]) == (1000, "truth")
    assert means.loc["pooled", "nmi"] > 0.99
    np.testing.assert_allclose(means["log_likelihood"] + means["kl"], truth.score(CASE.data), 0.01)
    for measure in "kl", "l1", "squared_l2":
        assert means.loc["pooled", measure] < means.loc["best local", measure]


@pytest.mark.parametrize(
    ("sweep", "options", "model", "measure"),
    [
        ({"n_virtual": [40, 4000]}, {"rounds": 0}, "global", "log_likelihood"),
        ({"local_components": [1, 3]}, {"rounds": 0}, "global", "log_likelihood"),
        ({"skew": [0.01, 100]}, {"partition": "dirichlet"}, "worst local", "nmi_pooled"),
        ({"skew": [1000, 1]}, {"partition": "paper"}, "average local", "log_likelihood"),
        ({"sites": [15, 2]}, {}, "average local", "log_likelihood"),
        ({"rounds": [0, 2]}, {}, "global", "bytes"),
        (
            {"epsilon": [0.5, 50]},
            {"privacy": Privacy(epsilon=1, bounds=(-15, 15))},
            "global",
            "log_likelihood",
        ),
    ],
)
def test_a_sweep_changes_what_it_should_and_not_the_pooled_fit(sweep, options, model, measure):
    means = simulate(CASE.data, 3, Gaussian(), sweep=sweep, **options, **QUICK).wide()
    ((low, high),) = sweep.values()
    assert means.loc[(low, model), measure] < means.loc[(high, model), measure]
    pd.testing.assert_series_equal(
        *(means.loc[v, "pooled"] for v in (low, high)), check_names=False
    )


def test_a_cluster_gives_the_same_result_and_runs_a_task_per_trial():
    expected = simulate(FRAME, 3, label="kind", partition="unequal", **QUICK)
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, **options) as client:
        found = simulate(FRAME, 3, label="kind", partition="unequal", **QUICK)
        assert set(client.cluster.scheduler.task_prefixes) == {"share", "trial"}
    pd.testing.assert_frame_equal(untimed(found), untimed(expected))


def test_a_column_means_the_same_in_a_file_a_frame_and_an_array(tmp_path):
    frame = FRAME.assign(kind=FRAME["kind"].map({0: "x", 1: "y", 2: None}))
    frame.to_csv(tmp_path / "all.csv", index=False)
    expected = simulate(frame[list("abcd")], 3, label=frame["kind"], **QUICK)
    for data in frame, tmp_path / "all.csv":
        found = simulate(data, 3, label="Kind", **QUICK)
        pd.testing.assert_frame_equal(untimed(found), untimed(expected))
    assert expected.wide().loc["global", "nmi"] == pytest.approx(1)


def test_a_long_table_gives_each_sequence_its_class():
    _, sequences, labels = make_case("categorical-hmm", 240)
    rows = [
        (f"s{i}", t, s, labels[i]) for i, own in enumerate(sequences) for t, s in enumerate(own)
    ]
    frame = pd.DataFrame(rows, columns=["who", "when", "symbol", "kind"]).sample(
        frac=1, random_state=0
    )
    reading = Reading(sequence="who", step="when")
    found = simulate(frame, 3, CategoricalHMM(4), label="kind", sites=2, reading=reading, **QUICK)
    assert found.wide().loc["pooled", "nmi"] > 0.85


def test_a_site_gains_nothing_by_lacking_a_column():
    homes, records = np.arange(900) % 3, CASE.data * [1, 1, 1, 1e6]
    records[homes == 0, 3] = np.nan
    found = simulate(records, 3, by=homes, **QUICK)
    assert np.ptp(found.wide()["log_likelihood"]) < 1
    assert "'x3'" in found.summary["notes"][0]


def test_sites_too_small_to_release_are_noted():
    by = np.minimum(np.arange(900) // 5, 2)
    found = simulate(CASE.data, "auto", by=by, rounds=0, **QUICK)
    assert "Up to 2 of the sites" in found.summary["notes"][0]
    assert found.wide().loc["global", "nmi_pooled"] > 0.9
    assert not simulate(CASE.data, 3, by=by, **QUICK).summary["notes"]  # They join the sums.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "kinds"}, "Did you mean 'kind'"),
        ({"label": [1, 2]}, "each of the 900 records"),
        ({"by": "kind", "sites": 3}, "Leave out --sites"),
        ({"by": "kind", "partition": "paper"}, "Leave out --partition"),
        ({"by": [None] + [1] * 899}, "Record 1 has no site"),
        ({"partition": "odd"}, "one of even"),
        ({"skew": 2}, "needs --partition"),
        ({"skew": -1, "partition": "paper"}, "positive"),
        ({"sweep": {"k": [1]}}, "one of n_virtual"),
        ({"sweep": {"sites": [2, 2]}}, "different values"),
        ({"sweep": {"sites": [2, 0]}}, "sites must be"),
        ({"sites": 500, "rounds": 0}, "No site has anything to release"),
        ({"held_out": 1}, "between 0 and 1"),
        ({"held_out": 1e-4}, "too few"),
        ({"trials": 0}, "trials must be"),
        ({"n_records": 10}, "known mixture"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(DmcError, match=message):
        simulate(FRAME, 3, **QUICK | options)
