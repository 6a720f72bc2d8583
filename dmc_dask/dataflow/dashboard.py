"""The `dmc` tab of Dask's dashboard: runs log events, and the scheduler draws the latest.

Dask documents no way to add a page (dask/distributed#3503), so all that depends on its layout is
here, and a failure in any of it costs only the page.
"""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from distributed import Client, SchedulerPlugin
from tornado import web
from tornado.ioloop import IOLoop

if TYPE_CHECKING:
    from dmc_dask.coordinator.progress import Board

TOPIC = PAGE = "dmc"
EVENT_VERSION = 1
MAX_RUNS = 4
_INTERVAL = 0.25  # the least seconds between a run's events
_HEARTBEAT = 10  # and the most; after three of these, its client is taken to be gone
_LAST_WORD = 1.0  # how long a run that has ended waits for its last event to be sent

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
    _app: Any = None

    async def start(self, scheduler: Any) -> None:
        if _has_dashboard(scheduler):
            self._add_page(scheduler)

    async def close(self) -> None:
        if self._app:
            self._app.stop()

    def _add_page(self, scheduler: Any) -> None:
        from bokeh.application.handlers import FunctionHandler
        from distributed.dashboard.core import BokehApplication
        from distributed.dashboard.scheduler import template_variables

        dasks = scheduler.http_application.applications[0]
        variables = template_variables(scheduler)
        self._app = BokehApplication({f"/{PAGE}": _page}, scheduler, dasks.prefix, variables)
        scheduler.http_application.add_application(self._app)
        self._app.initialize(IOLoop.current())
        self._app.start()
        for context in (*dasks.applications.values(), *self._app.applications.values()):
            context.application.add(FunctionHandler(_add_tab))


class DashboardOnDemand(DmcPage):
    """Gives a scheduler without a dashboard one, with the tab, when a page is first asked for.

    Loading Bokeh takes longer than many a run, and most runs are never looked at.
    """

    async def start(self, scheduler: Any) -> None:
        server, add_page = scheduler.http_application, self._add_page

        class FirstVisit(web.RequestHandler):
            async def get(self) -> None:
                pages = await asyncio.to_thread(import_module, "distributed.dashboard.scheduler")
                if stand_in in server.applications:  # else another visit was quicker
                    server.applications.remove(stand_in)
                    pages.connect(server, scheduler.http_server, scheduler)
                    add_page(scheduler)
                self.redirect("/" + (self.request.uri or "").lstrip("/\\"))

        server.add_application(stand_in := web.Application([(".*", FirstVisit)]))


def _has_dashboard(dask_scheduler: Any) -> bool:
    """Not if its owner has turned it off, or Bokeh is missing."""
    return bool(dask_scheduler.http_application.applications)


def _add_tab(document: Any) -> None:
    if pages := document.template_variables.get("pages"):
        document.template_variables["pages"] = [*pages, PAGE]


def _page(scheduler: Any, variables: dict[str, Any], document: Any) -> None:
    from bokeh.models.widgets.markups import Div
    from distributed.dashboard.components.scheduler import env

    from dmc_dask.report.live import STYLE, show_runs

    # The reports' charts, as markup in which every name is escaped.
    view = Div(disable_math=True, sizing_mode="stretch_width", stylesheets=[STYLE])
    shown = None

    def update() -> None:
        nonlocal shown
        if (runs := latest_runs(scheduler.get_events(TOPIC), time.time())) != shown:
            view.text, shown = show_runs(runs), runs

    update()
    document.add_root(view)
    document.add_periodic_callback(update, 400)
    document.title = "Dask: dmc"
    document.template = env.get_template("simple.html")
    document.template_variables.update(variables)
