"""Raising ANMI directly, by moving objects and by merging clusters."""

from __future__ import annotations

import numpy as np

from dmc_dask.consensus.contingency import Arrays, arrays, find_slot
from dmc_dask.consensus.information import Information, margins, ratio, xlogx
from dmc_dask.consensus.problem import Problem, argmax, compact
from dmc_dask.kernels.jit import kernel

_MAX_PASSES = 30
_ENOUGH = 1e-4  # a pass of the local search that gains less ANMI is the last
_ROUGHLY = 1e-3  # the same, for clusters that are about to be merged


def refine(problem: Problem, labels: np.ndarray, enough: float = _ENOUGH) -> np.ndarray:
    """Move one pattern at a time to where it raises ANMI. No cluster is emptied."""
    inputs, labels = problem.inputs, compact(labels)
    if not labels.any():  # nowhere to move
        return labels
    table, counts = problem.table(labels), problem.counts.astype(np.int64)
    now, totals = Information.of(inputs, table), margins(inputs, table)[2]
    terms = xlogx(np.arange(problem.counts.sum() + 2))
    for _ in range(_MAX_PASSES):
        moved = labels.copy()
        _move_objects(moved, problem.patterns, counts, arrays(table), totals, *_slopes(now), terms)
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
    n, totals = table.shape[1], margins(inputs, table)[2]
    by_column = table.tocsc()
    by_column.eliminate_zeros()
    touched = np.split(by_column.indices.astype(np.int64), by_column.indptr[1:-1])
    terms, cells = xlogx(np.arange(2 * problem.counts.sum() + 1)), arrays(table)
    slopes = per_cell[inputs.owners], per_total

    def gains_with(a: int) -> np.ndarray:
        return _merge_gains(cells, totals, a, touched[a], *slopes, terms)

    gains, into = np.array([gains_with(a) for a in range(n)]), np.arange(n)
    bounds = gains.max(axis=1)  # never below a row's largest gain, which spares reading all rows
    for _ in range(n - k):
        while gains[a := int(bounds.argmax())].max() < bounds[a]:
            bounds[a] = gains[a].max()
        b = int(gains[a].argmax())
        touched[a] = _merge_columns(cells, totals, a, b, touched[a], touched[b])
        into[into == b] = a
        gains[b] = gains[:, b] = -np.inf
        row = np.where(into == np.arange(n), gains_with(a), -np.inf)
        gains[a] = gains[:, a] = row
        bounds = np.maximum(bounds, row)
        bounds[a] = row.max()
    return compact(into[labels])


def _slopes(now: Information) -> tuple[np.ndarray, np.ndarray]:
    """Per labeling, how ANMI rises with n log n of a cell, and falls with that of a total."""
    per_cell = ratio(now.weights, now.objects * np.sqrt(now.input_entropy * now.entropy))
    return per_cell, per_cell * (1 - ratio(now.mutual, 2 * now.entropy))


@kernel
def _merge_gains(
    table: Arrays,
    totals: np.ndarray,
    a: int,
    touched: np.ndarray,
    per_cell: np.ndarray,
    per_total: np.ndarray,
    terms: np.ndarray,
) -> np.ndarray:
    """The rise in ANMI if each cluster joined a, which has objects in the rows `touched`."""
    (starts, columns, cells), k = table, totals.shape[1]
    gains = np.zeros(k)
    for h in touched:
        x = cells[starts[h] + a if starts[h + 1] - starts[h] == k else find_slot(table, h, a)]
        for at in range(np.uint64(starts[h]), np.uint64(starts[h + 1])):
            if cells[at]:
                gains[np.uint64(columns[at])] += per_cell[h] * _union(terms, x, cells[at])
    for q in range(len(totals)):
        for b in range(k):
            gains[b] -= per_total[q] * _union(terms, totals[q, a], totals[q, b])
    gains[a] = -np.inf
    return gains


@kernel
def _merge_columns(
    table: Arrays, totals: np.ndarray, a: int, b: int, rows_a: np.ndarray, rows_b: np.ndarray
) -> np.ndarray:
    """Move b's counts to a, and return the rows in which a then has objects."""
    (starts, columns, cells), k = table, totals.shape[1]
    touched, n = np.empty(len(rows_a) + len(rows_b), np.int64), len(rows_a)
    for j in range(n):
        touched[j] = rows_a[j]
    for h in rows_b:
        full = starts[h + 1] - starts[h] == k
        at = starts[h] + b if full else find_slot(table, h, b)
        count, cells[at] = cells[at], 0
        at = starts[h] + a if full else find_slot(table, h, a)
        touched[n] = h
        n += cells[at] == 0
        columns[at], cells[at] = a, cells[at] + count
    for q in range(len(totals)):
        totals[q, a], totals[q, b] = totals[q, a] + totals[q, b], 0
    return touched[:n]


