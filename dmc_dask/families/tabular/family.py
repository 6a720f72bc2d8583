"""The default family."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from dmc_dask.errors import DataError, DmcError
from dmc_dask.families.base import Family, Trait
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.families.gaussian.family import without_empty
from dmc_dask.families.gaussian.floors import column_floors
from dmc_dask.families.gaussian.parameters import GaussianComponents, diagonal, squares
from dmc_dask.families.gaussian.starts import column_moments
from dmc_dask.families.kmeans import kmeans, kmeans_from_finer, leading_axes, projected
from dmc_dask.families.mixed import Mixed, levels
from dmc_dask.families.mixed.family import column_name
from dmc_dask.families.mixed.parameters import MixedComponents
from dmc_dask.families.posterior import one_hot, posterior
from dmc_dask.families.tabular import discrete, estep, mstep, shrinkage, starts, units
from dmc_dask.families.tabular.coding import MAX_STEPS, SCALE, STEPS, Coding
from dmc_dask.families.tabular.columns import TRANSFORMS, TYPES, WIDE, Declared, choose_coding
from dmc_dask.families.tabular.factors import freedom_across, n_factors
from dmc_dask.families.tabular.parameters import TabularComponents, TabularSums
from dmc_dask.families.wild import tame_rows, without_wild
from dmc_dask.records.blocks import BLOCK_CELLS, Table
from dmc_dask.records.schema import Schema, column_key

_TAILS = 0.25  # nats per member and column, times the log of a share below a third of even
_SURVEYED = 4000  # records that types and floors are judged by
_FEW_GROUPS = 20  # With more, a start is one of a fine model, which any k-means will serve.


@dataclass(frozen=True)
class Tabular(Family[Table, TabularComponents, TabularSums]):
    """Components for any dense table. What the settings leave open is chosen from the records.

    Columns are given by name, in any case, or by their position in an array.

    categorical: the columns of levels; the same as giving them the type "category".
    types: by column, "number", "flag", "count", "ordinal" or "category".
    transforms: by column of numbers, "none", "log" or "asinh".
    ranges: by count or ordinal, its least and greatest value.
    covariance: "auto"; or at most "tied" (one for all components) or "tied-diag".
    """

    categorical: Sequence[str | int] = ()
    types: Mapping[Any, str] = field(default_factory=dict, hash=False)
    transforms: Mapping[Any, str] = field(default_factory=dict, hash=False)
    ranges: Mapping[Any, Sequence[float]] = field(default_factory=dict, hash=False)
    covariance: str = "auto"

    name = "tabular"
    components_type = TabularComponents
    statistics_type = TabularSums
    allows_missing = True
    shrinks = True

    def __post_init__(self) -> None:
        if self.covariance not in shrinkage.STRUCTURES:
            raise DmcError(
                f"Tabular's covariance is one of {', '.join(shrinkage.STRUCTURES)}. "
                "For any other, use Gaussian or Mixed."
            )
        # One spelling and order, so that sites which mean the same have the same family.
        types = _by_column("types", self.types, TYPES)
        named = {*Mixed(self.categorical).categorical}
        if twice := [name for name in types if name in named and types[name] != "category"]:
            raise DmcError(
                f"Column {twice[0]!r} is given as categorical and as a {types[twice[0]]}."
            )
        settings = {
            "categorical": tuple(sorted(named | {n for n, t in types.items() if t == "category"})),
            "types": {name: own for name, own in types.items() if own != "category"},
            "transforms": _by_column("transforms", self.transforms, TRANSFORMS),
            "ranges": {
                name: _range(own) for name, own in _by_column("ranges", self.ranges).items()
            },
        }
        for name, value in settings.items():
            object.__setattr__(self, name, value)
        for name, own in self.transforms.items():
            if own != "none" and (
                self.is_categorical(name) or types.get(name, "number") != "number"
            ):
                raise DmcError(f"Column {name!r} has a transform, so its type must be number.")

    def is_categorical(self, column: str) -> bool:
        return column_key(column) in self.categorical

    def check_columns(self, schema: Schema) -> None:
        Mixed(self.categorical).check_columns(schema)
        present = {*map(column_key, schema.columns)}
        if absent := {*self.types, *self.transforms, *self.ranges} - present:
            raise DataError(f"There is no column {min(absent)!r}, which the settings name.")

    def prepare(self, components: TabularComponents, block: Table) -> Table:
        _check_dense(block)
        if (unknown := components.unknown).any():
            block = replace(block, values=np.where(unknown, np.nan, block.values))
        return without_empty(block)

    def survey(self, sample: Table) -> TabularComponents:
        _check_dense(sample)
        return self._surveyed(sample, np.full(sample.values.shape[1], np.nan))

    def _surveyed(self, sample: Table, voted: np.ndarray) -> TabularComponents:
        d, schema = sample.values.shape[1], sample.schema
        most = int(np.clip(BLOCK_CELLS // max(d, 1), 500, _SURVEYED))
        excerpt = sample[:: max(len(sample) // most, 1)]
        declared = [
            Declared(name, self.types.get(key), self.transforms.get(key), self.ranges.get(key))
            for name, key in zip(schema.numeric, map(column_key, schema.numeric), strict=True)
        ]
        code = Coding.of(choose_coding(excerpt.values, declared, voted))
        numbers, floor = code.forward(excerpt.values), np.zeros(d)
        floor[code.continuous] = _floors(numbers[tame_rows(numbers)], d > WIDE)
        means = np.where(np.isnan(sample.values).all(axis=0), np.nan, 0)[None]
        spreads = np.ones((1, d)) if d > WIDE else np.eye(d)[None]
        unit = GaussianComponents(means, spreads, floor, np.zeros(d))
        blank = self.of_gaussian(MixedComponents.of(unit, np.zeros((1, len(schema.slots))), schema))
        blank = replace(blank, codings=code.array[None].copy())
        tame = without_wild(sample, code.encode(sample).numbers.values)
        base = self._of_groups(blank, tame, np.zeros(len(tame), np.intp), "tied-diag")
        tallies = levels.tally(sample, sample.record_weights()[None])
        # With all its freedom, the base stands for the most that a component may come to hold.
        return replace(base, freedom=blank.freedom, probabilities=base.normalised(tallies))

    def inherit(
        self, released: TabularComponents, weights: np.ndarray, virtual: Table
    ) -> TabularComponents:
        self.check_columns(virtual.schema)
        base = self._surveyed(virtual, _voted(released, weights))
        # Virtual records have none of the repeated values that raised the sites' floors.
        floor = np.maximum(base.floor, _recoded_floor(released, weights, base.code, virtual))
        probabilities = released.normalised(weights @ released.probabilities)[None]
        base = self.widened(replace(base, floor=floor, probabilities=probabilities))
        kept = released.axes.shape == base.axes.shape and (released.codings == base.codings).all()
        return replace(base, axes=released.axes) if kept else base

    def widened(self, base: TabularComponents) -> TabularComponents:
        """Wide tables get factors. No release has them, since they are as large as many records."""
        at = base.code.continuous
        q = n_factors(len(at)) * (base.spreads.ndim == 2 and self.covariance != "tied-diag")
        axes = np.zeros((len(base.floor), q))
        axes[at] = np.eye(len(at), q)
        return replace(base, axes=axes, inner=np.eye(q)[None])

    def start(
        self, base: TabularComponents, sample: Table, k: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, TabularComponents]:
        most = max(100 * k, 2 * BLOCK_CELLS // max(len(base.floor), 1))
        if len(sample) > most:
            sample = sample[np.sort(rng.choice(len(sample), most, replace=False))]
        groups = np.zeros(len(sample), np.intp)
        if k > 1:
            sample = without_wild(sample, base.code.encode(sample).numbers.values)
            points = starts.points(base, sample, by_range=rng.random() < 0.5)
            method = kmeans_from_finer if k <= _FEW_GROUPS and rng.random() < 0.67 else kmeans
            groups = method(projected(points, rng), sample.record_weights(), k, rng)
        if base.factors:
            numbers = base.code.encode(sample).numbers.values
            numbers = np.nan_to_num((numbers - base.gaussian.filled[0]) / base.gaussian.roots)
            axes = np.zeros(base.axes.shape)
            axes[base.code.continuous] = leading_axes(numbers, base.inner.shape[1], rng)
            base = replace(base, axes=axes)
        counts = np.bincount(groups, sample.weights).astype(float)
        components = self._of_groups(base, sample, groups, self.covariance)
        if sample.codes.size:  # A level that a start rules out would stay ruled out.
            tallies = components.smoothed(components.probabilities * counts[:, None], 1.0)
            components = replace(components, probabilities=components.normalised(tallies))
        return counts, components

    def start_groups(
        self, base: TabularComponents, sample: Table, groups: np.ndarray, k: int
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
            spreads = (
                variances[:, :, None] * np.eye(usual.shape[1]) if spreads.ndim == 3 else variances
            )
        means = first.means.copy()
        means[:, code.transformed] = 0 * means[:, code.transformed] + code.backward(
            locations[:, code.bent]
        )
        return first.with_numbers(locations, spreads, means=means)

    def _of_groups(
        self, base: TabularComponents, sample: Table, groups: np.ndarray, structure: str
    ) -> TabularComponents:
        first = self.start_groups(base, sample, groups, groups.max() + 1)
        responsibilities = one_hot(groups, len(first)) * sample.record_weights()
        counts = np.maximum(responsibilities.sum(axis=1), 1e-300)
        for _ in range(1 if sample.complete else 3):  # Gaps are filled in as the last step expects.
            sums = estep.sums(first, sample, responsibilities, np.ones(responsibilities.shape))
            first = mstep.maximise(first, counts, sums, structure)
        return first

    def log_density(self, components: TabularComponents, block: Table) -> np.ndarray:
        parts = []
        for group, own in components.by_coding():
            scores, counted = estep.number_scores(own, block)
            estep.remember(own, block, counted)
            estep.add_value_scores(scores, own, block)
            parts.append((group, scores))
        scores = _joined(parts, len(components))
        if block.codes.size:
            levels.add_scores(scores, components.log_probabilities, block)
        return scores

    def peaks(self, components: TabularComponents, block: Table) -> np.ndarray:
        parts = [(group, estep.peaks(own, block)) for group, own in components.by_coding()]
        return _joined(parts, len(components))

    def statistics(
        self, components: TabularComponents, block: Table, responsibilities: np.ndarray
    ) -> TabularSums:
        return estep.sums(
            components, block, responsibilities, estep.counted_shares(components, block)
        )

    def expect(
        self, components: TabularComponents, log_weights: np.ndarray, block: Table
    ) -> tuple[np.ndarray, float, TabularSums]:
        responsibilities, counted = estep.number_scores(components, block)
        estep.add_value_scores(responsibilities, components, block)
        if block.codes.size:
            levels.add_scores(responsibilities, components.log_probabilities, block)
        log_likelihood = posterior(responsibilities, log_weights)
        if block.weights is not None:
            responsibilities *= block.weights
            log_likelihood *= block.weights
        sums = estep.sums(components, block, responsibilities, counted)
        return responsibilities.sum(axis=1), float(log_likelihood.sum()), sums

    def maximise(
        self, components: TabularComponents, counts: np.ndarray, statistics: TabularSums
    ) -> TabularComponents:
        return mstep.maximise(components, counts, statistics, self.covariance)

    def toward(
        self, old: TabularComponents, new: TabularComponents, lengths: np.ndarray
    ) -> TabularComponents:
        return mstep.toward(old, new, lengths)

    def units(self, components: TabularComponents) -> dict[str, np.ndarray]:
        deviations, along = np.sqrt(components.variances), np.sqrt(diagonal(components.inner))
        return {
            "first": deviations,
            "second": squares(deviations, components.spreads.ndim == 3),
            "plain": units.deviations(components),
            "inner": squares(along, True),
            "cross": deviations[:, :, None] * along[:, None, :],
        }

    def discount(self, components: TabularComponents, weights: np.ndarray) -> float:
        """A third of what the components gain by differing in their covariances.

        Cutting one skewed cluster into a narrow and a broad part gains much in that way, and
        clusters that lie apart are the ones that users look for. A tiny component gains by
        gathering the others' tails, the more so in more columns, and is charged for that.
        """
        spreads = components.inner if components.factors else components.gaussian.filled[1]
        spreads = np.concatenate([spreads, np.tensordot(weights, spreads, 1)[None]])
        logs = np.linalg.slogdet(spreads)[1] if spreads.ndim == 3 else np.log(spreads).sum(axis=1)
        unevenness = weights @ np.maximum(-np.log(3 * len(weights) * weights), 0)
        return float(
            (logs[-1] - weights @ logs[:-1]) / 2 / 3 + _TAILS * spreads.shape[1] * unevenness
        )

    def tolerance(self, components: TabularComponents, tol: float) -> float:
        """In a wide table the axes go on turning, for gains that move no record."""
        return tol * (len(components.floor) / 5 if components.spreads.ndim == 2 else 1)

    def constrained(self) -> Self:
        return replace(self, covariance="tied" if self.covariance == "auto" else "tied-diag")

    def sample(
        self,
        components: TabularComponents,
        schema: Schema,
        labels: np.ndarray,
        rng: np.random.Generator,
    ) -> Table:
        if len(components.codings) == 1:
            values = units.draw(components, labels, rng)
        else:
            values = np.empty((len(labels), len(components.floor)))
            for group, own in components.by_coding():
                if len(rows := np.flatnonzero(np.isin(labels, group))):
                    values[rows] = units.draw(own, np.searchsorted(group, labels[rows]), rng)
        return Table(schema, values, levels.draw(components.probabilities, schema, labels, rng))

    def representatives(
        self, components: TabularComponents, schema: Schema, rng: np.random.Generator
    ) -> tuple[Table, int]:
        m = int(np.clip(4 * BLOCK_CELLS // max(components.means.size, 1), 4, 32))
        return self.sample(components, schema, np.arange(len(components)).repeat(m), rng), m

    def remoteness(self, components: TabularComponents, divergences: np.ndarray) -> np.ndarray:
        """As under Gaussian tails, or a rare cluster far away would be cheap to merge."""
        most = estep.limit(len(components.floor))
        steep = most * np.exp(np.minimum(divergences / most - 1, 30))
        return np.where(divergences > most, steep, divergences)

    def virtual_size(self, components: TabularComponents) -> int:
        # In a wide table a few records of a component say as much as many do in a narrow one.
        most = max(2 * BLOCK_CELLS // max(len(components.floor), 1), 40 * len(components))
        return min(super().virtual_size(components), most)

    def n_parameters(self, components: TabularComponents) -> int:
        """The effective number: a shrunk parameter counts in part, and a wide table's axes do."""
        code, known = components.code, ~components.unknown
        d, q = int(known[code.continuous].sum()), components.inner.shape[1]
        across = freedom_across(components.inner.mean(axis=0)) ** 2 if q else 1
        each = (
            q
            + (d - q) * across
            + np.minimum(code.steps, discrete.N_FEATURES) @ known[code.discrete]
        )
        each += components.n_free_levels
        correlated = bool(q) or components.spreads.ndim == 3
        spread = shrinkage.n_parameters(components.freedom, q or d, correlated, self.covariance)
        return round(len(components) * each + spread + (d + (d - q) * q if q else 0))

    def in_units(self, components: TabularComponents) -> tuple[Mixed, MixedComponents]:
        covariance = "full" if components.spreads.ndim == 3 else "diag"
        return Mixed(self.categorical, covariance), units.moments(components)

    def profile(
        self, components: TabularComponents, weights: np.ndarray, schema: Schema, top: int = 5
    ) -> list[list[Trait]]:
        family, moments = self.in_units(components)
        return family.profile(moments, weights, schema, top)

    def describe(self, components: TabularComponents, schema: Schema) -> list[str]:
        return list(units.describe(components, schema))

    def choices(self, components: TabularComponents, schema: Schema) -> dict[str, tuple[str, str]]:
        """Each column's type and transform."""
        return units.choices(components, schema)

    def validate(self, components: TabularComponents, schema: Schema) -> None:
        codings, coding, (d, q) = components.codings, components.coding, components.axes.shape
        for name, array in components.items():
            if not (np.abs(np.nan_to_num(array) if name == "means" else array) < 1e240).all():
                raise DmcError(f"{name} holds a value that is missing or absurdly large")
        sizes = codings.shape[2], components.exponents.shape[2], components.freedom.shape[1]
        if sizes != (3, discrete.N_FEATURES, 4) or not np.isin(coding, range(len(codings))).all():
            raise DmcError("its arrays do not fit each other")
        scales, steps = codings[:, :, SCALE], codings[:, :, STEPS]
        valid = np.isin(steps, range(MAX_STEPS + 1)) & (scales >= 0) & ((scales > 0) | (steps == 0))
        if not valid.all() or steps.sum(axis=1).max(
            initial=0
        ) > 4 * d + WIDE * MAX_STEPS + MAX_STEPS * len(self.types):
            raise DmcError("a column's coding is out of range")
        if (np.abs(components.exponents) > 1e12).any() or (
            np.abs(components.freedom - 0.5) > 0.501
        ).any():
            raise DmcError("exponents or freedom is out of range")
        if q and (len(codings) > 1 or components.spreads.ndim == 3 or q > n_factors(d)):
            raise DmcError("it has factors that its columns do not allow")
        if q and not np.allclose(components.axes.T @ components.axes, np.eye(q), atol=1e-6):
            raise DmcError("its axes are not orthonormal")
        for _, own in components.by_coding():
            Gaussian("full" if own.gaussian.correlated else "diag").validate(own.gaussian, schema)
        components.check_levels(schema)

    def from_external(
        self, fitted: Any, base: TabularComponents, schema: Schema
    ) -> tuple[np.ndarray, TabularComponents]:
        own = replace(base.without_factors(), codings=0 * base.codings, coding=np.zeros(1))
        named = Gaussian("full" if base.spreads.ndim == 3 else "diag")
        weights, components = named.from_external(fitted, own.gaussian, schema)
        return weights, self.of_gaussian(components)

    def plain(self) -> Gaussian | Mixed:
        """The family without transforms or discrete numbers, for methods that need closed forms."""
        return Mixed(self.categorical) if self.categorical else Gaussian()

    @staticmethod
    def of_gaussian(given: GaussianComponents) -> TabularComponents:
        """The same distributions as components of `Gaussian` or `Mixed`."""
        (k, d) = given.means.shape
        return TabularComponents(
            probabilities=getattr(given, "probabilities", np.zeros((k, 0))),
            other=getattr(given, "other", np.zeros(0)),
            means=given.means,
            locations=given.filled[0],
            spreads=given.filled[1],
            exponents=np.zeros((k, d, discrete.N_FEATURES)),
            freedom=np.ones((k, 4)),
            inner=np.zeros((k, 0, 0)),
            coding=np.zeros(k),
            codings=np.zeros((1, d, 3)),
            floor=given.floor,
            axes=np.zeros((d, 0)),
        )


