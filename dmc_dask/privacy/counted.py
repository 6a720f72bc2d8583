"""A site's records as its sums take them: by person, with lasting weights, and kept at hand."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dmc_dask.privacy.blur import lasting_weights
from dmc_dask.privacy.people import People
from dmc_dask.privacy.roster import Roster, Share
from dmc_dask.records.blocks import Block, Table
from dmc_dask.records.schema import Schema
from dmc_dask.records.source import Source


class CountedRecords:
    """source: the records as they were read. raw: the same, with weights that add up to 1 for each
    person, and ids that number the people.

    by_person: if not, each row counts as a person, as in a pooled fit.
    content: a hash of them, which stays at the site.
    read_outcomes: gives a row of outcomes for each of the records.
    kept_cells: what it holds in memory. Records of more than `max_cells` are read for each use.
    """

    def __init__(
        self,
        name: str,
        source: Source,
        by_person: bool,
        max_cells: float,
        read_outcomes: Callable[[CountedRecords], Table] | None = None,
    ) -> None:
        self.name, digest, cells = name, hashlib.sha256(name.encode()), 0
        self.source = source = source.cached(max_cells)
        for block in source.read():
            digest.update(block.conform(block.schema.sorted()).fingerprints().tobytes())
            cells += block.n_cells
            self.schema = block.schema
        people = People.of(source)
        if not by_person:
            n = len(people.weights)
            people = replace(people, numbers=np.arange(n), weights=np.ones(n))
        self.n_records, self.n_people = len(people.weights), people.count
        self.checksum = people.checksum
        self.kept_cells = cells if cells <= max_cells else 0
        self.raw = people.weighted(source)
        # The noise follows from the records alone, so every route gives the same model.
        self._secret = digest.digest()
        self.content = hashlib.sha256(self._secret).hexdigest()
        self._people = people
        self._read_outcomes = read_outcomes
        self._outcomes: Table | None = None
        self._last: tuple[str, Schema, Source] | None = None

    def outcomes(self) -> Table:
        """They play no part in who counts as one person, nor in the noise of a fit."""
        if self._outcomes is None:
            none = Table.of_values(np.empty((self.n_records, 0)), Schema(()))
            self._outcomes = self._read_outcomes(self) if self._read_outcomes else none
        return self._outcomes

    def with_rows(self, table: Table) -> CountedRecords:
        """The same people, whose `raw` records are these rows instead."""
        other = copy.copy(self)
        other.raw = self._people.weighted(Source.of(table))
        return other

    def share(self, roster: Roster) -> Share:
        return Share(roster, self.name, self._secret)

    def weighted(self, share: Share, schema: Schema) -> Source:
        """Laid out by `schema`, with the lasting weights of the share's roster."""
        roster = share.roster
        if (last := self._last) and last[:2] == (roster.digest, schema):
            return last[2]
        variance = roster.weight_variance(self.name) if roster.min_records else 0.0
        # The first secret does not depend on the columns, so asking for others cannot renew it.
        secrets = [f"{roster.size_digest} {self.name}".encode(), share.seed("weights")]

        scale = 1.0
        if roster.few:  # The weights then vary so much that they would blur the site's known size.
            weights = lasting_weights(self._people.numbers.astype(np.uint64), variance, secrets)
            scale = self._people.weights.sum() / (weights @ self._people.weights)

        def weigh(block: Block) -> Block:
            assert block.ids is not None
            if variance:
                people = block.ids.astype(np.uint64)
                block = block.reweighted(scale * lasting_weights(people, variance, secrets))
            return block.conform(schema)

        source = self.raw.through(weigh)
        if self.kept_cells:
            blocks = list(source.read())
            source = replace(source, read=lambda: blocks)
        self._last = roster.digest, schema, source
        return source
