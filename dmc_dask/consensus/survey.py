"""The first pass: which clusters there are, and a bounded sample of the objects.

Nothing here depends on how the objects are chunked, or on the order or spelling of the labelings.
The objects' order matters only to which of them are sampled, if there are too many to take all.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dmc_dask.consensus.labelings import Cluster, Coded, check_width
from dmc_dask.consensus.problem import NEVER, Inputs, Problem
from dmc_dask.errors import DataError
from dmc_dask.kernels.hashing import scramble
from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.kernels.seeds import generator

SAMPLE = 20_000
_REFINEMENTS = 3  # Two tell nearly all clusters apart that differ at all; one more is cheap.


def draw_sample(n_objects: int, k: int, seed: int) -> np.ndarray:
    """The sorted positions of the objects on which the problem is solved."""
    size = max(SAMPLE, 50 * k)
    if n_objects <= size:
        return np.arange(n_objects)
    return np.sort(generator(seed, "sample").choice(n_objects, size, replace=False))


@dataclass(frozen=True, eq=False)
class Survey:
    """Of some objects. The first two fields have an entry per input cluster.

    firsts: the position of the cluster's first member.
    rows: the clusters of the objects at `positions`. These were `drawn`, or else are the first
        member of a cluster that the draw missed.
    """

    clusters: list[Cluster]
    firsts: np.ndarray
    rows: np.ndarray
    positions: np.ndarray
    drawn: np.ndarray

    @classmethod
    def of(cls, coded: Coded, start: int, sample: np.ndarray) -> Survey:
        """Of the objects from position `start` on."""
        starts, stop = coded.starts, start + len(coded.codes)
        firsts = _firsts(coded.codes, starts)
        used = firsts != NEVER
        clusters = [
            cluster for cluster, is_used in zip(coded.clusters(), used, strict=True) if is_used
        ]
        drawn, kept = np.zeros((2, stop - start), bool)
        drawn[sample[slice(*np.searchsorted(sample, [start, stop]))] - start] = True
        kept[firsts[used]] = True
        local = np.flatnonzero(kept | drawn)
        numbers = (np.cumsum(used) - 1).astype(np.int32)
        rows = _renumber(coded.codes[local], np.arange(len(coded.values)), starts, numbers)
        whole = cls(clusters, firsts[used] + start, rows, local + start, drawn[local])
        return whole._pruned()

    def _pruned(self) -> Survey:
        if self.drawn.all():
            return self
        missed = np.ones(len(self.clusters) + 1, bool)
        missed[self.rows[self.drawn]] = False
        kept = self.drawn | np.isin(self.positions, self.firsts[missed[:-1]])
        return replace(
            self, rows=self.rows[kept], positions=self.positions[kept], drawn=self.drawn[kept]
        )


def join(names: Sequence[str], *parts: Survey) -> Survey:
    """The survey of consecutive chunks together."""
    index: dict[Cluster, int] = {}
    numbers = [
        np.array([*(index.setdefault(c, len(index)) for c in part.clusters), -1], np.int32)
        for part in parts
    ]
    for column, width in Counter(column for column, _ in index).items():
        check_width(width, names[column])
    if len(parts) == 1:
        return parts[0]
    firsts = np.full(len(index), NEVER)
    for part, own in zip(parts, numbers, strict=True):
        np.minimum.at(firsts, own[:-1], part.firsts)
    rows = np.concatenate([own[part.rows] for part, own in zip(parts, numbers, strict=True)])
    positions = np.concatenate([part.positions for part in parts])
    drawn = np.concatenate([part.drawn for part in parts])
    return Survey(list(index), firsts, rows, positions, drawn)._pruned()


@dataclass(frozen=True, eq=False)
class Catalogue:
    """The one numbering of labelings, input clusters and sampled patterns that all chunks use.

    columns: the caller's column for each of our labelings. Empty and weightless ones are left out.
    salts: per input cluster; their sum is a pattern's key. keys: the sampled ones, sorted.
    """

    inputs: Inputs
    columns: np.ndarray
    numbers: dict[Cluster, int]
    salts: np.ndarray
    keys: np.ndarray

    def rows(self, coded: Coded) -> np.ndarray:
        """Each object's input clusters."""
        numbers = np.array([self.numbers.get(c, -1) for c in coded.clusters()], np.int32)
        return _renumber(coded.codes, self.columns, coded.starts, numbers)

    def find(self, rows: np.ndarray) -> np.ndarray:
        """Each row's place among the sampled patterns, or -1."""
        return _find(_keys(rows, self.salts), self.keys)


