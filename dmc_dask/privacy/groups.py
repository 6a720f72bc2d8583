"""Sorting a site's records into groups that are large enough to speak for.

Each record joins one component, drawn from its posterior. That keeps the statistics unbiased,
and, unlike fractional shares, lets the gate say how many records stand behind each number.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dmc_dask.families.posterior import normalise
from dmc_dask.kernels.hashing import scramble
from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.outliers import Support, outlier_bounds
from dmc_dask.privacy.protections import protection_of
from dmc_dask.privacy.protections.base import Screen
from dmc_dask.privacy.records import SiteRecords
from dmc_dask.privacy.support import Censor, censor
from dmc_dask.records.blocks import Block, Sequences

_TILE = 128  # records whose posteriors stay in the cache
_LEAST_NATS = 10.0  # so that the tail of a normal in one column is not cut


@dataclass(frozen=True, eq=False)
class Grouping:
    """The rule that sorts and screens records; it is made on a sample, and holds for them all.

    model, log_weights: draw the groups.
    kept: which of the components are groups. Records drawn for another are left out.
    lowest: the least log density, per step, at which a record counts for its group.
    copies: the sorted fingerprints of often repeated records, and the weight of each copy.
    members: the distinct records of the sample as they count, and their groups.
    sampled: the sample's fingerprints, and what `_draw` gave for it.
    """

    model: Model
    log_weights: np.ndarray
    kept: np.ndarray
    salt: np.uint64
    lowest: float
    screen: Screen
    censor: Censor
    copies: tuple[np.ndarray, np.ndarray]
    members: tuple[Block, np.ndarray]
    sampled: tuple[np.ndarray, np.ndarray, np.ndarray]

    @cached_property
    def position(self) -> np.ndarray:
        """Each component's number among the groups; any valid one where it is not kept."""
        return np.maximum(np.cumsum(self.kept) - 1, 0)

    @cached_property
    def sizes(self) -> np.ndarray:
        """The groups' members in the sample."""
        return np.bincount(self.members[1])

    def __call__(self, block: Block) -> tuple[Block, np.ndarray, np.ndarray]:
        """The records as they may count, with weight 0 if left out; their groups; and whether
        each was drawn for a group at all.
        """
        prints = block.fingerprints()
        if np.array_equal(prints, self.sampled[0]):  # a small site is its own sample
            drawn, own = self.sampled[1:]
        else:
            scores = self.model.family.log_density(self.model.components, block)
            drawn, own = _draw(plain(scores), self.log_weights, _uniforms(prints, self.salt))
        groups = self.position[drawn]
        weights = self.kept[drawn] * (_per_step(own, block) >= self.lowest)
        repeated, factors = self.copies
        if len(repeated):
            at = np.minimum(np.searchsorted(repeated, prints), len(repeated) - 1)
            weights = weights * np.where(repeated[at] == prints, factors[at], 1)
        block = self.screen(block.reweighted(weights), groups, own)
        return self.censor(block, groups), groups, self.kept[drawn]


def group(
    model: Model, records: SiteRecords, support: Support, secret: bytes, merge: bool
) -> Grouping | None:
    """Groups that each keep enough of the sample after screening; None if there are none.

    With `merge`, the records of a component that is too small join others; else they are left out.
    """
    sample, prints, once = records.sample, records.prints, records.counted
    salt = np.uint64(int.from_bytes(secret[:8]))
    uniforms = _uniforms(prints, salt)
    scores = plain(model.family.log_density(model.components, sample))
    kept = np.ones(model.n_components, bool)
    while kept.any():
        log_weights = np.where(kept | (not merge), model.log_weights, -1e300)
        drawn, own = _draw(scores, log_weights, uniforms)
        groups = (np.cumsum(kept) - 1)[drawn]
        # A few far records could stretch the small group that they join, and so pass its screen.
        density, lowest = _per_step(own, sample), -np.inf
        if once.sum() > support.records + 1:  # else they are one group, with none to spare
            lowest = outlier_bounds(
                density[once], support, _LEAST_NATS, reach=0.5 + 15 / once.sum()
            )[0]
        member = kept[drawn] & (density >= lowest)
        sizes = np.bincount(groups[member & once], minlength=kept.sum())
        if sizes.min() >= support.records:
            counted = member & once
            members, own_groups = _some(sample, counted), groups[counted]
            screen = protection_of(model.family).screen(
                model.components[kept], members, own_groups, support
            )
            members = screen(members, own_groups, own[counted])
            near = members.record_weights() > 0
            members, own_groups = _some(members, near), own_groups[near]
            sizes = np.bincount(own_groups, minlength=len(sizes))
            if sizes.min() >= support.records:
                blank = censor(members, own_groups, len(sizes), support)
                further = member & ~once
                return Grouping(
                    model=model,
                    log_weights=log_weights,
                    kept=kept,
                    salt=salt,
                    lowest=lowest,
                    screen=screen,
                    censor=blank,
                    copies=_copies(prints[further], sizes[groups[further]] / support.records),
                    members=(blank(members, own_groups), own_groups),
                    sampled=(prints, drawn, own),
                )
        # Only the smaller half go at once, since their records may lift the others.
        small = np.argsort(sizes, kind="stable")[: -(-(sizes < support.records).sum() // 2)]
        kept[np.flatnonzero(kept)[small]] = False
    return None


def _some(block: Block, chosen: np.ndarray) -> Block:
    return block if chosen.all() else block[np.flatnonzero(chosen)]


def _per_step(log_densities: np.ndarray, block: Block) -> np.ndarray:
    return log_densities / block.lengths if isinstance(block, Sequences) else log_densities


def _copies(prints: np.ndarray, most: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the further copies, weights under which a record's copies add up to `most` at most."""
    repeated, first, further = np.unique(prints, return_index=True, return_counts=True)
    factors = most[first] / (further + 1)
    return repeated[factors < 1], factors[factors < 1]


def _uniforms(prints: np.ndarray, salt: np.uint64) -> np.ndarray:
    # From the record itself, so that it draws the same group in the sample and in the full pass.
    return (scramble(prints ^ salt) >> np.uint64(11)) * 2.0**-53


@kernel
def _draw(
    scores: np.ndarray, log_weights: np.ndarray, uniforms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A component for each record, from its posterior, and the record's log density under it."""
    k, n = scores.shape
    drawn, own = np.zeros(n, np.int64), np.empty(n)
    shares, left = np.zeros((k, _TILE)), np.zeros(_TILE)
    for start in range(0, n, _TILE):
        m = min(_TILE, n - start)
        for j in range(k):
            tile = scores[j, start : start + m]
            for i in range(m):
                shares[j, i] = tile[i]
        normalise(shares, log_weights, left)
        chosen, uniform = drawn[start : start + m], uniforms[start : start + m]
        for i in range(m):
            left[i] = uniform[i]
        for j in range(k - 1):
            for i in range(m):
                left[i] -= shares[j, i]
                chosen[i] += left[i] >= 0
        for i in range(m):
            own[start + i] = scores[chosen[i], start + i]
    return drawn, own
