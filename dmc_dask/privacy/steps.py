"""All that touches a site's records under differential privacy.

Whatever the model, one person changes a step's sums by at most SENSITIVITY in L2 norm.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.base import Family
from dmc_dask.mixture.model import Model
from dmc_dask.privacy import noise
from dmc_dask.privacy.bounded import bounded_sums
from dmc_dask.privacy.bounded.base import SENSITIVITY
from dmc_dask.privacy.bounds import public_levels, public_limits
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.support import WIDE
from dmc_dask.records.blocks import Block, SparseRows, Table
from dmc_dask.records.cells import factorize
from dmc_dask.records.declared import Column
from dmc_dask.records.schema import Schema, positions
from dmc_dask.records.source import Source

Kind = Literal["drawn", "likeliest", "presence"]


class PrivateRecords:
    """A site's records, held to their public ranges and levels.

    declared: the columns of a study, if there is one.
    public: whether the columns may be named. A wide header may list one person's terms.
    kept_cells: what it holds in memory. Records of more than `max_cells` are read for each use.
    """

    def __init__(
        self,
        source: Source,
        family: Family,
        policy: Privacy,
        declared: tuple[Column, ...] = (),
        max_cells: float = np.inf,
    ) -> None:
        self.absent: tuple[str, ...] = getattr(source, "absent", ())
        self._bounded, source = bounded_sums(family), source.cached(max_cells)
        ids, cells = [], 0
        for block in source.read():  # A bad cell stops the run here, before anything is spent.
            ids += [] if block.ids is None else [block.ids]
            cells += block.n_cells
        self.schema = block.schema if declared else public_levels(policy.levels, block.schema)
        self.sparse, self.kept_cells = isinstance(block, SparseRows), cells * (cells <= max_cells)
        self.limits = None
        if self._bounded.needs_limits and not self.sparse:
            self.limits = public_limits(policy.bounds, self.schema, family, declared)
        self._bounded.check(self.schema, self.sparse)
        listed = bool(declared) or isinstance(policy.bounds, Mapping)
        self.public = listed or not self.schema.named or len(self.schema.numeric) <= WIDE
        self._people = _people(np.concatenate(ids)) if ids else None
        self._source = source.through(self._held)
        self._last: tuple[Schema, Source] | None = None

    def limits_of(self, schema: Schema) -> np.ndarray | None:
        if self.limits is None:
            return None
        return self.limits[:, positions(schema.numeric, self.schema.numeric)]

    def total(self, schema: Schema, sums: Callable[[Any], np.ndarray]) -> np.ndarray:
        """Over one row of each person, drawn afresh, so that all weigh the same."""
        if self._last is None or self._last[0] != schema:
            laid_out = self._source.through(lambda b: self._bounded.prepare(b.conform(schema)))
            self._last = schema, laid_out.cached() if self.kept_cells else laid_out
        source = self._last[1] if self._people is None else _one_each(self._last[1], self._people)
        # Within a piece the sums stay below 2^53, and so are exact in floating point too.
        return np.asarray(sum(source.map(lambda block: sum(map(sums, block.split())))))

    def votes(self) -> np.ndarray:
        """For each numeric column, from the people who have something but 0 in it."""
        _check_size(len(self.schema.numeric))

        def sums(block: Table | SparseRows) -> np.ndarray:
            held = block.matrix if isinstance(block, SparseRows) else np.nan_to_num(block.values)
            records, terms = held.nonzero()
            votes = np.floor(SENSITIVITY / np.sqrt(np.bincount(records)[records]) * (1 - 1e-9))
            return np.bincount(terms, votes, len(self.schema.numeric)).astype(np.int64)

        return self.total(self.schema, sums)

    def _held(self, block: Block) -> Block:
        block = block.conform(self.schema)
        if isinstance(block, Table) and self.limits is not None:
            return replace(block, values=block.values.clip(*self.limits))
        return block


@dataclass(frozen=True, eq=False)
class Step:
    """The sums for one EM step from `model`.

    rho: the privacy that it loses, which sets its noise.
    kind: each record joins a component that is "drawn" from its posterior, or the "likeliest",
        which parts clusters sooner. For "presence", the values in each column are counted instead.
    """

    model: Model
    rho: float
    kind: Kind

    @property
    def size(self) -> int:
        if self.kind == "presence":
            return len(self.model.schema.columns)
        return _check_size(
            self.model.n_components * bounded_sums(self.model.family).width(self.model)
        )

    def noisy(self, records: PrivateRecords, honest: int) -> np.ndarray:
        """One site's whole numbers, with noise of which `honest` such shares make the whole."""
        sums = np.zeros(self.size, np.int64)
        each = self._observed if self.kind == "presence" else self._sums
        sums += records.total(self.model.schema, each)
        return noise.with_noise(sums, self.rho, honest)

    def read(self, total: np.ndarray) -> np.ndarray:
        return total

    def _sums(self, block: Block) -> np.ndarray:
        model = self.model
        scores = model.family.log_density(model.components, block) + model.log_weights[:, None]
        if self.kind == "drawn":
            scores += np.random.default_rng().gumbel(size=scores.shape)
        return bounded_sums(model.family).sums(model, block, scores.argmax(axis=0)).ravel()

    def _observed(self, block: Table) -> np.ndarray:
        held = np.r_[(~np.isnan(block.values)).sum(axis=0), (block.codes >= 0).sum(axis=0)]
        return np.asarray(held * int(SENSITIVITY / np.sqrt(len(held))))


def _check_size(size: int) -> int:
    if size > noise.MAX_SUMS:
        raise DmcError(
            f"Differential privacy allows {noise.MAX_SUMS:,} sums in a step. Use fewer columns or "
            "local components, or a diag covariance."
        )
    return size


def _people(ids: np.ndarray) -> np.ndarray | None:
    """Each row's person, or None if nobody has several. A row without an id stands alone."""
    people = np.where(ids == "", -1 - np.arange(len(ids)), factorize(ids)[1])
    return people if len(np.unique(people)) < len(people) else None


def _one_each(source: Source, people: np.ndarray) -> Source:
    shuffled = np.random.default_rng().permutation(len(people))
    drawn = np.zeros(len(people), bool)
    drawn[shuffled[np.unique(people[shuffled], return_index=True)[1]]] = True

    def read() -> Iterator[Block]:
        end = 0
        for block in source.read():
            end += len(block)
            if (rows := drawn[end - len(block) : end]).any():
                yield block[rows]

    return replace(source, read=read)
