"""Workers and clients that are killed, frozen, doubled or out of date."""

import json
import os
import signal
import sys
import time

import psutil
import pytest

from dmc_dask import DistributedMixture, Site
from dmc_dask.dataflow.watch import on_version
from dmc_dask.errors import DmcError, SiteError
from dmc_dask.io.labels import open_labels
from dmc_dask.protocol.files import model_json
from tests.clusters import SITES, Cluster, leftovers, until, write_sites

pytestmark = pytest.mark.slow
REMOTE = [Site(name) for name in SITES]
OLD = "import dmc_dask; dmc_dask.__version__ = '0.0.1'; from dmc_dask.cli import main; main()"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("faults")) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    write_sites(running.folder)  # Rewritten files also keep the sites from repeating old answers.
    running.ensure(SITES)
    return running


def expected(cluster, sites=SITES, **settings):
    """The model that threads in this process find."""
    files = [cluster.folder / f"{name}.csv" for name in sites]
    return model_json(DistributedMixture(3, **settings).fit(files).model_)


def fit(cluster, **settings):
    with cluster.client.as_current():
        return DistributedMixture(3, **settings).fit(REMOTE)


def written(cluster, run):
    folder = cluster.folder / run
    return (folder / "model.json").read_text(), json.loads((folder / "summary.json").read_text())


def n_released(cluster):
    return [len(cluster.releases(name)) for name in SITES]


def warm_up(cluster):
    """So that no sound site misses a short deadline for loading its code."""
    cluster.fit("warm", "--rounds", 1, "--force").succeeds()


def wait_until_frozen(worker):
    until(lambda: psutil.Process(worker.popen.pid).status() == psutil.STATUS_STOPPED, "a freeze")


def test_a_second_worker_for_a_site_is_refused_or_named(cluster):
    second = cluster.dmc("worker", cluster.address, "--site", "east", "--data", "east.csv")
    cluster.compute("double", "--resources", "site:east=1")
    assert "already holds site 'east'" in second.fails()
    cluster.wait_for("double")
    with pytest.raises(SiteError, match="Site 'east': 2 workers claim it"):
        fit(cluster)


def test_a_site_on_another_version_does_no_work(cluster):
    cluster.remove("east")
    cluster.site("east", launcher=(sys.executable, "-c", OLD))
    cluster.wait_for("east")
    with pytest.raises(SiteError, match=r"Site 'east': It runs dmc-dask 0\.0\.1"):
        fit(cluster)
    with pytest.warns(UserWarning, match="'east' is left out"):
        assert model_json(fit(cluster, min_sites=2).model_) == expected(cluster, SITES[:2])
    cluster.remove("east")


def test_a_frozen_site_is_named_or_left_out(cluster):
    warm_up(cluster)
    cluster.workers["east"].signal(signal.SIGSTOP)
    failing = cluster.fit("frozen", "--timeout", 10).wait_for("Fitting at the sites")
    cluster.fit("without", "--timeout", 10, "--min-sites", 2).succeeds()
    assert "Site 'east': It has" in failing.fails()
    model, summary = written(cluster, "without")
    assert model == expected(cluster, SITES[:2])
    assert list(summary["left_out"]) == ["east"] and "'east' is left out" in summary["notes"][0]
    cluster.remove("east")
    cluster.ensure(SITES)
    cluster.fit("frozen").succeeds()
    assert written(cluster, "frozen")[0] == expected(cluster)


def test_a_site_that_freezes_after_its_release_holds_nothing_up(cluster):
    # A sum over only two sites would get a whole standard error of noise.
    sites = (*SITES, "west")
    write_sites(cluster.folder, sites, n=300)
    cluster.ensure(sites)
    cluster.fit("warm", "--rounds", 1, "--force", sites=sites).succeeds()
    cluster.trap("east", "sum-site", signal.SIGSTOP)
    cluster.fit("late", "--timeout", 10, "--min-sites", 2, "--rounds", 1, sites=sites).succeeds()
    _, summary = written(cluster, "late")
    assert list(summary["lost"]) == ["east"] and not summary["left_out"]
    assert summary["sites"].keys() == set(sites) and "east" not in summary["remote_labels"]
    assert [cluster["records"] for cluster in summary["clusters"]] == pytest.approx([400] * 3, 0.2)


