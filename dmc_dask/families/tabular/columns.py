"""Choosing each numeric column's type and transform from a sample.

What is chosen here leaves a site with its release. So it rests on no few records, and is coarse:
scales are powers of two, and a range ends at a value that several records reach.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dmc_dask.errors import DataError
from dmc_dask.families.kmeans import kmeans
from dmc_dask.families.posterior import one_hot, posterior
from dmc_dask.families.tabular.coding import MAX_STEPS, SCALE, STEPS
from dmc_dask.families.wild import scaled, tame_rows
from dmc_dask.kernels.sorting import sorted_columns

TYPES = ("number", "flag", "count", "ordinal", "category")
TRANSFORMS = ("none", "log", "asinh")
WIDE = 48  # numeric columns beyond which a covariance matrix costs more than it can tell

_FEW = 4  # so many values at either end play no part
_ORDINAL_STEPS = 10  # as on a scale from 0 to 10; with more, a Gaussian fits as well
_THIN = 0.02  # A count's tail thins out, so its highest usual value has less than this share.
_SPIKE = 0.05  # the share from which one repeated value is no part of a column's shape
_GAIN = 0.02  # nats per record; a transform that gains less changes no cluster
_CELLS = 1 << 16  # of the excerpt that transforms are compared on


class Declared(NamedTuple):
    """What the user says of a column; None leaves it to the data."""

    name: str
    type: str | None = None
    transform: str | None = None
    range: Sequence[float] | None = None


def choose_coding(
    values: np.ndarray, declared: Sequence[Declared], scales: np.ndarray
) -> np.ndarray:
    """scales: for the columns that turn out to be numbers; NaN where one is to be chosen."""
    ordered = sorted_columns(values).T
    sizes = len(values) - np.isnan(ordered).sum(axis=1)
    few = np.minimum(_FEW, sizes // 10)
    repeats = (ordered[:, 1:] == ordered[:, :-1]).sum(axis=1)
    coding, wide = np.zeros((len(declared), 3)), len(declared) > WIDE
    for j, column in enumerate(declared):
        if column.type not in (None, "number") and sizes[j]:
            coding[j] = _as_declared(ordered[j, : sizes[j]], few[j], column)
        elif (
            not (column.type or column.transform in ("log", "asinh"))
            and 2 * repeats[j] >= sizes[j] > 0
        ):
            coding[j] = _as_found(ordered[j, few[j] : sizes[j] - few[j]], wide)
    coding[:, SCALE] += np.nan_to_num(scales) * (coding[:, STEPS] == 0)
    free = np.flatnonzero((coding[:, STEPS] == 0) & (sizes > 1) & np.isnan(scales))
    if len(free):
        excerpt = values[:: max(len(values) // max(_CELLS // len(free), 500), 1)][:2000, free]
        wanted = [declared[j].transform for j in free.tolist()]
        coding[free, SCALE] = _scales(excerpt, wanted, wide)
    return coding


def kind(code: np.ndarray) -> str:
    """A column's type, from its row of a coding."""
    scale, low, steps = code
    if not steps:
        return "number"
    return (
        "flag" if steps == 1 else "count" if (low, scale) == (0, 1) and steps >= 16 else "ordinal"
    )


