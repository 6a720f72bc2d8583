"""What a family supplies for differential privacy: sums to which no record adds much."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import numpy as np

from dmc_dask.families.arrays import Components
from dmc_dask.records.blocks import Block
from dmc_dask.records.schema import Schema

B = TypeVar("B", bound=Block)
C = TypeVar("C", bound=Components)

# Sums are whole numbers, so that they are exact. One record changes them by at most this, in L2.
SENSITIVITY = 1 << 26


class BoundedSums(ABC, Generic[B, C]):
    """Only `prepare` and `sums` see records, and they treat each record by itself."""

    @abstractmethod
    def first(self, schema: Schema, limits: np.ndarray | None, sparse: bool) -> C:
        """One component, from public facts alone. limits: each column's low and high."""

    @abstractmethod
    def prepare(self, block: B, limits: np.ndarray | None) -> B:
        """Records as `log_density` and `sums` take them. No value may raise an error."""

    @abstractmethod
    def sums(self, components: C, block: B, groups: np.ndarray) -> np.ndarray:
        """(k, m) integers. Each record adds to its group's row a vector within SENSITIVITY."""

    @abstractmethod
    def counts(self, sums: np.ndarray, noise: float) -> tuple[np.ndarray, float]:
        """Each group's size and its error, from sums and their noise in units of SENSITIVITY."""

    @abstractmethod
    def update(self, components: C, counts: np.ndarray, sums: np.ndarray, noise: float) -> C:
        """Valid components, however noisy the sums. The counts are positive."""

    @abstractmethod
    def halves(self, components: C, limits: np.ndarray | None, rng: np.random.Generator) -> C:
        """One half of each component, followed by the other halves."""

    @abstractmethod
    def least_count(self, components: C, noise: float) -> float:
        """How many records a component needs to stand out from this noise."""

    def within(self, components: C, limits: np.ndarray | None) -> C:
        """Components that the noise has not carried beyond the public bounds."""
        return components

    def without(self, components: C, absent: np.ndarray) -> C:
        """Components that say nothing of some columns, if the family allows missing cells."""
        return components
