"""Components as the user sees them: draws, moments and words, all in the columns' own units."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress

import numpy as np

from dmc_dask.families.gaussian import sampling
from dmc_dask.families.gaussian.parameters import diagonal
from dmc_dask.families.mixed.parameters import MixedComponents
from dmc_dask.families.tabular import shrinkage
from dmc_dask.families.tabular.coding import SCALE
from dmc_dask.families.tabular.columns import kind
from dmc_dask.families.tabular.parameters import TabularComponents
from dmc_dask.kernels.draws import outcomes
from dmc_dask.records.schema import Schema

_LOGARITHMIC = 3.0  # From here on, asinh is a logarithm to within a quarter of a percent.


def draw(components: TabularComponents, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The numeric columns of a record from component labels[i] for each i."""
    code, gaussian = components.code, components.gaussian
    numbers = sampling.draw(gaussian, labels, rng)
    if components.factors:
        numbers += components.factors.scatter(labels, numbers - gaussian.means[labels], rng)
    numbers[:, code.bent] = code.backward(numbers[:, code.bent])
    if not len(code.discrete):
        return numbers
    values = np.empty((len(labels), len(components.floor)))
    values[:, code.continuous] = numbers
    for steps in np.unique(code.steps):  # Columns of one length are drawn together.
        own = np.flatnonzero(code.steps == steps)
        chances = components.chances[:, code.bounds[own, None] + np.arange(steps + 1)]
        rows = labels[:, None] * len(own) + np.arange(len(own))
        drawn = outcomes(chances, rows.ravel(), rng).reshape(rows.shape)
        values[:, code.discrete[own]] = code.lows[own] + code.strides[own] * drawn
    if components.absent.any():
        values[components.absent[labels]] = np.nan
    return values


def deviations(components: TabularComponents) -> np.ndarray:
    """Of the transformed columns."""
    code = components.code
    middles = components.gaussian.filled[0][:, code.bent].clip(-100, 100)
    variances = np.minimum(components.variances[:, code.bent], 50)
    squared = np.expm1(variances) * (np.exp(variances) * np.cosh(2 * middles) + 1) / 2
    return np.asarray(code.scales * np.sqrt(squared))


def moments(components: TabularComponents) -> MixedComponents:
    """Gaussians with the components' means and variances, and their correlations if not wide.

    Those of transformed columns are the correlations after the transform.
    """
    (k, d), correlated = components.means.shape, components.spreads.ndim == 3
    variances = np.ones((k, d))
    for group, own in components.by_coding():
        code, part = own.code, np.ones(own.means.shape)
        part[:, code.continuous], part[:, code.transformed] = own.variances, deviations(own) ** 2
        if len(code.discrete):
            first, second = (
                np.add.reduceat(own.chances * code.values**p, code.bounds[:-1], axis=1)
                for p in (1, 2)
            )
            part[:, code.discrete] = np.maximum(second - first**2, 1e-12) * code.strides**2
        variances[group] = part
    covariances = variances
    if correlated:
        ratios = np.sqrt(
            variances
            / np.where(diagonal(components.spreads) > 0, diagonal(components.spreads), np.inf)
        )
        covariances = components.spreads * ratios[:, :, None] * ratios[:, None, :]
        covariances[:, np.arange(d), np.arange(d)] = variances
    levels = components.probabilities, components.other
    whole = MixedComponents(components.means, covariances, np.zeros(d), np.zeros(d), *levels)
    return whole.without(components.absent)


def choices(components: TabularComponents, schema: Schema) -> dict[str, tuple[str, str]]:
    """Each column's type and transform."""
    code, chosen = components.code, {name: ("category", "none") for name in schema.categorical}
    lowest = np.zeros(len(schema.numeric))
    spans = components.gaussian.filled[0] - np.sqrt(components.variances)
    lowest[code.continuous] = spans.min(axis=0)
    for name, own, low in zip(schema.numeric, code.array, lowest, strict=True):
        bent = kind(own) == "number" and own[SCALE]
        chosen[name] = kind(own), "none" if not bent else "log" if low > _LOGARITHMIC else "asinh"
    return {name: chosen[name] for name in schema.columns}


def describe(components: TabularComponents, schema: Schema) -> Iterator[str]:
    chosen = choices(components, schema)

    def those(at: int, value: str) -> list[str]:
        return list(compress(chosen, (own[at] == value for own in chosen.values())))

    for own, one in ("flag", "a flag"), ("count", "a count"), ("ordinal", "an ordinal"):
        if names := those(0, own):
            yield f"The model treats {_listed(names)} as {f'{own}s' if names[1:] else one}."
    for transform, aim in ("log", "reduce skew"), ("asinh", "shorten long tails"):
        if names := those(1, transform):
            yield f"To {aim}, the model takes {_listed(names)} on the {transform} scale."
    if len(components.code.continuous):
        yield _structure(components)


def _structure(components: TabularComponents) -> str:
    if components.factors:
        n_factors = components.inner.shape[1]
        return f"The covariance matrices consist of {n_factors} shared factors plus a diagonal."
    kept = np.median(components.freedom, axis=0)
    if kept[shrinkage.OWN_CORRELATIONS] > 0.1:
        shrunk = ", shrunk towards a shared one" if kept[shrinkage.OWN_CORRELATIONS] <= 0.9 else ""
        return f"Each component has its own full covariance matrix{shrunk}."
    shape = "full" if kept[shrinkage.CORRELATIONS] > 0.5 else "diagonal"
    if shape == "diagonal" and kept[shrinkage.VARIANCES] < 0.5:
        shape = "spherical"
    own = ", scaled to each one's own variances" if kept[shrinkage.OWN_VARIANCES] > 0.5 else ""
    return f"The components share one {shape} covariance matrix{own}."


def _listed(names: list[str]) -> str:
    *first, last = names[:8] + [f"{len(names) - 8} more"] * (len(names) > 8)
    return f"{', '.join(first)} and {last}" if first else last
