"""The way out of a poor optimum for text: annealed EM on more components, which are then merged.

A document belongs wholly to the component that it has helped to fit, so plain EM stays near its
start. Under tempered components it is shared among several, and can move.
"""

from __future__ import annotations

import numpy as np

from dmc_dask.mixture.merge import SigmaPoints
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.moves import halved, merged
from dmc_dask.mixture.noisy import NoisyTotals

_SURPLUS = 1.5  # times the components wanted; more would drown in the noise
# The spread of a document's log densities over the components, in each step before the merge and
# after it. The merge follows a plain step, since only that gives the components' true sizes.
_PARTING, _SETTLING = (*np.geomspace(2, 5, 6), np.inf), tuple(np.geomspace(3, 7, 5))


class Detour:
    """Pass the totals under `candidate` to `advance` until it has `ended`, with `model`."""

    def __init__(self, model: Model, k: int, least: float, rng: np.random.Generator) -> None:
        self.model = halved(model, int(np.ceil(_SURPLUS * k)), rng)
        self._k, self._least, self._rng = k, least, rng
        self._spreads = [*_PARTING, *_SETTLING]
        self.candidate = self._tempered()

    @property
    def ended(self) -> bool:
        return not self._spreads

    def advance(self, totals: NoisyTotals) -> None:
        self.model, self._spreads = totals.step(1.0, self._least), self._spreads[1:]
        if len(self._spreads) == len(_SETTLING):
            self.model = merged(self.model, self._k, self._rng)
        if not self.ended:
            self.candidate = self._tempered()

    def _tempered(self) -> Model:
        """With equal weights, or the largest component would take all that is in doubt."""
        model = self.model
        spread = SigmaPoints.of(model, self._rng).scores(model).std(axis=0) @ model.weights
        components = model.family.tempered(model.components, max(spread / self._spreads[0], 1))
        return Model.of_counts(model.family, model.schema, np.ones(len(components)), components)
