"""The gate for hidden Markov models."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from dmc_dask.families import one_hot
from dmc_dask.families.hmm import lengths
from dmc_dask.families.hmm.chain import longest_first
from dmc_dask.families.hmm.estep import APART, run_estep
from dmc_dask.families.hmm.parameters import NormalChains, NormalMoments, SymbolChains, SymbolCounts
from dmc_dask.privacy.outliers import Support, outlier_bounds
from dmc_dask.privacy.protections.base import Protection, Screen
from dmc_dask.privacy.protections.gaussian import without_outliers
from dmc_dask.privacy.protections.ratios import (
    Ratios,
    coarsened,
    jitter,
    noisy_counts,
    noisy_moments,
)
from dmc_dask.records.blocks import BLOCK_CELLS, Sequences
from dmc_dask.records.schema import Schema


class ChainProtection(Protection):
    def _bottoms(self, statistics: Any) -> dict[str, np.ndarray]:
        """What the M-step divides each statistic by."""
        return {name: array.sum(axis=-1, keepdims=True) for name, array in statistics.items()}

    def screen(
        self, components: Any, sample: Sequences, groups: np.ndarray, support: Support
    ) -> Screen:
        """Leave out what is unlikely step for step, and crop what is long enough to dominate."""
        own = (
            self.family.log_density(components, sample)[groups, np.arange(len(sample))]
            / sample.lengths
        )
        members = [groups == j for j in range(len(components))]
        lowest = np.array([outlier_bounds(own[member], support, 0.5)[0] for member in members])
        caps = np.array([2 * _common_length(sample.lengths[m], support) for m in members])

        def screen(block: Sequences, groups: np.ndarray, own: np.ndarray) -> Sequences:
            return block.reweighted(own >= lowest[groups] * block.lengths).cropped(caps[groups])

        return screen

    def reset(self, components: Any, sample: Sequences, groups: np.ndarray) -> Any:
        return self.family.of_groups(components, sample, groups, 2)

    def group_statistics(self, components: Any, block: Sequences, groups: np.ndarray) -> Any:
        """Each statistic gets a last axis, with the five sums of `Ratios`."""
        order, own_bins = longest_first(block), lengths.bins(block.lengths)
        weights, whole = block.record_weights(), np.ones((1, len(block)))
        packed, per_group = self.family.packed(components, block.steps), []
        size = max(8, BLOCK_CELLS // (packed.n_sums + self.family.n_states**2 + lengths.N_BINS))
        for j in range(len(components)):
            members = order[((groups == j) & (weights > 0))[order]]
            sums: dict[str, Any] = {}
            for some in np.array_split(members, len(members) // size + 1):
                apart = run_estep(APART, packed.single(j), block, some, whole)[1]
                each = self.family.named(apart, np.eye(lengths.N_BINS)[own_bins[some]])
                bottoms = self._bottoms(each)
                for name, top in each.items():
                    sums[name] = sums.get(name, 0) + Ratios.sums(top, bottoms[name], weights[some])
            per_group.append(sums)
        return replace(each, **{name: np.array([g[name] for g in per_group]) for name in sums})

    def _protect_chain(self, statistics: Any, rng: np.random.Generator) -> Any:
        """Add noise to the chain's statistics; those of the emissions already have it."""
        histograms = Ratios.of(statistics.lengths).top
        coarse = np.array([coarsened(histogram) for histogram in histograms])
        return replace(
            statistics,
            starts=noisy_counts(statistics.starts, rng),
            transitions=noisy_counts(statistics.transitions, rng),
            lengths=jitter(coarse, coarse, rng),
        )


class SymbolProtection(ChainProtection):
    def protect(
        self,
        components: SymbolChains,
        counts: np.ndarray,
        statistics: SymbolCounts,
        schema: Schema,
        rng: np.random.Generator,
    ) -> SymbolCounts:
        emissions = noisy_counts(statistics.emissions, rng)
        emissions[..., -1] *= emissions[..., -1] >= 1  # or samples would hold nameless symbols
        return self._protect_chain(replace(statistics, emissions=emissions), rng)


