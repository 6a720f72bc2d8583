"""Steps that are rehearsed on virtual records go where real EM steps would."""

from dataclasses import replace

import numpy as np
import pytest

from dmc_dask import Gaussian, Mixture, Tabular
from dmc_dask.mixture.em import expect, m_step
from dmc_dask.mixture.noisy import NoisyTotals
from dmc_dask.records.blocks import Table


@pytest.mark.parametrize("family", [Gaussian("full"), Tabular()])
def test_a_rehearsal_gains_what_real_steps_do_and_foresees_it(family):
    rng = np.random.default_rng(0)
    data = 2 * np.eye(3)[rng.integers(3, size=30_000)] + rng.normal(size=(30_000, 3))
    model = Mixture(3, family, compound=False).fit(data).model_
    model = replace(model, weights=np.array([0.43, 0.33, 0.24]))
    model = m_step(model, expect(model, model.prepare(Table.of_values(data))))
    records, real = model.prepare(Table.of_values(data)), model
    totals = expect(model, records)
    noisy = NoisyTotals(model, len(data), totals.counts, totals)
    for _ in range(9):
        real = m_step(real, expect(real, records))
    one, rehearsed, wanted = (
        each.score(data) - noisy.score for each in (noisy.step(), noisy.step(9), real)
    )
    assert abs(wanted - rehearsed) < (wanted - one) / 3 and one < 0.6 * wanted
    assert rehearsed / 4 < noisy.expected_gain(9) < rehearsed
