"""How finely a group may be described before its members can be told from other people.

A fit of p parameters to n people, released with s standard errors of noise, raises a member's
log-likelihood by d deviations, where d^2 = p / (n (1 + s^2)). The best test of membership then has
an AUC of Phi(d / sqrt(2)). So `max_auc` bounds d^2, which is called the *leak* here.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist

import numpy as np

from dmc_dask.families import Family, one_hot
from dmc_dask.mixture.model import Model
from dmc_dask.records.blocks import Block, Table

LASTING = 0.55  # the variance of the lasting weights; the heaviest person then weighs 2.2
_FRESH = 0.75  # the least s^2 from virtual records, which hide the records that change group
_FEWEST_DRAWS = 2  # one virtual record would show no spread
_CELLS_EACH = 2  # virtual cells for each parameter; with one, a covariance would be singular
_DOCUMENTS = 20  # in a smaller group hardly any term stands out from the noise
_STEPS_WITH_GAPS = 10  # missing cells enter a fit at their expectations, which settle slowly
_SIZES = np.unique(np.geomspace(1, 1e9, 1000).round())  # exact up to 50, and then to 2%


def exact_aucs(model: Model, people: float, most: float = 1.0) -> tuple[float, float]:
    """For a fit without noise, as pooling gives: over all the people, and in the worst component.

    most: what the way in which the model was made allows for anyone.
    """
    k, count = model.n_components, model.family.n_parameters
    whole = count(model.components)
    own = count(model.components[np.tile(np.arange(k), 2)]) - whole  # the rest are shared
    leaks = ((own / k + 1) / np.maximum(model.weights, 1e-9) + whole - own) / max(people, 1)
    aucs = np.minimum([NormalDist().cdf(np.sqrt(leak / 2)) for leak in leaks], most)
    return float(model.weights @ aucs), float(aucs.max())


@dataclass(frozen=True, eq=False)
class Ladder:
    """A family and its ever more constrained variants, the *rungs*.

    cells: how many values a record has, on average.
    """

    base: Model
    cells: float
    leak: float

    @cached_property
    def rungs(self) -> list[Family]:
        rungs = [self.base.family]
        while (lower := rungs[-1].constrained()) != rungs[-1]:
            rungs.append(lower)
        return rungs

    @cached_property
    def _counts(self) -> np.ndarray:
        """Each rung's parameters for one component and for two."""
        both = [self.base.components[[0] * k] for k in (1, 2)]
        return np.array([[rung.n_parameters(some) for some in both] for rung in self.rungs])

    def parameters(self, shares: np.ndarray) -> np.ndarray:
        """(rungs, groups): a group's own, its weight, and its share of those that all have."""
        one, two = self._counts.T[:, :, None]
        return two - one + 1 + (2 * one - two) * shares

    def draws(self, sizes: np.ndarray, k: int | None = None) -> np.ndarray:
        """(rungs, groups): how many virtual records may stand for a group; 0 if too few to fit.

        The fit to n / s^2 of them has s standard errors of noise, beside the lasting weights.
        k: take each size for that of k equal groups, and not for one group of a site.
        """
        if self.base.family.has_terms(self.base.components):  # Their noise is sized term by term.
            return np.atleast_2d(sizes * (sizes * min(self.leak, 1) >= _DOCUMENTS * 0.18))
        sizes = np.maximum(sizes, 1e-9)
        parameters = self.parameters(
            sizes / sizes.sum() if k is None else np.full(len(sizes), 1 / k)
        )
        draws = np.floor(
            sizes / np.maximum(parameters / (sizes * self.leak) - 1 - LASTING, _FRESH) + 1e-6
        )
        needed = _CELLS_EACH * (parameters / self.cells + _FEWEST_DRAWS)
        needed[-1] = _FEWEST_DRAWS
        # The search for outliers fits half of the real records, so those must suffice too.
        return np.where(np.minimum(draws, sizes / 2) >= needed, draws, 0)

    def smallest(self, k: int, rung: int) -> int:
        """The least size at which k equal groups can each be described by a rung."""
        allowed = self.draws(_SIZES, k)[rung] > 0
        return int(_SIZES[allowed.argmax() if allowed.any() else -1])

    def fit(self, block: Block, groups: np.ndarray, rungs: np.ndarray) -> Model:
        """Group j's component under rung rungs[j], from nothing but these records and the base."""
        family, k = self.base.family, len(rungs)
        responsibilities = one_hot(groups, k) * block.record_weights()
        counts, parts = np.maximum(responsibilities.sum(axis=1), 1e-9), []
        complete = not isinstance(block, Table) or block.complete
        for index in np.unique(rungs):
            rung = self.rungs[index]
            base = rung.adopt(self.base.components)
            if rung.closed_form:
                # Start at a member of each, since sums taken from afar would lose their digits.
                fitted, first = base[np.zeros(k, np.intp)], responsibilities.argmax(axis=1)
                statistics = rung.statistics(fitted, block[first], np.eye(k))
                fitted = rung.maximise(fitted, np.ones(k), statistics) if complete else fitted
            else:  # Hidden states and bounded influence need a start near the group.
                fitted = rung.start_groups(base, block, groups, k)
            for _ in range(1 if complete else _STEPS_WITH_GAPS):
                statistics = rung.statistics(fitted, block, responsibilities)
                fitted = rung.maximise(fitted, counts, statistics)
            parts.append(family.adopt(fitted[rungs == index]))
        joined = parts[0].pool(parts, [1] + [0] * (len(parts) - 1))
        order = np.argsort(np.argsort(rungs, kind="stable"))
        return replace(self.base, weights=counts / counts.sum(), components=joined[order])
