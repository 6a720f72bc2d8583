"""The categorical columns' part of scoring, tallying, starting and sampling."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dmc_dask.kernels.draws import outcome
from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.kernels.simd import LANES, load, splat, store
from dmc_dask.records.blocks import Index, Table
from dmc_dask.records.schema import Schema

_START_LEVELS = 200  # a start looks at this many of the commonest levels
_TILE = 64  # records whose scores or responsibilities are transposed together


@dataclass(frozen=True, eq=False, repr=False)
class Blends(Table):
    """Rows that hold each level in part, so that a few of them can stand for a component.

    parts: (records, slots). It takes the place of `codes`, which are all missing.
    """

    parts: np.ndarray

    def _take(self, index: Index) -> Self:
        return replace(super()._take(index), parts=self.parts[index])


def add_scores(scores: np.ndarray, log_probabilities: np.ndarray, block: Table) -> None:
    if isinstance(block, Blends):
        scores += log_probabilities @ block.parts.T
    else:
        add_code_scores(scores, log_probabilities, block.codes)


def add_code_scores(scores: np.ndarray, log_probabilities: np.ndarray, codes: np.ndarray) -> None:
    _add_scores(scores, plain(log_probabilities), plain(codes, np.int32))


def tally(block: Table, responsibilities: np.ndarray) -> np.ndarray:
    """(components, slots): the responsibilities summed over each level's holders."""
    if isinstance(block, Blends):
        return responsibilities @ block.parts
    return tally_codes(block.codes, responsibilities, len(block.schema.slots))


def tally_codes(codes: np.ndarray, responsibilities: np.ndarray, n_slots: int) -> np.ndarray:
    tallies = np.zeros((len(responsibilities), n_slots))
    _tally(tallies, plain(responsibilities), plain(codes, np.int32))
    return tallies


def features(probabilities: np.ndarray, block: Table) -> np.ndarray:
    """Centred indicators of levels, zero where missing.

    Two different levels lie as far apart as two values of a standardised column do on average.
    """
    slots = np.argsort(-probabilities, kind="stable")[:_START_LEVELS]
    codes = block.codes[:, np.searchsorted(block.schema.slot_bounds, slots, side="right") - 1]
    return ((codes == slots) - probabilities[slots]) * (codes >= 0)


def draw(
    probabilities: np.ndarray, schema: Schema, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Codes from component labels[i] for each i; missing where it says nothing of a column."""
    uniforms = rng.random((len(schema.categorical), len(labels)))
    return _draw(plain(probabilities), schema.slot_bounds, plain(labels, np.int64), uniforms)


@kernel
def _draw(
    probabilities: np.ndarray, bounds: np.ndarray, labels: np.ndarray, uniforms: np.ndarray
) -> np.ndarray:
    codes, totals = np.empty((len(labels), len(uniforms)), np.int32), np.empty(len(probabilities))
    for column in range(len(uniforms)):
        first = bounds[column]
        below = np.empty((len(probabilities), bounds[column + 1] - first))
        for c in range(len(below)):
            totals[c] = 0.0
            for level in range(below.shape[1]):
                totals[c] += probabilities[c, first + level]
                below[c, level] = totals[c]
            for level in range(below.shape[1]):
                below[c, level] /= totals[c]
        for i in range(len(labels)):
            drawn = first + outcome(below, labels[i], uniforms[column, i])
            codes[i, column] = drawn if totals[labels[i]] > 0 else -1
    return codes


# In these two a vector holds LANES components. A table's first row takes the missing cells.


@kernel
def _add_scores(scores: np.ndarray, log_probabilities: np.ndarray, codes: np.ndarray) -> None:
    (k, n_slots), tile = log_probabilities.shape, np.empty((_TILE, LANES))
    table = np.zeros((n_slots + 1, LANES))
    for first in range(0, k, LANES):
        for c in range(min(LANES, k - first)):
            for slot in range(n_slots):
                table[slot + 1, c] = log_probabilities[first + c, slot]
        for start in range(0, len(codes), _TILE):
            rows = codes[start : start + _TILE]
            for i in range(len(rows)):
                score = splat(0.0)
                for column in range(rows.shape[1]):
                    score += load(table, (rows[i, column] + 1) * LANES)
                store(tile, i * LANES, score)
            for c in range(min(LANES, k - first)):
                own = scores[first + c, start:]
                for i in range(len(rows)):
                    own[i] += tile[i, c]


@kernel
def _tally(tallies: np.ndarray, responsibilities: np.ndarray, codes: np.ndarray) -> None:
    (k, n_slots), tile = tallies.shape, np.zeros((_TILE, LANES))
    for first in range(0, k, LANES):
        table = np.zeros((n_slots + 1, LANES))
        for start in range(0, len(codes), _TILE):
            rows = codes[start : start + _TILE]
            for c in range(min(LANES, k - first)):
                own = responsibilities[first + c, start:]
                for i in range(len(rows)):
                    tile[i, c] = own[i] if own[i] > 0 else 0.0
            for i in range(len(rows)):
                shares = load(tile, i * LANES)
                for column in range(rows.shape[1]):
                    at = (rows[i, column] + 1) * LANES
                    store(table, at, load(table, at) + shares)
        for c in range(min(LANES, k - first)):
            for slot in range(n_slots):
                tallies[first + c, slot] = table[slot + 1, c]