@kernel
def _move_objects(
    labels: np.ndarray,
    rows: np.ndarray,
    counts: np.ndarray,
    table: Arrays,
    totals: np.ndarray,
    per_cell: np.ndarray,
    per_total: np.ndarray,
    terms: np.ndarray,
) -> None:
    """One pass of the local search, which updates labels, table and totals."""
    (starts, columns, cells), k = table, totals.shape[1]
    steps = np.empty(len(terms) - 1, np.float32)  # what one more object adds to n log n
    for n in range(len(steps)):
        steps[n] = terms[n + 1] - terms[n]
    cell_steps, total_steps = np.empty(len(cells), np.float32), np.empty(totals.shape, np.float32)
    ends = starts[1:].copy()  # no slot from here on has been in use
    for h in range(len(ends)):
        for slot in range(np.uint64(starts[h]), np.uint64(ends[h])):
            cell_steps[slot] = steps[np.uint32(cells[slot])]
        if ends[h] - starts[h] < k:
            while ends[h] > starts[h] and cells[ends[h] - 1] == 0:
                ends[h] -= 1
    costs = np.zeros(k)  # of joining each cluster, for an object that every labeling labels
    for q in range(len(totals)):
        for c in range(k):
            total_steps[q, c] = per_total[q] * steps[np.uint32(totals[q, c])]
            costs[c] += total_steps[q, c]
    members, scores = np.zeros(k, np.int64), np.empty(k, np.float32)
    for label in labels:
        members[label] += 1

    for i in range(len(rows)):
        old, count = np.int64(labels[i]), counts[i]
        if members[old] == 1:
            continue
        for c in range(k):
            scores[c] = -costs[c]
        for q in range(rows.shape[1]):
            h, slope = rows[i, q], np.float32(per_cell[q])
            if h < 0:
                for c in range(k):
                    scores[c] += total_steps[q, c]
                continue
            first, last = np.uint64(starts[np.uint32(h)]), np.uint64(ends[np.uint32(h)])
            if last - first == k:
                for c in range(k):
                    scores[c] += slope * cell_steps[first + np.uint64(c)]
            else:
                for slot in range(first, last):
                    scores[np.uint64(columns[slot])] += slope * cell_steps[slot]
        scores[old] = -np.inf
        new, gain = np.int64(argmax(scores)), 0.0
        for q in range(rows.shape[1]):
            h = rows[i, q]
            if h < 0:
                continue
            first, last = np.uint64(starts[np.uint32(h)]), np.uint64(ends[np.uint32(h)])
            if last - first == k:
                source, target = cells[first + np.uint64(old)], cells[first + np.uint64(new)]
            else:
                source = target = 0.0
                for slot in range(first, last):
                    source += cells[slot] * (columns[slot] == old)
                    target += cells[slot] * (columns[slot] == new)
            gain += per_cell[q] * _change(terms, source, target, count)
            gain -= per_total[q] * _change(terms, totals[q, old], totals[q, new], count)
        if gain <= 1e-12:
            continue
        labels[i] = new
        for label, sign in ((old, -1), (new, 1)):
            members[label] += sign
            for q in range(rows.shape[1]):
                h = rows[i, q]
                if h >= 0:
                    at = (
                        starts[h] + label
                        if starts[h + 1] - starts[h] == k
                        else find_slot(table, h, label)
                    )
                    columns[at], cells[at] = label, cells[at] + sign * count
                    totals[q, label] += sign * count
                    cell_steps[at], ends[h] = steps[int(cells[at])], max(ends[h], at + 1)
                    costs[label] -= total_steps[q, label]
                    total_steps[q, label] = per_total[q] * steps[int(totals[q, label])]
                    costs[label] += total_steps[q, label]


@kernel
def _union(terms: np.ndarray, x: float, y: float) -> float:
    return terms[np.uint32(x + y)] - terms[np.uint32(x)] - terms[np.uint32(y)]


@kernel
def _change(terms: np.ndarray, source: float, target: float, count: int) -> float:
    a, b = np.uint32(source), np.uint32(target)
    return terms[np.uint32(a - count)] - terms[a] + terms[np.uint32(b + count)] - terms[b]
