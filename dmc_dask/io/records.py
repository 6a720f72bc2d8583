"""A site's records, from files or memory, as a source of blocks."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.families.base import Family
from dmc_dask.families.blocks import Sequences
from dmc_dask.families.convert import as_block, as_table
from dmc_dask.families.schema import Schema
from dmc_dask.io.reading import Reading
from dmc_dask.io.tables import read_text_table
from dmc_dask.mixture.source import Source


@dataclass(frozen=True)
class Records(Source):
    """absent: the names given to --ignore, --missing, --keep or --categorical that it lacks."""

    absent: tuple[str, ...] = ()


def refuse_absent(absent_by_site: Iterable[Iterable[str]]) -> None:
    """A name that every site lacks is a typing mistake."""
    if names := set.intersection(*map(set, absent_by_site)):
        raise DataError(f"No site has a column {min(names)!r}. Check its spelling.")


def read_records(
    data: Any,
    family: Family,
    reading: Reading,
    schema: Schema | None = None,
    threads: int = 1,
    *,
    one_of_many: bool = False,
) -> Records:
    """The records of a path or of in-memory data. With a model's `schema`, only its columns.

    A column named by `ignore` or `missing` must exist, lest a typing mistake let it into the
    fit. A site that is `one_of_many` may lack it: its caller then gathers each site's `absent`
    and passes them to `refuse_absent`.
    """
    if isinstance(data, str | os.PathLike):
        if str(data).endswith(".npy"):
            data = np.load(data)
        elif str(data).endswith(".npz"):
            from scipy.sparse import load_npz

            data = load_npz(data)
        elif str(data).endswith(".zarr"):
            import zarr

            data = zarr.open_array(str(data), mode="r")[:]
        else:
            data = read_text_table(data, reading).to_pandas()
    block: Any
    if hasattr(data, "columns"):
        roles = [reading.id, reading.sequence, reading.step, *reading.ignore]
        block = as_table(data[[c for c in data.columns if c not in roles]], family, schema)
        if reading.sequence:
            codes, ids = data[reading.sequence].factorize()
            steps = data[reading.step].astype(float) if reading.step else np.arange(len(data))
            block = Sequences.of_lengths(block[np.lexsort([steps, codes])], np.bincount(codes))
            block = replace(block, ids=np.array(ids.astype(str), object))
        elif reading.id:
            block = replace(block, ids=data[reading.id].astype(str).to_numpy(object))
    else:
        block = as_block(data, family, schema)
    return Records(Source.of(block).read, threads)
