"""A site that takes its requests from a study's mailbox. It only ever connects out."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from locket import LockError, lock_file

from dmc_dask.errors import DmcError, StorageError
from dmc_dask.io.atomic import sweep, writing
from dmc_dask.io.mailbox import Mailbox, replace_file
from dmc_dask.protocol.envelopes import NAME, Address, Rejected, seal, unseal
from dmc_dask.protocol.messages import Answer, LabelAnswer, Refusal
from dmc_dask.site.answer import answer_message, refuse_unread
from dmc_dask.site.local import LocalSite

# A refused file may still have been arriving, so it is read again, each time after twice as long.
_RETRY_SECONDS = (1.0, 60.0)


@contextmanager
def sole_server(home: Path) -> Iterator[None]:
    with ExitStack() as held:
        try:
            with writing(home):
                held.enter_context(lock_file(str(home / "serve.lock"), timeout=0))
        except LockError:
            raise DmcError(f"Another `dmc serve` is using {home}. Stop it first.") from None
        sweep(home)
        yield


class Server:
    """HOME/sent keeps each answer's envelope, so no envelope is ever worked on twice.

    tell: is given a line for the owner about each thing that happens.
    recheck: is called before a run's first request is read, and may stop the site by raising.
    """

    def __init__(
        self,
        site: LocalSite,
        mailbox: Mailbox,
        tell: Callable[[str], None],
        recheck: Callable[[], None],
    ) -> None:
        assert site.study and site.study.coordinator and site.key and site.home
        self.site, self.mailbox, self.tell = site, mailbox, tell
        self._fingerprint, self._coordinator = site.study.fingerprint, site.study.coordinator
        self._key, self._home = site.key, site.home
        self._recheck, self._run = recheck, ""
        self._done: set[str] = set()
        self._refused: dict[str, tuple[str, float, float]] = {}  # the fault, when, and the pause

    def serve(self) -> None:
        """Until the process is stopped. Only the first look must reach the mailbox."""
        self.step()
        self.tell(f"Site {self.site.name} is ready, and waits for requests in {self.mailbox.place}")
        busy, fault = time.monotonic(), ""
        while True:
            time.sleep(self.mailbox.pause(time.monotonic() - busy))
            try:
                busy, fault = time.monotonic() if self.step() else busy, ""
            except StorageError as error:
                if fault != (fault := str(error)):
                    self.tell(f"{fault} Trying again.")

    def step(self) -> int:
        """Answer what waits, oldest run first. Returns the number of answers that were posted."""
        posted = 0
        for name in self.mailbox.names("requests", self.site.name):
            fault, when, pause = self._refused.get(name, ("", 0.0, 0.0))
            if name in self._done or time.monotonic() < when + pause:
                continue
            if (run := name.partition(".")[0]) != self._run:
                self._recheck()
                self._run = run
            address = Address(self._fingerprint, "requests", self.site.name, name)
            try:
                posted += self._take(address)
            except Rejected as error:
                if str(error) != fault:
                    cause = f"Refused {address.path}, which is {error}."
                    self.tell(refuse_unread(self.site, cause).private.cause)
                least, most = _RETRY_SECONDS
                self._refused[name] = str(error), time.monotonic(), min(max(2 * pause, least), most)
        return posted

    def _take(self, address: Address) -> bool:
        if (envelope := self.mailbox.get(address)) is None:
            return False
        text = unseal(envelope, address, self._key, self._coordinator)
        if not NAME.fullmatch(address.name):
            raise Rejected("misnamed")
        back = address._replace(box="answers")
        copy = self._home / "sent" / self._fingerprint / address.name
        if copy.exists() and (reply := copy.read_bytes()):
            line = f"{address.path} was answered before, so nothing new leaves."
            with suppress(Rejected):
                if self.mailbox.get(back) == reply:
                    self._done.add(address.name)
                    self.tell(line)
                    return False
        else:
            made = answer_message(self.site, text)
            reply, line = seal(made.text, back, self._key, self._coordinator), self._line(made)
            with writing(copy):
                replace_file(copy, reply)
        self.mailbox.put(back, reply)
        self._done.add(address.name)
        self.tell(line)
        return True

    def _line(self, made: Answer) -> str:
        if isinstance(made, Refusal):
            return f"Refused a request ({made.code}): {made.private.cause} Only the code leaves."
        if isinstance(made, LabelAnswer):
            return f"Labelled the records. The labels stay in {self._home / made.store}"
        line = f"Answered a {made.kind} request, in {len(made.text) / 1000:,.1f} kB."
        return " ".join([line, *made.private.notes])
