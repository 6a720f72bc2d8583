"""The sites that take part in a sum, and each one's share of its noise."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dmc_dask.privacy.blur import seeded

FEWEST_SITES = 3  # A total over fewer hides little of each.
# With more sites than this, so many are drawn to add the noise that costs time.
_NOISE_MAKERS = 12


class Member(NamedTuple):
    """What a site has said of itself, and the weight that the coordinator gives its people.

    edition: changes with its records. key: its public key, or "" where nothing is masked.
    """

    name: str
    people: int
    edition: int = 0
    key: str = ""
    weight: float = 1.0


@dataclass(frozen=True)
class Roster:
    """members: in order of name. min_records: the strictest of their policies."""

    members: tuple[Member, ...]
    min_records: int

    @cached_property
    def digest(self) -> str:
        """The noise lasts as long as this does. Keys differ by route, so they play no part."""
        listed = [member._replace(key="") for member in self.members]
        return hashlib.sha256(repr((listed, self.min_records)).encode()).hexdigest()

    @cached_property
    def size_digest(self) -> str:
        """Of what stays the same whichever columns are asked for."""
        listed = [(member.name, member.people) for member in self.members]
        return hashlib.sha256(repr(listed).encode()).hexdigest()

    @cached_property
    def ring(self) -> tuple[Member, ...]:
        """The members in a random order, which no site can choose."""
        return tuple(self.members[i] for i in seeded(self.digest).permutation(len(self.members)))

    @cached_property
    def places(self) -> dict[str, int]:
        return {member.name: place for place, member in enumerate(self.ring)}

    @cached_property
    def keys(self) -> tuple[bytes, ...]:
        """In the order of the ring; empty where the caller holds all the records."""
        return tuple(bytes.fromhex(member.key) for member in self.ring if member.key)

    @cached_property
    def heaviest(self) -> float:
        """Totals count in people of this weight, so that a weight cannot lift a site's noise."""
        return max(member.weight for member in self.members)

    @cached_property
    def people(self) -> float:
        return sum(member.people * member.weight for member in self.members) / self.heaviest

    @cached_property
    def n_effective(self) -> float:
        """How many sites of the heaviest weight would hide each other as well."""
        return sum((member.weight / self.heaviest) ** 2 for member in self.members)

    @property
    def few(self) -> bool:
        return self.min_records > 0 and self.n_effective < FEWEST_SITES

    @property
    def n_noise_makers(self) -> int:
        return min(len(self.members), _NOISE_MAKERS)

    def noise_share(self, name: str) -> float:
        """The part that a site adds of noise whose whole is twice what is needed."""
        return (self.places[name] < self.n_noise_makers) / self.n_noise_makers

    def weight_variance(self, name: str) -> float:
        """Of the lasting weights of a site's people. Half of the sites add `min_records`."""
        people = max(self.ring[self.places[name]].people, 1)
        return 1.0 if self.few else 2 * self.min_records / self.n_effective / people


@dataclass(frozen=True)
class Share:
    """One site's part in the noise of a sum. secret: cannot be derived without its records."""

    roster: Roster
    name: str
    secret: bytes

    @cached_property
    def part(self) -> float:
        return self.roster.noise_share(self.name) if self.roster.min_records else 0.0

    @property
    def weight(self) -> float:
        """Of each of the site's people in a total."""
        return self.roster.ring[self.roster.places[self.name]].weight / self.roster.heaviest

    def seed(self, *purpose: bytes | str) -> bytes:
        """The same for as long as all the sites and their records are."""
        return hashlib.sha256(repr((self.secret, self.roster.digest, purpose)).encode()).digest()

    def noise(self, variance: float, size: int, *purpose: bytes | str) -> np.ndarray:
        """Independent noise whose sum over the sites has this variance."""
        if not self.part:
            return np.zeros(size)
        return seeded(self.seed(*purpose)).normal(0, np.sqrt(variance * self.part), size)
