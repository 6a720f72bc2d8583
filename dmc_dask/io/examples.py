"""A table's columns as they are, before any model: to draft a study, or to check a file by one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from dmc_dask.io.arrays import open_in_memory
from dmc_dask.io.files import find_files
from dmc_dask.io.grid import Grid
from dmc_dask.io.stamps import is_path
from dmc_dask.io.tables import open_grid
from dmc_dask.records.cells import MISSING, factorize, level_name
from dmc_dask.records.reading import Reading


def grids_of(data: Any, reading: Reading) -> Iterator[Grid]:
    if not is_path(data):
        yield open_in_memory(data, reading)
        return
    for file in find_files(data):
        yield file.safely(open_grid, file, reading)


def tally(column: Any, decimal: str | None, missing: Collection[str] = ()) -> Counter[str]:
    """How many cells hold each level."""
    gaps = MISSING | {level_name(code, decimal) for code in missing}
    cells, codes = factorize(column)
    found: Counter[str] = Counter()
    for cell, count in zip(cells, np.bincount(codes).tolist(), strict=False):
        if (level := level_name(cell, decimal)) not in gaps:
            found[level] += count
    return found
