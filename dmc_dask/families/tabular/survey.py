"""The base of a fit: the columns' coding, their variance floors, and one component for all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dmc_dask.families.gaussian.floors import column_floors
from dmc_dask.families.gaussian.parameters import GaussianComponents
from dmc_dask.families.mixed import levels
from dmc_dask.families.mixed.parameters import MixedComponents
from dmc_dask.families.tabular import starts
from dmc_dask.families.tabular.coding import LOW, SCALE, STEPS, Coding
from dmc_dask.families.tabular.columns import WIDE, Declared, choose_coding
from dmc_dask.families.tabular.parameters import TabularComponents
from dmc_dask.families.wild import tame_rows, without_wild
from dmc_dask.kernels.sorting import sorted_columns
from dmc_dask.records.blocks import BLOCK_CELLS, Table

_SURVEYED = 4000  # records that types and floors are judged by


def base_of(
    sample: Table, declared: Sequence[Declared], voted: np.ndarray | None = None
) -> TabularComponents:
    """voted: each column's scale, or NaN where it is to be chosen."""
    d, schema = sample.values.shape[1], sample.schema
    most = int(np.clip(BLOCK_CELLS // max(d, 1), 500, _SURVEYED))
    excerpt = sample[:: max(len(sample) // most, 1)]
    voted = np.full(d, np.nan) if voted is None else voted
    code = Coding.of(choose_coding(excerpt.values, declared, voted))
    numbers, floor = code.forward(excerpt.values), np.zeros(d)
    floor[code.continuous] = _floors(numbers[tame_rows(numbers)], d > WIDE)
    means = np.where(np.isnan(sample.values).all(axis=0), np.nan, 0)[None]
    spreads = np.ones((1, d)) if d > WIDE else np.eye(d)[None]
    unit = GaussianComponents(means, spreads, floor, np.zeros(d))
    blank = TabularComponents.of_gaussian(
        MixedComponents.of(unit, np.zeros((1, len(schema.slots))), schema)
    )
    blank = replace(blank, codings=code.array[None].copy())
    tame = without_wild(sample, code.encode(sample).numbers.values)
    base = starts.of_groups(blank, tame, np.zeros(len(tame), np.intp), "tied-diag")
    tallies = levels.tally(sample, sample.record_weights()[None])
    # With all its freedom, the base stands for the most that a component may come to hold.
    return replace(base, freedom=blank.freedom, probabilities=base.normalised(tallies))


def inherited(
    released: TabularComponents, weights: np.ndarray, virtual: Table, declared: Sequence[Declared]
) -> TabularComponents:
    """From the mean model and its virtual records."""
    # Sites saw real records. A sketch of a histogram would make a count of many a bounded score.
    steps = released.codings[released.coding.astype(int), :, STEPS]
    numbers = weights @ (~released.absent * np.where(steps, -1, 1)) > 0
    declared = [
        own._replace(type=own.type or "number") if number else own
        for own, number in zip(declared, numbers, strict=True)
    ]
    base = base_of(_rounded(released, weights, virtual), declared, _voted(released, weights))
    # Virtual records have none of the repeated values that raised the sites' floors.
    floor = np.maximum(base.floor, _recoded_floor(released, weights, base.code, virtual))
    probabilities = released.normalised(weights @ released.probabilities)[None]
    return replace(base, floor=floor, probabilities=probabilities)


def _rounded(released: TabularComponents, weights: np.ndarray, virtual: Table) -> Table:
    """With whole numbers in each column that most sites found to hold them.

    Else the draws of one site that took a count for a number would make it a number for all.
    """
    codings = released.codings[released.coding.astype(int)]
    lows, known = codings[:, :, LOW], ~released.absent
    whole = known & (codings[:, :, STEPS] > 0) & (codings[:, :, SCALE] == 1) & (lows % 1 == 0)
    at = np.flatnonzero(weights @ whole > weights @ known / 2)
    values, lowest = virtual.values.copy(), np.where(whole, lows, np.inf).min(axis=0)
    values[:, at] = np.maximum(values[:, at].round(), lowest[at])
    return replace(virtual, values=values)


def _voted(released: TabularComponents, weights: np.ndarray) -> np.ndarray:
    """Each column's scale by the sites' majority, who saw real records; NaN where none has one."""
    codings, known = released.codings, ~released.absent
    votes = np.zeros(codings.shape[:2])
    np.add.at(votes, released.coding.astype(int), known * weights[:, None])
    votes *= codings[:, :, STEPS] == 0
    bent = votes * (codings[:, :, SCALE] > 0)
    order = np.argsort(codings[:, :, SCALE], axis=0)
    below = np.take_along_axis(bent, order, axis=0).cumsum(axis=0)
    columns = np.arange(codings.shape[1])
    medians = codings[order[(below >= below[-1] / 2).argmax(axis=0), columns], columns, SCALE]
    return np.where(votes.any(axis=0), medians * (below[-1] >= votes.sum(axis=0) / 2), np.nan)


def _recoded_floor(
    released: TabularComponents, weights: np.ndarray, code: Coding, virtual: Table
) -> np.ndarray:
    """The sites' floors under another coding, as the same share of each column's variance."""
    values = np.nan_to_num(virtual.values[:: len(virtual) // 200 + 1])

    def variances(code: Coding) -> np.ndarray:
        found = np.zeros(values.shape[1])
        found[code.continuous] = code.forward(values).var(axis=0)
        return found

    theirs = sum(weights[at].sum() * variances(own.code) for at, own in released.by_coding())
    return np.asarray(released.floor * (variances(code) / np.where(theirs > 0, theirs, np.inf)))


def _floors(numbers: np.ndarray, wide: bool) -> np.ndarray:
    floor = column_floors(numbers)[0]
    if wide and numbers.size:
        # A column that seldom leaves one value would count for much more than all the others.
        ordered = sorted_columns(numbers)
        seldom = ordered[len(ordered) // 4] == ordered[len(ordered) * 3 // 4]
        ranges = np.fmax.reduce(numbers, axis=0) - ordered[0]
        floor = np.fmax(floor, seldom * (ranges / 6) ** 2)
    return floor
