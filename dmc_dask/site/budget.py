"""What a site's data has spent of its privacy budget, in whichever ledgers.

An owner may answer from several homes. So the ledger in the user's state folder lists the others
that have charged the same data, and all of them count.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from locket import lock_file

from dmc_dask.errors import DmcError
from dmc_dask.io.atomic import write_text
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
    with lock_file(f"{state}.lock"):
        paths = _listed(state.with_name("ledgers.json"), own.path.resolve())
        yield [Ledger(path) for path in sorted({state.resolve(), *paths})]


def _listed(index: Path, own: Path) -> list[Path]:
    """The ledgers that the index lists, once ours is among them."""
    try:
        listed = json.loads(index.read_text())["ledgers"] if index.exists() else []
    except (ValueError, LookupError, TypeError):
        raise DmcError(f"{index} is damaged. Restore it, or remove it to forget it.") from None
    for path in listed:
        if not os.path.exists(path):
            raise Refused(
                Code.BUDGET,
                f"Part of this data's budget was spent in {path}, which is gone. Restore it or, "
                f"if it has moved or no longer counts, take it out of {index}.",
            )
    if str(own) not in listed:
        listed.append(str(own))
        document = {"format": "dmc-ledgers", "version": VERSION, "ledgers": listed}
        write_text(index, json.dumps(document, indent=2) + "\n", replace=True)
    return list(map(Path, listed))
