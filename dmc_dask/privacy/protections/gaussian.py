"""The gate for the Gaussian and mixed families."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from dmc_dask.families import Table
from dmc_dask.families.gaussian import Gaussian
from dmc_dask.families.gaussian.parameters import (
    GaussianComponents,
    Moments,
    diagonal,
    estimate,
    floored,
)
from dmc_dask.families.mixed.parameters import MixedComponents, MixedMoments
from dmc_dask.kernels.hashing import hash_rows
from dmc_dask.privacy.outliers import Support, outlier_bounds
from dmc_dask.privacy.protections import moments, screening
from dmc_dask.privacy.protections.base import Protection, Screen
from dmc_dask.records.schema import Schema


def without_outliers(sample: Table, support: Support) -> Table:
    """With outlying cells missing. In a constant column, the variance floor would show them."""
    if not support.site or not isinstance(sample, Table):
        return sample
    values = sample.values
    distinct = values[:: max(1, len(values) // 4000)]
    if values.shape[1] > 1:
        distinct = distinct[np.unique(hash_rows(distinct), return_index=True)[1]]
    low, high = outlier_bounds(distinct, Support(support.site, 0, 0))
    return replace(sample, values=np.where((values < low) | (values > high), np.nan, values))


class GaussianProtection(Protection):
    def survey(self, sample: Table, support: Support) -> GaussianComponents:
        return self.family.survey(without_outliers(sample, support))

    def records_per_component(self, base: GaussianComponents) -> int:
        d = base.means.shape[1]
        return 20 + (6 * d if self.family.covariance == "full" else d)

    def screen(
        self, components: GaussianComponents, sample: Table, groups: np.ndarray, support: Support
    ) -> Screen:
        shape, k = Gaussian("full" if self.family.correlated else "diag"), len(components)
        fit = partial(shape.of_groups, components, groups=groups, k=k)
        return screening.screen(fit, components.floor, sample, groups, support.records)

    def deviations(
        self, components: GaussianComponents, weights: np.ndarray, block: Table
    ) -> np.ndarray:
        if self.family.covariance == "tied":  # no component may be broader than the others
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
        spread = self.family.independent(variances[None], components.floor)
        spread = floored(*self.family.constrained_covariances(components, np.ones(1), spread))
        return replace(components, means=centre[None], covariances=spread).without(absent)

    def reset(
        self, components: GaussianComponents, sample: Table, groups: np.ndarray
    ) -> GaussianComponents:
        # Missing cells enter the statistics at their expectations under these components.
        return self.family.of_groups(
            components, sample, groups, len(components), 1 if sample.complete else 15
        )

    def group_statistics(
        self, components: GaussianComponents, block: Table, groups: np.ndarray
    ) -> Moments:
        return self.family.group_statistics(components, block, groups)

    def protect(
        self,
        components: GaussianComponents,
        counts: np.ndarray,
        statistics: Moments,
        schema: Schema,
        rng: np.random.Generator,
    ) -> Moments:
        shifts, covariances = estimate(counts, statistics)
        covariances, floor = self.family.constrained_covariances(components, counts, covariances)
        covariances = moments.shrink(covariances, counts, floor)
        return moments.add_noise(shifts, covariances, counts, statistics.observed, rng)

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


class MixedProtection(Protection):
    @property
    def _numeric(self) -> GaussianProtection:
        return GaussianProtection(Gaussian(self.family.covariance))

    def survey(self, sample: Table, support: Support) -> MixedComponents:
        return self.family.survey(without_outliers(sample, support))

    def reset(
        self, components: MixedComponents, sample: Table, groups: np.ndarray
    ) -> MixedComponents:
        return self.family.of_groups(components, sample, groups)

    def records_per_component(self, base: MixedComponents) -> int:
        return self._numeric.records_per_component(base) + 2 * len(self.family.categorical)

    def screen(
        self, components: MixedComponents, sample: Table, groups: np.ndarray, support: Support
    ) -> Screen:
        return self._numeric.screen(components, sample, groups, support)

    def deviations(
        self, components: MixedComponents, weights: np.ndarray, block: Table
    ) -> np.ndarray:
        return self._numeric.deviations(components, weights, block)

    def broadened(
        self, components: MixedComponents, weights: np.ndarray, factors: np.ndarray
    ) -> MixedComponents:
        broad = cast(MixedComponents, self._numeric.broadened(components, weights, factors))
        probabilities = components.normalised(weights @ components.probabilities)
        return replace(broad, probabilities=probabilities[None])

    def protect(
        self,
        components: MixedComponents,
        counts: np.ndarray,
        statistics: MixedMoments,
        schema: Schema,
        rng: np.random.Generator,
    ) -> MixedMoments:
        """Tallies drawn afresh from gamma distributions, whose shares are a Dirichlet draw."""
        tallies = statistics.tallies
        noisy = rng.gamma(components.smoothed(tallies, 1.0))
        numeric = self._numeric.protect(components, counts, statistics, schema, rng)
        return MixedMoments.of(numeric, noisy * (components.column_totals(tallies) > 0))

    def disclose(
        self, components: MixedComponents, statistics: MixedMoments, rng: np.random.Generator
    ) -> MixedComponents:
        shown = cast(MixedComponents, self._numeric.disclose(components, statistics, rng))
        answered = components.column_totals(statistics.tallies) > 0
        return replace(shown, probabilities=components.probabilities * answered)
