"""The Gaussian family."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dmc_dask.errors import DataError, DmcError
from dmc_dask.families.base import Family, Screen, Support, Trait, top_traits
from dmc_dask.families.bounded import BoundedSums
from dmc_dask.families.gaussian import distances, estep, protection, sampling, screening, starts
from dmc_dask.families.gaussian.bounded import BoundedMoments
from dmc_dask.families.gaussian.floors import alike_where_constant, column_floors
from dmc_dask.families.gaussian.parameters import GaussianComponents, Moments, diagonal, floored
from dmc_dask.families.kmeans import kmeans
from dmc_dask.records.blocks import BLOCK_CELLS, Table
from dmc_dask.records.schema import Schema

COVARIANCES = ("full", "tied", "diag", "spherical")
MAX_CORRELATED_COLUMNS = 2000


@dataclass(frozen=True)
class Gaussian(Family[Table, GaussianComponents, Moments]):
    """Gaussian components over dense rows. NaN cells are marginalised.

    covariance: "full", "tied" (one matrix for all), "diag" or "spherical".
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
            return replace(block, values=np.where(unknown, np.nan, block.values))
        return block

    def survey(self, sample: Table, min_support: int) -> GaussianComponents:
        _check_dense(sample)
        d = sample.values.shape[1]
        if self.correlated and d > MAX_CORRELATED_COLUMNS:
            raise DataError(
                f"{d} columns are more than the {MAX_CORRELATED_COLUMNS} that a "
                f"{self.covariance} covariance allows. Use diag, or the vmf family."
            )
        floor, constant = column_floors(sample.values, min_support)
        means, variances = starts.column_moments(sample, np.zeros(len(sample), np.intp), 1)
        return GaussianComponents(
            means, self._independent(variances, floor), floor, constant.astype(float)
        )

    def inherit(
        self, released: GaussianComponents, weights: np.ndarray, virtual: Table
    ) -> GaussianComponents:
        base = self.survey(virtual, 0)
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
        features = self.features(base, sample, tame=rng.random() < 0.75)
        groups = kmeans(features, sample.record_weights(), k, rng)
        counts = np.bincount(groups, sample.weights).astype(float)
        return counts, self._of_groups(base, sample, groups, len(counts))

    def features(self, base: GaussianComponents, sample: Table, tame: bool) -> np.ndarray:
        """Points for k-means, free of units unless the covariance depends on them."""
        return starts.features(base, sample, tame, scaled=self.covariance != "spherical")

    def _of_groups(
        self, base: GaussianComponents, sample: Table, groups: np.ndarray, k: int, steps: int = 1
    ) -> GaussianComponents:
        """Components fitted to fixed groups. Missing cells need several steps."""
        means, variances = starts.column_moments(sample, groups, k)
        first = GaussianComponents(
            means, self._independent(variances, base.floor), base.floor, base.constant
        )
        counts = np.maximum(np.bincount(groups, sample.record_weights(), k), 1e-300)
        for _ in range(steps):
            first = self.maximise(first, counts, self.group_statistics(first, sample, groups))
        return first

    def _independent(self, variances: np.ndarray, floor: np.ndarray) -> np.ndarray:
        variances = np.maximum(variances, floor)
        return variances[:, :, None] * np.eye(len(floor)) if self.correlated else variances

    def log_density(self, components: GaussianComponents, block: Table) -> np.ndarray:
        return estep.score(components, block)

    def statistics(
        self, components: GaussianComponents, block: Table, shares: np.ndarray
    ) -> Moments:
        return estep.tally(components, block, shares)

    def expect(
        self, components: GaussianComponents, log_weights: np.ndarray, block: Table
    ) -> tuple[np.ndarray, float, Moments]:
        return estep.expect(components, log_weights, block)

    def maximise(
        self, components: GaussianComponents, counts: np.ndarray, statistics: Moments
    ) -> GaussianComponents:
        shifts, covariances = protection.estimate(counts, statistics)
        covariances = floored(*self._constrained(components, counts, covariances))
        moved = replace(components, means=components.filled[0] + shifts, covariances=covariances)
        if self.covariance != "spherical":
            moved = alike_where_constant(moved)
        return moved.without(np.broadcast_to(components.absent.all(axis=0), shifts.shape))

    def _constrained(
        self, components: GaussianComponents, counts: np.ndarray, covariances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The nearest covariances of this family's type, and the floor that applies to them."""
        floor, known, shape = components.floor, ~components.absent.all(axis=0), covariances.shape
        if self.covariance == "tied":
            covariances = np.average(covariances, axis=0, weights=counts)
        elif self.covariance == "spherical" and known.any():
            covariances = covariances[:, known].mean(axis=1, keepdims=True)
            floor = np.full_like(floor, floor[known].min())
        return np.broadcast_to(covariances, shape), floor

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
        """The corners of a simplex, which have exactly the component's mean and covariance."""
        d = components.means.shape[1]
        # The rows of a cosine basis, less the constant one, are orthogonal and sum to zero.
        corners = np.sqrt(2) * np.cos(
            np.outer(np.arange(d + 1) + 0.5, np.arange(1, d + 1)) * np.pi / (d + 1)
        )
        roots = components.roots
        offsets = corners @ roots.mT if components.correlated else corners * roots[:, None, :]
        points = components.means[:, None, :] + offsets
        return Table.of_values(points.reshape(len(points) * (d + 1), d), schema), d + 1

    def n_parameters(self, components: GaussianComponents) -> int:
        k, d = len(components), int((~components.absent).any(axis=0).sum())
        matrix = d * (d + 1) // 2
        spread = {"full": k * matrix, "tied": matrix, "diag": k * d, "spherical": k}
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

    def records_per_component(self, base: GaussianComponents) -> int:
        d = base.means.shape[1]
        return 20 + (6 * d if self.covariance == "full" else d)

    def frugal(self) -> Self:
        return replace(self, covariance="tied") if self.covariance == "full" else self

    def screen(
        self, components: GaussianComponents, sample: Table, groups: np.ndarray, support: Support
    ) -> Screen[Table]:
        shape, k = Gaussian("full" if self.correlated else "diag"), len(components)
        fit = partial(shape._of_groups, components, groups=groups, k=k)
        return screening.screen(fit, components.floor, sample, groups, support.records)

    def deviations(
        self, components: GaussianComponents, weights: np.ndarray, block: Table
    ) -> np.ndarray:
        if self.covariance == "tied":  # no component may be broader than the others
            return super().deviations(components, weights, block)
        whole = self.broadened(components, weights, np.ones(1))
        deviations = np.nan_to_num(np.abs(block.values - whole.means) / np.sqrt(whole.variances))
        return deviations * (components.constant == 0)  # such a column has no scale

    def broadened(
        self, components: GaussianComponents, weights: np.ndarray, factors: np.ndarray
    ) -> GaussianComponents:
        means, covariances = components.filled
        centre, absent = weights @ means, np.atleast_2d(components.absent.all(axis=0))
        variances = factors**2 * (weights @ ((means - centre) ** 2 + diagonal(covariances)))
        spread = self._independent(variances[None], components.floor)
        spread = floored(*self._constrained(components, np.ones(1), spread))
        return replace(components, means=centre[None], covariances=spread).without(absent)

    def reset(
        self, components: GaussianComponents, sample: Table, groups: np.ndarray
    ) -> GaussianComponents:
        # Missing cells enter the statistics at their expectations under these components.
        return self._of_groups(
            components, sample, groups, len(components), 1 if sample.complete else 15
        )

    def group_statistics(
        self, components: GaussianComponents, block: Table, groups: np.ndarray
    ) -> Moments:
        if not block.complete:
            return super().group_statistics(components, block, groups)
        return protection.group_moments(components, block.values, block.record_weights(), groups)

    def protect(
        self,
        components: GaussianComponents,
        counts: np.ndarray,
        statistics: Moments,
        rng: np.random.Generator,
    ) -> Moments:
        shifts, covariances = protection.estimate(counts, statistics)
        covariances, floor = self._constrained(components, counts, covariances)
        covariances = protection.shrink(covariances, counts, floor)
        return protection.blur(shifts, covariances, counts, statistics.observed, rng)

    def disclose(
        self, components: GaussianComponents, statistics: Moments, rng: np.random.Generator
    ) -> GaussianComponents:
        absent = statistics.observed == 0
        known = np.count_nonzero(~absent, axis=0) > 0
        return replace(
            components.without(absent),
            floor=components.floor * known * rng.lognormal(-0.25, 0.25, len(known)),
            constant=components.constant * known,
        )

    def bounded_sums(self) -> BoundedSums[Table, GaussianComponents]:
        return BoundedMoments(self)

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
