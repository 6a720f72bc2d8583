"""Each kind of emission to an hmmlearn model, and back from a fitted one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.hmm.parameters import NormalChains, SymbolChains, distributions
from dmc_dask.records.cells import level_name
from dmc_dask.records.schema import Schema


def export_symbols(component: SymbolChains, schema: Schema) -> Any:
    from hmmlearn import hmm

    levels, n_states = schema.levels[schema.columns[0]], component.starts.shape[1]
    symbols: list[str | None] = list(levels)
    # hmmlearn's symbols are small whole numbers, so those keep their meaning.
    if levels and all(_is_index(level) for level in levels):
        symbols = [None] * (int(levels[-1]) + 1)
        for level in levels:
            symbols[int(level)] = level
    model = hmm.CategoricalHMM(n_states, n_features=len(symbols) + 1, init_params="")
    model.emissionprob_ = np.zeros((n_states, len(symbols) + 1))
    model.emissionprob_[:, [*(s is not None for s in symbols), True]] = component.emissions[0]
    model.symbols_ = [*symbols, None]
    return model


def import_symbols(fitted: Any, base: SymbolChains, schema: Schema) -> SymbolChains:
    if not hasattr(fitted, "emissionprob_") or hasattr(fitted, "n_trials"):
        raise DmcError(f"A {type(fitted).__name__} cannot serve as a local categorical-hmm model.")
    given = np.array(fitted.emissionprob_, float)
    slots = {level: i for i, (_, level) in enumerate(schema.slots)}
    symbols = getattr(fitted, "symbols_", range(given.shape[1]))
    names = [None if symbol is None else level_name(symbol) for symbol in symbols]
    if len(names) != given.shape[1] or (len(slots) > 1 and not set(names) & set(slots) - {None}):
        raise DmcError(
            "The fitted model's symbols are not the site's. Give the records as its integers, "
            "or set its `symbols_` to the symbol of each column of `emissionprob_`."
        )
    emissions = np.zeros((len(slots), len(given)))
    np.add.at(emissions, [slots.get(name, -1) for name in names], given.T)
    return replace(base, emissions=distributions(emissions.T[None]))


def _is_index(level: str) -> bool:
    return level.isdecimal() and len(level) < 7 and level == str(int(level))


def export_normals(component: NormalChains, schema: Schema) -> Any:
    from hmmlearn import hmm

    (means, variances), settings = component.filled, {"init_params": ""}
    _, n_states, n_mix = component.mixing.shape
    if n_mix == 1:
        model = hmm.GaussianHMM(n_states, "diag", **settings)
        means, variances = means[:, :, 0], variances[:, :, 0]
    else:
        model = hmm.GMMHMM(n_states, n_mix, covariance_type="diag", **settings)
        model.weights_ = component.mixing[0].copy()
    model.n_features = len(component.floor)
    model.means_, model.covars_ = means[0].copy(), variances[0].copy()
    return model


def import_normals(fitted: Any, base: NormalChains, schema: Schema) -> NormalChains:
    if not hasattr(fitted, "means_"):
        raise DmcError(f"A {type(fitted).__name__} cannot serve as a local gaussian-hmm model.")
    means, (_, n_states, n_mix, d) = np.array(fitted.means_, float), base.means.shape
    mixing = np.array(getattr(fitted, "weights_", np.ones((n_states, 1))), float)
    if means.shape[-1] != d:
        raise DmcError(f"The fitted model has {means.shape[-1]} columns and the records {d}.")
    if mixing.shape[1] != n_mix:
        raise DmcError(f"The fitted model needs n_mix={mixing.shape[1]}.")
    variances = np.array(fitted.covars_, float)
    if means.ndim == 2 or fitted.covariance_type in ("full", "tied"):
        # hmmlearn repeats a fitted spherical matrix for each column.
        variances = variances.diagonal(0, -2, -1)[:: len(variances) // n_states]
    shape = base.means.shape
    width = 1 if means.ndim == 3 and fitted.covariance_type == "spherical" else d
    variances = np.broadcast_to(variances.reshape(1, n_states, -1, width), shape)
    return replace(
        base,
        mixing=distributions(mixing[None]),
        means=means.reshape(shape),
        variances=np.maximum(variances, base.floor),
    )
