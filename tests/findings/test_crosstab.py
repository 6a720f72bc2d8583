import numpy as np
import pytest

from dmc_dask.findings.crosstab import CrossTable, Rulers
from dmc_dask.records.blocks import Table


@pytest.mark.parametrize(("n", "d"), [(1, 1), (50, 3), (200, 8), (200, 19)])
def test_moments_and_bins_agree_with_numpy(n, d):
    rng, none = np.random.default_rng(d), np.zeros(d)
    values, groups, weights = rng.standard_t(2, (n, d)), rng.integers(3, size=n), rng.random(n)
    values[rng.random((n, d)) < 0.1] = np.nan
    rulers = Rulers.of(rng.normal(size=(3, d, 400)), none, none, np.full(3, 300))
    table = Table.of_values(values)
    cross = CrossTable(table.schema, rulers)
    cells = cross.read(cross.tally(table, groups, weights), 0)

    np.testing.assert_allclose(cells.sizes, np.bincount(groups, weights, 3))
    for g, j in np.ndindex(3, d):
        gaps = np.isnan(values[:, j])
        own, shares = values[(groups == g) & ~gaps, j], weights[(groups == g) & ~gaps]
        below, above = rulers.reaches[:, g, j] * rulers.scales[g, j]
        deviations = (own - rulers.centres[g, j]).clip(-below, above)
        found = cells.missing[g, j], cells.sums[g, j], cells.squares[g, j]
        expected = weights @ ((groups == g) & gaps), shares @ deviations, shares @ deviations**2
        np.testing.assert_allclose(found, expected, atol=1e-10)
        edges = rulers.edges[g, j, 1:-1]
        bins = np.bincount(np.searchsorted(edges, own), shares, len(edges) + 1)
        np.testing.assert_allclose(cells.numbers[g, j, -len(bins) :], bins, atol=1e-12)
