"""Protection for tables by cluster: noise on each cell, and what is shown of small ones.

A table is asked for once, so its noise can be less than that of the rounds. Half of it is new for
each request, which hides the few people by whom two similar requests differ. The other half
follows the people in a group, much as the cell keys of statistical offices do: the same people get
the same noise under any model, cluster number or choice of columns, so it cannot be averaged away.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dmc_dask.kernels.hashing import scramble
from dmc_dask.privacy.blur import seeded
from dmc_dask.privacy.roster import Roster, Share

# The lasting half stops growing at the default policy. Else a request for a huge min_records
# would magnify it until it could be read.
_LASTING_UP_TO = 11
_BUCKETS = 64  # Two groups without a common member get noise that correlates by about 1/8.

Key = tuple[bytes, int]  # what names some entries of a table, and how many they are


@dataclass(frozen=True)
class CellNoise:
    """For tables whose entries are in units of about one person. asked: a hash of the request."""

    roster: Roster
    asked: bytes

    @property
    def variance(self) -> float:
        """On each entry of a total."""
        return self.roster.min_records / 2

    def is_added_at(self, site: str) -> bool:
        return self.variance > 0 and (site in self._makers or self.roster.noise_share(site) > 0)

    def draw(
        self, share: Share, sketches: np.ndarray, keys: Sequence[Key], part: str
    ) -> np.ndarray:
        """A site's share, (groups, entries). Each key must hold a secret of the site's."""
        shape, lasting = (len(sketches), sum(width for _, width in keys)), self._lasting
        fresh = share.noise(self.variance - lasting, shape[0] * shape[1], "cells", self.asked, part)
        if share.name not in self._makers:
            return fresh.reshape(shape)
        prefix = repr((self._edition, share.name)).encode()
        bits = b"".join(
            hashlib.shake_128(prefix + key).digest(_BUCKETS // 8 * n) for key, n in keys
        )
        signs = (
            np.unpackbits(np.frombuffer(bits, np.uint8)).reshape(-1, _BUCKETS) * np.float32(2) - 1
        )
        # A group of which the site has nobody still gets its share.
        sketches = sketches + seeded(prefix, share.secret).normal(0, 1e-3, sketches.shape)
        sketches *= np.sqrt(lasting / len(self._makers) / (sketches**2).sum(axis=1, keepdims=True))
        return np.asarray(fresh.reshape(shape) + sketches.astype(np.float32) @ signs.T)

    def of_own(self, share: Share, sketches: np.ndarray) -> np.ndarray:
        """All the noise on one count for each group, where no other site adds to those counts."""
        rng = seeded(share.secret, "own cells")
        sketches = sketches + rng.normal(0, 1e-3, sketches.shape)
        lasting = sketches @ rng.normal(size=_BUCKETS) / np.linalg.norm(sketches, axis=1)
        fresh = seeded(share.seed("own cells", self.asked)).normal(size=len(sketches))
        return np.asarray(
            lasting * self._lasting**0.5 + fresh * (self.variance - self._lasting) ** 0.5
        )

    @property
    def _lasting(self) -> float:
        return min(self.roster.min_records, _LASTING_UP_TO) / 4

    @cached_property
    def _edition(self) -> str:
        """Changes with the sites and their data, and with nothing that a request can set."""
        return hashlib.sha256(repr([m[:3] for m in self.roster.members]).encode()).hexdigest()

    @cached_property
    def _makers(self) -> frozenset[str]:
        members = self.roster.members
        order = seeded(self._edition).permutation(len(members))
        return frozenset(members[i].name for i in order[: self.roster.n_noise_makers])


def sketch(people: np.ndarray, groups: np.ndarray, weights: np.ndarray, size: int) -> np.ndarray:
    """A count sketch of each group's members, under which similar groups point the same way."""
    hashes = (scramble(people.astype(np.uint64)) & np.uint64(2 * _BUCKETS - 1)).astype(np.intp)
    flat = np.bincount(groups * (2 * _BUCKETS) + hashes, weights, size * 2 * _BUCKETS)
    taken, added = flat.reshape(size, 2, _BUCKETS).swapaxes(0, 1)
    return np.asarray(added - taken)


def coarse(count: np.ndarray, least: float) -> np.ndarray:
    """Fewer than `least` people count as one of two fixed values: "hardly any" or "few"."""
    return np.where(count >= least, count, np.where(count < least / 2, 0, 0.75 * least))


def shown(counts: np.ndarray, least: float, spare: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Cells with NaN for the small ones, and their total along the last axis.

    The small cells enter the total coarsely, so taking the others from it does not give them back.
    "Hardly any" counts as the middle of its range, or else the others would seem to be everyone.
    spare: whether the last cell is for unnamed levels, which several named ones mostly leave empty.
    """
    small = counts < least
    n_shown, rest = (~small).sum(axis=-1), coarse((counts * small).sum(axis=-1), least)
    withheld = np.where(spare & (n_shown > 1), small[..., :-1].any(axis=-1), small.any(axis=-1))
    rest = np.maximum(rest, (withheld & (n_shown > 0)) * least / 4)
    return np.where(small, np.nan, counts), (counts * ~small).sum(axis=-1) + rest
