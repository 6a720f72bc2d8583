"""Flow and mass cytometry files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.io.arrays import matrix_grid
from dmc_dask.io.extras import library
from dmc_dask.io.files import File
from dmc_dask.io.grid import Grid
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import column_key


def open_fcs(file: File, reading: Reading, threads: int) -> Grid:
    """A channel goes by its marker, unless it has none or shares it with another."""
    flowio = library("flowio", "fcs")

    def load(only_text: bool) -> Any:
        with file.open() as stream:
            return flowio.FlowData(stream, only_text=only_text)

    def events() -> Iterator[np.ndarray]:
        values = load(only_text=False).as_array()
        if len(values) != head.event_count:
            raise EOFError
        yield _compensated(values, head)

    head = load(only_text=True)
    uses = Counter(map(column_key, [*head.pns_labels, *head.pnn_labels, ""]))
    pairs = zip(head.pnn_labels, head.pns_labels, strict=True)
    names = [marker.strip() if uses[column_key(marker)] == 1 else own for own, marker in pairs]
    return matrix_grid((head.event_count, len(names)), events, reading.names or names)


def _compensated(values: np.ndarray, head: Any) -> np.ndarray:
    """The keyword holds n, n channels, and by rows what each dye spills into each channel."""
    text = head.text.get("spillover") or head.text.get("spill") or "0"
    count, *fields = (field.strip() for field in text.split(","))
    if n := int(count):
        named = {str(i + 1): i for i in range(values.shape[1])}  # Some instruments give numbers.
        named |= {name: i for i, name in enumerate(head.pnn_labels)}
        if not named.keys() >= set(fields[:n]):
            raise DataError("The file's spillover matrix names a channel that the file lacks.")
        channels = [named[name] for name in fields[:n]]
        spillover = np.array(fields[n : n + n * n], float).reshape(n, n)
        values[:, channels] = values[:, channels] @ np.linalg.inv(spillover)
    return values
