"""Asking a study's sites through a mailbox.

The journal keeps each reply. A flow asks the same whenever it gets the same replies, so a command
that is run again passes through them, and goes on from the first request that has none.
"""

from __future__ import annotations

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

from dmc_dask.coordinator.journal import Journal, journal_of
from dmc_dask.coordinator.quorum import Route
from dmc_dask.coordinator.sites import Site
from dmc_dask.errors import DataError, DmcError, SiteError, StorageError, Waiting
from dmc_dask.io.atomic import Location, absolute, writing
from dmc_dask.io.mailbox import Mailbox, replace_file
from dmc_dask.io.studies import key_in_study
from dmc_dask.mixture.outlines import listed
from dmc_dask.protocol.envelopes import Address, Box, Rejected, envelope_name, seal, unseal
from dmc_dask.protocol.keys import Key
from dmc_dask.protocol.messages import Answer, Refusal, Request, read_answer
from dmc_dask.protocol.refusals import Code
from dmc_dask.protocol.study import Study

ANSWER_SECONDS = 3600
_FIRST_REMINDER = 10  # seconds; each later one comes after twice the wait
_NAMED = 10  # sites in one message


class Post(NamedTuple):
    """The coordinator's end of a study's mailbox.

    once: raise `Waiting` instead of waiting. tell: is given what the user should hear at once.
    timeout: the seconds from a request's first posting until its site counts as lost.
    """

    study: Study
    home: Path
    key: Key
    mailbox: Mailbox
    once: bool
    timeout: float
    tell: Callable[[str], None]


def open_post(
    study: Study | None,
    home: Location | None,
    mailbox: Location | None,
    once: bool,
    timeout: float | None,
    tell: Callable[[str], None],
) -> Post | None:
    """None if no mailbox is wanted."""
    if mailbox is None:
        if once:
            raise DmcError("--once needs a --mailbox.")
        return None
    if study is None or home is None:
        raise DmcError("--mailbox needs the --study, and the --home with the coordinator's key.")
    key, timeout = key_in_study(study, home), timeout or (math.inf if once else ANSWER_SECONDS)
    return Post(study, Path(absolute(home)), key, Mailbox(mailbox), once, timeout, tell)


@dataclass
class _Slip:
    """What the journal keeps of one request to one site.

    attempt: the latest posting. first: the earliest whose answer would still count.
    since: when it was first posted. answer: as it came. lost: why it has been given up.
    """

    attempt: int = 0
    first: int = 0
    since: float | None = None
    answer: str | None = None
    lost: str | None = None

    @classmethod
    def read(cls, path: Path) -> _Slip:
        with suppress(OSError, ValueError, TypeError):  # Without it, the site repeats its answer.
            return cls(**json.loads(path.read_bytes()))
        return cls()

    def write(self, path: Path) -> None:
        with writing(path):
            replace_file(path, json.dumps(vars(self)).encode())

    def reopened(self) -> _Slip:
        """A site would send the same reply to the same envelope, so that takes a new one."""
        if self.answer is None:
            return _Slip(self.attempt, self.first)
        return _Slip(self.attempt + 1, self.attempt + 1)


@dataclass
class _Letter:
    site: str
    request: Request
    path: Path
    slip: _Slip = field(init=False)

    def __post_init__(self) -> None:
        self.slip = _Slip.read(self.path)


@contextmanager
def resumed(post: Post | None, *call: object, seed: object = 0) -> Iterator[MailRoute | None]:
    """`mail_route` for a call that makes no run folder. Its journal is in the home, by `call`."""
    if post is None:
        yield None
        return
    if post.once and not isinstance(seed, Integral):
        raise DmcError(
            "once needs a whole number as random_state, so that each call asks the same."
        )
    name = hashlib.sha256(repr((post.mailbox.place, call)).encode()).hexdigest()[:16]
    with journal_of(str(post.home / name)) as journal, mail_route(post, journal) as route:
        yield route


@contextmanager
def mail_route(post: Post | None, journal: Journal) -> Iterator[MailRoute | None]:
    if post is None:
        yield None
        return
    route = MailRoute(post, journal)
    journal.worth_keeping = True
    try:
        yield route
    except Waiting:
        route.withdraw()
        raise
    except DmcError as error:
        route.reopen(isinstance(error, DataError))
        raise
    route.withdraw()


