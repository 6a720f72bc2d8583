import json
import re
import signal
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
from dmc_dask.io.certificates import write_certificates
from dmc_dask.protocol.messages import ReleaseAnswer
from dmc_dask.report.live import live_contents
from tests.browser import NAMES, SITE, assert_readable, open_page
from tests.clusters import SITES, Processes, free_port, until, write_sites
from tests.report.pages import Page, fit, records
from tests.site.asking import release_request

pytestmark = pytest.mark.slow

GONE = "net::ERR_"  # how the browser logs a request to a scheduler that has stopped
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
    fitted = fit(TWO | {"tiny": records(5, 2)}, rounds=1)
    (run,), summary = ended(client), fitted.summary_
    assert run["state"] == "finished" and run["states"] == {"answered": 3}
    for row in run["sites"][:2]:
        site = summary["sites"][row["name"]]
        assert (row["records"], row["bytes_sent"]) == (site["records"], site["bytes_sent"])
        assert row["privacy"]["log_privacy_bits"] == site["privacy"]["log_privacy_bits"]
    assert list(summary["small_sites"]) == [run["sites"][2]["name"]]
    assert list(run["rounds"]) == summary["rounds"]["convergence"]
    assert list(run["convergence"]) == summary["convergence"]
    assert list(run["weights"]) == fitted.weights_.tolist()
    stages = set(client.cluster.scheduler.task_prefixes)
    assert stages >= {"fit-site", "mean-model", "draw-virtual", "restart", "converge", "sum-sites"}
    until(lambda: all(t.name != "dmc-dashboard" for t in threading.enumerate()), "the thread's end")


def test_a_card_has_the_range_of_k(client):
    fit(TWO, range(2, 4), rounds=0)
    assert ended(client)[0]["k"] == "2 to 3"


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
    (run,) = ended(client)
    assert run["state"] == "failed" and run["k"] == "3"
    assert "Site a stopped the run (refusal: records)." in Page(live_contents([run], {})).text
    assert not re.search("Smith|secret", json.dumps(client.get_events(TOPIC)))


def test_an_interrupted_run_is_no_failure_and_leaves_no_site_at_work(client):
    with pytest.raises(KeyboardInterrupt), session("Fit") as (_, progress):
        progress.board.asked([(Site("a"), release_request())])
        raise KeyboardInterrupt
    (run,) = ended(client)
    assert run["state"] == "interrupted" and run["states"] == {"no answer yet": 1}


def test_an_absent_site_is_shown_as_lost(client):
    with pytest.warns(match="away"):
        fit(TWO | {"away": None}, min_sites=2)
    assert ended(client)[0]["states"] == {"answered": 2, "lost": 1}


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
        assert link.endswith("/dmc") and "No run yet" in fetch(link)
        assert fetch(link.replace("/dmc", "/workers")).count('href="dmc"') == 1


