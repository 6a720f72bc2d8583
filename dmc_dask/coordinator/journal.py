"""An unfinished run's id, under which the same command resumes it.

The resumed run asks again under the same id, and each site repeats the answers in its ledger. So
no privacy budget is spent twice, even on an answer that the first command never received.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from locket import LockError, lock_file

from dmc_dask.errors import DmcError, SiteError
from dmc_dask.io.atomic import is_url, write_text, writing
from dmc_dask.protocol.files import VERSION
from dmc_dask.protocol.messages import RUN_PATTERN, new_run


@dataclass
class Journal:
    """folder: where sites given as files keep their ledgers until the run is in place.

    worth_keeping: whether it outlives a mistake, since answers that cost privacy were given.
    """

    run: str
    folder: Path
    resumed: bool
    worth_keeping: bool = False


@contextmanager
def journal_of(output: str) -> Iterator[Journal]:
    """The journal of the unfinished run with this output, or a new one. Success removes it."""
    folder = _folder(output)
    with ExitStack() as held:
        with writing(output):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                # Under one id, two commands would write over each other's labels at the sites.
                held.enter_context(lock_file(str(folder / "lock"), timeout=0))
            except LockError:
                raise DmcError(
                    f"Another command is making {output}. Wait for it, or choose another name."
                ) from None
        earlier = _earlier_run(folder)
        journal = Journal(earlier or new_run(), folder, resumed=bool(earlier))
        try:
            if not earlier:
                document = {"format": "dmc-journal", "version": VERSION, "run": journal.run}
                write_text(folder / "run.json", json.dumps(document), replace=True)
            yield journal
        except DmcError as error:
            if not (journal.resumed or journal.worth_keeping or isinstance(error, SiteError)):
                shutil.rmtree(folder, ignore_errors=True)
            raise
        shutil.rmtree(folder, ignore_errors=True)


def _folder(output: str) -> Path:
    if is_url(output):
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        name = hashlib.sha256(output.rstrip("/").encode()).hexdigest()[:32]
        return cache / "dmc" / f"{name}.resume"
    target = Path(output.removeprefix("file://")).expanduser().resolve()
    return target.with_name(f".{target.name[:200]}.resume")


def _earlier_run(folder: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        found = json.loads((folder / "run.json").read_text())
        if found["version"] == VERSION and re.fullmatch(RUN_PATTERN, found["run"]):
            return str(found["run"])
    return None
