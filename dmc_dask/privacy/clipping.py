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
from dmc_dask.kernels.simd import LANES, if_above, item, load, log, minimum, splat, store, total
from dmc_dask.mixture.model import Model
from dmc_dask.records.blocks import Block

_DRAWS = 128  # from each component; they give the deviation of its log density to about a tenth
_DRAWN_CELLS = 1 << 16  # wide records vary less, and need fewer
_TAIL = 3.0  # in a likelihood, an excess counts by its logarithm, and only up to e^3 reaches
_TILE = 128  # records whose responsibilities stay in the cache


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
    sums, each = np.zeros((3, len(scores))), levels.shape[1] > 1
    weight, level, per_record = np.zeros(_TILE), np.zeros(_TILE), np.empty(_TILE)
    for c in range(len(bounds) - 1):
        first, end = bounds[c], bounds[c + 1]
        posterior, row = np.zeros((end - first, _TILE)), np.zeros(_TILE)
        for start in range(0, len(weights), _TILE):
            n = min(_TILE, len(weights) - start)
            for i in range(_TILE):
                weight[i] = item(weights, start + i) if i < n else 0.0
            for j in range(first, end):
                for i in range(n):
                    posterior[j - first, i] = item(scores, j * len(weights) + start + i)
            normalise(posterior, log_weights[first:end], per_record)
            for j in range(first, end):
                for i in range(n):
                    row[i] = item(scores, j * len(weights) + start + i)
                for i in range(n if each else 0):
                    level[i] = item(levels, j * len(weights) + start + i)
                count = clipped = log_likelihood = splat(0.0)
                for i in range(0, n, LANES):
                    own = load(posterior, (j - first) * _TILE + i)
                    share = if_above(own, 1e-13, own * load(weight, i), 0.0)
                    usual = load(level, i) if each else splat(levels[j, 0])
                    ratio = if_above(share, 0.0, (usual - load(row, i)) * (1 / reach[j]), 0.0)
                    part, counted = share, load(per_record, i)
                    if total(if_above(ratio, 1.0, 1.0, 0.0)):
                        part = if_above(ratio, 1.0, share / ratio, share)
                        excess = reach[j] * (1 + minimum(log(ratio), _TAIL))
                        joint = log_weights[j] + usual - excess
                        counted = if_above(ratio, 1.0, joint - log(own), counted)
                    store(row, i, part)
                    count, clipped = count + share, clipped + part
                    log_likelihood += share * counted
                for i in range(n):
                    scores[j, np.uint64(start + i)] = row[i]
                sums[0, j] += total(count)
                sums[1, j] += total(clipped)
                sums[2, j] += total(log_likelihood)
    return sums
