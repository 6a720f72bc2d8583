"""Sorting a site's records into groups that are large enough to speak for.

Each record joins one component, drawn from its posterior. That keeps the statistics unbiased,
and, unlike fractional shares, lets the gate say how many records stand behind each number.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dmc_dask.families.base import Screen, Support, fences
from dmc_dask.families.blocks import Block, Sequences
from dmc_dask.families.hashing import count_votes, scramble
from dmc_dask.families.jit import kernel
from dmc_dask.families.posterior import posterior
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.support import Censor, censor

_LEAST_NATS = 10.0  # so that the tail of a normal in one column is not cut


@dataclass(frozen=True, eq=False)
class Grouping:
    """The rule that sorts and screens records; it is made on a sample, and holds for them all.

    model: draws the groups.
    kept: which of its components are groups. Records drawn for another are left out.
    lowest: the least log density, per step, at which a record counts for its group.
    copies: the sorted fingerprints of often repeated records, and the weight of each copy.
    members: the distinct records of the sample as they count, and their groups.
    sampled: the sample's fingerprints, and what `_draw` gave for it.
    """

    model: Model
    kept: np.ndarray
    salt: np.uint64
    screen: Screen
    censor: Censor
    lowest: float
    copies: tuple[np.ndarray, np.ndarray]
    members: tuple[Block, np.ndarray]
    sampled: tuple[np.ndarray, np.ndarray, np.ndarray]

    def __call__(self, block: Block, prints: np.ndarray) -> tuple[Block, np.ndarray]:
        """The records as they may count, with weight 0 if left out, and their groups."""
        drawn, own = self._drawn(block, prints)
        groups = np.maximum(np.cumsum(self.kept) - 1, 0)[drawn]
        weights = self.kept[drawn] * (_per_step(own, block) >= self.lowest)
        repeated, factors = self.copies
        if len(repeated):
            at = np.minimum(np.searchsorted(repeated, prints), len(repeated) - 1)
            weights = weights * np.where(repeated[at] == prints, factors[at], 1)
        block = self.screen(block.reweighted(weights), groups, own)
        return self.censor(block, groups), groups

    def _drawn(self, block: Block, prints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if np.array_equal(prints, self.sampled[0]):  # a small site is its own sample
            return self.sampled[1:]
        scores = self.model.family.log_density(self.model.components, block)
        return _draw(scores, self.model.log_weights, _uniforms(prints, self.salt))


def group(
    model: Model, sample: Block, support: Support, salt: np.uint64, merge: bool
) -> Grouping | None:
    """Groups that each keep enough of the sample after screening; None if there are none.

    With `merge`, the records of a component that is too small join others; else they are left out.
    """
    prints = sample.fingerprints()
    votes, uniforms = count_votes(prints), _uniforms(prints, salt)
    scores = model.family.log_density(model.components, sample)
    kept = np.ones(model.n_components, bool)
    while kept.any():
        drawing = kept if merge else np.ones_like(kept)
        drawn, own = _draw(scores[drawing], model.log_weights[drawing], uniforms)
        sampled, drawn = (prints, drawn, own), np.flatnonzero(drawing)[drawn]
        # A few far records could stretch the small group that they join, and so pass its screen.
        density = _per_step(own, sample)
        lowest = fences(density[votes > 0], support, _LEAST_NATS, reach=0.5)[0]
        member = kept[drawn] & (density >= lowest)
        sizes = np.bincount(drawn, votes * member, len(kept))[kept]
        if sizes.min() >= support.records:
            members, groups = _some(sample, member), (np.cumsum(kept) - 1)[drawn[member]]
            once = votes[member] > 0
            screen = model.family.screen(
                model.components[kept], _some(members, once), groups[once], support
            )
            members = screen(members, groups, own[member])
            counted = once & (members.record_weights() > 0)
            sizes = np.bincount(groups[counted], minlength=len(sizes))
            if sizes.min() >= support.records:
                copies = _copies(prints[member], once, sizes[groups] / support.records)
                members, groups = _some(members, counted), groups[counted]
                blank = censor(members, groups, len(sizes), support)
                rules = (salt, screen, blank, lowest, copies)
                return Grouping(
                    model[drawing], kept[drawing], *rules, (blank(members, groups), groups), sampled
                )
        # Only the smaller half go at once, since their records may lift the others.
        small = np.argsort(sizes, kind="stable")[: -(-(sizes < support.records).sum() // 2)]
        kept[np.flatnonzero(kept)[small]] = False
    return None


def _some(block: Block, chosen: np.ndarray) -> Block:
    return block if chosen.all() else block[np.flatnonzero(chosen)]


def _per_step(log_densities: np.ndarray, block: Block) -> np.ndarray:
    return log_densities / block.lengths if isinstance(block, Sequences) else log_densities


def _copies(
    prints: np.ndarray, once: np.ndarray, most: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Weights under which one record's copies weigh no more than one member of the least group."""
    repeated, first, further = np.unique(prints[~once], return_index=True, return_counts=True)
    factors = most[~once][first] / (further + 1)
    return repeated[factors < 1], factors[factors < 1]


def _uniforms(prints: np.ndarray, salt: np.uint64) -> np.ndarray:
    # From the record itself, so that it draws the same group in the sample and in the full pass.
    return (scramble(prints ^ salt) >> np.uint64(11)) * 2.0**-53


def _draw(
    scores: np.ndarray, log_weights: np.ndarray, uniforms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A component for each record, and the record's log density under it. Spoils `scores`."""
    log_likelihood = posterior(scores, log_weights)
    drawn = _invert_cumulative(scores, uniforms)
    share = np.maximum(scores[drawn, np.arange(len(drawn))], 1e-300)
    return drawn, log_likelihood + np.log(share) - log_weights[drawn]


@kernel
def _invert_cumulative(shares: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    drawn, below = np.zeros(len(uniforms), np.int64), np.zeros(len(uniforms))
    for share in shares[:-1]:
        for i in range(len(uniforms)):
            below[i] += share[i]
            drawn[i] += below[i] <= uniforms[i]
    return drawn
