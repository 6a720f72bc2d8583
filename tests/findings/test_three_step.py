import numpy as np
import pytest
from statsmodels.duration.survfunc import SurvfuncRight

from dmc_dask import DistributedMixture, DmcError, Gaussian, Outcome, Privacy, Reading, describe
from dmc_dask.findings.outcomes import Outcomes
from dmc_dask.findings.three_step import Arm
from tests.summing import Owners
from tests.trials import COLUMNS, DEATHS, LIVES, OUTCOMES, STAYS, dealt, tables, trial, true_model

OFF = Privacy.off()
TRUTHS = {"died": DEATHS, "stay": STAYS, "days": np.exp(-200 / LIVES)}


def headline(outcomes):
    return outcomes[(outcomes["treatment"] == "") & outcomes["level"].isin(["1", "", "200"])]


def test_with_certain_clusters_the_curves_are_kaplan_meier_with_greenwoods_errors():
    frame, truth = trial(900, 40)
    found = tables(true_model(40), dealt(frame), outcomes=OUTCOMES, treatment="arm", privacy=OFF)
    own = frame[(truth == 1) & (frame["arm"] == "drug")]
    oracle = SurvfuncRight(own["days"], own["event"])
    curve = found["survival"].query("cluster == 1 and treatment == 'drug'").groupby("time").last()
    early = oracle.surv_times <= 200
    expected = np.array([oracle.surv_prob, oracle.surv_prob_se, oracle.n_risk]).T[early]
    np.testing.assert_allclose(
        curve.loc[oracle.surv_times[early], ["estimate", "se", "at_risk"]], expected, 1e-5
    )
    deaths = frame[truth == 1].groupby("arm")["died"].mean()
    effect = found["effects"].query("outcome == 'died' and level == '1' and cluster == 1")
    assert effect["estimate"].item() == pytest.approx(deaths["placebo"] - deaths["drug"], abs=1e-6)


def test_the_correction_undoes_the_mixing_of_overlapping_clusters():
    model, frame = true_model(2), trial(40_000, 2)[0]
    found = headline(tables(model, dealt(frame), outcomes=OUTCOMES)["outcomes"])
    for name, rows in found.groupby("outcome"):
        assert (np.abs(rows["estimate"] - TRUTHS[name]) < 3.5 * rows["se"]).all()
    naive = frame.groupby(model.predict(frame[COLUMNS]))["stay"].mean()
    assert abs(naive[2] - STAYS[2]) > 10 * found.query("outcome == 'stay'")["se"].max()


@pytest.mark.slow
def test_intervals_cover_in_90_to_98_percent_of_200_studies():
    covered = []
    for seed in range(200):
        frame = trial(900, 4, seed)[0].drop(columns="arm")
        fitted = DistributedMixture(3, Gaussian("diag"), outcomes=OUTCOMES, n_init=1).fit(
            dealt(frame, 3)
        )
        rows, which = headline(fitted.tables_["outcomes"]), fitted.means_.argmax(axis=1)
        truths = np.concatenate([truth[which] for truth in TRUTHS.values()])
        covered.append(((rows["low"] <= truths) & (truths <= rows["high"])).to_numpy())
    rates = np.reshape(covered, (-1, 3, 3)).mean(axis=(0, 2))
    print(rates)
    assert ((rates >= 0.9) & (rates <= 0.98)).all()


def test_outcomes_never_influence_the_clusters():
    frame = trial(900)[0]
    options = {"outcomes": OUTCOMES, "treatment": "arm"}
    described = DistributedMixture(3, Gaussian("diag"), **options).fit(dealt(frame))
    alone = DistributedMixture(3, Gaussian("diag")).fit(dealt(frame[COLUMNS]))
    np.testing.assert_array_equal(described.means_, alone.means_)
    assert described.summary_["rounds"]["exchanges"] == alone.summary_["rounds"]["exchanges"]


def test_types_and_levels_come_from_totals_where_every_site_is_tiny():
    frame = trial(1200, 8)[0].assign(
        fate=lambda f: np.where(f["died"], "dead", "alive"),
        ph=lambda f: 7.4 + (f["stay"] - 11) / 100,
        visits=lambda f: f["stay"].round().clip(0),
    )
    sites = dealt(frame[[*COLUMNS, "fate", "ph", "visits"]], 120)
    rows = describe(true_model(8), sites, outcomes=["fate", "ph", "visits"]).tables["outcomes"]
    assert set(rows.query("outcome == 'fate'")["level"]) == {"alive", "dead"}
    np.testing.assert_allclose(rows.query("level == 'dead'")["estimate"], DEATHS, atol=0.08)
    np.testing.assert_allclose(
        rows.query("outcome == 'ph'")["estimate"], 7.29 + STAYS / 100, atol=0.004
    )
    np.testing.assert_allclose(rows.query("outcome == 'visits'")["estimate"], STAYS, atol=0.4)


