"""`dask scheduler` with two sites, each a `dmc worker` process."""

import json
import pickle
import struct
from base64 import b64decode
from urllib.parse import quote
from urllib.request import urlopen

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import WorkerPlugin, get_task_stream
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_limits

from dmc_dask import DistributedMixture, Site
from dmc_dask.errors import DataError, SiteError
from dmc_dask.io.labels import read_labels
from dmc_dask.privacy import masks
from dmc_dask.protocol.files import model_json
from dmc_dask.records.reading import Reading
from tests.clusters import Cluster, leftovers, until, write_sites

pytestmark = pytest.mark.slow

NAMES = ("north", "south")
REMOTE = [Site(name) for name in NAMES]
NUMBER, WORD = 0.7654321987, "Zq9marker"
MARKERS = [str(NUMBER)[:-2].encode(), struct.pack("d", NUMBER), WORD.encode()]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def truth(cluster):
    truth = write_sites(cluster.folder, NAMES)
    cluster.ensure(NAMES)
    with cluster.client.as_current():
        yield truth


def test_fit_leaves_the_labels_at_the_sites(cluster, truth):
    cluster.fit("run", sites=NAMES).succeeds()
    summary = json.loads((cluster.folder / "run/summary.json").read_text())
    for name in NAMES:
        store = cluster.folder / f"{name}.dmc" / summary["remote_labels"][name]
        assert adjusted_rand_score(truth[name], read_labels(store).labels) == 1
        sent = json.loads(cluster.releases(name)[-1].answer)["release"]
        assert sent == json.loads((cluster.folder / f"run/releases/{name}.json").read_text())
        cluster.workers[name].wait_for("Answered a release").wait_for("Answered a label")
    assert not list((cluster.folder / "run").rglob("*.zarr"))
    assert not leftovers(cluster.folder)
    until(lambda: not any(cluster.client.has_what().values()), "the results to be freed")


def test_workers_send_only_masked_sums_which_a_compute_worker_adds(cluster, truth):
    cluster.ensure(NAMES, ["one"])
    with get_task_stream(cluster.client) as stream:
        DistributedMixture(3, rounds=2).fit(REMOTE)
    sent = (cluster.releases(name, ["sums"])[-2].answer for name in NAMES)
    words = [np.frombuffer(b64decode(json.loads(text)["words"]), masks.WORD) for text in sent]
    assert all(np.median(np.abs(masks.from_fixed(own))) > 1e10 for own in words)
    assert masks.from_fixed(masks.add(words))[0] == pytest.approx(800, abs=20)  # the people
    adders = {task["worker"] for task in stream.data if task["key"].startswith("add-sums")}
    assert adders == {cluster.joined()["one"]}


def test_a_worker_listens_on_loopback_alone(cluster, truth):
    assert {address.ip for address in cluster.workers["north"].listeners()} == {"127.0.0.1"}


def test_an_absent_site_is_named_or_left_out(cluster, truth):
    sites = [*REMOTE, Site("west")]
    with pytest.raises(SiteError, match="Site 'west': No worker holds it"):
        DistributedMixture(3).fit(sites)
    with pytest.raises(SiteError, match="fewer than --min-sites 3"):
        DistributedMixture(3, min_sites=3).fit(sites)
    with pytest.warns(UserWarning, match="'west' is left out"):
        fitted = DistributedMixture(3, min_sites=2).fit(sites)
    assert list(fitted.summary_["left_out"]) == ["west"]
    assert model_json(fitted.model_) == model_json(DistributedMixture(3).fit(REMOTE).model_)


def test_the_model_does_not_depend_on_the_scheduler(cluster):
    write_sites(cluster.folder, NAMES)
    cluster.ensure(NAMES, ["one", "two"])
    files = [cluster.folder / f"{name}.csv" for name in NAMES]
    mixture = DistributedMixture(3, n_virtual=100_000, rounds=1, random_state=7)
    models = set()
    for threads in (1, 3):  # one at a time, and side by side
        with threadpool_limits(threads):
            models.add(model_json(mixture.fit(files).model_))
    with cluster.client.as_current(), get_task_stream(cluster.client) as stream:
        models.add(model_json(mixture.fit(REMOTE).model_))
    assert len(models) == 1
    for stage in ("virtual-e-step", "restart"):
        workers = {task["worker"] for task in stream.data if task["key"].startswith(stage)}
        assert workers == {cluster.joined()[name] for name in ("one", "two")}


