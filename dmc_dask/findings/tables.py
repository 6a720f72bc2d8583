"""All that the tables need from a site, as one vector for one secure sum."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from dmc_dask.families.posterior import winners
from dmc_dask.findings.crosstab import Cells, CrossTable, Rulers
from dmc_dask.findings.features import Features, draws_by_cluster
from dmc_dask.findings.outcomes import Measured, Outcome, OutcomeTable
from dmc_dask.kernels.jit import kernel, plain
from dmc_dask.kernels.seeds import generator
from dmc_dask.kernels.simd import LANES, load, log, maximum, splat, total
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.cells import CellNoise, sketch
from dmc_dask.privacy.clipping import Radii
from dmc_dask.privacy.counted import CountedRecords
from dmc_dask.privacy.roster import Roster, Share
from dmc_dask.records.blocks import Block

_DRAWS = 1000  # from each cluster, to measure its columns by
_COUNTED_SITES = 500  # The largest ones. Every site sends an entry for each of them.
_CHANCE = 0.5  # the unit of a sum of probabilities of other clusters than the likeliest
_NATS = 2.0  # the noise on a log-likelihood, in people's worth of this size
_FIXED_NATS = 64.0  # its unit in the sum, so that those of long documents do not overflow


@dataclass(frozen=True, eq=False)
class Scores:
    """Totals under one model. sizes: by likeliest cluster."""

    model: Model
    log_likelihood: float
    entropy: float
    sizes: np.ndarray

    @classmethod
    def of(cls, model: Model, entries: np.ndarray) -> Scores:
        return cls(model, entries[0] * _FIXED_NATS, entries[1], entries[2:])


@dataclass(frozen=True, eq=False)
class Counts:
    """The total of the sites' vectors. People count in their likeliest cluster.

    confusion: [s, c] sums the probability of cluster c over the people in cluster s.
    agreement: the people by their cluster here and under the refitted model.
    least: the fewest people in a cell that may be shown.
    inflation: how much the lasting weights of a sum over few sites add to every variance.
    """

    plan: Tables
    columns: Cells
    confusion: np.ndarray
    agreement: np.ndarray
    outcomes: Cells | None
    sites: dict[str, np.ndarray]
    scores: list[Scores]
    least: int
    inflation: float


@dataclass(frozen=True, eq=False)
class Tables:
    """others: models for the table of fit. refitted: one to compare the clusters with.

    asked: a hash of all that is asked.
    """

    model: Model
    roster: Roster
    others: Sequence[Model] = ()
    refitted: Model | None = None
    measured: Sequence[Measured] = ()
    treatment: Outcome | None = None
    asked: bytes = b""
    n_draws: int = _DRAWS

    @cached_property
    def k(self) -> int:
        return self.model.n_clusters

    @cached_property
    def features(self) -> Features:
        return Features(self.model, draws_by_cluster(self.model, self.n_draws))

    @cached_property
    def cross(self) -> CrossTable:
        features = self.features
        values = features.of(features.drawn).values
        draws = values.reshape(self.k, len(values) // self.k, -1).swapaxes(1, 2)
        sizes = self.model.cluster_weights * self._people if self.roster.min_records else None
        rulers = Rulers.of(draws, features.steps(values), features.floors, sizes)
        return CrossTable(features.schema, rulers)

    @cached_property
    def outcomes(self) -> OutcomeTable | None:
        people = self._people if self.roster.min_records else None
        return (
            OutcomeTable(self.measured, self.treatment, self.k, people) if self.measured else None
        )

    @cached_property
    def size(self) -> int:
        return sum(self._lengths)

    def tally(self, block: Block, prepared: bool = False) -> tuple[np.ndarray, ...]:
        """Entries by cluster; entries by model; and each record's cluster and weight."""
        block = block.conform(self.model.schema)

        def rows(model: Model) -> Block:
            return block if prepared else model.prepare(block)

        own, k = rows(self.model), self.k
        weights, (confusion, clusters, scores) = own.record_weights(), self.scored(0, own)
        columns = self.cross.tally(self.features.of(own), clusters, weights)
        by_cluster = [columns, confusion / _CHANCE]
        if self.refitted:
            refitted = self.refitted.probabilities(rows(self.refitted))
            pairs = np.bincount(refitted.argmax(axis=0) * k + clusters, weights, len(refitted) * k)
            by_cluster.append(pairs.reshape(-1, k).T)
        others = (self.scored(i, rows(m))[2] for i, m in enumerate(self.others, 1))
        return np.hstack(by_cluster), np.concatenate([scores, *others]), clusters, weights

    def vector(self, records: CountedRecords, share: Share) -> np.ndarray:
        few, noise = self.roster.few, self._noise
        source = records.weighted(share, self.model.schema) if few else records.raw
        by_cluster, scores, rows = np.zeros((self.k, self._width)), 0 * self._score_noise, []
        for (entries, own, *each), ids in source.map(lambda block: (self.tally(block), block.ids)):
            by_cluster += entries
            scores += own
            rows.append((*each, ids))
        clusters, weights, people = map(np.concatenate, zip(*rows, strict=True))
        sites = np.zeros((len(self._counted), self.k))
        members = sketch(people, clusters, weights, self.k)
        if (place := self._counted.get(share.name)) is not None:
            sites[place] = np.bincount(clusters, weights, self.k)
            sites[place] += noise.of_own(share, members)
        noisy = noise.is_added_at(share.name)
        if noisy:
            first = self.features.of(self.model.prepare(next(iter(source.read()))[:256]))
            steps = first.schema.categorical if self.model.family.sequential else ()
            keys = self.cross.keys(first, share.secret, steps)
            keys.append((share.secret, self._width - self.cross.units.shape[1]))
            by_cluster += noise.draw(share, members, keys, "columns")
            sizes = share.noise(noise.variance, len(self._score_noise), "scores", self.asked)
            scores += sizes * self._score_noise
        by_outcome = np.empty(0)
        if table := self.outcomes:
            beside = records.outcomes()
            laid_out, groups = table.rows(beside), table.groups(beside, clusters)
            by_outcome = table.cross.tally(laid_out, groups, weights)
            if noisy:
                members = sketch(people, groups, weights, len(by_outcome))
                keys = table.cross.keys(laid_out, share.secret)
                by_outcome += noise.draw(share, members, keys, "outcomes")
        return np.concatenate([by_cluster, scores, by_outcome, sites], axis=None)

    def expected(self, people: float) -> np.ndarray:
        """The total that so many of the model's own people would give, with no site's row."""
        drawn = self.features.drawn.reweighted(np.full(len(self.features.drawn), people))
        by_cluster, scores, _, _ = self.tally(drawn, prepared=True)
        return np.concatenate([by_cluster, scores], axis=None)

    def read(self, total: np.ndarray) -> Counts:
        by_cluster, scores, by_outcome, sites = np.split(total, np.cumsum(self._lengths)[:-1])
        width, variance = self.cross.units.shape[1], self._noise.variance
        columns, confusion, agreement = np.split(
            by_cluster.reshape(self.k, -1), [width, width + self.k], axis=1
        )
        cells, outcomes = self.cross.read(columns, variance), None
        if table := self.outcomes:
            outcomes = table.cross.read(by_outcome.reshape(table.cross.units.shape), variance)
        each = np.split(scores, np.cumsum([2 + m.n_clusters for m in self.models])[:-1])
        return Counts(
            self,
            cells,
            self._steadied(confusion * _CHANCE, cells.sizes),
            agreement,
            outcomes,
            dict(zip(self._counted, sites.reshape(-1, self.k), strict=True)),
            list(map(Scores.of, self.models, each)),
            self.roster.min_records,
            2.0 if self.roster.few else 1.0,
        )

    @cached_property
    def expected_confusion(self) -> np.ndarray:
        """As `Counts.confusion`, for one virtual person."""
        drawn = self.features.drawn
        return _assigned(plain(self.model.probabilities(drawn)), plain(drawn.record_weights()))[1]

    def _steadied(self, confusion: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Where the noise is larger than a cell could be, the model's own expectation counts more.

        Else clusters that nobody confuses would be corrected for errors that are only noise.
        """
        if not (noise := self._noise.variance * _CHANCE**2):
            return confusion
        sizes, expected = np.maximum(sizes, 1), self.expected_confusion
        expected = (
            expected / np.maximum(expected.sum(axis=1, keepdims=True), 1e-12) * sizes[:, None]
        )
        gap = confusion - expected
        doubt = (
            expected / 4 + (expected / 3) ** 2 + np.maximum(np.maximum(gap, 0) ** 2 - 9 * noise, 0)
        )
        errors = np.maximum(expected + gap * doubt / (doubt + noise), 0) * (1 - np.eye(self.k))
        return np.asarray(errors + np.diag(np.maximum(sizes - errors.sum(axis=1), sizes / self.k)))

    def scored(self, i: int, block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Under model i: the confusion, the likeliest clusters, and the entries of `Scores`."""
        model, weights = self.models[i], block.record_weights()
        by_component, log_likelihoods = model.posterior(block)
        chances = plain(model.by_cluster(by_component))
        clusters, confusion, entropy = _assigned(chances, plain(weights))
        if self.roster.min_records:  # A far record counts as if it lay at twice the radius.
            radii = self._radii[i]
            floors = radii.levels(model, block) + (model.log_weights - 2 * radii.reach)[:, None]
            log_likelihoods = np.maximum(log_likelihoods, floors.min(axis=0))
        log_likelihood = np.where(weights > 0, log_likelihoods, 0) @ weights / _FIXED_NATS
        sizes = np.bincount(clusters, weights, len(chances))
        return confusion, clusters, np.concatenate([[log_likelihood, entropy], sizes])

    @property
    def models(self) -> list[Model]:
        return [self.model, *self.others]

    @cached_property
    def _radii(self) -> list[Radii]:
        return [Radii.of(model, np.full(model.n_components, np.inf)) for model in self.models]

    @cached_property
    def _score_noise(self) -> np.ndarray:
        each = ([_NATS / _FIXED_NATS, _CHANCE, *np.ones(m.n_clusters)] for m in self.models)
        return np.concatenate(list(each))

    @cached_property
    def _noise(self) -> CellNoise:
        return CellNoise(self.roster, self.asked)

    @cached_property
    def _people(self) -> int:
        return sum(member.people for member in self.roster.members)

    @cached_property
    def _counted(self) -> dict[str, int]:
        """The place of each site that has a row of its own: one that could fill two cells."""
        members = sorted(self.roster.members, key=lambda member: -member.people)[:_COUNTED_SITES]
        names = sorted(m.name for m in members if m.people >= 2 * self.roster.min_records)
        return {name: place for place, name in enumerate(names)}

    @property
    def _width(self) -> int:
        compared = self.refitted.n_clusters if self.refitted else 0
        return int(self.cross.units.shape[1]) + self.k + compared

    @cached_property
    def _lengths(self) -> list[int]:
        outcomes = self.outcomes.cross.units.size if self.outcomes else 0
        return [self.k * self._width, len(self._score_noise), outcomes, len(self._counted) * self.k]


@kernel
def _assigned(chances: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """From (clusters, records) probabilities: the likeliest, `Counts.confusion` and the entropy."""
    k, n = chances.shape
    clusters, confusion, entropy = winners(chances, np.zeros(k)), np.zeros((k, k)), 0.0
    for i in range(n):
        for c in range(k):
            confusion[clusters[i], c] += weights[i] * chances[c, i]
    for c in range(k):
        nats = splat(0.0)
        for i in range(0, n - n % LANES, LANES):
            chance = load(chances, c * n + i)
            nats -= load(weights, i) * chance * log(maximum(chance, splat(1e-300)))
        entropy += total(nats)
        for i in range(n - n % LANES, n):
            entropy -= weights[i] * chances[c, i] * np.log(max(chances[c, i], 1e-300))
    return clusters, confusion, entropy


def expected_counts(
    model: Model, people: float, others: Sequence[Model] = (), population: Model | None = None
) -> Counts:
    """What the model expects the sites to count. population: a finer model, to score it on."""
    plan = Tables(model, Roster((), 0), n_draws=4 * _DRAWS)
    counts = plan.read(plan.expected(people))
    if population is None:
        return counts
    scoring = replace(plan, others=others)
    size = min(max(len(plan.features.drawn) // 4, 100), 4 * _DRAWS)
    drawn = population.draw(size, generator(0, "population"))[0].reweighted(
        np.full(size, people / size)
    )
    each = (scoring.scored(i, drawn)[2] for i in range(len(scoring.models)))
    return replace(counts, scores=list(map(Scores.of, scoring.models, each)))
