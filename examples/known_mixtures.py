"""Random mixtures of five equal clusters, in the shapes of Merugu and Ghosh's Table 1.

The paper does not give its parameters, so these are our own: clusters that overlap a little.
"""

import numpy as np

from dmc_dask import CategoricalHMM, Gaussian, GaussianHMM, VonMisesFisher
from dmc_dask.families.gaussian.parameters import GaussianComponents
from dmc_dask.families.hmm.lengths import N_BINS, bins
from dmc_dask.families.hmm.parameters import NormalChains, SymbolChains
from dmc_dask.families.vmf.parameters import VmfComponents
from dmc_dask.mixture.model import Model
from dmc_dask.records.schema import Schema

K, STATES, STEPS = 5, 5, 30


def vectors(rng, d=8):
    roots = rng.normal(size=(K, d, 2 * d)) / np.sqrt(2 * d)
    parts = GaussianComponents(rng.normal(size=(K, d)), roots @ roots.mT, np.zeros(d), np.zeros(d))
    return _even(Gaussian(), Schema.positional(d), parts)


def directions(rng, d=100):
    means, none, zero = rng.normal(size=(K, d)), np.zeros(d), np.array(0.0)
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    parts = VmfComponents(means, rng.uniform(40, 80, K), none, zero, none, zero)
    return _even(VonMisesFisher(), Schema.positional(d), parts)


def symbols(rng, n_symbols=4):
    schema = Schema(("x0",), {"x0": tuple(map(str, range(n_symbols)))}, named=False)
    emissions = np.pad(_rows(rng, STATES, n_symbols), [(0, 0), (0, 0), (0, 1)])  # no other symbol
    return _even(CategoricalHMM(STATES), schema, SymbolChains(*_chain(rng), emissions))


def signals(rng, n_mix=4, channels=2):
    shape, none = (K, STATES, n_mix, channels), np.zeros(channels)
    normals = rng.normal(size=shape), rng.uniform(0.1, 0.5, shape), none, none
    parts = NormalChains(*_chain(rng), _rows(rng, STATES, n_mix), *normals)
    return _even(GaussianHMM(STATES, n_mix), Schema.positional(channels), parts)


def _chain(rng):
    return _rows(rng, STATES), _rows(rng, STATES, STATES), np.eye(N_BINS)[[bins(STEPS)] * K]


def _rows(rng, *shape):
    return rng.dirichlet(np.full(shape[-1], 0.5), (K, *shape[:-1]))


def _even(family, schema, components):
    return Model(family, schema, np.full(K, 1 / K), components)
