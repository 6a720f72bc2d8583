"""A site's worker runs its own site's requests and nothing else, and is never shut down."""

import asyncio

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_task_stream

from dmc_dask import (
    Consensus,
    DistributedMixture,
    DmcError,
    Mixture,
    Reading,
    Site,
    check,
    describe,
    simulate,
)
from dmc_dask.dataflow.watch import Stranded, Watch, computing
from dmc_dask.protocol.files import model_json
from tests.clusters import Cluster, Processes, until, write_sites

pytestmark = pytest.mark.slow

NAMES = ("north", "south")
REMOTE = [Site(name) for name in NAMES]
RECORDS = np.random.default_rng(0).normal(size=(800, 2)) + 8 * (np.arange(800) % 2)[:, None]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("placement")) as cluster:
        write_sites(cluster.folder, NAMES)
        yield cluster


@pytest.mark.parametrize("compute", [[], ["spare"]], ids=["sites alone", "with compute"])
def test_a_site_runs_only_its_own_requests(cluster, compute):
    cluster.ensure(NAMES, compute)
    parts = [
        da.from_delayed(dask.delayed(np.copy)(p), (100, 2), float) for p in np.split(RECORDS, 8)
    ]
    file, labels = cluster.folder / "north.csv", np.tile(np.arange(600)[:, None] % 3, 4)
    with cluster.client.as_current(), get_task_stream(cluster.client) as stream:
        DistributedMixture(3, n_virtual=100_000, rounds=2).fit(REMOTE)
        DistributedMixture(2).fit(da.concatenate(parts)).predict(da.concatenate(parts))
        Mixture(2).fit(da.concatenate(parts))
        DistributedMixture(3).fit([file])
        Consensus(3).fit(da.from_array(labels, chunks=(100, 4)))
        simulate(file, 3, sites=2, trials=1)
    at_sites = [cluster.joined()[name] for name in NAMES]
    stages = [t["key"].rpartition("-")[0] for t in stream.data if t["worker"] in at_sites]
    assert sorted(stages) == ["fit-site"] * 2 + ["sum-site"] * 4  # a round, and the tables
    assert (len(stream.data) > len(stages)) == bool(compute)
    # No site fetches anything from another worker, which a firewall might forbid.
    fetched = cluster.client.run(
        lambda dask_worker: dask_worker.state.transfer_incoming_count_total
    )
    assert not any(fetched[address] for address in at_sites)


def test_workers_answer_a_check_a_description_and_outcomes(cluster):
    cluster.ensure(NAMES)
    pooled = pd.concat(pd.read_csv(cluster.folder / f"{name}.csv") for name in NAMES)
    with cluster.client.as_current():
        checked = check(REMOTE)
        fitted = DistributedMixture(3, outcomes="x2").fit(REMOTE)
        described = describe(fitted, REMOTE, outcomes="x2", rounds=0)
    assert not checked.mismatches and set(checked.table["site"]) == set(NAMES)
    expected = pooled["x2"].groupby(fitted.predict(pooled)).mean()
    for tables in fitted.tables_, described.tables:
        found = tables["outcomes"]
        assert (np.abs(found["estimate"] - expected.to_numpy()) < 5 * found["se"]).all()


def test_a_task_that_lands_at_a_late_site_is_not_run(cluster):
    cluster.ensure(NAMES)
    with pytest.raises(Stranded):
        cluster.client.submit(computing, print, workers=["north"]).result()


def test_a_name_that_no_site_offers_is_noted_and_a_near_miss_refused(cluster):
    cluster.ensure(NAMES)
    with cluster.client.as_current():
        with pytest.warns(UserWarning, match="No site offers a column 'note'"):
            DistributedMixture(3, reading=Reading(ignore="note")).fit(REMOTE)
        with pytest.raises(DmcError, match="No site has a column 'x01'"):
            DistributedMixture(3, reading=Reading(ignore="x01")).fit(REMOTE)


def test_a_site_whose_budget_is_spent_is_left_out_and_named(cluster):
    pytest.importorskip("opendp")
    write_sites(cluster.folder, ["east"], n=3000)
    cluster.ensure(NAMES)
    owner = ("--epsilon", 1, "--bounds=-5:25", "--budget", 1.5)
    cluster.site("east", *owner)
    cluster.wait_for("east")
    cluster.fit("first", "--min-records", 0, sites=["east"]).succeeds()
    assert [e.epsilon for e in cluster.releases("east", ["release", "sums"]) if e.epsilon] == [1]
    cluster.remove("east")
    cluster.site("east", *owner)
    cluster.wait_for("east")
    assert "budget is spent" in cluster.fit("again", sites=["east"]).fails()
    with cluster.client.as_current():
        with pytest.warns(UserWarning, match="'east' is left out. Its privacy budget is spent"):
            fitted = DistributedMixture(3, min_sites=2).fit([*REMOTE, Site("east")])
        assert model_json(fitted.model_) == model_json(DistributedMixture(3).fit(REMOTE).model_)


def test_an_adaptive_cluster_keeps_its_sites(tmp_path):
    write_sites(tmp_path)
    local = {"n_workers": 3, "processes": False, "protocol": "tcp://", "host": "127.0.0.1"}
    with (
        LocalCluster(**local, dashboard_address="127.0.0.1:0", silence_logs=60) as cluster,
        Client(cluster) as client,
        Processes(tmp_path) as processes,
    ):
        site = ("--site", "north", "--data", "north.csv")
        processes.dmc("worker", cluster.scheduler_address, *site).wait_for("is ready")
        cluster.adapt(minimum=0, interval="50ms", wait_count=1)

        def names():
            return [w["name"] for w in client.scheduler_info(n_workers=-1)["workers"].values()]

        until(lambda: len(names()) < 4, "the cluster to shrink")
        # It stops shrinking once it has no more workers than its target, so ask the scheduler too.
        closable = cluster.scheduler.workers_to_close(target=0, attribute="name")
        assert "north" in names() and "north" not in closable
        DistributedMixture(3).fit([Site("north")])


@pytest.mark.parametrize(("n_workers", "least"), [(3, 30), (10_000, 2 * (10_000 / 200 + 1))])
def test_the_limit_of_silence_follows_dasks_heartbeat(n_workers, least):
    class Crowded:
        """A client whose scheduler lists that many workers."""

        scheduler = property(lambda self: self)

        async def identity(self, n_workers=None, n=n_workers):
            return {"workers": {i: {"last_seen": 0, "resources": {}} for i in range(n)}}

        def sync(self, call, callback_timeout, **options):
            return asyncio.run(call(**options))

    assert least <= Watch(Crowded(), None).silence < 2 * least
