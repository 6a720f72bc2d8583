"""Starting and reaching Dask clusters for the commands."""

from __future__ import annotations

import logging
import re
import signal
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import dask
from distributed import Client, Nanny, Scheduler, Security, SpecCluster

from dmc_dask.coordinator.sites import Site
from dmc_dask.dataflow.access import Access, secured
from dmc_dask.dataflow.dashboard import PAGE, DashboardOnDemand, install
from dmc_dask.dataflow.worker import LOOPBACK, PromptWorker, worker_options
from dmc_dask.errors import DmcError
from dmc_dask.kernels.threads import allowed_threads, serial_blas

MAX_EMBEDDED_WORKERS = 16
MANY_SITES = 100  # from here, worker processes repay their start
_CONNECT_SECONDS = 10
# At Dask's 10 and 20 ms, the timers of a worker per site cost as much as the scheduling itself.
_SLOW_TIMERS = {
    "distributed.worker.profile.interval": "200ms",
    "distributed.admin.tick.interval": "500ms",
}


class _ChildWorker(PromptWorker):
    """A terminal sends Ctrl-C to every process, but it is the command that closes its cluster."""

    def __init__(self, *args: Any, **options: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        super().__init__(*args, **options)


@contextmanager
def connect(access: Access | None = None, sites: Sequence[Site] = ()) -> Iterator[Client]:
    """A current client: of the scheduler, or of an embedded cluster with a worker per site."""
    access = access or Access()
    # After Ctrl-C, asyncio would print a traceback for each result that nobody fetched.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    with (
        dask.config.set(access.config()),
        _remote(access) if access.scheduler else _embedded(sites) as client,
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
    cores, security = allowed_threads(), None
    if len(sites) >= MANY_SITES and cores > 1:
        # Small fits are mostly Python, which threads cannot share out. TLS keeps out other users.
        security = Security.temporary()
        link: dict[str, Any] = {"protocol": "tls", "host": LOOPBACK, "security": security}
        options = worker_options((), 1) | link
        options |= {"worker_class": _ChildWorker, "silence_logs": logging.CRITICAL}
        count = min(cores, MAX_EMBEDDED_WORKERS)
        workers: dict[Any, Any] = {i: {"cls": Nanny, "options": options} for i in range(count)}
    else:
        link, workers = {"protocol": "inproc"}, _threads_by_site(sites, cores)
    warnings.filterwarnings("ignore", "Port 8787 is already in use")  # it then takes a free one
    # Dask's dashboard listens on every interface unless it is given an address.
    dashboard = {
        "dashboard_address": f"{LOOPBACK}:8787",
        "dashboard": False,
        "plugins": [DashboardOnDemand()],
    }
    scheduler = {"cls": Scheduler, "options": link | dashboard | {"port": 0}}
    with (
        dask.config.set(_SLOW_TIMERS),
        serial_blas(),
        SpecCluster(
            workers, scheduler, security=security, silence_logs=logging.CRITICAL
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def _threads_by_site(sites: Sequence[Site], cores: int) -> dict[Any, Any]:
    n_workers = min(max(len(sites), 1), MAX_EMBEDDED_WORKERS)
    workers = {}
    for i in range(n_workers):
        held = sites[i::n_workers]
        options = worker_options([site.name for site in held], -(-cores // n_workers))
        workers[held[0].name if len(held) == 1 else i] = {
            "cls": PromptWorker,
            "options": options | {"protocol": "inproc"},
        }
    return workers


@contextmanager
def _remote(access: Access) -> Iterator[Client]:
    address, security = secured(access.scheduler or "", "client")
    for name in ("distributed", "distributed.client"):  # the command reports faults itself
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        patience = min(access.timeout or _CONNECT_SECONDS, _CONNECT_SECONDS)
        client = Client(address, security=security, timeout=patience)
    except (OSError, ValueError):
        also = ", and that its CA signed the certificate" if security.require_encryption else ""
        raise DmcError(
            f"No Dask scheduler answers at {address}. Check the address{also}."
        ) from None
    try:
        yield client
    finally:
        with suppress(TimeoutError):  # a silent scheduler
            client.close(timeout=2)
