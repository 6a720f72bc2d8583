"""One pass over a table: scores, statistics, or both fused."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from dmc_dask.families.gaussian import gaps, kernels, marginals
from dmc_dask.families.gaussian.kernels import NEGLIGIBLE, TILE, aligned_zeros
from dmc_dask.families.gaussian.marginals import BOTH, SCORE, TALLY, Arrays
from dmc_dask.families.gaussian.parameters import GaussianComponents, Moments
from dmc_dask.families.posterior import normalise
from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.kernels.simd import LANES, item, load, splat, store, total
from dmc_dask.records.blocks import Table

_NO_RESPONSIBILITIES, _NO_WEIGHTS = np.empty((0, 0)), np.empty(0)


def score(components: GaussianComponents, block: Table) -> np.ndarray:
    scores = np.empty((len(components), len(block)))
    _run(SCORE, components, block, _NO_WEIGHTS, scores)
    return scores


def tally(components: GaussianComponents, block: Table, responsibilities: np.ndarray) -> Moments:
    return _run(TALLY, components, block, _NO_WEIGHTS, plain(responsibilities))[2]


def expect(
    components: GaussianComponents, log_weights: np.ndarray, block: Table
) -> tuple[np.ndarray, float, Moments]:
    return _run(BOTH, components, block, log_weights, _NO_RESPONSIBILITIES)


def _run(
    mode: int,
    components: GaussianComponents,
    block: Table,
    log_weights: np.ndarray,
    outside: np.ndarray,
) -> tuple[np.ndarray, float, Any]:
    """Counts, log-likelihood and, unless only scoring, moments. Each row takes its cheapest way.

    outside: (components, records); it receives the scores or supplies the responsibilities.
    """
    (k, d), correlated, model = components.means.shape, components.correlated, components.packed
    width, n_lanes = model[0].shape[1], k + -k % LANES
    n_products = width * width if correlated and mode != SCORE else width
    values = plain(block.values)
    weights = _NO_WEIGHTS if block.weights is None else plain(block.weights)

    def in_tiles(
        values: np.ndarray, weights: np.ndarray, outside: np.ndarray, missing: Arrays | None
    ) -> tuple[np.ndarray, float, Any]:
        sums = (np.zeros(k), np.zeros((k, width)), np.zeros((k, n_products)))
        given = (mode, correlated, values, weights, model, log_weights, outside)
        log_likelihood = _pass(*given, sums, missing)
        return (
            sums[0],
            log_likelihood,
            None if mode == SCORE else _moments(components, sums, missing),
        )

    # Scores show a gap at once, where looking for one would cost a pass over the records.
    if mode != TALLY or block.complete:
        complete = in_tiles(values, weights, outside, None)
        if not math.isnan(complete[1]):
            return complete
    spreads = np.zeros((d, d if correlated else 1, n_lanes))
    missing = (*components.by_lane, spreads, np.zeros((d, n_lanes)))
    if not correlated or not len(sparse := marginals.suited(values)):
        return in_tiles(values, weights, outside, missing)

    first = marginals.run(mode, components, values, weights, sparse, log_weights, outside)
    rest = np.delete(np.arange(len(values)), sparse)
    part = outside if mode == BOTH else outside.take(rest, axis=1)
    second = in_tiles(values[rest], weights[rest] if len(weights) else weights, part, missing)
    if mode == SCORE:
        outside[:, rest] = part
        return second
    return first[0] + second[0], first[1] + second[1], first[2] + second[2]


@lru_cache(maxsize=8)
def _lower_triangle(d: int) -> np.ndarray:
    return np.tri(d, dtype=bool)


def _moments(components: GaussianComponents, sums: Arrays, missing: Arrays | None) -> Moments:
    (counts, first, second), (k, d) = sums, components.means.shape
    observed = np.repeat(counts[:, None], d, axis=1)
    if components.correlated:
        second = second.reshape(k, first.shape[1], first.shape[1])[:, :d, :d]
        second = np.where(_lower_triangle(d), second, second.mT)
    else:
        second = second[:, :d]
    if missing is not None:
        second = second + np.moveaxis(missing[2], 2, 0)[:k].reshape(second.shape)
        observed = np.maximum(observed - missing[3].T[:k], 0)
    return Moments(first[:, :d], second, observed)


@kernel
def _pass(
    mode: int,
    correlated: bool,
    values: np.ndarray,
    weights: np.ndarray,
    model: kernels.Packed,
    log_weights: np.ndarray,
    outside: np.ndarray,
    sums: Arrays,
    missing: Arrays | None,
) -> float:
    """The log-likelihood. It adds to the padded `sums`, and the missing cells to `missing`.

    Without `missing`, no gap code is compiled, and the first score of a gap ends the pass with NaN.
    """
    means, (k, width), d = model[0], model[0].shape, values.shape[1]
    lanes = aligned_zeros(TILE * (width + 1)).reshape(TILE // LANES, width + 1, LANES)
    copied, responsibilities = np.zeros((TILE, width)), aligned_zeros(k * TILE).reshape(k, TILE)
    own, least, per_record = np.zeros(TILE), np.zeros(TILE), np.zeros(TILE)
    scratch = (
        np.zeros(TILE + LANES, np.int64),
        np.zeros(TILE + LANES),
        aligned_zeros(TILE * width),
    )
    step, log_likelihood = k, 0.0
    if missing is not None:  # each component fills the gaps in its own way
        step, found = 1, np.empty((TILE * d + 1, 5), np.int64)
    for start in range(0, len(values), TILE):
        n, rows, top = min(TILE, len(values) - start), values, start
        if missing is not None or start + TILE + LANES > len(values):
            kernels.load_rows(values, start, n, copied)
            rows, top = copied, 0
        kernels.load_lanes(rows, top, d, lanes)
        ahead = np.int64(values.ctypes.data) + 8 * (start + TILE) * d
        if missing is not None:
            n_cells, n_entries = gaps.find_gaps(rows, n, correlated and d > 1, found)
            cells = found[:n_cells]
            fills, spreads, extra = gaps.condition(rows, cells, n_entries, missing[0], missing[1])

        for c in range(0, 0 if mode == TALLY else k, step):
            if missing is not None:
                gaps.fill_tile(cells, fills, c, lanes, rows)
            if correlated:
                kernels.score_correlated(
                    lanes, d, model, range(c, c + step), ahead, responsibilities
                )
            else:
                kernels.score_independent(
                    lanes, d, model, range(c, c + step), ahead, responsibilities
                )
            if missing is not None:
                for i in range(n):
                    responsibilities[c, i] += extra[i, c]
        if missing is None:
            first_scores = 0.0
            for i in range(n):
                first_scores += responsibilities[0, i]
            if np.isnan(first_scores):
                return np.nan
        if mode == SCORE:
            for c in range(k):
                for i in range(n):
                    outside[c, np.uint64(start + i)] = responsibilities[c, i]
            continue

        for i in range(TILE):
            own[i] = i < n
        for i in range(n if len(weights) else 0):
            own[i] = item(weights, start + i)
        for i in range(TILE):
            least[i] = NEGLIGIBLE * own[i]
        if mode == BOTH:
            normalise(responsibilities, log_weights, per_record)
            for i in range(n):
                log_likelihood += own[i] * per_record[i]
        else:
            for i in range(n):
                own[i] = 1.0  # given responsibilities already include the weights
            for c in range(k):
                for i in range(n):
                    responsibilities[c, i] = item(outside, c * len(values) + start + i)
        for c in range(k):
            count = splat(0.0)
            for i in range(0, TILE, LANES):
                responsibility = load(responsibilities, c * TILE + i) * load(own, i)
                store(responsibilities, c * TILE + i, responsibility)
                count += responsibility
            sums[0][c] += total(count)

        for c in range(0, k, step):
            if missing is not None:
                gaps.fill_tile(cells, fills, c, lanes, rows)
            some = range(c, c + step)
            if correlated:
                kernels.tally_correlated(
                    rows, top, d, means, some, responsibilities, least, sums, scratch
                )
            else:
                kernels.tally_independent(lanes, d, means, some, responsibilities, sums)
        if missing is not None:
            gaps.tally_gaps(cells, spreads, responsibilities, missing[2], missing[3])
    return log_likelihood
