"""The kernels against plain centred NumPy and SciPy, and EM against scikit-learn."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.mixture import GaussianMixture

from dmc_dask import Gaussian, Mixture
from dmc_dask.families.gaussian import marginals
from dmc_dask.families.gaussian.kernels import TILE
from dmc_dask.families.gaussian.parameters import GaussianComponents, floored
from dmc_dask.mixture.em import expect, m_step
from dmc_dask.mixture.model import Model
from dmc_dask.records.blocks import Table
from dmc_dask.records.schema import Schema

TYPES = ["full", "tied", "diag", "spherical"]


def random_model(covariance, k, d, apart, rng):
    factors = rng.normal(size=(k, d, d)) / np.sqrt(d)
    matrices = factors @ factors.mT + 0.3 * np.eye(d)
    if covariance == "diag":
        matrices *= np.eye(d)
    stored = matrices.diagonal(0, 1, 2).copy() if covariance == "diag" else matrices
    components = GaussianComponents(
        apart * rng.normal(size=(k, d)), stored, np.zeros(d), np.zeros(d)
    )
    weights = rng.dirichlet(np.full(k, 20))
    return Model(Gaussian(covariance), Schema.positional(d), weights, components), matrices


def reference(model, matrices, records):
    """Log densities, and expected deviations and their products, by conditioning row by row."""
    (k, d), n = model.components.means.shape, len(records)
    scores, first, second = np.zeros((k, n)), np.zeros((k, n, d)), np.zeros((k, n, d, d))
    for j, (mean, matrix) in enumerate(zip(model.components.means, matrices, strict=True)):
        for i, record in enumerate(records):
            seen = ~np.isnan(record)
            deviation, inner = (record - mean)[seen], matrix[np.ix_(seen, seen)]
            gain = np.linalg.solve(inner, matrix[seen]).T
            quadratic = deviation @ np.linalg.solve(inner, deviation)
            scores[j, i] = -0.5 * (quadratic + np.linalg.slogdet(2 * np.pi * inner)[1])
            first[j, i] = gain @ deviation
            second[j, i] = np.outer(first[j, i], first[j, i]) + matrix - gain @ matrix[seen]
    return scores, first, second


@pytest.mark.parametrize("covariance", ["full", "diag"])
@pytest.mark.parametrize("missing", [0, 0.3])
@pytest.mark.parametrize(
    ("k", "d", "apart"), [(1, 1, 1), (3, 2, 1), (9, 5, 1), (2, 8, 1e6), (3, 13, 1), (2, 33, 1e6)]
)
def test_statistics_agree_with_a_centred_reference(covariance, missing, k, d, apart):
    rng = np.random.default_rng(d)
    model, matrices = random_model(covariance, k, d, apart, rng)
    records = model.draw(150, rng)[0].values
    records[rng.random(records.shape) < missing] = np.nan
    if missing:
        records[40:60, -1] = np.nan
    block = Table.of_values(records)
    scores, first, second = reference(model, matrices, records)
    np.testing.assert_allclose(
        model.family.log_density(model.components, block), scores, 1e-9, 1e-9
    )

    joint = scores + model.log_weights[:, None]
    shares = np.exp(joint - np.logaddexp.reduce(joint, axis=0))
    totals, products = expect(model, block), np.einsum("kn,knij->kij", shares, second)
    close = {"rtol": 1e-8, "atol": 1e-8}
    np.testing.assert_allclose(totals.counts, shares.sum(axis=1), **close)
    np.testing.assert_allclose(
        totals.statistics.first, np.einsum("kn,kni->ki", shares, first), **close
    )
    expected = products.diagonal(0, 1, 2) if covariance == "diag" else products
    np.testing.assert_allclose(totals.statistics.second, expected, **close)
    np.testing.assert_allclose(totals.statistics.observed, shares @ ~np.isnan(records), **close)


@pytest.mark.parametrize(
    ("k", "d", "apart"), [(1, 20, 1), (3, 21, 1e6), (4, 50, 0.3), (5, 22, 1), (11, 23, 0.3)]
)
def test_rows_with_any_share_of_gaps_agree_with_the_reference(k, d, apart):
    rng = np.random.default_rng(d)
    model, matrices = random_model("full", k, d, apart, rng)
    records, weights = model.draw(201, rng)[0].values, rng.uniform(0, 2, 201)
    records[rng.random(records.shape) < rng.uniform(-0.1, 1.1, (201, 1))] = np.nan
    records[40:45] = np.where(np.arange(d) < 3, 0.5, np.nan) + model.components.means[0]
    assert 100 < len(marginals.suited(records)) < 170
    block, close = Table.of_values(records).reweighted(weights), {"rtol": 1e-8, "atol": 1e-8}
    scores, first, second = reference(model, matrices, records)
    np.testing.assert_allclose(model.family.log_density(model.components, block), scores, **close)

    joint = scores + model.log_weights[:, None]
    likelihoods = np.logaddexp.reduce(joint, axis=0)
    weighted, totals = np.exp(joint - likelihoods) * weights, expect(model, block)
    assert totals.log_likelihood == pytest.approx(likelihoods @ weights, rel=1e-10)
    np.testing.assert_allclose(totals.counts, weighted.sum(axis=1), **close)
    for found in totals.statistics, model.family.statistics(model.components, block, weighted):
        np.testing.assert_allclose(found.first, np.einsum("kn,kni->ki", weighted, first), **close)
        products = np.einsum("kn,knij->kij", weighted, second)
        np.testing.assert_allclose(found.second, products, **close)
        np.testing.assert_allclose(found.observed, weighted @ ~np.isnan(records), **close)


def test_many_gaps_in_nearly_collinear_columns_of_any_units():
    rng, units = np.random.default_rng(0), np.logspace(-6, 6, 24)
    factors = rng.normal(size=(24, 4))
    matrix = factors @ factors.T + 1e-6 * np.eye(24)
    records = rng.multivariate_normal(np.zeros(24), matrix, 120)
    records[rng.random(records.shape) < 0.6] = np.nan
    stored = (matrix * units * units[:, None])[None]
    components = GaussianComponents(np.zeros((1, 24)), stored, np.zeros(24), np.zeros(24))
    model = Model(Gaussian(), Schema.positional(24), np.ones(1), components)
    assert len(marginals.suited(records)) > 100
    totals, density = expect(model, Table.of_values(records * units)), 0
    for record, seen in zip(records, ~np.isnan(records), strict=True):
        density += multivariate_normal(cov=matrix[np.ix_(seen, seen)]).logpdf(record[seen])
        density -= np.log(units[seen]).sum()
    assert totals.log_likelihood == pytest.approx(density, abs=1e-5)
    # In whitened columns, an error in the narrow directions shows as plainly as in the wide ones.
    whitener = np.linalg.inv(np.linalg.cholesky(matrix))
    found = totals.statistics.second[0] / units / units[:, None]
    error = found - reference(model, [matrix], records)[2][0].sum(axis=0)
    assert np.abs(whitener @ error @ whitener.T).max() < 1e-6 * len(records)


@pytest.mark.parametrize("n", [1, *(TILE + more for more in (-1, 0, 1, 7, 8, TILE)), 1000 * TILE])
@pytest.mark.parametrize("d", [1, 3, 8, 12])
@pytest.mark.parametrize("gap", [False, True])
def test_no_cell_beyond_the_records_counts(n, d, gap):
    rng = np.random.default_rng(n + d)
    model, _ = random_model("full", 3, d, 1e3, rng)
    drawn, labels = model.draw(n, rng)
    padded = np.full((n + 16, d), np.inf)
    padded[8:-8] = drawn.values
    weights = np.ones(n)
    if gap:  # found only after all the other records have been summed
        padded[-9], weights[-1] = np.nan, 0
    totals = expect(model, Table.of_values(padded[8:-8]).reweighted(weights))
    deviations = drawn.values - model.components.means[labels]
    shares = (labels == np.arange(3)[:, None]) * weights
    expected = np.einsum("kn,ni,nj->kij", shares, deviations, deviations, optimize=True)
    np.testing.assert_allclose(totals.statistics.second, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("d", [6, 120])
def test_densities_agree_with_scipy(d):
    rng = np.random.default_rng(0)
    model, matrices = random_model("full", 3, d, 1, rng)
    records = rng.normal(size=(300, d))
    parts = zip(model.weights, model.components.means, matrices, strict=True)
    density = sum(w * multivariate_normal(mean, matrix).pdf(records) for w, mean, matrix in parts)
    np.testing.assert_allclose(model.score_samples(records), np.log(density), rtol=1e-12)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance", TYPES)
def test_an_em_step_equals_scikit_learns(covariance):
    rng = np.random.default_rng(1)
    records = random_model("full", 3, 4, 1, rng)[0].draw(500, rng)[0].values
    theirs = GaussianMixture(
        3, covariance_type=covariance, reg_covar=0, max_iter=1, warm_start=True, random_state=0
    ).fit(records)
    family, block = Gaussian(covariance), Table.of_values(records)
    start = family.from_external(theirs, family.survey(block), block.schema)
    model = Model(family, block.schema, *start)
    stepped = m_step(model, expect(model, block))
    theirs.fit(records)
    np.testing.assert_allclose(stepped.score_samples(records), theirs.score_samples(records), 1e-10)
    assert stepped.n_parameters == round(
        (theirs.bic(records) - theirs.aic(records)) / (np.log(len(records)) - 2)
    )


@pytest.mark.parametrize(("covariance", "d"), [("full", 11), ("full", 70), ("diag", 5)])
def test_samples_and_representatives_have_the_components_moments(covariance, d):
    rng = np.random.default_rng(2)
    model, matrices = random_model(covariance, 1, d, 3, rng)
    corners, _ = model.family.representatives(model.components, model.schema, rng)
    for records, tolerance in (corners, 1e-12), (model.draw(100_000, rng)[0], 0.04):
        np.testing.assert_allclose(
            records.values.mean(axis=0), model.components.means[0], atol=tolerance
        )
        np.testing.assert_allclose(np.cov(records.values.T, bias=True), matrices[0], atol=tolerance)


def test_marginalising_removes_the_bias_of_dropping_rows():
    records = np.random.default_rng(3).multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 5000)
    records[records[:, 0] > 0, 1] = np.nan
    fitted = Mixture(1, tol=1e-7).fit(records)
    assert np.nanmean(records[:, 1]) < -0.6
    np.testing.assert_allclose(fitted.means_[0], 0, atol=0.06)
    np.testing.assert_allclose(fitted.covariances_[0], [[1, 0.9], [0.9, 1]], atol=0.08)


@pytest.mark.parametrize("d", [2, 8, 100])
def test_an_indefinite_covariance_is_floored_to_a_near_one(d):
    rng = np.random.default_rng(d)
    noise = rng.normal(size=(50, d, d))
    covariances = np.eye(d) + noise + noise.mT
    mended = floored(covariances, np.full(d, 1e-6))
    assert np.linalg.eigvalsh(covariances).min() < -1
    assert (np.linalg.cholesky(mended).diagonal(0, 1, 2) ** 2 > 0.9e-6).all()
    assert np.abs(mended).max() < 100 * np.abs(covariances).max()
