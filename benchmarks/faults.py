"""Kill a compute worker, a site or the client at seeded random moments of a real run.

    python benchmarks/faults.py [--kills 50]

Each run must end in the right model or a clear error, with no hang and no partial result. A
killed site is started again, as systemd would; a killed client's command is repeated.
"""

import argparse
import json
import signal
import subprocess
import tempfile
import time
from collections import Counter

import numpy as np

from dmc_dask.io.labels import read_labels
from tests.clusters import SITES, Cluster, leftovers, write_sites

VICTIMS = ("compute", "site", "client")
OPTIONS = ("--rounds", 3)


def result_of(cluster, name):
    """A finished run's model and labels, or None if there is no run at all."""
    folder = cluster.folder / name
    if not folder.exists():
        return None
    stores = json.loads((folder / "summary.json").read_text())["remote_labels"]
    labels = [read_labels(cluster.folder / f"{s}.dmc" / stores[s]).labels.tolist() for s in SITES]
    return (folder / "model.json").read_text(), labels


def start(cluster, name):
    """The client, from the moment at which it has connected."""
    return cluster.fit(name, *OPTIONS, "--timeout", 120).wait_for("Dashboard")


def warm_up(cluster):
    """Restart what was killed. A fresh worker would spend most of the next run on imports."""
    cluster.ensure(SITES, ["compute"])
    cluster.client.run(__import__, "dmc_dask.dataflow.runs", on_error="ignore")


def n_answers(cluster):
    """The releases and sums that the sites have computed, and not merely repeated."""
    return sum(len(cluster.releases(site, ("release", "sums"))) for site in SITES)


def trial(cluster, name, victim, delay, rng, expected, usual):
    """The outcome, and whether the kill came before the run was in place."""
    before = n_answers(cluster)
    client = start(cluster, name)
    time.sleep(delay)
    in_time = not (cluster.folder / name).exists()
    if victim == "client":
        client.signal(rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGINT, signal.SIGTERM]))
        client.finish()
        if result_of(cluster, name) not in (None, expected):
            return "PARTIAL RESULT", in_time
        if not (cluster.folder / name).exists():
            client = start(cluster, name)
    else:
        cluster.remove("compute" if victim == "compute" else str(rng.choice(SITES)))
        cluster.ensure(SITES, ["compute"])
    code, found = client.finish(), result_of(cluster, name)
    if found is None:
        clear = code == 1 and "Error: " in client.output and "Traceback" not in client.output
        return "clear error" if clear else "UNCLEAR ERROR", in_time
    if found != expected:
        return "WRONG RESULT", in_time
    if victim != "site" and n_answers(cluster) - before != usual:
        return "RELEASED TWICE", in_time
    return "right model", in_time


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, outcomes, late = np.random.default_rng(options.seed), Counter(), 0
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        write_sites(folder, n=20_000, d=8)
        warm_up(cluster)
        start(cluster, "first").succeeds()
        before = n_answers(cluster)
        expected, client = result_of(cluster, "first"), start(cluster, "timed")
        begun = time.perf_counter()
        client.wait_for("clusters from")
        seconds = time.perf_counter() - begun
        usual = n_answers(cluster) - before
        print(f"An undisturbed run takes {seconds:.1f} s from its connection.")
        while outcomes.total() < options.kills:
            warm_up(cluster)
            name, victim = f"run{outcomes.total() + late}", VICTIMS[outcomes.total() % 3]
            delay = rng.uniform(0, seconds)
            try:
                outcome, in_time = trial(cluster, name, victim, delay, rng, expected, usual)
            except subprocess.TimeoutExpired:
                outcome, in_time = "HANG", True
            print(f"{name}: {victim} at {delay:.2f} s, {outcome}", flush=True)
            if in_time or outcome.isupper():
                outcomes[victim, outcome] += 1
            else:
                late += 1
        drafts = [path for path in leftovers(folder) if path.suffix == ".partial"]
    for (victim, outcome), count in sorted(outcomes.items()):
        print(f"{victim:8} {outcome:15} {count}")
    print(f"{late} further kills came after their run's end. {len(drafts)} drafts were left.")
    raise SystemExit(any(outcome.isupper() for _, outcome in outcomes))


if __name__ == "__main__":
    main()
