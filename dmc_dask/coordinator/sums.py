"""Secure sums over the sites, whatever is summed."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from typing import Any

import numpy as np

from dmc_dask.coordinator.quorum import Quorum, cause_of, lacking_outcomes
from dmc_dask.coordinator.runner import Runner
from dmc_dask.coordinator.sites import Site
from dmc_dask.errors import DmcError
from dmc_dask.mixture.outlines import listed
from dmc_dask.privacy import masks
from dmc_dask.privacy.roster import Member, Roster
from dmc_dask.protocol.messages import JoinAnswer, Joining, JoinRequest, SumsAnswer, SumsRequest
from dmc_dask.protocol.refusals import Code
from dmc_dask.protocol.sums import Introduction, Query

Rider = Generator[list[Query], list[Any], None]


class Exhausted(DmcError):
    """The sites allow no further sum in this run. What was learnt so far still holds."""


class Sums:
    """joining: the request to which the sites gave their `introductions`.

    riding: further queries that the next sum will carry.
    exchanges: how many sums have been completed. bytes_sent: in them, by each site.
    """

    def __init__(
        self,
        quorum: Quorum,
        runner: Runner,
        sites: Sequence[Site],
        joining: Joining,
        introductions: Mapping[str, Introduction],
    ) -> None:
        self.quorum, self.runner, self.joining = quorum, runner, joining
        self.introductions = dict(sorted(introductions.items()))
        self._sites = {site.name: site for site in sites}
        self.exchanges = self._asked = self.bytes_sent = 0
        self.roster = self._roster()
        self.riding: list[Query] = []
        self._rider: Rider | None = None
        self.notes: list[str] = []

    @classmethod
    def joined(
        cls, quorum: Quorum, runner: Runner, sites: Sequence[Site], request: JoinRequest
    ) -> Sums:
        """For sums outside a fit, in which the sites join as they give their releases."""
        answers = quorum.ask("Joining the sums", sites, lambda _: request, [Code.TOO_FEW])
        joined = {s: a.introduction for s, a in answers.items() if isinstance(a, JoinAnswer)}
        sums = cls(quorum, runner, sites, request, joined)
        sums.notes = lacking_outcomes(answers, request.columns.outcomes)
        return sums

    def carry(self, rider: Rider | None) -> None:
        """Let the queries that it yields ride on the next sums, and send it their totals."""
        self._rider, self.riding = rider, next(rider, []) if rider else []

    @property
    def allowed(self) -> int:
        """How many more sums every site's owner allows."""
        members = self.roster.members
        limits = (self.introductions[member.name].max_rounds for member in members)
        enough = bool(members) and self.roster.people >= max(self.roster.min_records, 1)
        return max(min(limits) - self._asked, 0) if enough else 0

    def ask(self, title: str, queries: Sequence[Query]) -> list[Any]:
        """Each query's total, as its summand reads it.

        Masks cancel only if every site answers. So a missing answer voids the sum, and if the
        quorum allows, it is asked again of the other sites, with a new `roster`.
        """
        while True:
            if not self.allowed:
                raise Exhausted("The sites' policies allow no further round.")
            request = self._request(queries)
            if (parts := self._answers(title, request)) is not None:
                return self._totals(request, parts)
            self.roster = self._roster()

    def _request(self, queries: Sequence[Query]) -> SumsRequest:
        return SumsRequest(
            run=self.joining.run,
            columns=self.joining.columns,
            family=self.joining.family,
            privacy=self.joining.privacy,
            roster=self.roster,
            queries=(*queries, *self.riding),
        )

    def _totals(self, request: SumsRequest, parts: list[np.ndarray]) -> list[Any]:
        self.exchanges += 1
        n_bytes = -(-request.size * masks.WORD.itemsize // 3) * 4  # as base64
        self.bytes_sent += n_bytes
        self.quorum.progress.board.summed(self.roster.places, n_bytes)
        ends = np.cumsum([summand.size for summand in request.summands])
        totals = np.split(masks.from_fixed(self._added(parts)), ends[:-1])
        n_own = len(request.queries) - len(self.riding)
        found = [s.read(total) for s, total in zip(request.summands, totals, strict=True)]
        if self._rider and self.riding:
            try:
                self.riding = self._rider.send(found[n_own:])
            except StopIteration:
                self.riding = []
        return found[:n_own]

    def _answers(self, title: str, request: SumsRequest) -> list[np.ndarray] | None:
        """None if one is missing."""
        members = {member.name for member in self.roster.members}
        # The quorum counts the sites that are already missing, and does not ask them.
        sites = [
            s for name, s in self._sites.items() if name in members or name in self.quorum.missing
        ]
        if self.quorum.min_sites and len(sites) < self.quorum.min_sites:
            raise Exhausted("Fewer sites than --min-sites can join the sums.")
        self._asked += 1
        answers = self.quorum.ask(title, sites, lambda _: request, [Code.ROUNDS])
        for name, answer in answers.items():
            if not isinstance(answer, SumsAnswer):
                self._asked = 10**9
                raise Exhausted(f"Site {name!r}: {cause_of(answer)}")
        if len(answers) < len(members):
            return None
        return [a.words for a in answers.values() if isinstance(a, SumsAnswer) and len(a.words)]

    def _added(self, parts: list[np.ndarray]) -> np.ndarray:
        """A site's worker may take connections from the scheduler alone, so its answer has come
        by way of the client. The reduction runs wherever the coordinator's other tasks do."""
        if len(parts) == 1:
            return parts[0]
        return self.runner.attempt(lambda: self.runner.reduce("add-sums", _add, parts).result())

    def _roster(self) -> Roster:
        present = {s: i for s, i in self.introductions.items() if s not in self.quorum.missing}
        roster = self._roster_of(present)
        if roster.members and roster.few:  # Each must then be able to stand alone.
            roster = self._roster_of(
                {s: i for s, i in present.items() if i.people >= i.min_records}
            )
        return roster

    def _roster_of(self, introductions: Mapping[str, Introduction]) -> Roster:
        members = (
            Member(
                name,
                i.people,
                i.edition,
                i.key,
                (self._sites[name].weight or i.records) / i.records,
            )
            for name, i in introductions.items()
        )
        return Roster(
            tuple(members), max((i.min_records for i in introductions.values()), default=0)
        )


def renewed_noise(roster: Roster) -> list[str]:
    """A note on why the seed does not give the model that it gives elsewhere."""
    edited = [member.name for member in roster.members if member.edition]
    if not (edited and roster.min_records):
        return []
    return [
        f"Other values of these columns were summed before at {listed(edited)}, from an edited "
        "file or under other settings. All sites have therefore drawn their noise anew, and this "
        "model differs a little from the one that the same seed gives from local files."
    ]


def _add(*parts: np.ndarray) -> np.ndarray:
    return masks.add(parts)
