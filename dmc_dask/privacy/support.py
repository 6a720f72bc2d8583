"""Counting the people who hold each column, level and term, and blanking the rare ones.

Blocks here carry the number of each record's person as their ids; see `People.weighted`.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import compress

import numpy as np

from dmc_dask.privacy.blur import seeded
from dmc_dask.records.blocks import Block, Sequences, SparseRows, Table
from dmc_dask.records.schema import Schema

_THRESHOLD_COINS = 6  # A name's threshold is min_records and the heads among so many coins.
_GROUP_HOLDERS = 3  # of a level within a group; the noise hides whether there are more
WIDE, _SPARSE = 32, 0.25  # a wider table, with a smaller share of non-zero cells, counts terms
_SMALL = 5  # times min_records; a larger group may be uniform, as a fact about a whole cluster
_RARE, _UNIFORM = 0.2, 0.6  # shares of the site, and of a group


def common_levels(sample: Block, min_records: int, checksum: int) -> Schema:
    """The sample's schema without the levels that too few people hold."""
    schema = sample.schema
    if not schema.levels:
        return schema
    held = _common(_slot_holders(sample, _all(sample))[0], min_records, checksum)
    runs = zip(schema.categorical, np.split(held, schema.slot_bounds[1:-1]), strict=True)
    levels = {name: tuple(compress(schema.levels[name], run)) for name, run in runs}
    return replace(schema, levels=levels)


def counts_terms(block: Block) -> bool:
    """Whether it is a wide table of mostly zeros. The name of a column is then data."""
    if (d := len(block.schema.numeric)) <= WIDE:
        return False
    if isinstance(block, SparseRows):
        return block.n_cells < _SPARSE * d * len(block)
    return bool((np.abs(rows_of(block)[0].values) > 0).mean() < _SPARSE)


def level_holders(sample: Block) -> dict[tuple[str, str | None], int]:
    """How many people hold each column's each level."""
    counts = _slot_holders(sample, _all(sample))[0] if sample.schema.levels else []
    return dict(zip(sample.schema.slots, map(int, counts), strict=True))


def rare_terms(sample: Block, min_records: int, checksum: int) -> np.ndarray:
    """The numeric columns in which too few people have anything but 0."""
    d = len(sample.schema.numeric)
    if isinstance(sample, SparseRows):
        records, terms = sample.matrix.nonzero()
    else:
        table, record = rows_of(sample)
        rows, terms = np.nonzero(np.abs(table.values) > 0)
        records = record[rows]
    return ~_common(_holders(sample, records, terms, _all(sample), d)[0], min_records, checksum)


def _common(holders: np.ndarray, min_records: int, checksum: int) -> np.ndarray:
    """A name that appears when the records change must not show that a new person holds it.

    The thresholds last as long as the records do, so asking again does not lower them.
    """
    rng = seeded("names", str(checksum))
    return np.asarray(holders >= min_records + rng.binomial(_THRESHOLD_COINS, 0.5, len(holders)))


def without_columns(schema: Schema, judged: Schema, rare: np.ndarray) -> Schema:
    """Without the names of the rare ones among `judged.numeric`. Positions are no secret."""
    secret = set(compress(judged.numeric, rare)) if schema.named else set()
    return replace(schema, columns=tuple(name for name in schema.columns if name not in secret))


def with_columns(block: Block, chosen: np.ndarray, values: np.ndarray | float) -> Block:
    """With other values in the chosen numeric columns. Sparse rows take only 0."""
    if not chosen.any():
        return block
    if isinstance(block, SparseRows):
        matrix = block.matrix.copy()
        matrix.data *= ~chosen[matrix.indices]
        matrix.eliminate_zeros()
        return replace(block, matrix=matrix)
    table, _ = rows_of(block)
    return with_rows(block, replace(table, values=np.where(chosen, values, table.values)))


