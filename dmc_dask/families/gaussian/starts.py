"""What a start needs: points for k-means, and the moments of given groups."""

import numpy as np

from dmc_dask.families.gaussian.parameters import GaussianComponents
from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.kernels.sorting import sorted_columns
from dmc_dask.records.blocks import Table


def features(base: GaussianComponents, sample: Table, tame: bool, scaled: bool) -> np.ndarray:
    """Centred points, with missing cells at the centre.

    tame: draw far values in, so that outliers do not take all the centres.
    scaled: free them of their units.
    """
    deviations = sample.values - base.means
    if not sample.complete:
        deviations = np.nan_to_num(deviations)
    excerpt = sorted_columns(deviations[:: max(1, len(sample) // 1000)])
    low, high = excerpt[len(excerpt) // 100], excerpt[-1 - len(excerpt) // 100]
    scales = np.sqrt(np.clip(excerpt, low, high).var(axis=0) + base.floor)
    if tame:
        _draw_in(deviations, low - 2 * scales, high + 2 * scales, scales)
    if scaled:
        deviations /= _units(excerpt, scales, base.floor)
    return deviations


def _units(ordered: np.ndarray, scales: np.ndarray, floor: np.ndarray) -> np.ndarray:
    """Each column's spread without the space between its clusters.

    By its deviation alone, a column with one far cluster would count for less than pure noise.
    """
    marks = ordered[np.linspace(0, len(ordered) - 1, 21).round().astype(int)]
    # For a normal column, the median width of a twentieth of the values is 0.157 deviations.
    widths = np.median(np.diff(marks, axis=0), axis=0) / 0.157
    units = np.maximum(np.sqrt(widths**2 + floor), scales / 8)
    return np.where((widths > 0) & (units < scales / 2), units, scales)


@kernel
def _draw_in(values: np.ndarray, low: np.ndarray, high: np.ndarray, units: np.ndarray) -> None:
    for row in values:
        for j in range(len(row)):
            if row[j] < low[j] or row[j] > high[j]:
                bound = low[j] if row[j] < low[j] else high[j]
                row[j] = bound + units[j] * np.arcsinh((row[j] - bound) / units[j])


def column_moments(sample: Table, groups: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each group's means and variances over its observed cells; NaN where it has none."""
    values = plain(sample.values)
    weights = plain(sample.record_weights())
    groups, zeros = groups.astype(np.int64), np.zeros((k, values.shape[1]))
    with np.errstate(invalid="ignore"):
        mass, sums, _ = _column_sums(values, weights, groups, zeros)
        means = sums / mass
        return means, _column_sums(values, weights, groups, means)[2] / mass


@kernel
def _column_sums(
    values: np.ndarray, weights: np.ndarray, groups: np.ndarray, centres: np.ndarray
) -> np.ndarray:
    """Of the observed cells: the weights, the deviations from `centres`, and their squares."""
    sums = np.zeros((3, *centres.shape))
    for i in range(len(values)):
        g = np.uint64(groups[i])
        for j in range(values.shape[1] if weights[i] > 0 else 0):
            seen = not np.isnan(values[i, j])
            deviation = values[i, j] - centres[g, j] if seen else 0.0
            sums[0, g, j] += weights[i] if seen else 0.0
            sums[1, g, j] += weights[i] * deviation
            sums[2, g, j] += weights[i] * deviation * deviation
    return sums
