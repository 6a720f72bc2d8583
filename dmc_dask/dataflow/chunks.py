"""Work on a caller's Dask collection, chunk by chunk, where the chunks are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import dask

from dmc_dask.dataflow.runner import current_client
from dmc_dask.dataflow.watch import Roster

T = TypeVar("T")


def map_chunks(work: Callable[[Any], T], collection: Any, stage: str) -> list[T]:
    """work(chunk) for each chunk of whole records that has any. Only the results travel."""
    if hasattr(collection, "chunks"):
        whole_rows = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
        chunks = whole_rows.to_delayed().ravel()
    else:
        chunks = collection.to_delayed()
    task = dask.delayed(partial(_unless_empty, work), name=stage, pure=False)
    return [result for results in computed(*map(task, chunks)) for result in results]


def computed(*collections: Any) -> Sequence[Any]:
    """`dask.compute`, but never on a site's worker, to which the caller's records must not go."""
    if client := current_client():
        roster = Roster(client.scheduler_info(n_workers=-1)["workers"], silent=set())
        if not roster.compute and roster.workers:
            return dask.compute(*collections, scheduler="threads")
        if len(roster.compute) < len(roster.workers):
            return client.gather(client.compute(list(collections), workers=roster.compute))
    return dask.compute(*collections)


def _unless_empty(work: Callable[[Any], T], chunk: Any) -> list[T]:
    return [work(chunk)] if (chunk.shape[0] if hasattr(chunk, "shape") else len(chunk)) else []
