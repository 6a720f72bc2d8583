"""How far stability lies from the Jaccard index of a bootstrap of the pooled records.

DMC_DATA=... PYTHONPATH=. python benchmarks/stability.py
"""

import warnings

import numpy as np
import pandas as pd
from sklearn.datasets import load_iris, load_wine
from timing import data_folder

from dmc_dask import Gaussian
from tests.centres import nhanes, pbc3
from tests.resampling import blobs, gaps_to_a_pooled_bootstrap


def simulated(rng):
    for apart in 4, 3, 2.5, 2:
        yield f"3 Gaussians, {apart} apart", blobs(apart, [1, 1, 1], 900, rng), 3
    yield "shares of 80%, 15% and 5%", blobs(4, [16, 3, 1], 900, rng), 3
    yield "240 people", blobs(3, [1, 1, 1], 240, rng), 3
    for true, k in (1, 2), (1, 3), (2, 3), (3, 5):
        yield f"{true} taken for {k}", blobs(5, [1] * true, 900, rng), k


def real(_):
    folder = data_folder()
    yield "iris", load_iris().data, 3
    yield "wine", load_wine().data[:, :6], 3
    yield "penguins", pd.read_csv(folder / "penguins/penguins.csv").iloc[:, :4].dropna(), 4
    for k in 2, 3:
        yield f"pbc3, k={k}", pbc3(folder)[0].dropna(), k
    yield "nhanes", nhanes(folder)[0].dropna(), 4


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for cases in simulated, real:
        rng, found = np.random.default_rng(0), {}
        for name, X, k in [*cases(rng), *cases(rng)]:
            gaps = gaps_to_a_pooled_bootstrap(np.asarray(X), k, Gaussian(), rng, 40)
            found.setdefault(name, []).extend(gaps)
        for name, gaps in (found | {"all": np.concatenate([*found.values()])}).items():
            print(
                f"{name:28} mean gap {np.abs(gaps).mean():.2f}, largest {max(gaps, key=abs):+.2f}"
            )
