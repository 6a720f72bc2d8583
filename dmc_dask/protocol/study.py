"""A study: the columns, parties and policy that every owner has read and approved."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from dmc_dask.errors import DmcError
from dmc_dask.families.base import Family
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.families.mixed import Mixed
from dmc_dask.families.tabular import Tabular
from dmc_dask.findings.outcomes import Outcome, Outcomes
from dmc_dask.privacy.bounded import bounded_sums
from dmc_dask.privacy.bounds import public_limits
from dmc_dask.privacy.differential import records_needed
from dmc_dask.privacy.noise import honest_sites
from dmc_dask.privacy.policy import Privacy
from dmc_dask.protocol.keys import PublicKey
from dmc_dask.records.declared import ANY, Column
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import Schema, column_key

ROLES = ("id", "sequence", "step", "split")


@dataclass(frozen=True, eq=False)
class Study:
    """As docs/studies.md describes the file; `study_file.parse_study` makes one.

    coordinator, sites: None for a key that is yet to be filled in.
    limits: those settings of `Privacy` that the study states. text: the file as it was written.
    path: where it was read from.
    """

    name: str
    columns: Mapping[str, Column]
    outcomes: Mapping[str, Column] = field(default_factory=dict)
    coordinator: PublicKey | None = None
    sites: Mapping[str, PublicKey | None] = field(default_factory=dict)
    limits: Mapping[str, Any] = field(default_factory=dict)
    max_releases: int | None = None
    share_labels: bool = False
    id: str | None = None
    sequence: str | None = None
    step: str | None = None
    split: str | None = None
    treatment: str | None = None
    text: str = field(default="", repr=False)
    path: str | None = field(default=None, repr=False)

    @cached_property
    def fingerprint(self) -> str:
        """Of what the study says. Comments, layout and line ends do not change it."""
        said = {
            f.name: getattr(self, f.name) for f in fields(self) if f.name not in ("text", "path")
        }
        text = json.dumps(said, sort_keys=True, default=bytes.hex)
        digits = hashlib.sha256(text.encode()).hexdigest()[:32]
        return "-".join(digits[i : i + 4] for i in range(0, 32, 4))

    @cached_property
    def privacy(self) -> Privacy:
        ranges = {name: c.range for name, c in self.columns.items() if c.range}
        bounds = (ranges.get(ANY) if len(self.columns) == 1 else None) or ranges or None
        return Privacy(**self.limits, bounds=bounds if "epsilon" in self.limits else None)

    def policy(self, own: Privacy | None = None) -> Privacy:
        """The stricter of the study's and the owner's, in each setting."""
        agreed = self.privacy
        if own is None:
            return agreed
        if agreed.epsilon and not own.epsilon:
            own = replace(own, epsilon=agreed.epsilon, delta=agreed.delta, min_bits=None)
        stricter = agreed.at_least(own)
        if not stricter.epsilon:
            return stricter
        budget = min(filter(None, (agreed.budget, own.budget)), default=None)
        ranges = replace(self, limits={"epsilon": stricter.epsilon}).privacy.bounds
        return replace(stricter, budget=budget, bounds=ranges or stricter.bounds)

    def noise_note(self, policy: Privacy) -> list[str]:
        """How many people an epsilon needs, if the study's own facts tell."""
        if not policy.epsilon or ANY in self.columns:
            return []
        family, columns, n_sites = self.family(), self.offered(), max(len(self.sites), 1)
        levels = {c.name: c.levels for c in columns if family.is_categorical(c.name)}
        schema = Schema(tuple(self.columns), levels)
        try:
            limits = public_limits(policy.bounds, schema, family, columns)
        except DmcError:  # Directions need no ranges.
            return []
        first = bounded_sums(family).first(schema, limits, False)
        needed = records_needed(first, policy, honest_sites(n_sites), n_sites)
        return [
            f"At epsilon {policy.epsilon:g} and with these columns, a cluster is mostly noise "
            f"unless it has over {needed:,.0f} people at all the sites together."
        ]

    def applied(
        self,
        family: Family | None,
        privacy: Privacy | None,
        reading: Reading | None,
        site: str = "",
    ) -> tuple[Family, Privacy, Reading]:
        """The settings of one who holds the records, under the study."""
        ignore = reading.ignore if reading else ()
        ignore += tuple(
            c.name for c in self.columns.values() if site and c.sites and site not in c.sites
        )
        return self.family(family, ignore), self.policy(privacy), self.reading(reading, site)

    def offered(self, site: str | None = None) -> tuple[Column, ...]:
        """The columns that may be clustered on at a site, or at any."""
        return tuple(c for c in self.columns.values() if not (site and c.sites) or site in c.sites)

    def described(self, named: Outcomes, ignore: Iterable[str] = ()) -> Outcomes:
        """The outcomes that the user named, or else the study's, with the study's types."""
        declared = {
            column_key(c.name): c for c in (*self.columns.values(), *self.outcomes.values())
        }

        def typed(outcome: Outcome) -> Outcome:
            if (column := declared.get(column_key(outcome.name))) is None:
                raise DmcError(f"The study has no outcome {outcome.name!r}.")
            if outcome.event or outcome.type == "number":
                return outcome
            if column.event:
                event, level = column.event, column.event_level
                return Outcome(column.name, event=event, event_level=level, until=column.until)
            levels = column.levels or (("0", "1") if column.type == "flag" else ())
            return Outcome(column.name, "category" if levels else "number", levels)

        treatment = named.treatment.name if named.treatment else self.treatment
        left_out = {column_key(name) for name in (*ignore, treatment) if name}
        own = [Outcome(name) for name in self.outcomes if column_key(name) not in left_out]
        each = tuple(map(typed, named.each or own))
        arms = typed(Outcome(treatment)) if treatment and each else None
        if arms and not arms.levels:
            raise DmcError(f"The study lists no levels for the treatment {treatment!r}.")
        return Outcomes(each, arms)

    def expected(self, reading: Reading) -> Reading:
        """A coordinator's reading, with which any site that is not under this study refuses."""
        return replace(reading, study=self.fingerprint)

    def reading(self, own: Reading | None = None, site: str | None = None) -> Reading:
        """The owner's reading, held to the study.

        An owner may have another name for the id, and may keep columns back by ignoring them.
        """
        own, listed = own or Reading(), {*map(column_key, (*self.columns, *self.outcomes))}
        ignored = set(map(column_key, own.ignore))
        offered = [c for c in self.offered(site) if column_key(c.name) not in ignored]
        outcomes = [c for c in self.outcomes.values() if column_key(c.name) not in ignored]
        if not (names := tuple(column.name for column in offered)):
            raise DmcError(f"No column of the study is left for site {site!r}.")
        codes = [v if c.name == ANY else f"{c.name}={v}" for c in offered for v in c.missing]
        changes: dict[str, Any] = {r: getattr(own, r) or getattr(self, r) for r in ROLES}
        changes |= {"missing": (*own.missing, *codes), "declared": (*offered, *outcomes)}
        changes["study"] = self.fingerprint
        if ANY in names:
            others = [name for name in (*self.columns, *self.outcomes) if name not in names]
            return replace(own, ignore=(*own.ignore, *others), **changes)
        changes["columns"] = names
        ignore = tuple(name for name in own.ignore if column_key(name) not in listed)
        return replace(own, ignore=ignore, **changes)

    def family(self, named: Family | None = None, ignore: Iterable[str] = ()) -> Family:
        """The family that the user named, or the default, with the study's types."""
        family, left_out = named or Tabular(), {ANY, *map(column_key, ignore)}
        columns = [c for c in self.columns.values() if column_key(c.name) not in left_out]
        listed = [c.name for c in columns if c.type in ("category", "ordinal")]
        if isinstance(family, Tabular):
            return _typed(family, columns)
        if isinstance(family, Mixed):
            return replace(family, categorical=(*family.categorical, *listed))
        return (
            Mixed(listed, family.covariance) if isinstance(family, Gaussian) and listed else family
        )


def _typed(family: Tabular, columns: list[Column]) -> Tabular:
    types: dict[str, str] = {}
    ranges: dict[str, tuple[float, float]] = {}
    for column in columns:
        key, steps = column_key(column.name), column.level_numbers()
        types[key] = column.type
        if column.type == "count" and column.range:
            ranges[key] = (math.floor(column.range[0]), math.ceil(column.range[1]))
        if column.type == "ordinal":
            whole = [str(round(step)) for step in sorted(steps) if abs(step) < 1e9]
            if len(whole) > 1 and list(column.levels) in (whole, whole[::-1]):
                ranges[key] = (min(steps), max(steps))
            else:  # The family's ordinals are whole numbers.
                types[key] = "category"
    transforms = {column_key(c.name): c.transform for c in columns if c.transform}
    return replace(
        family,
        types={**family.types, **types},
        transforms={**family.transforms, **transforms},
        ranges={**family.ranges, **ranges},
    )
