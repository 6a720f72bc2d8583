"""Starts near a fitted model, from its own virtual records: splits, and merges to pay for them.

EM cannot move a component from where two share a cluster to where one covers two. These moves can
(Ueda et al. 2000), and only the real records can tell which of them is a gain.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmc_dask.families.posterior import one_hot
from dmc_dask.kernels.draws import in_proportion
from dmc_dask.mixture.em import m_step, tally
from dmc_dask.mixture.merge import SigmaPoints, merge
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.starts import start
from dmc_dask.records.blocks import Block

_CELLS = 1 << 21  # of virtual records for one move, at most
_BROAD = 0.03  # the share of a component that is to gather what the others fit badly
_VIRTUAL_SEQUENCES = 150  # for each component of a fresh start
_NUDGE = 0.1  # the relative difference that sets the two halves of a topic apart
_TWINS = 0.5  # nats of symmetric divergence: means 0.7 deviations apart, and a single mode
_REGROUPED = 0.7  # the share of the moves of sequences that begin afresh


def moved(model: Model, k: int, people: float, far: np.ndarray, rng: np.random.Generator) -> Model:
    """A random neighbour with up to k components. If `model` has k, two of them are merged first.

    Text is only split, since its merges come at the end of a detour.
    far: how many of the people lie beyond each component's radius, which marks it as a poor fit.
    """
    family = model.family
    if family.has_terms(model.components):
        return halved(model, k, rng)
    if family.sequential and rng.random() < _REGROUPED:
        return _regrouped(model, k, rng)
    variant = replace(model, family=family.for_moves(model.components))
    return replace(_split(variant, k, people, far, rng), family=family)


def _split(model: Model, k: int, people: float, far: np.ndarray, rng: np.random.Generator) -> Model:
    family, weights = model.family, model.weights
    drawn, rows, seeds = _virtual(model, k, people, rng)
    wanted = weights + np.maximum(far, 0) / max(np.maximum(far, 0).sum(), 10)
    if model.n_components >= k:
        kept, gone = _closest(model, drawn, rows, rng)
        rows[kept] += rows[gone]
        wanted[kept] /= 4  # To split it again would mostly undo the merge.
        rows, wanted = np.delete(rows, gone, axis=0), np.delete(wanted, gone)
        del seeds[gone]
    while (lacking := k - len(rows)) > 0:
        j, kind = rng.choice(len(rows), p=wanted / wanted.sum()), rng.random()
        new = [seeds[j]] * 2
        if kind < 0.25:
            parts = np.array([rows[j], np.full(len(drawn), _BROAD)])
        elif kind < 0.5 and not family.sequential:  # A sequence's density tells mostly its length.
            parts = _by_density(seeds[j], drawn, rows[j])
        else:
            n_parts = 1 + int(rng.integers(-(-lacking // 2), lacking + 1))
            divided = _by_place(seeds[j], drawn, rows[j], n_parts, rng)
            parts = divided.posterior(drawn)[0] * rows[j]
            # Hidden states that were shared out among the parts would leave each with too few.
            new = [
                divided[np.array([i])] if family.sequential else seeds[j] for i in range(len(parts))
            ]
        if len(parts) < 2:
            break
        rows, seeds = (
            np.vstack([np.delete(rows, j, axis=0), parts]),
            seeds[:j] + seeds[j + 1 :] + new,
        )
        wanted = np.append(np.delete(wanted, j), [wanted[j] / len(parts)] * len(parts))
    return _fitted(seeds, drawn, rows)


def divided(model: Model, j: int, n_parts: int, people: float, rng: np.random.Generator) -> Model:
    """With component j cut into up to so many parts, which come last."""
    variant = replace(model, family=model.family.for_moves(model.components))
    drawn, rows, seeds = _virtual(variant, model.n_components + n_parts, people, rng)
    parts = _by_place(seeds[j], drawn, rows[j], n_parts, rng).posterior(drawn)[0] * rows[j]
    rows = np.vstack([np.delete(rows, j, axis=0), parts])
    seeds = [*seeds[:j], *seeds[j + 1 :], *[seeds[j]] * len(parts)]
    return replace(_fitted(seeds, drawn, rows), family=model.family)


def joined(model: Model, groups: np.ndarray, people: float, rng: np.random.Generator) -> Model:
    """With one component for each group of the model's."""
    variant = replace(model, family=model.family.for_moves(model.components))
    drawn, rows, seeds = _virtual(variant, model.n_components, people, rng)
    members = one_hot(groups, groups.max() + 1)
    firsts = [seeds[j] for j in members.argmax(axis=1)]
    return replace(_fitted(firsts, drawn, members @ rows), family=model.family)


