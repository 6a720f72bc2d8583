"""Each kind of emission's likelihoods and sums, in the layout of recursions.py.

Lane i holds counts[i] steps, from step firsts[i] of the block. `row` is the size of one step.
"""

import numpy as np

from dmc_dask.families.hmm.recursions import RUN
from dmc_dask.kernels.jit import kernel
from dmc_dask.kernels.simd import LANES, exp, item, load, maximum, splat, store


@kernel
def look_up_symbols(
    codes: np.ndarray,
    firsts: np.ndarray,
    counts: np.ndarray,
    n_steps: int,
    table: np.ndarray,
    row: int,
    likelihoods: np.ndarray,
) -> None:
    """table is (1 + slots, states), and its first row, all ones, stands for a missing symbol."""
    n_states = table.shape[1]
    for t in range(n_steps):
        for lane in range(LANES):
            code = codes[np.uint64(firsts[lane] + t)] if t < counts[lane] else -1
            at, entry = t * row + lane, (code + 1) * n_states
            for i in range(n_states):
                likelihoods[np.uint64(at + i * LANES)] = item(table, entry + i)


@kernel
def tally_symbols(
    codes: np.ndarray,
    firsts: np.ndarray,
    counts: np.ndarray,
    n_steps: int,
    n_states: int,
    row: int,
    posteriors: np.ndarray,
    sums: np.ndarray,
) -> None:
    """sums is (1 + slots, states, LANES)."""
    for t in range(n_steps):
        for lane in range(LANES):
            code = codes[np.uint64(firsts[lane] + t)] if t < counts[lane] else -1
            at, entry = t * row + lane, (code + 1) * n_states * LANES + lane
            for i in range(0, n_states * LANES, LANES):
                sums[np.uint64(entry + i)] += item(posteriors, at + i)


@kernel
def load_values(
    values: np.ndarray,
    firsts: np.ndarray,
    counts: np.ndarray,
    n_steps: int,
    complete: bool,
    points: np.ndarray,
    seen: np.ndarray,
) -> None:
    """points and seen are (steps, columns, LANES), with 0 for a missing cell.

    Complete steps need no `seen`; their lanes repeat the last real step, which stays unused.
    """
    d = values.shape[1]
    for t in range(n_steps):
        for lane in range(LANES):
            source, at = (firsts[lane] + min(t, counts[lane] - 1)) * d, t * d * LANES + lane
            if complete:
                for j in range(d):
                    points[np.uint64(at + j * LANES)] = item(values, source + j)
            else:
                for j in range(d):
                    value = item(values, source + j)
                    points[np.uint64(at + j * LANES)] = 0.0 if np.isnan(value) else value
                    seen[np.uint64(at + j * LANES)] = 0.0 if np.isnan(value) else 1.0


@kernel
def score_normals(
    points: np.ndarray,
    seen: np.ndarray,
    complete: bool,
    n_steps: int,
    normals: np.ndarray,
    peaks: np.ndarray,
    parts: np.ndarray,
) -> None:
    """parts, (steps, normals, LANES), becomes each normal's weighted log density.

    normals is (normals, columns, 3): mean, half the precision, and log normaliser. `peaks` holds
    the log weights, and for complete steps the normalisers too. Steps go four at a time, so
    the buffers have room for three more.
    """
    n_normals, d, _ = normals.shape
    stride = d * LANES
    for t in range(0, n_steps, 4):
        for g in range(n_normals):
            s0 = s1 = s2 = s3 = splat(item(peaks, g))
            for j in range(d):
                x, p = t * stride + j * LANES, 3 * (g * d + j)
                mean, half = item(normals, p), item(normals, p + 1)
                c0, c1 = load(points, x) - mean, load(points, x + stride) - mean
                c2, c3 = load(points, x + 2 * stride) - mean, load(points, x + 3 * stride) - mean
                if complete:
                    s0, s1 = s0 - c0 * c0 * half, s1 - c1 * c1 * half
                    s2, s3 = s2 - c2 * c2 * half, s3 - c3 * c3 * half
                else:
                    normaliser = item(normals, p + 2)
                    s0 += (normaliser - c0 * c0 * half) * load(seen, x)
                    s1 += (normaliser - c1 * c1 * half) * load(seen, x + stride)
                    s2 += (normaliser - c2 * c2 * half) * load(seen, x + 2 * stride)
                    s3 += (normaliser - c3 * c3 * half) * load(seen, x + 3 * stride)
            at, size = (t * n_normals + g) * LANES, n_normals * LANES
            store(parts, at, s0)
            store(parts, at + size, s1)
            store(parts, at + 2 * size, s2)
            store(parts, at + 3 * size, s3)


