"""Starting and reaching Dask clusters for the commands."""

from __future__ import annotations

import logging
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import dask
from distributed import Client, Scheduler, SpecCluster

from dmc_dask.dataflow.access import Access, secured
from dmc_dask.dataflow.dashboard import PAGE, install
from dmc_dask.dataflow.sites import Site
from dmc_dask.dataflow.worker import LOOPBACK, PromptWorker, worker_options
from dmc_dask.errors import DmcError
from dmc_dask.mixture.source import allowed_threads, serial_blas

MAX_EMBEDDED_WORKERS = 16
_CONNECT_SECONDS = 10


@contextmanager
def connect(access: Access | None = None, sites: Sequence[Site] = ()) -> Iterator[Client]:
    """A current client: of the scheduler, or of an embedded cluster with a worker per site."""
    access = access or Access()
    with (
        dask.config.set(access.config()),
        _remote(access.scheduler) if access.scheduler else _embedded(sites) as client,
    ):
        yield client


def dashboard_link(client: Client) -> str:
    """Of the dmc tab, or of Dask's first page where the scheduler cannot serve that."""
    page = PAGE if install(client) else "status"
    if client.cluster is None:
        return re.sub("status$", page, str(client.dashboard_link))
    return f"http://{LOOPBACK}:{client.scheduler_info()['services']['dashboard']}/{page}"


@contextmanager
def _embedded(sites: Sequence[Site]) -> Iterator[Client]:
    n_workers = min(max(len(sites), 1), MAX_EMBEDDED_WORKERS)
    threads = -(-allowed_threads() // n_workers)
    workers = {}
    for i in range(n_workers):
        held = sites[i::n_workers]
        options = worker_options([site.name for site in held], threads)
        workers[held[0].name if len(held) == 1 else i] = {
            "cls": PromptWorker,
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


@contextmanager
def _remote(scheduler: str) -> Iterator[Client]:
    address, security = secured(scheduler, "client")
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # the command reports faults
    try:
        client = Client(address, security=security, timeout=_CONNECT_SECONDS)
    except (OSError, ValueError):
        also = ", and that its CA signed the certificate" if security.require_encryption else ""
        raise DmcError(
            f"No Dask scheduler answers at {address}. Check the address{also}."
        ) from None
    try:
        yield client
    finally:
        client.close(timeout=2)


def _dashboard_port() -> int:
    """Dask's usual port if it is free, else any."""
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK, 8787))
        except OSError:
            return 0
    return 8787
