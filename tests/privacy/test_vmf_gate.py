"""No record can be read off a release of directions."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import normalize

from dmc_dask import DistributedMixture, Privacy, VonMisesFisher
from dmc_dask.errors import TooFewRecords
from dmc_dask.families.vmf.sampling import draw
from dmc_dask.privacy.local import Request, fit_and_release
from dmc_dask.protocol.files import release_json
from dmc_dask.records.convert import as_block
from dmc_dask.records.schema import Schema
from dmc_dask.records.source import Source
from tests.makers import make_case, split
from tests.privacy.releasing import OPEN

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FAMILY = VonMisesFisher()
both_forms = pytest.mark.parametrize("form", [np.array, csr_array])


def source(X):
    return Source.of(as_block(X, FAMILY))


def released(X, k=3, family=FAMILY, privacy=OPEN):
    return fit_and_release("site", source(X), Request(family, k, k, privacy))[0].model


def embeddings(d, kappa, n=300):
    rng = np.random.default_rng(0)
    return draw(np.eye(2, d), np.full(2, float(kappa)), rng.integers(2, size=n), rng)


def counts(spare=10):
    """Documents of three topics, with some last terms that none holds."""
    case = make_case("vmf-text", n=300)
    return np.pad(case.data.toarray(), [(0, 0), (0, spare)]).astype(float), case.labels


@pytest.mark.parametrize("copies", [1, 30])
@pytest.mark.parametrize("d", [5, 100])
def test_an_outlier_leaves_no_trace(d, copies):
    outlier = np.eye(d)[-1]
    X = np.vstack([embeddings(d, 1e5), *[outlier] * copies])
    assert np.abs(released(X).components.directions @ outlier).max() < 2e-3
    assert (released(X, privacy=Privacy.off()).components.directions @ outlier).max() > 5e-3


@both_forms
@pytest.mark.parametrize("d", [4, 200])
def test_repeated_rows_are_not_released_exactly(form, d):
    rows = np.zeros((3, d))
    rows[:, :4] = [[9, 1, 1, 2], [1, 9, 2, 1], [2, 1, 9, 1]]
    directions = released(form(rows.repeat(20, axis=0)), k=5).components.directions
    assert (directions @ normalize(rows).T).max() < 1 - 1e-6


@both_forms
@pytest.mark.parametrize("tfidf", [False, True])
def test_rare_terms_are_not_revealed(form, tfidf):
    X, labels = counts()
    X[np.flatnonzero(labels == 0)[:4], -1] = 3  # four at the site
    X[[np.flatnonzero(labels == topic)[:2] for topic in range(3)], -2] = 1  # two in each component
    X[0, -3] = 2
    X = np.vstack([X, *[X[0]] * 9])  # one document, ten times
    X[np.flatnonzero(labels == 1)[:30], -4] = 1
    model = released(form(X), family=VonMisesFisher(tfidf))
    components = model.components
    assert components.directions[:, -4].any()
    assert not components.directions[:, -3:].any()
    assert not components.frequencies[-3:].any()


@pytest.mark.filterwarnings("error::dmc_dask.errors.DmcWarning")
@pytest.mark.parametrize("tfidf", [False, True])
def test_sites_may_list_their_own_terms_and_name_no_rare_one(tfidf):
    X, labels = counts(spare=0)
    frame = pd.DataFrame(X).add_prefix("term")
    sites = [frame[labels != topic][topic::3] for topic in range(3)]
    sites = [site.loc[:, site.any()].copy() for site in sites]
    sites[0]["secret"] = np.arange(len(sites[0])) < 4
    fitted = DistributedMixture(3, VonMisesFisher(tfidf), rounds=1).fit(sites)
    assert not any("secret" in release_json(release) for release in fitted.releases_)
    assert adjusted_rand_score(labels, fitted.predict(frame)) > 0.95
    assert adjusted_rand_score(labels[sites[0].index], fitted.predict(sites[0])) > 0.95


def test_a_site_whose_terms_are_all_rare_releases_nothing_and_the_run_goes_on():
    case = make_case("vmf-text", 240, 2)
    with pytest.raises(TooFewRecords, match="nothing to release"):
        released(csr_array(np.eye(100)[:60] + np.eye(100)[40:]))
    assert DistributedMixture(3, case.family).fit(split(case, 4)).predict(case.data).shape == (240,)


def test_further_terms_leave_the_mean_records_as_they_are():
    model = released(pd.DataFrame(counts()[0]).add_prefix("term"))
    more = (*model.schema.columns, *(f"other{i}" for i in range(500)))
    means = model.conform(Schema(more)).components.means
    np.testing.assert_allclose(means[:, :-500], model.components.means)


@both_forms
@pytest.mark.parametrize("kind", ["text", "embeddings"])
def test_subtracting_two_releases_does_not_give_the_record(form, kind):
    X, k = (counts()[0], 3) if kind == "text" else (embeddings(100, 300), 2)

    def cosines(privacy):
        """Between each record left out and the difference in the released sums."""
        whole = released(form(X), k, privacy=privacy)
        for i in range(10):
            rest = released(form(np.delete(X, i, axis=0)), k, privacy=privacy)
            sums = [n * m.weights @ m.components.means for n, m in ((300, whole), (299, rest))]
            own = whole.components.directions
            # Only what a record does not share with its cluster is its secret.
            pair = np.array([X[i], sums[0] - sums[1]])
            record, difference = normalize(pair - pair @ np.linalg.pinv(own) @ own)
            yield record @ difference

    assert np.mean(list(cosines(OPEN))) < 0.15
    assert np.mean(list(cosines(Privacy.off()))) > 0.9


def test_subtraction_gives_little_where_many_columns_vary_together():
    rng = np.random.default_rng(0)
    n, d = 60, 400
    axes, exact, found = normalize(rng.normal(size=(3, d))), [], []
    for _ in range(40):
        traits = 0.25 * rng.normal(size=(n, 2))
        X = normalize(axes[0] + traits @ axes[1:] + 0.02 * rng.normal(size=(n, d)))
        whole, rest = (released(own, 1).components.means[0] for own in (X, X[1:]))
        exact.extend(axes[1:] @ (X[0] - X.mean(axis=0)))
        found.extend(axes[1:] @ (whole - rest) * n)
    # One standard error on each release gives about 11; independent columns would give 1.
    assert np.std(np.subtract(found, exact)) > 5 * np.std(exact)


@pytest.mark.parametrize("kappa", [50, 1e6])
def test_a_direction_gets_about_one_standard_error_of_noise(kappa):
    rng, found = np.random.default_rng(0), []
    for _ in range(8):
        X = draw(np.eye(1, 200), np.array([kappa]), np.zeros(500, int), rng)
        exact, noisy = normalize([X.mean(axis=0)])[0], released(X, k=1).components
        noise, error = (np.linalg.norm(exact - to) for to in (noisy.directions[0], np.eye(200)[0]))
        found.append([noise / error, noisy.concentrations[0]])
    ratio, concentration = np.mean(found, axis=0)
    assert 0.75 < ratio < 1.3
    assert concentration == pytest.approx(kappa, rel=0.25)
