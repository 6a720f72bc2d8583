"""What a folder as the mailbox costs, with ten `dmc serve` processes on one machine.

The same requests are timed through the mailbox, and by calling each site's `answer` in this
process. The sites share the cores, so their own work is that time divided by the cores.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))

from dmc_dask import DistributedMixture
from dmc_dask.coordinator.mail import MailRoute
from dmc_dask.io.studies import read_key, read_study
from dmc_dask.site.answer import answer_text
from dmc_dask.site.hosting import hosted
from tests.clusters import Processes
from tests.studies import write_study


def timed_rounds(folder, seeds):
    """The requests and the seconds of each summed round, after a run that warms the sites up."""
    rounds, exchange = [], MailRoute.exchange

    def timed(route, requests):
        start = time.perf_counter()
        replies = list(exchange(route, requests))
        if requests[0][1].kind != "label":
            rounds.append((requests[0][1], time.perf_counter() - start))
        return iter(replies)

    MailRoute.exchange = timed
    where = {"study": folder / "study.toml", "home": folder / "hub", "mailbox": folder / "mail"}
    for seed in range(seeds + 1):
        DistributedMixture(2, random_state=seed, **where).fit()
    return rounds


def own_work(folder, names, requests):
    """Processor seconds for all the sites to answer each request, with a ledger of their own."""
    study, sites = read_study(folder / "study.toml"), []
    for name in names:
        site = hosted(name, folder / f"{name}.csv", folder / "again" / name, study, threads=1)
        sites.append(replace(site, key=read_key(folder / name)))
    for request in requests:
        start = time.process_time()
        assert not [s for s in sites if '"refusal"' in answer_text(s, request.text)[:80]]
        yield time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--idle", type=float, default=30, help="seconds of waiting to measure")
    given = parser.parse_args()
    folder, names = Path(tempfile.mkdtemp()), [f"site{i}" for i in range(given.sites)]
    write_study(folder, dict.fromkeys(names, 1000))
    with Processes(folder) as host:
        servers = [
            host.dmc(
                "serve", "study.toml", "--site", name, "--data", f"{name}.csv", "--home", name,
                "--mailbox", "mail", "--threads", 1,
            )
            for name in names
        ]  # fmt: skip
        processes = [psutil.Process(server.wait_for("is ready").popen.pid) for server in servers]
        rounds = timed_rounds(folder, given.runs)
        before = [sum(process.cpu_times()[:2]) for process in processes]
        time.sleep(given.idle)
        idle = max(sum(p.cpu_times()[:2]) - t for p, t in zip(processes, before, strict=True))
    work = own_work(folder, names, [request for request, _ in rounds])
    cores, first = min(len(psutil.Process().cpu_affinity()), given.sites), rounds[0][0].run
    pairs = [
        (seconds, own / cores)
        for (request, seconds), own in zip(rounds, work, strict=True)
        if request.kind == "sums" and request.run != first
    ]
    beyond = [seconds - own for seconds, own in pairs]
    print(f"{len(pairs)} rounds of {given.sites} sites on {cores} cores, in seconds:")
    print(f"  through the mailbox  median {statistics.median(p[0] for p in pairs):.3f}")
    print(f"  the sites' own work  median {statistics.median(p[1] for p in pairs):.3f}")
    print(f"  beyond that work     median {statistics.median(beyond):.3f}, most {max(beyond):.3f}")
    print(f"The busiest waiting site used {idle / given.idle:.2%} of a core.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
