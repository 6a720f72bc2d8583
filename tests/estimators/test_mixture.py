import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from dmc_dask import DmcError, Gaussian, Mixture
from dmc_dask.errors import DmcWarning
from dmc_dask.mixture.fitting import fit_source
from dmc_dask.records.blocks import Table
from dmc_dask.records.source import Source


@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
@parametrize_with_checks([Mixture(), Mixture(2, Gaussian("diag"), n_init=1)])
def test_scikit_learns_checks(estimator, check):
    if estimator.n_components > 1 and "sample_weight_equivalence" in check.func.__name__:
        estimator = clone(estimator).set_params(n_components=1)  # random starts see the copies
    check(estimator)


def test_a_grid_search_over_a_pipeline_finds_two_blobs(blobs):
    grid = {"mixture__n_components": [1, 2, 12], "mixture__family": [Gaussian(), Gaussian("diag")]}
    folds = KFold(3, shuffle=True, random_state=0)
    search = GridSearchCV(make_pipeline(StandardScaler(), Mixture()), grid, cv=folds).fit(blobs[0])
    assert search.best_params_["mixture__n_components"] == 2


def test_a_grid_search_reaches_the_familys_settings():
    records = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 300)
    family, grid = Gaussian("spherical"), {"family__covariance": ["diag", "full"]}
    search = GridSearchCV(Mixture(family=family), grid).fit(records)
    assert (search.best_estimator_.family, family) == (Gaussian("full"), Gaussian("spherical"))


@pytest.mark.parametrize("covariance", ["full", "tied", "diag", "spherical"])
def test_fits_are_as_good_as_scikit_learns(covariance):
    records = load_iris().data + np.random.default_rng(0).uniform(-0.05, 0.05, (150, 4))
    theirs = GaussianMixture(3, covariance_type=covariance, n_init=4, random_state=0).fit(records)
    ours = Mixture(3, Gaussian(covariance)).fit(records)
    assert ours.score(records) > theirs.score(records) - 0.02
    assert ours.bic(records) < theirs.bic(records) + 6


def test_without_a_tolerance_it_runs_max_iter_iterations(blobs):
    assert Mixture(2, max_iter=7, tol=0).fit(blobs[0]).n_iter_ == 7


def test_weights_shift_the_fit(blobs):
    fitted = Mixture(2).fit(blobs[0], sample_weight=1 + 2 * blobs[1])
    np.testing.assert_allclose(fitted.weights_, [0.75, 0.25], atol=1e-6)


def test_threads_do_not_change_the_model():
    block = Table.of_values(np.random.default_rng(0).normal(size=(60_000, 3)))
    one, three = (
        fit_source(Source.of(block, threads), Gaussian(), 3, np.random.default_rng(0), 1, 3).model
        for threads in (1, 3)
    )
    np.testing.assert_array_equal(one.components.covariances, three.components.covariances)


def test_frames_are_matched_by_name(blobs):
    frame = pd.DataFrame(blobs[0] * [1, -5], columns=["a", "b"])
    fitted = Mixture(2).fit(frame)
    other = frame[["b", "a"]].rename(columns={"a": " A"}).assign(note="text")
    np.testing.assert_array_equal(fitted.score_samples(other), fitted.score_samples(frame))
    with pytest.warns(DmcWarning, match="lack 'b'"):
        np.testing.assert_array_equal(fitted.predict(frame[["a"]]), fitted.predict(frame))


def test_the_input_and_numpys_global_generator_are_untouched(blobs):
    records, state = blobs[0], np.random.get_state()[1].copy()  # noqa: NPY002
    records.flags.writeable = False
    Mixture(2, random_state=None).fit(records).sample(5)
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_saving_replaces_nothing_unasked(blobs, tmp_path):
    (tmp_path / "model.json").write_text("precious")
    with pytest.raises(DmcError, match="already exists"):
        Mixture(2).fit(blobs[0]).save(tmp_path / "model.json")
    assert (tmp_path / "model.json").read_text() == "precious"


@pytest.mark.parametrize(
    "settings",
    [{"n_components": 0}, {"n_components": 2.5}, {"n_init": 0}, {"tol": -1}, {"family": "full"}],
)
def test_bad_settings_are_named(blobs, settings):
    with pytest.raises(DmcError, match=next(iter(settings))):
        Mixture(**settings).fit(blobs[0])


def test_an_infinite_cell_is_located(blobs):
    blobs[0][6, 1] = np.inf
    with pytest.raises(DmcError, match="'x1', row 7 is infinite"):
        Mixture(2).fit(blobs[0])


def test_a_frame_with_a_key_is_refused(blobs):
    frame = pd.DataFrame(blobs[0], columns=["a", "b"]).assign(customer_id=range(200))
    with pytest.raises(DmcError, match=r"(?s)'customer_id' looks like.*drop such columns"):
        Mixture(2).fit(frame)
    assert Mixture(2).fit(frame.to_numpy()).n_features_in_ == 3


def test_a_dask_frame_gives_what_its_pandas_frame_gives():
    import dask.dataframe as dd

    frame = load_iris(as_frame=True).data
    lazy = dd.from_pandas(frame, npartitions=3)
    np.testing.assert_array_equal(Mixture(3).fit_predict(lazy), Mixture(3).fit_predict(frame))


def test_weights_that_add_up_to_one_give_the_unweighted_fit():
    X = load_iris().data
    shares = Mixture("auto").fit(X, sample_weight=np.full(150, 1 / 150))
    assert shares.score(X) == pytest.approx(Mixture("auto").fit(X, sample_weight=1).score(X))


def test_predicting_a_frame_in_other_units_warns():
    frame = load_iris(as_frame=True).data.set_axis(list("abcd"), axis=1)
    with pytest.warns(DmcWarning, match="'a' is about .* Check that its units agree"):
        Mixture(3).fit(frame).predict(frame.assign(a=frame["a"] * 100))


def test_no_cell_of_a_dask_frame_comes_back_in_a_warning(recwarn):
    dd = pytest.importorskip("dask.dataframe")
    frame = load_iris(as_frame=True).data.set_axis(list("abcd"), axis=1)
    fitted, other = Mixture(3).fit(frame), frame.assign(a=frame["a"] * 100)
    assert len(fitted.predict(dd.from_pandas(other, npartitions=1))) == 150
    assert not [each for each in recwarn if "is about" in str(each.message)]
