"""Hidden Markov models whose states emit a Gaussian, or a mixture of them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.base import Screen, Support, Trait, fences, top_traits
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.families.gaussian.parameters import GaussianComponents
from dmc_dask.families.hmm import exchange, lengths, starts
from dmc_dask.families.hmm.chain import HiddenMarkov, check_size
from dmc_dask.families.hmm.estep import Packed, Sums
from dmc_dask.families.hmm.overlaps import log_overlaps
from dmc_dask.families.hmm.parameters import (
    NormalChains,
    NormalMoments,
    check_distributions,
    distributions,
    divide,
    mixed_moments,
    occupancy,
    shares_of_normals,
)
from dmc_dask.families.hmm.protection import blur_counts, blur_moments
from dmc_dask.families.hmm.recursions import LEAST
from dmc_dask.families.posterior import one_hot
from dmc_dask.kernels.draws import outcomes
from dmc_dask.kernels.jit import plain
from dmc_dask.records.blocks import Sequences, Table
from dmc_dask.records.schema import Schema

MAX_MIX = 64
_STEPS = Gaussian("diag")  # what holds for its rows holds for steps: floors, units, absent columns
_SURVEYED = 50_000  # steps


@dataclass(frozen=True)
class GaussianHMM(HiddenMarkov[NormalChains, NormalMoments]):
    """Each component is a hidden Markov model of (steps, channels) arrays.

    A state emits a mixture of n_mix Gaussians with diagonal covariances. Sequences may differ in
    length, and NaN cells are marginalised.
    """

    n_mix: int = 1

    name = "gaussian-hmm"
    components_type = NormalChains
    statistics_type = NormalMoments
    _groups, _guess = staticmethod(starts.normal_groups), staticmethod(starts.guess_normals)
    _to_hmmlearn = staticmethod(exchange.export_normals)
    _from_hmmlearn = staticmethod(exchange.import_normals)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_size("n_mix", self.n_mix, MAX_MIX)

    def prepare(self, components: NormalChains, block: Sequences) -> Sequences:
        steps = _STEPS.prepare(components.normals, block.steps)
        return block if steps is block.steps else replace(block, steps=steps)

    def survey(self, sample: Sequences, min_support: int) -> NormalChains:
        usual = sample
        if min_support:  # one sequence's many steps would pass for the support of a far value
            (low, high), support = _ranges(sample), Support(min_support, 0, 0)
            width = _middle(high - low)
            far = (low < fences(low, support, width)[0]) | (high > fences(high, support, width)[1])
            usual = sample if far.any(axis=1).all() else sample[~far.any(axis=1)]
        return self._base(sample, _STEPS.survey(_some_steps(usual, _SURVEYED), min_support))

    def inherit(
        self, released: NormalChains, weights: np.ndarray, virtual: Sequences
    ) -> NormalChains:
        steps = _some_steps(virtual, _SURVEYED)
        base = self._base(virtual, _STEPS.inherit(released.normals, weights, steps))
        return self._varied(base, virtual)

    def _base(self, sample: Sequences, steps: GaussianComponents) -> NormalChains:
        shape = (1, self.n_states, self.n_mix)
        means, variances = (np.tile(a, (*shape, 1)) for a in (steps.means, steps.variances))
        mixing = np.full(shape, 1 / self.n_mix)
        chain = self._flat_chain(sample)
        return NormalChains(*chain, mixing, means, variances, steps.floor, steps.constant)

    def _packed(self, components: NormalChains, steps: Table) -> Packed:
        (means, variances), k = components.normals.filled, len(components)
        normalisers = -np.log(2 * np.pi * variances) / 2
        peaks = np.log(np.maximum(components.mixing, LEAST)).ravel()
        if steps.complete:
            peaks += normalisers.sum(axis=1)
        d = means.shape[1]
        normals = np.stack([means, 0.5 / variances, normalisers], axis=-1).reshape(k, -1, d, 3)
        arrays = (plain(steps.values), steps.complete, plain(normals), peaks.reshape(k, -1))
        return Packed.of(components, normals.shape[1] * (1 + 3 * d), normals=arrays)

    def _named(self, sums: Sums, histograms: np.ndarray) -> NormalMoments:
        (n_rows, size), shape = sums.emitted.shape, (self.n_states, self.n_mix)
        emitted = sums.emitted.reshape(n_rows, *shape, size // (self.n_states * self.n_mix))
        moments = (emitted[..., i::3] for i in (1, 2, 3))
        return NormalMoments(sums.starts, sums.transitions, histograms, emitted[..., 0], *moments)

    def _bottoms(self, statistics: NormalMoments) -> dict[str, np.ndarray]:
        moments = dict.fromkeys(("first", "second"), statistics.observed)
        return super()._bottoms(statistics) | moments

    def _emit(
        self, components: NormalChains, schema: Schema, states: np.ndarray, rng: np.random.Generator
    ) -> Table:
        if self.n_mix > 1:
            states = states * self.n_mix + outcomes(components.mixing, states, rng)
        return _STEPS.sample(components.normals, schema, states, rng)

    def maximise(
        self, components: NormalChains, counts: np.ndarray, statistics: NormalMoments
    ) -> NormalChains:
        observed, (means, before) = statistics.observed, components.filled
        shifts, shares = divide(statistics.first, observed), shares_of_normals(observed)
        variances = np.maximum(divide(statistics.second, observed) - shifts**2, 0)
        # A normal cannot close in on a few steps, and one without any stays as it is.
        within = (shares * variances).sum(axis=(1, 2), keepdims=True)
        variances = np.maximum(variances, within * 4 / np.maximum(observed, 2) ** 2)
        variances = np.maximum(np.where(shares, variances, before), components.floor)
        unknown = np.isnan(components.means) & ~shares.any(axis=(1, 2), keepdims=True)
        return replace(
            self._maximise_chain(components, statistics),
            mixing=distributions(statistics.mixing),
            means=np.where(unknown, np.nan, means + shifts * (shares > 0)),
            variances=np.where(unknown, np.nan, variances),
        )

    def log_overlaps(self, first: NormalChains, second: NormalChains) -> np.ndarray | None:
        def of_states(both: NormalChains) -> np.ndarray:
            shares = np.log(np.maximum(both.mixing, 1e-300))
            logs = _STEPS.log_overlaps(both.normals, both.normals[:0]).reshape(shares.shape * 2)
            logs += np.add.outer(shares, shares)
            return np.logaddexp.reduce(np.logaddexp.reduce(logs, axis=5), axis=2)

        return log_overlaps(first, second, of_states)

    def n_parameters(self, components: NormalChains) -> int:
        mixing = self.n_states * (self.n_mix - 1)
        normals = _STEPS.n_parameters(components.normals)
        return len(components) * (self._n_chain_parameters() + mixing) + normals

    def validate(self, components: NormalChains, schema: Schema) -> None:
        super().validate(components, schema)
        if components.mixing.shape[2] != self.n_mix or schema.levels or not schema.numeric:
            raise DmcError(f"the states do not mix {self.n_mix} normals of numeric columns")
        check_distributions("mixing", components.mixing)
        _STEPS.validate(components.normals, schema)

    def profile(
        self, components: NormalChains, weights: np.ndarray, schema: Schema, top: int = 5
    ) -> list[list[Trait]]:
        """Each column's mean over the steps, its deviation, and its typical change in a step."""
        (means, variances), visits = components.filled, occupancy(components)
        levels, within = mixed_moments(components.mixing[..., None], means, variances, 2)
        mean, variance = (
            a[:, 0, 0] for a in mixed_moments(visits[..., None, None], levels, within, 1)
        )
        levels, within = levels[:, :, 0], within[:, :, 0]
        jumps = (levels[:, :, None] - levels[:, None]) ** 2 + within[:, :, None] + within[:, None]
        change = np.einsum("ki,kij,kijd->kd", visits, components.transitions, jumps)
        values = np.hstack([mean, np.sqrt(variance), np.sqrt(change)])
        units = np.outer([1, 1, 2], weights @ (variance + (mean - weights @ mean) ** 2)).ravel()
        known = np.tile(~np.isnan(components.means[:, 0, 0]), 3)
        scores = (values - weights @ values) ** 2 / units * known
        kinds = ("", " (deviation)", " (change per step)")
        names = [name + kind for kind in kinds for name in schema.numeric]
        return top_traits(names, values, weights, scores, top)

    def records_per_component(self, base: NormalChains) -> int:
        """Enough sequences to give each normal 40 steps."""
        steps = lengths.typical(base.lengths)[0]
        return max(16, int(40 * self.n_states * self.n_mix / steps))

    def screen(
        self, components: NormalChains, sample: Sequences, groups: np.ndarray, support: Support
    ) -> Screen[Sequences]:
        """Also leave out a sequence with an extreme step, for which a state may have formed."""
        (lows, highs), boxes = _ranges(sample), []
        for j in range(len(components)):
            low, high = lows[groups == j], highs[groups == j]
            least_width = np.fmax(_middle(high - low) / 4, 3 * np.sqrt(components.floor))
            boxes.append(
                [fences(low, support, least_width)[0], fences(high, support, least_width)[1]]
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
        base = self.survey(sample[sample.record_weights() > 0], 0)
        # A normal that served only screened-out sequences still stands where they are.
        shares = one_hot(groups, len(components)) * sample.record_weights()
        statistics = self.statistics(components, sample, shares)
        components = self.maximise(components.sharing(base), shares.sum(axis=1), statistics)
        return super().reset(components.without_unseen(statistics.observed), sample, groups)

    def protect(
        self,
        components: NormalChains,
        counts: np.ndarray,
        statistics: NormalMoments,
        rng: np.random.Generator,
    ) -> NormalMoments:
        first, second, observed = blur_moments(
            components.filled[0], components.floor, statistics.first, statistics.second, counts, rng
        )
        mixing = blur_counts(statistics.mixing, rng)
        blurred = replace(statistics, mixing=mixing, first=first, second=second, observed=observed)
        return self._protect_chain(blurred, rng)

    def disclose(
        self, components: NormalChains, statistics: NormalMoments, rng: np.random.Generator
    ) -> NormalChains:
        components = components.without_unseen(statistics.observed)
        known = ~components.normals.absent.all(axis=0)
        floor = np.where(known, components.floor, 0) * rng.lognormal(-0.25, 0.25, known.shape)
        return replace(components, floor=floor, constant=components.constant * known)


def _some_steps(sample: Sequences, most: int) -> Table:
    """Steps at random, since a regular choice could fall in with a period of the sequences."""
    if len(sample.steps) <= most:
        return sample.steps
    return sample.steps[np.sort(np.random.default_rng(0).choice(len(sample.steps), most, False))]


def _ranges(block: Sequences) -> list[np.ndarray]:
    """Each sequence's least and greatest value in each column."""
    return [
        extreme.reduceat(block.steps.values, block.offsets[:-1]) for extreme in (np.fmin, np.fmax)
    ]


def _middle(values: np.ndarray) -> np.ndarray:
    """Each column's median, in which NaN counts as 0."""
    return np.median(np.nan_to_num(values), axis=0)
