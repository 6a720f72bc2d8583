"""How a run tells whoever is watching how far it is."""

from __future__ import annotations

import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from dmc_dask.coordinator.runner import Future, Runner
from dmc_dask.coordinator.sites import Site
from dmc_dask.errors import Waiting
from dmc_dask.privacy.release import Release
from dmc_dask.protocol.files import release_json
from dmc_dask.protocol.messages import Answer, Refusal, ReleaseAnswer, Request

Listener = Callable[[str, int, int | None], None]  # stage, steps done, steps in all if known
MAX_SHOWN = 100  # sites, clusters or iterations in one event
_MAX_ROUNDS = 500

# A site's state while it answers each kind of request, and after it.
_STATES = {
    "release": ("fitting", "released"),
    "sums": ("in a round", "answered"),
    "tables": ("counting", "counted"),
    "label": ("labelling", "labelled"),
    "labelings": ("clustering", "sent labels"),
}
_OTHER = ("asked", "answered")
_STOPPED = "stopped the run"


class Progress:
    def __init__(self, listener: Listener | None = None) -> None:
        self.listener: Listener = listener or (lambda *_: None)
        self.seconds: dict[str, float] = {}
        self.board = Board()

    @contextmanager
    def stage(self, name: str, total: int | None = None) -> Iterator[Callable[[], None]]:
        """Time a stage; yields a function to call after each of its steps."""
        start, done = time.perf_counter(), 0

        def step() -> None:
            nonlocal done
            done += 1
            self._tell(name, done, total)

        self._tell(name, 0, total)
        yield step
        self._tell(name, max(done, 1), max(done, 1))
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start

    def gather(self, name: str, runner: Runner, pending: Sequence[Future]) -> list[Any]:
        """The futures' results, in order; the first failure is raised as soon as it happens."""
        results = {}
        with self.stage(name, len(pending)) as step:
            for future in runner.as_completed(pending):
                results[future] = future.result()
                step()
        return [results[future] for future in pending]

    def _tell(self, stage: str, done: int, total: int | None) -> None:
        self.listener(stage, done, total)
        self.board.show(stage=stage, done=done, total=total)


class Board:
    """What the dashboard shows of a run. The run writes to it, and a thread takes snapshots.

    Anyone who reaches the dashboard can read it, so only states and what has passed the gate are
    put here: never a record, a path or the text of an error. Of a refusal, only its code shows.
    """

    def __init__(self) -> None:
        self.changed = threading.Event()
        self._facts: dict[str, Any] = {"run": uuid.uuid4().hex[:6]}
        self._sites: dict[str, _Site] = {}

    def show(self, **facts: Any) -> None:
        self._facts = self._facts | facts
        self.changed.set()

    @contextmanager
    def running(self, title: str) -> Iterator[None]:
        start, state = time.perf_counter(), "interrupted"
        self.show(title=title, state="running", started=time.time())
        try:
            yield
            state = "finished"
        except Waiting:
            state = "waiting for the sites"
            raise
        except Exception:
            state = "failed"
            raise
        finally:
            for name in [name for name, site in self._sites.items() if site.tone == "busy"]:
                self._move(name, "no answer yet", "idle")
            self.show(state=state, seconds=time.perf_counter() - start)

    def asked(self, requests: Iterable[tuple[Site, Request]]) -> None:
        for site, request in requests:
            self._move(site.name, _STATES.get(request.kind, _OTHER)[0], "busy")

    def answered(self, name: str, answer: Answer) -> None:
        if isinstance(answer, Refusal):
            self._move(name, "left out", "bad", answer.code)
            return
        site = self._sites[name]
        if isinstance(answer, ReleaseAnswer) and answer.release:
            site.unmeasured.append(answer.release)
        if isinstance(answer, ReleaseAnswer):
            site.release = answer.release
        joined = isinstance(answer, ReleaseAnswer) and not answer.release
        self._move(name, "joined" if joined else _STATES.get(answer.kind, _OTHER)[1], "done")

    def summed(self, names: Iterable[str], n_bytes: int) -> None:
        for name in names:
            self._sites[name].bytes_sent += n_bytes

    def lost(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._sites or not self._sites[name].code:
                self._move(name, "lost", "bad")

    def refused(self, name: str, code: str, stops: bool) -> None:
        self._move(name, _STOPPED if stops else "refused", "bad", code)

    def rounds(self, history: Sequence[float], weights: Iterable[float]) -> None:
        """history: the mean log-likelihood of the sites' records in each round so far."""
        self.show(rounds=[float(value) for value in history[:_MAX_ROUNDS]], weights=_shown(weights))

    def refitted(self, history: Sequence[float], weights: Iterable[float]) -> None:
        self.show(
            convergence=[float(value) for value in history[:MAX_SHOWN]],
            weights=_shown(weights),
        )

    def combined(self, summary: dict[str, Any]) -> None:
        self.show(
            candidates={name: float(anmi) for name, anmi in summary["candidates"].items()},
            chosen=summary["chosen"],
            stage="Labelling the objects",
            total=None,
            weights=[size / summary["objects"] for size in summary["sizes"][:MAX_SHOWN]],
        )

    def snapshot(self) -> dict[str, Any]:
        """Of too many sites, it lists those that are at work or have dropped out."""
        self.changed.clear()
        facts = self._facts  # first, so that a run that has ended shows its sites' last states
        sites = list(self._sites.copy().items())
        listed = sites
        if len(sites) > MAX_SHOWN:
            listed = sorted(sites, key=lambda pair: pair[1].rank)[:MAX_SHOWN]
        return facts | {
            "sites": [site.row(name) for name, site in listed],
            "states": dict(Counter(site.state for _, site in sites)),
            "records": sum(site.release.n_records for _, site in sites if site.release),
        }

    def _move(self, name: str, state: str, tone: str, code: str = "") -> None:
        site = self._sites.setdefault(name, _Site(state))
        site.state, site.tone, site.code = state, tone, str(code)
        self.changed.set()


def _shown(weights: Iterable[float]) -> list[float]:
    return sorted(map(float, weights), reverse=True)[:MAX_SHOWN]


@dataclass
class _Site:
    """tone: "busy", "done", "bad" or "idle". code: of its refusal."""

    state: str = ""
    tone: str = "busy"
    code: str = ""
    release: Release | None = None
    unmeasured: list[Release] = field(default_factory=list)
    bytes_sent: int = 0

    @property
    def rank(self) -> tuple[bool, bool]:
        return self.state != _STOPPED, self.tone == "done"

    def row(self, name: str) -> dict[str, Any]:
        """Releases are measured only here, so sites that are never listed cost nothing."""
        row: dict[str, Any] = {
            "name": name,
            "state": self.state,
            "tone": self.tone,
            "code": self.code,
        }
        while self.unmeasured:
            self.bytes_sent += len(release_json(self.unmeasured.pop()).encode())
        if release := self.release:
            privacy = {
                "min_records": release.privacy.min_records,
                "epsilon": release.privacy.epsilon,
                "log_privacy_bits": release.log_privacy,
            }
            row |= {"records": release.n_records, "privacy": privacy}
        return row | {"bytes_sent": self.bytes_sent}