@pytest.mark.parametrize("kind", ["array", "frame"])
def test_each_partition_of_a_collection_is_a_site(cluster, kind):
    write_sites(cluster.folder, NAMES)
    cluster.ensure(NAMES)
    frame = pd.read_csv(cluster.folder / "north.csv")
    parts, lazy = [frame[:200], frame[200:]], dd.from_pandas(frame, chunksize=200)
    if kind == "array":
        parts, lazy = [part.to_numpy() for part in parts], da.from_array(frame.values, (200, 2))
    expected = model_json(DistributedMixture(3).fit(parts).model_)
    assert model_json(DistributedMixture(3).fit(lazy).model_) == expected
    with cluster.client.as_current():
        assert model_json(DistributedMixture(3).fit(lazy).model_) == expected


def test_a_marker_reaches_nothing_beyond_its_site(cluster, truth):
    class Recorder(WorkerPlugin):
        """Copies each task's result or exception, since results are soon freed."""

        def setup(self, worker):
            self.worker = worker

        def transition(self, key, start, finish, **_):
            if finish in ("memory", "error") and key in self.worker.state.tasks:
                error = self.worker.state.tasks[key].exception
                made = error.data if finish == "error" else self.worker.data[key]
                with (folder / "logs/results").open("ab") as file:
                    file.write(pickle.dumps(made))

    client, folder = cluster.client, cluster.folder
    client.register_plugin(Recorder(), name="recorder")
    frame = pd.read_csv(folder / "north.csv").astype(object).assign(key=lambda f: f.index)
    frame.loc[5, "x0"], frame["key"] = NUMBER, [f"{WORD}{i}" for i in frame.index]
    frame.to_csv(folder / "north.csv", index=False)
    mixture = DistributedMixture(3, rounds=1, reading=Reading(ignore=["key"]))
    mixture.fit(REMOTE).label(REMOTE, folder / "unused")

    frame.loc[9, "x1"] = WORD
    whole, errors = frame.to_csv(index=False).encode(), []
    for broken in (whole, whole + b"\xff\n", whole + f"1,2,3,{WORD},{WORD}\n".encode()):
        (folder / "north.csv").write_bytes(broken)
        with pytest.raises(DataError, match="Site 'north'") as caught:
            mixture.fit(REMOTE)
        errors.append(caught.value)
    assert len(set(map(str, errors))) == 1 and "x1" not in str(errors[0])
    assert "Column 'x1', row 10" in (folder / "north.dmc/errors.log").read_text()
    assert "Traceback" not in cluster.workers["north"].wait_for("Refused a release").output

    def exposed():
        pages = ["info/main/exceptions.html", "info/main/logs.html", "info/main/workers.html"]
        pages += [f"info/logs/{quote(a, safe='')}.html" for a in cluster.joined().values()]
        root = client.dashboard_link.removesuffix("status")
        seen = [urlopen(root + page).read() for page in pages]
        seen += [log.read_bytes() for log in (folder / "logs").iterdir()]
        held = client.run(lambda dask_worker: dict(dask_worker.data))
        chains = [(error, error.__cause__, error.__context__) for error in errors]
        seen.append(pickle.dumps([chains, held, client.get_events(), client.get_worker_logs()]))
        return {marker for marker in MARKERS for text in seen if marker in text}

    assert not exposed()
    client.retire_workers([cluster.joined()["north"]])
    assert cluster.workers["north"].finish() == 0
    assert not exposed()

    # The same search does find what careless tasks let out.
    def careless():
        raise ValueError(pd.read_csv(folder / "north.csv", nrows=10).to_csv())

    client.submit(careless).exception()
    client.submit(np.array, [NUMBER]).result()
    assert exposed() == set(MARKERS)
