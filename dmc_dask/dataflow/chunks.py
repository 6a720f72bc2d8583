"""Work on a caller's Dask collection, chunk by chunk, where the chunks are."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import dask

T = TypeVar("T")


def map_chunks(work: Callable[[Any], T], collection: Any, stage: str) -> list[T]:
    """work(chunk) for each chunk of whole records that has any. Only the results travel."""
    if hasattr(collection, "chunks"):
        whole_rows = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
        chunks = whole_rows.to_delayed().ravel()
    else:
        chunks = collection.to_delayed()
    task = dask.delayed(partial(_unless_empty, work), name=stage, pure=False)
    return [result for results in dask.compute(*map(task, chunks)) for result in results]


def _unless_empty(work: Callable[[Any], T], chunk: Any) -> list[T]:
    return [work(chunk)] if (chunk.shape[0] if hasattr(chunk, "shape") else len(chunk)) else []
