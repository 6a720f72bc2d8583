"""Numeric and categorical columns in one model."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score

from dmc_dask import DistributedMixture, DmcError, Gaussian, Mixed, Mixture, Privacy, load
from dmc_dask.mixture.em import m_step, tally
from dmc_dask.mixture.merge import SigmaPoints
from dmc_dask.protocol.files import release_json

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FAMILY = Mixed(["colour", "size"])


def table(n=400, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=n)
    frame = pd.DataFrame(rng.normal(size=(n, 2)) + 6 * labels[:, None], columns=["a", "b"])
    frame["colour"] = np.where(rng.random(n) < 0.2 + 0.6 * labels, "red", "blue").astype(object)
    frame["size"] = rng.integers(1, 4, size=n)
    return frame, labels


def levels_of(model, column):
    """The column's probabilities, as a frame of components x levels."""
    own = [i for i, (name, _) in enumerate(model.schema.slots) if name == column]
    names = [model.schema.slots[i][1] or "other" for i in own]
    return pd.DataFrame(model.components.probabilities[:, own], columns=names)


def test_missing_cells_are_marginalised():
    frame, _ = table()
    model = Mixture(2, FAMILY).fit(frame).model_
    holed = frame[:40].mask(np.random.default_rng(1).random((40, 4)) < 0.3)
    holed.iloc[0] = np.nan
    joint = np.tile(model.log_weights, (40, 1))
    for i, (a, b, colour, size) in enumerate(holed.itertuples(index=False)):
        numbers = np.array([a, b])
        seen = ~np.isnan(numbers)
        for j in range(2):
            mean, covariance = model.components.means[j], model.components.covariances[j]
            if seen.any():
                density = multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)])
                joint[i, j] += density.logpdf(numbers[seen])
            if pd.notna(colour):
                joint[i, j] += np.log(levels_of(model, "colour")[colour][j])
            if pd.notna(size):
                joint[i, j] += np.log(levels_of(model, "size")[str(int(size))][j])
    np.testing.assert_allclose(model.score_samples(holed), logsumexp(joint, axis=1), atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(holed)[0], model.weights)


def test_one_component_has_the_observed_shares():
    frame, _ = table()
    frame.loc[:150, "colour"] = None
    found = levels_of(Mixture(1, FAMILY).fit(frame).model_, "colour")
    assert found["red"][0] == pytest.approx(frame["colour"].value_counts(normalize=True)["red"])


def test_without_categorical_columns_it_is_gaussian(blobs):
    mixed, plain = (Mixture(2, family).fit(blobs[0]) for family in (Mixed(), Gaussian()))
    assert mixed.bic(blobs[0]) == pytest.approx(plain.bic(blobs[0]))


def test_parameters_are_counted():
    frame, _ = table()
    assert Mixture(2, FAMILY).fit(frame).model_.n_parameters == 2 * (2 + 3 + 1 + 2) + 1
    alone = Mixture(2, replace(FAMILY, covariance="spherical")).fit(frame[["colour", "size"]])
    assert alone.model_.n_parameters == 2 * (1 + 2) + 1


def test_samples_follow_the_probabilities():
    fitted = Mixture(2, FAMILY).fit(table()[0])
    drawn, labels = fitted.sample(20_000)
    shares = pd.crosstab(labels, drawn["size"].to_numpy(), normalize="index")
    np.testing.assert_allclose(shares, levels_of(fitted.model_, "size").iloc[:, :3], atol=0.02)


