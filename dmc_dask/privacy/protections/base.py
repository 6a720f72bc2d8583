"""What the gate asks about a family. The defaults serve any family."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dmc_dask.families import one_hot
from dmc_dask.privacy.outliers import Support, outlier_bounds
from dmc_dask.records.schema import Schema

# (records, each one's group, its log density under that group) -> the records as they may count.
Screen = Callable[[Any, np.ndarray, np.ndarray], Any]
_MOST_DRAWN = 10_000


@dataclass(frozen=True)
class Protection:
    family: Any

    def survey(self, sample: Any, support: Support) -> Any:
        """The family's base, in which outliers and rare terms play no part."""
        return self.family.survey(sample)

    def records_per_component(self, base: Any) -> int:
        """How many records a local component should have, on average, to hide its members."""
        return 40

    def screen(self, components: Any, sample: Any, groups: np.ndarray, support: Support) -> Screen:
        """A function that clips records far from their group, or gives them weight 0.

        Record i of the sample belongs to component groups[i]; every component has members.
        """
        own = self.family.log_density(components, sample)[groups, np.arange(len(sample))]
        lowest = [outlier_bounds(own[groups == j], support)[0] for j in range(len(components))]
        return lambda block, groups, own: block.reweighted(own >= np.array(lowest)[groups])

    def deviations(self, components: Any, weights: np.ndarray, block: Any) -> np.ndarray:
        """(records, columns): how many of the mixture's deviations each cell lies from its mean.

        A family that gives any columns also supplies `broadened`.
        """
        return np.zeros((len(block), 0))

    def broadened(self, components: Any, weights: np.ndarray, factors: np.ndarray) -> Any:
        """One component at the mixture's mean, with `factors` times its columns' deviations."""
        raise NotImplementedError

    def reset(self, components: Any, sample: Any, groups: np.ndarray) -> Any:
        """Components that owe nothing to screened-out records, if `statistics` would echo them."""
        return components

    def group_statistics(self, components: Any, block: Any, groups: np.ndarray) -> Any:
        """What `protect` is given. It may hold more than `statistics`, as long as it adds."""
        responsibilities = one_hot(groups, len(components)) * block.record_weights()
        return self.family.statistics(components, block, responsibilities)

    def protect(
        self,
        components: Any,
        counts: np.ndarray,
        statistics: Any,
        schema: Schema,
        rng: np.random.Generator,
    ) -> Any:
        """The statistics of a fresh sample from each group's fit: one standard error of noise."""
        fitted = self.family.maximise(components, counts, statistics)
        sizes = np.clip(counts.round(), 1, _MOST_DRAWN).astype(int)
        groups = np.arange(len(counts)).repeat(sizes)
        virtual = self.family.sample(fitted, schema, groups, rng)
        return self.group_statistics(components, virtual, groups).scaled(counts / sizes)

    def disclose(self, components: Any, statistics: Any, rng: np.random.Generator) -> Any:
        """The last step for components maximised from protected statistics.

        Whatever in them has not come from those statistics, shared arrays above all, is to be
        blurred or withheld here.
        """
        return components

    def density_unit(self, schema: Schema) -> str:
        """What p(record) is the probability of, since log-privacy depends on it."""
        if not schema.numeric:
            return "the exact record"
        return "a cell one unit wide in each column" + " at each step" * self.family.sequential
