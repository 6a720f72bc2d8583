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

from dmc_dask.families.posterior import one_hot
from dmc_dask.kernels.hashing import scramble
from dmc_dask.mixture.em import Totals, tally
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.noisy import parameters_per_column
from dmc_dask.records.blocks import Block

_LEAST_DRAWS = 32


def seeded(*parts: bytes | str) -> np.random.Generator:
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))


def leading_bits(values: np.ndarray) -> np.ndarray:
    """Without the last bits, which may depend on the number of threads or on the compiler.

    The cut lies a little below round numbers, since a share of 1/4 may be computed as just less.
    The signs of zero and of NaN go too, since a model loses them on its way to a remote site.
    """
    values = np.where(np.isnan(values), np.nan, values + 0.0)
    return (values.view(np.uint64) + np.uint64(1 << 12)) >> np.uint64(36)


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


def draws_per_component(model: Model, parts: int) -> int:
    """Of virtual records, at each of the `parts` sites among which the drawing is shared."""
    if model.family.has_terms(model.components):
        return 1  # A virtual document holds a trace of every term, far less than their own noise.
    # With fewer, the noise on a covariance would not have full rank.
    return int(np.ceil(max(_LEAST_DRAWS, 8 * parameters_per_column(model)) / parts))


def virtual_records(model: Model, m: int, variance: float, secret: bytes) -> Block:
    """`m` from each component in turn, whose signed weights have this variance in all.

    The same secret gives the same standard draws under another model.
    """
    labels = np.arange(model.n_components).repeat(m)
    drawn = model.family.sample(model.components, model.schema, labels, seeded(secret, "records"))
    return drawn.reweighted(seeded(secret, "weights").normal(0, np.sqrt(variance / m), len(labels)))


def virtual_noise(model: Model, drawn: Block) -> Totals:
    """The totals of `virtual_records`, each under its own component."""
    k = model.n_components
    own, weights = one_hot(np.arange(k).repeat(len(drawn) // k), k), drawn.record_weights()
    # Families may skip weights that are not positive, so the two signs go apart.
    halves = (replace(drawn, weights=np.fmax(sign * weights, 0)) for sign in (1, -1))
    added, taken = (tally(model, half, own) for half in halves)
    return added + taken.scaled(-1.0)
