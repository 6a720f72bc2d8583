import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from stepmix.stepmix import StepMix

from dmc_dask import (
    CategoricalHMM,
    DistributedMixture,
    Gaussian,
    GaussianHMM,
    Mixed,
    Mixture,
    Privacy,
    Reading,
    VonMisesFisher,
    describe,
)
from tests.trials import COLUMNS, dealt, tables, trial, true_model

OFF = Privacy.off()


def patients(n, seed):
    """With a skewed column, gaps, a flag and a category."""
    frame, truth = trial(n, 6, seed)
    rng = np.random.default_rng(seed + 1)
    return frame[COLUMNS].assign(
        b=frame["b"].mask(rng.random(n) < 0.15),
        bili=np.exp(rng.normal(truth / 2, 0.5)),
        smokes=(rng.random(n) < 0.3 + 0.2 * truth) * 1,
        ward=np.where(rng.random(n) < 0.3 + 0.15 * truth, "icu", "general"),
    )


@pytest.fixture(scope="module")
def model():
    return Mixture(3, Mixed(["ward"], "diag")).fit(patients(3000, 99)).model_


def test_without_protection_the_clusters_table_is_that_of_pandas(model):
    frame = patients(1500, 0)
    found = tables(model, dealt(frame), privacy=OFF)
    groups = frame.groupby(model.predict(frame))
    for name in "a", "b", "bili", "smokes":
        rows, own = found["clusters"].query("column == @name"), groups[name]
        expected = [own.count(), own.size() - own.count(), own.mean(), own.std(), own.sem()]
        np.testing.assert_allclose(rows[["n", "missing", "mean", "sd", "se"]].T, expected, 1e-5)
        np.testing.assert_allclose(rows["overall"], frame[name].mean(), 1e-5)
        for heading, share in ("q1", 0.25), ("median", 0.5), ("q3", 0.75):
            assert (
                np.abs(rows[heading] - own.quantile(share, "lower").values) < 0.06 * rows["sd"]
            ).all()
    icu = found["clusters"].query("level == 'icu'")
    np.testing.assert_allclose(
        icu["share"], groups["ward"].agg(lambda w: (w == "icu").mean()), 1e-6
    )
    counts = [np.bincount(model.predict(site)) for site in dealt(frame)]
    np.testing.assert_array_equal(found["sites"]["n"], np.ravel(counts))


def test_without_protection_a_clusters_share_has_the_binomial_error():
    frame = trial(900)[0][COLUMNS]
    sizes = tables(true_model(), dealt(frame), privacy=Privacy.off())["sizes"]
    shares = np.bincount(true_model().predict(frame)) / 900
    np.testing.assert_allclose(sizes["se"], np.sqrt(shares * (1 - shares) / 900), 1e-3)


def test_by_default_means_of_200_people_lie_within_half_a_standard_error(model):
    errors, quartiles = [], []
    for seed in range(20):
        frame = patients(660, seed)
        rows = tables(model, dealt(frame))["clusters"].query("level == ''")
        groups = frame.drop(columns="ward").groupby(model.predict(frame))
        errors.append(
            (rows["mean"] - groups.mean().T.values.ravel()) / groups.sem().T.values.ravel()
        )
        quartiles.append((rows["median"] - groups.median().T.values.ravel())[:12] / rows["sd"][:12])
    assert np.mean(np.abs(errors) < 0.5) > 0.97
    assert 0.1 < np.std(errors) < 0.22
    assert np.std(quartiles) < 0.1


def test_the_criteria_and_three_step_estimates_are_those_of_stepmix():
    frame = trial(1200, 4)[0]
    X, Y = frame[COLUMNS].to_numpy(), frame[["stay", "died"]].to_numpy()
    settings = {"measurement": "gaussian_diag", "verbose": 0, "progress_bar": 0, "random_state": 0}
    plain = StepMix(3, abs_tol=1e-9, **settings).fit(X)
    stepped = StepMix(
        3, structural="gaussian_unit", n_steps=3, correction="BCH", abs_tol=1e-9, **settings
    ).fit(X, Y)
    sites = dealt(frame[[*COLUMNS, "stay", "died"]])
    fitted = DistributedMixture(3, Gaussian("diag"), privacy=OFF, outcomes=["stay", "died"]).fit(
        sites
    )
    row = fitted.tables_["fit"].iloc[0]
    assert row["parameters"] == plain.n_parameters
    expected = [
        plain.score(X) * 1200,
        plain.aic(X),
        plain.bic(X),
        plain.bic(X) + 2 * plain.entropy(X),
    ]
    np.testing.assert_allclose(
        row[["log_likelihood", "aic", "bic", "icl"]].astype(float), expected, 1e-3
    )
    assert row["entropy"] == pytest.approx(plain.relative_entropy(X), abs=1e-3)
    # StepMix has log(n (n + 2) / 24) where Sclove has log((n + 2) / 24).
    assert row["sabic"] == pytest.approx(plain.sabic(X) - plain.n_parameters * np.log(1200), 1e-3)
    theirs = stepped.get_parameters()["structural"]["means"]
    ours = fitted.tables_["outcomes"].query("level != '0'")["estimate"].to_numpy().reshape(2, 3).T
    np.testing.assert_allclose(np.sort(ours, axis=0), np.sort(theirs, axis=0), 1e-3, 1e-3)


