"""Bounded sums for the families of tables: a count, moments, and tallies.

The three share a record's length of 1 between them. Each family's own M-step then makes valid
components from what the noisy sums suggest.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.families.gaussian.parameters import (
    GaussianComponents,
    Moments,
    diagonal,
    per_component,
    squares,
)
from dmc_dask.families.mixed import Mixed
from dmc_dask.families.mixed.parameters import MixedMoments
from dmc_dask.families.tabular import Tabular, discrete
from dmc_dask.families.tabular.coding import Coding
from dmc_dask.families.tabular.parameters import TabularSums
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.bounded import moments, tallies
from dmc_dask.privacy.bounded.base import SENSITIVITY, BoundedSums
from dmc_dask.records.blocks import Table
from dmc_dask.records.schema import Schema, column_key

_CORRELATED, _MOST_CORRELATED = ("full", "tied"), 1000
_NUMBER = 2.0  # A number has a mean and a variance, so it gets twice a tallied column's part.
_MANY = 1e6  # records behind a model that is set, not estimated, so that no M-step shrinks it


@dataclass(frozen=True)
class BoundedTables(BoundedSums):
    family: Gaussian | Mixed | Tabular

    needs_limits = True

    def check(self, schema: Schema, sparse: bool) -> None:
        correlated = not isinstance(self.family, Tabular) and self.family.covariance in _CORRELATED
        if sparse or (correlated and len(schema.numeric) > _MOST_CORRELATED):
            raise DmcError("Sparse or very wide rows need the vmf family.")

    def first(self, schema: Schema, limits: np.ndarray | None, sparse: bool) -> Model:
        family: Any = self.family
        assert limits is not None
        values, named = np.linspace(limits[0], limits[1], 101), [*map(column_key, schema.numeric)]
        if isinstance(family, Tabular):  # What the settings leave open is a plain number.
            types = dict.fromkeys(named, "number") | dict(family.types)
            transforms = dict.fromkeys(named, "none") | dict(family.transforms)
            ranges = dict(zip(named, limits.T.tolist(), strict=True))
            family = replace(family, types=types, transforms=transforms, ranges=ranges)
            for j, name in enumerate(named):
                if types[name] != "number":
                    values[:, j] = values[:, j].round().clip(*_VALUES.get(types[name], _ANY))
                elif transforms[name] != "none":  # even on a logarithmic scale, three decades deep
                    scale = np.abs(limits[:, j]).max() / 1000
                    ends = np.arcsinh(limits[:, j] / scale)
                    values[:, j] = scale * np.sinh(np.linspace(ends[0], ends[1], 101))
        codes = np.tile(schema.slot_bounds[:-1].astype(np.int32), (len(values), 1))
        base = family.survey(Table(schema, values, codes))
        table = _Table(Model(self.family, schema, np.ones(1), base))
        low, high = table.forward(limits)
        base = replace(base, floor=np.zeros(len(named)))
        base.floor[table.code.continuous] = (1e-6 * (high - low)) ** 2
        variances = (high - low) ** 2 / 12
        covariances = np.diag(variances) if table.gaussian.correlated else variances
        even = [np.full(each.shape, 1 / each.size) for each in table.shares]
        table = _Table(replace(table.model, components=base))
        return table.set_to(np.full(1, _MANY), (low + high)[None] / 2, covariances[None], even)

    def width(self, model: Model) -> int:
        return int(_table(model).ends[-1])

    def count_unit(self, model: Model) -> float:
        return _table(model).units[0]

    def sums(self, model: Model, block: Any, groups: np.ndarray) -> np.ndarray:
        table, k = _table(model), model.n_components
        count, number, tally = (unit * SENSITIVITY for unit in table.units)
        numbers, columns = table.coded(block)
        parts = [np.bincount(groups, minlength=k) * int(count)]
        if numbers.shape[1]:
            each = (moments.sums(table.gaussian, j, numbers[groups == j], number) for j in range(k))
            parts.append(np.array([*each]).astype(np.int64))
        for shares, cells in zip(table.shares, columns, strict=True):
            parts.append(tallies.sums(shares, cells, groups, tally))
        return np.column_stack(parts)

    def update(
        self, model: Model, counts: np.ndarray, sums: np.ndarray, noise: float, limits: Any
    ) -> Model:
        table, errors = _table(model), noise / counts[:, None]
        (_, number, tally), gaussian = table.units, table.gaussian
        _, numeric, *tallied = np.split(sums / counts[:, None], table.ends[:-1], axis=1)
        means, covariances = gaussian.means, gaussian.covariances
        if numeric.size:
            moved = moments.update(gaussian, numeric / number, errors / number)
            means, covariances = moments.within(*moved, table.forward(limits))
        shares = [
            tallies.update(old, own / tally, errors / tally, model.weights, knots)
            for old, own, knots in zip_longest(table.shares, tallied, table.knots)
        ]
        return table.set_to(counts, means, covariances, shares)

    def parted(self, model: Model, n_pairs: int, limits: Any, rng: np.random.Generator) -> Model:
        table = _table(model)
        gaussian, offsets = table.gaussian, np.zeros(table.gaussian.means.shape)
        if offsets.size:
            widths = np.diff(table.forward(limits), axis=0)[0]
            half = moments.half_offsets(gaussian[np.arange(n_pairs)], widths, rng)
            offsets[: 2 * n_pairs] = np.r_[half, -half]
        covariances = gaussian.covariances - gaussian.correlated * squares(
            offsets, gaussian.correlated
        )
        shares = tallies.parted(table.shares, n_pairs, rng)
        return table.set_to(model.weights * _MANY, gaussian.means + offsets, covariances, shares)

    def least_count(self, model: Model, noise: float) -> float:
        table = _table(model)
        (_, number, tally), d = table.units, len(table.code.continuous)
        # A share is then known to about a tenth.
        return (
            moments.least_count(d, noise / number) if d > len(table.shares) else 8 * noise / tally
        )

    def without(self, model: Model, absent: np.ndarray) -> Model:
        components: Any = model.components
        numeric, categorical = np.split(absent, [len(model.schema.numeric)])
        if isinstance(self.family, Tabular):
            components = replace(components, means=np.where(numeric, np.nan, components.means))
        else:
            components = components.without(np.broadcast_to(numeric, components.means.shape))
        if categorical.any():
            known = ~categorical.repeat(np.diff(model.schema.slot_bounds))
            components = replace(components, probabilities=components.probabilities * known)
        return replace(model, components=components)


_ANY = (-np.inf, np.inf)
_VALUES = {"flag": (0, 1), "count": (0, np.inf)}


class _Table:
    """A model of any of these families, as a Gaussian and the shares of some tallied columns.

    Those are the discrete numeric columns, and then the categorical ones. A level that is not
    public counts as missing.
    """

    def __init__(self, model: Model) -> None:
        own: Any = model.components
        self.model, self.components, self.tabular = model, own, isinstance(model.family, Tabular)
        plain = np.zeros((len(model.schema.numeric), 3))
        self.code: Coding = own.code if self.tabular else Coding.of(plain)
        self.gaussian: GaussianComponents = own.gaussian if self.tabular else own
        self.knots = [
            tallies.knots_of(steps, count=low == 0)
            for steps, low in zip(self.code.steps, self.code.lows, strict=True)
        ]

    @cached_property
    def shares(self) -> list[np.ndarray]:
        """(components, cells) for each tallied column."""
        values, slots = self.code.bounds, self.model.schema.slot_bounds
        found = [
            self.components.chances[:, values[j] : values[j + 1]] @ tallies.rounding(knots)
            for j, knots in enumerate(self.knots)
        ]
        for start, end in zip(slots[:-1], slots[1:] - 1, strict=True):
            found.append(self.components.probabilities[:, start:end])
        return found

    @cached_property
    def ends(self) -> np.ndarray:
        """Of the count, the moments and each column's tallies, among a component's sums."""
        n_moments = self.gaussian.means[0].size + self.gaussian.covariances[0].size
        return np.cumsum([1, n_moments, *(each.shape[1] for each in self.shares)])

    @cached_property
    def units(self) -> tuple[float, float, float]:
        """A record's length in the count, in all the moments, and in each column's tallies."""
        numbers, count = _NUMBER * len(self.code.continuous), 0.3 if self.shares else 0.2
        part = np.sqrt(0.999 * (1 - count**2) / (numbers + len(self.shares)))
        return count, part * np.sqrt(numbers), part

    def forward(self, values: np.ndarray) -> np.ndarray:
        return self.code.forward(values)

    def coded(self, block: Table) -> tuple[np.ndarray, list[np.ndarray]]:
        """The continuous columns, and each tallied column's cells."""
        coded, slots = self.code.encode(block), block.schema.slot_bounds
        columns = [
            tallies.rounded(codes - start, knots)
            for codes, start, knots in zip(
                coded.codes.T, self.code.bounds, self.knots, strict=False
            )
        ]
        for codes, start, end in zip(block.codes.T, slots, slots[1:], strict=False):
            columns.append(np.where((codes < 0) | (codes == end - 1), -1, codes - start))
        return coded.numbers.values, columns

    def set_to(
        self,
        counts: np.ndarray,
        means: np.ndarray,
        covariances: np.ndarray,
        shares: list[np.ndarray],
    ) -> Model:
        """The M-step on the statistics of records that have these moments and shares."""
        model, sizes, n_discrete = self.model, counts[:, None], len(self.knots)
        shifts, none = means - self.gaussian.filled[0], 0 * sizes[:, :0]
        second = covariances + squares(shifts, covariances.ndim == 3)
        sums: Any = Moments(
            shifts * sizes, second * per_component(counts, second), sizes + 0 * shifts
        )
        levels = (
            np.hstack([none, *(np.c_[each, 0 * sizes] for each in shares[n_discrete:])]) * sizes
        )
        if isinstance(model.family, Mixed):
            sums = MixedMoments.of(sums, levels)
        elif self.tabular:
            code, k = self.code, len(counts)
            # The mean of sinh(z) for a Gaussian z is sinh(its mean) exp(its variance / 2).
            growth = np.exp(diagonal(covariances)[:, code.bent].clip(0, 100) / 2)
            plain = code.backward(means[:, code.bent]) * growth
            plain = (plain - self.components.means[:, code.transformed]) * sizes
            features = np.zeros((k, 0, discrete.N_FEATURES))
            if n_discrete:
                # Only the change is put on the knots, so that rounding does not widen a column.
                held = self.components.chances.copy()
                for j, knots in enumerate(self.knots):
                    held[:, code.bounds[j] + knots] += shares[j] - self.shares[j]
                features = discrete.summed(code, held * sizes, discrete.features(code))
            factors = np.zeros((k, 0, 0)), np.zeros((k, means.shape[1], 0))
            sums = TabularSums(sums.first, sums.second, plain, *factors, features, levels)
        moved = model.family.maximise(self.components, counts, sums)
        return Model.of_counts(model.family, model.schema, counts, moved)


_table = lru_cache(maxsize=2)(_Table)  # Every site of a process is asked about the same model.
