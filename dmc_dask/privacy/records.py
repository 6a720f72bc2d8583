"""A site's records as the gate takes them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dmc_dask.privacy.copies import count_votes
from dmc_dask.privacy.policy import Privacy
from dmc_dask.records.blocks import Block
from dmc_dask.records.source import Source


@dataclass(frozen=True, eq=False)
class SiteRecords:
    """A site's records, prepared for a model: all of them, and a sample of the usable ones.

    checksum: of all the records as they were read, whatever the request.
    """

    site: str
    source: Source
    sample: Block
    n_records: int
    checksum: int

    @classmethod
    def sampled(
        cls,
        site: str,
        source: Source,
        size: int,
        rng: np.random.Generator,
        policy: Privacy,
        prepare: Callable[[Block], Block] = lambda block: block,
    ) -> SiteRecords:
        totals: list[int] = []

        def note(block: Block) -> Block:
            if policy.gated:
                totals.append(int(block.conform(block.schema.sorted()).fingerprints().sum()))
            return prepare(block)

        sample, n_records = source.through(note).sample(size, rng)
        return cls(site, source.through(prepare), sample, n_records, sum(totals) % 2**64)

    @cached_property
    def prints(self) -> np.ndarray:
        return self.sample.fingerprints()

    @cached_property
    def counted(self) -> np.ndarray:
        """Which of the sample count towards a group's size, and are no mere copies."""
        return count_votes(self.sample) > 0
