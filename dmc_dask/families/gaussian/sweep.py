"""One pass over a table: scores, statistics, or both fused."""

from __future__ import annotations

import numpy as np

from dmc_dask.families.blocks import Table
from dmc_dask.families.gaussian import gaps, kernels
from dmc_dask.families.gaussian.kernels import NEGLIGIBLE, TILE
from dmc_dask.families.gaussian.parameters import GaussianComponents, Moments
from dmc_dask.families.jit import kernel
from dmc_dask.families.posterior import normalise
from dmc_dask.families.simd import LANES

_SCORE, _TALLY, _BOTH = range(3)
_NO_SHARES = np.empty((0, 0))


def score(components: GaussianComponents, block: Table) -> np.ndarray:
    scores = np.empty((len(components), len(block)))
    _run(_SCORE, components, block, np.empty(0), scores)
    return scores


def tally(components: GaussianComponents, block: Table, shares: np.ndarray) -> Moments:
    return _run(_TALLY, components, block, np.empty(0), np.ascontiguousarray(shares))[2]


def expect(
    components: GaussianComponents, log_weights: np.ndarray, block: Table
) -> tuple[np.ndarray, float, Moments]:
    return _run(_BOTH, components, block, log_weights, _NO_SHARES)


def _run(
    mode: int,
    components: GaussianComponents,
    block: Table,
    log_weights: np.ndarray,
    shares: np.ndarray,
) -> tuple[np.ndarray, float, Moments]:
    (k, d), correlated = components.means.shape, components.correlated
    means, whiteners, peaks = components.packed
    width, reach = means.shape[1], d if correlated else 1
    counts, first = np.zeros(k), np.zeros((k, width))
    second = np.zeros((k, width * width if correlated and mode != _SCORE else width))
    missing = None
    if not block.complete:
        n_lanes = k + -k % LANES
        missing = (*components.by_lane, np.zeros((d, reach, n_lanes)), np.zeros((d, n_lanes)))
    values = np.require(block.values, np.float64, ["C", "W"])
    weights = np.require(block.record_weights(), np.float64, ["C", "W"])
    model, sums = (means, whiteners, peaks, log_weights), (counts, first, second)
    log_likelihood = _sweep(mode, correlated, values, weights, model, shares, sums, missing)
    observed = np.repeat(counts[:, None], d, axis=1)
    if correlated and mode != _SCORE:
        second = second.reshape(k, width, width)[:, :d, :d]
        second = np.where(np.tri(d, dtype=bool), second, second.swapaxes(1, 2))
    else:
        second = second[:, :d]
    if missing is not None and mode != _SCORE:
        second = second + np.moveaxis(missing[2], 2, 0)[:k].reshape(second.shape)
        observed = np.maximum(observed - missing[3].T[:k], 0)
    return counts, log_likelihood, Moments(first[:, :d], second, observed)


@kernel
def _sweep(
    mode: int,
    correlated: bool,
    values: np.ndarray,
    weights: np.ndarray,
    model: tuple[np.ndarray, ...],
    outside: np.ndarray,
    sums: tuple[np.ndarray, ...],
    missing: tuple[np.ndarray, ...] | None,
) -> float:
    """`outside` receives the scores or supplies the shares. With None, no gap code is compiled."""
    (means, whiteners, peaks, log_weights), (counts, first, second) = model, sums
    (k, width), d = means.shape, values.shape[1]
    lanes, rows = np.zeros((TILE // LANES, width + 1, LANES)), np.zeros((TILE, width))
    shares, least, per_record = np.zeros((k, TILE)), np.zeros(TILE), np.zeros(TILE)
    scratch = (np.zeros(TILE + 1, np.int64), np.zeros(TILE + LANES), np.zeros(TILE * width))
    if missing is not None:
        found = np.empty((TILE * d + 1, 5), np.int64)
    log_likelihood = 0.0
    for start in range(0, len(values), TILE):
        n = min(TILE, len(values) - start)
        if n < TILE or missing is not None or (correlated and mode != _SCORE):
            kernels.load_rows(values, start, n, rows)
            # A literal 0 would compile a second version.
            kernels.load_lanes(rows, 0 * start, d, lanes)
        else:
            kernels.load_lanes(values, start, d, lanes)
        if missing is not None:
            n_cells, n_entries = gaps.find_gaps(rows, n, correlated and d > 1, found)
            cells = found[:n_cells]
            fills, spreads, extra = gaps.condition(rows, cells, n_entries, missing[0], missing[1])

        for c in range(0 if mode == _TALLY else k):
            if missing is not None:
                gaps.fill_tile(cells, fills, c, lanes, rows)
            if correlated:
                kernels.score_correlated(lanes, d, means[c], whiteners[c], peaks[c], shares[c])
            else:
                kernels.score_independent(lanes, d, means[c], whiteners[c], peaks[c], shares[c])
            if missing is not None:
                for i in range(n):
                    shares[c, i] += extra[i, c]
            if mode == _SCORE:
                out = outside[c, start : start + n]
                for i in range(n):
                    out[i] = shares[c, i]
        if mode == _SCORE:
            continue

        own = weights[start : start + n]
        if mode == _BOTH:
            normalise(shares, log_weights, per_record)
            for i in range(n):
                log_likelihood += own[i] * per_record[i]
        for i in range(n):
            least[i] = NEGLIGIBLE * own[i]
        for c in range(k):
            share, count = shares[c], 0.0
            if mode == _BOTH:
                for i in range(n):
                    share[i] *= own[i]
            else:
                given = outside[c, start : start + n]
                for i in range(n):
                    share[i] = given[i]
            for i in range(n, TILE):
                share[i] = 0.0
            for i in range(n):
                count += share[i]
            counts[c] += count
            if missing is not None:
                gaps.fill_tile(cells, fills, c, lanes, rows)
            if correlated:
                kernels.tally_correlated(
                    rows, d, means[c], share, least, first[c], second[c], scratch
                )
            else:
                kernels.tally_independent(lanes, d, means[c], share, first[c], second[c])
        if missing is not None:
            gaps.tally_gaps(cells, spreads, shares, missing[2], missing[3])
    return log_likelihood
