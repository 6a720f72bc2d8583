"""What a release must not say about one person, a small group, or a rare name."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from dmc_dask import Gaussian, GaussianHMM, Mixed, Privacy, Reading, Tabular, VonMisesFisher
from dmc_dask.errors import DmcError, TooFewRecords
from dmc_dask.io.records import read_records
from dmc_dask.privacy.local import Request, fit_and_release
from dmc_dask.protocol.files import release_json
from dmc_dask.protocol.messages import Columns, ReleaseRequest, new_run
from dmc_dask.site.answer import answer
from dmc_dask.site.ledger import Ledger
from dmc_dask.site.local import LocalSite
from tests.privacy.releasing import OPEN, release


def patients(n, rng):
    return pd.DataFrame({"age": rng.normal(60, 10, n), "bmi": rng.normal(28, 4, n)})


def chances(model, level):
    slots = [name for _, name in model.schema.slots]
    return model.components.probabilities[:, slots.index(level)] if level in slots else np.zeros(1)


@pytest.mark.parametrize("kind", [Mixed, Tabular])
def test_the_visits_of_one_patient_count_as_one_person(kind):
    def released(seed, reading, privacy=OPEN):
        rng, family = np.random.default_rng(seed), kind(["postcode", "ward"])
        others = patients(300, rng).assign(postcode=rng.choice([*"ABC"], 300), who=range(300))
        others["ward"] = "day"
        visits = (patients(40, rng) / 20 + [30, 15]).assign(postcode="A", ward="Z", who=300)
        records = read_records(pd.concat([others, visits], ignore_index=True), family, reading)
        return fit_and_release("site", records, Request(family, 3, None, privacy))[0]

    for seed in range(6):
        made = released(seed, Reading(id="who"))
        assert made.n_records == 301 and not chances(made.model, "Z").any()
        assert made.model.components.means[:, 0].min() > 38
    assert chances(released(0, Reading(ignore="who")).model, "Z").any()


def test_ten_people_make_no_site_however_many_rows_they_have():
    frame = patients(500, np.random.default_rng(0)).assign(who=np.arange(500) % 10)
    with pytest.raises(TooFewRecords):
        records = read_records(frame, Gaussian(), Reading(id="who"))
        fit_and_release("site", records, Request(Gaussian(), 1))


def test_a_person_with_many_rows_weighs_no_more_than_another():
    def mean(seed):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame({"x": rng.normal(size=600), "who": np.arange(600).clip(max=200)})
        frame.loc[200:, "x"] = rng.normal(2, 0.1, 400)
        records = read_records(frame, Gaussian(), Reading(id="who"))
        return fit_and_release("site", records, Request(Gaussian(), 1, 1))[0].model.components.means

    assert np.mean([mean(seed) for seed in range(12)]) == pytest.approx(0, abs=0.12)  # by row, 1.3


@pytest.mark.parametrize("n_few", [12, 25, 40])
@pytest.mark.parametrize("family", [Mixed(["flag"]), Gaussian(), Tabular()], ids=lambda f: f.name)
def test_no_small_group_is_released_as_nearly_uniform_in_a_rare_level(family, n_few):
    def highest(seed, privacy):
        rng = np.random.default_rng(seed)
        usual = patients(2000, rng).assign(flag=(rng.random(2000) < 0.005) * 1)
        few = (patients(n_few, rng) / 8 + [12, 12]).assign(flag=1)
        model = release(pd.concat([usual, few]), family, 3, privacy=privacy).model
        return (
            chances(model, "1") if family.name == "mixed" else model.components.means[:, 2]
        ).max()

    assert max(highest(seed, Privacy()) for seed in range(3)) < 0.8 < highest(0, Privacy.off())


def named(n_holders, seed, privacy=OPEN):
    frame = patients(200, np.random.default_rng(seed)).assign(ill="no")
    frame.loc[: n_holders - 1, "ill"] = "leprosy"
    return "leprosy" in release(frame, Mixed(["ill"]), 1, 1, privacy).model.schema.levels["ill"]


def test_one_more_holder_does_not_decide_whether_a_level_is_named():
    shares = [np.mean([named(n, seed + 40 * n) for seed in range(40)]) for n in range(10, 18)]
    assert shares[0] == 0 and shares[-1] == 1 and np.diff(shares).max() < 0.65


def test_asking_again_does_not_lower_a_levels_threshold():
    for seed in range(4):
        assert len({named(14, seed, replace(OPEN, max_rounds=i)) for i in range(8)}) == 1


def test_min_records_covers_the_names_of_levels():
    assert named(29, 0) and not any(named(29, seed, Privacy(30)) for seed in range(5))


def test_raising_the_threshold_until_a_group_goes_does_not_give_its_size():
    def flips_at(seed):
        data = (
            np.random.default_rng(seed).normal(size=(400, 2)) + 50 * (np.arange(400) < 100)[:, None]
        )
        stays = (
            release(data, Gaussian(), 2, 2, Privacy(least)).model for least in range(100, 85, -1)
        )
        return 100 - next(i for i, model in enumerate(stays) if model.weights.size == 2)

    assert len({flips_at(seed) for seed in range(16)}) > 2


def terms(n=400):
    counts = np.random.default_rng(0).poisson(0.15, (n, 60))
    frame = pd.DataFrame(counts).add_prefix("term")
    return frame.assign(leprosy=(np.arange(n) < 3) * 1)


@pytest.mark.parametrize(
    "family",
    [Gaussian(), Gaussian("spherical"), Mixed(["term0"]), Tabular(), VonMisesFisher()],
    ids=str,
)
def test_no_family_names_a_rare_term(family):
    text = release_json(release(terms(), family, 1))
    assert "term7" in text and "leprosy" not in text


def test_nor_does_a_family_of_sequences():
    frame, family = terms(1200).assign(who=np.arange(1200) // 3), GaussianHMM(1)
    records = read_records(frame, family, Reading(sequence="who"))
    text = release_json(fit_and_release("site", records, Request(family, 1))[0])
    assert "term7" in text and "leprosy" not in text


@pytest.mark.parametrize("n_ignored", [1, 50])
def test_ignoring_columns_shows_neither_a_rare_term_nor_which_terms_occur(n_ignored, tmp_path):
    terms().to_csv(tmp_path / "terms.csv", index=False)
    site = LocalSite(
        "a", str(tmp_path / "terms.csv"), policy=Privacy(), ledger=Ledger.within(tmp_path)
    )
    columns = Columns(ignore=("plague", *(f"term{i}" for i in range(n_ignored))))
    made = answer(
        site, ReleaseRequest(run=new_run(), family=Gaussian(), clusters=1, columns=columns)
    )
    assert "term55" in made.text and "leprosy" not in made.text and "plague" not in made.text


def test_a_tiny_site_states_a_log_privacy_that_means_something_or_none():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        data = np.c_[rng.lognormal(0, 2, (13, 2)), rng.random((13, 2)) < 0.2]
        try:
            bits = release(data, Gaussian(), 1).log_privacy
        except TooFewRecords:
            continue
        assert bits is None or abs(bits) < 40


@pytest.mark.parametrize("max_auc", [0.5, 1.1, None, "0.6"])
def test_max_auc_is_checked(max_auc):
    with pytest.raises(DmcError, match="max_auc must be"):
        Privacy(max_auc=max_auc)


def test_the_lower_max_auc_applies():
    for asked, own in (0.55, 0.9), (0.9, 0.55):
        assert Privacy(max_auc=asked).at_least(Privacy(max_auc=own)).max_auc == 0.55