@pytest.mark.parametrize(
    "settings", [{"rounds": 0}, {"privacy": Privacy(epsilon=5, bounds=(-6, 12))}]
)
def test_without_sums_the_tables_are_the_models_estimates_and_say_so(settings):
    sites = dealt(trial(3000, 8)[0][[*COLUMNS, "died"]], 3)
    with pytest.warns(UserWarning, match="no table of outcomes"):
        fitted = DistributedMixture(3, Gaussian("diag"), outcomes="died", **settings).fit(sites)
    facts, found = fitted.summary_["findings"], fitted.tables_
    assert facts["source"] == "model" and facts["reason"]
    assert found["outcomes"].empty
    # A site's shares are estimated from its release, and under an epsilon it has none.
    shares = found["sites"]
    assert shares["estimated"].all() if fitted.releases_ else shares["share"].isna().all()
    np.testing.assert_allclose(found["clusters"]["mean"], fitted.means_.T.ravel(), atol=0.15)
    np.testing.assert_allclose(found["sizes"]["share"], fitted.weights_, atol=0.01)


def test_each_person_counts_once_however_many_rows_they_have():
    frame = trial(900, 8)[0][COLUMNS].assign(who=lambda f: [f"p{i}" for i in f.index])
    sites = [pd.concat([own, *[own[:20].eval("a = a + 1")] * 10]) for own in dealt(frame, 3)]
    found = tables(true_model(8), sites, reading=Reading(id="who"))
    assert found["sizes"]["n"].sum() == pytest.approx(900, abs=20)


