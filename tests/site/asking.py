"""A site that is asked as from another process, by a coordinator who does not own it."""

from dmc_dask import Gaussian, Privacy, Reading
from dmc_dask.protocol.messages import ReleaseRequest, new_run, read_answer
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
