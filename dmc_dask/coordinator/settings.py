"""The settings of a run, checked once for Python and the command line."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from numbers import Integral
from typing import Any

from dmc_dask.errors import DmcError
from dmc_dask.families.base import Family
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.families.tabular import Tabular
from dmc_dask.findings.outcomes import Outcomes
from dmc_dask.mixture.selection import AUTO, MAX_CLUSTERS, allowed_counts
from dmc_dask.mixture.shapes import Compound, check_compound
from dmc_dask.privacy.bounded import bounded_sums
from dmc_dask.privacy.policy import Privacy
from dmc_dask.protocol.files import family_fields
from dmc_dask.protocol.study import Study
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import column_key


@dataclass(frozen=True)
class Settings:
    """As the arguments of `DistributedMixture`."""

    n_components: int | range | str
    family: Family
    local_family: Family
    local_components: int | str | Sequence[int] = "auto"
    n_virtual: int | str = "auto"
    rounds: int | str = 0
    privacy: Privacy = field(default_factory=Privacy)
    seed: int = 0
    n_init: int = 8
    init: str = "merge"
    reading: Reading = field(default_factory=Reading)
    min_sites: int | None = None
    study: Study | None = None
    outcomes: Outcomes = field(default_factory=Outcomes)
    allow_difference: tuple[str, ...] = ()
    findings: bool = True  # False spares a rehearsal the checks and the tables
    compound: Compound = "auto"
    probabilities: bool = False  # The labels also hold every cluster's probability.

    def __post_init__(self) -> None:
        allowed_counts(self.n_components)
        check_compound(self.compound)
        for k in self._local_counts(1):
            check_count("local_components (--local-k)", k, 1, MAX_CLUSTERS, auto=True)
        check_count("n_virtual", self.n_virtual, 0, 10**10, auto=True)
        check_count("rounds", self.rounds, 0, 10_000, auto=True)
        check_count("n_init", self.n_init, 1, 1000)
        check_family(self.family)
        check_family(self.local_family)
        if self.local_family.name != self.family.name:
            raise DmcError("local_family may differ from family in its settings, not in its kind.")
        if not isinstance(self.privacy, Privacy):
            raise DmcError("privacy must be a Privacy, such as Privacy() or Privacy.off().")
        if not isinstance(self.reading, Reading):
            raise DmcError('reading must be a Reading, such as Reading(ignore=["label"]).')
        named = set(map(column_key, self.outcomes.columns))  # An outcome is left out already.
        ignore = [name for name in self.reading.ignore if column_key(name) not in named]
        object.__setattr__(self, "reading", replace(self.reading, ignore=tuple(ignore)))
        if study := self.study:
            for name in "family", "local_family":
                typed = study.family(getattr(self, name), (*ignore, *self.outcomes.columns))
                object.__setattr__(self, name, typed)
            object.__setattr__(self, "privacy", study.policy(self.privacy))
            object.__setattr__(self, "reading", study.expected(self.reading))
            object.__setattr__(
                self, "outcomes", study.described(self.outcomes, self.reading.ignore)
            )
        object.__setattr__(self, "allow_difference", as_names(self.allow_difference))
        if self.init not in ("merge", "sample"):
            raise DmcError('init is "merge" or "sample".')
        for name in ("family", "local_family") if self.n_virtual == 0 else ():
            if isinstance(family := getattr(self, name), Tabular):
                object.__setattr__(self, name, family.plain())
        if self.n_virtual == 0 and not self.local_family.closed_form:
            raise DmcError(
                f"n_virtual=0 needs a closed-form merge, which {self.family.name} lacks."
            )
        if (or_none(self.rounds) or 0) > self.privacy.max_rounds:
            raise DmcError(
                f"The privacy policy allows {self.privacy.max_rounds} rounds at most. "
                "Ask for fewer, or raise its max_rounds (--max-rounds)."
            )
        if self.privacy.epsilon:
            bounded_sums(self.local_family)  # refuses a family that has none

    @property
    def allowed(self) -> range:
        """The numbers of clusters to choose from."""
        return allowed_counts(self.n_components)

    @property
    def k_in_view(self) -> int | None:
        """The most clusters that the sites' releases should serve, if the user has said."""
        return None if self.allowed == AUTO else self.allowed[-1]

    def local_counts(self, n_sites: int) -> list[int | None]:
        """The components that each site is asked for; None where it may choose."""
        given = self._local_counts(n_sites)
        if len(given) != n_sites:
            raise DmcError(
                f"local_components (--local-k) has {len(given)} entries for {n_sites} sites."
            )
        return list(map(or_none, given))

    def to_json(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, Family):
                return family_fields(value)
            if isinstance(value, Study):
                return {"name": value.name, "fingerprint": value.fingerprint}
            if isinstance(value, Outcomes):
                return list(value.columns)
            if is_dataclass(value):
                shown = {f.name: getattr(value, f.name) for f in fields(value) if f.repr}
                return {name: v for name, v in shown.items() if v not in (None, ())}
            if isinstance(value, range):
                return list(value)
            return value.tolist() if hasattr(value, "tolist") else value

        return {f.name: plain(getattr(self, f.name)) for f in fields(self)}

    def _local_counts(self, n_sites: int) -> Any:
        given = self.local_components
        one_each = hasattr(given, "__len__") and not isinstance(given, str)
        return given if one_each else [given] * n_sites


def as_names(given: Any) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else () if given is None else given
    if not isinstance(names, Iterable):
        raise DmcError(f"allow_difference lists the names of columns; got {given!r}.")
    return tuple(map(str, names))


def global_family(family: Any, local_family: Any = None) -> Any:
    """The family as named, or else the default; beside named local Gaussians, full ones."""
    if family is not None:
        return family
    return Gaussian() if isinstance(local_family, Gaussian) else Tabular()


def or_none(count: Any) -> int | None:
    return None if count == "auto" else int(count)


def check_count(name: str, value: Any, least: int, most: int, auto: bool = False) -> None:
    if auto and isinstance(value, str) and value == "auto":
        return
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        also = ', or "auto"' if auto else ""
        raise DmcError(
            f"{name} must be a whole number from {least} to {most:,}{also}; got {value!r}."
        )


def check_family(family: Any) -> None:
    if not isinstance(family, Family):
        raise DmcError(f"family must be an object such as Gaussian(); got {family!r}.")
