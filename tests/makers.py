"""Records of three well-separated clusters for each family, for the tests that cover them all."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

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


def symbols(labels, rng):
    """Sticky, alternating and cycling sequences of unequal length."""
    letters = np.array(["a", "b", "c", "d"])
    moves = np.array([[0.91, 0.03, 0.03, 0.03], [0.03, 0.03, 0.91, 0.03], [0.03, 0.91, 0.03, 0.03]])
    paths = (rng.choice(4, rng.integers(12, 30), p=moves[label]) for label in labels)
    return dmc_dask.CategoricalHMM(4), [letters[(p.cumsum() + rng.integers(4)) % 4] for p in paths]


def signals(n_mix, missing=0.0):
    def make(labels, rng):
        levels = np.array([[[0, 0], [4, 4]], [[0, 4], [4, 0]], [[8, 0], [8, 4]]])
        sequences = []
        for label in labels:
            states = (rng.random(rng.integers(8, 20)) < 0.2).cumsum() + rng.integers(2)
            steps = levels[label, states % 2] + rng.normal(size=(len(states), 2))
            sequences.append(np.where(rng.random(steps.shape) < missing, np.nan, steps))
        return dmc_dask.GaussianHMM(2, n_mix), sequences

    return make


def directions(d):
    def make(labels, rng):
        noise = rng.normal(size=(len(labels), d)) * np.array([0.1, 0.15, 0.2])[labels, None]
        return dmc_dask.VonMisesFisher(), np.eye(3, d)[labels] + noise

    return make


def documents(tfidf):
    def make(labels, rng):
        rates = 0.03 + 0.4 * (np.arange(300) // 40 == labels[:, None])
        return dmc_dask.VonMisesFisher(tfidf), csr_array(rng.poisson(rates))

    return make


def mixed(n_numeric):
    def make(labels, rng):
        columns = {f"n{j}": rng.normal(4.0 * (labels == j)) for j in range(n_numeric)}
        names = [f"c{j}" for j in range(10 - 2 * n_numeric)]
        for name in names:
            levels = np.where(
                rng.random(len(labels)) < 0.8, labels, rng.integers(4, size=len(labels))
            )
            columns[name] = rng.permutation(["red", "green", "blue", "grey"])[levels]
        frame = pd.DataFrame(columns)
        return dmc_dask.Mixed(names), frame.mask(rng.random(frame.shape) < 0.05)

    return make


MAKERS = {
    "gaussian-full": gaussian("full"),
    "gaussian-tied": gaussian("tied"),
    "gaussian-diag": gaussian("diag"),
    "gaussian-spherical": gaussian("spherical"),
    "gaussian-gaps": gaussian("full", missing=0.2),
    "mixed": mixed(n_numeric=3),
    "mixed-levels-alone": mixed(n_numeric=0),
    "vmf-sphere": directions(3),
    "vmf-embeddings": directions(50),
    "vmf-text": documents(tfidf=False),
    "vmf-tfidf": documents(tfidf=True),
    "categorical-hmm": symbols,
    "gaussian-hmm": signals(n_mix=1),
    "gaussian-hmm-mixed-gaps": signals(n_mix=2, missing=0.1),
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
