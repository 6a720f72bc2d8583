"""Raising ANMI directly, by moving objects and by merging clusters."""

from __future__ import annotations

import numpy as np

from dmc_dask.consensus.information import Information, ratio, xlogx
from dmc_dask.consensus.problem import Problem, compact
from dmc_dask.kernels.jit import kernel

_SWEEPS = 30
_ENOUGH = 1e-4  # a pass of the local search that gains less ANMI is the last
_ROUGHLY = 1e-3  # the same, for clusters that are about to be merged


def refine(problem: Problem, labels: np.ndarray, enough: float = _ENOUGH) -> np.ndarray:
    """Move one pattern at a time to where it raises ANMI. No cluster is emptied."""
    inputs, labels = problem.inputs, compact(labels)
    if not labels.any():  # nowhere to move
        return labels
    table, counts = problem.table(labels), problem.counts.astype(np.int64)
    now, totals = Information.of(inputs, table), inputs.by_labeling(table)
    terms = xlogx(np.arange(problem.counts.sum() + 2))
    for _ in range(_SWEEPS):
        moved = labels.copy()
        _move_objects(moved, problem.patterns, counts, table, totals, *_slopes(now), terms)
        before, now = now, Information.of(inputs, table)
        if now.anmi > before.anmi:
            labels = moved
        if now.anmi < before.anmi + enough:
            break
    return labels


def coarsen(problem: Problem, labels: np.ndarray, k: int) -> np.ndarray:
    """Refine too many clusters, merge them down to k, and refine those.

    Moves alone cannot part two groups that share a cluster; this way they start apart.
    """
    return refine(problem, merge_down(problem, refine(problem, labels, _ROUGHLY), k))


def merge_down(problem: Problem, labels: np.ndarray, k: int) -> np.ndarray:
    """Merge the two clusters whose union costs least ANMI, until k are left."""
    inputs, labels = problem.inputs, compact(labels)
    table = problem.table(labels)
    per_cell, per_total = _slopes(Information.of(inputs, table))
    slopes = np.concatenate([per_cell[inputs.owners], -per_total])
    counts = np.vstack([table, inputs.by_labeling(table)]).astype(np.uint32)
    terms = xlogx(np.arange(2 * problem.counts.sum() + 1))
    n = counts.shape[1]
    gains = np.array([_merge_gains(counts, a, slopes, terms) for a in range(n)])
    into = np.arange(n)
    for _ in range(n - k):
        a, b = divmod(int(gains.argmax()), n)
        counts[:, a] += counts[:, b]
        counts[:, b] = 0
        into[into == b] = a
        gains[b] = gains[:, b] = -np.inf
        row = np.where(into == np.arange(n), _merge_gains(counts, a, slopes, terms), -np.inf)
        gains[a] = gains[:, a] = row
    return compact(into[labels])


def _slopes(now: Information) -> tuple[np.ndarray, np.ndarray]:
    """Per labeling, how ANMI rises with n log n of a cell, and falls with that of a total."""
    per_cell = ratio(now.shares, now.objects * np.sqrt(now.theirs * now.ours))
    return per_cell, per_cell * (1 - ratio(now.mutual, 2 * now.ours))


@kernel
def _merge_gains(counts: np.ndarray, a: int, slopes: np.ndarray, terms: np.ndarray) -> np.ndarray:
    gains = np.zeros(counts.shape[1])
    for j in range(len(counts)):
        row, x, slope = counts[j], counts[j, a], slopes[j]
        if x:
            alone = terms[x]
            for b in range(len(gains)):
                gains[b] += slope * (terms[x + row[b]] - alone - terms[row[b]])
    gains[a] = -np.inf
    return gains


@kernel
def _move_objects(
    labels: np.ndarray,
    rows: np.ndarray,
    counts: np.ndarray,
    cells: np.ndarray,
    totals: np.ndarray,
    per_cell: np.ndarray,
    per_total: np.ndarray,
    terms: np.ndarray,
) -> None:
    """One pass over the patterns, which updates labels, cells and totals."""
    k = cells.shape[1]
    steps = np.empty(len(terms) - 1, np.float32)  # what one more object adds to n log n
    for n in range(len(steps)):
        steps[n] = terms[n + 1] - terms[n]
    pull, push = np.empty(cells.shape, np.float32), np.empty(totals.shape, np.float32)
    for slopes, table in (pull, cells), (push, totals):
        for h in range(len(table)):
            for c in range(k):
                slopes[h, c] = steps[np.uint32(table[h, c])]
    members, scores = np.zeros(k, np.int64), np.empty(k, np.float32)
    for label in labels:
        members[label] += 1

    for i in range(len(rows)):
        old, count = np.int64(labels[i]), counts[i]
        if members[old] == 1:
            continue
        scores[:] = 0
        for q in range(rows.shape[1]):
            h, up, down = rows[i, q], np.float32(per_cell[q]), np.float32(per_total[q])
            if h >= 0:
                for c in range(k):
                    scores[c] += up * pull[h, c] - down * push[q, c]
        scores[old] = -np.inf
        new, gain = scores.argmax(), 0.0
        for q in range(rows.shape[1]):
            h = rows[i, q]
            if h >= 0:
                gain += per_cell[q] * _change(terms, cells[h, old], cells[h, new], count)
                gain -= per_total[q] * _change(terms, totals[q, old], totals[q, new], count)
        if gain <= 1e-12:
            continue
        labels[i] = new
        for c, sign in ((int(old), -1), (int(new), 1)):
            members[c] += sign
            for q in range(rows.shape[1]):
                h = rows[i, q]
                if h >= 0:
                    cells[h, c] += sign * count
                    totals[q, c] += sign * count
                    pull[h, c], push[q, c] = steps[int(cells[h, c])], steps[int(totals[q, c])]


@kernel
def _change(terms: np.ndarray, source: float, target: float, count: int) -> float:
    a, b = np.uint32(source), np.uint32(target)
    return terms[np.uint32(a - count)] - terms[a] + terms[np.uint32(b + count)] - terms[b]
