"""A site's part of the total statistics under several candidate models: clipped, with noise."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise

import numpy as np

from dmc_dask.families.arrays import Statistics
from dmc_dask.kernels.jit import plain
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.em import Totals, tally
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.noisy import NoisyTotals, tally_units
from dmc_dask.privacy.blur import draws_per_component, leading_bits, virtual_noise, virtual_records
from dmc_dask.privacy.clipping import Radii, clip_responsibilities
from dmc_dask.privacy.counted import CountedRecords
from dmc_dask.privacy.roster import Roster, Share
from dmc_dask.records.blocks import Block, concatenate

# Virtual and tally noise each come twice. The lasting half stands against averaging. The half that
# is new for each model hides the few records that change component from one model to the next.
_HALF = 0.5  # the variance of each half of the virtual noise, as a share of min_records
_TALLY_HALF = 1 / 11  # and of the noise on a tally: one holder's worth by default
_NATS = 64.0  # a log-likelihood's unit, so that those of long documents do not overflow
_STACKED = 128  # components scored at once; more would spill a block's scores from the cache


class Candidates:
    """Some models over one schema. All that does not depend on a site is worked out once.

    A site's vector holds, for each stack of models, the number of people; each component's size,
    clipped count and part of the log-likelihood; and then the statistics, in their units.
    """

    def __init__(self, models: Sequence[Model], roster: Roster) -> None:
        self.roster, runs = roster, list[list[Model]]()
        for model in models:
            if runs and _stackable(runs[-1], model):
                runs[-1].append(model)
            else:
                runs.append([model])
        self._stacks = [_Stack(run, roster) for run in runs]

    @property
    def size(self) -> int:
        return sum(len(stack.units) for stack in self._stacks)

    def vector(self, records: CountedRecords, share: Share) -> np.ndarray:
        def of_block(block: Block) -> np.ndarray:
            return np.concatenate([stack.clipped(block) for stack in self._stacks])

        source = records.weighted(share, self._stacks[0].joint.schema)
        vector = reduce(np.add, source.map(of_block))
        if share.weight != 1:
            vector *= share.weight
        if share.part:
            vector += np.concatenate([stack.noise(share) for stack in self._stacks])
        return vector

    def read(self, total: np.ndarray) -> list[NoisyTotals]:
        ends = np.cumsum([len(stack.units) for stack in self._stacks])
        parts = zip(self._stacks, np.split(total, ends[:-1]), strict=True)
        return [totals for stack, part in parts for totals in stack.read(part)]


@dataclass(frozen=True, eq=False)
class _Stack:
    """Models whose components go through the family together, which spares small sites calls."""

    models: list[Model]
    roster: Roster

    @cached_property
    def joint(self) -> Model:
        first, parts = self.models[0], [model.components for model in self.models]
        if len(parts) == 1:
            return first
        components = type(parts[0]).pool(parts, [1.0] + [0.0] * (len(parts) - 1))
        weights = np.concatenate([model.weights for model in self.models])
        return Model(first.family, first.schema, weights, components)

    @cached_property
    def bounds(self) -> np.ndarray:
        return np.cumsum([0, *(model.n_components for model in self.models)])

    @cached_property
    def radii(self) -> Radii:
        if not self.roster.min_records:
            return Radii.unbounded(self.joint.n_components)
        each = [Radii.of(model, model.weights * self.roster.people) for model in self.models]
        return Radii(
            np.concatenate([r.usual for r in each]), np.concatenate([r.reach for r in each])
        )

    @cached_property
    def layout(self) -> Statistics:
        """Statistics of the right shapes."""
        drawn, _ = self.models[0].draw(1, generator(0, "layout"))
        return tally(self.joint, drawn, np.zeros((self.joint.n_components, 1))).statistics

    @cached_property
    def units(self) -> np.ndarray:
        k, named = self.joint.n_components, self.joint.family.units(self.joint.components)
        each = (np.broadcast_to(named.get(name, 1.0), a.shape) for name, a in self.layout.items())
        return np.concatenate([[1.0], np.repeat([1.0, 1.0, _NATS], k), *(a.ravel() for a in each)])

    @cached_property
    def places(self) -> np.ndarray:
        return np.concatenate([np.arange(model.n_components) for model in self.models])

    @cached_property
    def draws(self) -> int:
        """The models are tallied as one, so all must draw alike, though some may lack a column."""
        return max(draws_per_component(each, self.roster.n_noise_makers) for each in self.models)

    @cached_property
    def digest(self) -> bytes:
        return model_digest(self.joint)

    def clipped(self, block: Block) -> np.ndarray:
        model = self.joint
        block = model.prepare(block)
        scores, weights = model.family.log_density(model.components, block), block.record_weights()
        sums = clip_responsibilities(
            scores,
            plain(self.radii.levels(model, block)),
            self.radii.reach,
            model.log_weights,
            self.bounds,
            plain(weights),
        )
        statistics = model.family.statistics(model.components, block, scores)
        return self._flat(weights.sum(), sums, statistics)

    def noise(self, share: Share) -> np.ndarray:
        model, k = self.joint, self.joint.n_components
        given, secret = (self.draws, self._half * share.part), share.seed()
        lasting = concatenate([virtual_records(each, *given, secret) for each in self.models])
        fresh = virtual_records(model, *given, share.seed(self.digest))
        noise = virtual_noise(model, lasting) + virtual_noise(model, fresh)

        def independent(name: str, like: np.ndarray) -> np.ndarray:
            """The lasting half goes by a component's place in its own model."""
            one = like[: self.places.max() + 1]
            lasting = share.noise(self._tally_half, one.size, name).reshape(one.shape)
            fresh = share.noise(self._tally_half, like.size, name, self.digest)
            return np.asarray(lasting[self.places] + fresh.reshape(like.shape))

        tallies = {
            name: (array := getattr(noise.statistics, name)) + unit * independent(name, array)
            for name, unit in tally_units(model, noise.statistics).items()
        }
        # Without noise of their own, the sizes less the counts would tell how many lie far out.
        sizes = noise.counts + independent("far records", noise.counts)
        per_model = np.diff(self.bounds).repeat(np.diff(self.bounds))
        likelihoods = share.noise(self._tally_half, k, "likelihood", self.digest) / per_model**0.5
        people = share.noise(self._tally_half, 1, "people")[0]
        scalars = np.array([sizes, noise.counts, likelihoods])
        return self._flat(people, scalars, replace(noise.statistics, **tallies))

    def read(self, total: np.ndarray) -> Iterator[NoisyTotals]:
        values, k = total * self.units, self.joint.n_components
        at, arrays = 1 + 3 * k, {}
        sizes, counts, log_likelihoods = values[1:at].reshape(3, k)
        for name, like in self.layout.items():
            arrays[name], at = values[at : at + like.size].reshape(like.shape), at + like.size
        statistics = replace(self.layout, **arrays)
        for model, (first, end) in zip(self.models, pairwise(self.bounds), strict=True):
            own = slice(first, end)
            totals = Totals(counts[own], float(log_likelihoods[own].sum()), statistics[own])
            variances = 2 * self._half, 2 * self._tally_half
            yield NoisyTotals(model, values[0], sizes[own], totals, *variances)

    @property
    def _half(self) -> float:
        return _HALF * self.roster.min_records

    @property
    def _tally_half(self) -> float:
        return _TALLY_HALF * self.roster.min_records

    def _flat(self, people: float, scalars: np.ndarray, statistics: Statistics) -> np.ndarray:
        arrays = (array for _, array in statistics.items())
        return np.asarray(np.concatenate([people, scalars, *arrays], axis=None) / self.units)


def _stackable(run: list[Model], model: Model) -> bool:
    """Whether they differ in nothing but the values of their components' own parameters."""
    first, none = run[0], slice(0)
    pairs = zip(first.components[none].items(), model.components[none].items(), strict=False)
    return (
        sum(other.n_components for other in run) + model.n_components <= _STACKED
        and (first.family, first.schema) == (model.family, model.schema)
        and all(np.array_equal(ours, theirs, equal_nan=True) for (_, ours), (_, theirs) in pairs)
    )


def model_digest(model: Model) -> bytes:
    values = np.concatenate([model.weights, *(a for _, a in model.components.items())], axis=None)
    return hashlib.sha256(leading_bits(values).tobytes()).digest()
