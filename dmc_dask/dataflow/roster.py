"""Which workers a cluster has, which sites they hold, and which are fit to work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from dmc_dask import __version__
from dmc_dask.dataflow.sites import Site
from dmc_dask.errors import SiteError

VERSION_FIELD = "dmc_version"  # which `dmc worker` adds to what it tells the scheduler
_PREFIX = "site:"


def site_resource(name: str) -> str:
    return _PREFIX + name


class Roster:
    """workers: by address, as in `Client.scheduler_info`.

    silent: the addresses without a recent heartbeat. late: the sites that missed a deadline.
    """

    def __init__(self, workers: Mapping[str, Any], silent: set[str], late: Iterable[str]) -> None:
        self.workers, self.silent = workers, silent
        self.holders: dict[str, list[str]] = {}  # addresses, by site
        for address, worker in workers.items():
            for resource in worker["resources"]:
                if resource.startswith(_PREFIX):
                    self.holders.setdefault(resource.removeprefix(_PREFIX), []).append(address)
        shunned = silent.union(*(self.holders.get(site, ()) for site in list(late)))
        self.fit = [
            address
            for address, worker in workers.items()
            if address not in shunned and worker.get(VERSION_FIELD, __version__) == __version__
        ]

    def fault(self, site: Site) -> str | None:
        """Why the site cannot be asked anything, if it cannot."""
        holders = self.holders.get(site.name, [])
        if len(holders) > 1:
            return f"{len(holders)} workers claim it ({', '.join(holders)}). Stop all but one."
        if site.data is not None:
            return None
        if not holders:
            return "No worker holds it. Start one there with `dmc worker`."
        theirs = self.workers[holders[0]].get(VERSION_FIELD)
        if theirs is None:
            return "The worker that claims it was not started by `dmc worker`."
        return None if theirs == __version__ else _mismatch(theirs, __version__)

    def for_computing(self) -> list[str] | None:
        """The workers that may run any task; None for all, also those that join later."""
        return self.fit if 0 < len(self.fit) < len(self.workers) else None

    def for_reading(self) -> list[str] | None:
        """Where the caller's own records may be read: not at someone's site, given a choice."""
        own = [address for address in self.fit if VERSION_FIELD not in self.workers[address]]
        return own if 0 < len(own) < len(self.fit) else self.for_computing()


def on_version(version: str, task: Callable[..., Any], *args: Any) -> Any:
    """Run a task, unless this worker's code differs from the client's."""
    if version != __version__:
        from distributed import get_worker

        raise SiteError(f"Worker {get_worker().name!r}: {_mismatch(__version__, version)}")
    return task(*args)


def _mismatch(theirs: str, ours: str) -> str:
    return f"It runs dmc-dask {theirs}, and the coordinator {ours}. Install one version on both."
