"""FASTA files."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from dmc_dask.io.extras import library
from dmc_dask.io.files import File
from dmc_dask.io.grid import Batch, Grid
from dmc_dask.records.reading import Reading

SUFFIXES = (".fasta", ".fa", ".fas", ".fna", ".faa", ".ffn")


def open_fasta(file: File, reading: Reading, threads: int) -> Grid:
    """Lower case only marks repeats, so it is the same symbol as upper case."""
    parse = library("Bio.SeqIO.FastaIO", "fasta").SimpleFastaParser

    def read(chosen: dict[int, bool]) -> Iterator[Batch]:
        with file.open_text(reading.encoding) as stream:
            rows = [("".join(title.split()[:1]), text.upper()) for title, text in parse(stream)]
        if rows:
            yield Batch([np.array([row[i] for row in rows], object) for i in chosen])

    return Grid(["id", "sequence"], read, spare=frozenset(["id"]), id="id", split="chars")
