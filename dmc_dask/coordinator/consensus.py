"""The shared-label flow: survey the chunks, solve once, count over the chunks, label them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dmc_dask.consensus.labelings import Coded, as_matrix, as_weights, encode
from dmc_dask.consensus.plan import Verdict, add, count, judge, label, solve
from dmc_dask.consensus.settings import Settings
from dmc_dask.consensus.survey import SAMPLE, Survey, canonical_order, draw_sample, join
from dmc_dask.coordinator.progress import Progress
from dmc_dask.coordinator.runner import FAN_IN, Future, Runner
from dmc_dask.io.atomic import Location, refuse_credentials, staged
from dmc_dask.io.labelings import Joined, store_summary
from dmc_dask.io.labels import (
    Labelled,
    create_store,
    finish_store,
    open_labels,
    write_chunk,
    write_labels,
)

CHUNK_CELLS = 1 << 20  # of an array in memory
LAZY_CELLS = 1 << 22  # of a zarr or Dask array, whose chunks cost more to fetch
_MAX_CELLS = 1 << 24
_SORTED_CELLS = 1 << 26  # To sort an array takes two copies of it.


class Outcome(NamedTuple):
    """Labels that went straight to a store are its arrays, unread."""

    summary: dict[str, Any]
    labelled: Labelled


def combine(
    runner: Runner,
    progress: Progress,
    labelings: Any,
    settings: Settings,
    weights: Any,
    output: Location | None,
    replace: bool,
) -> Outcome:
    joined = labelings if isinstance(labelings, Joined) else None
    matrix, names = (joined.codes, joined.names) if joined else _matrix(labelings)
    refuse_credentials(matrix)
    weights = as_weights(weights, names)
    order = None
    in_memory = not joined and isinstance(matrix, np.ndarray) and matrix.size <= _SORTED_CELLS
    if in_memory and len(matrix) > SAMPLE:  # The rows' own order would decide which are drawn.
        codes = encode(matrix, names).codes
        matrix = codes.take(order := canonical_order(codes), axis=0)
    chunks = _Chunks(runner, matrix, names)
    with progress.stage("Comparing the candidates"):
        verdict = _decide(chunks, weights, settings)
        summary = runner.submit("summarise", getattr, verdict, "summary").result()
    progress.board.combined(summary)
    if output is not None and _is_zarr(output) and not joined and order is None:
        return Outcome(summary, _stream(chunks, verdict, summary, output, replace))
    labelled = _collect(chunks, verdict, order)
    if joined:
        labelled = joined.in_given_order(labelled)
        summary["notes"] += joined.notes
    if labelled.ids is None:
        labelled = _renumbered(labelled, summary)
        progress.board.combined(summary)
    if output is not None:
        with staged(output, replace=replace) as draft:
            write_labels(draft, [labelled], id_name=joined.id_name if joined else None)
            if _is_zarr(output):
                store_summary(draft, summary)
        if _is_zarr(output) and not joined:
            labelled = _stored(output)
    return Outcome(summary, labelled)


def _decide(chunks: _Chunks, weights: np.ndarray, settings: Settings) -> Future:
    runner, names, n = chunks.runner, chunks.names, chunks.n_objects
    sample = runner.submit("draw-sample", draw_sample, n, settings.k or 0, settings.seed)
    survey = _reduce(runner, "join", partial(join, names), chunks.map("survey", Survey.of, sample))
    plan = runner.submit("solve", solve, survey, weights, settings)
    tallies = _reduce(runner, "add-counts", add, chunks.map("count", count, plan))
    return runner.submit("judge", judge, plan, tallies, names, weights, n, settings)


def _reduce(
    runner: Runner, stage: str, merge: Callable[..., Any], parts: Iterator[Future]
) -> Future:
    """Combine parts as they are submitted, so that each can be freed before the last is made."""
    groups = iter(lambda: list(islice(parts, FAN_IN)), [])
    return runner.reduce(stage, merge, [runner.submit(stage, merge, *g) for g in groups])


def _stream(
    chunks: _Chunks, verdict: Future, summary: dict[str, Any], output: Location, replace: bool
) -> Labelled:
    """Each task writes its own chunk of the store."""
    with staged(output, replace=replace) as draft:
        create_store(draft, chunks.n_objects, chunks.step, with_ids=False)
        chunks.runner.gather(list(chunks.map("label", _write, verdict, draft)))
        store_summary(draft, summary)
        finish_store(draft)
    return _stored(output)


def _stored(output: Location) -> Labelled:
    store = open_labels(output)
    return Labelled(store["labels"], store["confidence"])


def _collect(chunks: _Chunks, verdict: Future, order: np.ndarray | None) -> Labelled:
    """order: the object in each row of the chunks, if they were sorted."""
    labels = np.empty(chunks.n_objects, np.int32)
    confidence = np.empty(chunks.n_objects, np.float32)
    pending = list(chunks.map("label", _label, verdict))[::-1]
    for start in chunks.starts:
        span = slice(start, start + chunks.step)
        rows = span if order is None else order[span]
        labels[rows], confidence[rows] = pending.pop().result()
    return Labelled(labels, confidence)


def _renumbered(labelled: Labelled, summary: dict[str, Any]) -> Labelled:
    """Clusters go by their first member as given, although the rows may have been sorted."""
    labels, k = labelled.labels, len(summary["sizes"])
    firsts = np.full(k + 1, len(labels))
    np.minimum.at(firsts, labels, np.arange(len(labels)))
    order = np.argsort(firsts[:k])
    summary["sizes"] = [summary["sizes"][j] for j in order]
    return labelled._replace(labels=np.append(np.argsort(order), -1).astype(np.int32)[labels])


def _is_zarr(path: Location) -> bool:
    return Path(path).suffix.lower() == ".zarr"


def _matrix(labelings: Any) -> tuple[Any, list[str]]:
    if hasattr(labelings, "to_dask_array"):
        matrix, _ = as_matrix(labelings.to_dask_array(lengths=True))
        return matrix, [str(name) for name in labelings.columns]
    if hasattr(labelings, "compute_chunk_sizes") and np.isnan(labelings.shape).any():
        labelings = labelings.copy().compute_chunk_sizes()
    return as_matrix(labelings)


class _Chunks:
    """Equal runs of whole rows, so that each also fills one chunk of the result's store."""

    def __init__(self, runner: Runner, matrix: Any, names: Sequence[str]) -> None:
        self.runner, self.names, self.n_objects = runner, names, int(matrix.shape[0])
        self.step = min(_step(matrix), self.n_objects)
        self.starts = range(0, self.n_objects, self.step)
        spans = [slice(start, start + self.step) for start in self.starts]
        self._delayed = hasattr(matrix, "to_delayed")
        if self._delayed:
            self._parts = list(matrix.rechunk((self.step, -1)).to_delayed().ravel())
        elif isinstance(matrix, np.ndarray):  # sent to a cluster once, for all three passes
            self._parts = [runner.share(matrix[span]) for span in spans]
            if matrix.itemsize >= 4:  # then codes take no more room, so are worth keeping
                self._parts = [runner.submit("encode", encode, part, names) for part in self._parts]
        else:
            self._parts = [_Stored(matrix, span) for span in spans]

    def map(self, stage: str, task: Callable[..., Any], *args: Any) -> Iterator[Future]:
        """task(coded chunk, its start, *args) for each chunk."""
        calls = [
            (task, self.names, part, start, *args)
            for part, start in zip(self._parts, self.starts, strict=True)
        ]
        if self._delayed:
            return self.runner.over_lazy(stage, _on_chunk, calls)
        return (self.runner.submit(stage, _on_chunk, *call) for call in calls)


class _Stored:
    """Rows of a zarr array, which the task that needs them reads."""

    def __init__(self, array: Any, span: slice) -> None:
        self.array, self.span = array, span


def _step(matrix: Any) -> int:
    """Rows per chunk: whole chunks of the source, unless one alone is too large."""
    width = matrix.shape[1]
    if isinstance(matrix, np.ndarray):
        return max(1, CHUNK_CELLS // width)
    own = int(np.max((getattr(matrix, "chunks", None) or [1])[0]))
    pieces = -(-own * width // _MAX_CELLS)
    return -(-own // pieces) * max(1, LAZY_CELLS // (own * width))


def _on_chunk(task: Callable[..., Any], names: Sequence[str], part: Any, *args: Any) -> Any:
    if isinstance(part, _Stored):
        part = part.array[part.span]
    return task(part if isinstance(part, Coded) else encode(part, names), *args)


def _label(coded: Coded, start: int, verdict: Verdict) -> tuple[np.ndarray, np.ndarray]:
    return label(coded, verdict)


def _write(coded: Coded, start: int, verdict: Verdict, store: Path) -> None:
    write_chunk(store, start, Labelled(*label(coded, verdict)))
