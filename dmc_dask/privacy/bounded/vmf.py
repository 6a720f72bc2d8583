"""Resultants for differential privacy. A record x of length 1 adds (a, b x), and a^2 + b^2 <= 1."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from dmc_dask.families.vmf import rows
from dmc_dask.families.vmf.parameters import Resultants, VmfComponents
from dmc_dask.families.vmf.products import Rows
from dmc_dask.privacy.bounded.base import SENSITIVITY, BoundedSums
from dmc_dask.records.schema import Schema

if TYPE_CHECKING:
    from dmc_dask.families.vmf.family import VonMisesFisher

_A, _B = 0.43, 0.9
_CLEAR = 3.0  # a term's sum counts from this many deviations of the noise


@dataclass(frozen=True)
class BoundedResultants(BoundedSums[Rows, VmfComponents]):
    family: VonMisesFisher

    def first(self, schema: Schema, limits: np.ndarray | None, sparse: bool) -> VmfComponents:
        return VmfComponents.uniform(len(schema.columns), text=sparse)

    def prepare(self, block: Rows, limits: np.ndarray | None) -> Rows:
        # Refusing a missing cell would tell that there is one.
        return rows.unit_length(rows.without_gaps(block))

    def sums(self, components: VmfComponents, block: Rows, groups: np.ndarray) -> np.ndarray:
        # Squares of tiny cells lose digits, so the first scaling may have missed length 1.
        block = rows.unit_length(block)
        whole = rows.with_cells(block, np.trunc(rows.cells(block) * _B * SENSITIVITY))
        whole, k = replace(whole, weights=(block.record_weights() > 0) * 1.0), len(components)
        counts = np.bincount(groups, whole.weights, k) * int(_A * SENSITIVITY)
        return np.column_stack([counts, rows.group_sums(whole, groups, k)]).astype(np.int64)

    def counts(self, sums: np.ndarray, noise: float) -> tuple[np.ndarray, float]:
        return sums[:, 0] / _A, noise / _A

    def update(
        self, components: VmfComponents, counts: np.ndarray, sums: np.ndarray, noise: float
    ) -> VmfComponents:
        means, errors = sums[:, 1:] / _B / counts[:, None], noise / _B / counts
        if components.is_text:
            means = means * (np.abs(means) > _CLEAR * errors[:, None])
        norms = np.maximum(rows.row_lengths(means), 1e-100)
        # Only the part of a noisy mean that is not noise points where the records do.
        lengths = norms - np.count_nonzero(means, axis=1) * errors**2 / norms
        lengths = np.maximum(np.minimum(lengths, 1 - errors), np.minimum(norms, 0.01))
        resultants = Resultants(means * (lengths * counts / norms)[:, None])
        return self.family.maximise(components, counts, resultants)

    def halves(
        self, components: VmfComponents, limits: np.ndarray | None, rng: np.random.Generator
    ) -> VmfComponents:
        """Cut by a random plane through each direction; for text, among its own terms."""
        directions = components.directions
        across = rng.normal(size=directions.shape) * (directions if components.is_text else 1)
        across -= directions * (across * directions).sum(axis=1, keepdims=True)
        across *= 0.1 / np.maximum(rows.row_lengths(across), 1e-100)[:, None]
        both = np.r_[directions + across, directions - across]
        return replace(
            components,
            directions=both / rows.row_lengths(both)[:, None],
            concentrations=np.tile(components.concentrations, 2),
        )

    def least_count(self, components: VmfComponents, noise: float) -> float:
        return 4 * noise * np.sqrt(min(components.n_columns, 100))
