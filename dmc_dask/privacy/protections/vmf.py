"""What the gate needs from directions: noise for a group's sums and for document frequencies."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dmc_dask.families import Table, axes, one_hot
from dmc_dask.families.vmf import rows
from dmc_dask.families.vmf.parameters import Resultants, VmfComponents
from dmc_dask.families.vmf.products import Rows
from dmc_dask.families.vmf.rows import cells, group_sums, row_lengths, with_cells
from dmc_dask.privacy.copies import distinct
from dmc_dask.privacy.outliers import Support, outlier_bounds
from dmc_dask.privacy.protections.base import Protection, Screen
from dmc_dask.records.schema import Schema

_BORROWED = 3.0  # records' worth of the site's typical spread that a tighter group takes on
_COPIES = 0.01  # the spread given to a group whose records all point one way
_FAINT = 0.5  # a term that the noise leaves within this many standard errors of zero is dropped
_PARTS = 8


@dataclass(frozen=True, eq=False)
class GroupSums(Resultants):
    """With what the gate needs to size its noise, which never leaves.

    squares: the sums of squared cells.
    parts, sizes: the sums and the weights of random parts of each group.
    """

    squares: np.ndarray = axes("component", "column")
    parts: np.ndarray = axes("component", "part", "column")
    sizes: np.ndarray = axes("component", "part")


class VmfProtection(Protection):
    def survey(self, sample: Rows, support: Support) -> VmfComponents:
        if not support.site:
            return self.family.survey(sample)
        counted = rows.without_gaps(distinct(sample))
        base, rare = self.family.survey(counted), rows.holders(counted) < support.site
        return replace(base, frequencies=base.frequencies * ~rare, rare=rare.astype(float))

    def records_per_component(self, base: VmfComponents) -> int:
        return 30 if base.is_text else 30 + base.n_columns

    def screen(
        self, components: VmfComponents, sample: Rows, groups: np.ndarray, support: Support
    ) -> Screen:
        """Leave out what lies far from its group, and count the holders of dense rows' terms."""
        k = len(components)
        own = self.family.log_density(components, sample)[groups, np.arange(len(sample))]
        lowest = np.array([outlier_bounds(own[groups == j], support, 1.0)[0] for j in range(k)])
        allowed = None
        if isinstance(sample, Table) and not sample.values.all():
            holders = one_hot(groups, k) * (own >= lowest[groups]) @ (sample.values != 0)
            allowed = (holders >= support.component) & (holders.sum(axis=0) >= support.site)

        def screen(block: Rows, groups: np.ndarray, own: np.ndarray) -> Rows:
            if allowed is not None:
                block = rows.with_cells(block, rows.cells(block) * allowed[groups])
            return block.reweighted(own >= lowest[groups])

        return screen

    def group_statistics(
        self, components: VmfComponents, block: Rows, groups: np.ndarray
    ) -> GroupSums:
        return gather(block, groups, len(components), components.is_text)

    def protect(
        self,
        components: VmfComponents,
        counts: np.ndarray,
        statistics: Resultants,
        schema: Schema,
        rng: np.random.Generator,
    ) -> Resultants:
        assert isinstance(statistics, GroupSums)
        noisy = noisy_terms if components.is_text else noisy_means
        return Resultants(noisy(counts, statistics, rng) * counts[:, None])

    def density_unit(self, schema: Schema) -> str:
        return "a patch of area 1 on the unit sphere"

    def disclose(
        self, components: VmfComponents, statistics: Resultants, rng: np.random.Generator
    ) -> VmfComponents:
        """Frequencies leave only for terms that a released direction holds anyway."""
        frequencies = components.frequencies * statistics.sums.any(axis=0)
        if self.family.tfidf:
            frequencies = noisy_frequencies(frequencies, float(components.smoothing), rng)
        return replace(components, frequencies=frequencies, rare=np.zeros(components.n_columns))


def gather(block: Rows, groups: np.ndarray, k: int, text: bool) -> GroupSums:
    """Terms get their noise one by one, so text is not split into parts."""
    m = 1 if text else _PARTS
    places = groups if text else groups * m + (block.fingerprints() % m).astype(np.intp)
    parts = group_sums(block, places, k * m).reshape(k, m, -1)
    sizes = np.bincount(places, block.record_weights(), k * m).reshape(k, m)
    squares = group_sums(with_cells(block, cells(block) ** 2), groups, k)
    return GroupSums(parts.sum(axis=1), squares, parts, sizes)


def noisy_means(counts: np.ndarray, exact: GroupSums, rng: np.random.Generator) -> np.ndarray:
    """Each group's mean record, with one standard error of noise. Withheld cells stay zero."""
    sizes = counts[:, None]
    means, second = exact.sums / sizes, exact.squares / sizes
    held = second > 0
    variances = np.maximum(second - means**2, 0)
    own = variances.sum(axis=1)
    spreads = np.where(own > 1e-12, own, _COPIES)
    typical = np.exp(np.average(np.log(spreads), weights=counts))
    spreads += np.maximum(typical - spreads, 0) * _BORROWED / (counts + _BORROWED)
    borrowed = held * ((spreads - own) / np.maximum(held.sum(axis=1), 1))[:, None]
    independent = variances * (1 + 1 / _PARTS) / 2 + borrowed
    # Independent noise would hide little where many columns vary together. So half of it is the
    # parts' own deviations, with random signs, which have the records' covariance.
    deviations = exact.parts - exact.sizes[..., None] * means[:, None]
    shaped = np.einsum("kp,kpd->kd", rng.choice([-1, 1], exact.sizes.shape), deviations)
    noise = shaped / np.sqrt(2) + np.sqrt(sizes * independent) * rng.normal(size=means.shape)
    noisy = means + noise / sizes
    directions = noisy / np.maximum(row_lengths(noisy), 1e-300)[:, None]

    # The length gets its own noise: that of the columns could carry a tight group past length 1.
    # Turning a mean shortens its part along the true direction, which the first factor restores.
    slack = (1 - row_lengths(means) ** 2 + spreads - own) * (1 - 1 / np.maximum(counts, 2))
    errors = 2 * np.sqrt((means**2 * (variances + borrowed)).sum(axis=1)) / slack
    slack *= np.exp(np.minimum(errors, np.sqrt(2)) / np.sqrt(counts) * rng.normal(size=len(counts)))
    return directions * np.sqrt(np.abs(1 - slack))[:, None]


def noisy_terms(counts: np.ndarray, exact: GroupSums, rng: np.random.Generator) -> np.ndarray:
    """The same for text, whose means stay sparse."""
    held, means = np.nonzero(exact.squares > 0), np.zeros(exact.sums.shape)
    sums, errors = exact.sums[held], np.sqrt(exact.squares[held])
    noisy = rng.normal(sums, errors)
    # Terms near the threshold thus come and go, and one that appears does not mark a new record.
    means[held] = noisy * (noisy * np.sign(sums) > _FAINT * errors) / counts[held[0]]
    return means / np.maximum(row_lengths(means) * (1 + 1 / counts), 1)[:, None]


def noisy_frequencies(shares: np.ndarray, one: float, rng: np.random.Generator) -> np.ndarray:
    """Shares of the records, each count drawn afresh; `one` is a single record's share."""
    return np.minimum(rng.poisson(shares / one) * one, 1)
