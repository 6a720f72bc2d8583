"""A round under differential privacy: one EM step on the statistics that the sites released.

The answers are noisy and have gaps, so the step also draws on what was known before.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmc_dask.families.arrays import Statistics
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.em import Totals, m_step, total
from dmc_dask.mixture.merge import SigmaPoints
from dmc_dask.mixture.model import Model

_MEMORY = 0.5  # what a round keeps of the last model; it cuts the variance to a third


class Report(NamedTuple):
    """What the coordinator knows of a site from its first release."""

    model: Model
    n_records: int
    weight: float


def continue_em(model: Model, answers: Sequence[tuple[Report, np.ndarray, Statistics]]) -> Model:
    scale = sum(site.n_records for site, *_ in answers) / sum(site.weight for site, *_ in answers)
    totals = total(
        _completed(model, site, Totals(counts, 0.0, statistics)).scaled(
            scale * site.weight / site.n_records
        )
        for site, counts, statistics in answers
    )
    # That every site withheld a cluster shows only that it is small at each, so it keeps its size.
    unanswered = ~np.any([counts for _, counts, _ in answers], axis=0)
    before = model.weights * sum(site.n_records for site, *_ in answers)
    lacking = unanswered * np.maximum(before - totals.counts, 0)
    # Without a closed form the last model speaks through draws, which are noisier than the answers.
    memory = _MEMORY if model.family.closed_form else 0.0
    if not (memory or lacking.any()):
        return m_step(model, totals)
    own = SigmaPoints.of(model, generator(0, "remembered"))
    remembered = memory * before + (1 - memory) * lacking
    kept = own.totals(model, np.diag(remembered / model.weights))
    return m_step(model, totals.scaled(1 - memory) + kept)


def _completed(model: Model, site: Report, totals: Totals) -> Totals:
    """Where a site withheld a component, its first release answers in its place.

    A cluster spread thinly over many sites would otherwise vanish.
    """
    withheld = totals.counts == 0
    if not withheld.any() or site.n_records - totals.counts.sum() < 1e-6 * site.n_records:
        return totals
    local = site.model.conform(model.schema)
    implied = SigmaPoints.of(local, generator(0, "withheld"), site.n_records).e_step(model)
    return totals + Totals(implied.counts * withheld, 0.0, implied.statistics.scaled(withheld))