def test_a_killed_compute_worker_changes_nothing(cluster):
    cluster.ensure(SITES, ["spare"])
    cluster.trap("spare", "virtual-e-step", signal.SIGKILL)
    model = model_json(fit(cluster, n_virtual=400_000).model_)
    assert cluster.workers["spare"].finish() == -signal.SIGKILL
    assert model == expected(cluster, n_virtual=400_000)


@pytest.mark.parametrize("stage", ["fit-site", "sum-site", "label-site"])
def test_a_restarted_site_changes_nothing(cluster, stage):
    cluster.trap("east", stage, signal.SIGKILL)
    run = cluster.fit(stage, "--timeout", 200)
    assert cluster.workers["east"].finish() == -signal.SIGKILL
    cluster.ensure(SITES)
    run.succeeds()
    model, summary = written(cluster, stage)
    assert model == expected(cluster)
    assert open_labels(cluster.folder / "east.dmc" / summary["remote_labels"]["east"])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_client_resumes_without_a_new_release(cluster, number):
    name, before = f"resumed{number}", n_released(cluster)
    cluster.trap("east", "label-site", signal.SIGSTOP)
    run = cluster.fit(name, "--rounds", 1, "--timeout", 1000)
    wait_until_frozen(cluster.workers["east"])
    run.signal(number)
    assert run.finish() == (-number if number == signal.SIGKILL else 128 + number)
    assert "Traceback" not in run.output and not (cluster.folder / name).exists()
    cluster.workers["east"].signal(signal.SIGCONT)
    assert n_released(cluster) == [n + 1 for n in before]
    sums = [cluster.releases(site, ["sums"]) for site in SITES]

    assert "Resuming" in cluster.fit(name, "--rounds", 1).succeeds()
    assert n_released(cluster) == [n + 1 for n in before]
    assert all(sums) and [cluster.releases(site, ["sums"]) for site in SITES] == sums
    model, summary = written(cluster, name)
    assert model == expected(cluster, rounds=1)
    run_id = summary["remote_labels"]["east"].split("/")[1]
    assert not [
        path for path in leftovers(cluster.folder) if name in path.name or run_id in path.name
    ]


def test_resuming_spends_no_privacy_budget(cluster):
    cluster.remove("east")
    cluster.site("east", "--home", "private", "--epsilon", 5, "--budget", 5, "--bounds=-5:25")
    cluster.wait_for("east")
    (cluster.folder / "private/labels").write_text("in the way")
    assert "Labelling" in cluster.fit("spent", sites=["east"]).fails()
    (cluster.folder / "private/labels").unlink()
    cluster.fit("spent", sites=["east"]).succeeds()
    with cluster.client.as_current(), pytest.raises(DmcError, match="budget is spent"):
        DistributedMixture(3).fit([Site("east")])
    cluster.remove("east")


def test_a_failure_to_label_costs_only_the_releases_that_changed(cluster):
    labels = cluster.folder / "east.dmc/labels"
    labels.mkdir(exist_ok=True)
    aside = labels.rename(labels.with_name("aside"))
    labels.write_text("in the way")
    assert "Site 'east'" in cluster.fit("mended", "--seed", 1).fails()
    before = n_released(cluster)
    assert "Site 'east'" in cluster.fit("mended").fails()
    assert n_released(cluster) == [n + 1 for n in before]  # for the other seed

    labels.unlink()
    aside.rename(labels)
    file = cluster.folder / "south.csv"
    old = file.stat()
    file.write_text(file.read_text().replace("1", "2").replace("x2", "x1", 1))
    os.utime(file, ns=(old.st_atime_ns, old.st_mtime_ns))  # the same size and time
    cluster.fit("mended").succeeds()
    assert n_released(cluster) == [before[0] + 1, before[1] + 2, before[2] + 1]
    # Edited records get new noise at their site, so the match is a fresh run at the same sites.
    assert written(cluster, "mended")[0] == model_json(fit(cluster).model_)


