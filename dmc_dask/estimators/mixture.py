"""A mixture fitted on one machine."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np

from dmc_dask.coordinator.settings import check_count
from dmc_dask.errors import DataError, DmcError
from dmc_dask.estimators.base import BaseMixture, checked, warn
from dmc_dask.families.base import Family
from dmc_dask.io.atomic import Location
from dmc_dask.io.formats import read_model
from dmc_dask.io.records import read_records
from dmc_dask.io.suspects import check_keys
from dmc_dask.kernels.seeds import as_seed, generator
from dmc_dask.kernels.threads import allowed_threads
from dmc_dask.mixture.fitting import fit_and_choose
from dmc_dask.mixture.selection import allowed_counts
from dmc_dask.mixture.shapes import Compound, check_compound
from dmc_dask.records.blocks import Block, Table, concatenate
from dmc_dask.records.convert import as_block, by_lengths, has_names
from dmc_dask.records.reading import Reading
from dmc_dask.records.source import Source


class Mixture(BaseMixture):
    """A mixture of any family, fitted by EM.

    Parameters
    ----------
    n_components : int, range or "auto"
        The number of clusters, or the numbers to choose from.
    family : Family, optional
        By default `Tabular()`, which chooses types, transforms and covariances from the records.
    compound : "auto" or bool
        Whether a cluster may be several components. "auto" allows it in the default family.
    n_init : int
        Starts compared on a sample of the records; the best is run on all of them.
    max_iter : int
        The most EM iterations over all the records.
    tol : float
        Stop when the mean log-likelihood gains less. With 0, run exactly `max_iter` iterations.
    random_state : int, Generator, RandomState or None

    Attributes
    ----------
    model_ : Model
    n_components_ : int, the number of clusters
    weights_ : ndarray of shape (n_components_,), largest first
    choices_ : list of str, what was chosen from the records
    criterion_ : dict, for each number of clusters that was tried; lower is better
    n_iter_, converged_ : of the run over all the records
    """

    def __init__(
        self,
        n_components: int | range | str = 1,
        family: Family | None = None,
        *,
        compound: Compound = "auto",
        n_init: int = 4,
        max_iter: int = 100,
        tol: float = 1e-3,
        random_state: Any = 0,
    ) -> None:
        self.n_components = n_components
        self.family = family
        self.compound = compound
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """X is an array, a frame, a sparse matrix or a list of sequences, as the family needs.

        y is ignored, except that beside an array of steps it gives their `lengths`, as in hmmlearn.
        """
        allowed = allowed_counts(self.n_components, "n_components")
        check_compound(self.compound)
        check_count("n_init", self.n_init, 1, 1000)
        check_count("max_iter", self.max_iter, 1, 10**6)
        if not (isinstance(self.tol, Real) and self.tol >= 0):
            raise DmcError(f"tol must be 0 or more; got {self.tol!r}.")
        family, seed = self._family(), as_seed(self.random_state)
        block = _block(_sequences_of(X, y, family), family)
        family.check_columns(block.schema)
        if sample_weight is not None:
            block = replace(block, weights=_weights(sample_weight, len(block)))
        source, rng = Source.of(block, allowed_threads()), generator(seed, "fit")
        options = (self.n_init, self.max_iter, self.tol, np.inf, self.compound)
        fit, choice = fit_and_choose(source, family, allowed, rng, *options)
        self._adopt(fit.model.largest_first(), seed)
        self.n_iter_, self.converged_ = len(fit.history), fit.converged
        self.criterion_ = choice.criterion if choice else {}
        self.choices_ = [
            *self.model_.describe(),
            *(choice.notes(self.n_components_) if choice else ()),
        ]
        if self.n_components_ < allowed[0]:
            warn(
                f"The records support only {self.n_components_} of the {allowed[0]} "
                "clusters asked for, so the model has fewer."
            )
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        X = _sequences_of(X, y, self._family())
        return self.fit(X, sample_weight=sample_weight).predict(X)


def load(path: Location) -> Mixture:
    """A fitted `Mixture` from a file that `save` or a command wrote."""
    model = read_model(path)
    mixture = Mixture(model.n_clusters, model.family)
    mixture._adopt(model, 0)
    return mixture


def _sequences_of(X: Any, y: Any, family: Family) -> Any:
    """A y with an entry for each row holds classes, as scikit-learn's tools pass them."""
    if not family.sequential or y is None or np.shape(y) == (len(X),):
        return X
    return by_lengths(X, y) or X


def _block(X: Any, family: Family) -> Block:
    try:
        if family.sequential and has_names(X):  # a column for each step
            return concatenate(list(read_records(X, family, Reading()).read()))
        block = as_block(checked(X, family), family)
        if has_names(X) and isinstance(block, Table) and len(block):
            check_keys(next(block.split()), ())
    except DataError as error:
        if "--ignore" in str(error):
            error.add_note(
                "Mixture has no reading options: drop such columns from X, or pass X.to_numpy() "
                "to cluster on a key."
            )
        raise
    return block


def _weights(given: Any, n_records: int) -> np.ndarray:
    weights = np.array(given, dtype=np.float64)
    if weights.ndim and weights.shape != (n_records,):
        raise DataError(f"sample_weight has shape {weights.shape}, for {n_records} records.")
    if not (np.isfinite(weights).all() and (weights >= 0).all()):
        raise DataError("sample_weight must be finite and not negative.")
    if not weights.any():
        raise DataError("sample_weight is zero for every record; one must be non-zero.")
    weights = np.broadcast_to(weights, n_records)
    # Weights count records, but shares that add up to 1 do not mean that there is only one.
    return np.asarray(weights / min(weights[weights > 0].mean(), 1))
