"""Groups of records from which EM starts."""

from __future__ import annotations

import numpy as np

from dmc_dask.families.gaussian import starts
from dmc_dask.families.mixed import levels
from dmc_dask.families.tabular.parameters import TabularComponents
from dmc_dask.records.blocks import Table


def points(base: TabularComponents, sample: Table, by_range: bool) -> np.ndarray:
    """Centred points for k-means.

    by_range: scale each column by its range, which favours those that hold separate groups over
    those with long tails (Milligan and Cooper, 1988). Neither scale suits every table.
    """
    code, parts = base.code, []
    coded = code.encode(sample)
    if len(code.continuous):
        numbers = starts.features(base.gaussian, coded.numbers, tame=True, scaled=True)
        parts.append(
            numbers / np.maximum(np.ptp(numbers, axis=0) / 4, 1e-9) if by_range else numbers
        )
    if len(code.discrete):
        # The square root steadies a count's variance.
        values = np.where(code.steps.repeat(code.steps + 1) < 16, code.values, code.values**0.5)
        chances, seen = base.chances[0], coded.codes >= 0
        means = np.add.reduceat(chances * values, code.bounds[:-1])
        variances = np.add.reduceat(chances * values**2, code.bounds[:-1]) - means**2
        # A rare flag would otherwise set its few holders further apart than any cluster.
        parts.append((values[coded.codes] - means) * seen / np.sqrt(np.maximum(variances, 0.16)))
    if sample.codes.size:
        parts.append(levels.features(base.probabilities[0], sample))
    return np.hstack(parts)
