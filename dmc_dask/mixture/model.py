"""A fitted mixture."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, singledispatch
from typing import Any

import numpy as np

from dmc_dask.families.arrays import Components
from dmc_dask.families.base import Family
from dmc_dask.families.posterior import posterior, winners
from dmc_dask.kernels.draws import categories
from dmc_dask.kernels.threads import allowed_threads
from dmc_dask.records.blocks import Block
from dmc_dask.records.convert import as_block
from dmc_dask.records.reading import ModelReading
from dmc_dask.records.schema import Schema, union
from dmc_dask.records.source import Source


@singledispatch
def as_html(value: Any) -> str | None:
    """How a notebook shows a value. The estimators register the pages, which lie above us."""
    return None


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Weights and components over the columns of `schema`. Local, mean and global models alike."""

    family: Family
    schema: Schema
    weights: np.ndarray
    components: Components
    reading: ModelReading = field(default_factory=ModelReading)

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
        return replace(self, weights=weights / weights.sum(), components=self.components[index])

    @property
    def n_components(self) -> int:
        return len(self.weights)

    @property
    def n_parameters(self) -> int:
        return self.family.n_parameters(self.components) + self.n_components - 1

    @cached_property
    def log_weights(self) -> np.ndarray:
        return np.log(self.weights)

    def conform(self, schema: Schema) -> Model:
        """The same model over a schema that holds all of our columns and levels."""
        return replace(self, schema=schema, components=self.components.conform(self.schema, schema))

    def size_order(self) -> np.ndarray:
        """The components, largest first."""
        return np.argsort(-self.weights, kind="stable")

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

    def assign(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Each record's label and its probability; -1 and 0 where the record says nothing."""
        scores = self.family.log_density(self.components, block)
        labels = self._labels(block, scores)
        posterior(scores, self.log_weights)
        return labels, np.where(labels < 0, 0, scores[labels, np.arange(len(labels))])

    def labels(self, block: Block) -> np.ndarray:
        return self._labels(block, self.family.log_density(self.components, block))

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
        return self._over(X, lambda block: self.posterior(block)[0].T)

    def score_samples(self, X: Any) -> np.ndarray:
        return self._over(X, lambda block: self.posterior(block)[1])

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
