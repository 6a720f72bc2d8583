"""Starting and reaching Dask clusters for the commands."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from distributed import Client, Scheduler, SpecCluster, Worker, WorkerPlugin

from dmc_dask.dataflow.runner import site_resource
from dmc_dask.dataflow.sites import PLUGIN, Holding, Site
from dmc_dask.errors import DmcError
from dmc_dask.mixture.source import allowed_threads, serial_blas

LOOPBACK = "127.0.0.1"
MAX_EMBEDDED_WORKERS = 16
_CAPACITY = 1000  # a resource is also a semaphore, and this one is never meant to block


@contextmanager
def connect(scheduler: str | None, sites: Sequence[Site] = ()) -> Iterator[Client]:
    """A current client: of that scheduler, or of an embedded cluster with a worker per site."""
    if scheduler:
        with _remote(scheduler) as client:
            yield client
        return
    n_workers = min(max(len(sites), 1), MAX_EMBEDDED_WORKERS)
    threads = -(-allowed_threads() // n_workers)
    workers = {}
    for i in range(n_workers):
        held = sites[i::n_workers]
        options = _worker_options([site.name for site in held], threads) | {"memory_limit": 0}
        workers[held[0].name if len(held) == 1 else i] = {
            "cls": Worker,
            "options": options | {"protocol": "inproc"},
        }
    # Dask's dashboard listens on every interface unless it is given an address.
    options = {
        "protocol": "inproc",
        "dashboard": True,
        "dashboard_address": f"{LOOPBACK}:{_dashboard_port()}",
    }
    with (
        serial_blas(),
        SpecCluster(
            workers, {"cls": Scheduler, "options": options}, silence_logs=logging.CRITICAL
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def dashboard_link(client: Client) -> str:
    if client.cluster is None:
        return str(client.dashboard_link)
    return f"http://{LOOPBACK}:{client.scheduler_info()['services']['dashboard']}/status"


class SitePlugin(WorkerPlugin):
    """Carries a site's path and policy on its own worker; it is never sent anywhere."""

    name = PLUGIN

    def __init__(self, holding: Holding) -> None:
        self.holding = holding


def serve(scheduler: str, holding: Holding, on_ready: Callable[[], None]) -> None:
    """Run a site's worker until it is stopped or its scheduler closes."""

    async def run() -> None:
        options = _worker_options([holding.name], holding.threads)
        plugins = (SitePlugin(holding),)
        async with Worker(
            scheduler, name=holding.name, plugins=plugins, death_timeout=60, **options
        ) as worker:
            loop = asyncio.get_running_loop()
            for number in (signal.SIGINT, signal.SIGTERM):
                with suppress(NotImplementedError):  # Windows
                    loop.add_signal_handler(number, lambda: loop.create_task(worker.close()))
            on_ready()
            await worker.finished()

    try:
        with serial_blas():
            asyncio.run(run())
    except (TimeoutError, RuntimeError) as error:
        cause = error.__cause__ or error
        raise DmcError(f"The worker could not join the scheduler at {scheduler}: {cause}") from None


def _worker_options(sites: Sequence[str], threads: int) -> dict[str, Any]:
    resources = {site_resource(name): _CAPACITY for name in sites}
    return {"nthreads": threads, "resources": resources, "dashboard_address": f"{LOOPBACK}:0"}


def _remote(scheduler: str) -> Client:
    try:
        return Client(scheduler, timeout=10)
    except (OSError, ValueError):
        raise DmcError(f"No Dask scheduler answers at {scheduler}. Check the address.") from None


def _dashboard_port() -> int:
    """Dask's usual port if it is free, else any."""
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK, 8787))
        except OSError:
            return 0
    return 8787
