"""How a run grows with its sites, and how the refit gains from a second worker.

    python benchmarks/scaling.py [sites | command | refit] [--quick]

The scheduler and each single-threaded worker are processes of their own. Kernels are warm.
"""

import argparse
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from dmc_dask import DistributedMixture
from dmc_dask.coordinator.progress import Progress
from dmc_dask.dataflow.runner import open_runner
from tests.clusters import Cluster, Processes

K, D, RECORDS = 10, 16, 1000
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
def measured(process):
    """Gives a dict that then holds the seconds, and the growth of the peak resident memory."""
    process, done = psutil.Process(process.popen.pid), threading.Event()
    sizes, found = [process.memory_info().rss], {}

    def sample():
        while not done.wait(0.05):
            sizes.append(process.memory_info().rss)

    thread, start = threading.Thread(target=sample), time.perf_counter()
    thread.start()
    try:
        yield found
    finally:
        done.set()
        thread.join()
    found |= {"seconds": time.perf_counter() - start, "MB": (max(sizes) - sizes[0]) / 1e6}


def sites(folder, counts):
    files = write_files(folder, max(counts))
    print("Sites   Fit, s   With labels, s   ms per site   Scheduler's growth, MB   kB per site")
    for n in counts:
        home = Path(folder, str(n))
        home.mkdir()
        with Cluster(home) as cluster, cluster.client.as_current():
            cluster.ensure(compute=["one", "two"])
            DistributedMixture(K).fit(files[:8]).label(files[:8], home / "warm")
            with measured(cluster.scheduler) as cost:
                start = time.perf_counter()
                fitted = DistributedMixture(K).fit(files[:n])
                fit = time.perf_counter() - start
                fitted.label(files[:n], home / "labels")
        seconds, size = cost["seconds"], cost["MB"]
        print(
            f"{n:5} {fit:8.1f} {seconds:16.1f} {1000 * seconds / n:13.0f} "
            f"{size:24.1f} {1000 * size / n:13.0f}"
        )
    print("Stages:", {name: round(s, 1) for name, s in fitted.summary_["timings"].items()})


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
            with measured(cluster.workers["one"]) as cost:
                run = merge(n_virtual)
            times.append(cost["seconds"])
            models.append(run.model.weights)
            print(
                f"{len(names)} worker(s): {cost['seconds']:.1f} s for "
                f"{len(run.summary['convergence'])} iterations; a worker grew by "
                f"{cost['MB']:.0f} MB, where the sample is {n_virtual * D * 8 / 1e6:.0f} MB"
            )
    assert np.array_equal(*models)
    print(f"Two workers are {times[0] / times[1]:.2f} times as fast, with the same model.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", nargs="?", choices=["sites", "command", "refit"])
    parser.add_argument("--quick", action="store_true", help="a tenth of the size")
    options = parser.parse_args()
    parts = {
        "sites": (sites, (30, 100) if options.quick else (100, 300, 1000)),
        "command": (command, 100 if options.quick else 1000),
        "refit": (refit, 500_000 if options.quick else 5_000_000),
    }
    for name, (part, size) in parts.items():
        if options.part in (None, name):
            with tempfile.TemporaryDirectory() as folder:
                part(folder, size)


if __name__ == "__main__":
    main()
