"""How far one model lies from another."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dmc_dask.mixture.model import Model
from dmc_dask.mixture.virtual import VirtualSample


class Estimate(NamedTuple):
    value: float
    standard_error: float

    @classmethod
    def mean_of(cls, values: np.ndarray) -> Estimate:
        return cls(float(values.mean()), float(values.std(ddof=1) / np.sqrt(len(values))))


def compare(p: Model, q: Model, n: int, seed: int) -> tuple[Estimate, np.ndarray]:
    """KL(p || q) in nats, and the share of p in each component of q, from up to n draws.

    Both models must have the same schema.
    """
    virtual = VirtualSample.of(p, seed)
    drawn = virtual.pilot(min(n, max(virtual.chunk_size, 100)), "divergence")
    shares, log_likelihood = q.posterior(drawn)
    return Estimate.mean_of(p.log_likelihood(drawn) - log_likelihood), shares.mean(axis=1)
