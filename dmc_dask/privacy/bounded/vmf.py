"""Resultants for differential privacy. A record x of length 1 adds (a, b x), and a^2 + b^2 <= 1."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dmc_dask.families.vmf import VonMisesFisher, rows
from dmc_dask.families.vmf.parameters import Resultants, VmfComponents
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.bounded.base import SENSITIVITY, BoundedSums
from dmc_dask.records.schema import Schema

_A, _B = 0.43, 0.9
_CLEAR = 3.0  # a term's sum counts from this many deviations of the noise


@dataclass(frozen=True)
class BoundedResultants(BoundedSums):
    family: VonMisesFisher

    def first(self, schema: Schema, limits: np.ndarray | None, sparse: bool) -> Model:
        uniform = VmfComponents.uniform(len(schema.columns), text=sparse)
        return Model(self.family, schema, np.ones(1), uniform)

    def prepare(self, block: Any) -> Any:
        # Refusing a missing cell would tell that there is one.
        return rows.unit_length(rows.without_gaps(block))

    def width(self, model: Model) -> int:
        return 1 + len(model.schema.columns)

    def sums(self, model: Model, block: Any, groups: np.ndarray) -> np.ndarray:
        # Squares of tiny cells lose digits, so the first scaling may have missed length 1.
        block, k = rows.unit_length(block), model.n_components
        whole = rows.with_cells(block, np.trunc(rows.cells(block) * _B * SENSITIVITY))
        whole = replace(whole, weights=(block.record_weights() > 0) * 1.0)
        counts = np.bincount(groups, whole.weights, k) * int(_A * SENSITIVITY)
        return np.column_stack([counts, rows.group_sums(whole, groups, k)]).astype(np.int64)

    def count_unit(self, model: Model) -> float:
        return _A

    def update(
        self, model: Any, counts: np.ndarray, sums: np.ndarray, noise: float, limits: Any
    ) -> Model:
        means, errors = sums[:, 1:] / _B / counts[:, None], noise / _B / counts
        if model.components.is_text:
            means = means * (np.abs(means) > _CLEAR * errors[:, None])
        norms = np.maximum(rows.row_lengths(means), 1e-100)
        # Only the part of a noisy mean that is not noise points where the records do.
        lengths = norms - np.count_nonzero(means, axis=1) * errors**2 / norms
        lengths = np.maximum(np.minimum(lengths, 1 - errors), np.minimum(norms, 0.01))
        resultants = Resultants(means * (lengths * counts / norms)[:, None])
        moved = self.family.maximise(model.components, counts, resultants)
        return Model.of_counts(self.family, model.schema, counts, moved)

    def parted(self, model: Model, n_pairs: int, limits: Any, rng: np.random.Generator) -> Model:
        """By a random plane through each direction; for text, among its own terms."""
        components: Any = model.components
        moved, own = components.directions.copy(), components.directions[:n_pairs]
        across = rng.normal(size=own.shape) * (own if components.is_text else 1)
        across -= own * (across * own).sum(axis=1, keepdims=True)
        across *= 0.1 / np.maximum(rows.row_lengths(across), 1e-100)[:, None]
        both = np.r_[own + across, own - across]
        moved[: 2 * n_pairs] = both / np.maximum(rows.row_lengths(both), 1e-100)[:, None]
        return replace(model, components=replace(components, directions=moved))

    def least_count(self, model: Model, noise: float) -> float:
        return float(4 * noise * np.sqrt(min(len(model.schema.columns), 100)))