class MailRoute(Route):
    def __init__(self, post: Post, journal: Journal) -> None:
        self.post, self.mailbox, self.study = post, post.mailbox, post.study
        self.run, self._folder = journal.run, journal.folder / "mail" / post.study.fingerprint
        self._awaited: dict[str, _Letter] = {}
        self._failed: list[Path] = []  # the slips that the latest exchange left without an answer
        self._replies: list[tuple[str, Answer | SiteError]] = []  # not yet handed on
        self._told: set[str] = set()

    def faults(self, sites: Sequence[Site]) -> dict[str, str]:
        if not all(site.remote for site in sites):
            raise DmcError(
                "With --mailbox, name no file: each site serves its own, by `dmc serve`."
            )
        return {
            s.name: "The study has no such site." for s in sites if s.name not in self.study.sites
        }

    def exchange(
        self, requests: Sequence[tuple[Site, Request]]
    ) -> Iterator[tuple[str, Answer | SiteError]]:
        letters = [
            _Letter(site.name, request, self._folder / site.name / f"{request.digest}.json")
            for site, request in requests
        ]
        self._failed = []
        self._awaited = {x.site: x for x in letters if not (x.slip.answer or x.slip.lost)}
        self._replies = [(x.site, self._reply(x)) for x in letters if x.site not in self._awaited]
        # Answers that came while no command was running need no further request.
        yield from self._arrivals([x for x in self._awaited.values() if x.slip.since], every=True)
        self.mailbox.each(self._send, self._awaited.values())
        if self._awaited and self.post.once:
            raise Waiting(self._instructions(), tuple(self._awaited))
        start, reminder = time.monotonic(), _FIRST_REMINDER
        while self._awaited:
            time.sleep(self.mailbox.pause(waited := time.monotonic() - start))
            try:
                yield from self._arrivals(list(self._awaited.values()))
                if waited > reminder and self._awaited:
                    reminder *= 2
                    self.post.tell(f"Waiting for {listed([*self._awaited], _NAMED)}.")
                    self.mailbox.each(self._send, self._awaited.values())  # It may be damaged.
            except StorageError as error:
                if waited > self.post.timeout:
                    raise
                self._tell_once(f"{error} Trying again.")

    def at_hand(self) -> list[tuple[str, Answer | SiteError]]:
        replies, self._replies = self._replies, []
        return replies

    def reopen(self, of_data: bool) -> None:
        """After a failure, so that the same command asks those sites again who caused it.

        of_data: if no site refused, their answers do not match, and any site may mend its file.
        """
        for path in self._failed or list(self._folder.glob("*/*.json")) * of_data:
            _Slip.read(path).reopened().write(path)

    def withdraw(self) -> None:
        """Remove the run's requests that are not awaited, lest a late site answer in vain."""

        def clear(site: str) -> None:
            letter = self._awaited.get(site)
            wanted = letter and self._address("requests", letter).name
            with suppress(StorageError):  # The credentials need not allow it.
                for name in self.mailbox.names("requests", site):
                    if name.startswith(f"{self.run}.") and name != wanted:
                        self.mailbox.remove(Address(self.study.fingerprint, "requests", site, name))

        self.mailbox.each(clear, self.study.sites)

    def _address(self, box: Box, letter: _Letter, attempt: int | None = None) -> Address:
        name = envelope_name(letter.request, letter.slip.attempt if attempt is None else attempt)
        return Address(self.study.fingerprint, box, letter.site, name)

    def _send(self, letter: _Letter) -> None:
        letter.slip.since = letter.slip.since or time.time()
        letter.slip.write(letter.path)
        address, recipient = self._address("requests", letter), self.study.sites[letter.site]
        assert recipient
        self.mailbox.put(address, seal(letter.request.text, address, self.post.key, recipient))

    def _arrivals(
        self, letters: list[_Letter], every: bool = False
    ) -> Iterator[tuple[str, Answer | SiteError]]:
        """every: also look for the answers to earlier attempts, which may be whole by now."""
        self.mailbox.each(lambda letter: self._look(letter, every), letters)
        for letter in letters:
            if letter.slip.answer or letter.slip.lost:
                letter.slip.write(letter.path)
                del self._awaited[letter.site]
                self._replies.append((letter.site, self._reply(letter)))
        while self._replies:
            yield self._replies.pop(0)

    def _look(self, letter: _Letter, every: bool) -> None:
        slip, sender = letter.slip, self.study.sites[letter.site]
        assert sender and slip.since
        for attempt in range(slip.first if every else slip.attempt, slip.attempt + 1):
            address = self._address("answers", letter, attempt)
            try:
                if (envelope := self.mailbox.get(address)) is not None:
                    slip.answer = unseal(envelope, address, self.post.key, sender) or " "
                    return
            except Rejected as error:
                again = f"Site {letter.site!r} is asked to repeat its answer."
                self._tell_once(f"Refused {address.path}, which is {error}. {again}")
                if attempt == slip.attempt:
                    slip.attempt += 1
                    self._send(letter)
        if time.time() - slip.since > self.post.timeout:
            slip.lost = (
                f"It has not answered in {self.post.timeout:g} seconds (--timeout). Its owner's "
                f"`dmc serve` must reach the mailbox, and show the fingerprint "
                f"{self.study.fingerprint}."
            )

    def _reply(self, letter: _Letter) -> Answer | SiteError:
        reply: Answer | SiteError = SiteError(letter.slip.lost)
        if letter.slip.answer:
            try:
                reply = read_answer(letter.slip.answer, letter.request, letter.site)
            except DmcError as error:
                reply = SiteError(f"Its answer cannot be used: {error}.")
        if isinstance(reply, Refusal) and reply.code == Code.CHANGED:
            self._failed = list(self._folder.glob("*/*.json"))  # The run must begin again.
        elif isinstance(reply, Refusal | SiteError):
            self._failed.append(letter.path)
        return reply

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self.post.tell(text)

    def _instructions(self) -> str:
        kind, place = next(iter(self._awaited.values())).request.kind, self.mailbox.place
        return (
            f"Waiting for {listed([*self._awaited], _NAMED)} to answer a {kind} request.\n"
            f"Next, each runs `dmc serve --once` on the mailbox {place}, and then you run this "
            f"command again.\nBy hand, carry requests/SITE there and answers/SITE back."
        )
