"""Starts for a wide table whose releases say too little: many small groups, which are then merged.

Among very many columns, the noise on a score is larger than what one optimum gains on another. So
nothing is compared here. One component finds the principal axes, k-means along them finds the
groups, and Ward's method joins those.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dmc_dask.coordinator.rounds import Rounds
from dmc_dask.families.kmeans import ward
from dmc_dask.families.posterior import one_hot
from dmc_dask.families.tabular.factors import Factors
from dmc_dask.families.tabular.parameters import TabularComponents
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.moves import divided, joined
from dmc_dask.mixture.noisy import NoisyTotals
from dmc_dask.mixture.selection import Candidate, Choice

# The exchanges that turn any axes into the principal ones, and those of round and of tied groups.
_STAGES = np.array([5, 4, 3])
_SORTING = 4  # exchanges after the merge
_FINER = 3  # groups for each cluster


@dataclass(frozen=True, eq=False)
class Groups:
    """fine: a component for each group."""

    fine: Model
    people: float
    seed: int

    @classmethod
    def of(cls, rounds: Rounds, whole: Model, k: int) -> Groups:
        """For up to k clusters, from at most three quarters of the exchanges that are left."""
        roster, seed = rounds.sums.roster, rounds.settings.seed
        ends = np.rint(_STAGES.cumsum() * min(0.75 * rounds.left / _STAGES.sum(), 1)).astype(int)
        n_turns, n_round, n_tied = np.diff(ends, prepend=0)
        for _ in range(n_turns):
            whole = totals.step() if (totals := rounds.totals(whole)) else whole
        size = int(np.clip(roster.people // max(roster.min_records, 2), 1, _FINER * k))
        rng = generator(seed, "groups")
        fine = divided(whole, 0, size, roster.people, rng)
        for step in range(n_round + n_tied):
            if totals := rounds.totals(_alike(fine, tied=step >= n_round)):
                fine = _along_axes(totals, roster.min_records / 2)
            # The broadest group may hold two clusters, and takes the place of any that is lost.
            if step < n_round and fine.n_components < size:
                spreads = np.linalg.eigvalsh(_factors(fine).inner)[:, -1]
                fine = divided(fine, int((fine.weights * spreads).argmax()), 2, roster.people, rng)
        return cls(fine, roster.people, seed)

    def merged(self, k: int) -> Model:
        return joined(self.fine, self._clusters(k), self.people, generator(self.seed, "joined", k))

    def choice(self, allowed: range, most: int) -> Choice | None:
        """By the likelihood along the axes, with tied covariances and each group in one cluster."""
        weights, places, candidates = self.fine.weights, self._places, {}
        for k in (k for k in allowed if k <= min(most, len(weights))):
            members = one_hot(clusters := self._clusters(k), k) * weights
            shares = members.sum(axis=1)
            apart = places - (members @ places / shares[:, None])[clusters]
            within = _pooled(self.fine) + (apart.T * weights) @ apart
            score = shares @ np.log(shares) - np.linalg.slogdet(within)[1] / 2
            merit = float(score - _alike(model := self.merged(k), tied=True).discount)
            candidates[k] = Candidate(model, merit, k * (len(within) + 1))
        return Choice(candidates, self.people, allowed) if candidates else None

    def _clusters(self, k: int) -> np.ndarray:
        """A direction in which the people of a group vary much counts for little."""
        places = np.linalg.solve(np.linalg.cholesky(_pooled(self.fine)), self._places.T).T
        return ward(((places[:, None] - places) ** 2).sum(axis=2), self.fine.weights, k)

    @cached_property
    def _places(self) -> np.ndarray:
        factors = _factors(self.fine)
        return np.asarray(factors.base.filled[0] @ factors.loadings)


def sorted_out(rounds: Rounds, model: Model) -> Model:
    """After some steps along the axes, in which a merged group's strays find their own cluster."""
    for _ in range(int(min(_SORTING, rounds.left // 2))):
        if totals := rounds.totals(model):
            model = _along_axes(totals, rounds.sums.roster.min_records)
    return model


def _factors(model: Model) -> Factors:
    assert isinstance(model.components, TabularComponents) and model.components.factors
    return model.components.factors


def _pooled(model: Model) -> np.ndarray:
    """The covariance along the axes, within the components."""
    return np.tensordot(model.weights, _factors(model).inner, 1)


def _alike(model: Model, tied: bool) -> Model:
    """With one covariance for all, which is round unless `tied`."""
    shared, own = _pooled(model), model.components
    assert isinstance(own, TabularComponents)
    shared = shared if tied else np.eye(len(shared)) * shared.diagonal().mean()
    return replace(model, components=replace(own, inner=np.tile(shared, (len(own), 1, 1))))


def _along_axes(totals: NoisyTotals, least: float) -> Model:
    """A step that keeps the axes and stays on them. Across them, a small group shows only noise."""
    family = totals.model.family
    held = replace(totals.model, family=family.for_moves(totals.model.components))
    model = replace(totals, model=held).step(1.0, least)
    own, factors = model.components, _factors(model)
    assert isinstance(own, TabularComponents)
    means, variances = factors.base.filled
    centre, patterns = model.weights @ means, factors.axes.T * factors.base.roots[0]
    means = centre + (means - centre) @ factors.loadings @ patterns
    return replace(model, family=family, components=own.with_numbers(means, variances))
