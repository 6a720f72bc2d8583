"""What the coordinator learns from totals where releases say too little: levels, and scales.

Each class is a query. A site turns its records into `vector`, with its share of the noise, and
the coordinator reads the total. Every entry counts people, and one person adds at most 1 to it.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from dmc_dask.privacy.counted import CountedRecords
from dmc_dask.privacy.roster import Roster, Share
from dmc_dask.records.blocks import Block, Sequences, SparseRows, Table
from dmc_dask.records.schema import Schema, column_key, sorted_levels
from dmc_dask.records.source import Source

NAME_BYTES = 64  # A level with a longer name is named only by a release or a study.
MAX_NAMED = 1000
_CLEAR = 5.5  # deviations of the noise, which one empty bin in fifty million exceeds
_OCTAVES = 50  # Sizes from 2^-50 to 2^50 get bins of their own.
_TAIL_BINS = 3  # on each side of a faint bin, with which it is judged
_DECIMALS = 7
_ENTRIES = 1 << 21  # in the histograms of a wide table
_ENOUGH = 50_000  # people, of whom a histogram needs no more
_SKETCHED_CELLS = 1 << 21


def _variance(roster: Roster) -> float:
    """Two holders' worth by default, as on the tallies of a model."""
    return 2 * roster.min_records / 11


def _rows(block: Block) -> tuple[Table, np.ndarray]:
    """A block's rows, and the record that each belongs to."""
    if isinstance(block, Sequences):
        return block.steps, np.repeat(np.arange(len(block)), block.lengths)
    assert isinstance(block, Table)
    return block, np.arange(len(block))


@dataclass(frozen=True)
class UnlistedLevels:
    """How many people hold each level that `schema` does not list, by a hash of its name."""

    schema: Schema
    roster: Roster

    @property
    def size(self) -> int:
        """So many that two common levels seldom share a bucket."""
        return min(2048 * len(self.schema.levels), 1 << 15)

    def vector(self, records: CountedRecords, share: Share) -> np.ndarray:
        vector = share.noise(_variance(self.roster), self.size, "levels")
        for spelling, holders in self.holders(records.raw).items():
            vector[self.bucket(spelling)] += holders * share.weight
        return vector

    def read(self, total: np.ndarray) -> dict[int, float]:
        """The buckets whose level enough people hold for it to be named, and how many do."""
        common = np.argsort(-total, kind="stable")[:MAX_NAMED]
        least = max(self.roster.min_records, _CLEAR * np.sqrt(_variance(self.roster)), 1e-3)
        return {int(i): float(total[i]) for i in np.sort(common[total[common] >= least])}

    def holders(self, records: Source) -> Counter[bytes]:
        """By spelling: the column's position, and then the level's name."""
        places = {column_key(name): j for j, name in enumerate(self.schema.categorical)}
        listed = {(column_key(name), level) for name, level in self.schema.slots}

        def of_block(block: Block) -> Iterator[tuple[bytes, float]]:
            (table, record), slots = _rows(block), block.schema.slots
            rows, columns = np.nonzero(table.codes >= 0)
            pairs = record[rows] * len(slots) + table.codes[rows, columns]
            # A sequence holds a symbol once, however many of its steps do.
            held_by, held = np.divmod(np.unique(pairs), max(len(slots), 1))
            counts = np.bincount(held, block.record_weights()[held_by], len(slots))
            for (name, level), count in zip(slots, counts, strict=True):
                key = column_key(name)
                if count and level is not None and key in places and (key, level) not in listed:
                    yield places[key].to_bytes(2) + level.encode(errors="replace"), count

        holders = Counter[bytes]()
        for block in records.read():
            holders.update(dict(of_block(block)))
        return holders

    def bucket(self, spelling: bytes) -> int:
        return int.from_bytes(hashlib.sha256(spelling).digest()[:8]) % self.size


