"""Attacks on all that a run's sums tell the coordinator. Each succeeds without the policy."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

from dmc_dask import (
    DistributedMixture,
    Gaussian,
    Mixed,
    Mixture,
    Privacy,
    Reading,
    Site,
    VonMisesFisher,
)
from dmc_dask.privacy import counted
from dmc_dask.privacy.blur import leading_bits
from dmc_dask.privacy.counted import CountedRecords
from dmc_dask.privacy.roster import Member, Roster
from dmc_dask.privacy.totals import Candidates
from dmc_dask.records.convert import as_block
from dmc_dask.records.source import Source
from tests.makers import MAKERS, make_case, split, take
from tests.privacy.releasing import far_records, joined
from tests.summing import Owners, blobs, transcript

pytestmark = pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
OFF, DEFAULT = Privacy.off(), Privacy()


def seen_in(sites, privacy, k=1, family=None, **settings):
    mixture = DistributedMixture(
        k, family or Gaussian("full"), privacy=privacy, n_init=1, **settings
    )
    with transcript() as seen:
        mixture.fit(sites)
    assert seen
    return seen


def summed(sites, models, privacy=DEFAULT):
    """The totals under some models, without a run."""
    family, schema = models[0].family, models[0].schema
    held = [
        CountedRecords(f"s{i}", Source.of(as_block(own, family, schema)), privacy.gated, np.inf)
        for i, own in enumerate(sites)
    ]
    roster = Roster(tuple(Member(own.name, own.n_people) for own in held), privacy.min_records)
    query = Candidates(models, roster)
    return query.read(sum(query.vector(own, own.share(roster)) for own in held))


def raw_moments(seen):
    """The count and the sums of x and xx' over all components, as the mean of all candidates."""
    found = []
    for each in seen:
        n, (first, second) = (
            each.totals.counts,
            (a for _, a in list(each.totals.statistics.items())[:2]),
        )
        means = each.model.components.means
        cross = means.T @ first
        squares = second.sum(axis=0) + cross + cross.T + (means.T * n) @ means
        found.append((n.sum(), first.sum(axis=0) + n @ means, squares))
    return [np.mean(part, axis=0) for part in zip(*found, strict=True)]


def error_ratio(pair, d, trials):
    """Of the best blend of the linear and the eigenvector estimate, to that of guessing the mean.

    pair(rng, record) gives the totals without the record, and those with it.
    """
    rng, records, clues = np.random.default_rng(d), [], []
    for _ in range(trials):
        records.append(rng.normal(size=d))
        (_, old, before), (_, new, after) = map(raw_moments, pair(rng, records[-1]))
        values, vectors = np.linalg.eigh(after - before)
        leading = vectors[:, -1] * np.sqrt(abs(values[-1])) * np.sign(vectors[:, -1] @ (new - old))
        clues.append(np.c_[new - old, leading])
    records, clues = np.concatenate(records), np.concatenate(clues)
    residuals = records - clues @ np.linalg.lstsq(clues, records)[0]
    return np.linalg.norm(residuals) / np.linalg.norm(records)


def one_more_record(sites, record):
    return [np.vstack([sites[0], record]), *sites[1:]]


def a_site_of_one(sites, record):
    return [*sites, record[None]]


@pytest.mark.parametrize("added", [one_more_record, a_site_of_one])
@pytest.mark.parametrize(
    "n_sites, size, d, k",
    [
        (3, 20, 12, 1),
        pytest.param(3, 100, 16, 2, marks=pytest.mark.slow),
        pytest.param(40, 5, 8, 2, marks=pytest.mark.slow),
    ],
)
def test_two_runs_one_person_apart_do_not_give_that_person(added, n_sites, size, d, k):
    def pair(privacy):
        def runs(rng, record):
            sites = list(rng.normal(size=(n_sites, size, d)))
            # Half of a person's weight follows from the sites' names, so each trial has its own.
            tag = rng.integers(1 << 30)
            named = (
                [Site(f"s{tag}-{i}", own) for i, own in enumerate(each)]
                for each in (sites, added(sites, record))
            )
            return [seen_in(each, privacy, k, rounds=5) for each in named]

        return runs

    assert error_ratio(pair(DEFAULT), d, trials=40 if k == 1 else 20) >= 0.93
    assert error_ratio(pair(OFF), d, trials=3) < 0.01


def many_models(trials, n_sites=4, d=6):
    """The mean of the totals under forty models, each of which draws its fresh noise anew."""
    base = Mixture(1, Gaussian("full")).fit(np.random.default_rng(0).normal(size=(900, d))).model_

    def pair(rng, record):
        sites = list(rng.normal(size=(n_sites, 30, d)))
        shifted = base.components.means + rng.normal(0, 0.05, (40, 1, d))
        models = [replace(base, components=replace(base.components, means=m)) for m in shifted]
        return [summed(each, models) for each in (sites, one_more_record(sites, record))]

    return error_ratio(pair, d, trials)


