"""How far one model lies from another: exactly where the family can say, else from draws."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.virtual import VirtualSample
from dmc_dask.records.blocks import Block
from dmc_dask.records.schema import union

_MOST_PAIRED = 1000  # components; a closed form over all pairs of more is slower than drawing


class Estimate(NamedTuple):
    """The standard error of an exact value is 0."""

    value: float
    standard_error: float = 0.0

    @classmethod
    def mean_of(cls, values: np.ndarray) -> Estimate:
        return cls(float(values.mean()), float(values.std(ddof=1) / np.sqrt(len(values))))

    def __float__(self) -> float:
        return self.value


def compare(p: Model, q: Model, n: int, seed: int) -> tuple[Estimate, np.ndarray]:
    """KL(p || q) in nats, and the share of p in each cluster of q, from up to n draws.

    Both models must have the same schema. A level that p leaves unnamed may be any of q's.
    """
    virtual = VirtualSample.of(p, seed)
    drawn = virtual.pilot(min(n, max(virtual.chunk_size, 100)), "divergence").without_other()
    responsibilities, log_likelihood = q.posterior(drawn)
    return Estimate.mean_of(p.log_likelihood(drawn) - log_likelihood), q.by_cluster(
        responsibilities.mean(axis=1)
    )


@dataclass(frozen=True, eq=False)
class Pair:
    """Two models of one family over the same schema, compared on n draws where need be."""

    p: Model
    q: Model
    n: int
    seed: int

    @classmethod
    def of(cls, p: Model, q: Model, n: int, seed: int) -> Pair:
        if p.family.name != q.family.name:
            raise DmcError(f"A {p.family.name} and a {q.family.name} model cannot be compared.")
        if len(p.schema.columns) != len(q.schema.columns) or p.schema.missing_from(q.schema):
            raise DmcError("The models have different columns, so they cannot be compared.")
        if not (p.schema.named and q.schema.named):
            q = replace(q, schema=q.schema.named_like(p.schema))
        schema = union([p.schema, q.schema])
        p, q = p.conform(schema), q.conform(schema)
        if p.absent_columns() or q.absent_columns():
            name = (p.absent_columns() + q.absent_columns())[0]
            raise DmcError(f"A model knows nothing of column {name!r}. Fit both without it.")
        return cls(p, q, n, seed)

    def kl(self) -> Estimate:
        """KL(p || q), in nats."""
        p, q = self.p, self.q
        if p.family.closed_form and p.n_components == q.n_components == 1:
            # One component's log density is linear in the statistics that these records share.
            records, _ = p.family.representatives(p.components, p.schema, generator(self.seed))
            return Estimate(max(float(np.mean(self._log_ratios(records))), 0.0))
        return Estimate.mean_of(self._from_p[0] - self._from_p[1])

    def l1(self) -> Estimate:
        """The integral of |p - q|, from 0 to 2."""
        p, q = self.p, self.q
        if p.n_components == q.n_components == 1:
            exact = p.family.l1_distance(p.components, q.components)
            if exact is not None:
                return Estimate(exact)
        # Twice the excess of p over q, which as a mean under p has bounded terms.
        return Estimate.mean_of(-2 * np.expm1(np.minimum(self._from_p[1] - self._from_p[0], 0)))

    def squared_l2(self) -> Estimate:
        """The integral of (p - q)^2. Densities over many columns can overflow it to infinity."""
        p, q = self.p, self.q
        few = p.n_components + q.n_components <= _MOST_PAIRED
        overlaps = p.family.log_overlaps(p.components, q.components) if few else None
        if overlaps is not None:
            signed, top = np.concatenate([p.weights, -q.weights]), overlaps.max()
            return _scaled(Estimate(max(signed @ np.exp(overlaps - top) @ signed, 0)), top)
        # Under the even mixture m of p and q, it is the mean of (p - q)^2 / m.
        logs = np.hstack([self._from_p, self._log_densities(q, "second")])
        ours, theirs = np.exp(logs - logs.max())
        terms = 2 * (ours - theirs) ** 2 / np.maximum(ours + theirs, 1e-300)
        return _scaled(Estimate.mean_of(terms), logs.max())

    @cached_property
    def _from_p(self) -> np.ndarray:
        return self._log_densities(self.p, "first")

    def _log_densities(self, source: Model, purpose: str) -> np.ndarray:
        """Those of p and of q, (2, n), at draws from `source`."""
        virtual = VirtualSample.of(source, self.seed)
        chunks = virtual.chunks(self.n, range(-(-self.n // virtual.chunk_size)), purpose)
        return np.hstack([[self.p.log_likelihood(c), self.q.log_likelihood(c)] for c in chunks])

    def _log_ratios(self, records: Block) -> np.ndarray:
        return self.p.log_likelihood(records) - self.q.log_likelihood(records)


def _scaled(estimate: Estimate, log_factor: float) -> Estimate:
    with np.errstate(divide="ignore", over="ignore"):
        return Estimate(*np.exp(np.log(estimate) + log_factor).tolist())