@dataclass(frozen=True)
class LevelNames:
    """The names in some buckets. Each holder votes on each bit, and the noise outvotes a few."""

    schema: Schema
    buckets: tuple[int, ...]
    roster: Roster

    _BITS = 8 * (2 + NAME_BYTES)

    @property
    def size(self) -> int:
        return len(self.buckets) * self._BITS

    def vector(self, records: CountedRecords, share: Share) -> np.ndarray:
        levels, rows = UnlistedLevels(self.schema, self.roster), []
        for bucket in self.buckets:  # A bucket keeps its noise, whichever others are asked for.
            rows.append(share.noise(_variance(self.roster), self._BITS, "names", str(bucket)))
        places = {bucket: place for place, bucket in enumerate(self.buckets)}
        for spelling, holders in levels.holders(records.raw).items():
            if (place := places.get(levels.bucket(spelling))) is not None:
                padded = spelling.ljust(self._BITS // 8, b"\0")[: self._BITS // 8]
                bits = np.unpackbits(np.frombuffer(padded, np.uint8))
                rows[place] += holders * share.weight * (2.0 * bits - 1)
        return np.concatenate(rows)

    def read(self, total: np.ndarray) -> dict[tuple[str, str], int]:
        """The bucket of each column and level that came through whole."""
        levels, columns, found = (
            UnlistedLevels(self.schema, self.roster),
            self.schema.categorical,
            {},
        )
        for bucket, votes in zip(self.buckets, total.reshape(-1, self._BITS), strict=True):
            padded = np.packbits(votes > 0).tobytes()
            place, name = int.from_bytes(padded[:2]), padded[2:].rstrip(b"\0")
            if place < len(columns) and levels.bucket(padded[:2] + name) == bucket:
                found[columns[place], name.decode(errors="replace")] = bucket
        return found


def with_levels(schema: Schema, found: dict[tuple[str, str], int]) -> Schema:
    levels = {
        name: sorted_levels({*known, *(level for column, level in found if column == name)})
        for name, known in schema.levels.items()
    }
    return replace(schema, levels=levels)


@dataclass(frozen=True, eq=False)
class Scales:
    """A histogram of each numeric column and of the sequences' lengths, which needs no bounds.

    Bins grow geometrically on both sides of each column's centre. Further entries count the people
    with more than 0, 1, 2, ... decimals, since a fit must know how finely a column was measured.
    """

    schema: Schema
    centres: np.ndarray
    roster: Roster

    @cached_property
    def _side(self) -> int:
        """Bins on each side of the centre: as many as the people can fill above the noise."""
        per_octave = np.clip(self.roster.people / max(self.roster.min_records, 1) / 30, 0.25, 8)
        return int(max(min(2 * _OCTAVES * per_octave, _ENTRIES / 2 / self._n_histograms), 8))

    @property
    def _n_histograms(self) -> int:
        return len(self.schema.numeric) + 1

    @property
    def _width(self) -> int:
        return 2 * self._side + 1 + _DECIMALS

    @property
    def size(self) -> int:
        return self._n_histograms * self._width

    def vector(self, records: CountedRecords, share: Share) -> np.ndarray:
        every = int(self.roster.people // _ENOUGH) + 1
        tallies = records.raw.map(lambda block: self._tally(block[::every].conform(self.schema)))
        vector = reduce(np.add, tallies) * share.weight
        purpose = hashlib.sha256(self.centres.tobytes()).digest()
        return np.asarray(vector + share.noise(_variance(self.roster), self.size, "scale", purpose))

    def _tally(self, block: Block) -> np.ndarray:
        weights, last = block.record_weights(), len(self.schema.numeric)
        if isinstance(block, SparseRows):
            cells = block.matrix.tocoo()
            tally = self._count(cells.col, cells.data, weights[cells.row])
            held = np.bincount(cells.col, weights[cells.row], last)
            tally[np.arange(last) * self._width + self._side] += weights.sum() - held
            return tally
        table, record = _rows(block)
        lengths = np.bincount(record, minlength=len(block))
        rows, columns = np.nonzero(~np.isnan(table.values))
        tally = self._count(columns, table.values[rows, columns], (weights / lengths)[record[rows]])
        return tally + self._count(np.full(len(block), last), lengths.astype(float), weights)

    def _count(self, columns: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        offsets = values - np.append(self.centres, 0)[columns]
        octaves = np.log2(np.maximum(np.abs(offsets), 1e-300)) + _OCTAVES
        bins = np.clip(octaves * self._side // (2 * _OCTAVES), 0, self._side - 1) + 1
        places = columns * self._width + self._side
        tally = np.bincount(places + (np.sign(offsets) * bins).astype(np.intp), weights, self.size)
        for decimals in range(_DECIMALS):
            # The tolerance lets a number that was stored in 32 bits pass for the decimal one.
            finer = ~np.isclose(values, values.round(decimals), rtol=1e-7, atol=0)
            tally += np.bincount(places + self._side + 1 + decimals, weights * finer, self.size)
        return tally

    def read(self, total: np.ndarray) -> Marginals:
        error, side = np.sqrt(_variance(self.roster)), self._side
        counts, finer = np.split(total.reshape(-1, self._width), [2 * side + 1], axis=1)
        clear = counts > max(_CLEAR * error, 1e-6)
        # A tail spreads its people over many bins, which stand out only together. Less
        # evidence will do near clear ones.
        near = _running_sums(clear, max(side // _OCTAVES, 1)) > 0
        faint = _running_sums(counts * ~clear, _TAIL_BINS) / (2 * _TAIL_BINS + 1) ** 0.5
        together, alone = faint > 3.5 * error, faint > _CLEAR * error
        counts = counts * (clear | ((near & together | alone) & (counts > max(error, 1e-6))))
        few = finer <= 3 * error + 0.02 * counts.sum(axis=1, keepdims=True)
        steps = np.where(few.any(axis=1), 10.0 ** -few.argmax(axis=1), 0)
        edges = 2 ** np.linspace(-_OCTAVES, _OCTAVES, side + 1)
        edges = np.concatenate([-edges[::-1], edges])
        return Marginals(np.append(self.centres, 0), edges, counts, steps)


def _running_sums(rows: np.ndarray, reach: int) -> np.ndarray:
    """Of each entry and those within `reach` of it in its row."""
    below = np.pad(rows, [(0, 0), (reach + 1, reach)]).cumsum(axis=1)
    return np.asarray(below[:, 2 * reach + 1 :] - below[:, : rows.shape[1]])


@dataclass(frozen=True, eq=False)
class Marginals:
    """Each numeric column's distribution, and last that of the lengths.

    counts: (columns, bins) between `edges` about `centres`. The middle bin is the centre itself.
    steps: the spacing of the values; 0 if they have many decimals.
    """

    centres: np.ndarray
    edges: np.ndarray
    counts: np.ndarray
    steps: np.ndarray

    def closer_centres(self) -> np.ndarray | None:
        """Centres for another look at columns that lie within a bin or two, such as a pH."""
        counts, columns = self.counts[:-1], np.arange(len(self.counts) - 1)
        top = counts.argmax(axis=1)
        low, high = self.edges[top], self.edges[top + 1]
        pair = np.sort(counts, axis=1)[:, -2:].sum(axis=1)
        vague = (pair > 0.9 * counts.sum(axis=1)) & (top != counts.shape[1] // 2)
        vague &= (high - low > 2 * self.steps[:-1]) & (counts[columns, top] > 0)
        if not vague.any():
            return None
        middles = counts @ (self.edges[:-1] + self.edges[1:]) / 2 / np.fmax(counts.sum(axis=1), 1)
        return np.asarray(self.centres[:-1] + vague * middles)

    def sketch(
        self, schema: Schema, holders: np.ndarray, sequential: bool, rng: np.random.Generator
    ) -> Block:
        """Virtual records with independent columns. holders: about how many hold each slot."""
        n = int(np.clip(_SKETCHED_CELLS // len(schema.columns), 100, 200 if sequential else 4000))
        lengths = np.nan_to_num(self._draw(-1, n, rng), nan=20).clip(1, 1000).astype(np.int64)
        n_rows = lengths.sum() if sequential else n
        values = np.empty((n_rows, len(schema.numeric)))
        for j in range(len(schema.numeric)):
            values[:, j] = self._draw(j, n_rows, rng)
        codes = np.empty((n_rows, len(schema.categorical)), np.int32)
        for j, chances in enumerate(np.split(holders + 1e-9, schema.slot_bounds[1:])[:-1]):
            drawn = rng.choice(len(chances), n_rows, p=chances / chances.sum())
            codes[:, j] = schema.slot_bounds[j] + drawn
        table = Table(schema, values, codes)
        return Sequences.of_lengths(table, lengths) if sequential else table

    def _draw(self, column: int, n: int, rng: np.random.Generator) -> np.ndarray:
        counts, step = self.counts[column], self.steps[column]
        if not counts.any():
            return np.full(n, np.nan)
        bins = rng.choice(len(counts), n, p=counts / counts.sum())
        offsets = rng.uniform(self.edges[bins], self.edges[bins + 1]) * (bins != len(counts) // 2)
        values = self.centres[column] + offsets
        return np.asarray((values / step).round() * step if step else values)
