"""Owners' sites in this process, reached as text, and a record of what the coordinator learns."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np

from dmc_dask import Privacy, Site
from dmc_dask.coordinator.flow import Flow
from dmc_dask.coordinator.progress import Progress
from dmc_dask.coordinator.quorum import Quorum, Route
from dmc_dask.coordinator.runner import Runner
from dmc_dask.coordinator.settings import Settings
from dmc_dask.coordinator.sums import Sums
from dmc_dask.errors import SiteError
from dmc_dask.mixture.noisy import NoisyTotals
from dmc_dask.protocol.messages import read_answer
from dmc_dask.site.answer import answer_text
from dmc_dask.site.ledger import Ledger
from dmc_dask.site.local import LocalSite
from dmc_dask.site.shelf import Shelf


def stored(path, data):
    """An array goes into a file, since only a file's answers can be repeated in another run."""
    if not isinstance(data, np.ndarray):
        return data
    path.parent.mkdir(exist_ok=True)
    np.save(path, data)
    return str(path)


class Owners(Route):
    """Each site restarts before each request. silent: the number of the sum that a site misses."""

    def __init__(self, folder, data, silent=(), **settings):
        settings = {"policy": Privacy()} | settings
        self.sites = {
            name: LocalSite(
                name,
                stored(folder / f"{name}.npy", own),
                ledger=Ledger.within(folder / name),
                **settings,
            )
            for name, own in data.items()
        }
        self.silent, self.n_sums, self.seen = dict(silent), 0, []

    def faults(self, sites):
        return {}

    def exchange(self, requests):
        self.n_sums += requests[0][1].kind == "sums"
        for site, request in requests:
            if self.silent.get(site.name) == self.n_sums:
                yield site.name, SiteError("It has gone.")
                continue
            text = answer_text(replace(self.sites[site.name], shelf=Shelf()), request.text)
            self.seen.append((site.name, request, read_answer(text, request, site.name)))
            yield site.name, self.seen[-1][2]

    def flow(self, k, family, run=None, **settings):
        settings = Settings(k, family, family, **{"rounds": "auto"} | settings)
        return Flow(Runner(), Quorum(self, Progress(), settings.min_sites), settings, run)

    def fit(self, k, family, run=None, **settings):
        return self.flow(k, family, run, **settings).fit([Site(name) for name in self.sites])


@contextmanager
def transcript():
    """The totals under every candidate of every round."""
    seen, ask = [], Sums.ask

    def noting(*args):
        results = ask(*args)
        found = (each for result in results if isinstance(result, list) for each in result)
        seen.extend(each for each in found if isinstance(each, NoisyTotals))
        return results

    with patch.object(Sums, "ask", noting):
        yield seen


def blobs(n, k, d, seed=0):
    """Of unit variance, and 16 deviations apart."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(k, size=n)
    return np.eye(k, d)[labels] * 16 / np.sqrt(2) + rng.normal(size=(n, d)), labels
