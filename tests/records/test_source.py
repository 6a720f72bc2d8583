import numpy as np
from scipy.stats import kstest

from dmc_dask.records.blocks import Table
from dmc_dask.records.source import Source


def numbered(n, step):
    block = Table.of_values(np.arange(n, dtype=float)[:, None])
    return Source(lambda: (block[i : i + step] for i in range(0, n, step)))


def test_a_sample_is_even_and_independent_of_the_blocks():
    (first, n), (second, _) = (
        numbered(50_000, step).sample(1000, np.random.default_rng(0)) for step in (700, 50_000)
    )
    assert (len(first), n) == (1000, 50_000)
    np.testing.assert_array_equal(first.values, second.values)
    assert kstest(first.values[:, 0] / n, "uniform").pvalue > 0.01


def test_only_a_small_source_is_kept():
    for max_cells, expected_reads in (100, 1), (99, 3):
        reads = []
        source = Source(lambda reads=reads: reads.append(1) or numbered(100, 10).read()).cached(
            max_cells
        )
        assert [sum(source.map(len)) for _ in range(3)] == [100] * 3
        assert len(reads) == expected_reads
