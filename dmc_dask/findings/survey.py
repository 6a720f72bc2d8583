"""The census of the outcomes: their levels and scales, which no model holds."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmc_dask.findings.outcomes import levels_of, numbers_of
from dmc_dask.privacy.census import LevelNames, Scales, UnlistedLevels
from dmc_dask.privacy.counted import CountedRecords
from dmc_dask.privacy.roster import Share
from dmc_dask.records.blocks import Table
from dmc_dask.records.schema import Schema, column_key

NUMBER = "(number)"  # in a column of unknown type, the level of every number that is no small code
SMALL_CODES = tuple(range(-1, 11))


@dataclass(frozen=True, eq=False)
class OutcomeCensus:
    """A census, taken of the outcomes. untyped: those that may turn out to be numbers."""

    census: UnlistedLevels | LevelNames | Scales
    untyped: Collection[str]

    @property
    def size(self) -> int:
        return self.census.size

    def vector(self, records: CountedRecords, share: Share) -> np.ndarray:
        # With the noise of the records' own census, the two totals could be subtracted.
        own = replace(share, secret=share.secret + repr(self.census.schema.columns).encode())
        return self.census.vector(records.with_rows(self._rows(records.outcomes())), own)

    def read(self, total: np.ndarray) -> Any:
        return self.census.read(total)

    def _rows(self, table: Table) -> Table:
        schema, n = self.census.schema, len(table)
        text = set(map(column_key, table.schema.categorical))
        values, codes = (
            np.full((n, len(schema.numeric)), np.nan),
            np.empty((n, len(schema.levels)), np.int32),
        )
        for j, name in enumerate(schema.numeric):
            if not (name in self.untyped and column_key(name) in text):
                values[:, j] = numbers_of(table, name)
        levels, first = {}, 0
        names: Sequence[str]
        for j, name in enumerate(schema.categorical):
            if name in self.untyped and column_key(name) not in text:
                numbers = numbers_of(table, name)
                places = np.where(
                    np.isin(numbers, SMALL_CODES), numbers - SMALL_CODES[0], len(SMALL_CODES)
                )
                names, places = (
                    [*map(str, SMALL_CODES), NUMBER],
                    np.where(np.isnan(numbers), -1, places),
                )
            else:
                names, places = levels_of(table, name)
            levels[name] = tuple(filter(None, names))
            codes[:, j] = np.where(places < 0, -1, places + first)
            first += len(levels[name]) + 1
        return Table(Schema(schema.columns, levels), values, codes)
