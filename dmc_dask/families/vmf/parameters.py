"""von Mises-Fisher parameters and their statistics."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from dmc_dask.families.arrays import Components, Statistics, axes
from dmc_dask.families.vmf import bessel
from dmc_dask.families.vmf.memory import filled, is_aligned
from dmc_dask.records.blocks import Block, SparseRows
from dmc_dask.records.schema import Schema


@dataclass(frozen=True, eq=False)
class Resultants(Statistics):
    """Sums of the unit rows."""

    sums: np.ndarray = axes("component", "column")


@dataclass(frozen=True, eq=False)
class VmfComponents(Components):
    """A unit direction and a concentration for each component.

    frequencies: for tf-idf, the share of the records that hold each term; else zeros.
    smoothing: for tf-idf, the share that one record makes up; else zero.
    text: the share of the records at whose site most cells are zero.
    """

    directions: np.ndarray = axes("component", "column")
    concentrations: np.ndarray = axes("component")
    frequencies: np.ndarray = axes("column")
    smoothing: np.ndarray = axes()
    text: np.ndarray = axes()

    @classmethod
    def uniform(cls, d: int, text: bool) -> Self:
        """One component without a concentration: a base, of which EM reads the shared arrays."""
        return cls(
            directions=np.eye(1, d),
            concentrations=np.zeros(1),
            frequencies=np.zeros(d),
            smoothing=np.array(0.0),
            text=np.array(float(text)),
        )

    def conform(self, source: Schema, target: Schema) -> Self:
        """With other terms the sphere has other dimensions, but the mean records stay."""
        laid_out = super().conform(source, target)
        if laid_out.n_columns == self.n_columns:
            return laid_out
        laid_out.directions[~laid_out.directions.any(axis=1), 0] = 1  # it was an arbitrary one
        lengths = bessel.mean_length(self.n_columns, self.concentrations)
        return replace(laid_out, concentrations=bessel.concentration(laid_out.n_columns, lengths))

    @property
    def n_columns(self) -> int:
        return self.directions.shape[1]

    @property
    def is_text(self) -> bool:
        return bool(self.text >= 0.5)

    @cached_property
    def idf(self) -> np.ndarray:
        """Each term's weight, as in scikit-learn's TfidfTransformer."""
        return 1 + np.log((1 + self.smoothing) / (self.frequencies + self.smoothing))

    @cached_property
    def log_normalisers(self) -> np.ndarray:
        return bessel.log_normaliser(self.n_columns, self.concentrations)

    def directions_for(self, block: Block) -> np.ndarray:
        """The directions, lying in memory as the kernels for such rows read them."""
        return self._by_term if isinstance(block, SparseRows) else self.directions

    @cached_property
    def _by_term(self) -> np.ndarray:
        if self.directions.flags.f_contiguous and is_aligned(self.directions):
            return self.directions
        return filled(self.directions.T, self.n_columns, len(self)).T

    @cached_property
    def means(self) -> np.ndarray:
        """Each component's expected record."""
        return self.directions * bessel.mean_length(self.n_columns, self.concentrations)[:, None]
