"""How far one model lies from another."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dmc_dask.families.schema import union
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.virtual import VirtualSample


class Estimate(NamedTuple):
    value: float
    standard_error: float

    @classmethod
    def mean_of(cls, values: np.ndarray) -> Estimate:
        return cls(float(values.mean()), float(values.std(ddof=1) / np.sqrt(len(values))))


def sampled_kl(p: Model, q: Model, n: int, seed: int) -> Estimate:
    """KL(p || q) in nats, from n records drawn from p."""
    schema = union([q.schema, p.schema])
    p, q = p.conform(schema), q.conform(schema)
    drawn = VirtualSample.of(p, seed).pilot(n, "divergence")
    return Estimate.mean_of(p.log_likelihood(drawn) - q.log_likelihood(drawn))
