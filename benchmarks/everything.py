"""Every public operation beside its fastest peer here, or a stated baseline, worst first.

    PYTHONPATH=. python benchmarks/everything.py [--sizes tiny,usual,large] [--only GROUP,...]

Both sides get one thread and, on Linux, one core. A ratio is the peer's time over ours, so above 1
we are faster. Memory is our peak: of NumPy's arrays in Python, and of the whole process on the
command line.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
import tracemalloc
import warnings
from functools import cache
from itertools import count
from pathlib import Path

import psutil
from consortium import study, study_commands
from federated import across_sites, commands
from operations import consensus, extras, gaussian, hmm, mixed, reading, tabular, vmf
from threadpoolctl import threadpool_limits

GROUPS = [gaussian, mixed, tabular, vmf, hmm, across_sites, study, consensus, reading, extras]
GROUPS += [commands, study_commands]
SCALES = {"tiny": 0.003, "usual": 1, "large": 10}


def run(job):
    """Call a function, or run a command; a command returns its peak memory.

    An argument that is a counter takes a new value in each run.
    """
    if callable(job):
        job()
        return None
    call, peak = [sys.executable, *(str(next(a) if isinstance(a, count) else a) for a in job)], 0
    with (
        tempfile.TemporaryFile("w+") as said,
        psutil.Popen(call, stdout=said, stderr=said) as child,
    ):
        while child.poll() is None:
            peak = max(peak, child.memory_info().rss)
            time.sleep(0.01)
        if child.returncode:
            said.seek(0)
            raise SystemExit(said.read())
    return peak


def best_time(job, budget=1.0):
    """The shortest of up to five runs, or a single one if it is long."""
    times = []
    while len(times) < 5 and (sum(times) < budget or (len(times) == 1 and times[0] < 3)):
        start = time.perf_counter()
        run(job)
        times.append(time.perf_counter() - start)
    return min(times)


@cache
def command_time(*arguments):
    """Several of our commands share a baseline."""
    return best_time(arguments)


def measure(ours, peers):
    tracemalloc.start()
    peak = run(ours) or tracemalloc.get_traced_memory()[1]  # this run also compiles
    tracemalloc.stop()
    theirs, name = min(
        (best_time(job) if callable(job) else command_time(*job), name)
        for name, job in peers.items()
    )
    return best_time(ours), theirs, name, peak


def line(title, size, ours, theirs, peer, peak):
    return (
        f"{theirs / ours:7.2f}x  {title:44} {size:6} {ours * 1e3:9.1f} ms {peak >> 20:5} MB   "
        f"{peer} {theirs * 1e3:.1f} ms"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--sizes", default=",".join(SCALES))
    parser.add_argument(
        "--only", default="", help=f"groups among {', '.join(g.__name__ for g in GROUPS)}"
    )
    options, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    if hasattr(os, "sched_setaffinity"):  # Dask and Arrow count the cores that they may use
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    logging.disable()
    for size in options.sizes.split(","):
        for group in GROUPS:
            if options.only and group.__name__ not in options.only.split(","):
                continue
            with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
                for title, ours, peers in group(SCALES[size], Path(folder)):
                    rows.append((title, size, *measure(ours, peers)))
                    print(line(*rows[-1]), file=sys.stderr, flush=True)
    print(*(line(*row) for row in sorted(rows, key=lambda row: row[3] / row[2])), sep="\n")


if __name__ == "__main__":
    main()