def test_a_column_that_the_owner_keeps_back_is_no_outcome(tmp_path):
    frame = trial(900, 8)[0][[*COLUMNS, "died", "stay"]].assign(who=lambda f: f.index // 2 * 1.5)
    data = dict(zip("xyz", dealt(frame, 3), strict=True))
    owners = Owners(tmp_path, data, reading=Reading(id="who", ignore="died"))
    for name in "died", "who", "absent":
        with pytest.raises(DmcError, match=f"No site offers the outcome '{name}'"):
            owners.fit(3, Gaussian("diag"), outcomes=Outcomes.of([name], None))
    said = {c.name for *_, answer in owners.seen for c in answer.introduction.summary}
    assert said == {*COLUMNS, "stay"}
    rows = owners.fit(3, Gaussian("diag"), outcomes=Outcomes.of("stay", None)).tables["outcomes"]
    np.testing.assert_allclose(np.sort(rows["estimate"]), STAYS, atol=0.5)


def test_an_event_column_that_is_not_yes_or_no_needs_its_level():
    frame = trial(900, 8)[0].assign(event=lambda f: f["event"] + 1)
    with pytest.raises(DmcError, match="days:event=LEVEL"):
        tables(true_model(8), dealt(frame), outcomes="days:event")
    rows = headline(tables(true_model(8), dealt(frame), outcomes="days:event=2:200")["outcomes"])
    np.testing.assert_allclose(rows["estimate"], TRUTHS["days"], atol=0.1)


@pytest.mark.parametrize("text", ["", "days:", "days:event:soon", "days:event:-1", "a:b:1:2"])
def test_a_malformed_outcome_is_named(text):
    with pytest.raises(DmcError, match=r"[Oo]utcome"):
        Outcome.of(text)


def test_intervals_near_certain_survival_cover_and_are_as_wide_as_their_errors_say(monkeypatch):
    monkeypatch.setattr(Arm, "_vague", lambda *_: False)  # to judge the withheld ones too
    model, covered = true_model(8), []
    for seed in range(15):
        frame, truth = trial(450, 8, seed)
        frame["event"] *= (truth > 0) | (np.random.default_rng(seed).random(450) < 0.03)
        frame.loc[frame["event"] == 0, "days"] = 500
        rows = tables(model, dealt(frame), outcomes="days:event:200")["outcomes"]
        rows = rows.query("cluster == 0")
        assert (rows["estimate"] - rows["low"] < 3 * rows["se"] + 4 / rows["n"]).all()
        row, alive = rows.iloc[-1], 1 - 0.03 * (1 - TRUTHS["days"][0]) * 0.9
        covered.append(row["low"] <= alive <= row["high"])
    assert np.mean(covered) > 0.85


def test_curves_end_while_about_a_tenth_of_the_people_remain():
    frame = trial(450, 8)[0]
    for end in 1100, 1400, 1700, 2100:
        frame["days"] = np.random.default_rng(0).integers(end // 2, end, 450)
        last = tables(true_model(8), dealt(frame), outcomes="days:event")["survival"]["time"].max()
        assert np.mean(frame["days"] >= last) > 0.05


def test_survival_with_few_events_has_only_its_interval():
    frame, truth = trial(600, 8)
    frame.loc[truth == 0, ["days", "event"]] = 500, 0
    found = tables(true_model(8), dealt(frame), outcomes="days:event:200", treatment="arm")
    rows, effects = (found[name].query("level == '200'") for name in ("outcomes", "effects"))
    spared = rows.query("cluster == 0")
    assert spared["estimate"].isna().sum() >= 2 and spared["low"].between(0.6, 0.99).all()
    assert effects["estimate"].isna().tolist() == [True, False, False]
    assert effects["low"].notna().all() and rows.query("cluster > 0")["estimate"].notna().all()
    assert not (found["survival"].query("time > 0")["estimate"] == 1).any()
    # A cluster is made of its arms.
    overall, *arms = rows.query("cluster == 1")["estimate"]
    assert min(arms) - 0.03 < overall < max(arms) + 0.03


def test_values_outside_an_outcomes_levels_are_unknown_and_get_a_note():
    frame = trial(3000, 8)[0].assign(died=lambda f: f["died"].mask(f.index % 3 == 0, 7))
    died = Outcome("died", levels=("0", "1"))
    with pytest.warns(UserWarning, match="none of its levels"):
        rows = tables(true_model(8), dealt(frame), outcomes=[died])["outcomes"]
    assert set(rows["level"]) == {"0", "1"}
    np.testing.assert_allclose(rows.query("level == '1'")["estimate"], DEATHS, atol=0.05)


@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
@pytest.mark.parametrize("usual", [0, 50])
def test_a_mean_that_rests_on_a_few_large_values_is_right_or_withheld(usual):
    model, covered = true_model(8), []
    for seed, share in enumerate([0.01, 0.02, 0.03, 0.05] * 5):
        rng, (frame, truth) = np.random.default_rng(seed), trial(1500, 8, seed)
        large, small = rng.lognormal([[9], [0]], 0.5, (2, 1500))
        cost = np.where(rng.random(1500) < share, large, usual * small).round()
        sites = dealt(frame[COLUMNS].assign(cost=cost))
        found = describe(model, sites, rounds=0, outcomes="cost:number")
        rows = found.tables["outcomes"].dropna(subset="estimate")
        assert len(rows) == 3 or "'cost' has no mean" in " ".join(found.notes)
        means = (np.bincount(truth, cost) / np.bincount(truth))[rows["cluster"]]
        covered += list((rows["low"] < means) & (means < rows["high"]))
    assert len(covered) >= 24 and np.mean(covered) > 0.9


def test_an_outcome_that_is_entered_at_one_visit_counts_for_the_whole_person():
    frame, truth = trial(1500, 8)
    visits = frame.loc[frame.index.repeat(5 - 3 * frame["died"]), [*COLUMNS, "died"]]
    visits[COLUMNS] += np.random.default_rng(0).normal(0, 0.1, (len(visits), 3))
    last, options = ~visits.index.duplicated("last"), {"reading": Reading(id="who")}

    def sites(died):
        table = visits.assign(who=visits.index, died=died)
        return [table[table["who"] % 3 == i] for i in range(3)]

    once = sites(visits["died"].where(last))
    rows = headline(tables(true_model(8), once, outcomes="died", **options)["outcomes"])
    np.testing.assert_allclose(rows["estimate"], frame["died"].groupby(truth).mean(), atol=0.03)
    fitted = DistributedMixture(3, Gaussian("diag"), rounds=2, outcomes="died", **options)
    with pytest.warns(UserWarning, match="'died' differs between rows of one person"):
        fitted.fit(sites(visits["died"] * last))


@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
def test_curves_end_with_the_follow_up_however_late_they_are_asked_to():
    sites = dealt(trial(1500, 8)[0][[*COLUMNS, "days", "event"]])
    found = describe(true_model(8), sites, rounds=0, outcomes="days:event:3650")
    rows = found.tables["outcomes"].dropna(subset="estimate")
    assert len(rows) >= 9 and "ends before 3650" in " ".join(found.notes)
    expected = np.exp(-rows["level"].astype(float) / LIVES[rows["cluster"]])
    np.testing.assert_allclose(rows["estimate"], expected, atol=0.1)


@pytest.mark.parametrize("n", [1200, 9000])
def test_curves_stay_those_of_kaplan_meier_where_censoring_is_bunched(n):
    model, errors = true_model(8), []
    for seed in range(6):
        rng, frame = np.random.default_rng(seed), trial(n, 8, seed)[0][COLUMNS]
        life = np.where(rng.random(n) < 0.3, rng.integers(1, 29, n), 9999)
        followed = np.where(rng.random(n) < 0.7, 30, rng.integers(365, 1500, n))
        frame = frame.assign(days=np.minimum(life, followed), event=1 * (life <= followed))
        found = tables(model, dealt(frame), outcomes="days:event:1000")["outcomes"]
        errors.append(found.query("level == '500'")["estimate"].mean() - (life > 500).mean())
    assert abs(np.mean(errors)) < 0.025


def test_the_shares_of_a_complete_outcome_add_up_and_an_offset_costs_no_precision():
    model, sums = true_model(8), []
    for seed in range(30):
        frame = trial(600, 8, seed)[0].assign(stay=lambda f: f["stay"] + 1e7)
        found = tables(model, dealt(frame), outcomes=["died", "stay"])["outcomes"]
        sums += list(found.query("outcome == 'died'").groupby("cluster")["estimate"].sum())
        assert (found.query("outcome == 'stay'")["se"] < 0.3).all()
    assert np.isclose(sums, 1).mean() > 0.96
