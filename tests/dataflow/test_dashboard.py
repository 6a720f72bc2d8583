import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from urllib.request import urlopen

import numpy as np
import pytest
from distributed import Client, SchedulerPlugin

from dmc_dask import Consensus, DmcError, Site
from dmc_dask.coordinator.progress import Board
from dmc_dask.dataflow import dashboard
from dmc_dask.dataflow.cluster import connect, dashboard_link
from dmc_dask.dataflow.dashboard import EVENT_VERSION, TOPIC, latest_runs
from dmc_dask.dataflow.runner import session
from dmc_dask.protocol.messages import ReleaseAnswer
from dmc_dask.report.live import show_runs
from tests.browser import SITE, open_page
from tests.clusters import SITES, Cluster, until, write_sites
from tests.report.pages import Page, fit, records
from tests.site.asking import release_request

TWO = {"north": records(300, 0), "south": records(200, 1)}


@contextmanager
def local_client(**scheduler):
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, scheduler_kwargs=scheduler, **options) as client:
        yield client


@pytest.fixture
def client():
    with local_client() as client:
        yield client


def ended(client, n=1):
    """The last events of n runs, once all are over."""

    def over():
        runs = latest_runs(client.get_events(TOPIC), 0)
        return len(runs) == n and all(run["state"] != "running" for run in runs) and runs

    return until(over, "the last events")


def fetch(url):
    with urlopen(url, timeout=60) as response:
        return response.read().decode()


def test_the_tab_agrees_with_the_summary(client):
    with pytest.warns(match="'tiny' is left out"):
        fitted = fit(TWO | {"tiny": records(5, 2)}, rounds=1)
    (run,), summary = ended(client), fitted.summary_
    assert run["state"] == "finished" and run["states"] == {"answered": 2, "left out": 1}
    for row in run["sites"][:2]:
        site = summary["sites"][row["name"]]
        assert (row["records"], row["bytes_sent"]) == (site["records"], site["bytes_sent"])
        assert row["privacy"]["log_privacy_bits"] == site["privacy"]["log_privacy_bits"]
    assert "records" not in run["sites"][2]  # its count has not passed the gate
    assert list(run["convergence"]) == summary["convergence"]
    assert list(run["weights"]) == fitted.weights_.tolist()
    stages = set(client.cluster.scheduler.task_prefixes)
    assert stages >= {"fit-site", "mean-model", "draw-virtual", "restart", "converge", "round"}
    until(lambda: all(t.name != "dmc-dashboard" for t in threading.enumerate()), "the thread's end")


def test_two_runs_share_the_tab(client):
    labelings = np.tile(np.arange(60)[:, None] % 3, 3)
    with ThreadPoolExecutor() as pool:
        fitting, combining = pool.submit(fit, TWO), pool.submit(Consensus(3).fit, labelings)
    runs = {run["title"]: run for run in ended(client, 2)}
    assert runs["Consensus"]["candidates"] == combining.result().candidates_
    assert runs["Fit"]["records"] == fitting.result().summary_["records"]


def test_a_failure_is_shown_without_its_message(client, tmp_path):
    (tmp_path / "secret.csv").write_text("a,b\n" + "1,2\n" * 50 + "1,Mrs Smith\n")
    with pytest.raises(DmcError):
        fit({"a": tmp_path / "secret.csv"})
    assert ended(client)[0]["state"] == "failed"
    assert not re.search("Smith|secret", json.dumps(client.get_events(TOPIC)))


def test_an_absent_site_is_shown_as_lost(client):
    with pytest.warns(match="away"):
        fit(TWO | {"away": None}, min_sites=2)
    assert ended(client)[0]["states"] == {"released": 2, "lost": 1}


class Broken(SchedulerPlugin):
    name, idempotent = "broken", True

    def start(self, scheduler):
        raise ModuleNotFoundError("dmc_dask")


def test_a_scheduler_that_cannot_serve_the_page_fails_no_run(client, monkeypatch):
    monkeypatch.setattr(dashboard, "DmcPage", Broken)
    assert dashboard_link(client).endswith("/status")
    assert fit(TWO).n_components_ == 3


def test_a_scheduler_without_bokeh_fails_no_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed.dashboard.scheduler", None)
    with local_client() as client:
        assert fit(TWO).n_components_ == 3
        assert "needs bokeh" in fetch(dashboard_link(client))


