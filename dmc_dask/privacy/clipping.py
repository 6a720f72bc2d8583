"""Clipping, for any family: no record may move a component by more than a bounded amount.

A record's *excess* under a component is how many nats less likely it is than the component's own
records usually are. For a Gaussian that is half the squared distance in whitened coordinates, less
its mean. A record whose excess e is beyond the component's `reach` counts reach / e times in its
statistics, so its square stays at the radius however far out it lies. It is never dropped.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dmc_dask.families.posterior import normalise
from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.seeds import generator
from dmc_dask.kernels.simd import LANES
from dmc_dask.mixture.model import Model
from dmc_dask.records.blocks import Block

_DRAWS = 128  # from each component; they give the deviation of its log density to about a tenth
_DRAWN_CELLS = 1 << 16  # wide records vary less, and need fewer
_TAIL = 3.0  # in a likelihood, an excess counts by its logarithm, and only up to e^3 reaches


@dataclass(frozen=True, eq=False)
class Radii:
    """By component: how far below its peak a record usually lies, and the reach from there."""

    usual: np.ndarray
    reach: np.ndarray

    @classmethod
    def of(cls, model: Model, sizes: np.ndarray) -> Radii:
        """sizes: about how many people each component has. No real record plays a part."""
        family, k = model.family, model.n_components
        if family.has_terms(model.components):  # A document has length 1, and so is bounded.
            return cls.unbounded(k)
        m = int(np.clip(_DRAWN_CELLS // len(model.schema.columns), 16, _DRAWS))
        labels = np.arange(k).repeat(m)
        drawn = family.sample(model.components, model.schema, labels, generator(0, "radii"))
        below = family.peaks(model.components, drawn) - family.log_density(model.components, drawn)
        own = below[labels, np.arange(k * m)].reshape(k, m)
        spread = own.std(axis=1)
        # For Gaussians, the first bound is about 1.3 times the radius that holds 99.9%. Under the
        # second, one record at most doubles a variance, so repeated steps cannot stretch a small
        # component out to it.
        return cls(own.mean(axis=1), np.minimum(4 + 7 * spread, np.maximum(sizes / 4, 2 * spread)))

    @classmethod
    def unbounded(cls, k: int) -> Radii:
        return cls(np.zeros(k), np.full(k, np.inf))

    def factors(self, model: Model, block: Block, scores: np.ndarray) -> np.ndarray:
        """How much each record counts for each component, given their (k, n) log densities."""
        excess = self.levels(model, block) - scores
        reach = np.broadcast_to(self.reach[:, None], excess.shape)
        return np.divide(reach, excess, out=np.ones(excess.shape), where=excess > reach)

    def levels(self, model: Model, block: Block) -> np.ndarray:
        """The log density at which a record's excess is 0; (k, n) or (k, 1)."""
        return np.asarray(model.family.peaks(model.components, block) - self.usual[:, None])


@kernel
def clip_responsibilities(
    scores: np.ndarray,
    levels: np.ndarray,
    reach: np.ndarray,
    log_weights: np.ndarray,
    bounds: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """Turn the log densities of several mixtures into weighted, clipped responsibilities.

    Mixture c has the components bounds[c]:bounds[c + 1]. For each component, this returns the sum
    of its responsibilities before and after clipping, and its part of the clipped log-likelihood.
    """
    n, step = scores.shape[1], int(levels.shape[1] > 1)
    sums, per_record = np.zeros((3, len(scores))), np.empty(n + -n % LANES)
    for c in range(len(bounds) - 1):
        first, end = bounds[c], bounds[c + 1]
        posterior = np.zeros((end - first, len(per_record)))
        for j in range(first, end):
            for i in range(n):
                posterior[j - first, i] = scores[j, i]
        normalise(posterior, log_weights[first:end], per_record)
        for j in range(first, end):
            row, own, level, radius = scores[j], posterior[j - first], levels[j], reach[j]
            count = lost = log_likelihood = 0.0
            for i in range(n):
                excess, share = level[i * step] - row[i], own[i] * weights[i]
                if own[i] < 1e-13:
                    row[i] = 0.0
                    continue
                count += share
                if excess > radius:
                    row[i] = share * radius / excess
                    lost += share - row[i]
                    counted = radius * (1 + min(np.log(excess / radius), _TAIL))
                    joint = log_weights[j] + level[i * step] - counted
                    log_likelihood += share * (joint - np.log(own[i]))
                else:
                    row[i] = share
                    log_likelihood += share * per_record[i]
            sums[0, j], sums[1, j], sums[2, j] = count, count - lost, log_likelihood
    return sums