def pose(survey: Survey, weights: np.ndarray, seed: int) -> tuple[Catalogue, Problem]:
    """Number the clusters, and gather the sample's labelled objects into patterns."""
    owners = np.array([column for column, _ in survey.clusters], np.int64)
    widths = np.bincount(owners, minlength=len(weights))
    # The order comes from what the labelings say, and so not from how they were given.
    prints, signatures = _fingerprints(survey.rows, owners, len(weights))
    used = (widths > 0) & (weights > 0)
    if not used.any():
        raise DataError("No object has a label in a labeling with any weight.")
    # Only where two of them are mirror images do the objects' positions decide.
    members = _totals(survey.rows, scramble(survey.positions.astype(np.uint64)), len(owners))
    placed = _by_labeling(scramble(members), owners, len(weights))
    order = np.lexsort([placed, signatures, -weights, ~used])
    numbers = (
        np.lexsort([survey.firsts, prints, np.argsort(order)[owners]]).argsort().astype(np.int32)
    )
    columns = order[: used.sum()]
    inputs = Inputs(
        np.append(0, np.cumsum(widths[columns])), weights[columns] / weights[columns].mean()
    )
    rows = _renumber(survey.rows, columns, np.zeros(len(weights), np.int64), numbers)
    salts = generator(seed, "salts").integers(1 << 64, size=inputs.n_clusters, dtype=np.uint64)
    keys = _keys(rows, salts)
    labelled = np.flatnonzero(keys)
    keys, members, counts = np.unique(keys[labelled], return_inverse=True, return_counts=True)
    examples = np.empty(len(keys), np.int64)
    examples[members] = labelled
    index = dict(zip(survey.clusters, numbers.tolist(), strict=True))
    problem = Problem(inputs, rows[examples], counts.astype(float))
    return Catalogue(inputs, columns, index, salts, keys), problem


def canonical_order(codes: np.ndarray) -> np.ndarray:
    """An order of the objects that rests on their labels alone, and so gives the same sample."""
    widths = codes.max(axis=0) + 1
    owners, starts = np.repeat(np.arange(len(widths)), widths), np.cumsum([0, *widths])
    numbers = np.arange(len(owners), dtype=np.int32)
    rows = _renumber(plain(codes, np.int32), np.arange(len(widths)), starts, numbers)
    return np.argsort(_keys(rows, _fingerprints(rows, owners, len(widths))[0]))


def _fingerprints(
    rows: np.ndarray, owners: np.ndarray, n_labelings: int
) -> tuple[np.ndarray, np.ndarray]:
    """A hash of each cluster and each labeling, whatever the order of the rows.

    By colour refinement: the first round hashes the clusters' sizes, and the next their overlaps.
    """
    prints = np.ones(len(owners), np.uint64)
    for _ in range(_REFINEMENTS):
        prints = scramble(_totals(rows, scramble(_keys(rows, prints)), len(owners)))
        signatures = _by_labeling(prints, owners, n_labelings)
        prints = scramble(prints + scramble(signatures)[owners])
    return prints, signatures


def _by_labeling(prints: np.ndarray, owners: np.ndarray, n_labelings: int) -> np.ndarray:
    np.add.at(sums := np.zeros(n_labelings, np.uint64), owners, prints)
    return sums


@kernel
def _totals(rows: np.ndarray, keys: np.ndarray, n_clusters: int) -> np.ndarray:
    totals = np.zeros(n_clusters, np.uint64)
    for i in range(len(rows)):
        for q in range(rows.shape[1]):
            if rows[i, q] >= 0:
                totals[np.uint32(rows[i, q])] += keys[i]
    return totals


@kernel
def _firsts(codes: np.ndarray, starts: np.ndarray) -> np.ndarray:
    firsts = np.full(starts[-1], NEVER)
    for i in range(len(codes) - 1, -1, -1):
        for q in range(codes.shape[1]):
            if codes[i, q] >= 0:
                firsts[np.uint64(starts[q] + codes[i, q])] = i
    return firsts


@kernel
def _renumber(
    codes: np.ndarray, columns: np.ndarray, starts: np.ndarray, numbers: np.ndarray
) -> np.ndarray:
    rows = np.empty((len(codes), len(columns)), np.int32)
    for i in range(len(codes)):
        for q in range(len(columns)):
            column = np.uint64(columns[q])
            code = codes[i, column]
            rows[i, q] = numbers[np.uint64(starts[column] + code)] if code >= 0 else -1
    return rows


@kernel
def _keys(rows: np.ndarray, salts: np.ndarray) -> np.ndarray:
    keys = np.empty(len(rows), np.uint64)
    for i in range(len(rows)):
        key = np.uint64(0)
        for q in range(rows.shape[1]):
            if rows[i, q] >= 0:
                key += salts[np.uint32(rows[i, q])]
        keys[i] = key
    return keys


@kernel
def _find(wanted: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Keys are evenly spread, so their leading bits say where to look."""
    shift = np.uint64(47)
    begins = np.full(1 << 17, len(keys), np.int32)
    for j in range(len(keys) - 1, -1, -1):
        begins[keys[j] >> shift] = j
    places = np.empty(len(wanted), np.int32)
    for i in range(len(wanted)):
        j = begins[wanted[i] >> shift]
        while j < len(keys) and keys[j] < wanted[i]:
            j += 1
        places[i] = j if j < len(keys) and keys[j] == wanted[i] else -1
    return places
