"""Starts near a fitted model, from its own virtual records: splits, and merges to pay for them.

EM cannot move a component from where two share a cluster to where one covers two. These moves can
(Ueda et al. 2000), and only the real records can tell which of them is a gain.
"""

from __future__ import annotations

import numpy as np

from dmc_dask.families.posterior import one_hot
from dmc_dask.kernels.draws import in_proportion
from dmc_dask.mixture.em import m_step, tally
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.starts import start
from dmc_dask.records.blocks import Block

_CELLS = 1 << 21  # of virtual records for one move, at most
_BROAD = 0.03  # the share of a component that is to gather what the others fit badly


def moved(model: Model, k: int, people: float, far: np.ndarray, rng: np.random.Generator) -> Model:
    """A random neighbour with up to k components. If `model` has k, two of them are merged first.

    far: how many of the people lie beyond each component's radius, which marks it as a poor fit.
    """
    family, weights = model.family, model.weights
    cells = model.draw(8, rng)[0].n_cells / 8
    size = np.clip(50 * model.n_parameters, 4000, 40_000) / (8 if family.sequential else 1)
    size = int(max(min(size, _CELLS / cells), 20 * k))
    # Small components get more than their share of the draws, and a lower weight.
    chances = (weights + 1 / len(weights)) / 2
    labels = in_proportion(chances, size, rng)
    drawn = family.sample(model.components, model.schema, labels, rng)
    drawn = drawn.reweighted((weights / chances)[labels] * people / size)
    rows, parents = one_hot(labels, len(weights)), np.arange(len(weights))
    wanted = weights + np.maximum(far, 0) / max(np.maximum(far, 0).sum(), 10)
    if model.n_components >= k:
        kept, gone = _closest(model, drawn, rows, rng)
        rows[kept] += rows[gone]
        wanted[kept] /= 4  # To split it again would mostly undo the merge.
        rows, parents, wanted = (np.delete(a, gone, axis=0) for a in (rows, parents, wanted))
    while (lacking := k - len(rows)) > 0:
        j, kind = rng.choice(len(rows), p=wanted / wanted.sum()), rng.random()
        if kind < 0.25:
            parts = np.array([rows[j], np.full(size, _BROAD)])
        elif kind < 0.5:
            parts = _by_density(model[parents[[j]]], drawn, rows[j])
        else:
            n_parts = 1 + int(rng.integers(-(-lacking // 2), lacking + 1))
            parts = _by_place(model[parents[[j]]], drawn, rows[j], n_parts, rng)
        if len(parts) < 2:
            break
        rows = np.vstack([np.delete(rows, j, axis=0), parts])
        parents = np.append(np.delete(parents, j), [parents[j]] * len(parts))
        wanted = np.append(np.delete(wanted, j), [wanted[j] / len(parts)] * len(parts))
    seed = model[parents]
    return m_step(seed, tally(seed, drawn, rows))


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
) -> np.ndarray:
    """As the family's own start divides the component's records."""
    own = np.flatnonzero(row)
    sample = component.family.excerpt(drawn[rng.permutation(own)[:1000]], n_parts, rng)
    return np.asarray(start(component, sample, n_parts, rng).posterior(drawn)[0] * row)
