"""Asking the sites, and going on without those that fail where the user allows it."""

from __future__ import annotations

import difflib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from dmc_dask.coordinator.progress import Progress
from dmc_dask.coordinator.settings import check_count
from dmc_dask.coordinator.sites import Site
from dmc_dask.errors import DataError, DmcError, SiteError, StorageError
from dmc_dask.mixture.outlines import listed
from dmc_dask.protocol.messages import Answer, Columns, Refusal, Request
from dmc_dask.protocol.refusals import MEANINGS, Code
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import column_key

_NAMED = 10  # sites in one message


class Route(ABC):
    """How requests reach the sites' `answer`, and their answers come back."""

    @abstractmethod
    def faults(self, sites: Sequence[Site]) -> dict[str, str]:
        """Why any of the sites cannot be asked."""

    @abstractmethod
    def exchange(
        self, requests: Sequence[tuple[Site, Request]]
    ) -> Iterator[tuple[str, Answer | SiteError]]:
        """Each site's name with its validated answer or the cause of its silence, as they come."""

    def at_hand(self) -> list[tuple[str, Answer | SiteError]]:
        """Take from the current exchange the replies that have come, and need no wait."""
        return []


class Quorum:
    """min_sites: how many must answer; None for all. A site that fails is not asked again.

    Only a site's own failure is forgiven. A mistake in its records or in the settings is not.
    """

    def __init__(self, route: Route, progress: Progress, min_sites: int | None = None) -> None:
        if min_sites is not None:
            check_count("min_sites", min_sites, 1, 10**9)
        self.route, self.progress, self.min_sites = route, progress, min_sites
        self.missing: dict[str, str] = {}  # why, by site
        self.has_asked = False

    def ask(
        self,
        title: str,
        sites: Sequence[Site],
        request_for: Callable[[Site], Request],
        expected: Collection[Code] = (),
    ) -> dict[str, Answer]:
        """The answers by site, in the sites' order.

        title: of the stage, for people. expected: the refusals that are returned as answers.
        """
        needed = self.min_sites or len(sites)
        if needed > len(sites):
            raise DmcError(f"--min-sites is {needed}, but only {len(sites)} sites can take part.")

        def miss(faults: dict[str, str]) -> None:
            self.missing |= faults
            self.progress.board.lost(faults)
            if faults and sum(site.name not in self.missing for site in sites) < needed:
                raise SiteError(self._shortfall(len(sites)))

        miss(self.route.faults([site for site in sites if site.name not in self.missing]))
        asked = {s.name: (s, request_for(s)) for s in sites if s.name not in self.missing}
        replies, answers = self.route.exchange(list(asked.values())), {}
        self.has_asked = True
        self.progress.board.asked(asked.values())
        with self.progress.stage(title, len(asked)) as step:
            for first in replies:
                # Failures that have come together are named together.
                failures: dict[str, DmcError] = {}
                for name, reply in (first, *self.route.at_hand()):
                    if isinstance(reply, SiteError):
                        failures[name] = reply
                    elif isinstance(reply, Refusal) and reply.code not in expected:
                        failures[name] = self._refused(asked[name][0], reply)
                    else:
                        answers[name] = reply
                        self.progress.board.answered(name, reply)
                    step()
                causes = {name: str(error) for name, error in failures.items()}
                for error in failures.values():
                    if not isinstance(error, SiteError):
                        raise type(error)("\n".join(_by_site(causes)))
                miss(causes)
        return {name: answers[name] for name in asked if name in answers}

    def _refused(self, site: Site, refusal: Refusal) -> DmcError:
        """A SiteError is the site's own failure. Any other error stops the run."""
        kind = MEANINGS[refusal.code][0]
        if refusal.code == Code.STORAGE and not site.remote:
            kind = StorageError  # The disk is the caller's own.
        stops = kind is not SiteError or not self.min_sites
        self.progress.board.refused(site.name, refusal.code, stops)
        return kind(cause_of(refusal))

    def _shortfall(self, n_sites: int) -> str:
        lines = _by_site(self.missing)
        if self.min_sites:
            lines.append(f"That leaves fewer than --min-sites {self.min_sites}.")
        elif len(self.missing) < n_sites:
            lines.append("To go on without some sites, give --min-sites (min_sites in Python).")
        return "\n".join(lines)


def _by_site(causes: Mapping[str, str]) -> list[str]:
    lines = [f"Site {name!r}: {cause}" for name, cause in causes.items()]
    if len(lines) > _NAMED:
        lines[_NAMED:] = [f"{len(lines) - _NAMED} more sites have failed."]
    return lines


def cause_of(answer: Answer) -> str:
    """Of a refusal, or of an answer without a release.

    It is in full for a caller who holds the records, and else as far as the code tells.
    """
    code = answer.code if isinstance(answer, Refusal) else Code.TOO_FEW
    return answer.private.cause or f"{MEANINGS[code][1]} (Refusal: {code})"


def named_columns(reading: Reading, sites: Sequence[Site], outcomes: Sequence[str] = ()) -> Columns:
    """The part of a caller's reading options that a request can carry."""
    carried = {name: value for name, value in vars(reading).items() if name in Columns.model_fields}
    if sites and all(site.remote for site in sites):
        for option, value in vars(reading).items():
            if value and option not in carried:
                raise DmcError(
                    f"A remote site's owner alone can set --{option.replace('_', '-')}, since the "
                    "result could show what its cells hold. Give that option to `dmc worker`."
                )
    return Columns(**carried, outcomes=tuple(outcomes))


def unknown_columns(
    answers: Mapping[str, Answer],
    sites: Sequence[Site],
    used: Iterable[str],
    needed: Collection[str] = (),
) -> list[str]:
    """Notes on names in the options that no site offers. A likely typing mistake is an error.

    A remote site denies a column that its owner leaves out, so there such a name may well be
    right. used: the columns that the sites did offer. needed: names that must be among them.
    """
    names = sorted(set.intersection(*(set(answer.absent) for answer in answers.values())))
    keys, remote = list(map(column_key, used)), any(site.remote for site in sites)
    for name in names:
        if (
            name in needed
            or not remote
            or difflib.get_close_matches(column_key(name), keys, 1, cutoff=0.75)
        ):
            raise DataError(f"No site has a column {name!r}. Check its spelling.")
    return [f"No site offers a column {name!r}. Check its spelling." for name in names]


def lacking_outcomes(answers: Mapping[str, Answer], outcomes: Sequence[str]) -> list[str]:
    """Notes on the sites that do not offer an outcome. One that none offers is an error."""
    notes = []
    for name in outcomes:
        lacking = [site for site, answer in answers.items() if name in answer.absent]
        if len(lacking) == len(answers):
            raise DataError(
                f"No site offers the outcome {name!r}. Check its spelling, and that no owner's "
                "--ignore or study leaves it out."
            )
        if lacking:
            notes.append(f"Outcome {name!r} is absent at {listed(lacking)}.")
    return notes
