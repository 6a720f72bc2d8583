"""How each numeric column enters the model: as it is, transformed, or as a discrete value."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from dmc_dask.records.blocks import Table

SCALE, LOW, STEPS = range(3)  # the last axis of a coding
MAX_STEPS = 512  # A discrete column's probabilities are tabulated, so its range is limited.


@dataclass(frozen=True, eq=False)
class Coded:
    """Some records in the model's own terms.

    numbers: the continuous columns, transformed.
    codes: for each discrete column, its value's place in the table of all values; -1 if missing.
    jacobians, penalties: what the transforms, and any discrete values out of range, add to each
    record's log density; or None.
    """

    numbers: Table
    codes: np.ndarray
    jacobians: np.ndarray | None
    penalties: np.ndarray | None


class Coding:
    """Given as an array of (columns, 3).

    A column with STEPS > 0 is discrete, with the values LOW, LOW + SCALE, and so on. Any other is
    continuous, and is modelled as asinh(x / SCALE) if SCALE > 0. That is a logarithm for values
    well above the scale, but is also defined for zero and below, so no record can be out of range.
    """

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.discrete = np.flatnonzero(array[:, STEPS] > 0)
        self.continuous = np.flatnonzero(array[:, STEPS] == 0)
        self.strides, self.lows, steps = array[self.discrete].T
        self.steps = steps.astype(np.int64)
        self.bounds = np.append(0, np.cumsum(self.steps + 1))
        self.bent = np.flatnonzero(array[self.continuous, SCALE])  # places among the continuous
        self.transformed = self.continuous[self.bent]
        self.scales = array[self.transformed, SCALE]
        self._coded: WeakKeyDictionary[Table, Coded] = WeakKeyDictionary()

    @staticmethod
    def of(array: np.ndarray) -> Coding:
        """Equal arrays give one object, so that a block is coded once for all EM iterations."""
        return _interned(np.ascontiguousarray(array, float).tobytes())

    @cached_property
    def values(self) -> np.ndarray:
        """For each place in the table of discrete values, its steps above the column's low."""
        return np.arange(self.bounds[-1]) - self.bounds[:-1].repeat(self.steps + 1)

    def encode(self, block: Table) -> Coded:
        if (coded := self._coded.get(block)) is None:
            coded = self._coded[block] = self._encode(block.values)
        return coded

    def forward(self, values: np.ndarray) -> np.ndarray:
        """The continuous columns of some rows, transformed."""
        if not (len(self.discrete) or len(self.bent)):
            return values
        numbers = values.take(self.continuous, axis=1)
        numbers[:, self.bent] = np.arcsinh(numbers[:, self.bent] / self.scales)
        return numbers

    def backward(self, transformed: np.ndarray) -> np.ndarray:
        """The transformed columns alone, back in the user's units."""
        return np.asarray(self.scales * np.sinh(transformed.clip(-200, 200)))

    def _encode(self, values: np.ndarray) -> Coded:
        codes, jacobians, penalties = np.empty((len(values), 0), np.int32), None, None
        if len(self.bent):  # The Jacobian makes the density one of the user's values.
            squares = values.take(self.transformed, axis=1) ** 2 + self.scales**2
            jacobians = -0.5 * np.nansum(np.log(squares), axis=1)
        if len(self.discrete):
            given = np.rint((values.take(self.discrete, axis=1) - self.lows) / self.strides)
            nearest = given.clip(0, self.steps)
            codes = np.nan_to_num(nearest + self.bounds[:-1], nan=-1).astype(np.int32)
            # A value out of range counts as the nearest one, but is unlikely under every component.
            if (beyond := np.fmax(np.abs(given - nearest), 0)).any():
                penalties = -3 * np.log1p(beyond).sum(axis=1)
        return Coded(Table.of_values(self.forward(values)), codes, jacobians, penalties)


@lru_cache(maxsize=16)
def _interned(content: bytes) -> Coding:
    return Coding(np.frombuffer(content).reshape(-1, 3))
