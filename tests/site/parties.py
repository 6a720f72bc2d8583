"""The parties of a study through a mailbox, all in this process and taking turns."""

import pytest

from dmc_dask import (
    DistributedMixture,
    Waiting,
    serve,
)
from dmc_dask.protocol.files import model_json
from dmc_dask.site.ledger import Ledger
from tests.studies import TEXT, write_study

SIZES = {"north": 120, "south": 90, "east": 60}
HEAD = TEXT[: TEXT.index("[columns]")]


class Parties:
    def __init__(self, folder, sizes=SIZES, text=TEXT):
        self.folder, self.study, self.heard = folder, write_study(folder, sizes, text), []
        self.files = {site: folder / f"{site}.csv" for site in sizes}
        self.mail = folder / "mail"
        self.where = {"study": self.study, "home": folder / "hub", "mailbox": self.mail}

    def serve(self, site, **options):
        where = (self.study, site, self.files[site], self.folder / site, self.mail)
        return serve(*where, once=True, tell=self.heard.append, **options)

    def mixture(self, family=None, **options):
        return DistributedMixture(2, family, **{"rounds": 2, "once": True} | self.where | options)

    def awaited(self, step):
        with pytest.raises(Waiting) as waiting:
            step()
        return waiting.value.sites

    def complete(self, step, **options):
        for _ in range(30):
            try:
                return step()
            except Waiting as waiting:
                for site in waiting.sites:
                    self.serve(site, **options.get(site, {}))
        pytest.fail("The run does not end.")

    def local(self, family=None):
        fitted = DistributedMixture(2, family, rounds=2, study=self.study)
        return model_json(fitted.fit([*self.files.values()]).model_)

    def entries(self, site):
        with Ledger.within(self.folder / site).open() as book:
            return [entry for _, entry in book.entries()]

    def releases(self, site):
        return sum(e.kind == "release" and not (e.code or e.repeats) for e in self.entries(site))

    def letter(self, box, site):
        return max((self.mail / box / site).iterdir(), key=lambda path: path.stat().st_mtime_ns)
