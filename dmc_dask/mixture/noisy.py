"""EM steps from statistics that carry noise, and further steps without further statistics."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from dmc_dask.families.arrays import Statistics
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.em import Totals, tally
from dmc_dask.mixture.merge import SigmaPoints
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.terms import denoised
from dmc_dask.records.blocks import BLOCK_CELLS, Block

_TRACE = 1e-6  # of a person: a component with less is empty
_OVERSHOOT, _SHORTENINGS = 3.0, 8
_DRAWS, _FEWEST_DRAWS = 10, 2000  # for a rehearsal: for each parameter, and in all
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
class _Expected:
    """What a model expects of records."""

    model: Model

    @cached_property
    def width(self) -> float:
        return parameters_per_column(self.model)

    @cached_property
    def points(self) -> SigmaPoints:
        return SigmaPoints.of(self.model, generator(0, "expected"))

    @cached_property
    def scores(self) -> np.ndarray:
        return self.points.scores(self.model).diagonal()

    @cached_property
    def statistics(self) -> Statistics:
        """Of one record from each component."""
        return self.points.totals(self.model, np.diag(1 / self.model.weights)).statistics


@dataclass(frozen=True, eq=False)
class NoisyTotals:
    """What is known of some records under `model`.

    sizes: how many of the people each component has. totals: in which far ones count for less.
    variance: of the noise on each component, in records. tally_variance: on a tally, in holders.
    expected: what the model expects, which rehearsed totals share with the real ones.
    responsibilities: of the virtual records, in rehearsed totals.
    """

    model: Model
    people: float
    sizes: np.ndarray
    totals: Totals
    variance: float = 0.0
    tally_variance: float = 0.0
    expected: _Expected | None = None
    responsibilities: np.ndarray | None = None

    @cached_property
    def _own(self) -> _Expected:
        return self.expected or _Expected(self.model)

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

        For part of a step, the statistics are mixed with those that the model expects, which leaves
        EM's fixed points where they are. Noise would throw a small component about, so that takes
        a shorter step. Steps after the first are rehearsed on virtual records.
        """
        kept = self.kept(least)
        allowed = (each for each in self._rehearsed(length)[::-1] if each.kept(least)[kept].all())
        return next(allowed)._step(min(length, 1), kept)

    def expected_gain(self, length: float) -> float:
        """The divergence of such a step, which is about the least that it adds to the score."""
        if not self.can_rehearse:
            return np.inf
        moved = self._rehearsed(length)[-1]._moved
        return float(np.var(moved.posterior(self._drawn)[1] - self._before[1]) / 2)

    @property
    def can_rehearse(self) -> bool:
        """Virtual documents and wide rows seldom change component, and a sequence is slow in its
        hidden states. With more parameters than people, a rehearsal would chase the noise."""
        family, own = self.model.family, self.model.components
        if self.model.n_parameters > self.people:
            return False
        return not (family.sequential or family.has_terms(own) or family.is_wide(own))

    def _step(self, length: float, kept: np.ndarray) -> Model:
        lengths = length * self._damping
        moved = self._maximised(lengths, kept)
        if (self.variance or self.expected) and self.model.family.closed_form:
            # A divergence grows with the square of a step, until a variance nears zero.
            usual = self._divergences(self._maximised(self._damping / 2, kept), kept)
            for _ in range(_SHORTENINGS):
                allowed = _OVERSHOOT * usual * (2 * lengths / self._damping)[kept] ** 2 + 0.1
                if not (wild := ~(self._divergences(moved, kept) <= allowed)).any():
                    break
                lengths[np.flatnonzero(kept)[wild]] *= 0.7
                moved = self._maximised(lengths, kept)
        before = self.model.weights[kept]
        weights = np.maximum(self.sizes[kept], _TRACE) ** length * before ** (1 - length)
        return replace(moved, weights=weights / weights.sum())

    def _rehearsed(self, length: float) -> list[NoisyTotals]:
        """The totals before each step, if the records change components as virtual ones do.

        The sums stay about the first model's components. Unlike a longer step, this goes far only
        in the directions in which EM is slow.
        """
        ahead, n_steps = self._ahead, int(np.ceil(length))
        while self.can_rehearse and 1 + len(ahead) < n_steps:
            drawn, last = self._drawn, ahead[-1] if ahead else self
            before = self._before[0] if last.responsibilities is None else last.responsibilities
            after = last._moved.posterior(drawn)[0]
            # Hardly anyone changes component any more.
            if np.abs(after - before).sum() < 2 * max(len(drawn) / max(self.people, 1), 0.5):
                break
            change = tally(self.model, drawn, after) + self._before[2].scaled(-1.0)
            change = change.scaled(self.people / len(drawn))
            # Virtual records are no guide to a component that loses half of its real ones.
            if not (change.counts > -self._counts / 2).all():
                break
            sizes, totals = self.sizes + change.counts, self._possible(self.totals + change)
            ahead.append(
                replace(
                    self, sizes=sizes, totals=totals, expected=self._own, responsibilities=after
                )
            )
        return [self, *ahead][:n_steps]

    def _possible(self, rehearsed: Totals) -> Totals:
        """Virtual records may not take away all the holders of a rare level."""
        real, statistics = self.totals.statistics, rehearsed.statistics
        tallies = {
            name: np.maximum(getattr(statistics, name), getattr(real, name) / 8)
            for name in tally_units(self.model, real)
            if getattr(real, name).min() >= 0
        }
        return replace(rehearsed, statistics=replace(statistics, **tallies))

    @cached_property
    def _ahead(self) -> list[NoisyTotals]:
        """The steps that have been rehearsed so far."""
        return []

    @cached_property
    def _moved(self) -> Model:
        """After one step, with every component."""
        moved = self._maximised(self._damping, np.ones(len(self.sizes), bool))
        return replace(moved, weights=self._counts / self._counts.sum())

    @cached_property
    def _drawn(self) -> Block:
        """From the model after one step, whose records have the real ones' moments and levels."""
        most = BLOCK_CELLS // len(self.model.schema.columns) + 50
        size = min(max(_DRAWS * self.model.n_parameters, _FEWEST_DRAWS), most)
        return self._moved.draw(size, generator(0, "rehearsal"))[0]

    @cached_property
    def _before(self) -> tuple[np.ndarray, np.ndarray, Totals]:
        """The virtual records' responsibilities, log-likelihoods and totals under the model."""
        responsibilities, log_likelihoods = self.model.posterior(self._drawn)
        return responsibilities, log_likelihoods, tally(self.model, self._drawn, responsibilities)

    def _maximised(self, lengths: np.ndarray, kept: np.ndarray) -> Model:
        counts, statistics, model = self._counts, self._cleaned, self.model[kept]
        if model.family.shrinks:  # Mixed statistics would be shrunk twice, or not at all.
            moved = model.family.maximise(model.components, counts[kept], statistics[kept])
            return replace(
                model, components=model.family.toward(model.components, moved, lengths[kept])
            )
        if (lengths != 1).any():
            expected = self._own.statistics.scaled((1 - lengths) * counts)
            statistics = statistics.scaled(lengths) + expected
        components = model.family.maximise(model.components, counts[kept], statistics[kept])
        return replace(model, components=components)

    def _divergences(self, moved: Model, kept: np.ndarray) -> np.ndarray:
        """Of each kept component from where it was."""
        return np.abs(self._own.scores[kept] - self._own.points.scores(moved)[:, kept].diagonal())

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.maximum(self.totals.counts, _TRACE)

    @cached_property
    def _damping(self) -> np.ndarray:
        # The noise on a whitened covariance has eigenvalues of up to this many records.
        worst = np.sqrt(8 * self.variance * self._own.width)
        return np.asarray(self._counts / (self._counts + worst))

    @cached_property
    def _cleaned(self) -> Statistics:
        """With tallies that are possible, and without those that are most likely noise alone."""
        family, statistics, cleaned = self.model.family, self.totals.statistics, {}
        if not self.tally_variance:
            return statistics
        sparse = {field.name for field in fields(statistics) if field.metadata["sparse"]}
        for name, unit in tally_units(self.model, statistics).items():
            array, error = getattr(statistics, name), unit * np.sqrt(self.tally_variance)
            if family.has_terms(self.model.components):
                cleaned[name] = denoised(array, error)
            elif name in sparse:
                held = array.sum(axis=0) > 5 * error * np.sqrt(len(array))
                cleaned[name] = np.maximum(array, 0) * held
            elif family.shrinks or getattr(self._own.statistics, name).min(initial=0) >= 0:
                # To rule out an event that does occur costs far more than to allow one.
                cleaned[name] = np.where(array > error, array, error / 5)
        return replace(statistics, **cleaned)
