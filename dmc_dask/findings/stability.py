"""How well each cluster would be found again among other people: Hennig's bootstrap, at no site.

Refitting real resamples would take many rounds each, and tell much about who was drawn. So the
resampling is done on virtual people, drawn from the finest model that there is of the records.
Each refit starts from scratch, since EM stays near any optimum that it starts from, also one that
the fit owes to chance.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dmc_dask.findings.features import cells_per_record
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.em import over, run_em
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.starts import TRIAL_TOLERANCE, best, start, trial
from dmc_dask.records.blocks import Block, concatenate
from dmc_dask.records.source import Source

VALID, PATTERN = 0.75, 0.6  # Hennig's limits for a valid cluster, and for a pattern in the data
# If so many refits all reach this index, more would change little. Twelve give the index of the
# least stable clusters to about 0.06.
_REFITS = {3: 0.98, 6: 0.92, 12: 0.0}
_STARTS = 2  # from scratch, in each refit
_PEOPLE, _CELLS = 2000, 1 << 16  # in a population, at most; heavier weights then stand for more
_LEAST = 30  # virtual people for each component, however wide the table
_SCANT, _AMPLE = 3, 30  # people to a parameter, at which chance shapes a fit much, and hardly
_DISTINCT = 0.5  # Hennig's limit for a dissolved cluster


def stability(
    model: Model,
    sources: Sequence[tuple[Model, float]],
    people: float,
    noise: float,
    seed: int,
    side_by_side: Callable[..., Iterable[np.ndarray]] = map,
) -> tuple[np.ndarray, int]:
    """Each cluster's mean Jaccard index with its best match in a refit, and the number of refits.

    sources: what the people are drawn from, each with its share of them.
    noise: its variance on each component's statistics, in records.
    side_by_side: like `map`, to run the refits.
    """
    if model.n_clusters == 1:
        return np.ones(1), 0
    found: list[np.ndarray] = []
    inflation = 1 + noise / np.maximum(people * model.cluster_weights, 1)
    # Starts from scratch would have no way to group their components into clusters.
    searched = model.clusters is None and not _beyond_doubt(model, people, generator(seed, "doubt"))
    refit = partial(_recovery, model, sources, people, inflation, searched)
    rng = generator(seed, "stability")
    for n_refits, firm in _REFITS.items():
        found += side_by_side(refit, rng.spawn(n_refits - len(found)))
        if np.min(found) > firm:
            break
    return np.mean(found, axis=0), len(found)


def jaccard(agreement: np.ndarray) -> np.ndarray:
    """Of each row's cluster with its best match, from a table of people by two clusterings."""
    either = agreement.sum(axis=1, keepdims=True) + agreement.sum(axis=0) - agreement
    return np.asarray((agreement / np.maximum(either, 1e-9)).max(axis=1).clip(0, 1))


def _most(model: Model) -> int:
    return int(max(min(_CELLS / cells_per_record(model), _PEOPLE), _LEAST * model.n_components))


def _beyond_doubt(model: Model, people: float, rng: np.random.Generator) -> bool:
    """Whether the study could not miss these clusters, while a search among virtual people would.

    They are then too few for the model's parameters, or beside the study, and a search only
    overfits them.
    """
    size, parameters = _most(model), model.n_parameters
    if people < _AMPLE * parameters or (size > _SCANT * parameters and people < _AMPLE * size):
        return False
    drawn, truth = model.draw(size, rng)
    agreement = _agreement(truth, model.labels(drawn), np.ones(size), model.n_components)
    return bool(jaccard(agreement).min() > _DISTINCT)


def _population(
    model: Model, finer: Model, share: float, everyone: float, rng: np.random.Generator
) -> Block:
    """Virtual records whose weights add up to that share of the people."""
    people = share * everyone
    if model.family.has_terms(model.components):
        # Virtual documents have none of the themes that real ones share, so the released groups
        # of documents are resampled instead.
        points, m = finer.family.representatives(finer.components, finer.schema, rng)
        return points.reweighted(finer.weights.repeat(m) * people / m)
    size = max(int(min(people, share * _most(model))), model.n_components)
    # The levels that small sites leave unnamed would otherwise make a cluster of their own.
    return finer.draw(size, rng)[0].without_other().reweighted(np.full(size, people / size))


def _recovery(
    model: Model,
    sources: Sequence[tuple[Model, float]],
    people: float,
    inflation: np.ndarray,
    searched: bool,
    rng: np.random.Generator,
) -> np.ndarray:
    """The clusters' indices in one resample. inflation: of their variances, by the noise."""
    sample = concatenate([_population(model, *source, people, rng) for source in sources])
    # A record that stands for many people varies as their mean weight does.
    variances = inflation * len(sample) / people
    # The population's own fit is what its resamples scatter about. It stands in for the model.
    fitted, weights = _settled(model, model, sample), sample.record_weights()
    own, theirs = model.labels(sample), fitted.labels(sample)
    matched = _agreement(own, theirs, weights, model.n_clusters).argmax(axis=1)
    resample = sample.reweighted(np.maximum(rng.gamma(1 / variances[own], variances[own]), 1e-9))
    begun = _from_scratch(model, resample, rng) if searched else fitted
    again = _settled(begun, model, resample).labels(sample)
    return jaccard(_agreement(theirs, again, weights, model.n_clusters))[matched]


def _from_scratch(model: Model, records: Block, rng: np.random.Generator) -> Model:
    components = model.family.inherit(model.components, model.weights, records)
    base, k = replace(model, weights=np.ones(1), components=components), model.n_components
    return best(trial(start(base, records, k, rng), records) for _ in range(_STARTS)).model


def _settled(begun: Model, model: Model, records: Block) -> Model:
    """EM from `begun`, with the components grouped as in `model`."""
    fitted = run_em(begun, over(Source.of(records)), 100, TRIAL_TOLERANCE).model
    whole = model.clusters is not None and fitted.n_components == model.n_components
    return fitted.grouped(model.cluster_of) if whole else fitted


def _agreement(ours: np.ndarray, theirs: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    size = max(k, ours.max() + 1, theirs.max() + 1)
    pairs = ours.clip(0) * size + theirs.clip(0)
    return np.bincount(pairs, weights, size * size).reshape(size, size)
