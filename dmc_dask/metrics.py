"""The papers' measures: between two models of one family, and between labelings.

A model is a fitted `Mixture` or `DistributedMixture`, a `model_`, a `mean_model_` or a release.
A divergence is an `Estimate`: its `value`, and a `standard_error` that is 0 where it is exact.
Where it is not, it comes from `n_draws` records that the models generate.
"""

from __future__ import annotations

from typing import Any

from dmc_dask.consensus.measures import anmi, nmi
from dmc_dask.coordinator.settings import check_count
from dmc_dask.errors import DmcError
from dmc_dask.mixture.divergences import Estimate, Pair
from dmc_dask.mixture.model import Model

__all__ = ["Estimate", "anmi", "kl", "l1", "nmi", "squared_l2"]


def kl(p: Any, q: Any, n_draws: int = 20_000, random_state: int = 0) -> Estimate:
    """KL(p || q) in nats. Exact between single Gaussian or von Mises-Fisher components."""
    return _pair(p, q, n_draws, random_state).kl()


def l1(p: Any, q: Any, n_draws: int = 20_000, random_state: int = 0) -> Estimate:
    """The integral of |p - q|, from 0 to 2. Exact between two Gaussians of one covariance."""
    return _pair(p, q, n_draws, random_state).l1()


def squared_l2(p: Any, q: Any, n_draws: int = 20_000, random_state: int = 0) -> Estimate:
    """The integral of (p - q)^2. Exact for mixtures of the built-in families, unless huge."""
    return _pair(p, q, n_draws, random_state).squared_l2()


def _pair(p: Any, q: Any, n_draws: int, random_state: int) -> Pair:
    check_count("n_draws", n_draws, 2, 10**8)
    check_count("random_state", random_state, -(2**63), 2**63)
    return Pair.of(_model(p), _model(q), n_draws, random_state)


def _model(given: Any) -> Model:
    model = getattr(given, "model_", getattr(given, "model", given))
    if not isinstance(model, Model):
        raise DmcError(
            f"Expected a fitted mixture, but got a {type(given).__name__}. Fit it first."
        )
    return model
