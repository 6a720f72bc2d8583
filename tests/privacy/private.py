"""A table with every type of column, and a test of how well neighbouring data can be told apart."""

import numpy as np
import pandas as pd
from scipy.stats import beta

from dmc_dask import Privacy
from dmc_dask.families.tabular import Tabular
from dmc_dask.privacy import noise

TYPED = Tabular(["sex"], {"smoker": "flag", "visits": "count", "stage": "ordinal"}, {"crp": "log"})
RANGES = {"age": (0, 100), "crp": (0.1, 500), "smoker": (0, 1), "visits": (0, 40), "stage": (1, 4)}
CLINIC = Privacy(epsilon=1, bounds=RANGES, levels={"sex": ["F", "M"]})


def clinic(n, seed=0):
    """Two clusters that differ in every column, and the cluster of each row."""
    rng = np.random.default_rng(seed)
    ill = rng.random(n) < 0.4
    columns = {
        "age": rng.normal(45 + 25 * ill, 8),
        "crp": rng.lognormal(1 + 2 * ill, 0.6),
        "smoker": 1.0 * (rng.random(n) < 0.15 + 0.5 * ill),
        "visits": 1.0 * rng.poisson(1 + 6 * ill),
        "stage": 1.0 + rng.binomial(3, 0.2 + 0.5 * ill),
        "sex": np.where(rng.random(n) < 0.7 - 0.4 * ill, "F", "M"),
    }
    return pd.DataFrame(columns), ill


def shown_epsilon(statistic, before, after, trials):
    """A lower bound on epsilon, at 99.9% confidence, from one threshold on a statistic."""
    pilot, scores = (
        [np.array([statistic(data) for _ in range(n)]) for data in (before, after)]
        for n in (10, trials)
    )
    threshold = (np.median(pilot[0]) + np.median(pilot[1])) / 2
    false, true = ((s > threshold).sum() for s in scores)
    least_true = beta.ppf(5e-4, true, trials - true + 1) if true else 1e-9
    return np.log(least_true / beta.ppf(1 - 5e-4, false + 1, trials - false + 1e-9))


def with_less_noise(monkeypatch):
    scale = noise.scale
    monkeypatch.setattr(noise, "scale", lambda *given: scale(*given) / 200)
