"""A scheduler on this node, with compute workers as SLURM jobs, until interrupted.

    python deploy/slurm.py certs --interface ib0 --jobs 4

Sites join it with `dmc worker`, and runs use it with `dmc fit --scheduler`. It needs
dask-jobqueue, which takes the queue and account from Dask's configuration (jobqueue.slurm).
"""

import argparse
import signal
from contextlib import suppress
from pathlib import Path

from dask_jobqueue import SLURMCluster
from distributed import Security


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("certs", type=Path, help="from `dmc certs`, on a disk that the jobs see")
    parser.add_argument("--interface", required=True, help="the network that the nodes share")
    parser.add_argument("--port", type=int, default=8786)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--cores", type=int, default=4, help="per job")
    parser.add_argument("--memory", default="8GB", help="per job")
    parser.add_argument("--walltime", default="01:00:00")
    options = parser.parse_args()

    certs = options.certs.resolve()
    files = {"tls_ca_file": str(certs / "scheduler/ca.pem")}
    for role, folder in {
        "scheduler": "scheduler",
        "client": "scheduler",
        "worker": "compute",
    }.items():
        files[f"tls_{role}_cert"] = str(certs / folder / "cert.pem")
        files[f"tls_{role}_key"] = str(certs / folder / "key.pem")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs are cancelled
    with (
        SLURMCluster(
            n_workers=options.jobs,
            cores=options.cores,
            processes=1,
            memory=options.memory,
            walltime=options.walltime,
            interface=options.interface,
            protocol="tls://",
            security=Security(require_encryption=True, **files),
            scheduler_options={"port": options.port, "dashboard_address": "127.0.0.1:8787"},
            worker_extra_args=["--dashboard-address", "127.0.0.1:0"],
        ) as cluster,
        suppress(KeyboardInterrupt),
    ):
        print(f"The scheduler is at {cluster.scheduler_address}", flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
