"""Starts for a wide table whose releases say too little: one component, cut again and again.

Among very many columns, the noise on a score is larger than what one optimum gains on another. So
nothing is compared here. The spread along the axes shows which component holds several clusters.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dmc_dask.coordinator.rounds import Rounds
from dmc_dask.families.tabular.parameters import TabularComponents
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.moves import bisected
from dmc_dask.mixture.selection import Candidate, Choice

_TURNS = 3  # exchanges that turn any axes into the principal ones
_STEPS = 3  # exchanges in which two halves part
_CLEAR = 2.5  # times the variance that chance gives, with room for the noise on the sums


def grown(rounds: Rounds, whole: Model, k: int, singly: bool = False) -> list[Model]:
    """Models of ever more components up to k, from at most three quarters of the exchanges left.

    singly: one cut at a time, for a model of each size.
    """
    spared, people = rounds.left / 4, rounds.sums.roster.people
    models = [rounds.stepped(whole, int(min(_TURNS, rounds.left // 2)))]
    for attempt in range(2 * k):
        model, own = models[-1], models[-1].components
        if model.n_components >= k or rounds.left - _STEPS < spared:
            break
        assert isinstance(own, TabularComponents)
        rng = generator(rounds.settings.seed, "cut", attempt)
        spreads = model.weights * np.linalg.eigvalsh(own.inner)[:, -1]
        broadest = np.argsort(-spreads)[
            : min(k - len(spreads), 1 if singly else -(-len(spreads) // 2))
        ]
        for j in np.sort(broadest[spreads[broadest] > spreads.max() / 2])[::-1]:
            model = bisected(model, j, people, rng)
        for _ in range(_STEPS):
            model = rounds.stepped(_rounded(model) if len(own.floor) > people else model, 1)
        models.append(model)
    return models


def choice_among(rounds: Rounds, models: list[Model]) -> Choice | None:
    """By the score of round clusters, without the spread that noise alone would give the axes."""
    allowed, people = rounds.settings.allowed, rounds.sums.roster.people
    # The largest variance that chance gives any direction (Marchenko and Pastur, 1967).
    edge = (1 + np.sqrt(len(models[0].schema.columns) / people)) ** 2
    candidates = {}
    for model in models:
        if model.n_components in allowed:
            values = np.linalg.eigvalsh(_pooled(model))
            score = -values[values > _CLEAR * edge].sum() / 2
            candidates[model.n_components] = Candidate.of(model, float(score))
    return Choice(candidates, people, allowed) if candidates else None


def _pooled(model: Model) -> np.ndarray:
    """The covariance along the axes, within the components."""
    assert isinstance(model.components, TabularComponents)
    return np.tensordot(model.weights, model.components.inner, 1)


def _rounded(model: Model) -> Model:
    """With one rounder covariance for all, since its own would stretch to keep a stray record."""
    shared, own = _pooled(model), model.components
    assert isinstance(own, TabularComponents)
    values = np.linalg.eigvalsh(shared)
    # Axes of mere noise are to count for little, but a split along the first must not be blurred.
    shared += min(2 * np.median(values), values[-1] / 10) * np.eye(len(shared))
    return replace(model, components=replace(own, inner=np.tile(shared, (len(own), 1, 1))))
