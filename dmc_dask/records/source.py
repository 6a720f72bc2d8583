"""Sources: records as blocks that can be gone through again and again."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from dmc_dask.errors import TooFewRecords
from dmc_dask.kernels.threads import serial_blas
from dmc_dask.records.blocks import Block, concatenate
from dmc_dask.records.schema import union

T = TypeVar("T")


@dataclass(frozen=True)
class Source:
    """`read` gives the same blocks in the same order on every call."""

    read: Callable[[], Iterable[Block]]
    threads: int = 1

    @classmethod
    def of(cls, block: Block, threads: int = 1) -> Source:
        pieces = list(block.split())
        return cls(lambda: pieces, threads)

    def map(self, function: Callable[[Block], T]) -> Iterator[T]:
        """function(block) for each block, in order, with only a few blocks in hand at once."""
        blocks = iter(self.read())
        first = list(islice(blocks, 2))
        if self.threads == 1 or len(first) < 2:
            yield from map(function, chain(first, blocks))
            return
        with serial_blas(), ThreadPoolExecutor(self.threads) as pool:
            running: deque[Future[T]] = deque()
            for block in chain(first, blocks):
                running.append(pool.submit(function, block))
                if len(running) > 2 * self.threads:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def through(self, change: Callable[[Block], Block]) -> Source:
        return replace(self, read=lambda: map(change, self.read()))

    def cached(self, max_cells: float = np.inf) -> Source:
        """A source that keeps its blocks after one pass, if they are few enough."""
        kept: list[list[Block]] = []

        def read_and_keep() -> Iterator[Block]:
            blocks, cells = [], 0
            for block in self.read():
                cells += block.n_cells
                blocks.append(block)
                if cells > max_cells:
                    blocks.clear()
                yield block
            if cells <= max_cells:
                kept.append(blocks)

        return replace(self, read=lambda: kept[0] if kept else read_and_keep())

    def sample(self, size: int, rng: np.random.Generator) -> tuple[Block, int]:
        """Up to `size` records drawn evenly, in their order, and how many there are in all.

        The sample's schema lists the levels of all the records.
        """
        blocks: list[Block] = []
        keys, cutoff, n_records, schema = np.empty(0), 1.0, 0, None
        for block in self.read():
            n_records += len(block)
            schema = block.schema if schema is None else union([schema, block.schema])
            drawn = rng.random(len(block))
            chosen = (drawn < cutoff) & (block.record_weights() > 0)
            blocks.append(block if chosen.all() else block[chosen])
            keys = np.append(keys, drawn[chosen])
            if len(keys) > 2 * size:
                cutoff = np.partition(keys, size)[size]
                blocks, keys = [concatenate(blocks)[keys < cutoff]], keys[keys < cutoff]
        if schema is None or not len(keys):
            raise TooFewRecords("There are no records to fit.")
        sample = concatenate(blocks)
        if len(keys) > size:
            sample = sample[keys < np.partition(keys, size)[size]]
        return sample.conform(schema), n_records
