"""How well each cluster would be found again among other people: Hennig's bootstrap, at no site.

Refitting real resamples would take many rounds each, and tell much about who was drawn. So the
resampling is done on virtual people. The fit's own draws would hold its clusters whether or not the
real records do. So they come from a simpler model where that explains as much, and else from a
finer one where there is one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dmc_dask.findings.features import cells_per_record
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.em import over, run_em
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.starts import TRIAL_TOLERANCE, best, start, trial
from dmc_dask.records.blocks import Block
from dmc_dask.records.source import Source

_POPULATIONS, _RESAMPLES = 4, 3  # Each virtual population has quirks of its own, which average out.
_STARTS = 3  # in each refit: from the fit itself, and the rest from scratch
_PEOPLE, _CELLS = 2000, 1 << 16  # in a population, at most; lighter weights then stand for more
_FIRM = (
    0.98,
    0.92,
)  # If all of the first populations' refits reach this, more would change little.


def stability(
    model: Model, finer: Model, people: float, noise: float, seed: int
) -> tuple[np.ndarray, int]:
    """Each cluster's mean Jaccard index with its best match in a refit, and the number of refits.

    noise: its variance on each component's statistics, in records.
    """
    if model.n_clusters == 1:
        return np.ones(1), 0
    found: list[np.ndarray] = []
    if model.clusters is None and not model.family.has_terms(model.components):
        finer = _simpler(model, people, generator(seed, "simpler")) or finer
    for i in range(_POPULATIONS):
        found += _recoveries(model, finer, people, noise, generator(seed, "stability", i))
        if i < len(_FIRM) and np.min(found) > _FIRM[i]:
            break
    return np.mean(found, axis=0), len(found)


def jaccard(agreement: np.ndarray) -> np.ndarray:
    """Of each row's cluster with its best match, from a table of people by two clusterings."""
    either = agreement.sum(axis=1, keepdims=True) + agreement.sum(axis=0) - agreement
    return np.asarray((agreement / np.maximum(either, 1e-9)).max(axis=1).clip(0, 1))


def _simpler(model: Model, people: float, rng: np.random.Generator) -> Model | None:
    """The model without those components that so many people cannot tell from chance, if any."""
    fitting, judging = (model.draw(_most(model), rng)[0] for _ in range(2))

    def criterion(fitted: Model) -> float:
        # A refit is too good on its own draws by as much as it is too poor on others.
        score = np.mean([fitted.log_likelihood(drawn).mean() for drawn in (fitting, judging)])
        return float(3 * fitted.n_parameters - 2 * people * score)  # Bozdogan's AIC3

    kept, least = model, criterion(model)
    while kept.n_components > 1:
        chances = kept.posterior(fitting)[0]
        vaguest = ((chances**2).sum(axis=1) / np.maximum(chances.sum(axis=1), 1e-9)).argmin()
        fewer = trial(kept[np.delete(np.arange(kept.n_components), vaguest)], fitting).model
        if not (value := criterion(fewer)) < least:
            break
        kept, least = fewer, value
    return None if kept is model else kept


def _most(model: Model) -> int:
    return int(
        np.clip(
            _CELLS / cells_per_record(model),
            30 * model.n_components,
            max(_PEOPLE, 30 * model.n_components),
        )
    )


def _recoveries(
    model: Model, finer: Model, people: float, noise: float, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    family, k = model.family, model.n_components
    sample, variance = _population(model, finer, people, rng)
    base = replace(
        model[np.zeros(1, int)],
        components=family.inherit(finer.components, finer.weights, sample),
        clusters=None,
    )
    # A fit that owes clusters to chance has no counterpart among other people to start from.
    by_chance, weights = finer.n_components < k, sample.record_weights()
    fitted = model if by_chance else _settled(model, model, sample)
    own, theirs = model.labels(sample), fitted.labels(sample)
    # The population's own fit is what its resamples scatter about. It stands in for the model.
    matched = _agreement(own, theirs, weights, model.n_clusters).argmax(axis=1)
    variances = variance * (1 + noise / np.maximum(people * model.cluster_weights, 1))[own]
    for _ in range(_RESAMPLES):
        resample = sample.reweighted(np.maximum(rng.gamma(1 / variances, variances), 1e-9))
        fits = [] if by_chance else [trial(fitted, resample)]
        if model.clusters is None:  # Other starts would have no way to group their components.
            fits += [
                trial(start(base, resample, k, rng), resample) for _ in range(_STARTS - len(fits))
            ]
        again = _settled(best(fits).model, model, resample).labels(sample)
        yield jaccard(_agreement(theirs, again, weights, model.n_clusters))[matched]


def _population(
    model: Model, finer: Model, people: float, rng: np.random.Generator
) -> tuple[Block, float]:
    """Virtual records that stand for the people, and the variance of a resample's weights."""
    if model.family.has_terms(model.components):
        # Virtual documents have none of the themes that real ones share, so the released groups
        # of documents are resampled instead.
        points, m = finer.family.representatives(finer.components, finer.schema, rng)
        return points.reweighted(finer.weights.repeat(m) * people / m), 1.0
    size = max(int(min(people, _most(model))), model.n_components)
    return finer.draw(size, rng)[0].reweighted(np.full(size, people / size)), size / people


def _settled(begun: Model, model: Model, records: Block) -> Model:
    """EM from `begun`, with the components grouped as in `model`."""
    fitted = run_em(begun, over(Source.of(records)), 100, TRIAL_TOLERANCE).model
    whole = model.clusters is not None and fitted.n_components == model.n_components
    return fitted.grouped(model.cluster_of) if whole else fitted


def _agreement(ours: np.ndarray, theirs: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    size = max(k, ours.max() + 1, theirs.max() + 1)
    pairs = ours.clip(0) * size + theirs.clip(0)
    return np.bincount(pairs, weights, size * size).reshape(size, size)
