"""Summed rounds: from the refit's starts, or from nothing, to the fit of all the sites' records."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from dmc_dask.coordinator.census import Census, lacks_scale
from dmc_dask.coordinator.search import MAX_CANDIDATES, Search, room
from dmc_dask.coordinator.settings import Settings, or_none
from dmc_dask.coordinator.sums import Exhausted, Sums
from dmc_dask.errors import TooFewRecords
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.noisy import NoisyTotals
from dmc_dask.mixture.selection import bic
from dmc_dask.mixture.starts import start, survey
from dmc_dask.privacy.roster import Roster
from dmc_dask.privacy.totals import Candidates
from dmc_dask.protocol.sums import (
    MAX_WORDS,
    Introduction,
    ModelsQuery,
    Query,
)
from dmc_dask.records.blocks import Block
from dmc_dask.records.schema import Schema

NO_ROUNDS: dict[str, Any] = {"exchanges": 0, "settled": None, "convergence": [], "sites": 0}
_FEWEST = 4  # From this many rounds that the owners allow, one is left for the tables.
_CLOSER_LOOKS = 6  # at a narrow column; each narrows its bins tenfold or more
_MOST_GROWN = 8  # clusters, where their number is chosen without any release


@dataclass
class Rounds:
    """One run's rounds. fits: for each number of components, the totals under its best model.

    history: the leading model's mean log-likelihood after each exchange.
    stopped: why they ended before the fit had settled, if a policy ended them.
    """

    sums: Sums
    settings: Settings
    fits: dict[int, NoisyTotals] = field(default_factory=dict)
    history: list[float] = field(default_factory=list)
    settled: bool = False
    stopped: str = ""

    @property
    def criterion(self) -> dict[int, float]:
        """The BIC of each number of components, if several were fitted."""
        return {k: _bic(totals) for k, totals in self.fits.items() if len(self.fits) > 1}

    def participants(self) -> dict[str, Introduction]:
        members = self.sums.roster.members if self.sums.exchanges else ()
        return {member.name: self.sums.introductions[member.name] for member in members}

    def summary(self) -> dict[str, Any]:
        return {
            "exchanges": self.sums.exchanges,
            "settled": self.settled,
            "convergence": [float(score) for score in self.history],
            "sites": len(self.participants()),
            "masked": bool(self.sums.roster.keys),
            "min_records": self.sums.roster.min_records,
            "few": self.sums.roster.few,
        }

    def notes(self) -> list[str]:
        if self.settled or not self.stopped:
            return []
        if not self.sums.exchanges:
            return [f"The model rests on the releases alone. {self.stopped}"]
        ended = f"The fit had not settled when the rounds ended, after {self.sums.exchanges}."
        return [f"{ended} {self.stopped}"]

    def finish(self, starts: Sequence[Model]) -> Model:
        """starts: the refit's models, the best first."""
        first, census = starts[0], Census(starts[0].schema, self.settings.seed)
        if reason := _obstacle(first, self.sums.roster):
            self.stopped = reason
            return first
        k = or_none(self.settings.n_components) or first.n_components
        searches = [self._search_from(starts, k, MAX_CANDIDATES)]
        # The census rides on the first two exchanges, and a third is needed to make use of it.
        counting = bool(self.sums.roster.min_records) and self._left > 2
        with self._until_exhausted():
            if counting:
                census.ask_levels()
            self._advance(searches, census)
            if counting and lacks_scale(searches[0].leader, self.sums.roster.min_records):
                census.ask_scales()
            if census.queries:
                searches[0].prolong()
                self._advance(searches, census)
                if amended := census.amendment(searches[0].leader.model, self.sums.roster.people):
                    searches[0].amend(amended)
            self._settle(searches)
        return self._result(searches) if self.history else first

    def grow(self, schema: Schema) -> Model:
        """Where no site can release: one component from the totals, and then splits of it."""
        seed, roster = self.settings.seed, self.sums.roster
        try:
            base, sketch = survey(self.settings.family, self._sketch(schema))
            whole = start(base, sketch, 1, generator(seed, "whole"))
            whole = self._ask([ModelsQuery(models=(whole,))])[0][0].step()
        except Exhausted as error:
            raise TooFewRecords(
                "No site has anything to release, and there are too few rounds to start from the "
                f"totals instead. {str(error) or 'Allow more with --rounds.'}"
            ) from None
        most = max(int(roster.people // max(roster.min_records, 1)), 1)
        asked = or_none(self.settings.n_components)
        counts = [min(asked, most)] if asked else range(1, min(most // 3 + 1, _MOST_GROWN) + 1)
        searches = []
        for k in counts:
            # The sketch knows each column's own clusters, and `whole` how the columns go together.
            rngs = generator(seed, "grow", k).spawn(4 // len(counts) + 1)
            starts = [whole, *(start(base, sketch, k, rng) for rng in rngs if k > 1)]
            searches.append(self._search_from(starts, k, max(MAX_CANDIDATES // len(counts), 5)))
        with self._until_exhausted():
            self._settle(searches)
        return self._result(searches) if self.history else whole

    def _search_from(self, starts: Sequence[Model], k: int, most: int) -> Search:
        roster, model = self.sums.roster, starts[0]
        grown = model[np.arange(k) % model.n_components]
        places = min(room(grown, roster.people, len(roster.members)), most)
        return Search(starts, k, roster.min_records, roster.people, places, self.settings.seed)

    def _settle(self, searches: list[Search]) -> None:
        while any(search.candidates for search in searches):
            self._advance(searches)

    def _advance(self, searches: list[Search], census: Census | None = None) -> None:
        """One exchange, which the searches and the census share."""
        roster, models = self.sums.roster, [m for search in searches for m in search.candidates]
        queries = [ModelsQuery(models=tuple(models)), *(census.queries if census else ())]
        answers, *counted = self._ask(queries)
        if census:
            census.take(counted)
        each = iter(answers)
        for search in searches:
            if self.sums.roster is not roster:
                search.outdate()
            search.advance(list(islice(each, len(search.candidates))))
        self.fits = {search.k: search.leader for search in searches}
        leader = _chosen(searches).leader
        self.history.append(leader.score)
        self.sums.quorum.progress.board.rounds(self.history, leader.model.weights)

    def _result(self, searches: list[Search]) -> Model:
        chosen = _chosen(searches)
        self.settled = chosen.settled
        return chosen.model()

    @contextmanager
    def _until_exhausted(self) -> Iterator[None]:
        try:
            yield
        except Exhausted as error:
            self.stopped = str(error)

    def _sketch(self, schema: Schema) -> Block:
        census = Census(schema, self.settings.seed)
        census.ask_levels()
        census.ask_scales()
        for look in range(_CLOSER_LOOKS + 1):
            if census.queries:
                census.take(self._ask(census.queries))
            centres = census.marginals.closer_centres() if census.marginals else None
            if centres is not None and look < _CLOSER_LOOKS and self._left > 3:
                census.ask_scales(centres)
        return census.sketch(self.settings.family.sequential)

    @property
    def _left(self) -> int:
        asked, allowed = or_none(self.settings.rounds), self.sums.allowed
        if asked is not None:
            return min(asked - self.sums.exchanges, allowed)
        return allowed - (allowed + self.sums.exchanges >= _FEWEST)

    def _ask(self, queries: list[Query]) -> list[Any]:
        if self._left <= 0:
            by_owners = self.sums.exchanges != self.settings.rounds
            raise Exhausted("The owners' --max-rounds allows no more." if by_owners else "")
        return self.sums.ask(f"Round {self.sums.exchanges + 1}", queries)


def _obstacle(first: Model, roster: Roster) -> str:
    """Why rounds from this start would fail or do harm, if they would."""
    if Candidates([first], roster).size > MAX_WORDS:
        return f"Its statistics are more than the {MAX_WORDS:,} numbers that a sum may hold."
    weighted = any(member.weight != roster.heaviest for member in roster.members)
    if weighted and first.weights.min() * roster.people < 2 * roster.min_records:
        return (
            "In a sum, the noise that hides the people of the most heavily weighted site would "
            "drown a cluster of the others."
        )
    return ""


def _chosen(searches: list[Search]) -> Search:
    return min(searches, key=lambda search: _bic(search.leader))


def _bic(totals: NoisyTotals) -> float:
    return bic(totals.model, totals.score, max(totals.people, 2))
