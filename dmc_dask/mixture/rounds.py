"""A further round: one EM step on the statistics that the sites released."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmc_dask.families.arrays import Statistics
from dmc_dask.mixture.em import Totals, m_step, total
from dmc_dask.mixture.merge import Bundles
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.starts import stream


class Report(NamedTuple):
    """What the coordinator knows of a site from its first release."""

    model: Model
    n_records: int
    weight: float


def continue_em(model: Model, answers: Sequence[tuple[Report, np.ndarray, Statistics]]) -> Model:
    scale = sum(site.n_records for site, *_ in answers) / sum(site.weight for site, *_ in answers)
    parts = (
        _completed(model, site, Totals(counts, 0.0, statistics)).scaled(
            scale * site.weight / site.n_records
        )
        for site, counts, statistics in answers
    )
    return m_step(model, total(parts))


def _completed(model: Model, site: Report, totals: Totals) -> Totals:
    """Where a site withheld a component, its first release answers in its place.

    A cluster spread thinly over many sites would otherwise vanish.
    """
    withheld = totals.counts == 0
    if not withheld.any() or site.n_records - totals.counts.sum() < 1e-6 * site.n_records:
        return totals
    local = site.model.conform(model.schema)
    implied = Bundles.of(local, stream(0, "withheld"), site.n_records).e_step(model)
    return totals + Totals(implied.counts * withheld, 0.0, implied.statistics.scaled(withheld))
