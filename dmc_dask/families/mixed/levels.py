"""The categorical columns' part of scoring, tallying, starting and sampling."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dmc_dask.kernels.draws import outcome
from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.records.blocks import Index, Table
from dmc_dask.records.schema import Schema

_START_LEVELS = 200  # a start looks at this many of the commonest levels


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


@kernel
def _add_scores(scores: np.ndarray, log_probabilities: np.ndarray, codes: np.ndarray) -> None:
    for j in range(len(scores)):
        logs = log_probabilities[j]
        for i in range(len(codes)):
            score = scores[j, i]
            for column in range(codes.shape[1]):
                if codes[i, column] >= 0:
                    score += logs[codes[i, column]]
            scores[j, i] = score


@kernel
def _tally(tallies: np.ndarray, responsibilities: np.ndarray, codes: np.ndarray) -> None:
    for j in range(len(responsibilities)):
        own = tallies[j]
        for i in range(len(codes)):
            for column in range(codes.shape[1] if responsibilities[j, i] > 0 else 0):
                if codes[i, column] >= 0:
                    own[codes[i, column]] += responsibilities[j, i]
