"""No record can be read off a default release, in any family."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

from dmc_dask import CategoricalHMM, Gaussian, GaussianHMM, Mixed, Privacy, VonMisesFisher
from dmc_dask.errors import TooFewRecords
from dmc_dask.protocol.files import release_json
from tests.makers import MAKERS, make_case, take
from tests.privacy.releasing import DEFAULT, OPEN, far_records, joined, release

OFF, SLOW = Privacy.off(), pytest.mark.slow
# Without numbers there is no far record, only rare levels, which have their own test.
WITH_DISTANCE = [name for name in MAKERS if name != "mixed-levels-alone"]


def standing(model, case, record):
    """How many deviations likelier than the case's usual record this one is."""
    usual = model.score_samples(case.data)
    return (model.score(record) - np.median(usual)) / usual.std()


# Each draw has other records, and so other noise of every kind.
DRAWS = [(0, DEFAULT), *(pytest.param(i, [DEFAULT, OPEN][i % 2], marks=SLOW) for i in range(1, 6))]


@pytest.mark.parametrize("draw, privacy", DRAWS, ids=range(len(DRAWS)))
@pytest.mark.parametrize("name", WITH_DISTANCE)
def test_a_far_record_stays_unlikely_alone_in_copies_or_in_a_small_group(name, draw, privacy):
    case, local = make_case(name, 300, draw), 25 if draw in (2, 3) else None
    far = far_records(case, 6 if name.startswith(("gaussian", "mixed", "tabular")) else 4)
    target = take(far, [0])

    def with_planted(*planted, privacy=privacy):
        made = release(joined(case.data, *planted), case.family, 3, local, privacy)
        return standing(made.model, case, target)

    absent = with_planted()
    unlikely = max(0.2 * absent, -1000)
    for copies in 1, 12, 50:
        assert with_planted(take(far, [0] * copies)) < unlikely < 0
    assert with_planted(far) < unlikely
    assert with_planted(take(far, [0] * 50), privacy=OFF) > 0.2 * absent


@pytest.mark.parametrize("name", MAKERS)
def test_copies_of_an_ordinary_record_do_not_make_it_stand_out(name):
    for draw, (copies, local) in enumerate([(12, 25), (50, 25), (50, None)]):
        case = make_case(name, 300, draw)
        data = joined(case.data, take(case.data, [5] * copies))
        model = release(data, case.family, 3, local, OPEN).model
        assert standing(model, case, take(case.data, [5])) < 2.5


@pytest.mark.parametrize("covariance", ["full", "diag"])
@pytest.mark.parametrize(
    "n, n_far, d, shift", [(14, 6, 4, 30), (12, 10, 4, 300), (20, 10, 1, 30), (60, 8, 16, 6)]
)
def test_similar_far_records_do_not_stretch_a_small_group(covariance, n, n_far, d, shift):
    rng = np.random.default_rng(0)
    variances = []
    for _ in range(15):
        data = np.r_[rng.normal(size=(n, d)), shift + rng.normal(size=(n_far, d)) / 10]
        made = (release(data, Gaussian(covariance), 1, 1, p) for p in (OPEN, OFF))
        variances.append([each.model.components.variances.mean() for each in made])
    gated, exact = np.transpose(variances)
    assert gated.mean() < 1.5 and np.sort(gated)[-2] < 3 < exact.min() and gated.max() < exact.min()


@pytest.mark.parametrize("n, copies", [(60, [25] + [1] * 59), (15, 12), (40, 30)])
def test_no_number_of_copies_gives_a_record_its_own_component(n, copies):
    data = np.random.default_rng(0).normal(size=(n, 8))

    def nearest(privacy):
        means = release(data.repeat(copies, 0), Gaussian(), 8, 30, privacy).model.components.means
        return np.linalg.norm(means[:, None] - data, axis=2).min()

    draws = [
        nearest(replace(OPEN, max_rounds=i)) for i in range(8)
    ]  # Any setting renews the noise.
    assert np.mean(draws) > 0.8 and min(draws) > 0.4 and nearest(OFF) < 0.01


def test_a_few_people_do_not_make_a_site_by_their_copies():
    with pytest.raises(TooFewRecords):
        release(np.random.default_rng(0).normal(size=(5, 4)).repeat(6, axis=0), Gaussian())


@pytest.mark.parametrize("d", [1, 4, 16, 60])
@pytest.mark.parametrize("covariance", ["full", "spherical"])
def test_eleven_ordinary_records_are_released(covariance, d):
    for data in np.random.default_rng(0).normal(size=(25, 11, d)):
        assert release(data, Gaussian(covariance), privacy=OPEN).n_records == 11


def test_the_far_one_of_eleven_does_not_count():
    for data in np.random.default_rng(0).normal(size=(10, 11, 2)):
        data[0] = 612.5, -405
        with pytest.raises(TooFewRecords):
            release(data, Gaussian())


def test_two_clusters_of_eleven_stay_apart():
    sites = np.random.default_rng(0).normal(size=(10, 22, 3)) + np.repeat([[0], [20]], 11, axis=0)
    means = [
        np.sort(release(s, Gaussian(), k=2).model.components.means.mean(axis=1)) for s in sites
    ]
    np.testing.assert_allclose(means, [[0, 20]] * 10, atol=2)
    np.testing.assert_allclose(np.mean(means, axis=0), [0, 20], atol=0.5)


