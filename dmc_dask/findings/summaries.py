"""What one site says of each of its columns, so that the sites can be set side by side.

It is about that site alone, so it is grouped more coarsely than a sum. A quantile is the mean of
`min_records` neighbouring people, far from either end, and is then moved by noise. A value or a
level is named only if more than `min_records` people hold it. The noise grows with the number of
columns until the summary is held to `max_auc`, so a small site says less, or nothing.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmc_dask.findings.features import OTHER
from dmc_dask.kernels.seeds import generator
from dmc_dask.kernels.sorting import by_column
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.blur import seeded
from dmc_dask.records.blocks import Block, Sequences, Table
from dmc_dask.records.cells import level_name
from dmc_dask.records.schema import Schema, column_key

SHARES = np.arange(1, 20) / 20
MAX_COLUMNS = 1000  # Of a wider table, only the first are compared.
MAX_LEVELS = 50
_SAMPLED_CELLS = 1 << 17
_CODED = 12  # A column with no more different whole numbers than this holds codes or scores.
# The sizes that the noise can have, in standard errors. Each adds new noise to the one before, so
# two summaries of one column say no more than the finer of them.
_ERRORS = 2.0 ** (np.arange(-3, 5) / 2)
_NINES = [sign * (10.0**digits - 1) for digits in range(1, 10) for sign in (1, -1)]
# What is often typed for "not measured".
CODES = np.array(sorted([0, -1, 77, 88, 98, 99.9, 777, 888, 997, 998, 999.9, 8888, *_NINES]))


@dataclass(frozen=True)
class ColumnSummary:
    """people: about how many have a value. missing: the share that have none.

    worth: how many people would tell as much without noise.
    quantiles: of a number, at SHARES and without any `codes`; None where too few lie beyond.
    levels: the share of each common level, or of each value of a column of a few whole numbers.
        Those that a study does not list are together under OTHER.
    codes: the share of each value such as 999 that stands apart from the others.
    """

    name: str
    people: float
    missing: float
    worth: float
    quantiles: tuple[float | None, ...] = ()
    levels: tuple[tuple[str, float], ...] = ()
    codes: tuple[tuple[float, float], ...] = ()

    @property
    def noise(self) -> float:
        """Two deviations of that on a share of a half, or on the rank of the median."""
        return float(np.sqrt(2 * max(1 / self.worth - 1 / self.people, 0))) if self.worth else 0.0


def sample_size(schema: Schema) -> int:
    """Of the records to summarise. 2,000 put each quartile within a thirtieth of a deviation."""
    return max(_SAMPLED_CELLS // len(schema.columns), 2000)


def summarise(
    samples: Sequence[Block], people: float, least: int, leak: float = np.inf
) -> list[ColumnSummary]:
    """samples: of a site's records and of its outcomes, weighted by person.

    people: how many the site has in all. leak: as `Privacy.leak`.
    """
    tables = [_as_rows(sample) for sample in samples if isinstance(sample, Table | Sequences)]
    # Even the coarsest summary spends a tenth of a parameter on each column.
    if (
        people < 2 * least
        or sum(len(t.schema.columns[:MAX_COLUMNS]) for t in tables) > 10 * leak * people
    ):
        return []
    columns = [column for table in tables for column in _columns(table, people, least)]
    # A member shows in p parameters of n people by about p / n. Noise takes parameters away:
    # of a distribution's, the j-th finest has a sampling variance of 8 / j^2 squared errors.
    curves, shares = np.sum([column.parameters for column in columns] or [(0, 0)], axis=0)
    kept = (1 / (1 + np.outer(_ERRORS, np.arange(1, 20)) ** 2 / 8)).sum(axis=1)
    hidden = curves * kept + shares / (1 + _ERRORS**2) <= leak * people
    # A summary that is worth fewer people than the smallest cell would only mislead.
    enough = np.flatnonzero(hidden & (people / (1 + _ERRORS**2 / 2) >= least))
    return (
        [column.summary(enough[0] + 1 if least else 0) for column in columns] if len(enough) else []
    )


def summarise_model(model: Model, people: float) -> list[ColumnSummary]:
    """The model's own view of its columns, where a site has given nothing else."""
    if model.family.allows_sparse:
        return []
    drawn, _ = model.draw(20 if model.family.sequential else 200, generator(0, "summary"))
    absent = model.absent_columns()
    return [
        # What a release leaves unnamed are its rare levels, and not ones that a study lacks.
        replace(column, levels=tuple(each for each in column.levels if each[0] != OTHER))
        for column in summarise([drawn], min(people, 100), 0)
        if column.name not in absent
    ]


def _as_rows(block: Table | Sequences) -> Table:
    if isinstance(block, Table):
        return block
    return block.steps.reweighted((block.record_weights() / block.lengths).repeat(block.lengths))


def _columns(table: Table, people: float, least: int) -> Iterator[_Column]:
    schema, weights = table.schema, table.record_weights()
    cells = dict(zip(schema.numeric, by_column(table.values[:, :MAX_COLUMNS]), strict=False))
    cells |= zip(schema.categorical, np.where(table.codes < 0, np.nan, table.codes).T, strict=True)
    names = [level for _, level in schema.slots]
    for name in schema.columns[:MAX_COLUMNS]:
        yield _Column(
            name, cells[name], weights, people, least, names if name in schema.levels else None
        )


