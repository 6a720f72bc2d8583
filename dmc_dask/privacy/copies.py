"""Whether equal records are one person, or different people who happen to agree."""

from __future__ import annotations

import numpy as np

from dmc_dask.records.blocks import B, Block, Sequences, SparseRows, Table

_PATTERN = 0.25  # the share of a site from which a repeated record may be a pattern
_FEW = 10  # a column with no more values than this is a code, not a measurement


def count_votes(block: Block) -> np.ndarray:
    """1 for each record that counts towards a group's size, and 0 for a further copy.

    Copies count only if the record is too coarse to be one person's, and either most of the
    site's records have copies or this one is very common.
    """
    prints = block.fingerprints()
    if np.diff(np.sort(prints)).all():
        return np.ones(len(prints))
    order = np.argsort(prints)  # np.unique's stable sort takes five times as long
    starts = np.flatnonzero(np.diff(prints[order], prepend=~prints[order[:1]]))
    first, copies = np.minimum.reduceat(order, starts), np.diff(starts, append=len(order))
    shared = (copies >= _PATTERN * len(prints)) | ((copies == 1).sum() < len(prints) / 2)
    if shared.any():
        # So few different records can only be told from the levels of a code by their numbers.
        levels = (len(first) <= _FEW) & (copies > _FEW)
        shared &= levels | ~_personal(block[first])
    votes = np.empty(len(prints))
    votes[order] = shared.repeat(copies)
    votes[first] = 1
    return votes


def distinct(block: B) -> B:
    """The records that count."""
    votes = count_votes(block)
    return block if votes.all() else block[votes > 0]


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
