"""Summed rounds: from the refit's starts, or from nothing, to the fit of all the sites' records."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from dmc_dask.coordinator.search import MAX_CANDIDATES, Search, room
from dmc_dask.coordinator.settings import Settings, or_none
from dmc_dask.coordinator.sums import Exhausted, Sums
from dmc_dask.errors import TooFewRecords
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.noisy import NoisyTotals
from dmc_dask.mixture.selection import bic, stability
from dmc_dask.mixture.starts import start, survey
from dmc_dask.mixture.virtual import VirtualSample
from dmc_dask.privacy.census import Marginals, with_levels
from dmc_dask.privacy.totals import Candidates
from dmc_dask.protocol.sums import (
    MAX_WORDS,
    Introduction,
    LevelsQuery,
    ModelsQuery,
    NamesQuery,
    Query,
    ScalesQuery,
)
from dmc_dask.records.blocks import Block
from dmc_dask.records.schema import Schema

NO_ROUNDS: dict[str, Any] = {"exchanges": 0, "settled": None, "convergence": [], "sites": 0}
_RESERVED = 3  # of the rounds that the owners allow, for the tables
_CLOSER_LOOKS = 6  # at a narrow column; each narrows its bins tenfold or more
_MOST_GROWN = 8  # clusters, where their number is chosen without any release


@dataclass
class Rounds:
    """One run's rounds. fits: for each number of components, the totals under its best model.

    history: the leading model's mean log-likelihood after each exchange.
    stopped: why they ended before the fit had settled, if a policy ended them.
    rivals: where other starts ended that fitted about as well.
    """

    sums: Sums
    settings: Settings
    fits: dict[int, NoisyTotals] = field(default_factory=dict)
    history: list[float] = field(default_factory=list)
    settled: bool = False
    stopped: str = ""
    rivals: list[Model] = field(default_factory=list)

    @property
    def criterion(self) -> dict[int, float]:
        """The BIC of each number of components, if several were fitted."""
        return {k: _bic(totals) for k, totals in self.fits.items() if len(self.fits) > 1}

    def participants(self) -> dict[str, Introduction]:
        members = self.sums.roster.members if self.sums.exchanges else ()
        return {member.name: self.sums.introductions[member.name] for member in members}

    def stability(self, model: Model) -> np.ndarray:
        if not self.rivals:
            return np.ones(model.n_components)
        drawn = VirtualSample.of(model, self.settings.seed).pilot(2000)
        return stability(model, [rival.conform(model.schema) for rival in self.rivals], drawn)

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
        schema = starts[0].schema
        k = or_none(self.settings.n_components) or starts[0].n_components
        if Candidates(starts[:1], self.sums.roster).size > MAX_WORDS:
            self.stopped = (
                f"The model's statistics are more than the {MAX_WORDS:,} that a sum holds."
            )
            return starts[0]
        roster = self.sums.roster
        weighted = any(member.weight != roster.heaviest for member in roster.members)
        if weighted and starts[0].weights.min() * roster.people < 2 * roster.min_records:
            self.stopped = (
                "The noise that hides the people of the most heavily weighted site would drown a "
                "cluster of the others."
            )
            return starts[0]
        if set(starts[0].absent_columns()) & set(schema.numeric) and self._left >= 3:
            with suppress(Exhausted):  # Every site held too few of a column's values to release it.
                base = self._base(self._sketch(schema, levels=False))[0].components
                starts = [replace(m, components=m.components.sharing(base)) for m in starts]
        return (
            self._search([self._search_from(starts, k, MAX_CANDIDATES)], levels=True) or starts[0]
        )

    def grow(self, schema: Schema) -> Model:
        """Where no site can release: one component from the totals, and then splits of it."""
        try:
            base, sketch = self._base(self._sketch(schema, levels=True))
            whole = self._ask([ModelsQuery(models=(base,))])[0][0].step()
        except Exhausted as error:
            raise TooFewRecords(
                f"No site has anything to release, and there are too few rounds to start from the "
                f"totals instead. {error}"
            ) from None
        most = max(int(self.sums.roster.people // max(self.sums.roster.min_records, 1)), 1)
        asked = or_none(self.settings.n_components)
        counts = [min(asked, most)] if asked else range(1, min(most // 3 + 1, _MOST_GROWN) + 1)
        searches = []
        for k in counts:
            # The sketch knows each column's own clusters, and `whole` how the columns go together.
            rngs = generator(self.settings.seed, "grow", k).spawn(4 // len(counts) + 1)
            starts = [whole, *(start(base, sketch, k, rng) for rng in rngs if k > 1)]
            searches.append(self._search_from(starts, k, max(MAX_CANDIDATES // len(counts), 5)))
        return self._search(searches, levels=False) or whole

    def _search_from(self, starts: Sequence[Model], k: int, most: int) -> Search:
        roster, model = self.sums.roster, starts[0]
        grown = model[np.arange(k) % model.n_components]
        places = min(room(grown, roster.people, len(roster.members)), most)
        return Search(starts, k, roster.min_records, roster.people, places, self.settings.seed)

    def _search(self, searches: list[Search], levels: bool) -> Model | None:
        """The searches share their exchanges. The first two also ask for the missing levels."""
        schema, roster = searches[0].candidates[0].schema, self.sums.roster
        census: Query | None = None
        if levels and schema.levels and roster.min_records and self._left > 2:
            census = LevelsQuery(columns=schema)
        try:
            while models := [model for search in searches for model in search.candidates]:
                answers, *found = self._ask(
                    [ModelsQuery(models=tuple(models)), *filter(None, [census])]
                )
                each = iter(answers)
                for search in searches:
                    own = list(islice(each, len(search.candidates)))
                    if own:
                        search.advance(own, afresh=self.sums.roster is not roster)
                roster = self.sums.roster
                self.fits = {search.k: search.leader for search in searches}
                leader = _chosen(searches).leader
                self.history.append(leader.score)
                self.sums.quorum.progress.board.rounds(self.history, leader.model.weights)
                if isinstance(census, LevelsQuery) and found[0]:
                    census = NamesQuery(columns=schema, buckets=tuple(found[0]))
                    for search in searches:
                        search.prolong()
                    continue
                if isinstance(census, NamesQuery) and found[0]:
                    for search in searches:
                        search.conform(with_levels(schema, found[0]))
                census = None
        except Exhausted as error:
            self.stopped = str(error)
        if not self.history:
            return None
        chosen = _chosen(searches)
        self.rivals = chosen.rivals()
        self.settled = chosen.settled
        return chosen.model()

    def _sketch(self, schema: Schema, levels: bool) -> Block:
        """Virtual records with each column's distribution, and with any levels that were found."""
        scales = ScalesQuery(columns=schema, centres=(0.0,) * len(schema.numeric))
        counting = [LevelsQuery(columns=schema)] if levels and schema.levels else []
        marginals: Marginals
        marginals, *counted = self._ask([scales, *counting])
        buckets, named = counted[0] if counted else {}, dict[Any, int]()
        naming = [NamesQuery(columns=schema, buckets=tuple(buckets))] if buckets else []
        for _ in range(_CLOSER_LOOKS):
            centres = marginals.closer_centres() if self._left > 3 else None
            if centres is None and not naming:
                break
            if centres is not None:
                scales = ScalesQuery(columns=schema, centres=tuple(centres))
            marginals, *found = self._ask([scales, *naming])
            named, naming = found[0] if found else named, []
        schema = with_levels(schema, named)
        holders = np.array([buckets.get(named.get(slot, -1), 0.0) for slot in schema.slots])
        rng = generator(self.settings.seed, "sketch")
        return marginals.sketch(schema, holders, self.settings.family.sequential, rng)

    def _base(self, sketch: Block) -> tuple[Model, Block]:
        base, sketch = survey(self.settings.family, sketch)
        return start(base, sketch, 1, generator(self.settings.seed, "base")), sketch

    @property
    def _left(self) -> int:
        asked, allowed = or_none(self.settings.rounds), self.sums.allowed
        if asked is not None:
            return min(asked - self.sums.exchanges, allowed)
        return allowed - _RESERVED * (allowed + self.sums.exchanges > 3 * _RESERVED)

    def _ask(self, queries: list[Query]) -> list[Any]:
        if self._left <= 0:
            by_owners = self.sums.exchanges != self.settings.rounds
            raise Exhausted("The owners' --max-rounds allows no more." if by_owners else "")
        return self.sums.ask(f"Round {self.sums.exchanges + 1}", queries)


def _chosen(searches: list[Search]) -> Search:
    return min(searches, key=lambda search: _bic(search.leader))


def _bic(totals: NoisyTotals) -> float:
    return bic(totals.model, totals.score, max(totals.people, 2))
