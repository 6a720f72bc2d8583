"""Virtual records. Seeds travel, samples do not: a chunk is drawn wherever it is needed."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from dmc_dask.kernels.draws import in_proportion
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.em import Totals, expect, total
from dmc_dask.mixture.model import Model
from dmc_dask.records.blocks import BLOCK_CELLS, Block, concatenate

MAX_BATCHES = 32
PILOT_CELLS = 1 << 23


@dataclass(frozen=True, eq=False)
class VirtualSample:
    """n_records: how many real records a sample stands for, where the M-step depends on that.

    named: a level that its site did not name is drawn as a gap. Else those levels make clusters of
    their own, which no real record joins.
    """

    mean_model: Model
    seed: int
    chunk_size: int
    n_records: float = np.inf
    named: bool = False
    _kept: dict[tuple[int, int], Block] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, mean_model: Model, seed: int, n_records: float = np.inf) -> VirtualSample:
        probe, _ = mean_model.draw(16, generator(seed, "probe"))
        chunk_size = int(np.clip(16 * BLOCK_CELLS // probe.n_cells, 16, 8192))
        return cls(mean_model, seed, chunk_size, n_records if mean_model.family.shrinks else np.inf)

    def weighted(self, block: Block, n: int) -> Block:
        """Part of a sample of n, which is to weigh no more than the real records do."""
        return (
            block.reweighted(np.full(len(block), self.n_records / n))
            if n > self.n_records
            else block
        )

    def chunks(self, n: int, indices: Iterable[int], purpose: str = "refit") -> Iterable[Block]:
        """Some chunks of a sample of n records."""
        for index in indices:
            size = min(self.chunk_size, n - index * self.chunk_size)
            model, rng = self.mean_model, generator(self.seed, purpose, index)
            labels = rng.permutation(in_proportion(model.weights, size, rng))
            drawn = model.family.sample(model.components, model.schema, labels, rng)
            yield drawn.without_other() if self.named else drawn

    def pilot(self, n: int, purpose: str = "refit") -> Block:
        """The first n records as one block, or as many as fit in bounded memory."""
        indices = range(min(-(-n // self.chunk_size), PILOT_CELLS // BLOCK_CELLS))
        return concatenate(list(self.chunks(n, indices, purpose)))

    def batches(self, n: int) -> list[np.ndarray]:
        """Runs of chunks that are summed first, however many tasks share the work."""
        n_chunks = -(-n // self.chunk_size)
        return np.array_split(np.arange(n_chunks), min(n_chunks, MAX_BATCHES)) if n else []

    def expect(self, model: Model, n: int, batches: list[np.ndarray]) -> list[Totals]:
        return [total(expect(model, self._chunk(n, i)) for i in batch) for batch in batches]

    def _chunk(self, n: int, index: int) -> Block:
        """A bounded number of chunks are kept for the next iteration."""
        if (chunk := self._kept.get((n, index))) is None:
            (chunk,) = (self.weighted(each, n) for each in self.chunks(n, [index]))
            if (index + 1) * chunk.n_cells * self.chunk_size <= PILOT_CELLS * len(chunk):
                self._kept[n, index] = chunk
        return chunk

    def __reduce__(self) -> tuple[type, tuple]:
        return VirtualSample, (
            self.mean_model,
            self.seed,
            self.chunk_size,
            self.n_records,
            self.named,
        )
