"""The `dmc` tab of Dask's dashboard: runs log events, and the scheduler draws the latest.

Dask documents no way to add a page (dask/distributed#3503), so all that depends on its layout is
here, and a failure in any of it costs only the page. The tab is plain HTML, not a Bokeh document,
so it opens at once and stays readable after its scheduler has gone.
"""

from __future__ import annotations

import asyncio
import logging
import math
import re
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from distributed import Client, SchedulerPlugin
from tornado import web

from dmc_dask.dataflow.watch import SILENCE, Roster

if TYPE_CHECKING:
    from dmc_dask.coordinator.progress import Board

TOPIC = PAGE = "dmc"
EVENT_VERSION = 2
MAX_RUNS = 4
_INTERVAL = 0.25  # the least seconds between a run's events
_HEARTBEAT = 10  # and the most; after three of these, its client is taken to be gone
_LAST_WORD = 1.0  # how long a run that has ended waits for its last event to be sent
_GLANCE = 0.2  # seconds between looks for news, while a page waits for it

logger = logging.getLogger(__name__)


def install(client: Client) -> bool:
    """Have the scheduler serve the page, if it does not yet; False if it cannot."""
    try:
        client.register_plugin(DmcPage())
        return bool(client.run_on_scheduler(_has_dashboard))
    except Exception:
        logger.debug("The scheduler cannot serve the dmc page", exc_info=True)
        return False


@contextmanager
def publishing(client: Client, board: Board) -> Iterator[None]:
    """Log the board as it changes, from a thread, so that the run never waits for it."""
    ended = threading.Event()

    def publish() -> None:
        if not install(client):
            return
        last, sent = False, 0.0
        try:
            while not last:
                last = ended.wait(_INTERVAL)
                if board.changed.is_set() or time.monotonic() > sent + _HEARTBEAT:
                    client.log_event(TOPIC, {"version": EVENT_VERSION, **board.snapshot()})
                    sent = time.monotonic()
        except Exception:
            logger.debug("The dmc page gets no more events from this run", exc_info=True)

    thread = threading.Thread(target=publish, name="dmc-dashboard", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(_LAST_WORD)


def latest_runs(events: Any, now: float) -> list[dict[str, Any]]:
    """The last event of each of a few runs: those under way first, then the newest."""
    runs = {}
    for logged, event in events:
        if isinstance(event, dict) and event.get("version") == EVENT_VERSION:
            silent = event["state"] == "running" and now - logged > 3 * _HEARTBEAT
            runs[event["run"]] = event | {"state": "out of contact"} if silent else event
    return sorted(reversed(runs.values()), key=lambda run: run["state"] != "running")[:MAX_RUNS]


class DmcPage(SchedulerPlugin):
    """Adds the tab to a scheduler that has a dashboard."""

    name = "dmc-page"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._view = _View(scheduler)
        if _has_dashboard(scheduler):
            self._view.serve(scheduler.http_application.applications[0].prefix)
            _add_tab(scheduler)

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._view.meet(scheduler.workers[worker])

    async def before_close(self) -> None:
        """An open page gets the end of the run before the server goes."""
        self._view.closing = True
        if time.monotonic() < self._view.last_visit + 2 * _HEARTBEAT:
            await asyncio.sleep(3 * _GLANCE)


class DashboardOnDemand(DmcPage):
    """Gives a scheduler without a dashboard the tab, and Dask's pages when one is first asked for.

    Loading Bokeh takes longer than many a run, and most runs are never looked at.
    """

    async def start(self, scheduler: Any) -> None:
        server, self._view = scheduler.http_application, _View(scheduler)

        class FirstVisit(web.RequestHandler):
            async def get(self) -> None:
                pages = await asyncio.to_thread(import_module, "distributed.dashboard.scheduler")
                if stand_in in server.applications:  # else another visit was quicker
                    server.applications.remove(stand_in)
                    pages.connect(server, scheduler.http_server, scheduler)
                    _add_tab(scheduler)
                self.redirect("/" + (self.request.uri or "").lstrip("/\\"))

        self._view.serve("")
        server.add_application(stand_in := web.Application([(".*", FirstVisit)]))


class _View:
    """What the tab shows, drawn once for all its visitors."""

    def __init__(self, scheduler: Any) -> None:
        self.closing, self.last_visit, self.stamp, self.contents = False, -math.inf, "", ""
        self._scheduler, self._drawn, self._looked = scheduler, (), -math.inf
        self._met: set[str] = set()  # the sites that have ever connected
        for worker in scheduler.workers.values():
            self.meet(worker)

    def serve(self, prefix: str) -> None:
        route = (re.escape(f"{prefix}/{PAGE}"), _Tab, {"view": self})
        self._scheduler.http_application.add_handlers(".*", [route])

    def meet(self, worker: Any) -> None:
        if not (roster := _roster([worker])).compute:
            self._met.update(roster.holders)

    def refresh(self) -> None:
        from dmc_dask.report.live import live_contents

        if time.monotonic() - self._looked < _GLANCE / 2 and not self.closing:
            return
        self._looked = time.monotonic()
        state: Any = (latest_runs(self._scheduler.get_events(TOPIC), time.time()), self._sites())
        if state != self._drawn:
            self._drawn, self.stamp, self.contents = state, uuid.uuid4().hex, live_contents(*state)

    def _sites(self) -> dict[str, str]:
        """Why each is not ready to be asked; "" where it is."""
        roster, found = _roster(self._scheduler.workers.values()), {}
        for site in self._met:
            if not (holders := roster.holders.get(site)):
                found[site] = "Its worker has left."
            elif time.time() - roster.workers[holders[0]]["last_seen"] > SILENCE:
                found[site] = "Its worker is silent."
            else:
                found[site] = roster.fault(site) or ""
        return found


def _roster(workers: Iterable[Any]) -> Roster:
    known = {
        w.address: {"resources": w.resources, "last_seen": w.last_seen, **w.extra} for w in workers
    }
    return Roster(known, set())


class _Tab(web.RequestHandler):
    """The page; or, with ?after=STAMP, its contents as soon as they are newer than that."""

    def initialize(self, view: _View) -> None:
        self._view = view

    async def get(self) -> None:
        from dmc_dask.report.live import live_page

        view, seen = self._view, self.get_argument("after", None)
        view.last_visit = asked = time.monotonic()
        view.refresh()
        if seen is None:
            self.write(live_page(view.contents, 3 * _HEARTBEAT))
            return
        while view.stamp == seen and not view.closing and time.monotonic() < asked + _HEARTBEAT:
            await asyncio.sleep(_GLANCE)
            view.refresh()
        self.write({"stamp": view.stamp, "contents": view.contents, "closing": view.closing})


def _has_dashboard(dask_scheduler: Any) -> bool:
    """Not if its owner has turned it off, or Bokeh is missing."""
    return bool(dask_scheduler.http_application.applications)


def _add_tab(scheduler: Any) -> None:
    """Link to the page from the bar at the top of Dask's own."""
    from bokeh.application.handlers import FunctionHandler

    def add(document: Any) -> None:
        if pages := document.template_variables.get("pages"):
            document.template_variables["pages"] = [*pages, PAGE]

    for context in scheduler.http_application.applications[0].applications.values():
        context.application.add(FunctionHandler(add))