def test_sequences_get_their_states_over_time_and_an_outcome_each():
    rng, rows = np.random.default_rng(0), []
    for person in range(600):
        states = ["school"] * 3 + ["work" if person % 2 else "college"] * 5
        states[rng.integers(8)] = "idle"
        rows += [(f"p{person}", t, state, person % 2) for t, state in enumerate(states)]
    frame = pd.DataFrame(rows, columns=["who", "month", "state", "paid"])
    sites = [frame[frame.index // 1600 == i].sample(frac=1, random_state=0) for i in range(3)]
    reading = Reading(sequence="who", step="month")
    found = (
        DistributedMixture(2, CategoricalHMM(), reading=reading, outcomes="paid").fit(sites).tables_
    )
    work = found["states"].query("state == 'work'").pivot(index="step", columns="cluster")["share"]
    workers = work.loc[8].idxmax()
    assert work[workers].loc[:3].isna().all() and work[workers].loc[4:8].between(0.78, 0.96).all()
    paid = found["outcomes"].query("level == '1' and cluster == @workers")
    time = found["clusters"].query("level == 'work' and cluster == @workers")
    # The unpaid among 300 workers are a small cell, so the paid have only their bound.
    assert paid["estimate"].isna().item() and paid["low"].item() == pytest.approx(0.937, abs=0.005)
    assert time["share"].item() == pytest.approx(35 / 64, abs=0.03)


def test_text_gets_its_terms_and_numeric_sequences_their_means():
    rng = np.random.default_rng(0)
    rates = np.where(np.arange(300) // 10 == np.arange(900)[:, None] % 2, 2, 0.03)
    counts = scipy.sparse.csr_array(rng.poisson(rates).astype(float))
    found = DistributedMixture(2, VonMisesFisher()).fit([counts[i::3] for i in range(3)]).tables_
    top = found["terms"].query("rank <= 10").groupby("cluster")["term"].agg(frozenset)
    assert set(top) == {frozenset(f"x{i + first}" for i in range(10)) for first in (0, 10)}
    assert np.sort(found["clusters"].query("column == 'x0'")["mean"]) == pytest.approx(
        [0, 0.24], abs=0.04
    )

    walks = [rng.normal(8 * (i % 2), 1, (12, 1)) for i in range(300)]
    found = DistributedMixture(2, GaussianHMM(1)).fit([walks[i::3] for i in range(3)]).tables_
    assert np.sort(found["clusters"].query("column == 'x0'")["mean"]) == pytest.approx(
        [0, 8], abs=0.2
    )


def test_describe_tells_clusters_that_replicate_from_those_that_do_not():
    model, (frame, truth) = true_model(6), trial(1800, 6, seed=1)
    same = describe(model, dealt(frame[COLUMNS]))
    assert all("replicates well" in line for line in same.facts["replication"])
    moved = frame[COLUMNS].assign(a=frame["a"] + 3 * (truth == 0))[truth != 2]
    first, second, third = describe(model, dealt(moved)).facts["replication"]
    assert "Its a has moved" in first and "replicates well" not in first
    assert "replicates well" in second and "replicates well" not in third


@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
def test_describe_names_columns_in_other_units_or_codes_and_gives_no_clipped_mean(model):
    frame = patients(900, 1)
    assert not describe(model, dealt(frame), rounds=0).notes
    other = frame.assign(bili=frame["bili"] * 17.1, ward=frame["ward"].str[:1])
    found = describe(model, dealt(other), rounds=0)
    units, codes = found.notes
    assert "starting with bili:" in units and codes.startswith("Many values of ward ")
    means = found.tables["clusters"].groupby("column")["mean"].count()
    assert means["bili"] == 0 and means["a"] > 0


@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
def test_an_event_level_that_nobody_holds_is_noted():
    sites = dealt(trial(900, 6)[0][[*COLUMNS, "days", "event"]])
    right, wrong = (
        describe(true_model(6), sites, outcomes=[f"days:event={level}"], rounds=0).notes
        for level in (1, 2)
    )
    assert not right and "marks an event by '2'" in wrong[0]


def test_the_quartiles_of_a_count_are_not_negative():
    rng = np.random.default_rng(0)
    usual, more_zeros = (
        pd.DataFrame({"visits": rng.negative_binomial(1, 0.1, 600) * (rng.random(600) > zeros)})
        for zeros in (0.2, 0.6)
    )
    assert tables(Mixture(1).fit(usual).model_, dealt(more_zeros))["clusters"]["q1"].item() == 0


def test_the_error_of_a_flag_covers_the_few_holders_that_it_hides():
    covered = []
    for seed in range(20):
        frame = pd.DataFrame({"a": np.random.default_rng(seed).normal(size=180)})
        frame["flag"] = (frame.index < 4) * 1
        row = tables(Mixture(1).fit(frame).model_, dealt(frame))["clusters"].iloc[1]
        covered.append(abs(row["mean"] - 4 / 180) < 1.96 * row["se"])
    assert sum(covered) >= 18


def test_quartiles_follow_the_records_where_the_model_is_far_wider():
    frame = trial(1800, 6)[0][COLUMNS].assign(c=0.4)
    rows = tables(true_model(6), dealt(frame), privacy=OFF)["clusters"].query("column == 'c'")
    np.testing.assert_allclose(rows[["q1", "median", "q3"]][:2], 0.4, atol=1e-3)


def test_a_lone_cluster_is_everyone():
    fitted = DistributedMixture(1, Gaussian("diag")).fit(dealt(trial(200)[0][COLUMNS]))
    assert fitted.tables_["fit"]["smallest"].item() == 1


def test_quartiles_that_noise_would_decide_are_withheld_and_their_means_are_not():
    each = (dealt(trial(n, 8, n)[0][COLUMNS], 3) for n in (45, 54, 63, 150, 300))
    rows = pd.concat(tables(true_model(8), sites)["clusters"] for sites in each)
    small, large = rows.query("n < 22"), rows.query("n > 35")
    assert len(small) and small["mean"].notna().all() and small["median"].isna().all()
    assert len(large) and large["median"].notna().all()


@pytest.mark.parametrize("step", [25, 0.5, 0.1])
def test_the_quartiles_of_a_score_lie_on_its_scale(step):
    frame, truth = trial(3000, 8)
    chances = np.array([0.125, 0.25, 0.25, 0.25, 0.125])
    score = (np.random.default_rng(0).choice(5, 3000, p=chances) + truth) * step
    frame = frame[COLUMNS].assign(score=score.round(1))
    rows = tables(Mixture(3).fit(frame).model_, dealt(frame))["clusters"].query("column == 'score'")
    expected = step * (np.arange(3)[:, None] + [1, 2, 3])
    np.testing.assert_allclose(rows.sort_values("mean")[["q1", "median", "q3"]], expected)
