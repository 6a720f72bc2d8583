"""Blocks of records in the three shapes that families work on."""

from __future__ import annotations

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.kernels.hashing import hash_rows, hash_runs, scramble
from dmc_dask.records.schema import Schema, positions, union

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Index = slice | np.ndarray
BLOCK_CELLS = 1 << 19
BLOCK_RECORDS = 16_000  # with a power of two, the rows of a (k, n) array would fight for the cache


@dataclass(frozen=True, eq=False, repr=False)
class Block(ABC):
    """Some records. Their arrays may belong to the caller, so nothing writes to them."""

    schema: Schema
    weights: np.ndarray | None = field(default=None, kw_only=True)
    ids: np.ndarray | None = field(default=None, kw_only=True)

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def n_cells(self) -> int:
        """How many values the block stores."""

    @abstractmethod
    def fingerprints(self) -> np.ndarray:
        """A uint64 per record, equal for equal records. Not a cryptographic hash."""

    @abstractmethod
    def to_data(self) -> Any:
        """The records as a user would pass them."""

    @abstractmethod
    def _take(self, index: Index) -> Self: ...

    @abstractmethod
    def _conform(self, schema: Schema) -> Self: ...

    @abstractmethod
    def _stack(self, blocks: Sequence[Self]) -> Self: ...

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} records>"

    def __getitem__(self, index: Index) -> Self:
        weights, ids = (None if a is None else a[index] for a in (self.weights, self.ids))
        return replace(self._take(index), weights=weights, ids=ids)

    def record_weights(self) -> np.ndarray:
        return np.ones(len(self)) if self.weights is None else self.weights

    def without_other(self) -> Self:
        """With a gap for each cell of the level "other", which is any that a site did not name."""
        return self

    def reweighted(self, factors: np.ndarray) -> Self:
        return replace(self, weights=self.record_weights() * factors)

    def conform(self, schema: Schema) -> Self:
        """The same records laid out by `schema`: by name if both have names, else by position."""
        if schema is self.schema or schema == self.schema:
            return self
        block = self
        if not (schema.named and self.schema.named):
            if len(schema.columns) != len(self.schema.columns):
                raise DataError(
                    f"The records have {len(self.schema.columns)} columns, "
                    f"but {len(schema.columns)} were expected."
                )
            block = self.renamed(self.schema.named_like(schema))
        return block._conform(schema)

    def renamed(self, schema: Schema) -> Self:
        return replace(self, schema=schema)

    def split(self) -> Iterator[Self]:
        """Pieces small enough that a components x records array for each stays small."""
        step = int(np.clip(BLOCK_CELLS * len(self) // max(self.n_cells, 1), 256, BLOCK_RECORDS))
        if len(self) <= step:
            yield self
        else:
            yield from (self[start : start + step] for start in range(0, len(self), step))


B = TypeVar("B", bound=Block)


def concatenate(blocks: Sequence[B]) -> B:
    """One block, with the union of the blocks' levels."""
    if len(blocks) == 1:
        return blocks[0]
    schema = union(block.schema for block in blocks)
    blocks = [block.conform(schema) for block in blocks]
    weights = None
    if any(block.weights is not None for block in blocks):
        weights = np.concatenate([block.record_weights() for block in blocks])
    all_ids = [block.ids for block in blocks if block.ids is not None]
    ids = np.concatenate(all_ids) if len(all_ids) == len(blocks) else None
    return replace(blocks[0]._stack(blocks), weights=weights, ids=ids)


@dataclass(frozen=True, eq=False, repr=False)
class Table(Block):
    """Dense rows.

    values: (records, numeric columns), C-ordered float64, NaN where missing.
    codes: (records, categorical columns), int32 slots of the schema, -1 where missing.
    """

    values: np.ndarray
    codes: np.ndarray

    @classmethod
    def of_values(cls, values: np.ndarray, schema: Schema | None = None) -> Table:
        """A table without categorical columns."""
        schema = schema or Schema.positional(values.shape[1])
        return cls(schema, values, np.empty((len(values), 0), np.int32))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def n_cells(self) -> int:
        return self.values.size + self.codes.size

    @cached_property
    def complete(self) -> bool:
        """Whether every numeric cell holds a number."""
        return not self.values.size or not np.isnan(self.values.min())

    def without_other(self) -> Self:
        other = self.codes == self.schema.slot_bounds[1:] - 1
        return replace(self, codes=np.where(other, np.int32(-1), self.codes))

    def fingerprints(self) -> np.ndarray:
        prints = hash_rows(self.values)
        if self.codes.size:
            # By level, not slot, since slots differ from block to block.
            levels = [hashlib.blake2b(repr(level).encode()) for _, level in self.schema.slots]
            numbers = np.array([*(int(h.hexdigest()[:13], 16) for h in levels), 0], float)
            prints = scramble(prints) + hash_rows(numbers[self.codes])
        return prints

    def to_data(self) -> Any:
        if not self.schema.named and not self.schema.levels:
            return self.values
        import pandas as pd

        schema = self.schema
        columns = dict(zip(schema.numeric, self.values.T, strict=True))
        for j, name in enumerate(schema.categorical):
            levels, codes = schema.levels[name], self.codes[:, j] - schema.slot_bounds[j]
            listed = (codes >= 0) & (codes < len(levels))
            columns[name] = pd.Categorical.from_codes(np.where(listed, codes, -1), levels)
        return pd.DataFrame({name: columns[name] for name in schema.columns}, copy=False)

    def _take(self, index: Index) -> Self:
        if isinstance(index, slice):
            return replace(self, values=self.values[index], codes=self.codes[index])
        # `take` copies rows twice as fast as indexing does.
        rows = np.arange(len(self))[index] if np.asarray(index).dtype == bool else index
        return replace(self, values=self.values.take(rows, 0), codes=self.codes.take(rows, 0))

    def _conform(self, schema: Schema) -> Self:
        values = select(self.values, positions(schema.numeric, self.schema.numeric), np.nan)
        codes = select(self.codes, positions(schema.categorical, self.schema.categorical), -1)
        slots = np.append(self.schema.slots_in(schema), np.int32(-1))
        return replace(self, schema=schema, values=values, codes=slots[codes])

    def _stack(self, blocks: Sequence[Self]) -> Self:
        values = np.concatenate([block.values for block in blocks])
        return replace(self, values=values, codes=np.concatenate([b.codes for b in blocks]))


@dataclass(frozen=True, eq=False, repr=False)
class SparseRows(Block):
    """Sparse rows: float64 CSR with sorted indices, and no duplicates or stored zeros."""

    matrix: csr_array

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    @property
    def n_cells(self) -> int:
        return int(self.matrix.nnz)

    def fingerprints(self) -> np.ndarray:
        cells = hash_rows(np.column_stack([self.matrix.indices, self.matrix.data]))
        return hash_runs(cells, self.matrix.indptr.astype(np.int64))

    def to_data(self) -> Any:
        return self.matrix

    def with_data(self, data: np.ndarray) -> Self:
        """Other values in the same cells."""
        return self._viewing(data, self.matrix.indices, self.matrix.indptr)

    def _take(self, index: Index) -> Self:
        matrix = self.matrix
        if isinstance(index, slice) and (rows := range(len(self))[index]) and rows.step == 1:
            bounds = matrix.indptr[rows.start : rows.stop + 1]
            cells = slice(bounds[0], bounds[-1])
            return self._viewing(matrix.data[cells], matrix.indices[cells], bounds - bounds[0])
        return replace(self, matrix=matrix[index])

    def _viewing(self, data: np.ndarray, indices: np.ndarray, bounds: np.ndarray) -> Self:
        # SciPy's constructor would copy views of much larger arrays.
        matrix = type(self.matrix)((len(bounds) - 1, self.matrix.shape[1]))
        matrix.data, matrix.indices, matrix.indptr = data, indices, bounds
        return replace(self, matrix=matrix)

    def _conform(self, schema: Schema) -> Self:
        """A term that the records lack counts 0."""
        if schema.columns == self.schema.columns:
            return replace(self, schema=schema)
        matrix, terms = self.matrix, self.schema.places_in(schema)[self.matrix.indices]
        kept = terms >= 0
        bounds = np.append(0, kept.cumsum())[matrix.indptr].astype(matrix.indptr.dtype)
        parts = matrix.data[kept], terms[kept].astype(matrix.indices.dtype), bounds
        moved = type(matrix)(parts, shape=(len(self), len(schema.columns)))
        moved.sort_indices()
        return replace(self, schema=schema, matrix=moved)

    def _stack(self, blocks: Sequence[Self]) -> Self:
        from scipy.sparse import vstack

        return replace(self, matrix=vstack([block.matrix for block in blocks], format="csr"))


@dataclass(frozen=True, eq=False, repr=False)
class Sequences(Block):
    """Ragged records: sequence i is steps[offsets[i]:offsets[i + 1]], and offsets[0] is 0.

    A sequence of symbols is a run of steps with one categorical column.
    """

    steps: Table
    offsets: np.ndarray

    @classmethod
    def of_lengths(cls, steps: Table, lengths: np.ndarray) -> Sequences:
        return cls(steps.schema, steps, _offsets(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def n_cells(self) -> int:
        return self.steps.n_cells

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def without_other(self) -> Self:
        return replace(self, steps=self.steps.without_other())

    def fingerprints(self) -> np.ndarray:
        return hash_runs(self.steps.fingerprints(), self.offsets)

    def to_data(self) -> Any:
        steps = self._symbols() if self.schema.levels else self.steps.values
        return [steps[start:end] for start, end in pairwise(self.offsets.tolist())]

    def _symbols(self) -> np.ndarray:
        """Integers if every level is one, else strings; None for a missing or unlisted symbol."""
        levels, codes = self.schema.levels[self.schema.columns[0]], self.steps.codes[:, 0]
        if not all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", level) for level in levels):
            return np.array([*levels, None], object)[codes]
        listed = codes.min() >= 0 and codes.max() < len(levels)
        return np.array([*map(int, levels), *[None] * (not listed)])[codes]

    def cropped(self, caps: np.ndarray | int) -> Self:
        """The beginning of each sequence, up to its cap."""
        lengths = np.minimum(self.lengths, caps)
        return self if lengths.sum() == len(self.steps) else self._runs(self.offsets[:-1], lengths)

    def _take(self, index: Index) -> Self:
        return self._runs(self.offsets[:-1][index], self.lengths[index])

    def _runs(self, starts: np.ndarray, lengths: np.ndarray) -> Self:
        offsets = _offsets(lengths)
        rows = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return replace(self, steps=self.steps[rows], offsets=offsets)

    def renamed(self, schema: Schema) -> Self:
        return replace(self, schema=schema, steps=self.steps.renamed(schema))

    def _conform(self, schema: Schema) -> Self:
        return replace(self, schema=schema, steps=self.steps._conform(schema))

    def _stack(self, blocks: Sequence[Self]) -> Self:
        steps = concatenate([block.steps for block in blocks])
        lengths = np.concatenate([block.lengths for block in blocks])
        return replace(self, steps=steps, offsets=_offsets(lengths))


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def select(array: np.ndarray, index: np.ndarray, fill: float, axis: int = 1) -> np.ndarray:
    """`array.take`, with `fill` where the index is -1."""
    if np.array_equal(index, np.arange(array.shape[axis])):
        return array
    if (index < 0).any():
        padding = [(0, int(i == axis)) for i in range(array.ndim)]
        array = np.pad(array, padding, constant_values=fill)
    return array.take(index, axis=axis)