def test_two_runs_share_the_cluster(cluster):
    cluster.trap("east", "fit-site", signal.SIGSTOP)  # until both have begun
    runs = [cluster.fit(f"seed{seed}", "--seed", seed, "--timeout", 200) for seed in (1, 2)]
    for run in runs:
        run.wait_for("Fitting at the sites")
    wait_until_frozen(cluster.workers["east"])
    cluster.workers["east"].signal(signal.SIGCONT)
    for seed, run in enumerate(runs, 1):
        run.succeeds()
        assert written(cluster, f"seed{seed}")[0] == expected(cluster, random_state=seed)


def test_an_ensemble_goes_on_without_a_site(cluster):
    for name in SITES:
        file = cluster.folder / f"{name}.csv"
        lines = file.read_text().splitlines()
        file.write_text("".join(f"id{i or ''},{line}\n" for i, line in enumerate(lines)))
    where = ("--scheduler", cluster.address, "--site", "north,south,west", "-k", 3)
    assert (
        "--share-labels"
        in cluster.dmc("ensemble", *where, "-o", "a.zarr", "--min-sites", 2).fails()
    )
    cluster.ensure()
    for name in SITES[:2]:
        cluster.site(name, "--id", "id", "--share-labels")
    cluster.wait_for(*SITES[:2])
    assert "Site 'west'" in cluster.dmc("ensemble", *where, "-o", "views.zarr").fails()
    cluster.dmc("ensemble", *where, "-o", "views.zarr", "--min-sites", 2).succeeds()
    notes = open_labels(cluster.folder / "views.zarr").attrs["consensus"]["notes"]
    assert any("'west' is left out" in note for note in notes)
    cluster.ensure()


def test_a_site_stops_on_request_in_the_middle_of_a_task(cluster):
    stuck = cluster.client.submit(time.sleep, 10_000, resources={"site:east": 1})
    until(lambda: stuck.key in str(cluster.client.call_stack()), "the task to begin")
    east = cluster.workers["east"]
    earlier = east.output  # other tests have made its tasks fail
    east.signal(signal.SIGTERM)
    time.sleep(0.2)
    east.signal(signal.SIGTERM)  # as from a wrapper, while it closes
    try:
        assert east.finish() == 0
    finally:
        stuck.cancel()  # or it would block the site's next worker
    assert "Traceback" not in east.output.removeprefix(earlier)


def test_a_compute_worker_on_another_version_is_named(cluster):
    with pytest.raises(SiteError, match=r"Worker 'east': It runs .* the coordinator 0\.0\.1"):
        cluster.client.submit(on_version, "0.0.1", print, workers=["east"]).result()


def test_nothing_waits_for_a_cluster_that_has_gone(tmp_path):
    write_sites(tmp_path)
    with Cluster(tmp_path) as cluster:
        with cluster.client.as_current(), pytest.raises(DmcError, match="No worker has been able"):
            DistributedMixture(3, timeout=1).fit([tmp_path / "north.csv"])
        cluster.ensure(["north"])
        cluster.trap("north", "fit-site", signal.SIGSTOP)
        run = cluster.fit("run", "--timeout", 1000, sites=["north"])
        wait_until_frozen(cluster.workers["north"])
        hasty = cluster.fit("hasty", "--timeout", 10, sites=["north"]).wait_for("Fitting")
        cluster.scheduler.signal(signal.SIGSTOP)
        assert "scheduler no longer answers" in hasty.fails()
        cluster.scheduler.kill()
        assert "scheduler no longer answers" in run.fails()
        cluster.workers["north"].signal(signal.SIGCONT)
        assert cluster.workers["north"].finish() == 0
