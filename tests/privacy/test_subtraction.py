"""Two answers that are one record apart do not give that record."""

from dataclasses import replace

import numpy as np
import pytest

from dmc_dask import Gaussian, Privacy
from dmc_dask.errors import TooFewRecords
from dmc_dask.privacy import gate
from tests.makers import MAKERS, make_case, take
from tests.privacy.releasing import OPEN, joined, release

SLOW = pytest.mark.slow


def first_releases(before, after, family, privacy):
    return [release(data, family, 1, 1, privacy).model for data in (before, after)]


def many_requests(before, after, family, privacy):
    """Each side is the mean of the answers to many requests, which all get noise of their own."""
    models = []
    for data in before, after:
        asked = (replace(privacy, max_rounds=i) for i in range(25))
        answers = [release(data, family, 1, 1, policy).model for policy in asked]
        arrays = {
            name: np.mean([getattr(model.components, name) for model in answers], axis=0)
            for name in ("means", "covariances")
        }
        models.append(replace(answers[0], components=replace(answers[0].components, **arrays)))
    return models


def error_ratio(answers, covariance, n, d, privacy=OPEN, trials=150):
    """The error of the best blend of the linear and the eigenvector estimate, to the mean's."""
    rng, records, clues = np.random.default_rng(n + d), [], []
    for _ in range(trials):
        data = rng.normal(size=(n + 1, d))
        moved = rng.permutation(data)  # Else one row's lasting weight would serve in every trial.
        try:
            old, new = (
                m.components for m in answers(data[:n], moved, Gaussian(covariance), privacy)
            )
        except TooFewRecords:  # A group of eleven has no record to spare.
            continue
        linear = (n + 1) * (new.means[0] - old.means[0])
        change = (n + 1) * new.covariances[0] - n * old.covariances[0]
        if change.ndim == 1:
            leading = np.sqrt(np.maximum(change, 0)) * np.sign(linear)
        else:
            values, vectors = np.linalg.eigh(change)
            leading = vectors[:, -1] * np.sqrt(abs(values[-1])) * np.sign(vectors[:, -1] @ linear)
        # The attacker is even told the cluster's exact mean.
        records.append(data[n] - data[:n].mean(axis=0))
        clues.append(np.c_[linear, leading])
    assert len(records) > trials / 2
    records, clues = np.concatenate(records), np.concatenate(clues)
    residuals = records - clues @ np.linalg.lstsq(clues, records)[0]
    return np.linalg.norm(residuals) / np.linalg.norm(records)


@SLOW
@pytest.mark.parametrize(
    "covariance, n, d",
    [
        *[(covariance, 11, 4) for covariance in ("full", "tied", "diag", "spherical")],
        ("full", 11, 1),
        ("full", 14, 16),
        ("spherical", 14, 16),
        ("full", 40, 40),
        ("diag", 30, 7),
        ("tied", 100, 2),
        ("full", 1000, 16),
    ],
)
def test_the_best_estimate_is_hardly_better_than_the_mean(covariance, n, d):
    assert error_ratio(first_releases, covariance, n, d, trials=min(30 + 1800 // d, 800)) >= 0.95


@SLOW
@pytest.mark.parametrize("covariance", ["full", "spherical"])
def test_nor_is_it_with_more_columns_than_records(covariance):
    assert error_ratio(first_releases, covariance, 11, 16) >= 0.95


@SLOW
@pytest.mark.parametrize("covariance, n, d", [("full", 12, 4), ("full", 30, 16), ("diag", 30, 16)])
def test_many_requests_do_not_average_the_noise_away(covariance, n, d, monkeypatch):
    assert error_ratio(many_requests, covariance, n, d, trials=max(40, 640 // d)) >= 0.9
    monkeypatch.setattr(gate, "LASTING", 0)
    assert error_ratio(many_requests, covariance, n, d, trials=15) < 0.87


def test_it_is_the_gate_that_stops_the_estimate():
    assert error_ratio(first_releases, "full", 15, 6, trials=150) >= 0.95
    assert error_ratio(first_releases, "full", 15, 6, Privacy.off(), trials=10) < 0.01


def rank_of_added(name, answers, privacy, trials):
    """The mean share of other records whose likelihood gains less than the added one's."""
    case, ranks = make_case(name, 400), []
    cluster = np.flatnonzero(case.labels == 0)
    before, others = take(case.data, cluster[:60]), take(case.data, cluster[60:])
    for i in range(trials):
        old, new = answers(before, joined(before, take(others, [i])), case.family, privacy)
        gains = new.score_samples(others) - old.score_samples(others)
        ranks.append((np.delete(gains, i) < gains[i]).mean())
    return np.mean(ranks)


@SLOW
@pytest.mark.parametrize("name", MAKERS)
def test_the_added_record_is_not_picked_out_from_its_like(name):
    gated, exact = (rank_of_added(name, first_releases, p, 20) for p in (OPEN, Privacy.off()))
    assert gated < 0.9 and gated < exact
