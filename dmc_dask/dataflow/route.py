"""Requests as tasks. A remote site's are bound to its worker, and travel as JSON.

The records of a path or a remote site are never a task's argument, result or exception.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dmc_dask.coordinator.quorum import Route
from dmc_dask.coordinator.runner import Future, Runner
from dmc_dask.coordinator.sites import Site
from dmc_dask.dataflow.batches import Batches
from dmc_dask.dataflow.runner import ClientRunner
from dmc_dask.dataflow.watch import PLUGIN, Stranded
from dmc_dask.errors import DmcError, SiteError
from dmc_dask.io.atomic import Location, absolute, refuse_credentials
from dmc_dask.io.stamps import is_path
from dmc_dask.protocol.messages import Answer, Request, SumsRequest, read_answer
from dmc_dask.protocol.study import Study
from dmc_dask.records.reading import Reading
from dmc_dask.site.answer import answer, answer_text
from dmc_dask.site.ledger import Ledger
from dmc_dask.site.local import LocalSite
from dmc_dask.site.shelf import Shelf

# The tasks' names on the dashboard.
_STAGES = {
    "release": "fit-site",
    "label": "label-site",
    "labelings": "cluster-view",
    "sums": "sum-site",
}

_Pending = dict[Future, tuple[list[Site], Request]]


def own_sites(
    sites: Sequence[Site],
    reading: Reading,
    study: Study | None = None,
    *,
    labels: Location | None = None,
    replace: bool = False,
    journal: Path | None = None,
    spends_budget: bool = False,
) -> dict[str, LocalSite]:
    """The sites whose records the caller holds, set up with the caller as their owner.

    labels: a folder for their stores. journal: one for ledgers that let a run resume.
    """

    def ledger(site: Site) -> Ledger | None:
        if spends_budget and is_path(site.data):
            return None
        return Ledger(journal / f"{site.name}.sqlite" if journal else None, scratch=True)

    shelf = Shelf()
    return {
        site.name: LocalSite(
            site.name,
            site.data,
            reading,
            ledger=ledger(site),
            labels=None if labels is None else f"{str(labels).rstrip('/')}/{site.name}.zarr",
            replace=replace,
            fitted=site.model,
            shelf=shelf,
        ).under(study)
        for site in sites
        if not site.remote
    }


class TaskRoute(Route):
    def __init__(self, runner: Runner, own: Mapping[str, LocalSite]) -> None:
        self.runner, self.own = runner, dict(own)
        self._cluster = runner if isinstance(runner, ClientRunner) else None
        self._batches = Batches(runner)

    def faults(self, sites: Sequence[Site]) -> dict[str, str]:
        remote = [site.name for site in sites if site.remote]
        if self._cluster:
            return self._cluster.faults(remote)
        return dict.fromkeys(remote, "It is remote: connect to its Dask scheduler.")

    def exchange(
        self, requests: Sequence[tuple[Site, Request]]
    ) -> Iterator[tuple[str, Answer | SiteError]]:
        return self._replies(self._send(requests))

    def _send(self, requests: Sequence[tuple[Site, Request]]) -> _Pending:
        cluster, pending = self._cluster, _Pending()
        summed = [pair for pair in requests if _is_batched(*pair)]
        requests = [pair for pair in requests if not _is_batched(*pair)]
        held = {site.name: self.own[site.name].data for site, _ in requests if not site.remote}
        if cluster:
            for data in held.values():
                refuse_credentials(data)
            held = cluster.loaded({n: absolute(d) if is_path(d) else d for n, d in held.items()})
        spare = max(1, self.runner.slots // max(len(requests), 1))
        for site, request in requests:
            stage = _STAGES.get(request.kind, request.kind)
            if site.remote:
                assert cluster
                future = cluster.ask(stage, site.name, _answer_at_worker, site.name, request.text)
            else:
                threads = cluster.threads(site.name, spare) if cluster else spare
                owner = replace(self.own[site.name], data=None, threads=threads)
                call = (_answer_own, owner, held[site.name], request)
                submit = cluster.near(site.name) if cluster else self.runner.submit
                future = submit(stage, *call)
            pending[future] = [site], request
        if summed and isinstance(request := summed[0][1], SumsRequest):
            sites = {site.name: site for site, _ in summed}
            for future, names in self._batches.send([self.own[name] for name in sites], request):
                pending[future] = [sites[name] for name in names], request
        return pending

    def _replies(self, pending: _Pending) -> Iterator[tuple[str, Answer | SiteError]]:
        while pending:
            stranded = []
            for future in self.runner.as_completed(list(pending)):
                sites, request = pending.pop(future)
                try:
                    replies = self._reply(future, sites, request)
                except Stranded:
                    stranded += [(site, request) for site in sites]
                else:
                    yield from zip((site.name for site in sites), replies, strict=True)
            if stranded and self._cluster:
                self._cluster.regroup()
                pending = self._send(stranded)

    def _reply(
        self, future: Future, sites: list[Site], request: Request
    ) -> Sequence[Answer | SiteError]:
        site = sites[0]
        try:
            result = self._cluster.take(future, site.name) if self._cluster else future.result()
        except SiteError as error:
            return [error] * len(sites)
        if _is_batched(site, request):
            return list(result)
        if not site.remote:
            made, ledger = result
            self.own[site.name] = replace(self.own[site.name], ledger=ledger)
            return [made]
        try:
            return [read_answer(result, request, site.name)]
        except DmcError as error:
            return [SiteError(f"Its answer cannot be used: {error}.")]


def _is_batched(site: Site, request: Request) -> bool:
    return isinstance(request, SumsRequest) and not site.remote


def _answer_own(site: LocalSite, data: Any, request: Request) -> tuple[Answer, Ledger | None]:
    """A ledger in memory goes back to the caller, since the next task may run elsewhere."""
    path = site.ledger.path if site.ledger else None
    if path and not path.parent.is_dir():
        raise DmcError(
            f"Site {site.name!r} was given to a worker that does not share this machine's disk. "
            "Write the run to a shared folder, or serve the site with `dmc worker`."
        )
    return answer(replace(site, data=data), request), site.ledger


def _answer_at_worker(name: str, request: str) -> str:
    from distributed import get_worker, secede

    site = getattr(get_worker().plugins.get(PLUGIN), "site", None)
    if site is None or site.name != name:
        raise SiteError("The worker that claims it was not started by `dmc worker`.")
    secede()  # A task that is stuck on a dead disk cannot be stopped, and must not block others.
    return answer_text(site, request)
