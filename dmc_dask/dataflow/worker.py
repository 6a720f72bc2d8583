"""A site's worker, as `dmc worker` runs it."""

from __future__ import annotations

import asyncio
import logging
import signal
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import dask
from distributed import Worker, WorkerPlugin
from distributed.utils import get_ip

from dmc_dask import __version__
from dmc_dask.dataflow.access import Access, host_and_port, refuse_plain_text, secured
from dmc_dask.dataflow.sites import PLUGIN, Holding, site_log
from dmc_dask.dataflow.watch import VERSION_FIELD, site_resource
from dmc_dask.errors import DmcError
from dmc_dask.io.atomic import sweep
from dmc_dask.kernels.threads import serial_blas

LOOPBACK = "127.0.0.1"
_CAPACITY = 1000  # a resource is also a semaphore, and this one is never meant to block
_JOIN_SECONDS = 60
_CLOSE_SECONDS = 2


class PromptWorker(Worker):
    """Dask's own waits half a minute for a running task, whose result nobody will fetch."""

    def __init__(self, *args: Any, **options: Any) -> None:
        # It would print a traceback whenever the scheduler hangs up first.
        logging.getLogger("distributed.batched").setLevel(logging.WARNING)
        super().__init__(*args, **options)

    async def close(self, timeout: float | None = None, *args: Any, **options: Any) -> Any:
        return await super().close(_CLOSE_SECONDS, *args, **options)


class SitePlugin(WorkerPlugin):
    """Carries a site's path and policy on its own worker; it is never sent anywhere."""

    name = PLUGIN

    def __init__(self, holding: Holding) -> None:
        self.holding = holding


def worker_options(sites: Sequence[str], threads: int) -> dict[str, Any]:
    return {
        "nthreads": threads,
        "resources": {site_resource(name): _CAPACITY for name in sites},
        "dashboard_address": f"{LOOPBACK}:0",  # else its HTTP pages are on every interface
        "memory_limit": 0,  # Dask cannot spill records, so it would only pause for good
    }


def serve(
    access: Access, holding: Holding, listen: str | None = None, contact: str | None = None
) -> None:
    """Run a site's worker until it is stopped or its scheduler closes.

    listen: by default any port of the interface that leads to the scheduler.
    contact: where others reach it, if that differs.
    """
    import_module("dmc_dask.coordinator.flow")  # a task's imports would hold up the heartbeat
    with dask.config.set(access.config()), serial_blas():
        scheduler, security = secured(access.scheduler or "", "worker")
        protocol = scheduler.partition("://")[0]
        options = worker_options([holding.name], holding.threads) | {
            "name": holding.name,
            "protocol": protocol,
            "security": security,
            "plugins": (SitePlugin(holding),),
            "startup_information": {VERSION_FIELD: lambda _: __version__},
            "death_timeout": access.timeout or _JOIN_SECONDS,
        }
        if listen:
            host, port = host_and_port(_full(listen, protocol))
        else:  # left to itself, Dask would listen on every interface
            host, port = get_ip(*host_and_port(scheduler)), 0
        options |= {"host": f"[{host}]" if ":" in host else host, "port": port}
        if contact:
            options["contact_address"] = _full(contact, protocol)
        _log_plainly()
        site_log.info("Connecting to %s", scheduler)
        try:
            asyncio.run(_work(scheduler, options, holding))
        except (TimeoutError, RuntimeError) as error:
            raise DmcError(_not_joined(holding.name, scheduler, error)) from None


async def _work(scheduler: str, options: dict[str, Any], holding: Holding) -> None:
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task and holding.home
    for number in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError):  # Windows
            loop.add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        async with PromptWorker(scheduler, **options) as worker:
            sweep(holding.home)
            site_log.info("Site %s is ready. Its labels and logs stay in its home.", holding.name)
            await worker.finished()
    site_log.info("The worker has stopped.")


def _log_plainly() -> None:
    """A line for each thing that the site does, and of Dask's own only the warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    site_log.handlers = [handler]
    site_log.setLevel(logging.INFO)
    logging.getLogger("distributed").setLevel(logging.WARNING)
    # That is a dump of an error which we log in a line, and which the coordinator gets anyway.
    logging.getLogger("distributed.worker").addFilter(
        lambda record: not str(record.msg).startswith("Compute Failed")
    )


def _full(address: str, protocol: str) -> str:
    if "://" in address and not address.startswith(f"{protocol}://"):
        raise DmcError(f"{address} must use {protocol}://, as the scheduler does.")
    address = address if "://" in address else f"{protocol}://{address}"
    refuse_plain_text(address)
    return address


def _not_joined(site: str, scheduler: str, error: BaseException) -> str:
    cause = error.__cause__ or error
    if "name taken" in str(cause):
        return f"Another worker already holds site {site!r}. Stop it, or rename this site."
    if isinstance(error, TimeoutError):
        return f"No Dask scheduler answers at {scheduler}. Check the address and certificates."
    return f"The worker could not join the scheduler at {scheduler}: {cause}"
