"""The von Mises-Fisher family."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.base import Family, Trait, top_traits
from dmc_dask.families.kmeans import kmeans
from dmc_dask.families.vmf import bessel, rows, sampling
from dmc_dask.families.vmf.annealing import anneal
from dmc_dask.families.vmf.parameters import Resultants, VmfComponents
from dmc_dask.families.vmf.products import Rows, expect, project, weighted_sums
from dmc_dask.records.blocks import SparseRows, Table
from dmc_dask.records.schema import Schema

CONCENTRATIONS = ("auto", "shared", "separate")
_TEXT_DENSITY = 0.25  # records with a smaller share of non-zero cells are taken for text
_FEW_COLUMNS = 32  # up to here, components overlap as Gaussians do
_LEAST_SPREAD = 1e-10  # of 1 - (mean length); rounding would show below it


@dataclass(frozen=True)
class VonMisesFisher(Family[Rows, VmfComponents, Resultants]):
    """Components over directions. Dense or sparse rows are scaled to unit length for you.

    tfidf: first weight raw counts by inverse document frequencies, which the model keeps.
    concentration: "shared" by all components, "separate", or "auto", which shares it for text.
    """

    tfidf: bool = False
    concentration: str = "auto"

    name = "vmf"
    components_type = VmfComponents
    statistics_type = Resultants
    allows_sparse = True
    closed_form = True

    def __post_init__(self) -> None:
        if self.concentration not in CONCENTRATIONS:
            given, choices = str(self.concentration)[:40], ", ".join(CONCENTRATIONS)
            raise DmcError(f"Unknown concentration {given!r}. Choose {choices}.")
        if self.tfidf not in (False, True):
            raise DmcError("tfidf must be True or False.")

    def _shares_concentration(self, components: VmfComponents) -> bool:
        # With their own, a few tight components of near-copies leave the rest to one broad one.
        return (
            components.is_text if self.concentration == "auto" else self.concentration == "shared"
        )

    def has_terms(self, components: VmfComponents) -> bool:
        return components.is_text

    def prepare(self, components: VmfComponents, block: Rows) -> Rows:
        if components.is_text:
            block = rows.without_gaps(block)
        if self.tfidf:
            block = rows.scale_columns(block, components.idf)
        return rows.unit_length(block)

    def survey(self, sample: Rows) -> VmfComponents:
        counted = rows.without_gaps(sample)
        holders, n = rows.holders(counted), len(counted)
        d = len(holders)
        text = d > _FEW_COLUMNS and holders.mean() < _TEXT_DENSITY * n
        return replace(
            VmfComponents.uniform(d, text),
            frequencies=holders * (self.tfidf / n),
            smoothing=np.array(self.tfidf / n),
        )

    def inherit(self, released: VmfComponents, weights: np.ndarray, virtual: Rows) -> VmfComponents:
        return released[:1]

    def start(
        self, base: VmfComponents, sample: Rows, k: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, VmfComponents]:
        d = base.n_columns
        if d > _FEW_COLUMNS:
            groups = anneal(sample, k, base.is_text, rng)
        else:
            points = project(sample, np.eye(d), np.ones(d), np.zeros(d)).T
            groups = kmeans(points, sample.record_weights(), k, rng)
        counts = np.bincount(groups, sample.record_weights())
        sums = rows.group_sums(sample, groups, len(counts))
        return counts, self.maximise(base, counts, Resultants(sums))

    def log_density(self, components: VmfComponents, block: Rows) -> np.ndarray:
        directions = components.directions_for(block)
        scores = project(block, directions, components.concentrations, components.log_normalisers)
        if block.weights is not None:
            scores[:, block.weights == 0] = 0  # an empty row keeps the prior weights
        return scores

    def statistics(
        self, components: VmfComponents, block: Rows, responsibilities: np.ndarray
    ) -> Resultants:
        return Resultants(weighted_sums(block, responsibilities))

    def expect(
        self, components: VmfComponents, log_weights: np.ndarray, block: Rows
    ) -> tuple[np.ndarray, float, Resultants]:
        directions, offsets = (
            components.directions_for(block),
            components.log_normalisers + log_weights,
        )
        counts, log_likelihood, sums = expect(block, directions, components.concentrations, offsets)
        return counts, log_likelihood, Resultants(sums)

    def maximise(
        self, components: VmfComponents, counts: np.ndarray, statistics: Resultants
    ) -> VmfComponents:
        norms = rows.row_lengths(statistics.sums)
        directions = rows.scale_rows(statistics.sums, 1 / np.maximum(norms, 1e-300))
        directions[norms == 0, 0] = 1  # such a component has no direction, so any will do
        spreads = np.maximum(1 - norms / counts, _LEAST_SPREAD)
        pooled = np.full(len(counts), np.average(spreads, weights=counts))
        if self._shares_concentration(components):
            spreads = pooled
        else:  # a component of a record or two would have a likelihood without bound
            spreads = np.maximum(spreads, pooled / np.maximum(counts, 1) ** 2)
        concentrations = bessel.concentration(components.n_columns, np.maximum(1 - spreads, 0))
        return replace(components, directions=directions, concentrations=concentrations)

    def tempered(self, components: VmfComponents, temperature: float) -> VmfComponents:
        return replace(components, concentrations=components.concentrations / temperature)

    def units(self, components: VmfComponents) -> dict[str, np.ndarray]:
        return {"sums": np.ones(components.directions.shape)}

    def sample(
        self,
        components: VmfComponents,
        schema: Schema,
        labels: np.ndarray,
        rng: np.random.Generator,
    ) -> Table:
        values = sampling.draw(components.directions, components.concentrations, labels, rng)
        return Table.of_values(values, schema)

    def n_parameters(self, components: VmfComponents) -> int:
        # Terms that no direction holds count too: the concentration, and so the gain from a
        # further component, grows with all the columns.
        k, d = components.directions.shape
        return k * (d - 1) + (1 if self._shares_concentration(components) else k)

    def validate(self, components: VmfComponents, schema: Schema) -> None:
        super().validate(components, schema)
        if components.n_columns < 2 or schema.levels:
            raise DmcError("directions need two numeric columns or more, and no others")
        if not np.allclose(rows.row_lengths(components.directions), 1, rtol=0, atol=1e-6):
            raise DmcError("a direction does not have length 1")
        most = components.n_columns / _LEAST_SPREAD
        if not ((components.concentrations >= 0) & (components.concentrations <= most)).all():
            raise DmcError("a concentration is negative or absurdly large")
        shares = (components.frequencies, components.smoothing, components.text)
        if any(((share < 0) | (share > 1 + 1e-9)).any() for share in shares):
            raise DmcError("frequencies, smoothing or text is out of range")
        if self.tfidf and components.smoothing < 1e-15:
            raise DmcError("tf-idf needs a positive smoothing")

    def profile(
        self, components: VmfComponents, weights: np.ndarray, schema: Schema, top: int = 5
    ) -> list[list[Trait]]:
        """Mean cells of the unit rows. Text is told by the terms it has, not by those it lacks."""
        excess = components.means - weights @ components.means
        scores = excess if components.is_text else np.abs(excess)
        return top_traits(schema.numeric, components.means, weights, scores, top)

    def representatives(
        self, components: VmfComponents, schema: Schema, rng: np.random.Generator
    ) -> tuple[Rows, int]:
        """The log density is linear, so the mean record stands for a component exactly."""
        if not components.is_text:
            return Table.of_values(np.ascontiguousarray(components.means), schema), 1
        from scipy.sparse import csr_array

        return SparseRows(schema, csr_array(components.means)), 1

    def virtual_size(self, components: VmfComponents) -> int:
        # In many dimensions components hardly overlap, and virtual records add only noise.
        return super().virtual_size(components) if components.n_columns <= _FEW_COLUMNS else 0

    def log_overlaps(self, first: VmfComponents, second: VmfComponents) -> np.ndarray:
        """The product of two densities is another, of the summed kappa mu, but for its scale."""
        both = first.pool([first, second], [1, 1])
        slopes = both.directions * both.concentrations[:, None]
        summed = np.concatenate([np.linalg.norm(slopes + slope, axis=1) for slope in slopes])
        scales = bessel.log_normaliser(both.n_columns, summed).reshape(len(both), -1)
        return np.add.outer(both.log_normalisers, both.log_normalisers) - scales
