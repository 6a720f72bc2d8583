"""The number of clusters and their shapes, settled by the summed rounds where there are any.

The releases of small sites are too coarse to decide either. So the rounds fit several numbers of
clusters side by side, and a fine model with them, in the same exchanges.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from dmc_dask.coordinator.growth import Groups, sorted_out
from dmc_dask.coordinator.refit import GlobalFit
from dmc_dask.coordinator.rounds import Rounds
from dmc_dask.coordinator.search import MAX_CANDIDATES, Search, Tracing
from dmc_dask.coordinator.settings import Settings
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.moves import merged, moved
from dmc_dask.mixture.selection import AUTO, Candidate, Choice
from dmc_dask.mixture.shapes import Graph, fine_size, shaped
from dmc_dask.mixture.starts import start
from dmc_dask.records.schema import Schema

_ROOMY = 8  # candidates to an exchange, from which the records are few enough to try everything on
_AHEAD = 3  # numbers of clusters tried beyond the best so far
_ABREAST = 10  # numbers of clusters in one exchange, whose request holds at most 64 models
_GLANCE = 8  # exchanges in which numbers of clusters are compared; the chosen one then goes on
_MERGING = 3  # exchanges for a merge, which starts near its optimum
_GROUPING = 2  # the fewest exchanges in which a wide table's groups beat its releases
_FROM_GROUPS = 18  # the clusters that "auto" usually tries in a wide table
_FROM_NOTHING = 6  # the clusters first tried where no site has a release


class Chosen(NamedTuple):
    """choice: among the numbers of clusters, if there was one to make."""

    model: Model
    choice: Choice | None

    @property
    def others(self) -> list[Model]:
        """The best model of each other number of clusters that was tried."""
        tried = self.choice.candidates.values() if self.choice else ()
        by_count = {each.model.n_clusters: each.model for each in tried}
        return [model for k, model in sorted(by_count.items()) if k != self.model.n_clusters]


def from_refit(refitted: GlobalFit, rounds: Rounds | None, settings: Settings) -> Chosen:
    model, choice, graph = refitted.fit.model, refitted.choice, refitted.graph
    if not (rounds and rounds.can_start(model)):
        return Chosen(shaped(model, graph, settings.compound, choice), choice)

    roomy = rounds.room(model) >= _ROOMY
    if graph and not (roomy or settings.compound is True or graph.is_irregular(model)):
        graph = None
    fine = graph.fine if graph else None
    # Releases of a wide table are coarse and noisy, and EM would keep their mixed groups.
    coarse = choice or refitted.finest < settings.allowed[0]
    if coarse and model.family.is_wide(model.components) and rounds.left >= _GROUPING:
        whole = merged(model, 1, generator(settings.seed, "whole"))
        return _from_groups(rounds, whole, fine, 2 * model.n_components)

    counts = [settings.allowed[0] if choice is None else model.n_components]
    if choice and settings.allowed != AUTO:
        counts = list(settings.allowed)
    elif choice and roomy and not choice.endless:
        counts = list(range(1, model.n_components + _AHEAD + 1))

    def starts_for(k: int) -> Sequence[Model]:
        if k == model.n_components or not choice or len(counts) == 1:
            return rounds.amended([model, *refitted.others])
        fewer = [count for count in choice.candidates if count <= k]
        return rounds.amended([choice.candidates[max(fewer)].model])

    return _settled(rounds, counts, starts_for, fine, Chosen(model, choice))


def from_totals(rounds: Rounds, schema: Schema) -> Chosen:
    """Without useful releases: the starts come from a sketch of the totals."""
    settings, roster = rounds.settings, rounds.sums.roster
    sketch = rounds.sketch(schema)
    allowed, most = settings.allowed, max(int(roster.people // max(roster.min_records, 1)), 1)
    fine = None
    if size := fine_size(sketch.base, allowed[0], roster.people, settings.compound):
        fine = start(sketch.base, sketch.records, size, generator(settings.seed, "fine"))
    if settings.family.is_wide(sketch.whole.components):
        return _from_groups(rounds, sketch.whole, fine)
    counts = sorted({min(k, most) for k in allowed[: _FROM_NOTHING if allowed == AUTO else None]})

    @cache
    def starts_for(k: int) -> Sequence[Model]:
        return sketch.starts(k, 6 // len(counts) + 1, generator(settings.seed, "grow", k))

    return _settled(rounds, counts, starts_for, fine, Chosen(starts_for(counts[0])[0], None))


def _from_groups(rounds: Rounds, whole: Model, fine: Model | None, most: int = 0) -> Chosen:
    """For a wide table. most: the clusters that "auto" is to try, if that is more than usual."""
    allowed = rounds.settings.allowed
    most = max(most, _FROM_GROUPS) if allowed == AUTO else allowed[-1]
    groups = Groups.of(rounds, whole, most)
    choice = groups.choice(allowed, most) if len(allowed) > 1 else None
    k = choice.k if choice else allowed[0]
    tracing = Tracing(fine, rounds.sums.roster.min_records) if fine else None
    starts = {k: sorted_out(rounds, groups.merged(k))}
    if choice and allowed != AUTO:  # A range is for a table of fits, so each of them must settle.
        starts = {count: each.model for count, each in choice.candidates.items()} | starts
    # With one place a search makes no moves, among which only the noise on the axes would decide.
    searches = {count: rounds.search([start], count, 1) for count, start in starts.items()}
    if rounds.run([*searches.values()], tracing):
        starts = {count: search.model() for count, search in searches.items()}
        rounds.conclude(searches[k])
    if choice:
        tried = choice.candidates.items()
        choice = replace(
            choice, candidates={i: c._replace(model=starts.get(i, c.model)) for i, c in tried}
        )
    return _shaped(rounds, starts[k], tracing, choice)


def _settled(
    rounds: Rounds,
    counts: Sequence[int],
    starts_for: Callable[[int], Sequence[Model]],
    fine: Model | None,
    before: Chosen,
) -> Chosen:
    """before: what stands unless the rounds show better."""
    roster, choice = rounds.sums.roster, before.choice
    tracing = Tracing(fine, roster.min_records) if fine else None
    k, starts = counts[0], None
    if len(counts) > 1 and (compared := _compared(rounds, counts, starts_for, tracing)):
        choice, k = compared, compared.k
        starts = [compared.model, *starts_for(k)]
    model = rounds.settle(starts or starts_for(k), k, tracing) or (
        choice.model if choice else before.model
    )
    return _shaped(rounds, model, tracing, choice)


def _shaped(rounds: Rounds, model: Model, tracing: Tracing | None, choice: Choice | None) -> Chosen:
    graph = Graph(tracing.model, rounds.sums.roster.people) if tracing else None
    return Chosen(shaped(model, graph, rounds.settings.compound, choice), choice)


def _compared(
    rounds: Rounds,
    counts: Sequence[int],
    starts_for: Callable[[int], Sequence[Model]],
    tracing: Tracing | None,
) -> Choice | None:
    """Fit these numbers of clusters and, for "auto", more while the largest are the best."""
    allowed, roster = rounds.settings.allowed, rounds.sums.roster
    candidates: dict[int, Candidate] = {}
    choice = Choice(candidates, roster.people, allowed)
    most = min(allowed[-1], int(roster.people // max(2 * roster.min_records, 5)))
    places = max(MAX_CANDIDATES // len(counts), 4)
    waiting, glance = list(counts), _GLANCE if allowed == AUTO else np.inf
    searches: list[Search] = []
    while searches or waiting:
        searches = searches or [rounds.search(starts_for(k), k, places) for k in waiting[:_ABREAST]]
        waiting = waiting[_ABREAST:]
        # A range that the user gave is for a table of fits, so each of them must settle.
        if not rounds.run(searches, tracing, glance):
            break
        for search in searches:
            if (leader := search.leader).model.n_components == search.k or not candidates:
                candidates[search.k] = Candidate.of(search.model(), leader.score)
        tried, searches = searches[-1].k, []
        near_the_end = allowed == AUTO and not choice.endless and choice.k + 1 >= tried
        if near_the_end and not waiting and rounds.left >= 2 * _GLANCE:
            further = range(tried + 1, min(choice.k + _AHEAD, most) + 1)
            searches = [rounds.search([choice.model], k, MAX_CANDIDATES // _AHEAD) for k in further]
    if not candidates:
        return None
    _merge_down(rounds, choice, candidates)
    return choice


def _merge_down(rounds: Rounds, choice: Choice, candidates: dict[int, Candidate]) -> None:
    """Try one cluster fewer from merges of the best model, for as long as that is chosen.

    A poor optimum at the right number would otherwise hand the choice to a larger one.
    """
    people, rng = rounds.sums.roster.people, generator(rounds.settings.seed, "fewer")
    while (k := choice.k - 1) > 1 and k in choice.allowed and rounds.left > 2 * _MERGING:
        model = choice.model
        starts = [moved(model, k, people, np.zeros(model.n_components), rng) for _ in range(8)]
        if model.n_components != k + 1 or not rounds.run(
            [search := rounds.search(starts, k)], None, _MERGING
        ):
            return
        fewer = Candidate.of(search.model(), search.leader.score)
        if fewer.model.n_components == k:
            candidates[k] = max(candidates.get(k, fewer), fewer, key=lambda each: each.merit)
        if choice.k != k:
            return