def test_a_run_does_not_wait_for_its_events(client, monkeypatch):
    stuck = threading.Event()
    monkeypatch.setattr(client, "log_event", lambda *_: stuck.wait() / 0)
    try:
        assert fit(TWO).n_components_ == 3
    finally:
        stuck.set()


def test_the_embedded_cluster_links_to_the_tab():
    with connect(sites=[Site("a", TWO["north"])]) as client:
        link = dashboard_link(client)
        assert link.endswith("/dmc") and "Dask Diagnostic UI" in fetch(link)
        assert fetch(link.replace("/dmc", "/workers")).count('href="dmc"') == 1


def test_the_embedded_cluster_loads_bokeh_only_for_a_visitor():
    code = """
import sys, urllib.request
from dmc_dask.dataflow.cluster import connect, dashboard_link
with connect() as client:
    link = dashboard_link(client)
    assert "bokeh" not in sys.modules
    assert urllib.request.urlopen(link.removesuffix("dmc")).url.endswith("/status")
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_tab_follows_a_dashboard_prefix():
    with local_client(http_prefix="/behind") as client:
        assert 'href="dmc"' in fetch(dashboard_link(client).replace("/dmc", "/behind/dmc"))


def test_an_event_is_small_with_a_thousand_sites_and_lists_the_stragglers():
    release, board = fit(TWO).releases_[0], Board()
    names = [f"site {i}" for i in range(1000)]
    board.show(title="Fit", state="running")
    board.asked((Site(name), release_request()) for name in names)
    for name in names[:-1]:
        board.answered(name, ReleaseAnswer(release=replace(release, site=name)))
    board.refitted(np.arange(10_000.0), np.full(5000, 1 / 5000))
    event = board.snapshot()
    assert len(json.dumps(event)) < 25_000 and event["records"] == 999 * 300
    text = Page(show_runs([event])).text
    assert "999 released, 1 fitting" in text and "Gate site 999 fitting" in text


def test_runs_under_way_come_first_and_silent_ones_say_so():
    states = ["running", "running", *["finished"] * 5]
    events = [
        (100 * (i > 0), {"version": EVENT_VERSION, "run": i, "state": state})
        for i, state in enumerate(states)
    ]
    foreign = [(100, "text"), (100, {"version": EVENT_VERSION + 1})]
    assert [run["run"] for run in latest_runs(events + foreign, 101)] == [1, 6, 5, 4]
    assert latest_runs(events[:1], 101)[0]["state"] == "out of contact"


@pytest.mark.slow
def test_the_page_follows_a_run_in_a_browser(client):
    link = dashboard_link(client)
    with open_page(link.removesuffix("dmc")) as page:
        page.goto(link.replace("/dmc", "/system"))
        page.get_by_role("link", name="dmc").click()
        page.get_by_text("No run yet").wait_for()
        with session("Waiting") as (_, progress):
            progress.board.asked([(SimpleNamespace(name=SITE), release_request())])
            row = page.locator("[data-state=running] tr", has_text="fitting")
            assert row.locator("td").first.inner_text() == SITE
        Consensus(3).fit(np.tile(np.arange(60)[:, None] % 3, 3))
        page.locator("[data-state=finished] .candidates", has_text="(chosen)").wait_for()


@pytest.mark.slow
def test_the_printed_link_shows_remote_sites_in_a_browser(tmp_path):
    write_sites(tmp_path)
    with Cluster(tmp_path) as cluster:
        cluster.ensure(SITES, ["compute"])
        options = ("--scheduler", cluster.address, "--site", ",".join(SITES))
        command = cluster.dmc("fit", *options, "-k", 3, "-o", "run").wait_for("/dmc")
        link = re.search(r"Dashboard: (\S+)", command.output)[1]
        with open_page(link.removesuffix("dmc")) as page:
            page.goto(link)
            command.succeeds()
            card = page.locator("[data-state=finished]")
            card.locator(".convergence polyline").wait_for(state="attached")
            for name in SITES:
                assert re.search(rf"{name}\s+labelled\s+400\s+[\d.]+ kB", card.inner_text())
            assert card.locator(".sizes i").count() == 3