def _as_found(usual: np.ndarray, wide: bool) -> tuple[float, float, int]:
    """usual: a column's sorted values, without the few at either end."""
    low, high = usual[0], usual[-1]
    if low == high:  # The next value may be that of a rare flag.
        return (1, 0, 1) if low == 0 else (1, low - 1, 2)
    distinct, copies = np.unique(usual, return_counts=True)
    if len(distinct) == 2:
        return high - low, low, 1
    if wide:  # There the low-rank part is what finds the clusters, and it needs numbers.
        return 0, 0, 0
    stride = np.diff(distinct).min()
    steps = (distinct - low) / stride
    if high - low > stride * MAX_STEPS or np.abs(steps - steps.round()).max() > 1e-3:
        return 0, 0, 0
    whole, short = stride == 1 and low == round(low), round(steps[-1]) <= _ORDINAL_STEPS
    # A count comes near zero. Its very lowest value would say so in large samples alone.
    near_zero = low == 0 if high <= _ORDINAL_STEPS else low >= 0 and usual[len(usual) // 50] <= 3
    # Both tests allow for chance, so that a small site chooses as all the records would.
    if whole and near_zero and copies[-1] < _THIN * len(usual) + _FEW:
        deviations, least = usual - usual.mean(), 0.3 - 2 * np.sqrt(6 / len(usual))
        if (deviations**3).mean() > least * deviations.std() ** 3 and 1.25 * high <= MAX_STEPS:
            return 1, 0, _count_steps(high)
    return (stride, low, round(steps[-1])) if short else (0, 0, 0)


def _as_declared(ordered: np.ndarray, few: int, column: Declared) -> tuple[float, float, int]:
    low, high = column.range or (ordered[few], ordered[-1 - few])
    if column.type == "flag":
        valid, code = np.isin(ordered, (0, 1)), (1.0, 0.0, 1)
    elif column.type == "count":
        valid = (ordered >= 0) & (ordered == ordered.round())
        code = 1, 0, max(round(high), 16) if column.range else _count_steps(high)
    else:
        valid, code = ordered == ordered.round(), (1, round(low), max(round(high - low), 1))
    if not valid.all():
        holds = {"flag": "0 and 1", "count": "whole numbers from 0"}.get(str(column.type))
        raise DataError(
            f"Column {column.name!r} is declared a {column.type}, but holds other values than "
            f"{holds or 'whole numbers'}."
        )
    return code if 1.25 * (high - code[1]) <= MAX_STEPS else (0, 0, 0)


def _count_steps(high: float) -> int:
    """With room for the tail that a larger sample would have."""
    return int(min(2 ** np.ceil(np.log2(max(2 * high, 16))), MAX_STEPS))


def _scales(values: np.ndarray, wanted: Sequence[str | None], wide: bool) -> np.ndarray:
    """Each column's scale for asinh, or 0 for no transform.

    A column may look skewed only because it holds two clusters. So the first choice, which takes
    each column as one Gaussian, serves only to find some groups; the second is made within them.
    """
    values = values[tame_rows(np.arcsinh(values / _typical(values, 0.5)))]
    ordered, n = sorted_columns(values), len(values)
    # A value that many records share is a mass of its own, which would draw any scale to zero.
    lag = max(int(_SPIKE * n), 5)
    repeated = np.where(ordered[lag:] == ordered[:-lag], ordered[lag:], np.nan)
    lowest = np.fmin.reduce(repeated, axis=0, initial=np.inf)
    shaped = np.where((values == lowest) & (lowest <= 0), np.nan, values)
    positive = ordered[min(_FEW, n // 10)] > 0
    # The more zeros there are, the nearer they are kept to the rest, or they would be a cluster.
    zeros = (values == 0).mean(axis=0)
    logarithmic = _typical(values, np.clip(zeros, 0.05, 0.5)) / np.where(positive, 64, 1)
    scales = np.array([0 * logarithmic, logarithmic, _typical(values, 0.5)])

    allowed = np.array([[own in (None, name) for own in wanted] for name in TRANSFORMS])
    margins = np.where(allowed, 0, np.inf) + np.array([0, 1, 1])[:, None] * max(_GAIN * n, 3)
    # Where zero is no bound, it is an arbitrary place to bend a column at.
    margins *= np.where(ordered[n // 10] < 0, 8, 1)
    margins[2] += 2  # A logarithm is easier to explain.
    columns = np.arange(values.shape[1])
    chosen = (_fits(shaped, scales, np.ones((1, n))) - margins).argmax(axis=0)
    if chosen.any() or not wide:
        first = _transformed(values, scales[chosen, columns])
        groups = _groups(scaled(first))
        fits = _fits(shaped, scales, groups)
        if not wide:
            fits += [_explained(_transformed(values, own), first, groups) for own in scales]
        chosen = (fits - margins).argmax(axis=0)
    return np.asarray(scales[chosen, columns])


def _typical(values: np.ndarray, share: float | np.ndarray) -> np.ndarray:
    """A quantile of the magnitudes other than zero, as a power of two."""
    sizes = sorted_columns(np.where(values == 0, np.nan, np.abs(values)))
    n = np.isfinite(sizes).sum(axis=0)
    at = np.maximum(share * n, np.minimum(_FEW, n // 10)).astype(int)
    quantiles = np.nan_to_num(sizes[at, np.arange(len(at))], nan=1).clip(1e-100)
    return np.asarray(2.0 ** np.round(np.log2(quantiles)))


def _transformed(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    if not scales.any():
        return values
    return np.where(scales > 0, np.arcsinh(values / np.where(scales > 0, scales, 1)), values)


def _groups(points: np.ndarray) -> np.ndarray:
    """Responsibilities. Many groups in few columns would cut each too finely to show its shape."""
    n, d = points.shape
    k = int(np.clip(min(d + 2, n // 30), 1, 8))
    groups = kmeans(points, np.ones(n), k, np.random.default_rng(0))
    shares, squares = one_hot(groups, groups.max() + 1), points**2
    for _ in range(5):  # K-means cuts a broad cluster that lies beside a narrow one.
        sizes = shares.sum(axis=1, keepdims=True) + 1e-9
        means = shares @ points / sizes
        variances = shares @ squares / sizes - means**2 + 0.01 / sizes**0.5 + 1e-4
        shares = (means / variances) @ points.T - (0.5 / variances) @ squares.T
        shares -= 0.5 * (means**2 / variances + np.log(variances)).sum(axis=1, keepdims=True)
        posterior(shares, np.log(sizes[:, 0]))
    return shares


def _fits(values: np.ndarray, scales: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(choices, columns): each column's log-likelihood as one Gaussian in each group."""
    seen, fits = ~np.isnan(values), []
    sizes = groups @ seen + 1e-9
    for own in scales:
        bent = np.nan_to_num(_transformed(values, own))
        bent = (bent - bent.sum(axis=0) / sizes.sum(axis=0)) * seen
        scatter = np.maximum(groups @ bent**2 - (groups @ bent) ** 2 / sizes, 0)
        # Five records' worth of the shared variance keeps a group of equal values from deciding.
        variances = (scatter + 5 * scatter.sum(axis=0) / sizes.sum(axis=0)) / (sizes + 5)
        jacobians = np.nansum(np.log(values**2 + own**2), axis=0) if own.any() else 0
        fits.append(-0.5 * ((sizes * np.log(variances + 1e-300)).sum(axis=0) + jacobians))
    return np.array(fits)


def _explained(tried: np.ndarray, others: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """What each tried column's log-likelihood gains from its correlations with the other columns.

    A transform that makes a column symmetric may also bend its relation to another one.
    """
    (n, d), residuals = tried.shape, []
    for values in tried, others:
        seen, values = ~np.isnan(values), np.nan_to_num(values)
        apart = (values - groups.T @ (groups @ values / (groups @ seen + 1e-9))) * seen
        residuals.append(apart / np.maximum(np.linalg.norm(apart, axis=0), 1e-300))
    # The ridge stands for the correlations that chance gives.
    precisions = np.linalg.inv(residuals[1].T @ residuals[1] + np.eye(d) * d / n)
    products = residuals[1].T @ residuals[0]
    slopes = precisions @ products
    shares = (products * slopes).sum(axis=0) - slopes.diagonal() ** 2 / precisions.diagonal()
    return np.asarray(-0.5 * n * np.log(np.maximum(1 - shares, 1e-6)))
