"""Mutual information between a clustering and each labeling, from their contingency table."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from dmc_dask.consensus.contingency import Arrays, arrays
from dmc_dask.consensus.problem import Inputs
from dmc_dask.kernels.jit import kernel

_NO_ENTROPY = 1e-12  # rounding; one object apart from a billion already gives 2e-8


def xlogx(counts: np.ndarray) -> np.ndarray:
    return counts * np.log(counts, out=np.zeros(counts.shape), where=counts > 1)


_SMALL_TERMS = xlogx(np.arange(256.0))  # most cells of a table


@dataclass(frozen=True, eq=False)
class Information:
    """One entry per labeling, each over the objects that it labels.

    weights: its part in an average: its weight times its objects, summing to 1.
    input_entropy, entropy: of the labeling, and of the clustering.
    """

    objects: np.ndarray
    weights: np.ndarray
    mutual: np.ndarray
    input_entropy: np.ndarray
    entropy: np.ndarray

    @classmethod
    def of(cls, inputs: Inputs, table: csr_array) -> Information:
        sizes, terms, totals = margins(inputs, table)
        objects = inputs.by_labeling(sizes)

        def entropy_of(terms: np.ndarray) -> np.ndarray:
            value = (xlogx(objects) - terms) / np.maximum(objects, 1)
            return np.where(value > _NO_ENTROPY, value, 0)

        input_entropy = entropy_of(inputs.by_labeling(xlogx(sizes)))
        entropy = entropy_of(xlogx(totals).sum(axis=1))
        joint = entropy_of(inputs.by_labeling(terms))
        mutual = np.clip(input_entropy + entropy - joint, 0, np.minimum(input_entropy, entropy))
        weights = inputs.weights * objects
        return cls(objects, weights / weights.sum(), mutual, input_entropy, entropy)

    @property
    def nmi(self) -> np.ndarray:
        """Normalised by the geometric mean; 1 where both sides have a single cluster."""
        alike = self.input_entropy + self.entropy == 0
        return np.where(alike, 1.0, ratio(self.mutual, np.sqrt(self.input_entropy * self.entropy)))

    @cached_property
    def anmi(self) -> float:
        return min(float(self.weights @ self.nmi), 1.0)

    @property
    def nesting(self) -> float:
        """As ANMI, but 1 also if one side only subdivides the other's clusters."""
        return float(
            self.weights @ ratio(self.mutual, np.minimum(self.input_entropy, self.entropy))
        )


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """above / below, and 0 where below is 0."""
    return above / np.where(below > 0, below, np.inf)


def margins(inputs: Inputs, table: csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's sum and sum of n log n, and each labeling's sum of rows. Counts are whole."""
    return _margins(arrays(table), table.shape[1], inputs.owners)


@kernel
def _margins(
    table: Arrays, k: int, owners: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    starts, columns, cells = table
    sizes, terms = np.zeros(len(owners)), np.zeros(len(owners))
    totals = np.zeros((owners[-1] + 1, k))
    for h in range(len(owners)):
        q, size, term = owners[h], 0.0, 0.0
        for at in range(np.uint64(starts[h]), np.uint64(starts[h + 1])):
            count = cells[at]
            size += count
            totals[q, np.uint64(columns[at])] += count
            small = count < len(_SMALL_TERMS)
            term += _SMALL_TERMS[np.uint32(count)] if small else count * np.log(count)
        sizes[h], terms[h] = size, term
    return sizes, terms, totals
