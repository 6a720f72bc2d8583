"""What a simulation is to try, checked before any trial runs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from dmc_dask.coordinator.settings import Settings, check_count
from dmc_dask.errors import DmcError
from dmc_dask.simulation.splits import SPLITS

SWEEPS = ("n_virtual", "local_components", "skew", "sites", "epsilon", "rounds")
MAX_SITES = 10_000
MAX_POINTS = 100


@dataclass(frozen=True)
class Scenario:
    """One way to deal the records and fit them. With the split "column", the data say where."""

    settings: Settings
    split: str
    sites: int | None
    skew: float | None

    def __post_init__(self) -> None:
        if self.split == "column":
            if self.sites is not None:
                raise DmcError("--by already says how many sites there are. Leave out --sites.")
        elif self.split in SPLITS:
            check_count("sites", self.sites, 1, MAX_SITES)
        else:
            raise DmcError(f"--partition is one of {', '.join(SPLITS)}; got {self.split!r}.")
        if self.skew is not None and self.split in ("even", "column"):
            raise DmcError("--skew needs --partition dirichlet, unequal or paper.")
        if self.skew is not None and not (isinstance(self.skew, Real) and 0 < self.skew < math.inf):
            raise DmcError(f"skew must be a positive number; got {self.skew!r}.")

    def varied(self, name: str, value: Any) -> Scenario:
        if name in ("skew", "sites"):
            return replace(self, **{name: value})
        if name == "epsilon":
            name, value = "privacy", replace(self.settings.privacy, epsilon=value)
        return replace(self, settings=replace(self.settings, **{name: value}))


@dataclass(frozen=True)
class Plan:
    """sweep: the setting that takes each of `values` in turn, if any."""

    base: Scenario
    sweep: str | None
    values: tuple[Any, ...]
    trials: int
    held_out: float
    divergences: bool

    def __post_init__(self) -> None:
        check_count("trials", self.trials, 1, 10_000)
        if not (isinstance(self.held_out, Real) and 0 < self.held_out < 1):
            raise DmcError(f"held_out is a share between 0 and 1; got {self.held_out!r}.")
        self.scenarios()

    def scenarios(self) -> list[Scenario]:
        if self.sweep is None:
            return [self.base]
        return [self.base.varied(self.sweep, value) for value in self.values]


def swept(sweep: Mapping[str, Sequence[Any]] | None) -> tuple[str | None, tuple[Any, ...]]:
    """The name and the values of a sweep, as plain Python."""
    if sweep is None:
        return None, ()
    if not isinstance(sweep, Mapping) or len(sweep) != 1 or not set(sweep) <= set(SWEEPS):
        raise DmcError(f"A sweep gives values for one of {', '.join(SWEEPS)}.")
    ((name, given),) = sweep.items()
    listed = hasattr(given, "__len__") and not isinstance(given, str)
    values = tuple(v.item() if hasattr(v, "item") else v for v in given) if listed else ()
    single = all(isinstance(value, Real | str) for value in values)
    if not (single and 0 < len(set(values)) == len(values) <= MAX_POINTS):
        raise DmcError(f"A sweep of {name} takes a list of 1 to {MAX_POINTS} different values.")
    return name, values