def _voted(released: TabularComponents, weights: np.ndarray) -> np.ndarray:
    """Each column's scale by the sites' majority, who saw real records; NaN where none has one."""
    codings, known = released.codings, ~released.absent
    votes = one_hot(released.coding.astype(int), len(codings)) @ (known * weights[:, None])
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
        ordered = np.sort(numbers, axis=0)
        seldom = ordered[len(ordered) // 4] == ordered[len(ordered) * 3 // 4]
        ranges = np.fmax.reduce(numbers, axis=0) - ordered[0]
        floor = np.fmax(floor, seldom * (ranges / 6) ** 2)
    return floor


def _joined(parts: list[tuple[np.ndarray, np.ndarray]], k: int) -> np.ndarray:
    """The rows of groups of components, in the components' order."""
    if len(parts) == 1:
        return parts[0][1]
    joined = np.empty((k, max(rows.shape[1] for _, rows in parts)))
    for group, rows in parts:
        joined[group] = rows
    return joined


def _by_column(setting: str, given: Any, allowed: Sequence[str] = ()) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise DmcError(f"{setting} must be a mapping from columns.")
    for value in given.values():
        if allowed and value not in allowed:
            raise DmcError(f"{setting} has {str(value)[:40]!r}. Choose from {', '.join(allowed)}.")
    return dict(
        sorted(
            ((column_name(name), value) for name, value in given.items()), key=lambda pair: pair[0]
        )
    )


def _range(given: Any) -> tuple[float, float]:
    try:
        low, high = map(float, given)
    except (TypeError, ValueError):
        low = high = np.nan
    if not -np.inf < low < high < np.inf:
        raise DmcError("A range is two finite numbers, the lower one first.")
    return low, high


def _check_dense(block: Table) -> None:
    if not isinstance(block, Table):
        raise DataError("This family needs dense rows. For sparse ones use the vmf family.")
