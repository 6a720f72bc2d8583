"""A site of 20,000,000 x 16 in Parquet, fitted and labelled by a worker that is limited to 1 GB."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client, LocalCluster
from sklearn.metrics import adjusted_rand_score

from dmc_dask import DistributedMixture
from dmc_dask.io.labels import read_labels

PART = 1_000_000


def write_site(folder, n_rows):
    rng, truth = np.random.default_rng(0), []
    centres = rng.normal(size=(10, 16)) * 2
    for i in range(n_rows // PART):
        truth.append(rng.integers(10, size=PART, dtype=np.int8))
        columns = (centres[truth[-1]] + rng.normal(size=(PART, 16))).T
        pq.write_table(
            pa.table({f"x{j}": c for j, c in enumerate(columns)}), folder / f"{i}.parquet"
        )
    return np.concatenate(truth)


def usage():
    """A worker's peak memory in MB since it started, and its processor seconds."""
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return int(peak) >> 10, sum(psutil.Process().cpu_times()[:2])


if __name__ == "__main__":
    n_rows = int(sys.argv[1]) if sys.argv[1:] else 20_000_000
    options = {"n_workers": 1, "threads_per_worker": 2, "memory_limit": "1GB"}
    with (
        tempfile.TemporaryDirectory() as name,
        LocalCluster(dashboard_address="127.0.0.1:0", **options) as cluster,
        Client(cluster) as client,
    ):
        site = Path(name, "large")
        site.mkdir()
        truth, start = write_site(site, n_rows), time.perf_counter()
        stores = DistributedMixture(10).fit([site]).label([site], Path(name, "labels"))
        seconds, ((peak, busy),) = time.perf_counter() - start, client.run(usage).values()
        agreement = adjusted_rand_score(truth, read_labels(stores["large"]).labels)
    print(
        f"{n_rows:,} x 16 fitted and labelled in {seconds:.0f} s, at a peak of {peak} MB, with "
        f"{busy / seconds:.1f} of 2 threads busy; ARI {agreement:.3f}"
    )
