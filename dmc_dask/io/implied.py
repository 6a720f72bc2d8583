"""Columns that a file only implies: by its folder, by a range, or within a column of vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dmc_dask.io.grid import Batch, Grid
from dmc_dask.records.convert import as_vectors, vector_names
from dmc_dask.records.schema import column_key


def beside(grid: Grid, name: str, cells: Callable[[np.ndarray], Any], spare: bool = False) -> Grid:
    """With a column that the file only implies: cells(row numbers). Its own comes first."""
    if column_key(name) in map(column_key, grid.names):
        return grid
    added = len(grid.names)

    def read(chosen: dict[int, bool]) -> Iterator[Batch]:
        own = {i: numeric for i, numeric in chosen.items() if i != added}
        for batch in grid.batches(own or {0: False}):
            found = dict(zip(own, batch.columns, strict=False))
            found[added] = cells(batch.start + np.arange(batch.n_rows))
            yield batch._replace(columns=[found[i] for i in chosen])

    return replace(
        grid,
        names=[*grid.names, name],
        read=lambda chosen: read(chosen) if added in chosen else grid.read(chosen),
        spare=grid.spare | ({name} if spare else set()),
    )


def spread(grid: Grid, lists: Sequence[int]) -> Grid:
    """With a column for each element of the vectors in the columns at these positions."""
    parts = {}
    for i in lists:
        cells = (cell for batch in grid.read({i: True}) for cell in batch.columns[0])
        parts[i] = vector_names(grid.names[i], cells)
    places = [(i, j) for i in range(len(grid.names)) for j in range(len(parts.get(i, "-")))]

    def read(chosen: dict[int, bool]) -> Iterator[Batch]:
        wanted = [places[at] for at in chosen]
        own = {places[at][0]: numeric for at, numeric in chosen.items()}
        for batch in grid.batches(own):
            found = dict(zip(own, batch.columns, strict=True))
            for i in found.keys() & parts.keys():
                found[i] = as_vectors(grid.names[i], found[i], len(parts[i]), batch.start).T.copy()
            yield batch._replace(
                columns=[found[i][j] if i in parts else found[i] for i, j in wanted]
            )

    names = [parts[i][j] if i in parts else grid.names[i] for i, j in places]
    return replace(grid, names=names, read=read) if parts else grid
