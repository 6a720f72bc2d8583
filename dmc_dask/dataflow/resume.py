"""Resuming an unfinished run from the releases already made.

Each site keeps its own answers, filed under the run's id and a hash of the question and of its
files' sizes and times. The resumed run asks again, and a site for which nothing has changed
repeats its answer. So nothing about the records leaves a site for the check, and no privacy
budget is spent twice, even on an answer that the first client never received.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from dmc_dask import __version__
from dmc_dask.coordinator.progress import Progress
from dmc_dask.dataflow.attendance import Attendance
from dmc_dask.dataflow.owner import stamp
from dmc_dask.dataflow.site_tasks import Answer
from dmc_dask.dataflow.sites import Holding, Site
from dmc_dask.errors import DmcError, SiteError
from dmc_dask.io.atomic import is_url, write_text
from dmc_dask.io.files import File, find_files
from dmc_dask.io.formats import VERSION, model_json, read_release, read_round, release_json
from dmc_dask.mixture.model import Model

KEPT_DAYS = 30  # how long a remote site keeps the answers of a run that never finished
_ID = re.compile(r"\d{8}T\d{6}-[0-9a-f]+")
_BUSY: WeakValueDictionary[Path, Any] = WeakValueDictionary()
_BUSY_LOCK = threading.Lock()


@dataclass(frozen=True)
class Journal:
    """An unfinished run. Sites given as files keep their answers in its `folder`."""

    run: str
    folder: Path
    resumed: bool

    @classmethod
    def open(cls, output: str) -> Journal:
        """The journal of an unfinished run with this output, or a new one."""
        if is_url(output):
            cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            folder = cache / "dmc" / f"{_hash(output.rstrip('/'))}.resume"
        else:
            target = Path(output).resolve()
            folder = target.with_name(f".{target.name[:200]}.resume")
        head = {"format": "dmc-journal", "version": VERSION}
        with suppress(OSError, ValueError, KeyError, TypeError):
            found = json.loads((folder / "run.json").read_text())
            if found == head | {"run": found["run"]} and _ID.fullmatch(found["run"]):
                return cls(found["run"], folder, resumed=True)
        run = stamp()
        write_text(folder / "run.json", json.dumps(head | {"run": run}), replace=True)
        return cls(run, folder, resumed=False)

    @property
    def withheld(self) -> Path:
        """Where sites given as files note what the gate kept back."""
        return self.folder / "withheld"

    @contextmanager
    def until_done(
        self, attendance: Attendance, sites: Sequence[Site], spends_budget: bool
    ) -> Iterator[None]:
        """Drop all that was kept once the run succeeds. A remote site that misses it does later."""
        remote = [site for site in sites if site.data is None]
        try:
            yield
        except DmcError as error:
            # A mistake in one's own files leaves nothing behind. Other releases may be dear.
            dear = remote or spends_budget or isinstance(error, SiteError)
            if not (self.resumed or (dear and attendance.has_asked)):
                shutil.rmtree(self.folder, ignore_errors=True)
            raise
        shutil.rmtree(self.folder, ignore_errors=True)
        if present := [site for site in remote if site.name not in attendance.missing]:
            lenient = Attendance(attendance.runner, Progress(), attendance.reading, min_sites=1)
            with suppress(DmcError):
                lenient.ask("", "forget-run", present, _forget, lambda _: (self,))


def remembered(journal: Journal, task: Callable[..., Any], holding: Holding, *args: Any) -> Any:
    """task(holding, *args), a release or a further round, unless this run has had it before."""
    folder = _answers(holding.home, journal) if holding.home else journal.folder
    state = [_state(file) for file in find_files(holding.data)]
    question = [model_json(arg) if isinstance(arg, Model) else arg for arg in args]
    key = _hash((__version__, holding.name, holding.reading, holding.floor, state, question))
    path = folder / f"{key}.json"
    with _BUSY_LOCK:
        busy = _BUSY.setdefault(path, threading.RLock())
    with busy:  # the killed client's task may still be running
        if path.exists() and None not in state:
            return _recall(path, args[0])
        answer = task(holding, *args)
        if holding.home or folder.is_dir():  # else the run is over, or on another disk
            _keep(path, answer)
    return answer


def _forget(holding: Holding, journal: Journal) -> None:
    """Drop a remote site's answers to a finished run, and those to runs long abandoned."""
    assert holding.home
    ours = _answers(holding.home, journal)
    for folder in ours.parent.glob("*"):
        with suppress(OSError):  # another run may be doing the same
            if folder == ours or time.time() - folder.stat().st_mtime > KEPT_DAYS * 86400:
                shutil.rmtree(folder)


def _answers(home: Path, journal: Journal) -> Path:
    return home / "unfinished" / journal.run


def _keep(path: Path, answer: Any) -> None:
    if not isinstance(answer, Answer):
        write_text(path, release_json(answer), replace=True)
    elif answer.release:
        if answer.absent:
            write_text(path.with_suffix(".absent"), json.dumps(answer.absent), replace=True)
        write_text(path, release_json(answer.release), replace=True)


def _recall(path: Path, asked: Any) -> Any:
    if isinstance(asked, Model):
        return read_round(path, asked.family)
    absent = path.with_suffix(".absent")
    names = json.loads(absent.read_text()) if absent.exists() else ()
    return Answer(read_release(path), absent=tuple(names))


def _state(file: File) -> Any:
    """What changes whenever the file does, or None if nothing can be relied on to."""
    if file.fs is None:
        root = Path(file.path)
        found = [(path, path.stat()) for path in sorted([root, *root.rglob("*")])]
        return [(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in found]
    if "http" in file.fs.protocol:
        return None
    with suppress(OSError, DmcError):
        return [(name, file.fs.ukey(name)) for name in file.fs.find(file.path)]
    return None


def _hash(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
