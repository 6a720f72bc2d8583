"""Scores and statistics of components that share a coding.

A Gaussian's tails are so thin that one wild row outweighs thousands of others. So beyond a radius
that its own records all but never reach, a component's density falls as a power of the distance,
and a record's part in its statistics fades.
"""

from __future__ import annotations

import threading
from weakref import ref

import numpy as np

from dmc_dask.families.gaussian import Gaussian, estep
from dmc_dask.families.mixed import levels
from dmc_dask.families.tabular import discrete
from dmc_dask.families.tabular.parameters import TabularComponents, TabularSums
from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.kernels.simd import LANES, load, log, maximum, splat, store
from dmc_dask.records.blocks import Table

_LAST = threading.local()
_CLIP = 4.0  # deviations at which a value is clipped in the sums for the means in the user's units


def limit(d: int) -> float:
    """Half the squared radius in d columns. Fewer than one Gaussian record in 10^7 lies beyond."""
    return (3 * d + 30) / 2


def number_scores(components: TabularComponents, block: Table) -> tuple[np.ndarray, np.ndarray]:
    """The continuous columns' log densities, and the share of each record that counts."""
    numbers, gaussian = components.code.encode(block).numbers, components.gaussian
    highest = _number_peaks(components, numbers)
    if components.factors:
        scores = highest - components.factors.excess(numbers)
    else:
        scores = estep.score(gaussian, numbers)
    counted = np.empty(scores.shape)
    _soften(scores, plain(highest), limit(numbers.values.shape[1]), counted)
    return scores, counted


def remember(components: TabularComponents, block: Table, shares: np.ndarray) -> None:
    """Statistics mostly follow the scores of the same records, and need not work them out again."""
    _LAST.scored = ref(components), ref(block), shares


def counted_shares(components: TabularComponents, block: Table) -> np.ndarray:
    """The second result of `number_scores`."""
    last, _LAST.scored = getattr(_LAST, "scored", None), None
    if last and last[0]() is components and last[1]() is block:
        return np.asarray(last[2])
    return number_scores(components, block)[1]


def add_value_scores(scores: np.ndarray, components: TabularComponents, block: Table) -> None:
    """The discrete columns' part, and the Jacobian."""
    code = components.code
    coded = code.encode(block)
    if len(code.discrete):
        logs = discrete.log_probabilities(code, components.chances)
        known = ~components.absent[:, code.discrete].all(axis=0)
        levels.add_code_scores(scores, logs * known.repeat(code.steps + 1), coded.codes)
    for common in coded.jacobians, coded.penalties:
        if common is not None:
            scores += common


def peaks(components: TabularComponents, block: Table) -> np.ndarray:
    coded = components.code.encode(block)
    highest = _number_peaks(components, coded.numbers)
    return highest if coded.jacobians is None else highest + coded.jacobians


def joined(parts: list[tuple[np.ndarray, np.ndarray]], k: int) -> np.ndarray:
    """The rows of groups of components, in the components' order."""
    if len(parts) == 1:
        return parts[0][1]
    joined = np.empty((k, max(rows.shape[1] for _, rows in parts)))
    for group, rows in parts:
        joined[group] = rows
    return joined


def _number_peaks(components: TabularComponents, numbers: Table) -> np.ndarray:
    highest = Gaussian().peaks(components.gaussian, numbers)
    return highest + components.factors.peaks if components.factors else highest


def sums(
    components: TabularComponents, block: Table, responsibilities: np.ndarray, counted: np.ndarray
) -> TabularSums:
    """`counted` is as `number_scores` gives it, and is overwritten."""
    code, k = components.code, len(components)
    coded, counted = code.encode(block), np.multiply(counted, responsibilities, out=counted)
    if components.factors:
        first, second, inner, cross = components.factors.sums(coded.numbers, counted)
    else:
        moments = estep.tally(components.gaussian, coded.numbers, counted)
        first, second = moments.first, moments.second
        inner, cross = np.zeros((k, 0, 0)), np.zeros((k, len(code.continuous), 0))

    unbent = np.zeros((k, len(code.bent)))
    if len(code.bent):
        middles = components.gaussian.filled[0][:, code.bent]
        reach = _CLIP * np.sqrt(components.variances[:, code.bent])
        means = np.nan_to_num(components.means[:, code.transformed])
        box = np.array([code.backward(middles - reach), code.backward(middles + reach), means])
        _clipped_sums(plain(block.values), code.transformed, counted, plain(box), unbent)

    features = np.zeros((k, 0, discrete.N_FEATURES))
    if len(code.discrete):
        held = levels.tally_codes(coded.codes, responsibilities, code.bounds[-1])
        seen = np.add.reduceat(held, code.bounds[:-1], axis=1)
        unseen = np.maximum(responsibilities.sum(axis=1, keepdims=True) - seen, 0)
        held += unseen.repeat(code.steps + 1, axis=1) * components.chances
        features = discrete.summed(code, held, discrete.features(code))
    tallies = levels.tally(block, responsibilities) if block.codes.size else np.zeros((k, 0))
    return TabularSums(first, second, unbent, inner, cross, features, tallies)


@kernel
def _soften(scores: np.ndarray, peaks: np.ndarray, most: float, counted: np.ndarray) -> None:
    """peaks: (components, records or 1)."""
    k, n = scores.shape
    whole, each = n - n % LANES, peaks.shape[1] > 1
    for c in range(k):
        for i in range(c * n, c * n + whole, LANES):
            top, own = load(peaks, i) if each else splat(peaks[c, 0]), load(scores, i)
            ratio = maximum((top - own) * (1 / most), splat(1.0))
            store(counted, i, 1.0 / (ratio * ratio))
            store(scores, i, maximum(top - most * (1.0 + log(ratio)), own))
        for i in range(whole, n):
            peak = peaks[c, i * each]
            beyond = (peak - scores[c, i]) / most
            counted[c, i] = 1 / beyond**2 if beyond > 1 else 1.0
            scores[c, i] = peak - most * (1 + np.log(beyond)) if beyond > 1 else scores[c, i]


@kernel
def _clipped_sums(
    values: np.ndarray, columns: np.ndarray, weights: np.ndarray, box: np.ndarray, out: np.ndarray
) -> None:
    """box: the lows, highs and centres, each (components, columns)."""
    for c in range(len(weights)):
        for i in range(len(values)):
            if weights[c, i] > 1e-9:
                for j in range(len(columns)):
                    value = values[i, columns[j]]
                    if not np.isnan(value):
                        clipped = min(max(value, box[0, c, j]), box[1, c, j])
                        out[c, j] += weights[c, i] * (clipped - box[2, c, j])
