"""Sums over the caller's own sites, many to a task.

A task costs more than a small site's whole answer. Sites keep to their batch and batches to their
worker, so each finds its records on that worker's shelf, and data in memory is sent there once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dmc_dask.coordinator.runner import Future, Runner, is_lazy
from dmc_dask.dataflow.runner import ClientRunner, sent_once
from dmc_dask.io.atomic import absolute
from dmc_dask.io.stamps import is_path
from dmc_dask.protocol.messages import Answer, SumsAnswer, SumsRequest
from dmc_dask.site.answer import answer
from dmc_dask.site.local import LocalSite

_STAGE = "sum-sites"
_THREADED = 2000  # people at a site from which its kernels, which free the GIL, outweigh its Python
_ADDED = SumsAnswer(words=np.empty(0, np.uint64))


class Batches:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._cluster = runner if isinstance(runner, ClientRunner) else None
        self._layout: tuple[str, ...] = ()
        self._shared: dict[tuple[str, ...], Future] = {}

    def send(
        self, sites: Sequence[LocalSite], request: SumsRequest
    ) -> Iterator[tuple[Future, list[str]]]:
        """A future of each batch's answers, with the names of its sites."""
        cluster = self._cluster if self._cluster and self._cluster.layout else None
        if cluster and cluster.layout != self._layout:
            self._layout, self._shared = cluster.layout, {}
        batches = self._batches(sites, request, cluster)
        spare = max(1, self.runner.slots // len(batches))
        if not cluster and len(batches) == 1 < len(sites):
            spare = 1
        for place, batch in enumerate(batches):
            first, names = batch[0].name, [site.name for site in batch]
            if not cluster:
                owners = [replace(site, threads=spare) for site in batch] if spare > 1 else batch
                yield self.runner.submit(_STAGE, _answer_all, owners, request), names
                continue
            submit = cluster.near(first) if cluster.embedded(first) else cluster.on(place)
            if (key := tuple(names)) not in self._shared:
                held = {s.name: absolute(s.data) if is_path(s.data) else s.data for s in batch}
                threads = cluster.threads(first, spare)
                owners = [replace(site, data=None, threads=threads) for site in batch]
                with sent_once():
                    data = cluster.loaded(held).values()
                self._shared[key] = submit("share", _with_data, owners, *data)
            yield submit(_STAGE, _answer_all, self._shared[key], request), names

    def _batches(
        self, sites: Sequence[LocalSite], request: SumsRequest, cluster: ClientRunner | None
    ) -> list[list[LocalSite]]:
        roster = request.roster
        sizes = {site.name: roster.ring[roster.places[site.name]].people for site in sites}
        n_batches = self.runner.slots
        if not cluster and sum(sizes.values()) < _THREADED * len(sites) and request.size < 100_000:
            n_batches = 1
        batches: dict[Any, list[LocalSite]] = {}
        loads = [0] * min(n_batches, len(sites))
        for site in sorted(sites, key=lambda site: -sizes[site.name]):
            place: Any = cluster and cluster.embedded(site.name)
            if not place:
                place = loads.index(min(loads))
                loads[place] += sizes[site.name] + _THREADED // 4
            batches.setdefault(place, []).append(site)
        return list(batches.values())


def _with_data(owners: list[LocalSite], *data: Any) -> list[LocalSite]:
    return [replace(site, data=own) for site, own in zip(owners, data, strict=True)]


def _answer_all(sites: list[LocalSite], request: SumsRequest) -> list[Answer]:
    """The first answer that has words takes on those of the others."""
    answers: list[Answer] = []
    total: np.ndarray | None = None
    for site in sites:
        if is_lazy(site.data) and not site.shelf.key_of(site.name):
            site = replace(site, data=site.data.compute(scheduler="synchronous"))
        made = answer(site, request)
        if isinstance(made, SumsAnswer):
            if total is None:
                total = made.words
            else:
                total += made.words
                made = _ADDED
        answers.append(made)
    return answers
