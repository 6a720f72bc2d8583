"""A fitted mixture."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, singledispatch
from typing import Any, NamedTuple

import numpy as np

from dmc_dask.families.arrays import Components
from dmc_dask.families.base import Family, Trait
from dmc_dask.families.posterior import one_hot, posterior, winners
from dmc_dask.kernels.draws import categories
from dmc_dask.kernels.seeds import generator
from dmc_dask.kernels.threads import allowed_threads
from dmc_dask.records.blocks import BLOCK_CELLS, Block
from dmc_dask.records.convert import as_block
from dmc_dask.records.reading import ModelReading
from dmc_dask.records.schema import Schema, union
from dmc_dask.records.source import Source

_USUAL_DRAWS = 200  # from each component; they give its log density's deviation to about a tenth


class Assessment(NamedTuple):
    """What a model says of some records. One that says nothing has the label -1.

    probabilities: (clusters, records).
    outlier_scores: by how many deviations a record is less likely than its component's own are;
    NaN for one that says nothing.
    """

    labels: np.ndarray
    probabilities: np.ndarray
    outlier_scores: np.ndarray

    @property
    def confidence(self) -> np.ndarray:
        return np.asarray(self.probabilities[self.labels, np.arange(len(self.labels))])


@singledispatch
def as_html(value: Any) -> str | None:
    """How a notebook shows a value. The estimators register the pages, which lie above us."""
    return None


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Weights and components over the columns of `schema`. Local, mean and global models alike.

    clusters: the cluster of each component, counted from 0. With None, each is its own cluster.
    Fitting works on components. Labels, and all else that users see, are by cluster.
    """

    family: Family
    schema: Schema
    weights: np.ndarray
    components: Components
    reading: ModelReading = field(default_factory=ModelReading)
    clusters: np.ndarray | None = None

    @classmethod
    def of_counts(
        cls, family: Family, schema: Schema, counts: np.ndarray, components: Components
    ) -> Model:
        return cls(family, schema, counts / counts.sum(), components)

    def __repr__(self) -> str:
        return f"<Model: {self.n_components} x {self.family}, {len(self.schema.columns)} columns>"

    def _repr_html_(self) -> str | None:
        return as_html(self)

    def __getitem__(self, index: np.ndarray) -> Model:
        """The mixture of some of the components."""
        weights = self.weights[index]
        some = replace(self, weights=weights / weights.sum(), components=self.components[index])
        return some if self.clusters is None else some.grouped(self.clusters[index])

    def grouped(self, clusters: np.ndarray) -> Model:
        """With these clusters, numbered without gaps."""
        return replace(self, clusters=np.unique(clusters, return_inverse=True)[1])

    @property
    def n_components(self) -> int:
        return len(self.weights)

    @property
    def n_clusters(self) -> int:
        return int(self.cluster_of.max()) + 1

    @property
    def cluster_of(self) -> np.ndarray:
        """Each component's cluster."""
        return np.arange(self.n_components) if self.clusters is None else self.clusters

    @property
    def cluster_weights(self) -> np.ndarray:
        return self.by_cluster(self.weights)

    def by_cluster(self, by_component: np.ndarray) -> np.ndarray:
        """Summed along the first axis."""
        if self.clusters is None:
            return by_component
        return np.tensordot(one_hot(self.clusters, self.n_clusters), by_component, 1)

    @property
    def n_parameters(self) -> int:
        return self.family.n_parameters(self.components) + self.n_components - 1

    @cached_property
    def discount(self) -> float:
        return self.family.discount(self.components, self.weights)

    @cached_property
    def log_weights(self) -> np.ndarray:
        return np.log(self.weights)

    def conform(self, schema: Schema) -> Model:
        """The same model over a schema that holds all of our columns and levels."""
        return replace(self, schema=schema, components=self.components.conform(self.schema, schema))

    def size_order(self) -> np.ndarray:
        """The clusters, largest first."""
        return np.argsort(-self.cluster_weights, kind="stable")

    def largest_first(self) -> Model:
        if self.clusters is None:
            return self[self.size_order()]
        renamed = self.grouped(np.argsort(self.size_order())[self.clusters])
        return renamed[np.lexsort((-self.weights, renamed.cluster_of))]

    @cached_property
    def outline(self) -> Model:
        """One component for each cluster, with its means and spreads in the user's units."""
        family, components = self.family.in_units(self.components)
        model = replace(self, family=family, components=components, clusters=None)
        if self.clusters is None:
            return model
        points, m = family.representatives(components, self.schema, generator(0, "outline"))
        members = one_hot(self.clusters, self.n_clusters) * self.weights
        # Sums about a member lose no digits. The scale is that of many records, whatever the prior.
        model, members = model[members.argmax(axis=1)], 1e6 * members
        sums = family.statistics(model.components, points, members.repeat(m, axis=1) / m)
        merged = family.maximise(model.components, members.sum(axis=1), sums)
        return replace(model, weights=self.cluster_weights, components=merged)

    def profiles(self, top: int = 5) -> list[list[Trait]]:
        """What sets each cluster apart."""
        outline = self.outline
        return outline.family.profile(outline.components, outline.weights, self.schema, top)

    def describe(self) -> list[str]:
        """What was chosen from the data, in a few plain sentences."""
        lines = self.family.describe(self.components, self.schema)
        if self.n_components > self.n_clusters:
            lines.append(
                f"Some clusters are too irregular for one component, so the {self.n_clusters} "
                f"are made of {self.n_components}."
            )
        return lines

    def absent_columns(self) -> list[str]:
        """The columns that no component says anything about."""
        return self.components.absent_columns(self.schema)

    # On prepared blocks

    def prepare(self, block: Block) -> Block:
        """Real records as the family's methods take them."""
        return self.family.prepare(self.components, block.conform(self.schema))

    def posterior(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Probabilities, (components, records), and each record's log-likelihood."""
        shares = self.family.log_density(self.components, block)
        return shares, posterior(shares, self.log_weights)

    def log_likelihood(self, block: Block) -> np.ndarray:
        return np.concatenate([self.posterior(piece)[1] for piece in block.split()])

    def probabilities(self, block: Block) -> np.ndarray:
        """(clusters, records)"""
        return self.by_cluster(self.posterior(block)[0])

    def assign(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Each record's label and its probability; -1 and 0 where the record says nothing."""
        scores = self.family.log_density(self.components, block)
        labels, probabilities = self._assigned(block, scores)
        return labels, np.where(labels < 0, 0, probabilities[labels, np.arange(len(labels))])

    def assess(self, block: Block) -> Assessment:
        scores = self.family.log_density(self.components, block)
        nearest, each = self._labels(block, scores), np.arange(len(block))
        peaks = np.broadcast_to(self.family.peaks(self.components, block), scores.shape)
        usual, spread = self._usual[:, nearest]
        outlier_scores = (peaks[nearest, each] - scores[nearest, each] - usual) / spread
        labels, probabilities = self._assigned(block, scores)
        return Assessment(
            labels, probabilities * (labels >= 0), np.where(labels < 0, np.nan, outlier_scores)
        )

    def labels(self, block: Block) -> np.ndarray:
        scores = self.family.log_density(self.components, block)
        return (
            self._labels(block, scores)
            if self.clusters is None
            else self._assigned(block, scores)[0]
        )

    def _assigned(self, block: Block, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Labels and the clusters' probabilities. The scores are overwritten."""
        labels = self._labels(block, scores)
        posterior(scores, self.log_weights)
        if self.clusters is None:
            return labels, scores
        probabilities = self.by_cluster(scores)
        return np.where(labels < 0, -1, probabilities.argmax(axis=0)), probabilities

    @cached_property
    def _usual(self) -> np.ndarray:
        """The mean and deviation of how far each component's own records lie below its peak."""
        m = int(np.clip(BLOCK_CELLS // len(self.schema.columns), 16, _USUAL_DRAWS))
        labels, family = np.arange(self.n_components).repeat(m), self.family
        drawn = family.sample(self.components, self.schema, labels, generator(0, "usual"))
        below = family.peaks(self.components, drawn) - family.log_density(self.components, drawn)
        own = below[labels, np.arange(len(labels))].reshape(-1, m)
        # Records may all be equally likely, as with even levels. Half a nat is then the unit.
        return np.array([own.mean(axis=1), np.maximum(own.std(axis=1), 0.5)])

    def _labels(self, block: Block, scores: np.ndarray) -> np.ndarray:
        labels = winners(np.ascontiguousarray(scores), self.log_weights)
        if block.weights is not None:
            labels[block.weights == 0] = -1
        return labels

    def draw(self, n: int, rng: np.random.Generator) -> tuple[Block, np.ndarray]:
        """n virtual records, and the component of each."""
        labels = categories(self.weights, n, rng)
        return self.family.sample(self.components, self.schema, labels, rng), labels

    # On users' data

    def predict(self, X: Any) -> np.ndarray:
        return self._over(X, self.labels)

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._over(X, lambda block: self.probabilities(block).T)

    def score_samples(self, X: Any) -> np.ndarray:
        return self._over(X, lambda block: self.posterior(block)[1])

    def outlier_scores(self, X: Any) -> np.ndarray:
        return self._over(X, lambda block: self.assess(block).outlier_scores)

    def score(self, X: Any) -> float:
        return float(self.score_samples(X).mean())

    def _over(self, X: Any, function: Callable[[Block], np.ndarray]) -> np.ndarray:
        source = Source.of(as_block(X, self.family, self.schema), allowed_threads())
        return np.concatenate(list(source.map(lambda block: function(self.prepare(block)))))


def pool(*weighted: tuple[Model, float]) -> tuple[Model, float]:
    """The weighted mean of some models of one family, and their total weight."""
    models, weights = zip(*weighted, strict=True)
    schema = union(model.schema for model in models)
    parts = [model.conform(schema).components for model in models]
    counts = np.concatenate([model.weights * weight for model, weight in weighted])
    components = type(parts[0]).pool(parts, weights)
    return Model.of_counts(models[0].family, schema, counts, components), sum(weights)
