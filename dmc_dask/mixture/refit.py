"""The coordinator's steps that fit in one task each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dmc_dask.families.base import Family
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.em import EStep, Fit, over, run_em
from dmc_dask.mixture.merge import SigmaPoints, merge, thinned
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.selection import Candidate, stability
from dmc_dask.mixture.shapes import Compound, Graph, fine_size
from dmc_dask.mixture.starts import TRIAL_ITERATIONS, best, sample_size, start, trial
from dmc_dask.mixture.virtual import VirtualSample
from dmc_dask.records.blocks import Block
from dmc_dask.records.source import Source

TOLERANCE = 1e-4
MAX_ITERATIONS = 100
_ALIKE = 2.0  # nats of symmetric divergence: means about 1.4 deviations apart
_PER_RECORD = 30  # virtual records per real one, past which the real ones' error is all that counts
_SEARCHED = 400  # released components; of more, the search sees a sample


@dataclass(frozen=True, eq=False)
class Refit:
    """What every restart of the refit shares.

    n_virtual: the size of the whole virtual sample, of which `pilot` is the beginning.
    merged: start from merges of the released components, not from the family's own starts.
    """

    virtual: VirtualSample
    base: Model
    points: SigmaPoints
    pilot: Block
    n_virtual: int
    n_records: int
    merged: bool

    @classmethod
    def of(
        cls,
        virtual: VirtualSample,
        family: Family,
        k: int,
        n_virtual: int | None,
        n_records: int,
        merged: bool,
    ) -> Refit:
        mean_model, rng = virtual.mean_model, generator(virtual.seed, "bundles")
        few = virtual.pilot(min(2000, virtual.chunk_size), "survey")
        components = family.inherit(mean_model.components, mean_model.weights, few)
        base = Model(family, mean_model.schema, np.ones(1), components)
        if n_virtual is None:
            n_virtual = family.virtual_size(components[np.zeros(k, np.intp)])
            n_virtual = min(n_virtual, max(20_000, _PER_RECORD * n_records))
        points = SigmaPoints.of(thinned(mean_model, max(_SEARCHED, 4 * k), rng), rng, n_records)
        pilot = virtual.pilot(min(n_virtual, sample_size(k))) if n_virtual else points.records
        return cls(virtual, base, points, pilot, n_virtual, n_records, merged)

    def restart(self, k: int, index: int) -> Fit:
        """One start and a short run from it.

        It is scored on fresh virtual records: on its own, a component that had collapsed onto a
        few of them would win, and the size of the virtual sample would sway the choice of k.
        """
        rng = generator(self.virtual.seed, "restart", k, index)
        sample = self._excerpt(self.pilot, k)
        # Even with merges at hand, some starts of another kind guard against their blind spots.
        if not self.merged or (index % 4 == 1 and self.n_virtual):
            fit = trial(start(self.base, sample, k, rng), sample)
        else:
            fit = merge(self.points, self.base, k, rng, by_ward=index == 0)
            fit = (
                trial(fit.model, sample, max_iter=TRIAL_ITERATIONS // 2) if self.n_virtual else fit
            )
        if not self.n_virtual:
            return fit
        score = float(fit.model.log_likelihood(self._excerpt(self._fresh, k)).mean())
        return replace(fit, history=(*fit.history, score))

    def _excerpt(self, records: Block, k: int) -> Block:
        enough = max(2000, 100 * k, 4 * self.n_records)
        records = records[:enough] if self.n_virtual and enough < len(records) else records
        records = self.base.family.excerpt(records, k, generator(self.virtual.seed, "excerpt"))
        return self.virtual.weighted(records, len(records))

    @cached_property
    def _fresh(self) -> Block:
        return self.virtual.pilot(len(self.pilot), "criterion")

    def converge(self, restarts: Sequence[Fit], others: Sequence[Model]) -> tuple[Fit, int]:
        """The best restart, run on where iterations are cheap; and the virtual sample's size."""
        e_step = self._e_step()
        fits = [best(restarts).model, *others]
        return best(finish(model, e_step, self.n_virtual) for model in fits), self.n_virtual

    def candidate(self, k: int, thorough: bool) -> Candidate:
        """A model of k components, from two restarts or from two others."""
        fit = best(self.restart(k, index) for index in ((2, 5) if thorough else (0, 1)))
        score = fit.score
        if self.base.family.has_terms(self.base.components) and len(self.points.weights) > 1:
            # Terms go together, so that chance differences between groups of texts look
            # significant. A real cluster also predicts components that it was not made from.
            score = self.points.held_out_score(fit.model)
        return Candidate.of(fit.model, score)

    def fine(self, k: int, compound: Compound, most: int) -> Graph | None:
        """Of a model with many more than k components, if clusters may be made of several."""
        size = min(fine_size(self.base, k, self.n_records, compound), most)
        if size <= k or not self.n_virtual:
            return None
        sample, rng = (
            self._excerpt(self.pilot[: 100 * size], size),
            generator(self.virtual.seed, "fine"),
        )
        return Graph(
            trial(start(self.base, sample, size, rng), sample, max_iter=8).model, self.n_records
        )

    def n_distinct(self) -> int:
        """How many released components there are, counting once those that nearly coincide."""
        divergences, distinct = self.points.divergences, list[int]()
        for i, row in enumerate(divergences + divergences.T):
            if (row[distinct] > _ALIKE).all():
                distinct.append(i)
        return len(distinct)

    def stability(self, model: Model, restarts: Sequence[Fit]) -> np.ndarray:
        return stability(model, [fit.model for fit in restarts], self.pilot[:4000])

    def agree(self, restarts: Sequence[Fit]) -> bool:
        """Whether they all found the same clusters."""
        return bool(self.stability(best(restarts).model, restarts).min() > 0.97)

    def _e_step(self) -> EStep:
        if self.n_virtual:
            return over(Source.of(self.virtual.weighted(self.pilot, len(self.pilot))))
        rng = generator(self.virtual.seed, "bundles")
        return SigmaPoints.of(self.virtual.mean_model, rng, self.n_records).e_step


def finish(model: Model, e_step: EStep, n_virtual: int) -> Fit:
    """EM until its gains are small beside the virtual sample's own error."""
    error = model.n_parameters / (2 * n_virtual) if n_virtual else 0
    return run_em(model, e_step, MAX_ITERATIONS, np.clip(error / 50, TOLERANCE, 20 * TOLERANCE))
