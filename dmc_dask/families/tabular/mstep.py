"""The M-step, and parts of it."""

from __future__ import annotations

import numpy as np

from dmc_dask.families.gaussian.parameters import Moments, estimate
from dmc_dask.families.tabular import discrete
from dmc_dask.families.tabular.factors import near_axes
from dmc_dask.families.tabular.parameters import TabularComponents, TabularSums
from dmc_dask.families.tabular.shrinkage import shrunk

_FALLBACK = 1e-3  # records' worth of all components' levels, for one whose records lack a column


def maximise(
    components: TabularComponents,
    counts: np.ndarray,
    sums: TabularSums,
    structure: str,
    turns: bool = True,
) -> TabularComponents:
    """turns: whether a wide table's axes and diagonal are fitted too."""
    code, gaussian, factors = components.code, components.gaussian, components.factors
    shifts, covariances = estimate(counts, Moments(sums.first, sums.second, sums.first))
    locations, changed = gaussian.filled[0] + shifts, {}
    means = components.means.copy()
    means[:, code.continuous] = locations
    means[:, code.transformed] = (
        components.means[:, code.transformed] + sums.plain / counts[:, None]
    )
    if factors:
        inner = factors.estimate(counts, shifts, sums.inner)
        along = np.tensordot(counts / counts.sum(), inner, 1)
        inner, freedom = shrunk(inner, counts, np.full(inner.shape[1], 0.01), structure)
        changed["inner"] = inner
    if factors and turns:
        variances = counts @ covariances / counts.sum()
        diagonal, axes, changed["inner"] = factors.turned(
            counts, shifts, variances, along, inner, sums.cross
        )
        covariances, changed["axes"] = np.tile(diagonal, (len(counts), 1)), components.axes.copy()
        changed["axes"][code.continuous] = axes
        locations = near_axes(locations, counts, diagonal, axes, changed["inner"])
    elif factors:
        covariances = gaussian.filled[1]
    else:
        covariances, freedom = shrunk(covariances, counts, gaussian.floor, structure)
    if len(code.discrete):
        exponents = changed["exponents"] = components.exponents.copy()
        exponents[:, code.discrete] = discrete.fit(
            code, exponents[:, code.discrete], counts, sums.features
        )
    if sums.tallies.size:
        changed["probabilities"] = components.normalised(
            components.smoothed(sums.tallies, _FALLBACK)
        )
    moved = components.with_numbers(locations, covariances, freedom=freedom, means=means, **changed)
    return _with_means(moved, components.unknown)


def toward(
    old: TabularComponents, new: TabularComponents, lengths: np.ndarray
) -> TabularComponents:
    """Each component the share `lengths` of the way from `old` to `new`."""

    def along(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.asarray(first + ((second - first).T * lengths).T)

    (before, narrow), (after, wide) = old.gaussian.filled, new.gaussian.filled
    # With factors the diagonal is shared, and the axes have turned.
    covariances = wide if new.factors else along(narrow, wide)
    moved = new.with_numbers(
        along(before, after),
        covariances,
        means=along(old.means, new.means),
        exponents=along(old.exponents, new.exponents),
        probabilities=new.normalised(along(old.probabilities, new.probabilities)),
    )
    return _with_means(moved, new.unknown)


def _with_means(fresh: TabularComponents, absent: np.ndarray) -> TabularComponents:
    """Complete, in place, the means of components that nothing has read yet."""
    code, means = fresh.code, fresh.means
    means[:, absent] = np.nan
    if len(code.bent):  # Noise could take a mean to where its component has no records.
        middles = fresh.gaussian.filled[0][:, code.bent]
        reach = 2 * np.sqrt(fresh.variances[:, code.bent])
        bounds = code.backward(middles - reach), code.backward(middles + reach)
        means[:, code.transformed] = means[:, code.transformed].clip(*bounds)
    if len(code.discrete):
        steps = np.add.reduceat(fresh.chances * code.values, code.bounds[:-1], axis=1)
        means[:, code.discrete] = code.lows + code.strides * steps
        means[:, absent] = np.nan
    return fresh
