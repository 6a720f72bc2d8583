"""Simulated trials with known clusters and outcomes, and tables at a known model."""

from dataclasses import replace

import numpy as np
import pandas as pd

from dmc_dask import Gaussian, Mixture, describe

COLUMNS = ["a", "b", "c"]
DEATHS, STAYS, LIVES = np.array([[0.2, 0.4, 0.6], [10, 11, 13], [100, 200, 300]])
OUTCOMES = ["died", "stay", "days:event:200"]


def trial(n, apart=3.0, seed=0):
    """Three clusters of unit variance, and each person's true one."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(3, size=n)
    values = np.eye(3)[truth] * apart / np.sqrt(2) + rng.normal(size=(n, 3))
    life, followed = np.ceil(rng.exponential(LIVES[truth])), rng.integers(50, 600, n)
    return pd.DataFrame(values, columns=COLUMNS).assign(
        died=(rng.random(n) < DEATHS[truth]) * 1,
        stay=rng.normal(STAYS[truth], 2),
        days=np.minimum(life, followed),
        event=(life <= followed) * 1,
        arm=rng.choice(["drug", "placebo"], n),
    ), truth


def dealt(frame, n_sites=4):
    return [frame.iloc[i::n_sites] for i in range(n_sites)]


def true_model(apart=3.0):
    model = Mixture(3, Gaussian("diag")).fit(trial(300, 10)[0][COLUMNS]).model_
    means, variances = np.eye(3) * apart / np.sqrt(2), np.ones((3, 3))
    components = replace(model.components, means=means, covariances=variances)
    return replace(model, weights=np.full(3, 1 / 3), components=components)


def tables(model, sites, **options):
    return describe(model, sites, rounds=0, **options).tables
