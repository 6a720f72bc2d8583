"""Mutual information between a clustering and each labeling, from their table of counts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dmc_dask.consensus.problem import Inputs
from dmc_dask.kernels.jit import kernel

_NO_ENTROPY = 1e-12  # rounding; one object apart from a billion already gives 2e-8


def xlogx(counts: np.ndarray) -> np.ndarray:
    return counts * np.log(counts, out=np.zeros(counts.shape), where=counts > 1)


_SMALL_TERMS = xlogx(np.arange(256.0))  # most cells of a table


@dataclass(frozen=True, eq=False)
class Information:
    """One entry per labeling, each over the objects that it labels.

    shares: its part in an average: its weight times its objects, summing to 1.
    theirs, ours: the entropies of the labeling and of the clustering.
    """

    objects: np.ndarray
    shares: np.ndarray
    mutual: np.ndarray
    theirs: np.ndarray
    ours: np.ndarray

    @classmethod
    def of(cls, inputs: Inputs, table: np.ndarray) -> Information:
        sizes, terms, totals = _margins(table, inputs.owners)
        objects = inputs.by_labeling(sizes)

        def entropy(terms: np.ndarray) -> np.ndarray:
            value = (xlogx(objects) - terms) / np.maximum(objects, 1)
            return np.where(value > _NO_ENTROPY, value, 0)

        theirs = entropy(inputs.by_labeling(xlogx(sizes)))
        ours = entropy(xlogx(totals).sum(axis=1))
        joint = entropy(inputs.by_labeling(terms))
        mutual = np.clip(theirs + ours - joint, 0, np.minimum(theirs, ours))
        shares = inputs.weights * objects
        return cls(objects, shares / shares.sum(), mutual, theirs, ours)

    @property
    def nmi(self) -> np.ndarray:
        """Normalised by the geometric mean; 1 where both sides have a single cluster."""
        alike = self.theirs + self.ours == 0
        return np.where(alike, 1.0, ratio(self.mutual, np.sqrt(self.theirs * self.ours)))

    @cached_property
    def anmi(self) -> float:
        return min(float(self.shares @ self.nmi), 1.0)

    @property
    def nesting(self) -> float:
        """As ANMI, but 1 also if one side only subdivides the other's clusters."""
        return float(self.shares @ ratio(self.mutual, np.minimum(self.theirs, self.ours)))


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """above / below, and 0 where below is 0."""
    return above / np.where(below > 0, below, np.inf)


@kernel
def _margins(table: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's sum and sum of n log n, and each labeling's sum of rows. Counts are whole."""
    sizes, terms = np.zeros(len(table)), np.zeros(len(table))
    totals = np.zeros((owners[-1] + 1, table.shape[1]))
    for h in range(len(table)):
        row, total, size, term = table[h], totals[owners[h]], 0.0, 0.0
        for c in range(len(row)):
            count = row[c]
            size += count
            total[c] += count
            small = count < len(_SMALL_TERMS)
            term += _SMALL_TERMS[np.uint32(count)] if small else count * np.log(count)
        sizes[h], terms[h] = size, term
    return sizes, terms, totals