def test_representatives_are_exact():
    model = Mixture(2, FAMILY).fit(table()[0]).model_
    records = SigmaPoints.of(model, np.random.default_rng(0), 1e9).records
    again = m_step(model, tally(model, records, np.eye(2).repeat(len(records) // 2, axis=1)))
    for (_, ours), (_, theirs) in zip(
        again.components.items(), model.components.items(), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-9)


def test_columns_are_named_in_any_case_or_by_position():
    frame, labels = table()
    assert Mixed([" SIZE", "Colour"]) == FAMILY
    by_position = Mixture(2, Mixed([2, 3])).fit(frame.to_numpy())
    assert adjusted_rand_score(labels, by_position.predict(frame.to_numpy())) == 1
    assert by_position.model_.schema.levels == {"x2": ("blue", "red"), "x3": ("1", "2", "3")}


@pytest.mark.parametrize("categorical", [[-1], [1.5], [True], [""], None])
def test_bad_settings_are_refused(categorical):
    with pytest.raises(DmcError, match="categorical"):
        Mixed(categorical)


def test_a_name_that_no_column_has_is_refused():
    frame, family = table()[0], Mixed(["colour", "sise"])
    with pytest.raises(DmcError, match="sise"):
        Mixture(2, family).fit(frame)
    with pytest.raises(DmcError, match="sise"):
        DistributedMixture(2, family).fit([frame, frame[:300]])


def test_an_unseen_level_is_possible_and_neutral():
    frame, _ = table()
    fitted = Mixture(2, FAMILY).fit(frame)
    unseen, missing = (frame[:5].assign(a=3, b=3, colour=level) for level in ("mauve", None))
    assert np.isfinite(fitted.score_samples(unseen)).all()
    np.testing.assert_allclose(fitted.predict_proba(unseen), fitted.predict_proba(missing))


@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
@pytest.mark.parametrize("options", [{}, {"n_virtual": 0}, {"rounds": 2}])
def test_sites_differ_in_levels_and_columns(options):
    (first, labels), (second, _), (third, _) = (table(600, seed) for seed in range(3))
    sites = [first, second.replace({"size": {3: 4}}), third.drop(columns="colour")]
    model = DistributedMixture(2, FAMILY, n_init=2, **options).fit(sites).model_
    assert adjusted_rand_score(labels, model.predict(first)) == 1
    np.testing.assert_allclose(levels_of(model, "size").mean(), np.r_[3, 3, 2, 1, 0] / 9, atol=0.06)
    np.testing.assert_allclose(sorted(levels_of(model, "colour")["red"]), [0.2, 0.8], atol=0.08)


def release(frame, **options):
    fitted = DistributedMixture(2, FAMILY, local_components=2, n_virtual=0, n_init=1, **options)
    return fitted.fit([frame]).releases_[0]


def test_a_rare_level_is_not_revealed():
    frame, _ = table()
    frame.loc[:3, "colour"] = "mauve"
    assert "mauve" not in release_json(release(frame))
    assert "mauve" in release_json(release(frame, privacy=Privacy.off()))


def test_a_level_that_one_record_of_a_component_holds_leaves_no_trace():
    frame, labels = table()
    frame["colour"] = np.where(labels, "red", "blue")
    frame.loc[labels.argmax(), "colour"] = "blue"
    assert not levels_of(release(frame).model, "colour")["other"].any()


def test_a_column_with_few_answers_in_a_component_is_withheld():
    frame, labels = table()
    frame.loc[np.flatnonzero(labels)[10:], "colour"] = None
    model = release(frame).model
    totals = levels_of(model, "colour").sum(axis=1)[model.components.means[:, 0].argsort()]
    np.testing.assert_allclose(totals, [1, 0])


def test_shares_get_about_one_standard_error_of_noise():
    frame, labels = table()
    errors = []
    for dropped in range(20):
        model = release(frame.drop(index=dropped)).model
        shares = levels_of(model, "size").iloc[model.components.means[:, 0].argsort(), :3]
        exact = pd.crosstab(labels, frame["size"], normalize="index").to_numpy()
        errors.append((shares - exact) / np.sqrt(exact * (1 - exact) / 200))
    assert 0.75 < np.std(errors) < 1.3


@pytest.mark.parametrize(("name", "factor"), [("probabilities", 2), ("other", 0)])
def test_an_invalid_file_is_refused(name, factor, tmp_path):
    Mixture(2, FAMILY).fit(table()[0]).save(tmp_path / "good.json")
    file = json.loads((tmp_path / "good.json").read_text())
    file["components"][name] = (np.array(file["components"][name]) * factor).tolist()
    (tmp_path / "bad.json").write_text(json.dumps(file))
    with pytest.raises(DmcError, match=name):
        load(tmp_path / "bad.json")


def test_traits_name_columns_and_levels():
    model = Mixture(2, FAMILY).fit(table()[0]).model_
    traits = FAMILY.profile(model.components, model.weights, model.schema, top=3)
    high = traits[model.components.means[:, 0].argmax()]
    assert {trait.name for trait in high} == {"a", "b", "colour = red"}
    assert high[2].value == pytest.approx(0.8, abs=0.06)


@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
def test_heart_disease_by_hospital(data):
    frame = pd.read_csv(data / "heart_disease" / "heart_disease.csv")
    ill, hospital = frame.pop("label") > 0, frame.pop("site")
    frame["chol"] = frame["chol"].replace(0, np.nan)
    family = Mixed(["sex", "cp", "fbs", "restecg", "exang", "slope", "thal"])
    sites = [records for _, records in frame.groupby(hospital)]
    for fitted in (Mixture(2, family).fit(frame), DistributedMixture(2, family).fit(sites)):
        agreement = (fitted.predict(frame) == ill).mean()
        assert max(agreement, 1 - agreement) >= 0.78


def test_float32_levels_keep_their_spelling_beside_float64_columns():
    frame = pd.DataFrame({"size": np.arange(4.0), "dose": np.float32([0.1, 0.2, 0.1, 0.2])})
    assert Mixture(1, Mixed(["dose"])).fit(frame).model_.schema.levels == {"dose": ("0.1", "0.2")}
