"""The coordinator's steps that fit in one task each."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dmc_dask.errors import DmcError
from dmc_dask.families.base import Family
from dmc_dask.families.blocks import Block
from dmc_dask.mixture.em import Fit, over, run_em
from dmc_dask.mixture.merge import Bundles, merge, thinned
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.source import Source
from dmc_dask.mixture.starts import sample_size, start, stream, trial
from dmc_dask.mixture.virtual import VirtualSample

TOLERANCE = 1e-4
MAX_ITERATIONS = 100


@dataclass(frozen=True, eq=False)
class Refit:
    """What every restart of the refit shares.

    n_virtual: the size of the whole virtual sample, of which `pilot` is the beginning.
    """

    base: Model
    bundles: Bundles
    pilot: Block
    n_virtual: int
    seed: int

    @classmethod
    def of(
        cls, virtual: VirtualSample, family: Family, k: int, n_virtual: int | None, n_records: int
    ) -> Refit:
        mean_model, rng = virtual.mean_model, stream(virtual.seed, "bundles")
        if n_virtual == 0 and not mean_model.family.closed_form:
            raise DmcError(f"The {family.name} family has no closed-form merge: n_virtual must not be 0.")
        few = virtual.pilot(min(2000, virtual.chunk_size), "survey")
        base = family.inherit(mean_model.components, mean_model.weights, few)
        if n_virtual is None:
            n_virtual = family.virtual_size(base[np.zeros(k, np.intp)])
        pilot = virtual.pilot(min(n_virtual, sample_size(k))) if n_virtual else few
        bundles = Bundles.of(thinned(mean_model, rng, max(400, 4 * k)), rng, n_records)
        base_model = Model(family, mean_model.schema, np.ones(1), base)
        return cls(base_model, bundles, pilot, n_virtual, virtual.seed)

    def restart(self, k: int, index: int, merged: bool) -> Fit:
        """One start and a short run from it. Without `merged`, the start is the family's own."""
        rng = stream(self.seed, "restart", k, index)
        if not merged:
            return trial(start(self.base, self.pilot, k, rng), self.pilot)
        fit = merge(self.bundles, self.base, k, rng, ward=index == 0)
        return trial(fit.model, self.pilot) if self.n_virtual else fit

    def converge(self, fit: Fit) -> Fit:
        """Most of the remaining iterations are spent here, where they are cheap."""
        e_step = over(Source.of(self.pilot)) if self.n_virtual else self.bundles.e_step
        return run_em(fit.model, e_step, MAX_ITERATIONS, TOLERANCE)