def _virtual(
    model: Model, k: int, people: float, rng: np.random.Generator
) -> tuple[Block, np.ndarray, list[Model]]:
    """Records enough for k components, which component each is from, and those one by one."""
    family, weights = model.family, model.weights
    cells = model.draw(8, rng)[0].n_cells / 8
    size = np.clip(50 * model.n_parameters, 4000, 40_000) / (8 if family.sequential else 1)
    size = int(max(min(size, _CELLS / cells), 20 * k))
    # Small components get more than their share of the draws, and a lower weight.
    chances = (weights + 1 / len(weights)) / 2
    labels = in_proportion(chances, size, rng)
    drawn = family.sample(model.components, model.schema, labels, rng)
    drawn = drawn.reweighted((weights / chances)[labels] * people / size)
    each = [model[np.array([j])] for j in range(len(weights))]
    return drawn, one_hot(labels, len(weights)), each


def _fitted(seeds: list[Model], drawn: Block, rows: np.ndarray) -> Model:
    """One M-step from the seeds, with these responsibilities."""
    parts = [seed.components for seed in seeds]
    components = parts[0].pool(parts, np.eye(len(seeds))[0].tolist())
    model = Model.of_counts(seeds[0].family, seeds[0].schema, np.ones(len(seeds)), components)
    return m_step(model, tally(model, drawn, rows))


def halved(model: Model, k: int, rng: np.random.Generator) -> Model:
    """k components of terms, by halving the largest. EM then finds what divides their documents.

    Virtual documents would not help, since they know nothing of which terms go together.
    """
    parents, shares = list(range(model.n_components)), list(model.weights)
    while len(parents) < k:
        j = int(np.argmax(shares))
        shares[j] /= 2
        parents, shares = [*parents, parents[j]], [*shares, shares[j]]
    copies = replace(model[np.array(parents)], weights=np.array(shares))
    totals = SigmaPoints.of(copies, rng).totals(copies, np.eye(len(parents)))
    nudges = _NUDGE * (np.bincount(parents)[parents] > 1)[:, None]
    nudged = {name: a * rng.normal(1, nudges, a.shape) for name, a in totals.statistics.items()}
    return m_step(copies, replace(totals, statistics=replace(totals.statistics, **nudged)))


def merged(model: Model, k: int, rng: np.random.Generator) -> Model:
    """The closest model of at most k components."""
    if model.n_components <= k:
        return model
    return merge(SigmaPoints.of(model, rng), model[np.array([0])], k, rng, by_ward=True).model


def without_twins(model: Model, people: float, rng: np.random.Generator) -> Model:
    """With components that all but coincide made one, which has their joint moments."""
    divergences = SigmaPoints.of(model, rng).divergences
    alike = divergences + divergences.T < _TWINS
    firsts, groups = np.unique(alike.argmax(axis=1), return_inverse=True)
    return model if len(firsts) == model.n_components else joined(model, groups, people, rng)


def _regrouped(model: Model, k: int, rng: np.random.Generator) -> Model:
    """The family's own start, on virtual records.

    A chain can serve several clusters, each with some of its states, and so share a cluster with
    other chains. No one split or merge undoes that, but its draws still fall into those clusters.
    """
    cells = model.draw(8, rng)[0].n_cells / 8
    drawn, _ = model.draw(int(max(min(_VIRTUAL_SEQUENCES * k, _CELLS / cells), 20 * k)), rng)
    base = model.family.inherit(model.components, model.weights, drawn)
    sample = model.family.excerpt(drawn, k, rng)
    return start(replace(model, weights=np.ones(1), components=base), sample, k, rng)


def _closest(
    model: Model, drawn: Block, rows: np.ndarray, rng: np.random.Generator
) -> tuple[int, int]:
    """Two components, most often those whose merging loses least."""
    k, sums = model.n_components, rows * drawn.record_weights()
    scores = sums @ model.family.log_density(model.components, drawn).T
    losses = scores.diagonal()[:, None] - scores + np.diag(np.full(k, np.inf))
    ranked = np.argsort(losses, axis=None)[: k * (k - 1)]
    gone, kept = divmod(int(ranked[min(rng.geometric(0.3), len(ranked)) - 1]), k)
    return kept, gone


def _by_density(component: Model, drawn: Block, row: np.ndarray) -> np.ndarray:
    """A core and its surroundings, as heavy tails need."""
    own = component.log_likelihood(drawn)
    outer = own < np.quantile(own[row > 0], 0.2)
    return np.array([row * ~outer, row * outer])


def _by_place(
    component: Model, drawn: Block, row: np.ndarray, n_parts: int, rng: np.random.Generator
) -> Model:
    """As the family's own start divides the component's records."""
    own = np.flatnonzero(row)
    sample = component.family.excerpt(drawn[rng.permutation(own)[:1000]], n_parts, rng)
    return start(component, sample, n_parts, rng)
