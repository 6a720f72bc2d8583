"""What a site's owner allows to leave."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real
from statistics import NormalDist
from typing import Any, cast

from dmc_dask.errors import DmcError, TooFewRecords
from dmc_dask.privacy.bounds import checked_bounds, checked_levels

DEFAULT_MAX_AUC = 0.62
DEFAULT_DELTA = 1e-6
# Differential privacy replaces the gate, so only a strict one may do so without the owner's leave.
UNASKED_EPSILON = 1.0

_RANGES = {
    "max_auc": (0.5, 1 + 1e-9, "a number above 0.5, which is guessing, and at most 1"),
    "min_bits": (-1e300, 1e300, "a finite number"),
    "epsilon": (1e-4, 1e9, "a number above 0.0001 and below 1e9"),
    "delta": (1e-100, 0.1, "a number above 0 and below 0.1, such as 1e-6"),
    "budget": (0, 1e300, "a positive number"),
}


@dataclass(frozen=True)
class Privacy:
    """The gate's settings; see docs/privacy.md.

    min_records: how many people each released component, and each column in it, rests on.
        With 0 the gate is off: exact parameters leave, and may reveal records.
    max_auc: how well members may be told from non-members in a site's own release, from 0.5
        (guessing) to 1 (no limit).
    max_rounds: how many further exchanges of statistics a site takes part in, in one run.
    min_bits: the least log-privacy. A site releases the finest model that has it, or nothing.
    epsilon, delta: make each run or release differentially private. delta defaults to 1e-6.
    bounds: with epsilon, the public range of the values: (low, high), each a number or one per
        column, or {column: (low, high)}. The vMF family needs none.
    levels: with epsilon, the public levels of each category: {column: [level, ...]}.
    budget: the most that the epsilons of all runs and releases from a site's file may add up to.
    """

    min_records: int = 11
    max_rounds: int = 60
    min_bits: float | None = None
    epsilon: float | None = None
    delta: float | None = None
    bounds: Any = None
    budget: float | None = None
    max_auc: float = DEFAULT_MAX_AUC
    levels: Any = None

    def __post_init__(self) -> None:
        for name in ("min_records", "max_rounds"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral) or value < 0:
                raise DmcError(f"{name} must be a whole number, 0 or more.")
            object.__setattr__(self, name, int(value))
        for name, (low, high, wanted) in _RANGES.items():
            if (value := getattr(self, name)) is None and name != "max_auc":
                continue
            if (
                isinstance(value, bool)
                or not isinstance(value, Real)
                or not low < cast(float, value) < high
            ):
                raise DmcError(f"{name} must be {wanted}.")
            object.__setattr__(self, name, float(value))
        if self.epsilon is None:
            for name in ("delta", "bounds", "levels", "budget"):
                if getattr(self, name) is not None:
                    raise DmcError(f"{name} belongs to differential privacy, so it needs epsilon.")
            return
        if self.min_bits is not None:
            raise DmcError(
                "min_bits is measured on the records, which epsilon forbids. Set only one of them."
            )
        if self.budget is not None and self.budget < self.epsilon:
            raise DmcError("budget is less than epsilon, so nothing could be released.")
        object.__setattr__(self, "delta", self.delta or DEFAULT_DELTA)
        object.__setattr__(self, "bounds", checked_bounds(self.bounds))
        object.__setattr__(self, "levels", checked_levels(self.levels))

    @classmethod
    def off(cls) -> Privacy:
        """For data with one owner."""
        return cls(min_records=0, max_rounds=10_000, max_auc=1)

    @property
    def gated(self) -> bool:
        return self.min_records > 0

    @property
    def leak(self) -> float:
        """The squared shift of a member's score, in deviations, at which the AUC is `max_auc`."""
        if self.max_auc >= 1 or not self.gated:
            return float("inf")
        return 2 * NormalDist().inv_cdf(self.max_auc) ** 2

    @property
    def auc(self) -> float:
        """About the most that a test of membership reaches with a release or a private run."""
        if self.epsilon:
            return 1 / (1 + math.exp(-self.epsilon))
        return self.max_auc if self.gated else 1.0

    def too_few_records(self) -> TooFewRecords:
        return TooFewRecords(
            f"Too few records to release: a component must rest on {self.min_records} people who "
            "are not far from the rest, and on more in many columns, to hold its members to an "
            f"AUC of {self.max_auc:g}."
        )

    def at_least(self, floor: Privacy | None) -> Privacy:
        """The stricter of each setting. The budget, bounds and levels are the owner's."""
        if floor is None:
            return self
        epsilon, delta = floor.epsilon, floor.delta
        if epsilon is None and self.epsilon is not None and floor.gated:
            epsilon, delta = UNASKED_EPSILON, DEFAULT_DELTA
        return replace(
            floor,
            min_records=max(self.min_records, floor.min_records),
            max_rounds=min(self.max_rounds, floor.max_rounds),
            max_auc=min(self.max_auc, floor.max_auc),
            min_bits=max(_given(self.min_bits, floor.min_bits), default=None),
            epsilon=min(_given(self.epsilon, epsilon), default=None),
            delta=min(_given(self.delta, delta), default=None),
            bounds=floor.bounds or self.bounds,
            levels=floor.levels or self.levels,
        )


def _given(*values: float | None) -> list[float]:
    return [value for value in values if value is not None]
