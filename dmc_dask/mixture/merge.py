"""Merging released components without sampling.

EM runs on the mean model's components as if each were one record, whose log density is its
expected log density. That maximises a lower bound on the refit's objective at a tiny part of
its cost, so many optima can be tried.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dmc_dask.families.kmeans import ward
from dmc_dask.families.posterior import one_hot, posterior
from dmc_dask.kernels.draws import in_proportion
from dmc_dask.mixture.em import Fit, Totals, m_step, run_em, tally
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.starts import best
from dmc_dask.records.blocks import Block

_MOVES = 4
_FOLDS = 11


@dataclass(frozen=True, eq=False)
class SigmaPoints:
    """The components of `source`, each as `size` consecutive records that go together."""

    source: Model
    records: Block
    size: int

    @classmethod
    def of(cls, source: Model, rng: np.random.Generator, n_records: float = 1.0) -> SigmaPoints:
        """The records' weights sum to n_records, which matters to families with a prior."""
        records, size = source.family.representatives(source.components, source.schema, rng)
        return cls(
            source, records.reweighted(np.repeat(source.weights * n_records / size, size)), size
        )

    @cached_property
    def weights(self) -> np.ndarray:
        return self.records.record_weights().reshape(-1, self.size).sum(axis=1)

    def scores(self, model: Model) -> np.ndarray:
        """(model's components, released components) expected log densities."""
        scores = model.family.log_density(model.components, self.records)
        return scores.reshape(len(scores), -1, self.size) @ np.full(self.size, 1 / self.size)

    def totals(
        self, model: Model, responsibilities: np.ndarray, log_likelihood: float = 0.0
    ) -> Totals:
        return tally(
            model, self.records, responsibilities.repeat(self.size, axis=1), log_likelihood
        )

    def e_step(self, model: Model) -> Totals:
        responsibilities = self.scores(model)
        log_likelihood = posterior(responsibilities, model.log_weights) @ self.weights
        return self.totals(model, responsibilities, log_likelihood)

    def held_out_score(self, model: Model) -> float:
        """The mean log-likelihood of each released component under a model estimated without it."""
        responsibilities, n = self.scores(model), len(self.weights)
        posterior(responsibilities, model.log_weights)
        scores, n_folds = np.empty(n), min(n, _FOLDS)
        for fold in range(n_folds):
            held = np.arange(n) % n_folds == fold
            without = m_step(model, self.totals(model, responsibilities * ~held))
            scores[held] = posterior(self.scores(without), without.log_weights)[held]
        return float(np.average(scores, weights=self.weights))

    @cached_property
    def distances(self) -> np.ndarray:
        """The smaller divergence, so that a tight component is near a broad one that covers it."""
        smaller = np.minimum(self.divergences, self.divergences.T)
        return self.source.family.remoteness(self.source.components, smaller)

    @cached_property
    def divergences(self) -> np.ndarray:
        """[i, j] is the KL divergence of component i from component j."""
        scores = self.scores(self.source)
        return np.maximum(scores.diagonal()[:, None] - scores.T, 0)


def thinned(mean_model: Model, most: int, rng: np.random.Generator) -> Model:
    """At most `most` components that stand for the mean model; none that is heavy is lost."""
    if mean_model.n_components <= most:
        return mean_model
    chosen, hits = np.unique(in_proportion(mean_model.weights, most, rng), return_counts=True)
    return replace(mean_model[chosen], weights=hits / most)


def merge(points: SigmaPoints, base: Model, k: int, rng: np.random.Generator, by_ward: bool) -> Fit:
    """One local search for the k components closest to the released components."""
    groups = ward(points.distances, points.weights, k) if by_ward else _seeded(points, k, rng)
    fit = _settle(points, base, groups)
    for _ in range(_MOVES if 1 < k < len(groups) else 0):
        fit = best([fit, _settle(points, base, _relocate(points, fit.model, k, rng))])
    return fit


def _settle(points: SigmaPoints, base: Model, groups: np.ndarray) -> Fit:
    """EM from a grouping of the released components."""
    groups = np.unique(groups, return_inverse=True)[1]
    responsibilities = one_hot(groups, groups.max() + 1)
    model = base[np.zeros(len(responsibilities), np.intp)]
    if base.family == points.source.family:
        # Begin at each group's heaviest member: a family with hidden states needs a good start.
        heaviest = points.source.components[(responsibilities * points.weights).argmax(axis=1)]
        model = replace(model, components=heaviest.sharing(base.components))
    model = m_step(model, points.totals(model, responsibilities))
    return run_em(model, points.e_step, max_iter=10, tol=1e-3)


def _seeded(points: SigmaPoints, k: int, rng: np.random.Generator) -> np.ndarray:
    """k-means++ over the components, with the divergence as the squared distance."""
    distances = points.distances
    seeds, nearest = list[int](), np.ones(len(distances))
    while len(seeds) < k and nearest.any():
        seeds.append(_pick(points.weights * nearest, rng))
        nearest = distances[:, seeds].min(axis=1)
    return distances[:, seeds].argmin(axis=1)


def _relocate(points: SigmaPoints, model: Model, k: int, rng: np.random.Generator) -> np.ndarray:
    """A grouping that gives up a cheap component and splits one that fits badly."""
    scores = points.scores(model) + model.log_weights[:, None]
    groups = scores.argmax(axis=0)
    if model.n_components == k:
        second, first = np.sort(scores, axis=0)[-2:]
        losses = np.bincount(groups, points.weights * (first - second), k)
        scores[np.argsort(losses)[min(rng.geometric(0.4), k) - 1]] = -np.inf
        groups = scores.argmax(axis=0)
    distances = points.distances
    together = (groups[:, None] == groups) * distances * np.outer(points.weights, points.weights)
    together /= np.bincount(groups, points.weights)[groups]
    if together.any():
        a, b = divmod(_pick(together.ravel(), rng), len(groups))
        groups[(groups == groups[a]) & (distances[a] < distances[b])] = k
    return groups


def _pick(weights: np.ndarray, rng: np.random.Generator) -> int:
    return int(rng.choice(len(weights), p=weights / weights.sum()))
