"""A study whose mailbox is a real S3 server, on which each party has only the rights it needs."""

import json
import re
import sys

import numpy as np
import pandas as pd
import pytest
import s3fs

from dmc_dask import DistributedMixture
from dmc_dask.protocol.files import model_json
from dmc_dask.site.ledger import Ledger
from tests.clusters import Processes, free_port, until
from tests.deploy.stores import credentials, identity, weed_options
from tests.deploy.test_namespaces import Network, count_values
from tests.studies import MARKER, serving, write_study

pytestmark = pytest.mark.slow
SIZES = {"north": 300, "south": 200, "east": 5}
MAILBOX = "s3://post/liver"
FIT = ("fit", "--study", "study.toml", "--home", "hub", "--mailbox", MAILBOX, "-k", 2, "-o", "run")
RIGHTS = {
    "hub": {"requests": "List Write", "answers": "List Read"},
    **{s: {f"requests/{s}": "List Read", f"answers/{s}": "Read Write"} for s in SIZES},
}
IDENTITIES = [identity("admin", ["Admin"])] + [
    identity(name, [f"{a}:post/liver/{at}/*" for at in rights for a in rights[at].split()])
    for name, rights in RIGHTS.items()
]


def local_model(folder):
    files = [folder / f"{site}.csv" for site in SIZES]
    return model_json(DistributedMixture(2, study=folder / "study.toml").fit(files).model_)


@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
def test_limited_credentials_suffice(tmp_path, program):
    write_study(tmp_path, SIZES)
    with Processes(tmp_path) as host:
        url = f"http://127.0.0.1:{(port := free_port())}"
        server = host.start(program("weed"), *weed_options(tmp_path, port, IDENTITIES))
        until(lambda: server.popen.poll() or port in [each.port for each in server.listeners()])

        def store(name):
            key, secret, *_ = credentials(name, url).values()
            return s3fs.S3FileSystem(key=key, secret=secret, endpoint_url=url)

        store("admin").mkdir("post")
        refused = host.dmc(*serving("north", MAILBOX), "--once", env=credentials("south", url))
        assert f"Cannot list requests/north/ in the mailbox {MAILBOX}" in refused.fails()
        for site in SIZES:
            host.dmc(*serving(site, MAILBOX), env=credentials(site, url)).wait_for("is ready")
        host.dmc(*FIT, "--timeout", 200, env=credentials("hub", url)).succeeds()
        files = store("admin").find("post")
        assert files and all("/answers/" in name for name in files)
        with pytest.raises(PermissionError):
            store("north").cat_file(next(name for name in files if "/south/" in name))
        for name, path in ("north", "requests/north"), ("hub", "answers/north"):
            with pytest.raises(PermissionError):
                store(name).pipe_file(f"post/liver/{path}/x", b"x")
    assert (tmp_path / "run/model.json").read_text() == local_model(tmp_path)


@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
def test_sites_that_reach_only_the_store(tmp_path, program):
    """Each party has a namespace, whose one wire and one route lead to the store's."""
    write_study(tmp_path, SIZES)
    with Network(tmp_path, program) as network:

        def on(name, *command):
            enter = (program("ip"), "netns", "exec", network.prefix + name)
            return network.start(*enter, *command, env=credentials(name, "http://10.78.0.1:8333"))

        network.add("admin")
        network.ip("admin", "address add 10.78.0.1/32 dev lo")
        for i, name in enumerate(RIGHTS, 2):
            network.add(name)
            network.ip(
                "admin", f"link add {name} up type veth peer name wire netns {network.prefix}{name}"
            )
            network.ip("admin", f"route add 10.78.0.{i}/32 dev {name}")
            network.ip(name, f"address add 10.78.0.{i} peer 10.78.0.1 dev wire")
            network.ip(name, "link set wire up")
        on("admin", program("weed"), *weed_options(tmp_path, 8333, IDENTITIES, "10.78.0.1"))
        make = "import s3fs; s3fs.S3FileSystem().mkdir('post')"
        until(lambda: on("admin", sys.executable, "-c", make).finish() == 0)
        probe = on("hub", program("ip"), "route", "get", "10.78.0.3")
        assert probe.finish() and "unreachable" in probe.output

        capture = tmp_path / "capture"
        tcpdump = ("-i", "any", "-Z", "root", "-U", "--immediate-mode", "-w", capture)
        on("admin", program("tcpdump"), *tcpdump, "port", 8333).wait_for("listening on")
        for site in SIZES:
            on(site, "dmc", *serving(site, MAILBOX)).wait_for("is ready")
            assert not on(site, program("ss"), "--listening", "-Htuw").succeeds()
        on("hub", "dmc", *FIT, "--timeout", 200).succeeds()
        copy = "import s3fs; s3fs.S3FileSystem().get('post', 'contents', recursive=True)"
        on("admin", sys.executable, "-c", copy).succeeds()

    assert json.loads((tmp_path / "run/summary.json").read_text())["records"] == 505
    assert (tmp_path / "run/model.json").read_text() == local_model(tmp_path)
    assert len([*tmp_path.glob("east/labels/*/east.zarr")]) == 1
    contents = b"".join(file.read_bytes() for file in (tmp_path / "contents").rglob("*.dmc"))
    seen = contents + capture.read_bytes()  # The traffic also has the requests, now removed.
    assert b"requests/east" in seen and len(contents) > 10_000

    tables = [pd.read_csv(tmp_path / f"{s}.csv", dtype=str) for s in SIZES]
    values = np.concatenate(
        [table[["age", "bili"]].to_numpy(object).astype(float).ravel() for table in tables]
    )
    assert count_values(values, seen) == 0 and MARKER.encode() not in seen
    assert count_values(values, (tmp_path / "east.csv").read_bytes()) == 10
    with Ledger.within(tmp_path / "east").open() as book:
        texts = [text for _, e in book.entries() for text in (e.request, e.answer)]
    pieces = {piece for text in texts for piece in re.findall(r"[\w+/]{12}|\d\.\d{9}", text)}
    pieces = {piece for piece in pieces if not re.fullmatch("[0-9a-fT]+", piece)}  # as in a name
    assert len(pieces) > 200 and not [piece for piece in pieces if piece.encode() in seen]
