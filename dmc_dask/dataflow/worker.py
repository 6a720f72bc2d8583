"""A site's worker, as `dmc worker` runs it."""

from __future__ import annotations

import asyncio
import logging
import signal
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from importlib import import_module
from typing import Any

import dask
from distributed import Client, SchedulerPlugin, Worker, WorkerPlugin
from distributed.utils import get_ip

from dmc_dask import __version__
from dmc_dask.dataflow.access import Access, host_and_port, refuse_plain_text, secured
from dmc_dask.dataflow.dashboard import DmcPage
from dmc_dask.dataflow.watch import PLUGIN, VERSION_FIELD, site_resource
from dmc_dask.errors import DmcError
from dmc_dask.io.atomic import sweep
from dmc_dask.kernels.threads import serial_blas
from dmc_dask.site.answer import site_log
from dmc_dask.site.local import LocalSite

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

    def __init__(self, site: LocalSite) -> None:
        self.site = site


class KeepSites(SchedulerPlugin):
    """An adaptive cluster would shut an idle site's worker down, and could not start it again."""

    name = "dmc-keep-sites"
    idempotent = True

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        return [worker for worker in workers if VERSION_FIELD not in worker.extra]


def worker_options(sites: Sequence[str], threads: int) -> dict[str, Any]:
    return {
        "nthreads": threads,
        "resources": {site_resource(name): _CAPACITY for name in sites},
        "dashboard_address": f"{LOOPBACK}:0",  # else its HTTP pages are on every interface
        "memory_limit": 0,  # Dask cannot spill records, so it would only pause for good
    }


def serve(
    access: Access, site: LocalSite, listen: str | None = None, contact: str | None = None
) -> None:
    """Run a site's worker until it is stopped or its scheduler closes.

    listen: by default any port of the interface that leads to the scheduler.
    contact: where others reach it, if that differs.
    """
    import_module("dmc_dask.dataflow.route")  # a task's imports would hold up the heartbeat
    with dask.config.set(access.config()), serial_blas():
        scheduler, security = secured(access.scheduler or "", "worker")
        protocol = scheduler.partition("://")[0].replace("gateway", "tls")
        options = worker_options([site.name], site.threads) | {
            "name": site.name,
            "protocol": protocol,
            "security": security,
            "plugins": (SitePlugin(site),),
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
            asyncio.run(_work(scheduler, options, site))
        except (TimeoutError, RuntimeError) as error:
            raise DmcError(_not_joined(site.name, scheduler, error)) from None


async def _work(scheduler: str, options: dict[str, Any], site: LocalSite) -> None:
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task and site.home

    def stop() -> None:
        # A wrapper such as `timeout` sends its signal twice, which would cut the closing off.
        if not task.cancelling():
            _mute("Failed to communicate with scheduler")  # for a heartbeat that is under way
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError):  # Windows
            loop.add_signal_handler(number, stop)
    with suppress(asyncio.CancelledError):
        await _register_plugins(scheduler, options)
        async with PromptWorker(scheduler, **options) as worker:
            sweep(site.home)
            site_log.info("Site %s is ready. Its labels and logs stay in its home.", site.name)
            await worker.finished()
    site_log.info("The worker has stopped.")


async def _register_plugins(scheduler: str, options: dict[str, Any]) -> None:
    """Before the worker joins, so that it is on the dashboard and cannot be shut down at once."""
    security = copy(options["security"])
    security.tls_client_cert = security.tls_worker_cert
    security.tls_client_key = security.tls_worker_key
    link = {"security": security, "timeout": options["death_timeout"], "set_as_default": False}
    try:
        client = await Client(scheduler, asynchronous=True, **link)
    except OSError:
        raise TimeoutError from None
    async with client:
        try:
            await client.register_plugin(KeepSites())
        except Exception:
            site_log.info(
                "The scheduler lacks dmc-dask, so an adaptive cluster may stop this site."
            )
        with suppress(Exception):  # A site does not need the page.
            await client.register_plugin(DmcPage())


def _log_plainly() -> None:
    """A line for each thing that the site does, and of Dask's own only the warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    site_log.handlers = [handler]
    site_log.setLevel(logging.INFO)
    logging.getLogger("distributed").setLevel(logging.WARNING)
    # That is a dump of an error which we log in a line, and which the coordinator gets anyway.
    _mute("Compute Failed")


def _mute(start: str) -> None:
    logging.getLogger("distributed.worker").addFilter(
        lambda record: not str(record.msg).startswith(start)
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
