"""Records of three well-separated clusters for each family, for the tests that cover them all."""

from typing import Any, NamedTuple

import numpy as np

import dmc_dask


class Case(NamedTuple):
    family: Any
    data: Any
    labels: np.ndarray


def gaussian(covariance, missing=0.0):
    def make(labels, rng):
        centres = np.array([[0, 0, 0, 0], [9, 9, 0, 9], [0, 9, 9, -9]])
        records = centres[labels] + rng.normal(size=(len(labels), 4))
        records[:, :2][rng.random((len(labels), 2)) < missing] = np.nan
        return dmc_dask.Gaussian(covariance), records

    return make


MAKERS = {
    "gaussian-full": gaussian("full"),
    "gaussian-tied": gaussian("tied"),
    "gaussian-diag": gaussian("diag"),
    "gaussian-spherical": gaussian("spherical"),
    "gaussian-gaps": gaussian("full", missing=0.2),
}


def make_case(name, n=600, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=n)
    return Case(*MAKERS[name](labels, rng), labels)


def take(data, index):
    """Some records of an array, sparse matrix, frame or list of sequences."""
    if isinstance(data, list):
        return [data[i] for i in index]
    return data.iloc[index] if hasattr(data, "iloc") else data[index]


def split(case, n_sites):
    return [take(case.data, rows) for rows in np.array_split(np.arange(len(case.labels)), n_sites)]
