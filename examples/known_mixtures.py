"""Random mixtures of five equal clusters, in the shapes of Merugu and Ghosh's Table 1.

The paper does not give its parameters, so these are our own: clusters that overlap a little. Each
is written as a model file, as docs/formats.md describes, and loaded from there.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from dmc_dask import load

K, STATES = 5, 5
N_BINS, BIN_OF_30_STEPS = 75, 14


def vectors(rng, d=8):
    roots = rng.normal(size=(K, d, 2 * d)) / np.sqrt(2 * d)
    arrays = {"means": rng.normal(size=(K, d)), "covariances": roots @ roots.mT, **_no_floors(d)}
    return _even({"name": "gaussian", "covariance": "full"}, d, arrays)


def directions(rng, d=100):
    means = rng.normal(size=(K, d))
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    arrays = {"directions": means, "concentrations": rng.uniform(40, 80, K)}
    arrays |= {"frequencies": np.zeros(d), "smoothing": 0.0, "text": 0.0}
    return _even({"name": "vmf"}, d, arrays)


def symbols(rng, n_symbols=4):
    emissions = np.pad(_rows(rng, STATES, n_symbols), [(0, 0), (0, 0), (0, 1)])  # no other symbol
    arrays, levels = {**_chain(rng), "emissions": emissions}, list(map(str, range(n_symbols)))
    return _even({"name": "categorical-hmm", "n_states": STATES}, 1, arrays, {"x0": levels})


def signals(rng, n_mix=4, channels=2):
    shape = (K, STATES, n_mix, channels)
    arrays = {"means": rng.normal(size=shape), "variances": rng.uniform(0.1, 0.5, shape)}
    arrays |= {**_chain(rng), "mixing": _rows(rng, STATES, n_mix), **_no_floors(channels)}
    return _even({"name": "gaussian-hmm", "n_states": STATES, "n_mix": n_mix}, channels, arrays)


def _no_floors(d):
    return {"floor": np.zeros(d), "constant": np.zeros(d)}


def _chain(rng):
    starts, transitions = _rows(rng, STATES), _rows(rng, STATES, STATES)
    lengths = np.eye(N_BINS)[[BIN_OF_30_STEPS] * K]
    return {"starts": starts, "transitions": transitions, "lengths": lengths}


def _rows(rng, *shape):
    return rng.dirichlet(np.full(shape[-1], 0.5), (K, *shape[:-1]))


def _even(family, n_columns, arrays, levels=None):
    document = {
        "format": "dmc-model",
        "version": 2,
        "family": family,
        "named": False,
        "columns": n_columns,
        "levels": levels or {},
        "reading": {},
        "weights": [1 / K] * K,
        "components": arrays,
    }
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.json")
        file.write_text(json.dumps(document, default=np.ndarray.tolist))
        return load(file)
