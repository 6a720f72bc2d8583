"""Exact sums over a site's groups, and the secret from which their noise is drawn.

Nothing here may leave the site as it is: gate.py adds the noise.
"""

from __future__ import annotations

import hashlib
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from dmc_dask.families.arrays import Statistics
from dmc_dask.kernels.hashing import scramble
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.copies import count_votes
from dmc_dask.privacy.groups import Grouping
from dmc_dask.privacy.policy import Privacy
from dmc_dask.privacy.protections import protection_of
from dmc_dask.privacy.records import SiteRecords
from dmc_dask.records.blocks import Block, concatenate

_MAX_OUTLIERS = 10_000
_LASTING = 3.0  # the fewest records' worth of variance that lasting weights add to a sum, twice


class Sums(NamedTuple):
    """counts: the groups' weights. sizes: their records. drawn: those, and their far ones.

    outliers: some of the records that were left out.
    """

    counts: np.ndarray
    statistics: Statistics
    sizes: np.ndarray
    drawn: np.ndarray
    secret: bytes
    outliers: list[Block]
    n_outliers: int

    def joined(self, other: Sums) -> Sums:
        return Sums(
            self.counts + other.counts,
            self.statistics + other.statistics,
            self.sizes + other.sizes,
            self.drawn + other.drawn,
            _digest(self.secret, other.secret),
            self.outliers + (other.outliers if self.n_outliers < _MAX_OUTLIERS else []),
            self.n_outliers + other.n_outliers,
        )

    def noise(self) -> np.random.Generator:
        return np.random.default_rng(int.from_bytes(self.secret))


def sum_groups(records: SiteRecords, grouping: Grouping, model: Model, secret: bytes) -> Sums:
    """The statistics of each group under its component of `model`."""
    k, sequential = model.n_components, model.family.sequential
    if sequential:
        # One person's copies must not pass for several holders of a rare transition, and a sample
        # would miss them. Sequences are held in memory, so all can be compared.
        whole = concatenate(list(records.source.read()))
        further = whole.fingerprints()[count_votes(whole) == 0]
        repeated, times = np.unique(further, return_counts=True)
        grouping = replace(grouping, copies=(repeated, 1 / (times + 1)))

    # A covariance holds a record once in each of its rows, and so needs more noise to hide it.
    per_column = model.family.n_parameters(model.components) / k / len(model.schema.columns)
    sizes = grouping.sizes * records.n_records / len(records.sample)
    steps = np.sqrt(max(_LASTING, per_column) / sizes).clip(max=0.5)

    def one_block(block: Block) -> Sums:
        screened, groups, drawn = grouping(block)
        usable, counted = block.record_weights() > 0, screened.record_weights() > 0
        outlier = np.flatnonzero(usable & ~counted)
        if not sequential:  # no statistic holds a sequence to be read off
            screened = screened.reweighted(_lasting_weights(records, steps[groups]))
        # Two requests that sort one record differently must not share their noise.
        sorting = np.where(counted, groups, -1).astype(np.int16).tobytes()
        return Sums(
            np.bincount(groups, screened.record_weights(), k),
            protection_of(model.family).group_statistics(model.components, screened, groups),
            np.bincount(groups[counted], minlength=k),
            np.bincount(groups[usable & drawn], minlength=k),
            _digest(secret, sorting),
            [block[outlier]] if len(outlier) else [],
            len(outlier),
        )

    return reduce(Sums.joined, records.source.map(one_block))


def _lasting_weights(records: SiteRecords, steps: np.ndarray) -> np.ndarray:
    """Noise that no number of requests averages away, and that one more record draws afresh.

    Each row's weight is moved up or down twice. One direction is secret; the other follows from
    the record count alone, and so also holds across requests for different columns.
    """
    rows, weights = np.arange(len(steps), dtype=np.uint64), np.ones(len(steps))
    for key in records.checksum, records.n_records << 32:
        up = scramble(rows ^ np.uint64(key)) >> np.uint64(63)
        weights *= 1 + steps * (2.0 * up - 1)
    return weights


def secret_of(records: SiteRecords, model: Model, policy: Privacy, number: int) -> bytes:
    """Repeats for the same records and request, and cannot be derived without the records.

    The model is part of it, since equal noise on two different answers would cancel. Its last
    bits, which may depend on the thread count, are not.
    """
    levels = list(model.schema.levels.values())  # else an equal answer would show that none is held
    settings = repr((records.site, records.checksum, model.family, levels, policy, number))
    arrays = [model.weights, *(array for _, array in model.components.items())]
    values = np.concatenate([array.ravel() for array in arrays])
    held = np.flatnonzero(values != 0)
    rounded = held.tobytes(), (values[held].view(np.uint64) >> np.uint64(36)).tobytes()
    return _digest(settings.encode(), records.prints.tobytes(), *rounded)


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()
