"""A masked EM round over ten site processes: ours on Dask and through a folder, and Flower's.

Flower needs an environment of its own, whose folder of programs is the argument. It starts a
process for each message, so a round takes about a minute. Without the argument, it is left out.

    uv venv flower && uv pip install -p flower flwr
    python benchmarks/flower.py flower/bin

Each site holds 1,000 x 16 records, and the model has ten full Gaussians. Everything listens on
loopback. One of our rounds scores several candidate models, and one of Flower's a single one.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1]))

from dmc_dask import DistributedMixture, Gaussian, Site, make_key
from dmc_dask.coordinator.sums import Sums
from tests.clusters import Cluster, Processes, free_port
from tests.studies import serving

K, COLUMNS, RECORDS = 10, 16, 1000
NAMES = [f"site{i}" for i in range(10)]
APP = """\
[project]
name = "em"
version = "1.0.0"

[tool.flwr.app]
publisher = "benchmark"

[tool.flwr.app.components]
serverapp = "em:server"
clientapp = "em:client"

[tool.flwr.app.config]
folder = "{folder}"
sites = {sites}
rounds = {rounds}
"""


def write_sites(folder):
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(K, COLUMNS))
    for name in NAMES:
        records = centres[rng.integers(K, size=RECORDS)] + rng.normal(size=(RECORDS, COLUMNS))
        np.save(folder / name, records)
        pd.DataFrame(records).add_prefix("x").to_csv(folder / f"{name}.csv", index=False)
    np.savez(folder / "start", np.full(K, 1 / K), centres, np.tile(np.eye(COLUMNS), (K, 1, 1)))


def our_rounds(sites=None, **settings):
    """The seconds of each exchange of sums but the first, which warms the sites up."""
    seconds, ask = [], Sums.ask

    def timed(*arguments, **options):
        start = time.perf_counter()
        totals = ask(*arguments, **options)
        seconds.append(time.perf_counter() - start)
        return totals

    Sums.ask = timed
    DistributedMixture(K, Gaussian(), rounds=6, **settings).fit(sites)
    Sums.ask = ask
    return seconds[1:]


def on_dask(folder):
    with Cluster(folder) as cluster, cluster.client.as_current():
        cluster.ensure(NAMES)
        return our_rounds([Site(name) for name in NAMES])


def through_a_folder(folder):
    lines = ['name = "speed"', f'coordinator = "{make_key(folder / "hub")}"', "[sites]"]
    lines += [f'{name} = "{make_key(folder / name)}"' for name in NAMES]
    lines += ["[columns]"]
    lines += [f'x{j} = {{ type = "number", range = [-10, 10] }}' for j in range(COLUMNS)]
    (folder / "study.toml").write_text("\n".join(lines))
    with Processes(folder) as host:
        servers = [host.dmc(*serving(name), "--threads", 1) for name in NAMES]
        for server in servers:
            server.wait_for("is ready")
        return our_rounds(study=folder / "study.toml", home=folder / "hub", mailbox=folder / "mail")


def with_flower(folder, programs, rounds):
    app, home, address = folder / "app", folder / "flower", f"127.0.0.1:{free_port()}"
    shutil.copytree(Path(__file__).with_name("flower_app"), app)
    (app / "pyproject.toml").write_text(APP.format(folder=folder, sites=len(NAMES), rounds=rounds))
    home.mkdir()
    link = f'[superlink]\ndefault = "ours"\n[superlink.ours]\naddress = "{address}"\n'
    (home / "config.toml").write_text(link + "insecure = true\n")
    env = {
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": "",
    }
    with Processes(folder) as host:
        where = ("--insecure", "--host", "127.0.0.1", "--port")
        hub = host.start(programs / "flower-superlink", *where, address.split(":")[1], env=env)
        hub.wait_for("running on")
        for name in NAMES:
            own = ("--superlink", address, "--node-config", f'records="{folder / name}.npy"')
            host.start(programs / "flower-supernode", *where, free_port(), *own, env=env)
        run = host.start(programs / "flwr", "run", app, "ours", "--stream", env=env)
        run.popen.wait(1200)
        assert (folder / "ends.json").exists(), run.output
    return np.diff(json.loads((folder / "ends.json").read_text()))  # The first round warms it up.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "programs", type=Path, nargs="?", help="the bin folder of Flower's environment"
    )
    parser.add_argument("--rounds", type=int, default=2, help="of Flower, with the untimed first")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_sites(folder := Path(name))
        if given.programs:
            rounds = with_flower(folder, given.programs.absolute(), given.rounds)
            print(f"Flower with SecAgg+   {(theirs := np.median(rounds)):7.3f} s a round")
        for title, route in ("Ours on Dask", on_dask), ("Ours through a folder", through_a_folder):
            ours = np.median(route(folder))
            ratio = f", {theirs / ours:.0f} times as fast" if given.programs else ""
            print(f"{title:21} {ours:7.3f} s a round{ratio}", flush=True)


if __name__ == "__main__":
    main()