@kernel
def mix_normals(
    parts: np.ndarray,
    live: np.ndarray,
    n_steps: int,
    n_states: int,
    n_mix: int,
    row: int,
    likelihoods: np.ndarray,
    log_likelihood: np.ndarray,
) -> None:
    """Turn `parts` into densities relative to each step's largest, and sum them by state."""
    size, summed = n_states * n_mix * LANES, load(log_likelihood, 0)
    for t in range(n_steps):
        top, real = splat(-1e290), load(live, t * LANES)
        for at in range(t * size, (t + 1) * size, LANES):
            top = maximum(load(parts, at), top)
        summed += top * real
        for i in range(n_states):
            mass, first = splat(1e-140), t * size + i * n_mix * LANES
            for at in range(first, first + n_mix * LANES, LANES):
                part = exp(load(parts, at) - top)
                store(parts, at, part)
                mass += part
            store(likelihoods, t * row + i * LANES, mass * real + (1.0 - real))
    store(log_likelihood, 0, summed)


@kernel
def share_out(
    posteriors: np.ndarray,
    likelihoods: np.ndarray,
    n_steps: int,
    n_states: int,
    n_mix: int,
    row: int,
    parts: np.ndarray,
) -> None:
    """Turn `parts` into each normal's share of its state's probability."""
    for t in range(n_steps):
        for i in range(n_states):
            state, first = t * row + i * LANES, (t * n_states + i) * n_mix * LANES
            if n_mix == 1:
                store(parts, first, load(posteriors, state))
                continue
            factor = load(posteriors, state) / load(likelihoods, state)
            for at in range(first, first + n_mix * LANES, LANES):
                store(parts, at, load(parts, at) * factor)


@kernel
def tally_normals(
    points: np.ndarray,
    seen: np.ndarray,
    complete: bool,
    n_steps: int,
    normals: np.ndarray,
    parts: np.ndarray,
    sums: np.ndarray,
) -> None:
    """sums is (normals, 1 + 3 * columns, LANES).

    It holds the visits, and for each column the deviations, their squares and the observed cells.
    """
    n_normals, d, _ = normals.shape
    for first in range(0, n_steps, RUN):
        last = min(first + RUN, n_steps)
        for g in range(n_normals):
            visits, at = splat(0.0), g * (1 + 3 * d) * LANES
            for t in range(first, last):
                visits += load(parts, (t * n_normals + g) * LANES)
            store(sums, at, load(sums, at) + visits)
            for j in range(d):
                mean, at = item(normals, 3 * (g * d + j)), (g * (1 + 3 * d) + 1 + 3 * j) * LANES
                linear = squared = splat(0.0)
                observed = visits if complete else splat(0.0)
                for t in range(first, last):
                    share, x = load(parts, (t * n_normals + g) * LANES), (t * d + j) * LANES
                    if not complete:
                        share *= load(seen, x)
                        observed += share
                    deviation = load(points, x) - mean
                    weighted = share * deviation
                    linear += weighted
                    squared += weighted * deviation
                store(sums, at, load(sums, at) + linear)
                store(sums, at + LANES, load(sums, at + LANES) + squared)
                store(sums, at + 2 * LANES, load(sums, at + 2 * LANES) + observed)
