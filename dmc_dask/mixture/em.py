"""The one EM loop. Whatever can add up statistics under a model can drive it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.families.arrays import Statistics
from dmc_dask.mixture.model import Model
from dmc_dask.records.blocks import Block
from dmc_dask.records.source import Source

_EMPTY = 1e-10  # a component with less than this share of the records is dropped


@dataclass(frozen=True, eq=False)
class Totals:
    """What an E-step learns from some records."""

    counts: np.ndarray
    log_likelihood: float
    statistics: Statistics

    def __add__(self, other: Totals) -> Totals:
        return Totals(
            self.counts + other.counts,
            self.log_likelihood + other.log_likelihood,
            self.statistics + other.statistics,
        )

    def scaled(self, factor: float) -> Totals:
        statistics = self.statistics.scaled(np.full(len(self.counts), factor))
        return Totals(self.counts * factor, self.log_likelihood * factor, statistics)


@dataclass(frozen=True, eq=False)
class Fit:
    """history: the mean log-likelihood before each M-step."""

    model: Model
    history: tuple[float, ...]
    converged: bool

    @property
    def score(self) -> float:
        return self.history[-1]

    @property
    def merit(self) -> float:
        """By which fits are ranked. Those that found one optimum tie, and the first then wins.

        Their scores differ in the last bits, which depend on where the arrays lay in memory.
        """
        return round(self.score - self.model.discount, 7)


EStep = Callable[[Model], Totals]


def run_em(model: Model, e_step: EStep, max_iter: int, tol: float) -> Fit:
    """Iterate until the mean log-likelihood gains less than `tol`; with 0, `max_iter` times."""
    history: list[float] = []
    for _ in range(max_iter):
        totals = e_step(model)
        model = m_step(model, totals)
        history.append(totals.log_likelihood / totals.counts.sum())
        least = model.family.tolerance(model.components, tol)
        if len(history) > 1 and abs(history[-1] - history[-2]) < least:
            return Fit(model, tuple(history), converged=True)
    return Fit(model, tuple(history), converged=False)


def m_step(model: Model, totals: Totals) -> Model:
    counts, statistics = totals.counts, totals.statistics
    alive = counts > _EMPTY * counts.sum()
    if not alive.any():
        raise DataError("No record carries any information to fit.")
    if not alive.all():
        model = replace(model, weights=counts)[alive]
        counts, statistics = counts[alive], statistics[alive]
    components = model.family.maximise(model.components, counts, statistics)
    return replace(model, weights=counts / counts.sum(), components=components)


def expect(model: Model, block: Block) -> Totals:
    return Totals(*model.family.expect(model.components, model.log_weights, block))


def tally(
    model: Model, block: Block, responsibilities: np.ndarray, log_likelihood: float = 0.0
) -> Totals:
    """Totals for given (components, records) responsibilities, without the block's weights."""
    if block.weights is not None:
        responsibilities = responsibilities * block.weights
    statistics = model.family.statistics(model.components, block, responsibilities)
    return Totals(responsibilities.sum(axis=1), log_likelihood, statistics)


def total(parts: Iterable[Totals]) -> Totals:
    return reduce(add, parts)


def over(source: Source) -> EStep:
    """The E-step over a source of prepared blocks."""
    return lambda model: total(source.map(lambda block: expect(model, block)))
