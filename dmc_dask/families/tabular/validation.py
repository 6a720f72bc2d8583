"""Checking parameters that come from a file or a request."""

from __future__ import annotations

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.families.tabular import discrete
from dmc_dask.families.tabular.coding import MAX_STEPS, SCALE, STEPS
from dmc_dask.families.tabular.columns import WIDE
from dmc_dask.families.tabular.factors import n_factors
from dmc_dask.families.tabular.parameters import TabularComponents
from dmc_dask.records.schema import Schema


def check(components: TabularComponents, schema: Schema, n_declared: int) -> None:
    """n_declared: the columns whose type the user gave, each of which may have many values."""
    codings, coding, (d, q) = components.codings, components.coding, components.axes.shape
    for name, array in components.items():
        if not (np.abs(np.nan_to_num(array) if name == "means" else array) < 1e240).all():
            raise DmcError(f"{name} holds a value that is missing or absurdly large")
    sizes = codings.shape[2], components.exponents.shape[2], components.freedom.shape[1]
    if sizes != (3, discrete.N_FEATURES, 4) or not np.isin(coding, range(len(codings))).all():
        raise DmcError("its arrays do not fit each other")
    scales, steps = codings[:, :, SCALE], codings[:, :, STEPS]
    valid = np.isin(steps, range(MAX_STEPS + 1)) & (scales >= 0) & ((scales > 0) | (steps == 0))
    most = 4 * d + (WIDE + n_declared) * MAX_STEPS
    if not valid.all() or steps.sum(axis=1).max(initial=0) > most:
        raise DmcError("a column's coding is out of range")
    free = np.abs(components.freedom - 0.5) <= 0.501
    if (np.abs(components.exponents) > 1e12).any() or not free.all():
        raise DmcError("exponents or freedom is out of range")
    if q and (len(codings) > 1 or components.spreads.ndim == 3 or q > n_factors(d)):
        raise DmcError("it has factors that its columns do not allow")
    if q and not np.allclose(components.axes.T @ components.axes, np.eye(q), atol=1e-6):
        raise DmcError("its axes are not orthonormal")
    for _, own in components.by_coding():
        Gaussian("full" if own.gaussian.correlated else "diag").validate(own.gaussian, schema)
    components.check_levels(schema)
