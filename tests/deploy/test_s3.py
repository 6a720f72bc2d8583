"""Model and label stores on a real S3 server, SeaweedFS, on loopback."""

import pickle

import numpy as np
import pytest
import s3fs
import zarr
from distributed import WorkerPlugin
from sklearn.metrics import adjusted_rand_score

from dmc_dask import Consensus, DistributedMixture, load
from dmc_dask.errors import DmcError
from dmc_dask.io.labels import read_labels
from tests.clusters import SITES, Cluster, Processes, free_port, leftovers, until, write_sites
from tests.deploy.stores import SECRET, credentials, identity, weed_options

pytestmark = pytest.mark.slow
KEY = "dummy-key"


@pytest.fixture(scope="module")
def bucket(tmp_path_factory, program):
    """A file system with the bucket `results`; the environment holds the credentials."""
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    guest = [f"{action}:results/guest/*" for action in ("Read", "Write", "List")]
    identities = [identity("dummy", ["Admin"]), identity("guest", guest)]
    with Processes(folder) as processes, pytest.MonkeyPatch.context() as patch:
        for name, value in credentials("dummy", f"http://127.0.0.1:{port}").items():
            patch.setenv(name, value)
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        server = processes.start(program("weed"), *weed_options(folder, port, identities))
        until(lambda: server.popen.poll() or port in [each.port for each in server.listeners()])
        fs = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        fs.mkdir("results")
        yield fs
        s3fs.S3FileSystem.clear_instance_cache()
    assert not leftovers(folder / "cache")


def test_commands_write_and_read_urls(bucket, tmp_path):
    truth = write_sites(tmp_path)
    bucket.pipe("results/mine/notes.txt", b"not a run")
    with Processes(tmp_path) as processes:
        fit = ("fit", "north.csv", "south.csv", "-k", 3, "-o")
        processes.dmc(*fit, "s3://results/run").succeeds()
        assert "already exists" in processes.dmc(*fit, "s3://results/run").fails()
        assert "not a run" in processes.dmc(*fit, "s3://results/mine", "--force").fails()
        processes.dmc(
            "label", "s3://results/run", "east.csv", "-o", "s3://results/east.zarr"
        ).succeeds()
        for env in {"AWS_SECRET_ACCESS_KEY": "wrong"}, {"AWS_ACCESS_KEY_ID": "", "HOME": "."}:
            assert (
                "s3://results/other" in processes.dmc(*fit, "s3://results/other", env=env).fails()
            )
    for name, store in {"north": "run/labels/north.zarr", "east": "east.zarr"}.items():
        assert adjusted_rand_score(truth[name], read_labels(f"s3://results/{store}").labels) == 1
    files = bucket.find("results")
    assert not [name for name in files if "partial" in name]
    assert not [name for name in files if SECRET.encode() in bucket.cat_file(name)]


def test_a_role_limited_to_a_prefix_writes_any_name(bucket, tmp_path):
    truth, guest = write_sites(tmp_path), {"AWS_ACCESS_KEY_ID": "guest-key"}
    bucket.put_file(str(tmp_path / "east.csv"), "results/guest/east [1]/part [1].csv")
    run, store = "s3://results/guest/run [1]", "s3://results/guest/east[2].zarr"
    with Processes(tmp_path) as processes:
        fit = ("fit", "north.csv", "south.csv", "-k", 3, "-o")
        processes.dmc(*fit, run, env=guest).succeeds()
        processes.dmc(*fit, run, "--force", env=guest).succeeds()
        processes.dmc(
            "label", run, "s3://results/guest/east [1]", "-o", store, env=guest
        ).succeeds()
        assert "s3://results/host" in processes.dmc(*fit, "s3://results/host", env=guest).fails()
    for name, path in {"north": f"{run}/labels/north.zarr", "east": store}.items():
        assert adjusted_rand_score(truth[name], read_labels(path).labels) == 1
    assert not [name for name in bucket.find("results") if "partial" in name]
    bucket.rm_file(f"{store}/labels/c/0")
    with pytest.raises(DmcError, match="damaged"):
        read_labels(store)


def test_workers_bring_their_own_credentials(bucket, tmp_path):
    class Recorder(WorkerPlugin):
        def setup(self, worker):
            self.tasks = worker.state.tasks

        def transition(self, key, start, finish, **_):
            if finish == "executing":
                with (tmp_path / "tasks").open("ab") as file:
                    file.write(pickle.dumps(self.tasks[key].run_spec))

    truth, sites = write_sites(tmp_path), [f"s3://results/data/{name}.csv" for name in SITES]
    for name, url in zip(SITES, sites, strict=True):
        bucket.put_file(str(tmp_path / f"{name}.csv"), url)
    zarr.save_array("s3://results/labelings.zarr", np.column_stack([truth["north"]] * 3))
    keyed = zarr.open_array(
        "s3://results/labelings.zarr", storage_options={"key": KEY, "secret": SECRET}
    )
    with Cluster(tmp_path) as cluster, cluster.client.as_current():
        cluster.ensure(compute=["one"])
        cluster.client.register_plugin(Recorder())
        fitted = DistributedMixture(3).fit(sites)
        stores = fitted.label(sites, "s3://results/labels")
        with pytest.raises(DmcError, match="holds a credential"):
            Consensus(3).fit(keyed)
    fitted.save("s3://results/model.json")
    assert load("s3://results/model.json").predict(np.zeros((1, 3))) == fitted.predict(
        np.zeros((1, 3))
    )
    assert adjusted_rand_score(truth["east"], read_labels(stores["east"]).labels) == 1
    tasks = (tmp_path / "tasks").read_bytes()
    assert b"s3://results/labels" in tasks and SECRET.encode() not in tasks
