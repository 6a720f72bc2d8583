"""Who stands behind a site's records. Thresholds count people, and each person weighs the same.

Rows are one person's if they share the owner's id, or if they are copies of a record too detailed
for two people to have by chance.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dmc_dask.errors import TooFewRecords
from dmc_dask.kernels.hashing import hash_rows
from dmc_dask.records.blocks import Block, Sequences, SparseRows, Table, concatenate
from dmc_dask.records.cells import factorize
from dmc_dask.records.source import Source

_PATTERN = 0.25  # the share of a site from which a repeated record may be a pattern
_FEW = 10  # a column with no more values than this is a code, not a measurement
_BY_CHANCE = 3  # so many people may agree in a coarse record at any site
_JUDGED = 20_000  # distinct records, the most repeated first, that are held to judge their detail


@dataclass(frozen=True, eq=False)
class People:
    """numbers: for each row of a source, the first row of the same person.

    weights: each row's. One person's add up to 1.
    n_records: the size that the site states: its people if it has ids, and else its rows.
    checksum: of all the records, whatever their order and that of their columns.
    """

    numbers: np.ndarray
    weights: np.ndarray
    n_records: int
    checksum: int

    @classmethod
    def of(cls, source: Source) -> People:
        """Takes one pass over the records as they were read, and another if some are copies."""
        parts = list(source.map(lambda b: (b.conform(b.schema.sorted()).fingerprints(), b.ids)))
        if not sum(len(prints) for prints, _ in parts):
            raise TooFewRecords("There are no records to fit.")
        prints = np.concatenate([prints for prints, _ in parts])
        each = [ids for _, ids in parts if ids is not None]
        ids, n_records = np.concatenate(each) if len(each) == len(parts) else None, len(prints)
        numbers, weights = _by_copies(source, prints, ids)
        if ids is not None:
            codes = factorize(ids)[1]
            first, rows, own = _runs(np.where(ids == "", -1 - np.arange(len(ids)), codes))
            shares = 1 / rows[own]
            numbers = np.where(shares <= weights, first[own], numbers)
            weights = np.minimum(shares, weights)
            n_records = len(first)
        return cls(numbers, weights, n_records, int(prints.sum()))

    @property
    def count(self) -> int:
        return round(self.weights.sum())

    def weighted(self, source: Source) -> Source:
        """The same rows, prepared or not, with their weights, and with `numbers` as their ids."""

        def read() -> Iterator[Block]:
            for block, rows in _with_rows(source):
                if (self.weights[rows] < 1).any():
                    block = block.reweighted(self.weights[rows])
                yield replace(block, ids=self.numbers[rows])

        return replace(source, read=read)

    def sample(self, source: Source, size: int, rng: np.random.Generator) -> Block:
        """Up to `size` weighted rows, in which someone with many rows is no likelier to be."""
        people = self
        if len(self.weights) > max(size, self.count):
            rate = size / self.count
            drawn = rng.random(len(self.weights)) < self.weights * rate
            people = replace(
                self, weights=drawn * np.maximum(self.weights * rate, 1) / max(rate, 1)
            )
        return people.weighted(source).sample(size, rng)[0]


def _with_rows(source: Source) -> Iterator[tuple[Block, slice]]:
    end = 0
    for block in source.read():
        end += len(block)
        yield block, slice(end - len(block), end)


def _runs(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct key's first row and number of rows, and each row's place among the keys."""
    order = np.argsort(keys)  # np.unique's stable sort takes five times as long
    new = np.r_[True, np.diff(keys[order]) != 0]
    starts, own = np.flatnonzero(new), np.empty(len(keys), np.intp)
    own[order] = new.cumsum() - 1
    return np.minimum.reduceat(order, starts), np.diff(starts, append=len(keys)), own


def _by_copies(
    source: Source, prints: np.ndarray, ids: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Numbers and weights under which copies of a record are one person.

    Equal records are different people if they are too coarse to be one person's, and there is a
    sign of it: their ids, many copies at the site, or other records that come close.
    """
    n = len(prints)
    if np.diff(np.sort(prints)).all():
        return np.arange(n), np.ones(n)
    first, copies, own = _runs(prints)
    judged = np.zeros(n, bool)
    judged[first[np.argsort(-copies, kind="stable")[:_JUDGED]]] = True
    distinct = concatenate([block[judged[rows]] for block, rows in _with_rows(source)])
    personal, surrounded = np.zeros((2, n), bool)
    personal[judged] = _personal(distinct)
    common = (copies >= _PATTERN * n) | ((copies == 1).sum() < n / 2)
    named = np.zeros(len(first)) if ids is None else np.bincount(own, ids != "")
    people = np.where(common, copies, np.minimum(copies, np.maximum(named, _BY_CHANCE)))
    if isinstance(distinct, Table) and (people < copies).any():
        surrounded[judged] = _surrounded(distinct)
        people = np.where(surrounded[first], copies, people)
    # So few different records can only be told from the levels of a code by their numbers.
    levels = (len(first) <= _FEW) & (copies > _FEW)
    weights = (np.where(personal[first] & ~(common & levels), 1, people) / copies)[own]
    return np.where(weights < 1, first[own], np.arange(n)), weights


def _surrounded(table: Table) -> np.ndarray:
    """Which of some distinct records are a pattern, as a scale's floor is, and nobody's own.

    For each of its cells, several records that differ from it in just one other cell share it.
    """
    columns = enumerate([*table.values.T, *table.codes.T])
    cells = [hash_rows(np.column_stack([own, np.full(len(table), j)])) for j, own in columns]
    whole, neighbours = np.sum(cells, axis=0), []
    for cell in cells:
        _, alike, own = _runs(whole - cell)
        neighbours.append(alike[own] - 1)
    return np.asarray(np.sum(neighbours, axis=0) - np.max(neighbours, axis=0) >= _BY_CHANCE)


def _personal(block: Block) -> np.ndarray:
    """Which of some distinct records say far more than it takes to single one of them out."""
    n = len(block)
    if isinstance(block, SparseRows):
        terms, records = block.matrix.indices, np.arange(n).repeat(np.diff(block.matrix.indptr))
        nats = np.bincount(records, np.log(n / np.bincount(terms)[terms]), n)
    elif isinstance(block, Sequences):
        changes = np.diff(block.steps.codes, axis=0, prepend=-1).any(axis=1)  # a bit or more each
        nats = np.add.reduceat(_surprise(block.steps) + np.log(2) * changes, block.offsets[:-1])
    else:
        assert isinstance(block, Table)
        nats = _surprise(block)
    return np.asarray(nats > 1.5 * np.log(n))


def _surprise(table: Table) -> np.ndarray:
    """How rare each row's measurements are, in nats. Zero is nobody's own value."""
    nats = np.zeros(len(table))
    for column in table.values.T:
        values, inverse, holders = np.unique(column, return_inverse=True, return_counts=True)
        if len(values) > min(_FEW, len(table) - 1):
            nats += np.log(len(table) / holders)[inverse] * (np.abs(column) > 0)
    return nats