def test_without_the_gate_copies_do_stand_out():
    case = make_case("gaussian-full", 300)
    model = release(joined(case.data, case.data[[5] * 50]), case.family, privacy=OFF).model
    assert standing(model, case, case.data[[5]]) > 5


@pytest.mark.parametrize("name", MAKERS)
def test_no_request_gets_a_component_of_few_records(name):
    case = make_case(name, 150)
    made = release(case.data, case.family, local=150 if "hmm" not in name else 30)
    assert made.model.weights.min() * made.n_records >= 11
    assert made.model.n_components <= 150 // 11
    with pytest.raises(TooFewRecords):
        release(take(case.data, range(10)), case.family)


def test_a_rare_level_is_not_named():
    case = make_case("mixed", 300)
    case.data.loc[:3, "c0"], case.data.loc[4:30, "c0"] = "leprosy", "asthma"
    text = release_json(release(case.data, case.family))
    assert "leprosy" not in text and "asthma" in text


def test_a_column_of_ids_or_measurements_taken_for_categories_names_nothing():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 2)), columns=["a", "b"])
    frame["name"] = [f"person{i}" for i in range(300)]
    levels = release(frame, Mixed(["a", "name"])).model.schema.levels
    assert levels == {"a": (), "name": ()}


def test_a_level_is_not_named_for_the_copies_of_one_record():
    case = make_case("mixed", 300)
    case.data.loc[0, "c0"] = "leprosy"
    data = joined(case.data, take(case.data, [0] * 20))
    assert "leprosy" not in release_json(release(data, case.family))


def test_a_lone_holder_of_a_withheld_level_leaves_no_share():
    frame = pd.DataFrame({"a": np.random.default_rng(0).normal(size=100), "ill": "no"})
    frame.loc[:1, "ill"] = "yes"
    assert release(frame, Mixed(["ill"]), 1, 1).model.components.probabilities[0, 1] < 1e-9


def test_a_site_of_free_text_has_nothing_to_release():
    with pytest.raises(TooFewRecords, match="count its terms"):
        release(pd.DataFrame({"text": [f"word{i}" for i in range(50)]}), Mixed(["text"]))


def test_a_rare_symbol_is_not_named_however_often_one_sequence_repeats_it():
    data = [*make_case("categorical-hmm", 100).data, np.array(["leprosy"] * 500)]
    assert "leprosy" not in release_json(release(data, CategoricalHMM(3)))


@pytest.mark.parametrize("form", [csr_array, np.asarray])
@pytest.mark.parametrize("tfidf", [False, True])
def test_a_rare_term_leaves_no_number(form, tfidf):
    counts = np.c_[make_case("vmf-text", 300).data.toarray(), np.zeros((300, 2))]
    counts[:4, -1], counts[:100, -2] = 3, 1
    components = release(form(counts), VonMisesFisher(tfidf), privacy=OPEN).model.components
    assert components.directions[:, -2].any()
    assert not any(
        array[..., -1].any() for array in (components.directions, components.frequencies)
    )


def with_column(kind, cells):
    """A family, and records whose last column holds these cells."""
    noise = np.random.default_rng(0).normal(size=(len(cells), 8, 2))
    if kind == "hmm":
        return GaussianHMM(2), [
            np.c_[steps, [c] * 8] for steps, c in zip(noise, cells, strict=True)
        ]
    values = np.c_[noise[:, 0], cells]
    if kind == "mixed":
        return Mixed(["a"]), pd.DataFrame(values, columns=list("abc")).assign(a=noise[:, 1, 0] > 0)
    return Gaussian(kind), values


KINDS = ["full", "tied", "diag", "spherical", "mixed", "hmm"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_column_with_few_observed_values_is_absent(kind):
    family, data = with_column(kind, np.r_[612.5 + np.arange(7), np.full(193, np.nan)])
    model = release(data, family).model
    assert model.absent_columns() == [model.schema.columns[-1]]
    assert model.components.floor[-1] == 0


@pytest.mark.parametrize("copies", [1, 30])
@pytest.mark.parametrize("kind", KINDS)
def test_the_one_value_of_an_otherwise_constant_column_leaves_no_trace(kind, copies):
    family, data = with_column(kind, np.r_[612.5, np.zeros(199)])
    document = json.loads(release_json(release(joined(data, take(data, [0] * copies)), family)))
    assert max(np.abs(np.array(a, float)).max() for a in document["components"].values()) < 20


@pytest.mark.parametrize("name", MAKERS)
def test_shares_carry_noise_and_the_same_request_gets_the_same_answer(name):
    case = make_case(name, 300)
    made = release(case.data, case.family, local=3)
    sizes = np.sort(made.model.weights) * 300
    assert not np.allclose(sizes, np.sort(np.bincount(made.model.predict(case.data))), atol=0.05)
    assert release_json(made) == release_json(release(case.data, case.family, local=3))


def test_log_privacy_does_not_betray_an_outlier():
    data = make_case("gaussian-full", 300).data
    plain, planted = (release(d, Gaussian()) for d in (data, joined(data, [[612.5, -405, 0, 0]])))
    assert planted.log_privacy == pytest.approx(plain.log_privacy, abs=0.6)
    assert -planted.model.score(joined(data, [[612.5, -405, 0, 0]])) > 100
