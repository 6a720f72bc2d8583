"""Clusters of several components, for shapes that one component cannot follow.

A *fine* model has many more components than there are clusters. They form a graph, whose edges say
how much two overlap, and a cluster is a part that overlaps little with the rest: a normalised cut
(Shi and Malik, 2000). All of it is worked out from the fine model's own virtual records, so it asks
nothing of the real ones.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.gaussian.parameters import diagonal, squares
from dmc_dask.families.kmeans import kmeans
from dmc_dask.families.posterior import one_hot, posterior
from dmc_dask.families.tabular.parameters import TabularComponents
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.selection import Choice
from dmc_dask.records.blocks import BLOCK_CELLS, Block

Compound = bool | Literal["auto"]

MOST_COMPONENTS = 80
_RECORDS_EACH = 28  # Fewer would fit a component's shape to chance.
_FEWEST = 3  # records in a cluster
_MOST_COLUMNS = 10  # In more, no affordable number of components traces a shape.
_PLANE = 3  # columns in which a curve or surface is likelier than clusters within clusters
_DRAWS = 4000
_TEMPERATURE = 1.5  # Fitted components are a little too narrow, which makes false gaps in a curve.
_TOLL = 1e-5  # added to every cut, so that a few stray records are no cluster for free
_MISFIT = 1.6  # times p / n, which is what chance and the sites' noise give p further parameters
# The share of one-component clusters' cut that a compound cut must stay under, for each dimension
# after the second. Components overlap less than their records do, and ever more so in more of them.
_CLEANER = 0.6
_SEAMLESS = 0.025  # for each column after the first: the leak of the best cut through one mass
_TIGHT = 0.001  # a leak that is as good as none
# The rises in the leak that confirm a number of clusters, where one component fits each and where
# it does not, and the rise that overrules it.
_CONFIRMS, _OVERRULES = (1.5, 1.8), 2.5


def check_compound(compound: object) -> None:
    if not (isinstance(compound, bool) or (isinstance(compound, str) and compound == "auto")):
        raise DmcError(f'compound must be True, False or "auto"; got {compound!r}.')


def fine_size(base: Model, k: int, n_records: float, compound: Compound) -> int:
    """The components of a fine model for k clusters; 0 if there is to be none."""
    size = int(min(max(MOST_COMPONENTS, 2 * k), n_records // _RECORDS_EACH))
    if compound == "auto":
        own, d = base.components, len(base.schema.columns)
        plain = isinstance(own, TabularComponents) and len(own.code.continuous) == d
        return size * (plain and d <= _MOST_COLUMNS and size >= 2 * k and k <= MOST_COMPONENTS // 2)
    return size * (compound and size > k)


@dataclass(frozen=True, eq=False)
class Graph:
    """Of a fine model that was fitted to n_records."""

    fine: Model
    n_records: float
    _parts: dict[int, np.ndarray] = field(default_factory=dict)

    def is_irregular(self, simple: Model) -> bool:
        """Whether the fine model fits better than one component for each cluster can by chance."""
        gain = self._scored[1].mean() - simple.log_likelihood(self._drawn).mean()
        extra = max(self.fine.n_parameters - simple.n_parameters, 1)
        return bool(gain > _MISFIT * extra / self.n_records)

    def model(self, k: int) -> Model:
        return self.fine.grouped(self.parts(k))

    def better(self, simple: Model) -> bool:
        """Whether compound clusters should replace the simple model's."""
        k = simple.n_components
        if not (1 < k < self.fine.n_components and self.is_irregular(simple)):
            return False
        if self.model(k).cluster_weights.min() * self.n_records < _FEWEST:
            return False
        ours = (one_hot(self.parts(k), k) @ self._memberships).argmax(axis=0)
        allowed = _caution(self._dimension) * self._cut(simple.labels(self._drawn))
        if len(self.fine.schema.columns) > _PLANE:
            # There a sparse tail comes off with hardly any leak, and says little about the records.
            allowed *= min(_entropy(self.model(k)) / _entropy(simple), 1)
        return self._cut(ours) < allowed

    def count(self, simple: Model, allowed: range) -> int:
        """The number of clusters: the simple model's, unless the graph clearly has fewer parts."""
        own, m = simple.n_components, self.fine.n_components
        counts = [k for k in allowed if 1 < k <= min(own, m // 2)]
        if not counts:
            return own
        # With one cluster too many, some cut must pass through a cluster, and leaks far more.
        gaps = {k: (self._leak(k + 1) + _TIGHT) / (self._leak(k) + _TIGHT) for k in counts}
        if gaps.get(own, 0) > _CONFIRMS[self.is_irregular(simple)]:
            return own
        best = max(gaps, key=gaps.__getitem__)
        d = len(self.fine.schema.columns)
        seamless = _SEAMLESS * max(d - 1, 1)
        # In many columns, the valleys that are left within the parts may well be between clusters.
        whole = d <= _PLANE or self._leak(best + 1) > seamless
        if whole and gaps[best] * _caution(d) / _CLEANER > _OVERRULES:
            return best
        # Components that only trace one irregular mass have no valley anywhere between them.
        return 1 if 1 in allowed and self._leak(2) > seamless and self.is_irregular(simple) else own

    def parts(self, k: int) -> np.ndarray:
        """Each component's cluster, from the better of a greedy and a spectral cut."""
        if k not in self._parts:
            points = self._spectrum[:, -k:]
            points = points / (np.linalg.norm(points, axis=1, keepdims=True) + 1e-300)
            degrees, rng = self._overlaps.sum(axis=1), generator(0, "parts", k)
            tried = [kmeans(points - points.mean(axis=0), degrees, k, rng) for _ in range(3)]
            tried.append(self._merges[min(k, self.fine.n_components)])
            self._parts[k] = min(tried, key=lambda own: (-own.max(), self._leaks(own).sum()))
        return self._parts[k]

    @property
    def _dimension(self) -> float:
        """The directions in which a component extends: fewer than the columns, if correlated."""
        assert isinstance(self.fine.components, TabularComponents)
        covariances = self.fine.components.gaussian.filled[1]
        correlations = covariances / squares(np.sqrt(diagonal(covariances)), True)
        sizes = len(correlations[0]) ** 2 / (correlations**2).sum(axis=(1, 2))
        return float(self.fine.weights @ sizes)

    def _leak(self, k: int) -> float:
        return float(self._leaks(self.parts(k)).max())

    def _leaks(self, parts: np.ndarray) -> np.ndarray:
        """The share of each part's overlaps that is with other parts."""
        members = one_hot(parts, parts.max() + 1)
        return _leaks(members @ self._overlaps @ members.T)

    def _cut(self, labels: np.ndarray) -> float:
        """The summed leaks of any labels of the virtual records, which are joined by components."""
        labels = np.unique(labels, return_inverse=True)[1]
        shared = (one_hot(labels, labels.max() + 1) * self._weights) @ self._memberships.T
        return float(_leaks((shared / (shared.sum(axis=0) + 1e-300)) @ shared.T).sum())

    @cached_property
    def _drawn(self) -> Block:
        n = int(np.clip(BLOCK_CELLS // len(self.fine.schema.columns), 400, _DRAWS))
        return self.fine.draw(n, generator(0, "graph"))[0]

    @cached_property
    def _scored(self) -> tuple[np.ndarray, np.ndarray]:
        scores = self.fine.family.log_density(self.fine.components, self._drawn)
        tempered = scores / _TEMPERATURE
        posterior(tempered, self.fine.log_weights / _TEMPERATURE)
        return tempered, posterior(scores, self.fine.log_weights)

    @property
    def _memberships(self) -> np.ndarray:
        return self._scored[0]

    @cached_property
    def _weights(self) -> np.ndarray:
        """By the root of the density, so that a thin haze of noise joins no clusters."""
        peaks = self.fine.family.peaks(self.fine.components[:1], self._drawn)[0]
        logs = (self._scored[1] - peaks) / max(len(self.fine.schema.columns), 2)
        weights = np.exp(logs - logs.max())
        return np.asarray(weights / weights.sum())

    @cached_property
    def _overlaps(self) -> np.ndarray:
        return np.asarray((self._memberships * self._weights) @ self._memberships.T + 1e-300)

    @cached_property
    def _spectrum(self) -> np.ndarray:
        roots = np.sqrt(self._overlaps.sum(axis=1) + _TOLL)
        return np.linalg.eigh(self._overlaps / np.outer(roots, roots))[1]

    @cached_property
    def _merges(self) -> dict[int, np.ndarray]:
        """The parts at each count, as the two that leak most into each other are merged in turn."""
        overlaps, parts = self._overlaps.copy(), np.arange(self.fine.n_components)
        merges = {len(parts): parts.copy()}
        for count in range(len(parts) - 1, 0, -1):
            volumes = overlaps.sum(axis=1, keepdims=True)
            between = overlaps * (1 - np.eye(count + 1)) + 1e-300
            # A part pays its toll to its nearest neighbour.
            leaks = (between + _TOLL * between / between.max(axis=1, keepdims=True)) / volumes
            kept, gone = sorted(divmod(int(np.triu(leaks + leaks.T, 1).argmax()), count + 1))
            overlaps[kept] += overlaps[gone]
            overlaps[:, kept] += overlaps[:, gone]
            overlaps = np.delete(np.delete(overlaps, gone, axis=0), gone, axis=1)
            merges[count] = parts = np.where(parts == gone, kept, parts - (parts > gone))
        return merges


def shaped(simple: Model, graph: Graph | None, compound: Compound, choice: Choice | None) -> Model:
    """The model to keep. choice: how the number of the simple model's clusters was chosen."""
    k, rival = simple.n_components, simple
    if graph is None or graph.fine.n_components <= k:
        return simple
    if choice and (k := graph.count(simple, choice.allowed)) != simple.n_components:
        if k not in choice.candidates:
            return graph.model(k)
        rival = choice.candidates[k].model
    return graph.model(k) if compound is True or graph.better(rival) else rival


def _caution(dimension: float) -> float:
    return float(_CLEANER ** max(dimension - 2, 1))


def _entropy(model: Model) -> float:
    return float(-model.cluster_weights @ np.log(model.cluster_weights))


def _leaks(overlaps: np.ndarray) -> np.ndarray:
    volumes = overlaps.sum(axis=1)
    return np.asarray((volumes - overlaps.diagonal() + _TOLL) / (volumes + 1e-300))
