"""Hidden Markov models of sequences of symbols."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dmc_dask.errors import DataError, DmcError
from dmc_dask.families.base import Trait, top_traits
from dmc_dask.families.hmm import exchange, starts
from dmc_dask.families.hmm.chain import HiddenMarkov
from dmc_dask.families.hmm.estep import Packed, Sums
from dmc_dask.families.hmm.overlaps import log_overlaps
from dmc_dask.families.hmm.parameters import (
    SymbolChains,
    SymbolCounts,
    check_distributions,
    distributions,
    occupancy,
)
from dmc_dask.families.hmm.recursions import LEAST
from dmc_dask.kernels.draws import outcomes
from dmc_dask.kernels.jit import plain
from dmc_dask.records.blocks import Sequences, Table
from dmc_dask.records.schema import Schema

MAX_SYMBOLS = 100_000


@dataclass(frozen=True)
class CategoricalHMM(HiddenMarkov[SymbolChains, SymbolCounts]):
    """Each component is a hidden Markov model of sequences of symbols: strings or integers.

    Sequences may differ in length. None and NaN are missing steps, and are marginalised.
    """

    name = "categorical-hmm"
    components_type = SymbolChains
    statistics_type = SymbolCounts
    _groups, _guess = staticmethod(starts.symbol_groups), staticmethod(starts.guess_symbols)
    _to_hmmlearn = staticmethod(exchange.export_symbols)
    _from_hmmlearn = staticmethod(exchange.import_symbols)

    def is_categorical(self, column: str) -> bool:
        return True

    def survey(self, sample: Sequences) -> SymbolChains:
        if len(sample.schema.columns) != 1:
            raise DataError(
                f"A step must be one symbol, but has {len(sample.schema.columns)} columns. "
                "Leave out the others (--ignore), or use the gaussian-hmm family for numbers."
            )
        if len(sample.schema.slots) > MAX_SYMBOLS + 1:
            raise DataError(
                f"There are more than {MAX_SYMBOLS:,} symbols. For numbers use gaussian-hmm."
            )
        frequencies = starts.symbol_frequencies(sample, np.zeros(len(sample), np.intp))
        return SymbolChains(
            *self._flat_chain(sample), frequencies[:, None].repeat(self.n_states, 1)
        )

    def packed(self, components: SymbolChains, steps: Table) -> Packed:
        k, n_states, n_slots = components.emissions.shape
        tables = np.ones((k, 1 + n_slots, n_states))
        np.maximum(components.emissions.swapaxes(1, 2), LEAST, out=tables[:, 1:])
        codes = plain(steps.codes[:, 0], np.int32)
        return Packed.of(components, tables[0].size, symbols=(codes, tables))

    def named(self, sums: Sums, histograms: np.ndarray) -> SymbolCounts:
        n_rows, size = sums.emitted.shape
        emitted = sums.emitted.reshape(n_rows, size // self.n_states, self.n_states)
        return SymbolCounts(
            sums.starts, sums.transitions, histograms, emitted[:, 1:].swapaxes(1, 2)
        )

    def _emit(
        self, components: SymbolChains, schema: Schema, states: np.ndarray, rng: np.random.Generator
    ) -> Table:
        codes = outcomes(components.emissions, states, rng).astype(np.int32)
        return Table(schema, np.empty((len(states), 0)), codes[:, None])

    def maximise(
        self, components: SymbolChains, counts: np.ndarray, statistics: SymbolCounts
    ) -> SymbolChains:
        # A state that was never visited emits what the others do.
        emitted = statistics.emissions
        unused = ~emitted.any(axis=2, keepdims=True)
        emitted = emitted + unused * emitted.sum(axis=1, keepdims=True)
        return replace(
            self._maximise_chain(components, statistics), emissions=distributions(emitted)
        )

    def log_overlaps(self, first: SymbolChains, second: SymbolChains) -> np.ndarray | None:
        def of_states(both: SymbolChains) -> np.ndarray:
            return np.log(np.maximum(np.inner(both.emissions, both.emissions), 1e-300))

        return log_overlaps(first, second, of_states)

    def n_parameters(self, components: SymbolChains) -> int:
        k, n_states, n_slots = components.emissions.shape
        return k * (self._n_chain_parameters() + n_states * max(n_slots - 2, 0))

    def validate(self, components: SymbolChains, schema: Schema) -> None:
        super().validate(components, schema)
        if len(schema.columns) != 1 or not schema.levels:
            raise DmcError("the steps are not one categorical column")
        check_distributions("emissions", components.emissions)

    def profile(
        self, components: SymbolChains, weights: np.ndarray, schema: Schema, top: int = 5
    ) -> list[list[Trait]]:
        """The share of steps with each symbol, and of steps that repeat the one before."""
        visits, emissions = occupancy(components), components.emissions
        shares = np.einsum("ki,kis->ks", visits, emissions)[:, :-1]
        repeats = np.einsum(
            "ki,kij,kij->k", visits, components.transitions, emissions @ emissions.mT
        )
        values = np.column_stack([shares, repeats])
        overall = weights @ values
        scores = (values - overall) / np.sqrt(values + overall)
        scores[:, -1] = np.abs(scores[:, -1])
        column = schema.columns[0] if schema.named else "symbol"
        names = [f"{column}={level}" for level in schema.levels[schema.columns[0]]]
        names.append(f"{column} repeats")
        return top_traits(names, values, weights, scores, top)
