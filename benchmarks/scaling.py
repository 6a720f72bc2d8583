"""How a run grows with its sites, and how the refit gains from a second worker.

    PYTHONPATH=. python benchmarks/scaling.py [sites | command | refit] [--size N,...]

The scheduler and each single-threaded worker are processes of their own. Kernels are warm.
Each site holds 100 x 8 records in a CSV file. In `sites`, one of them has a `dmc worker` of its
own, so every site must mask its sums.
"""

import argparse
import os
import shutil
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from dmc_dask import DistributedMixture, Site
from dmc_dask.coordinator.progress import Progress
from dmc_dask.dataflow.runner import open_runner
from tests.clusters import Cluster, Processes

K, D, RECORDS = 4, 8, 100
CENTRES = np.random.default_rng(0).normal(size=(K, D))  # clusters that overlap


def write_files(folder, n_sites):
    rng, header = np.random.default_rng(1), ",".join(f"x{i}" for i in range(D))
    files = [Path(folder, f"site{i}.csv") for i in range(n_sites)]
    for file in files:
        labels = rng.choice(K, RECORDS, p=rng.dirichlet(np.ones(K)))
        records = CENTRES[labels] + rng.normal(size=(RECORDS, D))
        np.savetxt(file, records, "%.5f", ",", header=header, comments="")
    return files


@contextmanager
def measured(*ids):
    """Gives a dict that then holds the seconds, and each process's time and growth in memory."""
    processes, done, found = list(map(psutil.Process, ids)), threading.Event(), {}

    def usage():
        return [(sum(p.cpu_times()[:2]), p.memory_info().rss / 1e6) for p in processes]

    def sample():
        while not done.wait(0.2):
            samples.append(usage())

    samples, thread, start = [usage()], threading.Thread(target=sample), time.perf_counter()
    thread.start()
    try:
        yield found
    finally:
        done.set()
        thread.join()
    busy, growth = (np.max([*samples, usage()], axis=0) - samples[0]).T
    found |= {"seconds": time.perf_counter() - start, "processor": busy, "MB": growth}


def sites(folder, n):
    files = write_files(folder, n)
    shutil.copy(files[0], Path(folder, "remote.csv"))
    with Cluster(folder) as cluster, cluster.client.as_current():
        cluster.ensure(["remote"], compute=["one", "two"])
        DistributedMixture(K).fit([Site("remote"), *files[1:8]])
        roles = {"scheduler": cluster.scheduler, **cluster.workers}
        with measured(os.getpid(), *(role.popen.pid for role in roles.values())) as cost:
            fitted = DistributedMixture(K).fit([Site("remote"), *files[1:]])
    rounds, busy, growth = fitted.summary_["rounds"], cost["processor"], cost["MB"]
    assert rounds["masked"] and rounds["sites"] == n
    print(
        f"{n:,} sites, {rounds['exchanges']} masked exchanges: {cost['seconds']:.1f} s. A site "
        f"costs {1000 * busy.sum() / n:.0f} ms of processor time and "
        f"{1000 * growth.sum() / n:.0f} kB."
    )
    for name, seconds, size in zip(["client", *roles], busy, growth, strict=True):
        print(f"  {name:10} {seconds:7.1f} s {size:6.0f} MB", flush=True)
    stages = Counter()
    for name, seconds in fitted.summary_["timings"].items():
        stages["Rounds" if name.startswith("Round") else name] += seconds
    print(" ", ", ".join(f"{name} {seconds:.1f} s" for name, seconds in stages.items()))


def command(folder, n):
    files = write_files(folder, n)
    with Processes(folder) as processes:
        cores = dict.fromkeys(["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"], "2")
        processes.dmc("fit", *files[:2], "-k", K, "-o", "warm").succeeds()
        start = time.perf_counter()
        processes.dmc("fit", *files, "-k", K, "-o", "run", env=cores).succeeds()
    print(f"`dmc fit` of {n} files, start to exit: {time.perf_counter() - start:.1f} s")


def refit(folder, n_virtual):
    from dmc_dask.coordinator.settings import Settings
    from dmc_dask.dataflow.runs import flow_over

    releases = DistributedMixture(K).fit(write_files(folder, 20)).releases_
    family, times, models = releases[0].model.family, [], []

    def merge(n):
        with open_runner() as runner:
            settings = Settings(K, family, family, n_virtual=n)
            return flow_over(runner, Progress(), (), settings).fit((), releases)

    with Cluster(folder) as cluster, cluster.client.as_current():
        for names in (["one"], ["one", "two"]):
            cluster.ensure(compute=names)
            merge(100_000)
            with measured(cluster.workers["one"].popen.pid) as cost:
                run = merge(n_virtual)
            times.append(cost["seconds"])
            models.append(run.model.weights)
            print(
                f"{len(names)} worker(s): {cost['seconds']:.1f} s for "
                f"{len(run.summary['convergence'])} iterations; a worker grew by "
                f"{cost['MB'][0]:.0f} MB, where the sample is {n_virtual * D * 8 / 1e6:.0f} MB"
            )
    assert np.array_equal(*models)
    print(f"Two workers are {times[0] / times[1]:.2f} times as fast, with the same model.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=["sites", "command", "refit"])
    parser.add_argument("--size", help="numbers of sites or, for the refit, of virtual records")
    options = parser.parse_args()
    for part, usual in (sites, "1000,10000"), (command, "1000"), (refit, "5000000"):
        if options.part not in (None, part.__name__):
            continue
        for size in (options.size or usual).split(","):
            with tempfile.TemporaryDirectory() as folder:
                part(folder, int(size))


if __name__ == "__main__":
    main()
