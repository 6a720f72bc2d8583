"""EM steps from statistics that carry noise, and steps longer than EM's own."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from dmc_dask.families.arrays import Statistics
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.em import Totals
from dmc_dask.mixture.merge import SigmaPoints
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.terms import denoised

_TRACE = 1e-6  # of a person: a component with less is empty
_OVERSHOOT, _SHORTENINGS = 3.0, 8
_TERM = 0.125  # a term's usual cell in a document of length 1, which has some 64 terms


def parameters_per_column(model: Model) -> float:
    """Of one component. A covariance holds a record once in each of its rows."""
    if model.family.sequential:  # Its parameters belong to many states, and a step is in one.
        return 1.0
    n_parameters = model.family.n_parameters(model.components[:1])
    if model.family.shrinks:  # Its statistics are those of the unshrunk model.
        n_parameters = sum(u.size for u in model.family.units(model.components[:1]).values()) // 2
    return n_parameters / max(len(model.schema.numeric) + len(model.schema.slots), 1)


def tally_units(model: Model, statistics: Statistics) -> dict[str, float]:
    """The statistics that count events, and what one holder adds to each."""
    if model.family.has_terms(model.components):
        return {name: _TERM for name, _ in statistics.items()}
    measured = model.family.units(model.components)
    return {name: 1.0 for name, a in statistics.items() if a.size and name not in measured}


@dataclass(frozen=True, eq=False)
class NoisyTotals:
    """What is known of some records under `model`.

    sizes: how many of the people each component has. totals: in which far ones count for less.
    variance: of the noise on each component, in records. tally_variance: on a tally, in holders.
    """

    model: Model
    people: float
    sizes: np.ndarray
    totals: Totals
    variance: float = 0.0
    tally_variance: float = 0.0

    @property
    def score(self) -> float:
        """The mean log-likelihood."""
        return self.totals.log_likelihood / max(self.people, 1e-9)

    def kept(self, least: float) -> np.ndarray:
        """Which components have `least` people, not all of them far out. The largest stays."""
        kept = (self.sizes >= least) & (self._counts > least / 4) & (self.sizes > _TRACE)
        kept[self.sizes.argmax()] = True
        return kept

    def step(self, length: float = 1.0, least: float = 0.0) -> Model:
        """The model `length` EM steps along, without the components of under `least` people.

        The statistics are mixed with those that the model expects, which leaves EM's fixed points
        where they are. Noise would throw a small component about, so that takes a shorter step.
        """
        kept = self.kept(least)
        lengths = np.full(len(kept), length) * self._damping
        moved = self._maximised(lengths, kept)
        if (length > 1 or self.variance) and self.model.family.closed_form:
            # A divergence grows with the square of a step, until a variance nears zero.
            usual = self._divergences(self._maximised(self._damping / 2, kept), kept)
            for _ in range(_SHORTENINGS):
                allowed = _OVERSHOOT * usual * (2 * lengths / self._damping)[kept] ** 2 + 0.1
                if not (wild := ~(self._divergences(moved, kept) <= allowed)).any():
                    break
                lengths[np.flatnonzero(kept)[wild]] *= 0.7
                moved = self._maximised(lengths, kept)
        before = self.model.weights[kept]
        growth = np.maximum(self.sizes[kept], _TRACE) / self.sizes[kept].sum() / before
        weights = before * growth * np.clip(growth ** (length - 1), 0.5, 2)
        return replace(moved, weights=weights / weights.sum())

    @cached_property
    def expected_gain(self) -> float:
        """About the least that one EM step adds to the score; infinite without a closed form."""
        if not self.model.family.closed_form:
            return np.inf
        kept, shares = (
            np.ones(len(self.sizes), bool),
            np.fmax(self.sizes / self.sizes.sum(), _TRACE),
        )
        divergences = self._divergences(self._maximised(self._damping, kept), kept)
        return float(shares @ (divergences + np.log(shares / self.model.weights)))

    def _maximised(self, lengths: np.ndarray, kept: np.ndarray) -> Model:
        counts, statistics, model = self._counts, self._cleaned, self.model[kept]
        if model.family.shrinks:  # Mixed statistics would be shrunk twice, or not at all.
            moved = model.family.maximise(model.components, counts[kept], statistics[kept])
            return replace(
                model, components=model.family.toward(model.components, moved, lengths[kept])
            )
        if (lengths != 1).any():
            mixed = statistics.scaled(lengths) + self._expected.scaled((1 - lengths) * counts)
            positive = {
                name: np.maximum(getattr(mixed, name), getattr(statistics, name) / 8)
                for name in tally_units(self.model, statistics)
                if getattr(statistics, name).min(initial=0) >= 0
            }
            statistics = replace(mixed, **positive)
        components = model.family.maximise(model.components, counts[kept], statistics[kept])
        return replace(model, components=components)

    def _divergences(self, moved: Model, kept: np.ndarray) -> np.ndarray:
        """Of each kept component from where it was."""
        return np.abs(self._own_scores[kept] - self._points.scores(moved)[:, kept].diagonal())

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.maximum(self.totals.counts, _TRACE)

    @cached_property
    def _damping(self) -> np.ndarray:
        # The noise on a whitened covariance has eigenvalues of up to this many records.
        worst = np.sqrt(8 * self.variance * parameters_per_column(self.model))
        return np.asarray(self._counts / (self._counts + worst))

    @cached_property
    def _points(self) -> SigmaPoints:
        return SigmaPoints.of(self.model, generator(0, "expected"))

    @cached_property
    def _own_scores(self) -> np.ndarray:
        return self._points.scores(self.model).diagonal()

    @cached_property
    def _expected(self) -> Statistics:
        """Of one record from each component."""
        return self._points.totals(self.model, np.diag(1 / self.model.weights)).statistics

    @cached_property
    def _cleaned(self) -> Statistics:
        """With tallies that are possible, and without those that are most likely noise alone."""
        statistics, cleaned = self.totals.statistics, {}
        if not self.tally_variance:
            return statistics
        sparse = {field.name for field in fields(statistics) if field.metadata["sparse"]}
        for name, unit in tally_units(self.model, statistics).items():
            array, error = getattr(statistics, name), unit * np.sqrt(self.tally_variance)
            if self.model.family.has_terms(self.model.components):
                cleaned[name] = denoised(array, error)
            elif name in sparse:
                held = array.sum(axis=0) > 5 * error * np.sqrt(len(array))
                cleaned[name] = np.maximum(array, 0) * held
            elif self.model.family.shrinks or getattr(self._expected, name).min(initial=0) >= 0:
                # To rule out an event that does occur costs far more than to allow one.
                cleaned[name] = np.where(array > error, array, error / 5)
        return replace(statistics, **cleaned)
