"""The Gaussian family."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dmc_dask.errors import DataError, DmcError
from dmc_dask.families.base import Family, Trait, top_traits
from dmc_dask.families.gaussian import distances, estep, sampling, starts
from dmc_dask.families.gaussian.floors import alike_where_constant, column_floors
from dmc_dask.families.gaussian.groups import group_moments
from dmc_dask.families.gaussian.parameters import (
    GaussianComponents,
    Moments,
    diagonal,
    estimate,
    floored,
    squares,
)
from dmc_dask.families.kmeans import starting_groups
from dmc_dask.families.posterior import one_hot
from dmc_dask.families.wild import without_wild
from dmc_dask.records.blocks import BLOCK_CELLS, Table
from dmc_dask.records.schema import Schema

COVARIANCES = ("full", "tied", "diag", "tied-diag", "spherical")
_CONSTRAINED = {"full": "tied", "tied": "diag", "diag": "tied-diag"}
MAX_CORRELATED_COLUMNS = 2000
_MANY = 64  # columns


@dataclass(frozen=True)
class Gaussian(Family[Table, GaussianComponents, Moments]):
    """Gaussian components over dense rows. NaN cells are marginalised.

    covariance: "full", "tied" (one matrix for all), "diag", "tied-diag" or "spherical".
    """

    covariance: str = "full"

    name = "gaussian"
    components_type = GaussianComponents
    statistics_type = Moments
    allows_missing = True
    closed_form = True

    def __post_init__(self) -> None:
        if self.covariance not in COVARIANCES:
            choices = ", ".join(COVARIANCES)
            raise DmcError(f"Unknown covariance {str(self.covariance)[:40]!r}. Choose {choices}.")

    @property
    def correlated(self) -> bool:
        return self.covariance in ("full", "tied")

    def prepare(self, components: GaussianComponents, block: Table) -> Table:
        _check_dense(block)
        unknown = components.absent.all(axis=0)
        if unknown.any():
            block = replace(block, values=np.where(unknown, np.nan, block.values))
        return without_empty(block)

    def survey(self, sample: Table) -> GaussianComponents:
        _check_dense(sample)
        d = sample.values.shape[1]
        if self.correlated and d > MAX_CORRELATED_COLUMNS:
            raise DataError(
                f"{d} columns are more than the {MAX_CORRELATED_COLUMNS} that a "
                f"{self.covariance} covariance allows. Use diag, or the vmf family."
            )
        floor, constant = column_floors(sample.values)
        means, variances = starts.column_moments(sample, np.zeros(len(sample), np.intp), 1)
        return GaussianComponents(
            means, self.independent(variances, floor), floor, constant.astype(float)
        )

    def inherit(
        self, released: GaussianComponents, weights: np.ndarray, virtual: Table
    ) -> GaussianComponents:
        base = self.survey(virtual)
        # A column that is constant at a site would otherwise give that site its own components.
        spread = np.nan_to_num(base.variances[0]) * np.minimum(1, 10 * released.constant)
        floor = np.maximum(base.floor, np.maximum(released.floor, spread))
        return replace(base, floor=floor, constant=released.constant)

    def start(
        self, base: GaussianComponents, sample: Table, k: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, GaussianComponents]:
        most = max(100 * k, BLOCK_CELLS // max(len(base.floor), 1))
        if len(sample) > most:  # in many columns, k-means would cost more than EM
            sample = sample[np.sort(rng.choice(len(sample), most, replace=False))]
        sample = without_wild(sample)
        features = self.features(base, sample, tame=rng.random() < 0.75)
        groups = starting_groups(features, sample.record_weights(), k, rng)
        counts = np.bincount(groups, sample.weights).astype(float)
        family, d = self, len(base.floor)
        if self.correlated and d > _MANY and len(sample) < 5 * d * len(counts):
            # From so few records the matrices would be nearly singular, and fit no other record.
            family = Gaussian("diag")
        return counts, self.adopt(family.of_groups(base, sample, groups, len(counts)))

    def features(self, base: GaussianComponents, sample: Table, tame: bool) -> np.ndarray:
        """Points for k-means, free of units unless the covariance depends on them."""
        return starts.features(base, sample, tame, scaled=self.covariance != "spherical")

    def of_groups(
        self, base: GaussianComponents, sample: Table, groups: np.ndarray, k: int, steps: int = 1
    ) -> GaussianComponents:
        """Components fitted to fixed groups. Missing cells need several steps."""
        means, variances = starts.column_moments(sample, groups, k)
        first = GaussianComponents(
            means, self.independent(variances, base.floor), base.floor, base.constant
        )
        counts = np.maximum(np.bincount(groups, sample.record_weights(), k), 1e-300)
        for _ in range(steps):
            first = self.maximise(first, counts, self.group_statistics(first, sample, groups))
        return first

    def group_statistics(
        self, components: GaussianComponents, block: Table, groups: np.ndarray
    ) -> Moments:
        """`statistics` for records that each belong wholly to one component."""
        weights = block.record_weights()
        if block.complete:
            return group_moments(components, block.values, weights, groups)
        return self.statistics(components, block, one_hot(groups, len(components)) * weights)

    def independent(self, variances: np.ndarray, floor: np.ndarray) -> np.ndarray:
        variances = np.maximum(variances, floor)
        return variances[:, :, None] * np.eye(len(floor)) if self.correlated else variances

    def log_density(self, components: GaussianComponents, block: Table) -> np.ndarray:
        return estep.score(components, block)

    def statistics(
        self, components: GaussianComponents, block: Table, responsibilities: np.ndarray
    ) -> Moments:
        return estep.tally(components, block, responsibilities)

    def expect(
        self, components: GaussianComponents, log_weights: np.ndarray, block: Table
    ) -> tuple[np.ndarray, float, Moments]:
        return estep.expect(components, log_weights, block)

    def maximise(
        self, components: GaussianComponents, counts: np.ndarray, statistics: Moments
    ) -> GaussianComponents:
        shifts, covariances = estimate(counts, statistics)
        covariances = floored(*self.constrained_covariances(components, counts, covariances))
        moved = replace(components, means=components.filled[0] + shifts, covariances=covariances)
        if self.covariance != "spherical":
            moved = alike_where_constant(moved)
        return moved.without(np.broadcast_to(components.absent.all(axis=0), shifts.shape))

    def constrained_covariances(
        self, components: GaussianComponents, counts: np.ndarray, covariances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The nearest covariances of this family's type, and the floor that applies to them."""
        floor, known, shape = components.floor, ~components.absent.all(axis=0), covariances.shape
        if self.covariance in ("tied", "tied-diag"):
            covariances = np.average(covariances, axis=0, weights=counts)
        elif self.covariance == "spherical" and known.any():
            covariances = covariances[:, known].mean(axis=1, keepdims=True)
            floor = np.full_like(floor, floor[known].min())
        return np.broadcast_to(covariances, shape), floor

    def peaks(self, components: GaussianComponents, block: Table) -> np.ndarray:
        """With gaps, each column counts as if the columns before it were observed."""
        if block.complete:
            return components.packed[2][:, None]
        by_column = -np.log(diagonal(components.roots) * np.sqrt(2 * np.pi))
        return np.asarray(by_column @ (~np.isnan(block.values)).astype(float).T)

    def units(self, components: GaussianComponents) -> dict[str, np.ndarray]:
        deviations = np.sqrt(diagonal(components.filled[1]))
        return {"first": deviations, "second": squares(deviations, components.correlated)}

    def sample(
        self,
        components: GaussianComponents,
        schema: Schema,
        labels: np.ndarray,
        rng: np.random.Generator,
    ) -> Table:
        return Table.of_values(sampling.draw(components, labels, rng), schema)

    def representatives(
        self, components: GaussianComponents, schema: Schema, rng: np.random.Generator
    ) -> tuple[Table, int]:
        """The corners of a simplex, which have exactly the component's mean and covariance.

        Many independent columns take turns at a few corners, which keeps their variances alone.
        """
        d = components.means.shape[1]
        m = d + 1 if components.correlated or d <= _MANY else 8
        # The rows of a cosine basis, less the constant one, are orthogonal and sum to zero.
        waves = 1 + np.arange(d) % max(m - 1, 1)
        corners = np.sqrt(2) * np.cos(np.outer(np.arange(m) + 0.5, waves) * np.pi / m)
        roots = components.roots
        offsets = corners @ roots.mT if components.correlated else corners * roots[:, None, :]
        points = components.means[:, None, :] + offsets
        return Table.of_values(points.reshape(len(points) * m, d), schema), m

    def n_parameters(self, components: GaussianComponents) -> int:
        k, d = len(components), int((~components.absent).any(axis=0).sum())
        matrix = d * (d + 1) // 2
        spread = {"full": k * matrix, "tied": matrix, "diag": k * d, "tied-diag": d, "spherical": k}
        return k * d + spread[self.covariance]

    def validate(self, components: GaussianComponents, schema: Schema) -> None:
        if components.correlated != self.correlated:
            raise DmcError(f"covariances do not have the shape of {self.covariance} ones")
        if self.correlated and len(components.floor) > MAX_CORRELATED_COLUMNS:
            raise DmcError(f"covariances have more than {MAX_CORRELATED_COLUMNS} columns")
        means, covariances = components.filled
        for array in (means, np.sqrt(np.abs(covariances)), np.sqrt(np.abs(components.floor))):
            if not (np.abs(array) < 1e120).all():
                raise DmcError("a parameter is missing or absurdly large")
        if (components.floor < 0).any() or (np.abs(components.constant - 0.5) > 0.501).any():
            raise DmcError("floor or constant is out of range")
        if not _positive_definite(covariances):
            raise DmcError("a covariance is not symmetric and positive definite")

    def profile(
        self, components: GaussianComponents, weights: np.ndarray, schema: Schema, top: int = 5
    ) -> list[list[Trait]]:
        means, scores = self.distinctness(components, weights)
        return top_traits(schema.numeric, means, weights, scores, top)

    def distinctness(
        self, components: GaussianComponents, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Means, and the square of how many of the column's deviations they lie from its mean."""
        means, covariances = components.filled
        offsets = (means - weights @ means) ** 2
        return means, offsets / (weights @ (offsets + diagonal(covariances))) * ~components.absent

    def log_overlaps(self, first: GaussianComponents, second: GaussianComponents) -> np.ndarray:
        return distances.log_overlaps(first, second)

    def l1_distance(self, first: GaussianComponents, second: GaussianComponents) -> float | None:
        return distances.l1_distance(first, second)

    def constrained(self) -> Self:
        return replace(self, covariance=_CONSTRAINED.get(self.covariance, self.covariance))

    def adopt(self, components: GaussianComponents) -> GaussianComponents:
        if components.correlated == self.correlated:
            return components
        covariances = self.independent(components.variances, components.floor)
        return replace(components, covariances=covariances).without(components.absent)

    def from_external(
        self, fitted: Any, base: GaussianComponents, schema: Schema
    ) -> tuple[np.ndarray, GaussianComponents]:
        """From scikit-learn's GaussianMixture or BayesianGaussianMixture."""
        if not all(hasattr(fitted, name) for name in ("weights_", "means_", "covariances_")):
            return super().from_external(fitted, base, schema)
        means, covariances = np.array(fitted.means_, float), np.array(fitted.covariances_, float)
        k, d = means.shape
        if d != len(base.floor):
            raise DmcError(f"The fitted mixture has {d} columns and the records {len(base.floor)}.")
        if fitted.covariance_type in ("diag", "spherical"):
            covariances = covariances.reshape(k, -1, 1) * np.eye(d)
        covariances = np.broadcast_to(covariances, (k, d, d))
        covariances = floored(covariances if self.correlated else diagonal(covariances), base.floor)
        return np.array(fitted.weights_, float), replace(base, means=means, covariances=covariances)


def without_empty(block: Table) -> Table:
    """With weight 0 for the rows in which every cell is missing."""
    # The first column rules out most rows, which spares a pass over the others.
    if not len(rows := np.flatnonzero(np.isnan(block.values[:, :1]).all(axis=1))):
        return block
    rows = rows[np.isnan(block.values[rows]).all(axis=1) & (block.codes[rows] < 0).all(axis=1)]
    return block.reweighted(np.bincount(rows, minlength=len(block)) == 0) if len(rows) else block


def _check_dense(block: Table) -> None:
    if not isinstance(block, Table):
        raise DataError("Gaussian components need dense rows. For sparse ones use the vmf family.")


def _positive_definite(covariances: np.ndarray) -> bool:
    variances = diagonal(covariances)
    if not (variances > 1e-240).all():
        return False
    if covariances.ndim == 2:
        return True
    scales = np.sqrt(variances)
    correlations = covariances / scales[:, :, None] / scales[:, None, :]
    symmetric = np.allclose(correlations, correlations.mT, atol=1e-9)
    return symmetric and bool((np.linalg.eigvalsh(correlations) > -1e-9).all())