class NormalProtection(ChainProtection):
    def survey(self, sample: Sequences, support: Support) -> NormalChains:
        if not support.site:
            return self.family.survey(sample)
        # One sequence's many steps would pass for the support of an outlying value.
        (low, high), few = _ranges(sample), Support(support.site, 0, 0)
        width = _middle(high - low)
        far = (low < outlier_bounds(low, few, width)[0]) | (
            high > outlier_bounds(high, few, width)[1]
        )
        usual = sample if far.any(axis=1).all() else sample[~far.any(axis=1)]
        base = self.family.survey(replace(usual, steps=without_outliers(usual.steps, support)))
        return replace(base, lengths=self.family.survey(sample).lengths)

    def _bottoms(self, statistics: NormalMoments) -> dict[str, np.ndarray]:
        moments = dict.fromkeys(("first", "second"), statistics.observed)
        return super()._bottoms(statistics) | moments

    def records_per_component(self, base: NormalChains) -> int:
        """Enough sequences to give each normal 40 steps."""
        steps = lengths.typical(base.lengths)[0]
        return max(16, int(40 * self.family.n_states * self.family.n_mix / steps))

    def screen(
        self, components: NormalChains, sample: Sequences, groups: np.ndarray, support: Support
    ) -> Screen:
        """Also leave out a sequence with an extreme step, for which a state may have formed."""
        (lows, highs), boxes = _ranges(sample), []
        for j in range(len(components)):
            low, high = lows[groups == j], highs[groups == j]
            least_width = np.fmax(_middle(high - low) / 4, 3 * np.sqrt(components.floor))
            boxes.append(
                [
                    outlier_bounds(low, support, least_width)[0],
                    outlier_bounds(high, support, least_width)[1],
                ]
            )
        box, rest = np.array(boxes), super().screen(components, sample, groups, support)

        def screen(block: Sequences, groups: np.ndarray, own: np.ndarray) -> Sequences:
            low, high = _ranges(block)
            outside = (low < box[groups, 0]) | (high > box[groups, 1])
            return rest(block.reweighted(~outside.any(axis=1)), groups, own)

        return screen

    def reset(
        self, components: NormalChains, sample: Sequences, groups: np.ndarray
    ) -> NormalChains:
        base = self.family.survey(sample[sample.record_weights() > 0])
        # A normal that served only screened-out sequences still stands where they are.
        responsibilities = one_hot(groups, len(components)) * sample.record_weights()
        statistics = self.family.statistics(components, sample, responsibilities)
        components = self.family.maximise(
            components.sharing(base), responsibilities.sum(axis=1), statistics
        )
        return super().reset(components.without_unseen(statistics.observed), sample, groups)

    def protect(
        self,
        components: NormalChains,
        counts: np.ndarray,
        statistics: NormalMoments,
        schema: Schema,
        rng: np.random.Generator,
    ) -> NormalMoments:
        first, second, observed = noisy_moments(
            components.filled[0], components.floor, statistics.first, statistics.second, counts, rng
        )
        mixing = noisy_counts(statistics.mixing, rng)
        noisy = replace(statistics, mixing=mixing, first=first, second=second, observed=observed)
        return self._protect_chain(noisy, rng)

    def disclose(
        self, components: NormalChains, statistics: NormalMoments, rng: np.random.Generator
    ) -> NormalChains:
        components = components.without_unseen(statistics.observed)
        known = ~components.normals.absent.all(axis=0)
        floor = np.where(known, components.floor, 0) * rng.lognormal(-0.25, 0.25, known.shape)
        return replace(components, floor=floor, constant=components.constant * known)


def _common_length(sizes: np.ndarray, support: Support) -> int:
    """A length that several sequences reach."""
    return int(np.sort(sizes)[-1 - min(support.records - 1, len(sizes) // 4)])


def _ranges(block: Sequences) -> list[np.ndarray]:
    """Each sequence's least and greatest value in each column."""
    return [
        extreme.reduceat(block.steps.values, block.offsets[:-1]) for extreme in (np.fmin, np.fmax)
    ]


def _middle(values: np.ndarray) -> np.ndarray:
    """Each column's median, in which NaN counts as 0."""
    return np.median(np.nan_to_num(values), axis=0)
