"""Counting how many records hold each column, level and term, and blanking the rare ones.

A sequence counts once, however many of its steps hold the item.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import compress

import numpy as np

from dmc_dask.privacy.copies import distinct
from dmc_dask.privacy.outliers import Support
from dmc_dask.records.blocks import Block, Sequences, SparseRows, Table
from dmc_dask.records.schema import Schema

Censor = Callable[[Block, np.ndarray], Block]


def common_levels(sample: Block, support: Support) -> Schema:
    """The sample's schema without the levels that too few of the site's records hold."""
    schema = sample.schema
    if not schema.levels or not support.site:
        return schema
    sample = distinct(sample)
    held = _slot_holders(sample, np.zeros(len(sample), np.intp), 1)[0] >= support.site
    runs = zip(schema.categorical, np.split(held, schema.slot_bounds[1:-1]), strict=True)
    levels = {name: tuple(compress(schema.levels[name], run)) for name, run in runs}
    return replace(schema, levels=levels)


def censor(sample: Block, groups: np.ndarray, k: int, support: Support) -> Censor:
    """A function that blanks, in any records, what too few of their group hold in the sample.

    A rare column becomes missing, a rare level "other", and a rare term zero.
    """
    if isinstance(sample, SparseRows):
        rows = np.repeat(np.arange(len(sample)), np.diff(sample.matrix.indptr))
        holders = _count(groups[rows], sample.matrix.indices, k, sample.matrix.shape[1])
        allowed = _common(holders, support)
        return lambda block, groups: _drop_terms(block, groups, allowed)

    table, _ = _rows(sample)
    numbers = _column_holders(sample, ~np.isnan(table.values), groups, k) >= support.records
    if numbers.all() and not table.codes.size:
        return lambda block, _: block
    categories = _column_holders(sample, table.codes >= 0, groups, k) >= support.records
    bounds = sample.schema.slot_bounds
    column = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    holders, other = _slot_holders(sample, groups, k), bounds[column + 1] - 1
    common = _common(holders, support)
    if isinstance(sample, Table) and len(column):
        # In a column of two levels, a lone "other" could only be the level that was withheld.
        others = np.add.reduceat(holders * ~common, bounds[:-1], axis=1)
        other = np.where(others[:, column] >= support.component, other, -1)
    recoded = np.where(common, np.arange(len(column)), other)
    recoded = np.pad(
        np.where(categories[:, column], recoded, -1), [(0, 0), (0, 1)], constant_values=-1
    )

    def blank(block: Block, groups: np.ndarray) -> Block:
        table, record = _rows(block)
        own = groups[record]
        if not numbers.all():
            table = replace(table, values=np.where(numbers[own], table.values, np.nan))
        if table.codes.size:
            table = replace(table, codes=recoded[own[:, None], table.codes].astype(np.int32))
        return replace(block, steps=table) if isinstance(block, Sequences) else table

    return blank


def _common(holders: np.ndarray, support: Support) -> np.ndarray:
    return (holders >= support.component) & (holders.sum(axis=0) >= support.site)


def _rows(block: Block) -> tuple[Table, np.ndarray]:
    """A block's rows, and the record that each belongs to."""
    if isinstance(block, Sequences):
        return block.steps, np.repeat(np.arange(len(block)), block.lengths)
    assert isinstance(block, Table)
    return block, np.arange(len(block))


def _count(groups: np.ndarray, items: np.ndarray, k: int, n_items: int) -> np.ndarray:
    return np.bincount(groups * n_items + items, minlength=k * n_items).reshape(k, n_items)


def _column_holders(block: Block, present: np.ndarray, groups: np.ndarray, k: int) -> np.ndarray:
    if present.all():
        return np.repeat(np.bincount(groups, minlength=k)[:, None], present.shape[1], axis=1)
    if isinstance(block, Sequences):
        present = np.logical_or.reduceat(present, block.offsets[:-1], axis=0)
    records, columns = np.nonzero(present)
    return _count(groups[records], columns, k, present.shape[1])


def _slot_holders(block: Block, groups: np.ndarray, k: int) -> np.ndarray:
    (table, record), n_slots = _rows(block), len(block.schema.slots)
    records, columns = np.nonzero(table.codes >= 0)
    records, slots = record[records], table.codes[records, columns]
    if isinstance(block, Sequences):
        pairs = records * n_slots + slots
        pairs = np.sort(pairs[np.diff(pairs, prepend=-1) != 0])  # most repeats are in runs
        records, slots = np.divmod(pairs[np.diff(pairs, prepend=-1) != 0], max(n_slots, 1))
    return _count(groups[records], slots, k, n_slots)


def _drop_terms(block: Block, groups: np.ndarray, allowed: np.ndarray) -> Block:
    assert isinstance(block, SparseRows)
    matrix = block.matrix.copy()
    matrix.data *= allowed[np.repeat(groups, np.diff(matrix.indptr)), matrix.indices]
    matrix.eliminate_zeros()
    return replace(block, matrix=matrix)
