"""Summed rounds reach the pooled fit, with every site counted and within the owners' policies."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score as ari

from dmc_dask import DistributedMixture, Gaussian, Mixed, Mixture, Privacy, Site, Tabular
from dmc_dask.errors import DataError, DmcWarning, SiteError, TooFewRecords
from dmc_dask.privacy import masks
from dmc_dask.protocol.files import model_json
from dmc_dask.protocol.messages import SumsAnswer, new_run
from dmc_dask.protocol.sums import ModelsQuery
from dmc_dask.site import shelf, work
from tests.centres import CENTRES, standard_errors_off
from tests.makers import MAKERS, make_case, split
from tests.summing import Owners, blobs

FULL = Gaussian("full")
SLOW = pytest.mark.slow


def named(sites):
    return {f"site{i}": own for i, own in enumerate(sites)}


def four_sites(seed=0):
    data, _ = blobs(243, 3, 3, seed)
    return named([*np.split(data[:240], 3), data[240:]])


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in ("mixed", "vmf-text") else SLOW) for n in MAKERS],
)
def test_masked_sums_give_the_model_of_plain_ones_in_any_order(name, tmp_path):
    case = make_case(name, 240)
    sites, settings = named(split(case, 4)), {"rounds": 4, "n_init": 1}
    masked = Owners(tmp_path, sites).fit(3, case.family, **settings)
    plain = DistributedMixture(3, case.family, **settings)
    plain.fit([Site(*site) for site in sites.items()][::-1])
    assert masked.summary["rounds"]["masked"] and not plain.summary_["rounds"]["masked"]
    assert model_json(masked.model) == model_json(plain.model_)


def test_each_answer_is_noise_to_the_coordinator_and_is_repeated_unchanged(tmp_path):
    owners, run = Owners(tmp_path, four_sites()), new_run()
    for _ in range(2):
        owners.fit(3, FULL, run, rounds=2)
    words = [made.words for _, _, made in owners.seen if isinstance(made, SumsAnswer)]
    each = len(words) // 2
    assert each >= 8 and np.abs(masks.from_fixed(masks.add(words[:4]))).max() < 1e5
    assert np.median(np.abs(masks.from_fixed(masks.add(words[:3])))) > 1e10
    assert all(map(np.array_equal, words[:each], words[each:]))
    owners.fit(3, FULL, rounds=2)  # Another run has the same contents under other masks.
    assert not np.array_equal(owners.seen[-each][2].words, words[0])


def test_a_missing_answer_voids_its_round(tmp_path):
    sites = four_sites() | {"gone": blobs(80, 3, 3, 1)[0] + 0.5}
    with pytest.raises(SiteError, match="'gone': It has gone"):
        Owners(tmp_path / "all", sites, silent={"gone": 2}).fit(3, FULL)
    run = Owners(tmp_path / "some", sites, silent={"gone": 2}).fit(3, FULL, min_sites=4)
    assert list(run.summary["lost"]) == ["gone"] and run.summary["rounds"]["sites"] == 4
    pooled = np.vstack(list(four_sites().values()))
    assert run.model.score(pooled) > Mixture(3, FULL).fit(pooled).score(pooled) - 0.06


def test_a_site_allows_few_changes_of_the_others(tmp_path):
    sites = named(np.split(blobs(600, 3, 3)[0], 12))
    owners = Owners(tmp_path, sites, silent={f"site{i}": i + 1 for i in range(8)})
    summary = owners.fit(3, FULL, min_sites=3).summary
    answered = {
        asked.roster.digest for _, asked, made in owners.seen if isinstance(made, SumsAnswer)
    }
    assert len(answered) == 6 and "allows no further round" in summary["notes"][-1]


@pytest.mark.parametrize("most", [0, 2])
def test_an_owners_max_rounds_binds(tmp_path, most):
    owners = Owners(tmp_path, four_sites(), policy=Privacy(max_rounds=most))
    summary = owners.fit(3, FULL).summary
    assert sum(name == "site0" and a.kind == "sums" for name, _, a in owners.seen) == most
    assert summary["rounds"]["exchanges"] <= most and list(summary["left_out"]) == ["site3"] * (
        not most
    )


@pytest.mark.parametrize("most", [1, 2, 3])
def test_a_number_of_rounds_is_the_most_exchanges_after_the_releases(tmp_path, most):
    owners = Owners(tmp_path, four_sites())
    summary = owners.fit(3, FULL, rounds=most).summary
    assert [a.kind for name, _, a in owners.seen if name == "site0"] == ["release"] + [
        "sums"
    ] * most
    assert summary["findings"]["source"] == ("records" if most > 1 else "model")


def test_a_run_costs_one_of_an_owners_releases_and_a_repeated_one_nothing(tmp_path):
    owners = Owners(tmp_path, four_sites(), max_releases=2)
    for seed in 0, 0, 1, 0:
        assert len(owners.fit(3, FULL, seed=seed, rounds=4).summary["rounds"]["convergence"]) == 3
    with pytest.raises(SiteError, match="--max-releases"):
        owners.fit(3, FULL, seed=0, rounds=4, n_virtual=3000)  # The release is an old one.


def test_rounds_are_no_way_round_min_bits(tmp_path):
    sites = named(np.split(blobs(600, 2, 2)[0], 3))
    pooled = np.vstack(list(sites.values()))
    fine = -Mixture(2, FULL).fit(pooled).score(pooled) / np.log(2)
    for bound, allowed in (fine - 0.5, True), (fine + 0.5, False):
        owners = Owners(tmp_path / str(bound), sites, policy=Privacy(min_bits=bound))
        run = owners.fit(2, FULL, rounds=4)
        assert (-run.model.score(pooled) / np.log(2) < fine + 0.25) == allowed


def test_statistics_that_would_overflow_are_refused_unless_they_are_clipped(tmp_path):
    data = np.random.default_rng(0).normal(size=(900, 2))
    query = ModelsQuery(models=(Mixture(1, FULL).fit(data).model_,))
    data[0] = 1e9

    def total(policy):
        owners = Owners(tmp_path / str(policy.gated), named(np.split(data, 3)), policy=policy)
        flow = owners.flow(1, FULL, privacy=policy)
        flow.collect_releases([Site(name) for name in owners.sites])
        return flow.sums.ask("Round", [query])[0][0]

    assert np.abs(total(Privacy()).step().components.means).max() < 0.2
    with pytest.raises(DataError, match="too large for a secure sum"):
        total(Privacy.off())


def test_records_are_read_once_if_there_is_room_and_else_streamed(tmp_path, monkeypatch):
    files, reads, read = [], [], work.read_records
    for name, own in four_sites().items():
        pd.DataFrame(own, columns=list("abc")).to_csv(tmp_path / f"{name}.csv", index=False)
        files.append(tmp_path / f"{name}.csv")

    def counting(*args, **options):
        records = read(*args, **options)
        return type(records)(**vars(records) | {"read": lambda: reads.append(1) or records.read()})

    monkeypatch.setattr(work, "read_records", counting)
    kept = DistributedMixture(3, FULL, rounds=3).fit(files)
    assert len(reads) == 4
    monkeypatch.setattr(shelf, "MAX_CELLS", 0)
    streamed = DistributedMixture(3, FULL, rounds=3).fit(files)
    assert len(reads) >= 4 + 4 * 4 and model_json(kept.model_) == model_json(streamed.model_)


def test_a_file_that_changes_between_rounds_stops_the_run(tmp_path, monkeypatch):
    files, answer = [tmp_path / f"{name}.npy" for name in four_sites()], work.answer_sums
    for file, own in zip(files, four_sites().values(), strict=True):
        np.save(file, own)

    def meddling(site, *rest):
        np.save(files[1], four_sites(1)["site1"])
        return answer(site, *rest)

    monkeypatch.setattr(work, "answer_sums", meddling)
    with pytest.raises(DataError, match="Site 'site1': Its data changed"):
        DistributedMixture(3, FULL).fit(files)


@pytest.mark.parametrize("size", [1, 5, pytest.param(25, marks=SLOW), pytest.param(60, marks=SLOW)])
@pytest.mark.filterwarnings("ignore:Column")
def test_small_sites_all_count(size):
    data, labels = blobs(200 * max(size, 2), 4, 8)
    fitted = DistributedMixture(4, FULL).fit(np.split(data, len(data) // size))
    assert ari(labels, fitted.predict(data)) == 1
    assert not fitted.summary_["left_out"] and fitted.summary_["records"] == len(data)


@SLOW
@pytest.mark.parametrize("name", MAKERS)
def test_every_family_grows_from_totals_where_no_site_can_release(name):
    case = make_case(name, 600)
    fitted = DistributedMixture(3, case.family).fit(split(case, 60))
    assert not fitted.releases_ and ari(case.labels, fitted.predict(case.data)) > 0.9


def test_the_number_of_clusters_is_chosen_without_any_release():
    data, labels = blobs(600, 3, 3)
    fitted = DistributedMixture("auto", FULL).fit(np.split(data, 60))
    assert ari(labels, fitted.predict(data)) == 1


@pytest.mark.parametrize("centre, unit", [(7.4, 0.01), (2e9, 1.0), (0, 1e-9), (-3e11, 1e10)])
def test_a_start_from_totals_finds_any_units(centre, unit):
    data, labels = blobs(600, 2, 2)
    data = np.c_[data[:, 0] * unit + centre, np.random.default_rng(1).normal(size=600)]
    fitted = DistributedMixture(2, FULL).fit(np.split(data, 60))
    assert ari(labels, fitted.predict(data)) == 1


def test_five_exchanges_are_enough_without_any_release():
    rng = np.random.default_rng(0)
    kind = rng.choice(3, 1500, p=[0.55, 0.3, 0.15])
    numbers = rng.normal(size=(1500, 4)) @ (np.eye(4) + 0.3) * np.where(kind == 2, 3, 1)[:, None]
    frame = pd.DataFrame(numbers / [1, 1, 1, 50], columns=["a", "b", "c", "ph"])
    frame = frame.assign(a=frame["a"] + 7 * (kind == 1), ph=frame["ph"] + 7.4)
    frame["sex"] = np.where(rng.random(1500) < 0.3 + 0.2 * kind, "f", "m")
    sites = [frame[i::150] for i in range(150)]
    fitted = DistributedMixture(3, Mixed(["sex"]), rounds=5).fit(sites)
    assert not fitted.releases_ and fitted.summary_["rounds"]["exchanges"] == 5
    assert fitted.score(frame) > Mixture(3, Mixed(["sex"])).fit(frame).score(frame) - 0.08


def test_rounds_that_end_far_from_the_optimum_say_so():
    sites = np.split(np.random.default_rng(0).permutation(load_iris().data), 3)
    with pytest.warns(DmcWarning, match="had not settled"):
        DistributedMixture(3, FULL, rounds=2).fit(sites)


def test_a_column_whose_levels_no_site_can_name_is_learnt():
    data, labels = blobs(1200, 2, 3)
    wards = np.array(list("abcdefgh"))[4 * labels + np.random.default_rng(0).integers(4, size=1200)]
    frame = pd.DataFrame(data, columns=list("xyz")).assign(ward=wards)
    for family in Mixed(["ward"]), Tabular(["ward"]):
        fitted = DistributedMixture(2, family).fit([frame[i::30] for i in range(30)])
        assert fitted.releases_
        assert fitted.score(frame) > Mixture(2, family).fit(frame).score(frame) - 0.05


def test_too_few_people_in_all_or_too_few_rounds_give_no_model():
    data, _ = blobs(300, 2, 2)
    with pytest.raises(TooFewRecords, match="No site has anything to release"):
        DistributedMixture(2, FULL).fit(np.split(data[:9], 3))
    with pytest.raises(TooFewRecords, match="too few rounds"):
        DistributedMixture(2, FULL, rounds=1).fit(np.split(data, 30))


def test_a_cluster_with_three_people_at_each_site_is_found():
    data, labels = blobs(4000, 3, 8)
    rare = np.arange(4000) % 200 < 3
    data[rare], labels[rare] = blobs(60, 1, 8, seed=1)[0][:, ::-1], 3
    fitted = DistributedMixture(4, FULL).fit(np.split(data, 20))
    assert ari(labels, fitted.predict(data)) == 1


def test_a_cluster_of_too_few_people_gets_no_component():
    data, _ = blobs(900, 2, 3)
    data[:900:225] += [0, 0, 30]
    fitted = DistributedMixture(3, FULL).fit([data[i::4] for i in range(4)])
    assert fitted.weights_.min() * 900 > 8 and fitted.means_[:, 2].max() < 15
    assert fitted.summary_["rounds"]["settled"]


@pytest.mark.parametrize("as_level", [False, True])
def test_a_flag_that_is_rare_at_every_site_keeps_its_share(as_level):
    frame = pd.DataFrame(blobs(1200, 2, 3)[0], columns=list("abc"))
    held = np.random.default_rng(0).permutation(1200) < 35
    frame["flag"] = np.where(held, "yes", "no") if as_level else 1.0 * held
    if as_level:
        frame.loc[np.flatnonzero(~held)[:3], "flag"] = "leprosy"
    family = Mixed(["flag"]) if as_level else FULL
    model = DistributedMixture(2, family).fit([frame[i::20] for i in range(20)]).model_
    assert dict(model.schema.levels) == ({"flag": ("no", "yes")} if as_level else {})
    assert standard_errors_off(model, frame).max() < 1.5


def test_a_column_too_sparse_for_any_release_is_learnt():
    data, labels = blobs(1200, 2, 3)
    data[:, 2] = np.where(np.arange(1200) % 12, np.nan, 50 + 10 * labels + data[:, 2])
    with pytest.warns(DmcWarning, match="learned from the totals"):
        fitted = DistributedMixture(2, FULL).fit(np.split(data, 20))
    assert np.sort(fitted.means_[:, 2]) == pytest.approx([50, 60], abs=1.5)


def test_empty_rows_have_no_share_and_no_label():
    data = np.vstack([blobs(600, 2, 3)[0], np.full((600, 3), np.nan)])
    sites = [data[i::3] for i in range(3)]
    fitted = DistributedMixture(2, FULL).fit(sites)
    for model in (
        fitted,
        Mixture(2, FULL).fit(data),
        DistributedMixture(2, FULL, rounds=0).fit(sites),
    ):
        assert model.weights_ == pytest.approx([0.5, 0.5], abs=0.07)
        assert (model.predict(data) == -1).tolist() == [False] * 600 + [True] * 600
    assert fitted.summary_["records"] == 1200


@SLOW
@pytest.mark.parametrize("family", [FULL, None])
def test_iris_at_three_sites(family):
    data, labels = load_iris(return_X_y=True)
    found = []
    for seed in range(10):
        sites = np.split(np.random.default_rng(seed).permutation(data), 3)
        found.append(
            ari(labels, DistributedMixture(3, family, random_state=seed).fit(sites).predict(data))
        )
    assert np.mean(found) > 0.8


@SLOW
@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
@pytest.mark.parametrize("name", CENTRES)
def test_real_centres_get_the_pooled_fit(name, data):
    frame, sites, family, k = CENTRES[name](data)
    large, gaps, errors = len(frame) > 10_000, [], []
    for seed in range(1 if large else 3):
        fitted = DistributedMixture(k, family, random_state=seed).fit(sites)
        pooled = Mixture(k, family, n_init=10, random_state=seed).fit(frame)
        by_hand = DistributedMixture(k, family, rounds=5, random_state=seed).fit(sites)
        gaps.append(-np.diff([each.score(frame) for each in (pooled, fitted, by_hand)]))
        errors.append(standard_errors_off(fitted.model_, frame).max())
        assert not fitted.summary_["left_out"]
    assert (np.mean(gaps, axis=0) < [0.01 if large else 0.05, 0.05]).all()
    assert large or np.mean(errors) < 1.5


def test_a_site_that_has_too_few_values_in_every_column_only_joins_the_sums():
    large, small = np.split(np.random.default_rng(0).normal(size=(411, 3)), [400])
    np.fill_diagonal(small, np.nan)
    fitted = DistributedMixture(2, rounds=2).fit([large[:200], large[200:], small])
    assert len(fitted.releases_) == 2 and len(fitted.summary_["small_sites"]) == 1


@pytest.mark.slow
def test_sites_that_can_barely_release_still_find_the_skewed_columns():
    gaps = []
    for seed in range(3):
        rng, truth = np.random.default_rng(seed), np.arange(900) // 300
        skewed = rng.lognormal([1, 0] * truth[:, None], [1.1, 0.8])
        X = np.hstack([2.1 * np.eye(3)[truth] + rng.normal(size=(900, 3)), skewed])
        fitted = DistributedMixture(3).fit([X[i::75] for i in range(75)])
        assert fitted.releases_
        gaps.append(fitted.score(X) - Mixture(3).fit(X).score(X))
    assert np.mean(gaps) > -0.06
