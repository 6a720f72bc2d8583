"""A site that is asked as from another process, by a coordinator who does not own it."""

from dmc_dask import Gaussian, Privacy, Reading
from dmc_dask.privacy import masks
from dmc_dask.privacy.roster import Member, Roster
from dmc_dask.protocol.messages import (
    ReleaseRequest,
    SumsRequest,
    new_run,
    read_answer,
)
from dmc_dask.protocol.sums import ModelsQuery
from dmc_dask.site.answer import answer_text
from dmc_dask.site.ledger import Ledger
from dmc_dask.site.local import LocalSite

OFF = Privacy.off()


def guarded(folder, policy=None, reading=None, **settings):
    """The site of folder/north.csv, whose home is that folder too."""
    owner = {"policy": policy or Privacy(), "ledger": Ledger.within(folder), "home": folder}
    reading = reading or Reading(ignore="who")
    return LocalSite("north", str(folder / "north.csv"), reading, **owner | settings)


def ask(site, request):
    return read_answer(answer_text(site, request.text), request, site.name)


def release_request(**changes):
    """It asks for the gate to be off, which no owner's policy should allow."""
    usual = {"run": new_run(), "family": Gaussian(), "clusters": 2, "privacy": OFF}
    return ReleaseRequest(**usual | changes)


def entries(site):
    with site.ledger.open() as book:
        return [entry for _, entry in book.entries()]


def sums_request(site, first, model, others=("east", "west"), **changes):
    """In the run of `first`, over the site and some others of 300 people."""
    with site.ledger.open() as book:
        key = masks.public_key(book.secret()).hex()
    members = [Member(name, 300, 0, masks.public_key(name.encode() * 8).hex()) for name in others]
    members.append(Member(site.name, 300, 0, key))
    asked = {"run": first.run, "columns": first.columns, "family": first.family, "privacy": OFF}
    roster = Roster(tuple(sorted(members)), site.policy.min_records)
    queries = (ModelsQuery(models=(model,)),)
    return SumsRequest(**asked | {"roster": roster, "queries": queries} | changes)
