"""What a site's data has spent of its privacy budget, in whichever ledgers.

An owner may answer from several homes, and a file may have several names. So the user's state
folder lists the ledgers that have charged each path and each file, and all of them count.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from locket import lock_file

from dmc_dask.errors import DmcError
from dmc_dask.io.atomic import absolute, write_text
from dmc_dask.io.stamps import is_path
from dmc_dask.privacy.policy import Privacy
from dmc_dask.protocol.refusals import Code, Refused
from dmc_dask.site.ledger import VERSION, Ledger


class Balance(NamedTuple):
    """spent: the epsilons, with the one that is about to be."""

    spent: float
    budget: float | None


@contextmanager
def affording(policy: Privacy | None, ledger: Ledger, data: Any) -> Iterator[Balance | None]:
    """Refuse an epsilon that the budget does not cover. Nobody else spends meanwhile.

    Without a budget in the policy, the last one that the owner gave holds.
    """
    if policy is None or policy.epsilon is None:
        yield None
        return
    if not is_path(data):
        if policy.budget:
            raise DmcError("A budget is kept for a site's file. Give the site as a path.")
        yield None
        return
    with _ledgers_of(data, ledger) as ledgers:
        charges = []
        for each in ledgers:
            with each.open() as book:
                charges += book.charges()
        charges.sort(key=lambda charge: charge[0])
        spent = math.fsum(epsilon for _, epsilon, _, _ in charges)
        budget = policy.budget or next((total for *_, total in charges[::-1] if total), None)
        if budget and spent + policy.epsilon > budget * (1 + 1e-12):
            raise Refused(
                Code.BUDGET,
                f"The privacy budget of {budget:g} does not cover another epsilon of "
                f"{policy.epsilon:g}: {spent:g} is spent. Only the site's owner can raise it.",
            )
        yield Balance(spent + policy.epsilon, budget)


@contextmanager
def _ledgers_of(data: Any, own: Ledger) -> Iterator[list[Ledger]]:
    state = Ledger.of_data(data).path
    assert state and own.path
    with suppress(OSError):
        state.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not os.access(state.parent, os.W_OK):  # as in a container, whose one home is all there is
        with lock_file(f"{own.path}.lock"):
            yield [own]
        return
    indexes = [state.with_name("ledgers.json")]
    with suppress(OSError):  # A URL or a glob has only its path.
        # Hard links and moves keep all four. An inode's number alone passes on to later files.
        file = os.stat(absolute(data))
        name = f"{file.st_dev}-{file.st_ino}-{file.st_size}-{file.st_mtime_ns}.json"
        indexes.append(state.parent.with_name(name))
    with ExitStack() as locks:
        for index in indexes:
            locks.enter_context(lock_file(f"{index}.lock"))
        paths = _gathered(indexes, {str(state.resolve()), str(own.path.resolve())})
        yield [Ledger(Path(path)) for path in paths]


def _gathered(indexes: list[Path], ours: set[str]) -> list[str]:
    """The ledgers that any index lists, and ours. Afterwards each index lists them all."""
    listed = {index: _listed(index) for index in indexes}
    earlier = {path for paths in listed.values() for path in paths}
    for path in sorted(path for path in earlier if not os.path.exists(path)):
        where = " and ".join(str(index) for index in indexes if path in listed[index])
        raise Refused(
            Code.BUDGET,
            f"Part of this data's budget was spent in {path}, which is gone. Restore it or, "
            f"if it has moved or no longer counts, take it out of {where}.",
        )
    paths = sorted(earlier | ours)
    for index in (index for index in indexes if listed[index] != paths):
        document = {"format": "dmc-ledgers", "version": VERSION, "ledgers": paths}
        write_text(index, json.dumps(document, indent=2) + "\n", replace=True)
    return paths


def _listed(index: Path) -> list[str]:
    try:
        return list(json.loads(index.read_text())["ledgers"]) if index.exists() else []
    except (ValueError, LookupError, TypeError):
        raise DmcError(f"{index} is damaged. Restore it, or remove it to forget it.") from None
