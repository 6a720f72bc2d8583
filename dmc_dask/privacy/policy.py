"""What a site's owner allows to leave."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

from dmc_dask.errors import DmcError
from dmc_dask.families.base import Support


@dataclass(frozen=True)
class Privacy:
    """The gate's settings.

    min_records: how many records each released component, and each column in it, rests on.
        With 0 the gate is off: exact parameters leave, and may reveal records.
    max_rounds: how many further exchanges of statistics a site takes part in.
    """

    min_records: int = 11
    max_rounds: int = 20

    def __post_init__(self) -> None:
        for name in ("min_records", "max_rounds"):
            value = getattr(self, name)
            if not isinstance(value, Integral) or value < 0:
                raise DmcError(f"{name} must be a whole number, 0 or more.")

    @classmethod
    def off(cls) -> Privacy:
        """For data with one owner."""
        return cls(min_records=0, max_rounds=10_000)

    @property
    def gated(self) -> bool:
        return self.min_records > 0

    @property
    def support(self) -> Support:
        return Support(self.min_records, site=5, component=3) if self.gated else Support(0, 0, 0)

    def at_least(self, floor: Privacy | None) -> Privacy:
        """The stricter of each setting."""
        if floor is None:
            return self
        return Privacy(
            min_records=max(self.min_records, floor.min_records),
            max_rounds=min(self.max_rounds, floor.max_rounds),
        )
