"""What a family needs for differential privacy: sums to which no record adds much."""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np

from dmc_dask.mixture.model import Model
from dmc_dask.records.blocks import Block
from dmc_dask.records.schema import Schema

# Sums are whole numbers, so that they are exact. One record changes them by at most this, in L2.
# It is also what a secure sum reads as 1.
SENSITIVITY = 1 << 24


class BoundedSums(ABC):
    """Only `prepare` and `sums` see records, and they treat each record by itself.

    limits: each numeric column's low and high, (2, columns), or None if there are no bounds.
    noise: the deviation of each sum's noise. Noisy sums and it are in units of SENSITIVITY.
    """

    needs_limits = False

    def check(self, schema: Schema, sparse: bool) -> None:
        """Raise DmcError for records of a shape that the family cannot take."""
        return

    @abstractmethod
    def first(self, schema: Schema, limits: np.ndarray | None, sparse: bool) -> Model:
        """One component, from public facts alone."""

    def prepare(self, block: Block) -> Block:
        """Records as `log_density` and `sums` take them. No value may raise an error."""
        return block

    @abstractmethod
    def width(self, model: Model) -> int:
        """How many sums each component has."""

    @abstractmethod
    def sums(self, model: Model, block: Block, groups: np.ndarray) -> np.ndarray:
        """(k, width) integers. Each record adds to its group's row a vector within SENSITIVITY."""

    @abstractmethod
    def count_unit(self, model: Model) -> float:
        """What each record adds to the first sum of its group."""

    @abstractmethod
    def update(
        self,
        model: Model,
        counts: np.ndarray,
        sums: np.ndarray,
        noise: float,
        limits: np.ndarray | None,
    ) -> Model:
        """A valid model, however noisy the sums. The counts are positive."""

    @abstractmethod
    def parted(
        self, model: Model, n_pairs: int, limits: np.ndarray | None, rng: np.random.Generator
    ) -> Model:
        """Components i and n_pairs + i are copies, for each i below n_pairs. Move them apart."""

    @abstractmethod
    def least_count(self, model: Model, noise: float) -> float:
        """How many records a component needs to stand out from this noise."""

    def without(self, model: Model, absent: np.ndarray) -> Model:
        """A model that says nothing of some columns: the numeric ones, then the categorical."""
        return model
