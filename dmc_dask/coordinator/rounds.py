"""Summed rounds: from the refit's starts, or from nothing, to the fit of all the sites' records."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from dmc_dask.coordinator.census import Census, Sketch, lacks_scale
from dmc_dask.coordinator.search import MAX_CANDIDATES, Search, Tracing, room
from dmc_dask.coordinator.settings import Settings, or_none
from dmc_dask.coordinator.sums import Exhausted, Sums
from dmc_dask.errors import TooFewRecords
from dmc_dask.families.tabular import Tabular
from dmc_dask.families.tabular.columns import WIDE
from dmc_dask.kernels.seeds import generator
from dmc_dask.mixture.model import Model
from dmc_dask.mixture.moves import without_twins
from dmc_dask.mixture.noisy import NoisyTotals, parameters_per_column
from dmc_dask.mixture.selection import bic
from dmc_dask.privacy.release import Release
from dmc_dask.privacy.roster import Roster
from dmc_dask.privacy.totals import Candidates
from dmc_dask.protocol.sums import (
    MAX_WORDS,
    Introduction,
    ModelsQuery,
    Query,
)
from dmc_dask.records.schema import Schema

NO_ROUNDS: dict[str, Any] = {"exchanges": 0, "settled": None, "convergence": [], "sites": 0}
_FEWEST = 4  # From this many rounds that the owners allow, one is left for the tables.
_SCARCE = 4  # With no more exchanges left, none is spent on the census alone.
_TINY = 40  # people; from about 60, a site chooses transforms as well as the census does
_SKETCHED = 300  # people in all; with fewer, the census is no better than tiny sites are
_LARGE = 16  # parameters for each column, as in a full covariance of 30 columns
_LARGE_GAIN = 0.2  # nats per record; what is left after such a step is seldom under 0.05
_CLOSER_LOOKS = 6  # at a narrow column; each narrows its bins tenfold or more


@dataclass
class Rounds:
    """One run's rounds.

    history: the leading model's mean log-likelihood after each exchange.
    stopped: why they ended before the fit had settled, if a policy ended them.
    """

    sums: Sums
    settings: Settings
    history: list[float] = field(default_factory=list)
    settled: bool = False
    stopped: str = ""
    _amended: Callable[[Model], Model] | None = None
    _counted: bool = False  # The census has been taken.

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

    def can_start(self, first: Model) -> bool:
        self.stopped = _obstacle(first, self.sums.roster)
        return not self.stopped

    def outdoes(self, releases: Sequence[Release], schema: Schema) -> bool:
        """Whether the totals give a better start, since tiny sites cannot tell what is skewed."""
        sizes = np.array([release.n_records for release in releases])
        return bool(
            isinstance(self.settings.family, Tabular)
            and 0 < len(schema.numeric) <= WIDE
            and sizes @ (sizes < _TINY) > sizes.sum() / 2
            and self.sums.roster.people >= _SKETCHED
            and self.left > _SCARCE
            and all(release.privacy.min_bits is None for release in releases)
        )

    def room(self, model: Model) -> int:
        return room(model, self.sums.roster.people, len(self.sums.roster.members))

    def sketch(self, schema: Schema) -> Sketch:
        """Without useful releases: the columns from a census, and one component from totals."""
        family = self.settings.family
        census, self._counted = Census(schema, self.settings.seed), True
        try:
            self._take_census(census)
            whole = Sketch.of(census, family).whole
            (totals,), *counted = self._ask([ModelsQuery(models=(whole,)), *census.queries])
        except Exhausted as error:
            raise TooFewRecords(
                "No site has anything to release, and there are too few rounds to start from the "
                f"totals instead. {str(error) or 'Allow more with --rounds.'}"
            ) from None
        census.take(counted)
        return Sketch.of(census, family, totals.step())

    def search(self, starts: Sequence[Model], k: int, most: int = MAX_CANDIDATES) -> Search:
        """starts: the best first."""
        roster, model = self.sums.roster, starts[0]
        places = min(self.room(model[np.arange(k) % model.n_components]), most)
        return Search(starts, k, roster.min_records, roster.people, places, self.settings.seed)

    def amended(self, starts: Sequence[Model]) -> Sequence[Model]:
        """Starts from the releases, with what the census has found since."""
        return list(map(self._amended, starts)) if self._amended else starts

    def run(
        self, searches: Sequence[Search], tracing: Tracing | None, most: float = np.inf
    ) -> bool:
        """Up to `most` exchanges, which they all share. Returns whether there was any."""
        lines: list[Search | Tracing] = [*searches, tracing] if tracing else [*searches]
        before = len(self.history)
        with self._until_exhausted():
            if not self._counted:
                self._count(searches, lines)
            while any(line.candidates for line in lines) and len(self.history) - before < most:
                self._advance(searches, lines)
        return len(self.history) > before

    def settle(self, starts: Sequence[Model], k: int, tracing: Tracing | None) -> Model | None:
        """The fit of k components, unless no exchange is left."""
        if not self.run([search := self.search(starts, k)], tracing):
            return None
        self.conclude(search)
        if not (search.least and self.settled and search.leader.can_rehearse):
            return search.model()
        # Where records are equal, noise sets a component beside them, so a twin seems to gain.
        rng = generator(self.settings.seed, "twins")
        return without_twins(search.model(), self.sums.roster.people, rng)

    def conclude(self, search: Search) -> None:
        """Note how far the search that gives the run's model has come."""
        self.settled = search.settled
        if not (self.settled or self.stopped) and _is_far(search):
            self.stopped = "Its last step was still a large one, so allow more with --rounds."

    def totals(self, model: Model) -> NoisyTotals | None:
        """From one exchange, if any is left."""
        with self._until_exhausted():
            return self._ask([ModelsQuery(models=(model,))])[0][0]
        return None

    def _count(self, searches: Sequence[Search], lines: Sequence[Search | Tracing]) -> None:
        """The census rides on the first two exchanges, and a third is needed to make use of it."""
        roster, search = self.sums.roster, searches[-1]
        census, self._counted = Census(search.candidates[0].schema, self.settings.seed), True
        if not (roster.min_records and self.left > 2):
            return
        census.ask_levels()
        self._advance(searches, lines, census)
        if lacks_scale(search.leader, roster.min_records):
            census.ask_scales()
        if census.queries:
            search.prolong()
            self._advance(searches, lines, census)
            self._amended = census.amendment(search.leader.model, self.sums.roster.people)
            for line in lines:
                if self._amended:
                    line.amend(self._amended)

    def _advance(
        self,
        searches: Sequence[Search],
        lines: Sequence[Search | Tracing],
        census: Census | None = None,
    ) -> None:
        """One exchange, which the lines and the census share."""
        roster, models = self.sums.roster, [m for line in lines for m in line.candidates]
        queries = [ModelsQuery(models=tuple(models)), *(census.queries if census else ())]
        answers, *counted = self._ask(queries)
        if census:
            census.take(counted)
        each = iter(answers)
        for search in searches if self.sums.roster is not roster else ():
            search.outdate()
        for line in lines:
            line.advance(list(islice(each, len(line.candidates))))
        leader = min((search.leader for search in searches), key=_bic)
        self.history.append(leader.score)
        self.sums.quorum.progress.board.rounds(self.history, leader.model.weights)

    @contextmanager
    def _until_exhausted(self) -> Iterator[None]:
        try:
            yield
        except Exhausted as error:
            self.stopped = str(error)

    def _take_census(self, census: Census) -> None:
        """Where exchanges are few, its last queries are left to ride on the next one."""
        census.ask_levels()
        census.ask_scales()
        for look in range(_CLOSER_LOOKS + 1):
            census.take(self._ask(census.queries))
            if look < _CLOSER_LOOKS:
                census.look_closer()
            if not census.queries or (self.left <= _SCARCE and census.schema.numeric):
                return

    @property
    def left(self) -> float:
        """How many more exchanges the fit may have. The last that is allowed is for the tables."""
        allowed = self.sums.allowed
        if or_none(self.settings.rounds) is not None:
            return min(self._wanted, allowed)
        return allowed - (allowed + self.sums.exchanges >= _FEWEST)

    @property
    def _wanted(self) -> float:
        if (asked := or_none(self.settings.rounds)) is None:
            return np.inf
        return asked - (asked > 1) - self.sums.exchanges

    def _ask(self, queries: list[Query]) -> list[Any]:
        if self.left <= 0:
            by_owners = self._wanted > 0
            raise Exhausted("The owners' --max-rounds allows no more." if by_owners else "")
        return self.sums.ask(f"Round {self.sums.exchanges + 1}", queries)


