"""What both mixture estimators do once they are fitted."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from dmc_dask.coordinator.settings import check_count, check_family, global_family
from dmc_dask.errors import DataError, DmcError, DmcWarning
from dmc_dask.estimators.display import Displayed
from dmc_dask.families.base import Family
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.io.atomic import Location, write_text
from dmc_dask.io.formats import model_options
from dmc_dask.io.records import read_records
from dmc_dask.io.stamps import is_path
from dmc_dask.io.suspects import respelled
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.outlines import Outline, model_mismatches
from dmc_dask.mixture.selection import bic
from dmc_dask.protocol.files import model_json
from dmc_dask.records.blocks import Block, concatenate
from dmc_dask.records.convert import as_block, has_names
from dmc_dask.records.reading import Reading


class BaseMixture(Displayed, DensityMixin, BaseEstimator):
    family: Family | None
    random_state: Any
    feature_names_in_: np.ndarray

    def set_params(self, **params: Any) -> Self:
        """Also takes a family's settings, as in `family__covariance`, for a grid search."""
        nested = [name for name in params if name.startswith("family__")]
        settings = {name.removeprefix("family__"): params.pop(name) for name in nested}
        super().set_params(**params)
        if settings:
            unnamed = self.family is None and "covariance" in settings
            self.family = replace(Gaussian() if unnamed else self._family(), **settings)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Each record's most probable cluster; -1 for a record that says nothing."""
        return self._apply(Model.predict, X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities of shape (records, clusters)."""
        return self._apply(Model.predict_proba, X)

    def score_samples(self, X: Any) -> np.ndarray:
        """Each record's log-likelihood."""
        return self._apply(Model.score_samples, X)

    def outlier_scores(self, X: Any) -> np.ndarray:
        """By how many deviations each record is less likely than those of its component are."""
        return self._apply(Model.outlier_scores, X)

    def score(self, X: Any, y: Any = None) -> float:
        """The mean log-likelihood."""
        return float(self.score_samples(X).mean())

    def bic(self, X: Any) -> float:
        """The Bayesian information criterion; lower is better."""
        scores = self.score_samples(X)
        return float(bic(self.model_.n_parameters, scores.mean(), len(scores)))

    def sample(self, n_samples: int = 1) -> tuple[Any, np.ndarray]:
        """New records and their clusters. Each call continues the stream that `fit` seeded."""
        model = self._fitted()
        check_count("n_samples", n_samples, 1, 10**10)
        block, labels = model.draw(n_samples, self._sampler)
        return block.to_data(), model.cluster_of[labels]

    def save(self, path: Location, replace: bool = False) -> None:
        """Write the model as JSON, for `load` and `dmc label`."""
        write_text(path, model_json(self._fitted()), replace=replace)

    @property
    def weights_(self) -> np.ndarray:
        return self._fitted().cluster_weights

    def __getattr__(self, name: str) -> Any:
        """The clusters' arrays are fitted attributes too: means_, covariances_, ..."""
        if name.endswith("_") and not name.startswith("_") and "model_" in vars(self):
            arrays = dict(self.model_.outline.components.items())
            if name[:-1] in arrays:
                return arrays[name[:-1]]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        family = self.family if isinstance(self.family, Family) else Gaussian
        tags.input_tags.allow_nan = family.allows_missing
        tags.input_tags.sparse = family.allows_sparse
        return tags

    def _result_html(self) -> str | None:
        from dmc_dask.report.notebook import show_model

        return show_model(self.model_, type(self).__name__) if hasattr(self, "model_") else None

    def _family(self) -> Family:
        family = global_family(self.family)
        check_family(family)
        return family

    def _adopt(self, model: Model, seed: int) -> None:
        self.model_ = model
        self.n_components_ = model.n_clusters
        self.n_features_in_ = len(model.schema.columns)
        if hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        if model.schema.named:
            self.feature_names_in_ = np.array(model.schema.columns, dtype=object)
        self._sampler = generator(seed, "sample")

    def _fitted(self) -> Model:
        check_is_fitted(self, "model_")
        return self.model_

    def _reading(self) -> Reading:
        return Reading()

    def _apply(self, method: Callable[[Model, Block], np.ndarray], X: Any) -> np.ndarray:
        model = self._fitted()
        work = partial(_applied, method, model, self._reading(), type(self).__name__)
        # A sequence's rows may lie in several partitions of a frame.
        if hasattr(X, "to_delayed") and not (model.family.sequential and hasattr(X, "columns")):
            from dmc_dask.dataflow.chunks import map_chunks

            work = partial(work, at_worker=True)
            if not (parts := map_chunks(work, X, method.__name__.replace("_", "-"))):
                raise DataError("There are no records.")
        else:
            parts = [work(_in_memory(X))]
        for complaint in dict.fromkeys(text for _, texts in parts for text in texts):
            warn(complaint, depth=2)
        return parts[0][0] if len(parts) == 1 else np.concatenate([found for found, _ in parts])


def _applied(
    method: Callable[[Model, Block], np.ndarray],
    model: Model,
    reading: Reading,
    name: str,
    X: Any,
    at_worker: bool = False,
) -> tuple[np.ndarray, list[str]]:
    """method(model, records), and what to warn of."""
    block, complaints = _records(model, reading, name, X), []
    absent = model.schema.missing_from(block.schema)
    if absent and not model.family.has_terms(model.components):  # an absent term counts 0
        names = ", ".join(map(repr, absent))
        complaints.append(f"The records lack {names}, so the result rests on the other columns.")
    if complaint := respelled(block, model.schema, reading.keep):
        complaints.append(complaint)
    elif block.schema.named and model.schema.named:
        # A note on units quotes a median, which is a record's own cell and must stay at a worker.
        outline = Outline(block.schema) if at_worker else Outline.of_records(block)
        complaints += model_mismatches(model, outline)
    return method(model, block), complaints


def _records(model: Model, reading: Reading, name: str, X: Any) -> Block:
    family, schema = model.family, model.schema
    reading = replace(reading, id=None)
    reading = replace(reading, **model_options(model, X, reading))
    is_table = getattr(X, "ndim", 0) == 2
    options = reading.missing or reading.sequence or reading.split
    if is_path(X) or (is_table and (options or (family.sequential and has_names(X)))):
        if isinstance(X, np.ndarray) and schema.named and not reading.names:
            _check_width(model, name, X)
            reading = replace(reading, names=schema.columns)  # for codes by column
        return concatenate(list(read_records(X, family, reading, schema).read()))
    _check_width(model, name, X := checked(X, family))
    return as_block(X, family, schema)


def _check_width(model: Model, name: str, X: Any) -> None:
    """Where columns are matched by position; in the words that scikit-learn expects."""
    if model.family.sequential or (model.schema.named and hasattr(X, "columns")):
        return
    width = len(model.schema.columns)
    if getattr(X, "ndim", 0) == 2 and X.shape[1] != width:
        raise DataError(
            f"X has {X.shape[1]} features, but {name} is expecting {width} features as input."
        )


def checked(X: Any, family: Family) -> Any:
    """Plain arrays get scikit-learn's checks and messages; anything richer gets our own."""
    if is_path(X):
        raise DmcError("Mixture fits records in memory. To fit files, use DistributedMixture.")
    X = _in_memory(X)
    if family.sequential or hasattr(X, "columns") or bool(getattr(family, "categorical", False)):
        return X
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.size and X.dtype.kind == "f":
        return X
    return check_array(X, accept_sparse=family.allows_sparse and "csr", ensure_all_finite=False)


def _in_memory(X: Any) -> Any:
    if not hasattr(X, "to_delayed"):
        return X
    from dmc_dask.dataflow.chunks import computed

    return computed(X)[0]


def warn(message: str, depth: int = 1) -> None:
    """depth: how many of our calls lie between the user's and this one."""
    warnings.warn(message, DmcWarning, stacklevel=2 + depth)
