"""Where EM starts: groups of records by k-means, and a component for each."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmc_dask.families.gaussian.parameters import diagonal
from dmc_dask.families.gaussian.starts import column_moments, features
from dmc_dask.families.kmeans import leading_axes, starting_groups
from dmc_dask.families.mixed import levels
from dmc_dask.families.posterior import one_hot
from dmc_dask.families.tabular import estep, mstep
from dmc_dask.families.tabular.parameters import TabularComponents
from dmc_dask.families.wild import without_wild
from dmc_dask.records.blocks import BLOCK_CELLS, Table


def start(
    base: TabularComponents,
    sample: Table,
    k: int,
    rng: np.random.Generator,
    structure: str,
    turns: bool,
) -> tuple[np.ndarray, TabularComponents]:
    """turns: whether a wide table's axes and diagonal are fitted too, or stay the base's."""
    most = max(100 * k, 2 * BLOCK_CELLS // max(len(base.floor), 1))
    if len(sample) > most:
        sample = sample[np.sort(rng.choice(len(sample), most, replace=False))]
    groups = np.zeros(len(sample), np.intp)
    if k > 1:
        sample = without_wild(sample, base.code.encode(sample).numbers.values)
        points = _points(base, sample, rng.random() < 0.5, turns)
        groups = starting_groups(points, sample.record_weights(), k, rng)
    if base.factors and turns:
        numbers = base.code.encode(sample).numbers.values
        numbers = np.nan_to_num((numbers - base.gaussian.filled[0]) / base.gaussian.roots)
        axes = np.zeros(base.axes.shape)
        axes[base.code.continuous] = leading_axes(numbers, base.inner.shape[1], rng)
        base = replace(base, axes=axes)
    counts = np.bincount(groups, sample.weights).astype(float)
    components = of_groups(base, sample, groups, structure, turns)
    if sample.codes.size:  # A level that a start rules out would stay ruled out.
        tallies = components.smoothed(components.probabilities * counts[:, None], 1.0)
        components = replace(components, probabilities=components.normalised(tallies))
    return counts, components


def of_groups(
    base: TabularComponents, sample: Table, groups: np.ndarray, structure: str, turns: bool = True
) -> TabularComponents:
    """The component that fits each group."""
    first = at_groups(base, sample, groups, groups.max() + 1)
    responsibilities = one_hot(groups, len(first)) * sample.record_weights()
    counts = np.maximum(responsibilities.sum(axis=1), 1e-300)
    for _ in range(1 if sample.complete else 3):  # Gaps are filled in as the last step expects.
        sums = estep.sums(first, sample, responsibilities, np.ones(responsibilities.shape))
        first = mstep.maximise(first, counts, sums, structure, turns)
    return first


def at_groups(
    base: TabularComponents, sample: Table, groups: np.ndarray, k: int
) -> TabularComponents:
    """The base, moved to each group's means and variances, so that an EM step can fit it."""
    code = base.code
    first = base[np.zeros(k, np.intp)]
    locations, variances = column_moments(code.encode(sample).numbers, groups, k)
    usual, spreads = first.gaussian.filled
    locations = np.where(np.isnan(locations), usual, locations)
    if not base.factors:
        variances = np.maximum(
            np.where(np.isnan(variances), diagonal(spreads), variances), first.gaussian.floor
        )
        spreads = variances[:, :, None] * np.eye(usual.shape[1]) if spreads.ndim == 3 else variances
    means = first.means.copy()
    means[:, code.transformed] = 0 * means[:, code.transformed] + code.backward(
        locations[:, code.bent]
    )
    return first.with_numbers(locations, spreads, means=means)


def _points(base: TabularComponents, sample: Table, by_range: bool, turns: bool) -> np.ndarray:
    """Centred points for k-means.

    by_range: scale each column by its range, which favours those that hold separate groups over
    those with long tails (Milligan and Cooper, 1988). Neither scale suits every table.
    """
    code, parts = base.code, []
    coded = code.encode(sample)
    if base.factors and not turns:
        places = base.factors.places(coded.numbers).values
        parts.append(places - places.mean(axis=0))
    elif len(code.continuous):
        numbers = features(base.gaussian, coded.numbers, tame=True, scaled=True)
        parts.append(
            numbers / np.maximum(np.ptp(numbers, axis=0) / 4, 1e-9) if by_range else numbers
        )
    if len(code.discrete):
        # The square root steadies a count's variance.
        values = np.where(code.steps.repeat(code.steps + 1) < 16, code.values, code.values**0.5)
        chances, seen = base.chances[0], coded.codes >= 0
        means = np.add.reduceat(chances * values, code.bounds[:-1])
        variances = np.add.reduceat(chances * values**2, code.bounds[:-1]) - means**2
        # A rare flag would otherwise set its few holders further apart than any cluster.
        parts.append((values[coded.codes] - means) * seen / np.sqrt(np.maximum(variances, 0.16)))
    if sample.codes.size:
        parts.append(levels.features(base.probabilities[0], sample))
    return np.hstack(parts)
