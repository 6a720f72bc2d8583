"""Attacks on the tables and summaries. Each has a control that succeeds without the protection."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from dmc_dask import Privacy
from dmc_dask.findings.outcomes import Measured, Outcome
from dmc_dask.findings.summaries import SHARES, summarise
from dmc_dask.privacy.cells import shown
from dmc_dask.privacy.counted import CountedRecords
from dmc_dask.privacy.roster import Member, Roster
from dmc_dask.protocol.sums import TablesQuery
from dmc_dask.records.blocks import Table
from dmc_dask.records.schema import Schema
from dmc_dask.records.source import Source
from tests.trials import COLUMNS, dealt, tables, trial, true_model

MODEL = true_model(16)
RARE = Measured(Outcome("rare", levels=("0", "1")))


def with_holders(seed, n_holders, n=600):
    """The first few people of cluster 0 hold a level that is common in the others."""
    frame, truth = trial(n, 16, seed)
    rare = np.where(truth == 0, 0, frame["died"])
    rare[np.flatnonzero(truth == 0)[:n_holders]] = 1
    return frame[COLUMNS].assign(rare=rare), np.sum(truth == 0)


def totals(frame, min_records, model=MODEL):
    """All that the coordinator can read, before anything is withheld."""
    sites = {}
    for name, own in zip("xyz", dealt(frame, 3), strict=True):
        table = Table.of_values(own[COLUMNS].to_numpy(copy=True), Schema(tuple(COLUMNS)))
        beside = Table.of_values(own[["rare"]].to_numpy(float), Schema(("rare",)))
        sites[name] = CountedRecords(name, Source.of(table), True, np.inf, lambda _, t=beside: t)
    roster = Roster(tuple(Member(s, r.n_people, 0) for s, r in sites.items()), min_records)
    plan = replace(TablesQuery(model=model, outcomes=(RARE,)).summand(roster), n_draws=200)
    return plan.read(sum(plan.vector(own, own.share(roster)) for own in sites.values()))


@pytest.mark.parametrize("privacy, least, most", [(Privacy(), 0, 0.25), (Privacy.off(), 1, 1)])
def test_a_small_cell_cannot_be_taken_from_the_margins(privacy, least, most):
    hits = []
    for seed in range(24):
        frame, _ = with_holders(seed, held := 1 + seed % 6)
        found = tables(MODEL, dealt(frame), outcomes=[RARE.outcome], privacy=privacy)
        others, small = found["outcomes"].query("cluster == 0").itertuples()
        share = others.low if np.isnan(others.estimate) else others.estimate
        hits.append(round(others.n * (1 - share)) == held)
        assert np.isnan(others.estimate) == np.isnan(small.estimate)
        assert np.isnan(small.estimate) == privacy.gated or small.estimate * small.n > 10
    assert least <= np.mean(hits) <= most


def test_asking_again_in_other_ways_does_not_average_the_noise_away():
    """The same people come under other models, cluster numbers and values of min_records."""
    rng, errors, controls = np.random.default_rng(0), [], []
    for seed in range(12):
        frame, _ = with_holders(seed, 3)
        seen = []
        for i in range(12):
            order, weights = rng.permutation(3), rng.dirichlet([50] * 3)
            counts = totals(frame, 11 + i % 3, replace(MODEL[order], weights=weights))
            seen.append(counts.outcomes.of_levels("rare")[np.argmin(order), 1])
        errors.append(np.mean(seen) - 3)
        controls.append(np.std(seen) / np.sqrt(len(seen)))
    # Noise that was all new each time would leave what the control does.
    assert np.sqrt(np.mean(np.square(errors))) > 0.9 > 0.65 > np.mean(controls)


@pytest.mark.parametrize("min_records, least, most", [(11, -0.4, 0.55), (0, 0.999, 1)])
def test_two_tables_one_person_apart_do_not_give_that_person(min_records, least, most):
    guesses, truths = [], []
    for seed in range(25):
        frame, _ = with_holders(seed, 0)
        cluster = MODEL.predict(frame[COLUMNS][-1:])[0]
        whole, less = (totals(own, min_records).columns for own in (frame, frame[:-1]))
        guesses.append((whole.sums - less.sums)[cluster])
        truths.append(frame[COLUMNS].iloc[-1] - whole.table.rulers.centres[cluster])
    assert least <= round(np.corrcoef(np.ravel(guesses), np.ravel(truths))[0, 1], 6) <= most


@pytest.mark.parametrize("min_records, shows", [(11, False), (0, True)])
def test_an_outlier_does_not_show_in_the_sums(min_records, shows):
    frame, _ = with_holders(0, 0)
    frame.loc[0, "a"] = 5000
    cells = totals(frame, min_records).columns
    assert (np.abs(cells.sums).max() > 100) == shows
    assert (cells.squares.max() > 1000) == shows


def summary(values, least, leak=0.13):
    return summarise([Table.of_values(values)], len(values), least, leak)


@pytest.mark.parametrize("least, leak, low, high", [(11, 0.13, 0.4, 0.63), (0, np.inf, 0.68, 1)])
def test_a_summary_tells_members_from_others_no_better_than_a_release(least, leak, low, high):
    """The attacker knows the population, and looks for the pull of a person on the quantiles."""
    rng, scores, members = np.random.default_rng(0), [], []
    for _ in range(6):
        people = rng.normal(size=(600, 20))
        ranks = norm.cdf(np.array([c.quantiles for c in summary(people[:300], least, leak)], float))
        gaps = np.nan_to_num(SHARES - ranks)
        pulls = (norm.cdf(people)[..., None] < SHARES) - SHARES
        # The best test for each amount of noise whitens the ranks' covariance with it.
        bridge = np.minimum.outer(SHARES, SHARES) - np.outer(SHARES, SHARES)
        weights = gaps @ np.linalg.inv(bridge + np.eye(len(SHARES)) * (0.5 if least else 0.003))
        scores.append(np.einsum("ijk,jk->i", pulls, weights))
        members.append(np.arange(600) < 300)
    assert low < roc_auc_score(np.ravel(members), np.ravel(scores)) < high


def test_a_summary_holds_no_ones_value_and_names_no_rare_one():
    highest = []
    for seed in range(300):
        values = np.random.default_rng(seed).normal(100, 10, (200, 1))
        values[:10], values[10] = 999, 12345.678
        (column,) = summary(values, 11)
        told = [q for q in column.quantiles if q is not None]
        assert told and not np.isin(told, values).any() and not column.codes
        highest.append(max(told))
    # Noise on the ranks brings a few of the ten into a mean of eleven, once in 20 draws.
    assert np.quantile(highest, 0.9) < 130 and max(highest) < 900
    assert summary(values, 0, np.inf)[0].codes == ((999, 0.05),)
    assert summary(values[:21], 11) == summary(np.tile(values, 100), 11) == []


def test_a_share_beside_a_withheld_cell_is_not_of_the_shown_cells_alone():
    cells, totals = shown(np.array([[20, 3, 0], [20, -2, 0], [20, 8, 0], [20, 30, 1]]), 11, True)
    np.testing.assert_array_equal(totals, [22.75, 22.75, 28.25, 50])
    assert np.isnan(cells[:3, 1]).all()
    frame, _ = with_holders(0, 2)
    frame = frame.assign(arm=frame.index // 4 % 2)
    found = tables(MODEL, dealt(frame), outcomes=[RARE.outcome], treatment="arm")
    others = found["outcomes"].query("cluster == 0 and level == '0'")
    assert others["estimate"].isna().all() and (others["high"] == 1).all()
    assert others["low"].between(0.7, 0.95).all()
    assert found["effects"].query("cluster == 0")[["estimate", "se"]].isna().all(axis=None)
    assert found["effects"].query("cluster == 1")["estimate"].notna().all()
