"""Hidden Markov models whose states emit a Gaussian, or a mixture of them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.base import Trait, top_traits
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.families.gaussian.parameters import GaussianComponents
from dmc_dask.families.hmm import exchange, starts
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
from dmc_dask.families.hmm.recursions import LEAST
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

    def survey(self, sample: Sequences) -> NormalChains:
        return self._base(sample, _STEPS.survey(_some_steps(sample, _SURVEYED)))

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

    def packed(self, components: NormalChains, steps: Table) -> Packed:
        (means, variances), k = components.normals.filled, len(components)
        normalisers = -np.log(2 * np.pi * variances) / 2
        peaks = np.log(np.maximum(components.mixing, LEAST)).ravel()
        if steps.complete:
            peaks += normalisers.sum(axis=1)
        d = means.shape[1]
        normals = np.stack([means, 0.5 / variances, normalisers], axis=-1).reshape(k, -1, d, 3)
        arrays = (plain(steps.values), steps.complete, plain(normals), peaks.reshape(k, -1))
        return Packed.of(components, normals.shape[1] * (1 + 3 * d), normals=arrays)

    def named(self, sums: Sums, histograms: np.ndarray) -> NormalMoments:
        (n_rows, size), shape = sums.emitted.shape, (self.n_states, self.n_mix)
        emitted = sums.emitted.reshape(n_rows, *shape, size // (self.n_states * self.n_mix))
        moments = (emitted[..., i::3] for i in (1, 2, 3))
        return NormalMoments(sums.starts, sums.transitions, histograms, emitted[..., 0], *moments)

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

    def peaks(self, components: NormalChains, block: Sequences) -> np.ndarray:
        """As if every cell lay at the mean of its column's narrowest normal."""
        by_column = -np.log(2 * np.pi * components.filled[1].min(axis=(1, 2))) / 2
        cells = np.add.reduceat(~np.isnan(block.steps.values), block.offsets[:-1], dtype=float)
        return np.asarray(by_column @ cells.T)

    def tempered(self, components: NormalChains, temperature: float) -> NormalChains:
        return replace(components, variances=components.variances * temperature)

    def units(self, components: NormalChains) -> dict[str, np.ndarray]:
        variances = components.filled[1]
        return {"first": np.sqrt(variances), "second": variances}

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


def _some_steps(sample: Sequences, most: int) -> Table:
    """Steps at random, since a regular choice could fall in with a period of the sequences."""
    if len(sample.steps) <= most:
        return sample.steps
    return sample.steps[np.sort(np.random.default_rng(0).choice(len(sample.steps), most, False))]