def censored(
    block: Block, groups: np.ndarray, min_records: int
) -> tuple[Block, dict[str, np.ndarray]]:
    """With missing cells in place of the columns and levels that too few of a group hold.

    Also returns, for the axes "column" and "slot", where each group says nothing.
    """
    if isinstance(block, SparseRows):
        return block, {}
    (table, record), bounds = rows_of(block), block.schema.slot_bounds
    own, column = groups[record], np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    numbers = _cell_holders(block, ~np.isnan(table.values), groups) >= min_records
    answers = (_cell_holders(block, table.codes >= 0, groups) >= min_records)[:, column]
    if not numbers.all():
        table = replace(table, values=np.where(numbers[own], table.values, np.nan))
    if table.codes.size:
        shown = answers & (_slot_holders(block, groups) >= _GROUP_HOLDERS)
        table = replace(table, codes=np.where(shown[own[:, None], table.codes], table.codes, -1))
    return with_rows(block, table), {"column": ~numbers, "slot": ~answers}


def level_shares(block: Block, groups: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The levels, and the values of two-valued columns, with the share of each group that has them.

    The last row is for the whole site.
    """
    if isinstance(block, SparseRows):
        return [], np.empty((groups.max() + 2, 0))
    values, schema = rows_of(block)[0].values, block.schema
    ends = np.array([np.fmin.reduce(values), np.fmax.reduce(values)])
    first = values[:64]  # most columns show at once that they have more values
    maybe = np.flatnonzero(~((first > ends[0]) & (first < ends[1])).any(axis=0))
    flags = [
        j for j in maybe if not ((values[:, j] > ends[0, j]) & (values[:, j] < ends[1, j])).any()
    ]
    names = [f"{name} = {'(other)' if level is None else level}" for name, level in schema.slots]
    names += [f"{schema.numeric[j]} = {end[j]:g}" for end in ends for j in flags]
    held = np.hstack([values[:, flags] == end[flags] for end in ends])
    holders = np.hstack([_slot_holders(block, groups), _cell_holders(block, held, groups)])
    people = _cell_holders(block, np.ones((len(values), 1), bool), groups)
    shares = holders / np.maximum(people, 1)
    return names, np.vstack([shares, holders.sum(axis=0) / people.sum()])


def nearly_uniform(shares: np.ndarray, sizes: np.ndarray, min_records: int) -> np.ndarray:
    """(groups, levels): where a small group would tell that its members hold a rare level."""
    small = sizes[:, None] < _SMALL * min_records
    return np.asarray(small & (shares[:-1] > _UNIFORM) & (shares[-1] < _RARE))


def rows_of(block: Block) -> tuple[Table, np.ndarray]:
    """A block's rows, and the record that each belongs to."""
    if isinstance(block, Sequences):
        return block.steps, np.repeat(np.arange(len(block)), block.lengths)
    assert isinstance(block, Table)
    return block, np.arange(len(block))


def with_rows(block: Block, table: Table) -> Block:
    return replace(block, steps=table) if isinstance(block, Sequences) else table


def _all(block: Block) -> np.ndarray:
    return np.zeros(len(block), np.intp)


def _holders(
    block: Block, records: np.ndarray, items: np.ndarray, groups: np.ndarray, n_items: int
) -> np.ndarray:
    """(groups, items): how many people hold each, given the pairs of a record and its item."""
    size, cells = (groups.max() + 1) * n_items, groups[records] * n_items + items
    if block.weights is not None or isinstance(block, Sequences):
        assert block.ids is not None
        pairs = block.ids[records] * size + cells
        cells = np.unique(pairs[np.diff(pairs, prepend=-1) != 0]) % max(size, 1)
    return np.bincount(cells, minlength=size).reshape(groups.max() + 1, n_items)


def _cell_holders(block: Block, held: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """held: (rows, columns)."""
    width = held.shape[1]
    if width > 1 and held.all():
        return _cell_holders(block, held[:, :1], groups).repeat(width, axis=1)
    rows, columns = np.nonzero(held)
    return _holders(block, rows_of(block)[1][rows], columns, groups, width)


def _slot_holders(block: Block, groups: np.ndarray) -> np.ndarray:
    table, record = rows_of(block)
    rows, columns = np.nonzero(table.codes >= 0)
    slots = table.codes[rows, columns]
    return _holders(block, record[rows], slots, groups, len(block.schema.slots))