@pytest.mark.slow
def test_many_requests_do_not_average_the_noise_away(monkeypatch):
    assert many_models(40) >= 0.93
    fresh = iter(range(10**9))
    monkeypatch.setattr(counted, "lasting_weights", lambda people, *_: np.ones(len(people)))
    monkeypatch.setattr(Candidates, "__init__", one_by_one(Candidates.__init__))
    monkeypatch.setattr(counted.Share, "seed", lambda *_: str(next(fresh)).encode())
    assert many_models(8) < 0.8


def one_by_one(construct):
    def apart(self, models, roster):
        construct(self, models[:1], roster)
        self._stacks = [replace(self._stacks[0], models=[model]) for model in models]

    return apart


def test_an_edited_record_renews_the_noise_of_every_site(tmp_path):
    """Else the other sites' noise would cancel, and one site's share of it hides little."""
    sites = {f"s{i}": own for i, own in enumerate(np.random.default_rng(0).normal(size=(5, 4, 2)))}
    requests = []
    for last in 0.5, 0.5, 0.7:
        sites["s0"] = np.vstack([sites["s0"][:-1], [last, 0]])
        owners = Owners(tmp_path, sites, policy=Privacy(min_records=3))
        owners.fit(1, Gaussian("diag"), privacy=Privacy(min_records=3))
        requests.append(owners.seen[-1][1].roster.digest)
    assert requests[0] == requests[1] != requests[2]


def pull(seen, direction):
    """The most that any candidate's totals stretch a component, in deviations of the others."""
    stepped = [each.step(1.0, 11).components for each in seen]
    spread = [np.einsum("i,kij,j->k", direction, c.covariances, direction) for c in stepped]
    return np.sqrt(
        max((s + (c.means @ direction) ** 2).max() for s, c in zip(spread, stepped, strict=True))
    )


@pytest.mark.parametrize("n", [150, 5000])
@pytest.mark.parametrize("k", [1, 3])
def test_an_outlier_becomes_neither_a_mean_nor_a_leading_direction(n, k):
    rng = np.random.default_rng(0)
    data, direction = rng.normal(size=(n, 4)), np.array([0.5, -0.5, 0.5, 0.5])
    data[7] = 1000 * direction
    sites = [data[i::5] for i in range(5)]
    assert pull(seen_in(sites, DEFAULT, k), direction) < 6
    exposed = seen_in(sites, OFF, k, rounds=3)
    assert max((e.step().components.means @ direction).max() for e in exposed) > 900 or (
        pull(exposed, direction) > 12
    )


def test_how_far_out_an_outlier_lies_does_not_show():
    data = np.random.default_rng(0).normal(size=(600, 3))
    model, found = Mixture(1, Gaussian("full")).fit(data).model_, {}
    for privacy in DEFAULT, OFF:
        for distance in 1e3, 1e4:
            data[0] = distance
            (totals,) = summed(np.split(data, 3), [model], privacy)
            found[privacy.gated, distance] = totals.score, totals.totals.statistics.second[0, 0, 1]
    assert np.allclose(found[True, 1e3], found[True, 1e4], atol=[0.05, 25])
    assert found[False, 1e4][1] > 90 * found[False, 1e3][1]


@pytest.mark.parametrize("reading", [None, Reading(id="who")])
def test_a_repeated_record_or_person_counts_once(reading):
    data, _ = blobs(600, 2, 4)
    frame = pd.DataFrame(data, columns=list("abcd")).assign(who=np.arange(600))
    visits = frame.iloc[[0] * 50].assign(c=2.5, d=2.5)
    if reading:
        visits[["c", "d"]] += np.random.default_rng(0).normal(0, 0.05, (50, 2))
    frame = pd.concat([frame, visits]).drop(columns=[] if reading else ["who"])
    sites = [pd.concat([frame[:200], frame[600:]]), frame[200:400], frame[400:600]]
    record, nearest = visits.iloc[0, :4].to_numpy(float), {}
    for privacy in DEFAULT, OFF:
        seen = seen_in(sites, privacy, 3, reading=reading)
        means = np.vstack([each.step(1.0, 11).components.means for each in seen])
        nearest[privacy.gated] = np.linalg.norm(means - record, axis=1).min()
    assert nearest[False] < 0.1 and nearest[True] > 1


