"""Where EM begins: groups of sequences that behave alike, and rough states for each group."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmc_dask.families.gaussian import Gaussian
from dmc_dask.families.hmm.parameters import NormalChains, SymbolChains, distributions, divide
from dmc_dask.families.kmeans import kmeans
from dmc_dask.families.posterior import one_hot
from dmc_dask.records.blocks import Sequences

_FREQUENT = 12  # symbols whose pairs describe a sequence for the start
_BUCKETS = 256  # rarer symbols share a feature
_CLUSTERED = 1500  # steps of each group, from which its states are guessed


def symbol_groups(
    base: SymbolChains, sample: Sequences, k: int, rng: np.random.Generator
) -> np.ndarray:
    """By the roots of each sequence's frequencies of symbols, and of pairs of them."""
    ranks = np.argsort(np.argsort(-base.emissions[0, 0]))
    ranked = np.append(ranks, len(ranks))[sample.steps.codes[:, 0]]
    owners, n = np.arange(len(sample)).repeat(sample.lengths), len(sample)

    def roots(owners: np.ndarray, items: np.ndarray, size: int) -> np.ndarray:
        counts = np.bincount(owners * size + items, minlength=n * size).reshape(n, size)
        return np.sqrt(divide(counts, counts.sum(axis=1, keepdims=True)))

    seen, size = ranked < len(ranks), min(len(ranks), _FREQUENT)
    singles = roots(owners[seen], ranked[seen] % _BUCKETS, min(len(ranks), _BUCKETS))
    paired = (owners[1:] == owners[:-1]) & seen[1:] & seen[:-1]
    coarse = np.minimum(ranked, size - 1)
    pairs = roots(owners[1:][paired], (coarse[:-1] * size + coarse[1:])[paired], size**2)
    features = np.hstack([singles, pairs])
    return kmeans(features - features.mean(axis=0), sample.record_weights(), k, rng)


def guess_symbols(
    base: SymbolChains, sample: Sequences, groups: np.ndarray, rng: np.random.Generator
) -> SymbolChains:
    """Each state favours one of the group's frequent symbols, so EM starts near their chain."""
    frequencies, n_states = symbol_frequencies(sample, groups), base.starts.shape[1]
    (k, n_slots), states = frequencies.shape, np.arange(n_states)
    ranked = np.argsort(-frequencies * rng.gamma(4, size=(k, n_slots)), axis=1)
    n_present = np.maximum((frequencies > 1e-3).sum(axis=1, keepdims=True), 1)
    favoured = np.take_along_axis(ranked, states % n_present, axis=1)
    emissions = frequencies[:, None] * rng.gamma(4, 1 / 4, (k, n_states, n_slots))
    emissions[np.arange(k)[:, None], states, favoured] += 1
    return replace(
        base[np.zeros(k, np.intp)],
        transitions=distributions(rng.gamma(4, size=(k, n_states, n_states))),
        emissions=distributions(emissions),
    )


def symbol_frequencies(sample: Sequences, groups: np.ndarray) -> np.ndarray:
    """Each group's distribution of symbols."""
    k, size = groups.max() + 1, len(sample.schema.slots) + 1
    cells = groups.repeat(sample.lengths) * size + sample.steps.codes[:, 0] + 1
    counts = np.bincount(cells, sample.record_weights().repeat(sample.lengths), k * size)
    return distributions(counts.reshape(k, size)[:, 1:])


def normal_groups(
    base: NormalChains, sample: Sequences, k: int, rng: np.random.Generator
) -> np.ndarray:
    """By each column's mean, deviation and typical move from step to step, free of units."""
    points = Gaussian("diag").features(base.normals[:1], sample.steps, tame=True)
    firsts, sizes = sample.offsets[:-1], sample.lengths[:, None]
    means = np.add.reduceat(points, firsts) / sizes
    variances = np.maximum(np.add.reduceat(points**2, firsts) / sizes - means**2, 0)
    moves = np.diff(points, axis=0, prepend=0) ** 2
    moves[firsts] = 0
    moves = np.add.reduceat(moves, firsts) / np.maximum(2 * sizes - 2, 1)
    features = np.hstack([means, np.sqrt(variances), np.sqrt(moves)])
    return _whitened_kmeans(features - features.mean(axis=0), sample.record_weights(), k, rng)


def guess_normals(
    base: NormalChains, sample: Sequences, groups: np.ndarray, rng: np.random.Generator
) -> NormalChains:
    """Each state is a cluster of the group's steps, and each normal a cluster within it."""
    guess = base[np.zeros(groups.max() + 1, np.intp)]
    owners, (_, n_states, n_mix) = groups.repeat(sample.lengths), base.mixing.shape
    for j in range(len(guess)):
        steps = sample.steps[rng.permutation(np.flatnonzero(owners == j))[:_CLUSTERED]]
        points = Gaussian("diag").features(base.normals[:1], steps, tame=True)
        values = np.where(np.isnan(steps.values), base.means[0, 0, 0], steps.values)
        guess.variances[j] = np.maximum(values.var(axis=0) / 2, base.floor)
        for i, state in enumerate(_clusters(points, n_states, rng)):
            for m, part in enumerate(_clusters(points[state], n_mix, rng)):
                guess.means[j, i, m] = values[state[part]].mean(axis=0)
    return guess


def _clusters(points: np.ndarray, k: int, rng: np.random.Generator) -> list[np.ndarray]:
    """The members of k clusters; some repeat if there are too few distinct points."""
    groups = np.zeros(len(points), np.intp)
    if k > 1:
        groups = kmeans(points - points.mean(axis=0), np.ones(len(points)), k, rng)
    return [np.flatnonzero(groups == i % (groups.max() + 1)) for i in range(k)]


def _whitened_kmeans(
    points: np.ndarray, weights: np.ndarray, k: int, rng: np.random.Generator
) -> np.ndarray:
    """k-means that learns to discount the directions in which its own groups vary."""
    groups, (n, d) = kmeans(points, weights, k, rng), points.shape
    for _ in range(4 if k > 1 and n > 2 * (d + k) else 0):
        members = one_hot(groups, groups.max() + 1)
        residuals = points - (members @ points / members.sum(axis=1, keepdims=True))[groups]
        spreads, directions = np.linalg.eigh(residuals.T @ residuals)
        spreads = np.abs(spreads) + spreads.mean() / 10 + 1e-12
        groups = kmeans(points @ directions / np.sqrt(spreads), weights, k, rng)
    return groups
