"""A table's columns as they are, before any model: to draft a study, or to check a file by one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from dmc_dask.records.cells import MISSING, factorize, level_name


def tally(column: Any, decimal: str | None, missing: Collection[str] = ()) -> Counter[str]:
    """How many cells hold each level."""
    gaps = MISSING | {level_name(code, decimal) for code in missing}
    cells, codes = factorize(column)
    found: Counter[str] = Counter()
    for cell, count in zip(cells, np.bincount(codes).tolist(), strict=False):
        if (level := level_name(cell, decimal)) not in gaps:
            found[level] += count
    return found
