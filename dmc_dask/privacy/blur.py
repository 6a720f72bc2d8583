"""Noise for the statistics of any family, measured in records' worth of variance.

Three kinds cover each other's gaps:

- Random weights on the real people. All answers are then exact for one perturbed set of records,
  so no number of requests can average this noise away or solve for it.
- Virtual records with signed weights. They give each component the same noise whatever its size,
  also in directions in which its few real records do not vary.
- Independent noise on tallies. It hides the lone holder of a level, transition or term that the
  model holds to be too rare for a virtual record to have.
"""

from __future__ import annotations

import hashlib
from dataclasses import replace

import numpy as np

from dmc_dask.families.arrays import Statistics
from dmc_dask.families.posterior import one_hot
from dmc_dask.kernels.hashing import scramble
from dmc_dask.mixture.em import Totals, tally
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.noisy import parameters_per_column, tally_units

_LEAST_DRAWS = 32


def seeded(*parts: bytes | str) -> np.random.Generator:
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))


def lasting_weights(people: np.ndarray, variance: float, secrets: list[bytes]) -> np.ndarray:
    """Weights of mean 1. people: a uint64 for each record, equal for those of one person.

    Each secret moves a weight up or down once, so part of the noise lasts as long as any of them.
    A variance of 1 makes one standard error, which is the most that positive weights can give.
    """
    step = np.sqrt((1 + min(variance, 1)) ** (1 / len(secrets)) - 1)
    weights = np.ones(len(people))
    for secret in secrets:
        key = np.frombuffer(hashlib.sha256(secret).digest(), np.uint64)[0]
        weights *= 1 + step * (2.0 * (scramble(scramble(people) ^ key) >> np.uint64(63)) - 1)
    return weights


def virtual_noise(model: Model, variances: np.ndarray, secret: bytes, parts: int = 1) -> Totals:
    """What variances[j] records would add to the error of component j's count and statistics.

    The same secret gives the same standard draws under another model.
    parts: among how many sites the drawing is shared.
    """
    k = model.n_components
    if model.family.has_terms(model.components):
        m = 1  # A virtual document holds a trace of every term, far less than their own noise.
    else:  # With fewer, the noise on a covariance would not have full rank.
        m = int(np.ceil(max(_LEAST_DRAWS, 8 * parameters_per_column(model)) / parts))
    labels = np.arange(k).repeat(m)
    drawn = model.family.sample(model.components, model.schema, labels, seeded(secret, "records"))
    weights = seeded(secret, "weights").normal(size=k * m) * np.sqrt(variances / m).repeat(m)
    # Families may skip responsibilities that are not positive, so the two signs go apart.
    responsibilities = one_hot(labels, k)
    added, taken = (
        tally(model, drawn, responsibilities * np.fmax(w, 0)) for w in (weights, -weights)
    )
    return added + taken.scaled(-1.0)


def with_tally_noise(
    model: Model, statistics: Statistics, variance: float, secret: bytes
) -> Statistics:
    """With noise of `variance` holders on every entry of every tally."""
    noisy = {}
    for name, unit in tally_units(model, statistics).items():
        array = getattr(statistics, name)
        noisy[name] = array + seeded(secret, name).normal(0, unit * np.sqrt(variance), array.shape)
    return replace(statistics, **noisy)