class _Column:
    """Its different values in order, and how many of the sampled people hold each.

    names: of the levels that its cells number, if it is a category.
    """

    def __init__(
        self,
        name: str,
        cells: np.ndarray,
        weights: np.ndarray,
        people: float,
        least: int,
        names: list[str | None] | None,
    ) -> None:
        known = ~np.isnan(cells)
        self.values, places = np.unique(cells[known], return_inverse=True)
        self.holders = np.bincount(places, weights[known]).astype(float)
        self.name, self.people, self.least, self.names = name, people, least, names
        self.sampled = float(weights.sum())
        # The noise follows from the column alone, so asking for others cannot renew it.
        own = (b"" if names else self.values.tobytes()) + places.tobytes() + known.tobytes()
        self._secret = hashlib.sha256(own).digest()
        listed = np.argsort(-self.holders, kind="stable")[:MAX_LEVELS]
        if names is None:
            listed = listed[self.values[listed] % 1 == 0][:_CODED]
            listed = listed[: _CODED * (self.holders[listed].sum() > 0.95 * self.holders.sum())]
        self._listed = np.sort(listed)

    @property
    def parameters(self) -> tuple[int, int]:
        """How many distributions of numbers it gives, and how many free shares."""
        shares = max(int((self.holders[self._listed] >= self.least).sum()) - 1, 0)
        return int(self.names is None and not len(self._listed)), shares

    def summary(self, coarseness: int) -> ColumnSummary:
        """coarseness: how many of _ERRORS the noise goes through."""
        rng, least, holders = seeded(column_key(self.name), self._secret), self.least, self.holders
        # Above the default policy no request sets the size of this noise, so none can solve for it.
        margins, small = rng.normal(0, np.sqrt(min(least, 11) / 2), (2, MAX_LEVELS + len(CODES)))
        jitter = rng.normal(size=len(SHARES)) * (least > 0)
        steps = np.sqrt(np.diff(_ERRORS[:coarseness] ** 2, prepend=0))
        errors = np.tensordot(steps, rng.normal(size=(coarseness, 2, MAX_LEVELS)), 1)
        gaps = self.sampled - holders.sum() + small[-1]
        missing = round(float(gaps / self.sampled), 2) if gaps >= least else 0.0
        if (everyone := self.sampled * (1 - missing)) < max(least, 1e-9):
            return ColumnSummary(self.name, 0, 1.0, 0)
        people = float(round(self.people * (1 - missing)))
        worth = min(people, everyone) / (1 + (steps**2).sum() / 2)

        def common(
            places: np.ndarray, first: int, errors: np.ndarray
        ) -> Iterator[tuple[Any, float]]:
            """The values there that enough people hold. The margin hides just how many do."""
            own, held = slice(first, first + len(places)), holders[places]
            named = held - np.abs(margins[own]) >= least
            counts = np.maximum(held + small[own], least)[named]
            if len(counts) > 1:  # The errors move people among the named values, not to the rest.
                moved = np.maximum(counts + errors[: len(places)][named] * np.sqrt(counts), least)
                counts = moved * counts.sum() / moved.sum()
            shares = (counts / max(everyone, counts.sum())).round(3)
            return zip(self.values[places[named]].tolist(), shares.tolist(), strict=True)

        found = ColumnSummary(self.name, people, missing, float(worth))
        listed = list(common(self._listed, 0, errors[0]))
        if self.names is not None:
            named = ((self.names[int(code)] or OTHER, share) for code, share in listed)
            return replace(found, levels=tuple(named))
        spikes = np.flatnonzero(np.isin(self.values, CODES) & (holders >= max(least, 3)))
        spikes = spikes[np.array([self._apart(int(i)) for i in spikes], bool)]
        codes = tuple(common(spikes, MAX_LEVELS, np.zeros(len(CODES))))
        kept = ~np.isin(self.values, [value for value, _ in codes])
        return replace(
            found,
            quantiles=self._quantiles(kept, errors[1, : len(SHARES)], jitter, abs(margins[-1])),
            levels=tuple((level_name(value), share) for value, share in listed),
            codes=codes,
        )

    def _apart(self, place: int) -> bool:
        """Whether few others lie on its side of the way to their median, and that way is long."""
        values, holders = np.delete(self.values, place), np.delete(self.holders, place)
        if holders.sum() <= self.holders[place] / 10:
            return True
        value = self.values[place]
        median = values[np.searchsorted(holders.cumsum(), holders.sum() / 2)]
        near = holders[np.abs(values - value) < abs(median - value) / 2].sum()
        return bool(
            near < self.holders[place] / 4 and (abs(median - value) > 2 or len(values) > _CODED)
        )

    def _quantiles(
        self, kept: np.ndarray, errors: np.ndarray, jitter: np.ndarray, margin: float
    ) -> tuple[float | None, ...]:
        """errors: on the ranks, in standard errors of the median's. jitter: within each group."""
        values, holders = self.values[kept], self.holders[kept]
        total, half, ends = holders.sum(), max(self.least / 2, 1e-6), np.r_[0, holders.cumsum()]
        enough = np.minimum(SHARES, 1 - SHARES) * total - margin >= max(self.least, 1e-9)
        if not enough.any():
            return (None,) * len(SHARES)
        # Each group stays clear of the ends, so the few farthest records have no part in it.
        ranks = (SHARES * total + errors * np.sqrt(total) / 2).clip(1.8 * half, total - 1.8 * half)
        low, high = (np.searchsorted(ends[1:-1], ranks + side) for side in (-half, half))
        running = np.r_[
            0, ((values.clip(values[low.min()], None) - values[low.min()]) * holders).cumsum()
        ]
        sums = np.interp(ranks + half, ends, running) - np.interp(ranks - half, ends, running)
        means = (values[low.min()] + sums / (2 * half)).clip(values[low], values[high])
        moved = np.sort(means + jitter * (values[high] - values[low]) / 8)
        if len(self._listed):
            moved = moved.round() + 0.0  # Scores stay whole numbers.
        return tuple(q if ok else None for q, ok in zip(moved.tolist(), enough, strict=True))
