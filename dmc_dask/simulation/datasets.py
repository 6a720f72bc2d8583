"""The records of a simulation: read with their classes and sites, or drawn from a mixture."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.families.base import Family
from dmc_dask.io.columns import Columns
from dmc_dask.io.grid import Grid
from dmc_dask.io.records import read_records
from dmc_dask.io.tables import MATRICES, Grids
from dmc_dask.mixture.model import Model
from dmc_dask.records.blocks import Block, concatenate
from dmc_dask.records.cells import MISSING, as_text, factorize, level_name, texts
from dmc_dask.records.reading import Reading

MAX_CELLS = 1 << 28  # every running trial holds the records a few times over


class Dataset(NamedTuple):
    """classes, homes: each record's true class and site as numbers; -1 where it has none."""

    records: Block
    classes: np.ndarray | None = None
    homes: np.ndarray | None = None
    truth: Model | None = None


@dataclass(frozen=True)
class Drawn:
    """Fresh records from a known mixture in every trial."""

    truth: Model
    n_records: int

    def load(self, rng: np.random.Generator) -> Dataset:
        _check_size(self.truth.draw(16, rng)[0].n_cells * self.n_records // 16)
        return Dataset(*self.truth.draw(self.n_records, rng), truth=self.truth)


@dataclass(frozen=True)
class Given:
    """A path or data in memory. Each trial reads it, so a file's records pass through no task.

    label, by: a column's name, a value for each record, or None.
    """

    data: Any = field(repr=False)
    family: Family
    reading: Reading
    label: Any = field(repr=False)
    by: Any = field(repr=False)

    def load(self, rng: np.random.Generator) -> Dataset:
        roles = {"label": self.label, "by": self.by}
        names = {role: name for role, name in roles.items() if isinstance(name, str)}
        reading = replace(self.reading, ignore=(*self.reading.ignore, *names.values()))
        roles |= {role: read_column(self.data, reading, name, role) for role, name in names.items()}
        blocks, n_cells = [], 0
        for block in read_records(self.data, self.family, reading).read():
            blocks.append(block)
            _check_size(n_cells := n_cells + block.n_cells)
        records = replace(concatenate(blocks), ids=None)
        if key := reading.sequence or reading.id:
            for role in (role for role in names if len(roles[role]) != len(records)):
                # A long table: each sequence takes the value in its first row.
                owners = factorize(read_column(self.data, reading, key, "sequence"))[1]
                roles[role] = roles[role][np.sort(np.unique(owners, return_index=True)[1])]
        classes, homes = (_numbered(role, roles[role], len(records)) for role in ("label", "by"))
        if homes is not None and homes.min() < 0:
            raise DataError(f"Record {homes.argmin() + 1} has no site in --by. Give it one.")
        return Dataset(records, classes, homes)


def read_column(data: Any, reading: Reading, name: str, option: str) -> np.ndarray:
    """A column as text, from the rows that `read_records` takes for records."""

    def of_grid(grid: Grid) -> Iterator[np.ndarray]:
        columns = Columns(grid.names, reading)
        position = columns.position[str(columns.required(name, option))]
        return (texts(batch.columns[0]) for batch in grid.read({position: False}))

    grids = Grids(data, reading)
    if any(file.suffix in MATRICES for file in grids.files) or hasattr(data, "tocsr"):
        raise DataError(
            f"A matrix has no column {name!r}. Read it from another file with --labels-from, or "
            "in Python pass a value for each record."
        )
    parts = list(grids.each(of_grid))
    return np.concatenate(parts) if parts else np.empty(0, object)


def _numbered(role: str, values: Any, n_records: int) -> np.ndarray | None:
    if values is None:
        return None
    values = np.asarray(values)
    if values.shape != (n_records,):
        raise DataError(f"--{role} needs one value for each of the {n_records:,} records.")
    distinct, codes = factorize(values)
    names = [level_name(as_text(value)) for value in distinct]
    known = sorted(set(names) - MISSING - {"-1"} if role == "label" else set(names) - {""})
    if not known:
        raise DataError(f"--{role} is empty for every record.")
    number = {name: i for i, name in enumerate(known)}
    return np.array([number.get(name, -1) for name in names])[codes]


def _check_size(n_cells: int) -> None:
    if n_cells > MAX_CELLS:
        raise DataError(f"A simulation holds {MAX_CELLS:,} values at most. Give it a sample.")
