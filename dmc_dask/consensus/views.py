"""Base labelings of one view of the objects, made where its records are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dmc_dask.consensus.information import ratio
from dmc_dask.consensus.labelings import encode
from dmc_dask.errors import DataError
from dmc_dask.families.base import Family
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.mixture.fitting import CACHED_CELLS, fit_source
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.selection import MAX_CHOSEN, PATIENCE, bic
from dmc_dask.mixture.starts import sample_size
from dmc_dask.records.blocks import Block, Table, concatenate
from dmc_dask.records.source import Source

_FITS = 4  # per view: their local optima differ, and the consensus evens them out
_TIED_AXES, _FULL_AXES = 20, 10
_RESIDUAL = 0.01  # the share of a column's variance that the axes are taken to miss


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
        models = _gaussians(source, recipe.k or 0, rng)
    k = recipe.k or _choose_k(*models[-1], rng)
    columns = []
    for records, family in models * (_FITS // len(models)):
        columns.append(_predict(fit_source(records, family, k, rng, n_init=2).model, records))
    return np.column_stack(columns)


def _gaussians(source: Source, k: int, rng: np.random.Generator) -> list[tuple[Source, Family]]:
    """Few records can support one covariance in hundreds of columns, or many in dozens."""
    tied = full = source
    sample, _ = source.sample(sample_size(k), rng)
    if isinstance(sample, Table) and sample.values.shape[1] > _FULL_AXES:
        axes = _Axes.of(sample.values)
        tied = source.through(lambda block: axes.scores(block, max(_TIED_AXES, k)))
        full = source.through(lambda block: axes.scores(block, _FULL_AXES))
    return [(tied.cached(CACHED_CELLS), Gaussian("tied")), (full.cached(CACHED_CELLS), Gaussian())]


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
        scores.append(bic(fit.model.n_parameters, fit.score, len(sample)))
    return int(np.argmin(scores)) + 1


def _by_clusterer(block: Block, clusterer: Any, rng: np.random.Generator) -> np.ndarray:
    from sklearn.base import clone
    from sklearn.utils import get_tags

    own = clone(clusterer)
    # A pipeline may fill the gaps itself, though its tags do not say so.
    if isinstance(block, Table) and not (
        block.complete or hasattr(own, "steps") or get_tags(own).input_tags.allow_nan
    ):
        raise DataError(
            f"{type(own).__name__} takes no missing cells. Leave out the columns that have them, "
            "or use mixtures in place of a clusterer."
        )
    unseeded = [
        name
        for name, value in own.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    own.set_params(**{name: int(rng.integers(1 << 31)) for name in unseeded})
    return encode(np.asarray(own.fit_predict(block.to_data()))[:, None], ["labels"]).codes


@dataclass(frozen=True, eq=False)
class _Axes:
    """Principal axes of a table's standardised columns, and their variances, largest first."""

    centre: np.ndarray
    scale: np.ndarray
    axes: np.ndarray
    variances: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> _Axes:
        seen = (~np.isnan(values)).astype(float)
        centre = ratio(np.nansum(values, axis=0), seen.sum(axis=0))
        centred = np.nan_to_num(values - centre)
        # Over the rows that have both columns: filled gaps would form axes of their own.
        covariance = ratio(centred.T @ centred, seen.T @ seen)
        varies = np.fmax.reduce(values) > np.fmin.reduce(values)
        scale = ratio(varies, np.sqrt(np.diag(covariance)))
        variances, axes = np.linalg.eigh(covariance * scale * scale[:, None])
        order = np.argsort(-variances)[: max(1, (variances > 1e-9).sum())]
        return cls(centre, scale, axes[:, order], np.maximum(variances[order], 1e-9))

    def scores(self, block: Any, n_axes: int) -> Table:
        """For a row with gaps, the likeliest scores given its other cells."""
        axes, seen = self.axes[:, :n_axes], ~np.isnan(block.values)
        scores = np.nan_to_num((block.values - self.centre) * self.scale) @ axes
        prior = np.diag(_RESIDUAL / self.variances[:n_axes])
        for i in np.flatnonzero(~seen.all(axis=1)):
            own = axes[seen[i]]
            scores[i] = np.linalg.solve(own.T @ own + prior, scores[i]) if len(own) else np.nan
        return Table.of_values(scores)
