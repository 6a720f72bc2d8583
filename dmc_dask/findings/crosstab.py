"""Columns by group, as one array that adds over blocks and sites: moments, histograms, levels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.kernels.simd import LANES, if_above, item, load, maximum, minimum, splat, store
from dmc_dask.privacy.cells import Key
from dmc_dask.records.blocks import Table
from dmc_dask.records.schema import Schema, column_key

_MOMENTS = 4  # missing cells, deviations, their squares up to _CORE, and the rest of the squares
_CORE = 3.5**2  # Few squares are larger, so the rest can have coarser noise at little cost.
_UNITS = 8  # One person moves an entry by at most this many of its units.
_UNCLIPPED = 1e6  # scales: without protection, only the range of a secure sum sets a limit
_ENTRIES = 1 << 20  # in the histograms of a wide table
_SURPLUS = 3  # A long tail may have so many times the squares that a rough histogram gives it.
_KEYED_ROWS = 256


@dataclass(frozen=True, eq=False)
class Rulers:
    """How each group's numbers are measured. No real record plays a part in it.

    centres, scales: (groups, columns). reaches: (2, groups, columns), how many scales below and
    above the centre a value is clipped. edges: (groups, columns, bins + 1); the outer bins are
    open. steps: the spacing of each column's values, or 0.
    """

    centres: np.ndarray
    scales: np.ndarray
    reaches: np.ndarray
    edges: np.ndarray
    steps: np.ndarray

    @classmethod
    def of(
        cls, draws: np.ndarray, steps: np.ndarray, floors: np.ndarray, sizes: np.ndarray | None
    ) -> Rulers:
        """draws: (groups, columns, m) virtual values. floors: each column's least scale.

        sizes: about how many people each group has; None without protection.
        """
        ordered, (n_groups, n_columns, m) = np.sort(np.nan_to_num(draws)), draws.shape
        centres = ordered.mean(axis=2)
        # A flag counts as if half of the group held it, so that its noise hides a few holders.
        scales = np.maximum(ordered.std(axis=2), np.maximum(floors, steps / 2))
        scales = np.where(scales > 1e-9 * np.abs(centres), scales, 1e-3 * np.fmax(abs(centres), 1))
        if sizes is None:
            reaches, n_edges = np.full((2, *centres.shape), _UNCLIPPED), 63
        else:
            # A normal's 99.5% point is 2.6 deviations out. A longer tail gets a longer reach.
            tails = np.abs(ordered[..., [m // 200, -1 - m // 200]] - centres[..., None]) / 2.6
            radii = 1.5 * np.maximum(sizes, 10)[:, None] ** 0.25  # 5.6 at 200 people
            reaches = radii * np.maximum(np.moveaxis(tails, 2, 0) / scales, 1)
            n_edges = int(np.clip(sizes.mean() / 30, 5, 27))  # Each bin brings its own noise.
        n_edges = min(n_edges, max(_ENTRIES // max(n_groups * n_columns, 1), 3))
        inner = ordered[..., (np.linspace(0.06, 0.94, n_edges) * m).astype(int)]
        return cls(centres, scales, reaches, _edges(ordered, inner, steps), steps)

    def edges_at_reach(self) -> Rulers:
        """With three bins, of which the outer ones count the values that are clipped."""
        below, above = self.reaches * self.scales
        edges = self.centres[..., None] + np.stack([-below, -below, above, above], axis=2)
        return replace(self, edges=edges)

    @cached_property
    def units(self) -> np.ndarray:
        """(groups, columns, entries): in these, noise of one size suits every entry."""
        units = np.ones((*self.centres.shape, _MOMENTS + self.edges.shape[2] - 1))
        reach = self.reaches.max(axis=0)
        exact = reach >= _UNCLIPPED
        units[..., 1] = np.where(exact, 1, np.maximum(reach / _UNITS, 1))
        units[..., 2] = 2
        units[..., 3] = np.where(exact, 1e4, np.maximum(reach**2 / _UNITS, 2))
        return units


def _edges(ordered: np.ndarray, inner: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Zeros get a bin of their own, and the values of a stepped column lie between the edges."""
    low, high, step = ordered[..., :1], ordered[..., -1:], steps[:, None]
    zero = np.where((low <= 0) & (high >= 0), [-1e-300, 0], inner[..., :1])
    smooth = np.concatenate([low, inner, zero, high], axis=2)
    middle = ordered[..., [ordered.shape[2] // 2]]
    points = np.concatenate([low - step, inner, middle - step, middle, high + step], axis=2)
    stepped = (np.round(points / np.where(step > 0, step, 1)) + 0.5) * step
    # The lowest bin is at least a step wide, and else reaches no lower than the model's values do.
    stepped[..., 0] = np.minimum(stepped[..., 0], stepped[..., 1:].min(axis=2) - steps)
    return np.sort(np.where(step > 0, stepped, smooth))


@dataclass(frozen=True, eq=False)
class CrossTable:
    """A group's entries: its size; each number's moments and bins; each level; missing levels."""

    schema: Schema
    rulers: Rulers

    @cached_property
    def units(self) -> np.ndarray:
        numbers, schema = self.rulers.units, self.schema
        ones = np.ones((len(numbers), 1 + len(schema.slots) + len(schema.categorical)))
        return np.hstack([ones[:, :1], numbers.reshape(len(numbers), -1), ones[:, 1:]])

    def tally(self, table: Table, groups: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """(groups, entries), in their units."""
        rulers, sums = self.rulers, np.zeros(self.units.shape)
        _tally(
            plain(table.values), plain(table.codes, np.int32), plain(groups, np.int64),
            plain(weights), self._packed_rulers, sums,
        )  # fmt: skip
        return sums / self.units if rulers.centres.size else sums

    @cached_property
    def _packed_rulers(self) -> np.ndarray:
        """(groups, 4 + inner edges, columns padded to whole vectors), as `_tally` reads them."""
        rulers, (below, above) = self.rulers, self.rulers.reaches
        inner = np.moveaxis(rulers.edges[..., 1:-1], 2, 0)
        rows = np.stack([rulers.centres, 1 / rulers.scales, -below, above, *inner], axis=1)
        return plain(np.pad(rows, [(0, 0), (0, 0), (0, -rows.shape[2] % LANES)]))

    def keys(self, first: Table, secret: bytes, alike: Sequence[str] = ()) -> list[Key]:
        """For the lasting noise, from a site's first rows. A column's keys rest on it alone.

        alike: categorical columns that get the same noise, lest they be averaged.
        """
        first, schema, width = first[:_KEYED_ROWS], self.schema, self.rulers.units.shape[2]
        numbers = zip(schema.numeric, first.values.T, strict=True)
        keys = [(column_key(name).encode() + cells.tobytes(), width) for name, cells in numbers]
        # Where the level changes from row to row does not depend on how the levels are numbered.
        changes = zip(schema.categorical, np.diff(first.codes, axis=0).T != 0, strict=True)
        own = {name: column_key(name).encode() + rows.tobytes() for name, rows in changes}
        own |= dict.fromkeys(alike, secret)
        keys += [(own[name] + repr(level).encode(), 1) for name, level in schema.slots]
        return [(secret + b"size", 1), *keys, *((own[name], 1) for name in schema.categorical)]

    def read(self, total: np.ndarray, variance: float) -> Cells:
        """variance: of the noise on each entry."""
        sums, shape = total * self.units, self.rulers.units.shape
        ends = np.cumsum([1, shape[1] * shape[2], len(self.schema.slots)])
        sizes, numbers, levels, gaps = np.split(sums, ends, axis=1)
        return Cells(self, sizes[:, 0], numbers.reshape(shape), levels, gaps, variance)


@dataclass(frozen=True, eq=False)
class Cells:
    """The total of a cross table, with the groups first in each array."""

    table: CrossTable
    sizes: np.ndarray
    numbers: np.ndarray
    levels: np.ndarray
    missing_levels: np.ndarray
    variance: float

    def of_levels(self, column: str) -> np.ndarray:
        """(groups, levels), with any unlisted level last."""
        schema = self.table.schema
        j = schema.categorical.index(column)
        return self.levels[:, schema.slot_bounds[j] : schema.slot_bounds[j + 1]]

    @property
    def missing(self) -> np.ndarray:
        return self.numbers[..., 0]

    @cached_property
    def observed(self) -> np.ndarray:
        """(groups, columns): the people with a number."""
        return np.asarray(self.sizes[:, None] - self._clear_part(0))

    @property
    def sums(self) -> np.ndarray:
        """Of the deviations from the centres, in the user's units."""
        return np.asarray(self.numbers[..., 1] * self.table.rulers.scales)

    @property
    def squares(self) -> np.ndarray:
        return np.asarray(
            (self.numbers[..., 2] + self._clear_part(3)) * self.table.rulers.scales**2
        )

    def is_cut_off(self, j: int, typical: np.ndarray) -> bool:
        """Whether clipping hides the mean of column j, whose ruler has `edges_at_reach`.

        Many clipped values show in the outer bins. A few show only in the squares, beside those of
        the `typical` values that set the ruler.
        """
        rulers, totals = self.table.rulers, self.numbers[:, j].sum(axis=0)
        below, above = rulers.reaches[:, 0, j]
        noise, clipped = np.sqrt(self.variance * len(self.sizes)), totals[[_MOMENTS, -1]].max()
        squares = ((typical - rulers.centres[0, j]) / rulers.scales[0, j]).clip(-below, above) ** 2
        expected = (squares - _CORE).clip(0).mean() * self.observed[:, j].sum()
        surplus = totals[3] - _SURPLUS * expected - 3 * noise * rulers.units[0, j, 3]
        no_tail = clipped > noise or not np.ptp(typical)  # A tail that thins out has squares too.
        few = no_tail and surplus > max(below, above) ** 2 - _CORE
        return bool(few or clipped > 3.5 * noise + 0.5)

    def noise_on(self, moment: int) -> np.ndarray:
        """The deviation of the noise on `sums` (1) or `squares` (2)."""
        rulers = self.table.rulers
        return np.asarray(
            np.sqrt(self.variance) * rulers.units[..., moment] * rulers.scales**moment
        )

    def quantiles(self, shares: Sequence[float]) -> np.ndarray:
        """(shares, groups, columns), by interpolation within the bins."""
        edges, step = self.table.rulers.edges, self.table.rulers.steps
        widths = np.diff(edges)
        below = np.cumsum(self.numbers[..., _MOMENTS:] * self._possible, axis=2)
        below = np.concatenate([0 * below[..., :1], below], axis=2)
        below = np.maximum.accumulate(below / np.maximum(below[..., -1:], 1e-9), axis=2)
        found = []
        for share in shares:
            at = np.clip((below < share).sum(axis=2, keepdims=True) - 1, 0, widths.shape[2] - 1)
            low, high, edge, width = (
                np.take_along_axis(a, i, axis=2)[..., 0]
                for a, i in ((below, at), (below, at + 1), (edges, at), (widths, at))
            )
            value = edge + width * np.clip((share - low) / np.maximum(high - low, 1e-12), 0, 1)
            rounded = np.round(value / np.where(step > 0, step, 1)) * step
            found.append(np.where(step > 0, rounded, value * (np.abs(value) > 1e-299)) + 0.0)
        return np.array(found)

    @property
    def rank_noise(self) -> np.ndarray:
        """Its deviation on the share of the people who lie below a middle quantile."""
        return np.asarray(np.sqrt(self.variance * self._possible.sum(axis=2)) / 2 / self.observed)

    @cached_property
    def _possible(self) -> np.ndarray:
        """The bins that can hold anyone."""
        possible = np.diff(self.table.rulers.edges) > 0
        possible[..., [0, -1]] = True
        return np.asarray(possible)

    def _clear_part(self, entry: int) -> np.ndarray:
        """Of an entry that is mostly 0: nothing within twice its noise, and most beyond it."""
        found = np.maximum(self.numbers[..., entry], 1e-100)
        noise = self.variance * self.table.rulers.units[..., entry] ** 2
        return np.asarray(found * np.maximum(1 - 4 * noise / found**2, 0))


@kernel
def _tally(
    values: np.ndarray,
    codes: np.ndarray,
    groups: np.ndarray,
    weights: np.ndarray,
    rulers: np.ndarray,
    sums: np.ndarray,
) -> None:
    """A vector holds LANES of a record's numbers."""
    (n_groups, n_rows, padded), n_numbers = rulers.shape, values.shape[1]
    width = _MOMENTS + n_rows - 3
    first_slot, first_gap = 1 + n_numbers * width, sums.shape[1] - codes.shape[1]
    moments, bins = np.zeros((n_groups, _MOMENTS, padded)), np.empty(padded)
    last = np.zeros(LANES)
    for i in range(len(groups)):
        g, weight = groups[i], weights[i]
        sums[g, 0] += weight
        for j in range(0, n_numbers, LANES):
            if i * n_numbers + j + LANES <= values.size:
                value = load(values, i * n_numbers + j)
            else:  # A whole vector would reach past the end of the array.
                for lane in range(n_numbers - j):
                    last[lane] = item(values, i * n_numbers + j + lane)
                value = load(last, 0)
            at, seen = g * n_rows * padded + j, if_above(value, -np.inf, weight, 0.0)
            z = (value - load(rulers, at)) * load(rulers, at + padded)
            z = minimum(maximum(z, load(rulers, at + 2 * padded)), load(rulers, at + 3 * padded))
            core, place = minimum(z * z, _CORE), splat(0.0)
            for row in range(4, n_rows):
                place += if_above(value, load(rulers, at + row * padded), 1.0, 0.0)
            store(bins, j, place)
            at = g * _MOMENTS * padded + j
            for moment in weight - seen, seen * z, seen * core, seen * (z * z - core):
                store(moments, at, load(moments, at) + moment)
                at += padded
        for j in range(n_numbers):
            at = 1 + j * width + _MOMENTS + np.int64(bins[j])
            sums[np.uint64(g), np.uint64(at)] += 0.0 if np.isnan(values[i, j]) else weight
        for j in range(codes.shape[1]):
            sums[g, first_gap + j if codes[i, j] < 0 else first_slot + codes[i, j]] += weight
    for g in range(n_groups):
        for j in range(n_numbers):
            for m in range(_MOMENTS):
                sums[g, 1 + j * width + m] = moments[g, m, j]
