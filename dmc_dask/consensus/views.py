"""Base labelings of one view of the objects, made where its records are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dmc_dask.consensus.information import ratio
from dmc_dask.consensus.labelings import encode
from dmc_dask.families.base import Family
from dmc_dask.families.blocks import Block, Table, concatenate
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.mixture.fitting import fit_source
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.selection import MAX_CHOSEN, PATIENCE, bic
from dmc_dask.mixture.source import Source
from dmc_dask.mixture.starts import sample_size

_FITS = 4  # per view: their local optima differ, and the consensus evens them out
_TIED_AXES, _FULL_AXES = 20, 10


@dataclass(frozen=True)
class Recipe:
    """How to cluster a view: by a scikit-learn clusterer, else by mixtures of k components.

    family: None for Gaussians of two shapes on the view's principal axes. k: None for BIC's choice.
    """

    k: int | None
    family: Family | None = None
    clusterer: Any = None


def cluster_view(source: Source, recipe: Recipe, rng: np.random.Generator) -> np.ndarray:
    """(records, labelings) labels."""
    if recipe.clusterer is not None:
        return _by_clusterer(concatenate(list(source.read())), recipe.clusterer, rng)
    if recipe.family is not None:
        models = [(source, recipe.family)]
    else:
        # Few records can support a covariance in hundreds of columns, or many in dozens.
        axes = _Axes.of(source.sample(sample_size(recipe.k or 0), rng)[0])
        models = [
            (axes.project(source, max(_TIED_AXES, recipe.k or 0)), Gaussian("tied")),
            (axes.project(source, _FULL_AXES), Gaussian("full")),
        ]
    k = recipe.k or _choose_k(*models[-1], rng)
    columns = []
    for records, family in models * (_FITS // len(models)):
        columns.append(_predict(fit_source(records, family, k, rng, n_init=2).model, records))
    return np.column_stack(columns)


def _predict(model: Model, records: Source) -> np.ndarray:
    def labels(block: Block) -> np.ndarray:
        found = model.assign(model.prepare(block))[0].astype(np.int32)
        if isinstance(block, Table):  # an empty row must not vote for the largest cluster
            found[np.isnan(block.values).all(axis=1) & (block.codes < 0).all(axis=1)] = -1
        return found

    return np.concatenate(list(records.map(labels)))


def _choose_k(source: Source, family: Family, rng: np.random.Generator) -> int:
    sample, _ = source.sample(sample_size(0), rng)
    scores: list[float] = []
    while len(scores) < min(MAX_CHOSEN, int(np.argmin(scores or [0])) + 1 + PATIENCE):
        fit = fit_source(Source.of(sample), family, len(scores) + 1, rng, n_init=2)
        scores.append(bic(fit.model, fit.score, len(sample)))
    return int(np.argmin(scores)) + 1


def _by_clusterer(block: Block, clusterer: Any, rng: np.random.Generator) -> np.ndarray:
    from sklearn.base import clone

    own = clone(clusterer)
    unseeded = [
        name
        for name, value in own.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    own.set_params(**{name: int(rng.integers(1 << 31)) for name in unseeded})
    return encode(np.asarray(own.fit_predict(block.to_data()))[:, None], ["labels"]).codes


@dataclass(frozen=True, eq=False)
class _Axes:
    """Principal axes of the standardised columns, largest first; None unless the view is wide."""

    centre: np.ndarray
    axes: np.ndarray | None

    @classmethod
    def of(cls, sample: Block) -> _Axes:
        if not isinstance(sample, Table) or sample.values.shape[1] <= _FULL_AXES:
            return cls(np.empty(0), None)
        observed = (~np.isnan(sample.values)).sum(axis=0)
        centre = ratio(np.nansum(sample.values, axis=0), observed)
        centred = np.nan_to_num(sample.values - centre)
        varies = np.fmax.reduce(sample.values) > np.fmin.reduce(sample.values)
        scale = ratio(varies, np.sqrt(ratio((centred**2).sum(axis=0), observed)))
        _, spreads, axes = np.linalg.svd(centred * scale, full_matrices=False)
        return cls(centre, (axes[spreads >= 1e-6 * spreads[0]] * scale).T)

    def project(self, source: Source, n_axes: int) -> Source:
        if self.axes is None:
            return source
        axes = self.axes[:, :n_axes]

        def scores(block: Any) -> Block:
            values = np.nan_to_num(block.values - self.centre) @ axes
            values[np.isnan(block.values).all(axis=1)] = np.nan
            return Table.of_values(values)

        return source.through(scores)
