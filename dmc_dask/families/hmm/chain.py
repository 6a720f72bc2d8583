"""What all hidden Markov families share: everything but the emissions."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.base import Family
from dmc_dask.families.hmm import lengths
from dmc_dask.families.hmm.estep import (
    BOTH,
    NEGLIGIBLE,
    SCORE,
    TALLY,
    Packed,
    Sums,
    run_estep,
)
from dmc_dask.families.hmm.parameters import (
    ChainCounts,
    Chains,
    check_distributions,
    distributions,
    divide,
)
from dmc_dask.families.hmm.sampling import walk
from dmc_dask.families.posterior import one_hot
from dmc_dask.kernels.draws import outcomes
from dmc_dask.kernels.jit import plain
from dmc_dask.records.blocks import BLOCK_CELLS, Sequences, Table
from dmc_dask.records.schema import Schema

MAX_STATES = 256
_MOST_VIRTUAL_STEPS = 4_000_000


C = TypeVar("C", bound=Chains)
S = TypeVar("S", bound=ChainCounts)


@dataclass(frozen=True)
class HiddenMarkov(Family[Sequences, C, S]):
    n_states: int = 5

    sequential = True
    allows_missing = True

    def __post_init__(self) -> None:
        check_size("n_states", self.n_states, MAX_STATES)

    # What each kind of emission supplies

    @abstractmethod
    def packed(self, components: C, steps: Table) -> Packed: ...

    @abstractmethod
    def named(self, sums: Sums, histograms: np.ndarray) -> S:
        """The kernels' sums as statistics."""

    @abstractmethod
    def _emit(
        self, components: C, schema: Schema, states: np.ndarray, rng: np.random.Generator
    ) -> Table:
        """A step from each state; states are numbered through all the components."""

    @staticmethod
    @abstractmethod
    def _groups(base: C, sample: Sequences, k: int, rng: np.random.Generator) -> np.ndarray:
        """Up to k groups of sequences that behave alike."""

    @staticmethod
    @abstractmethod
    def _guess(base: C, sample: Sequences, groups: np.ndarray, rng: np.random.Generator) -> C:
        """A rough component for each group, with states that differ."""

    # Fitting

    def _flat_chain(self, sample: Sequences) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        histogram = lengths.histograms(sample, sample.record_weights()[None])
        even = np.full((1, self.n_states, self.n_states), 1 / self.n_states)
        return even[:, 0], even, histogram / histogram.sum()

    def inherit(self, released: C, weights: np.ndarray, virtual: Sequences) -> C:
        return self._varied(self.survey(virtual), virtual)

    def _varied(self, base: C, sample: Sequences) -> C:
        """With states that differ, since merges of another family's components start from it."""
        return self._guess(base, sample, np.zeros(len(sample), np.intp), np.random.default_rng(0))

    def excerpt(self, sample: Sequences, k: int, rng: np.random.Generator) -> Sequences:
        most = max(1500, 150 * k)
        if len(sample) > most:
            sample = sample[np.sort(rng.choice(len(sample), most, replace=False))]
        return sample.cropped(lengths.even_cap(sample.lengths, _enough_steps(k)))

    def start(
        self, base: C, sample: Sequences, k: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, C]:
        weights, groups = sample.record_weights(), self._groups(base, sample, k, rng)
        guess = self._guess(base, sample, groups, rng)
        return np.bincount(groups, weights), self.of_groups(guess, sample, groups, 10)

    def of_groups(self, components: C, sample: Sequences, groups: np.ndarray, steps: int) -> C:
        """Some EM steps in which every sequence stays in its group."""
        responsibilities = one_hot(groups, len(components)) * sample.record_weights()
        for _ in range(steps):
            statistics = self.statistics(components, sample, responsibilities)
            components = self.maximise(components, responsibilities.sum(axis=1), statistics)
        return components

    def log_density(self, components: C, block: Sequences) -> np.ndarray:
        scores = np.empty((len(components), len(block)))
        run_estep(SCORE, self.packed(components, block.steps), block, longest_first(block), scores)
        return scores

    def statistics(self, components: C, block: Sequences, responsibilities: np.ndarray) -> S:
        """Each component goes through only the sequences for which it has some responsibility."""
        packed, order = self.packed(components, block.steps), longest_first(block)
        active, responsibilities = (
            (responsibilities > NEGLIGIBLE * block.record_weights())[:, order],
            plain(responsibilities),
        )
        parts = [
            run_estep(TALLY, packed.single(j), block, order[own], responsibilities[j : j + 1])[1]
            for j, own in enumerate(active)
        ]
        sums = Sums(*map(np.concatenate, zip(*parts, strict=True)))
        return self.named(sums, lengths.histograms(block, responsibilities))

    def expect(
        self, components: C, log_weights: np.ndarray, block: Sequences
    ) -> tuple[np.ndarray, float, S]:
        # The fused pass holds every component's sums eight times over.
        if self.n_parameters(components) > BLOCK_CELLS or self._distinct(components, block):
            return super().expect(components, log_weights, block)
        packed, order = self.packed(components, block.steps), longest_first(block)
        responsibilities = np.empty((len(components), len(block)))
        log_likelihood, sums = run_estep(BOTH, packed, block, order, responsibilities, log_weights)
        statistics = self.named(sums, lengths.histograms(block, responsibilities))
        return responsibilities.sum(axis=1), log_likelihood, statistics

    def _distinct(self, components: C, block: Sequences) -> bool:
        """Whether most responsibilities will be zero, in which case a second pass saves time."""
        if len(components) < 3 or len(block) < 64:
            return False
        probe = block[:: -(-len(block) // 8)].cropped(1000)
        scores = self.log_density(components, probe)
        return bool((scores - scores.max(axis=0) > np.log(NEGLIGIBLE)).mean() < 0.4)

    def _maximise_chain(self, components: C, statistics: S) -> C:
        return replace(
            components,
            starts=distributions(statistics.starts),
            transitions=distributions(statistics.transitions),
            lengths=divide(statistics.lengths, statistics.lengths.sum(axis=1, keepdims=True)),
        )

    def tolerance(self, components: C, tol: float) -> float:
        """A long sequence counts as several of 50 steps."""
        return tol * max(1.0, lengths.typical(components.lengths).mean() / 50)

    def sample(
        self,
        components: C,
        schema: Schema,
        labels: np.ndarray,
        rng: np.random.Generator,
        longest: int = lengths.EDGES[-1],
    ) -> Sequences:
        sizes = lengths.within(outcomes(components.lengths, labels, rng), rng).clip(None, longest)
        states = walk(components.starts, components.transitions, labels, sizes, rng)
        return Sequences.of_lengths(self._emit(components, schema, states, rng), sizes)

    def _n_chain_parameters(self) -> int:
        return (self.n_states + 1) * (self.n_states - 1)

    def validate(self, components: C, schema: Schema) -> None:
        if components.starts.shape[1] != self.n_states:
            raise DmcError(f"starts do not have {self.n_states} states")
        if components.lengths.shape[1] != lengths.N_BINS:
            raise DmcError(f"lengths do not have {lengths.N_BINS} bins")
        for name in ("starts", "transitions", "lengths"):
            check_distributions(name, getattr(components, name))

    # Merging

    def representatives(
        self, components: C, schema: Schema, rng: np.random.Generator
    ) -> tuple[Sequences, int]:
        longest = 200
        steps = np.minimum(lengths.typical(components.lengths), longest).mean()
        m = int(np.clip(1000 / steps, 8, 64))
        labels = np.arange(len(components)).repeat(m)
        return self.sample(components, schema, labels, rng, longest), m

    def virtual_size(self, components: C) -> int:
        k, steps = len(components), lengths.typical(components.lengths).mean()
        wanted = min(max(8192, 400 * k), _enough_steps(k) / steps)
        # However long they are, it takes some sequences to tell the components' shares.
        return int(max(wanted, min(100 * k, _MOST_VIRTUAL_STEPS / steps), 4 * k))

    # hmmlearn

    @staticmethod
    @abstractmethod
    def _to_hmmlearn(component: C, schema: Schema) -> Any:
        """A model with the emissions of one component."""

    @staticmethod
    @abstractmethod
    def _from_hmmlearn(fitted: Any, base: C, schema: Schema) -> C:
        """`base` with the model's emissions."""

    def to_hmmlearn(self, components: C, schema: Schema) -> list[Any]:
        """An hmmlearn model for each component, which gives every sequence the same score."""
        models = [self._to_hmmlearn(components[[j]], schema) for j in range(len(components))]
        for j, model in enumerate(models):
            model.startprob_ = components.starts[j].copy()
            model.transmat_ = components.transitions[j].copy()
        return models

    def from_external(self, fitted: Any, base: C, schema: Schema) -> tuple[np.ndarray, C]:
        """From one fitted hmmlearn model, or a list of them. All get equal weights."""
        parts = []
        for model in fitted if isinstance(fitted, list | tuple) and fitted else [fitted]:
            if not (hasattr(model, "startprob_") and hasattr(model, "transmat_")):
                return super().from_external(model, base, schema)
            if len(model.startprob_) != self.n_states:
                n_states = len(model.startprob_)
                raise DmcError(f"The fitted model has {n_states} states: set n_states={n_states}.")
            part = replace(
                base,
                starts=distributions(np.array([model.startprob_], float)),
                transitions=distributions(np.array([model.transmat_], float)),
            )
            parts.append(self._from_hmmlearn(model, part, schema))
            self.validate(parts[-1], schema)
        return np.ones(len(parts)), type(base).pool(parts, [1.0] * len(parts))


def check_size(name: str, value: Any, most: int) -> None:
    if not isinstance(value, Integral) or not 1 <= int(value) <= most:
        raise DmcError(f"{name} must be a whole number from 1 to {most}.")


def _enough_steps(k: int) -> int:
    """As many as show k components well."""
    return max(250_000, 20_000 * k)


def longest_first(block: Sequences) -> np.ndarray:
    return np.argsort(-block.lengths, kind="stable")