def test_the_embedded_cluster_loads_bokeh_only_for_a_visitor_of_dask_s_pages():
    code = """
import sys, urllib.request
from dmc_dask.dataflow.cluster import connect, dashboard_link
with connect() as client:
    link = dashboard_link(client)
    assert urllib.request.urlopen(link).status == 200 and "bokeh" not in sys.modules
    assert urllib.request.urlopen(link.removesuffix("dmc")).url.endswith("/status")
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_tab_follows_a_dashboard_prefix():
    with local_client(http_prefix="/behind") as client:
        link = dashboard_link(client)
        assert "No run yet" in fetch(link.replace("/dmc", "/behind/dmc"))
        assert 'href="dmc"' in fetch(link.replace("/dmc", "/behind/workers"))


def test_an_event_is_small_with_a_thousand_sites_and_lists_the_stragglers():
    release, board = fit(TWO).releases_[0], Board()
    names = [f"site {i}" for i in range(1000)]
    board.show(title="Fit", state="running", started=0)
    board.asked((Site(name), release_request()) for name in names)
    for name in names[:-1]:
        board.answered(name, ReleaseAnswer(release=replace(release, site=name)))
    board.refitted(np.arange(10_000.0), np.full(5000, 1 / 5000))
    event = board.snapshot()
    assert len(json.dumps(event)) < 25_000 and event["records"] == 999 * 300
    text = Page(live_contents([event], {})).text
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


def test_the_page_follows_a_run_in_a_browser(client):
    link, long = dashboard_link(client), "w" * 80
    with open_page(link.removesuffix("dmc")) as page:
        page.goto(link.replace("/dmc", "/system"))
        page.get_by_role("link", name="dmc").click()
        page.get_by_text("No run yet").wait_for()
        with session("Waiting") as (_, progress), progress.stage("Round 3", 2) as step:
            progress.board.show(name=NAMES[1], k="4")
            sites = [SimpleNamespace(name=name) for name in (SITE, long)]
            progress.board.asked((site, release_request()) for site in sites)
            progress.board.rounds([-9, -8, -7.5], [0.5, 0.3, 0.1, 0.1])
            step()
            card = page.locator("[data-state=running]", has_text="Round 3: 1 of 2")
            assert card.locator("tr", has_text="fitting").first.inner_text().startswith(SITE)
            assert NAMES[1] in card.inner_text() and "k = 4. Started" in card.inner_text()
            assert card.locator(".rounds circle").count() == 3
            assert_readable(page)
        Consensus(3).fit(np.tile(np.arange(60)[:, None] % 3, 3))
        page.locator("[data-state=finished] .candidates", has_text="(chosen)").wait_for()


def test_the_page_of_an_embedded_cluster_keeps_the_end_of_the_run(tmp_path):
    with open_page("http://127.0.0.1:", allowed=GONE) as page:
        with connect(sites=[Site("a", TWO["north"])]) as client, session("Fit"):
            page.goto(dashboard_link(client))
            page.locator("[data-state=running]").wait_for()
        page.get_by_text("The scheduler has stopped").wait_for()
        assert page.locator(".card h2").inner_text() == "Fit finished"


def test_the_tab_of_a_tls_cluster_from_the_first_site_to_the_scheduler_s_death(tmp_path):
    write_sites(tmp_path)
    (tmp_path / "east.csv").write_text("x0,x1,x2\n" + "1,2,3\n" * 50 + "1,2,Mrs Smith\n")
    write_certificates(str(tmp_path / "certs"), SITES, 1)
    address, home = f"tls://127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"

    def tls(party):
        files = {"ca-file": "ca", "cert": "cert", "key": "key"}
        return [f"--tls-{option}=certs/{party}/{name}.pem" for option, name in files.items()]

    def start_fit(output, sites):
        where = ("--scheduler", address, "--site", ",".join(sites), *tls("coordinator"))
        return processes.dmc("fit", *where, "-k", 3, "-o", output)

    with Processes(tmp_path) as processes, open_page(f"http://{home}", allowed=GONE) as page:
        scheduler = processes.start(
            "dask", "scheduler", "--host", address, "--dashboard-address", home, *tls("scheduler")
        ).wait_for("dashboard at")
        workers = {
            name: processes.dmc(
                "worker", address, "--site", name, "--data", f"{name}.csv", *tls(name)
            )
            for name in SITES
        }
        workers["north"].wait_for("is ready")
        page.goto(f"http://{home}/dmc")
        page.get_by_text("3 of 3 ready").wait_for()

        start_fit("broken", SITES).fails()
        card = page.locator("[data-state=failed]", has_text="Fit: broken")
        assert re.search(r"east\s+stopped the run: records", card.inner_text())
        assert "fitting" not in card.inner_text() and "Smith" not in page.content()

        workers["east"].kill()
        page.locator("#connected p", has_text="east not ready Its worker has left.").wait_for()
        assert f"Dashboard: http://{home}/dmc" in start_fit("good", SITES[:2]).succeeds()
        card = page.locator("[data-state=finished]", has_text="Fit: good")
        assert re.search(r"north\s+labelled\s+400\s+[\d.]+ kB", card.inner_text())
        assert card.locator("polyline").count() and card.locator(".sizes i").count() == 3

        workers["south"].signal(signal.SIGSTOP)
        start_fit("stuck", SITES[:2])
        page.locator("[data-state=running]", has_text="Fit: stuck").wait_for()
        scheduler.kill()
        page.locator("[data-state='out of contact']", has_text="Fit: stuck").wait_for()
        assert page.locator("[data-state=finished]").count() == 1
        assert not re.search(r"running|fitting\n|\d ready", page.inner_text("main"))