@pytest.mark.parametrize(
    "name", [name for name in MAKERS if "text" not in name and "tfidf" not in name]
)
def test_a_far_record_hardly_moves_the_totals_of_any_family(name):
    gains = {DEFAULT: [], OFF: []}
    for draw in range(12):
        case = make_case(name, 300, draw)
        model, far = Mixture(3, case.family, n_init=1).fit(case.data).model_, far_records(case, 1)
        sites = split(case, 3)
        for privacy, found in gains.items():
            without, within = (
                summed(each, [model], privacy)[0].step().score(far)
                for each in (sites, [joined(sites[0], far), *sites[1:]])
            )
            found.append((within - without) / abs(without))
    # Levels and symbols cannot lie far out, nor can a direction among many dimensions.
    if name not in ("mixed-levels-alone", "categorical-hmm", "vmf-embeddings"):
        assert np.mean(gains[DEFAULT]) < np.mean(gains[OFF])
    assert np.isfinite(gains[DEFAULT]).all()


def holder_shows(sites, model, planted, read, privacy):
    """The share of trials in which the totals with a lone holder exceed those without."""
    rng, wins = np.random.default_rng(0), []
    for _ in range(60):
        pair = [[take(own, rng.permutation(len(own))) for own in sites] for _ in range(2)]
        pair[1][0] = joined(pair[1][0], planted)
        without, within = (
            read(summed(each, [model], privacy)[0].totals.statistics) for each in pair
        )
        wins.append(within > without)
    return np.mean(wins)


def test_the_lone_holder_of_a_level_does_not_show():
    frame = pd.DataFrame({"x": np.random.default_rng(0).normal(size=301), "ill": "no"})
    frame.loc[300, "ill"] = "yes"
    model = Mixture(1, Mixed(["ill"])).fit(frame).model_
    given = ([frame[i:300:3] for i in range(3)], model, frame[300:], lambda s: s.tallies[0, 1])
    assert holder_shows(*given, DEFAULT) < 0.85 and holder_shows(*given, OFF) == 1


def test_the_documents_that_change_component_between_two_models_do_not_show():
    case = make_case("vmf-text", 300)
    counts = case.data.toarray()
    first = Mixture(3, VonMisesFisher()).fit(csr_array(counts)).model_
    unit = counts / np.linalg.norm(counts, axis=1, keepdims=True)
    # Lowering a weight far enough moves just the least certain member out of its component.
    scores = first.family.log_density(
        first.components, first.prepare(as_block(case.data, first.family))
    )
    margins = scores[0] - scores[1:].max(axis=0)
    members = np.flatnonzero(margins > 0)[np.argsort(margins[margins > 0])]
    weights = first.weights * [np.exp(-margins[members[:2]].mean()), 1, 1]
    second, likeness = replace(first, weights=weights / weights.sum()), {}
    for privacy in DEFAULT, OFF:
        one, two = (
            summed(split(case, 3), [m], privacy)[0].totals.statistics for m in (first, second)
        )
        change = (one.sums - two.sums)[0]
        likeness[privacy.gated] = change @ unit[members[0]] / np.linalg.norm(change)
    assert likeness[False] > 0.7 and likeness[True] < 0.45


def test_a_total_of_two_sites_has_a_standard_error_of_noise():
    rng = np.random.default_rng(0)
    model, errors = Mixture(1, Gaussian("diag")).fit(rng.normal(size=(900, 50))).model_, {}
    for n_sites in 2, 4:
        sites = np.split(rng.normal(size=(2000, 50)), n_sites)
        noisy, exact = (summed(sites, [model], p)[0].totals.statistics for p in (DEFAULT, OFF))
        errors[n_sites] = np.var(noisy.first - exact.first)
    assert 1000 < errors[2] < 4000 and 11 < errors[4] < 66


def test_the_noise_is_the_same_whatever_the_number_of_sites_or_records():
    rng = np.random.default_rng(0)
    model = Mixture(1, Gaussian("diag")).fit(rng.normal(size=(900, 200))).model_
    for n_sites, size in (3, 40), (3, 2000), (60, 4):
        sites = list(rng.normal(size=(n_sites, size, 200)))
        noisy, exact = (summed(sites, [model], p)[0].totals.statistics for p in (DEFAULT, OFF))
        assert 22 < np.var(noisy.first - exact.first) < 50


def test_candidates_that_lack_different_columns_are_summed_together():
    rng = np.random.default_rng(0)
    sites = [rng.normal(size=(200, 30)) for _ in range(3)]
    whole = Mixture(2, Gaussian("full"), n_init=1).fit(sites[0]).model_
    absent = np.outer([True, False], np.arange(30) < 10)
    partial = replace(whole, components=whole.components.without(absent))
    for found in summed(sites, [whole, partial]):
        assert found.sizes.sum() == pytest.approx(600, abs=40)


def test_signs_that_a_model_loses_as_text_do_not_seed_its_noise():
    values = np.array([0.0, np.nan, 0.25])
    assert (leading_bits(values) == leading_bits(-values)).tolist() == [True, True, False]