def _obstacle(first: Model, roster: Roster) -> str:
    """Why rounds from this start would fail or do harm, if they would."""
    if Candidates([first], roster).size > MAX_WORDS:
        return f"Its statistics are more than the {MAX_WORDS:,} numbers that a sum may hold."
    each, sizes = parameters_per_column(first), first.weights * roster.people
    # Noise makes such a covariance singular. Its records are then clipped, which makes it worse.
    fragile = (
        each > _LARGE and not first.family.shrinks and first.weights @ (sizes < 4 * each) > 0.25
    )
    if fragile and roster.min_records:
        return (
            "Its clusters have too few people for a full covariance from noisy sums. The default "
            "family, or a diagonal covariance, needs fewer."
        )
    weighted = any(member.weight != roster.heaviest for member in roster.members)
    if weighted and first.weights.min() * roster.people < 2 * roster.min_records:
        return (
            "In a sum, the noise that hides the people of the most heavily weighted site would "
            "drown a cluster of the others."
        )
    return ""


def _is_far(search: Search) -> bool:
    """From its optimum. A few rounds by choice need no note if they have come close."""
    return _LARGE_GAIN < search.leader.expected_gain(1) < np.inf or (
        len(search.leader.sizes) < search.k
    )


def _bic(totals: NoisyTotals) -> float:
    return bic(totals.model.n_parameters, totals.score, max(totals.people, 2))
