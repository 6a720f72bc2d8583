"""Real clusters for tests and benchmarks: one process for each role, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

BIN = Path(sys.executable).parent
PATIENCE = 240  # seconds; only a hang takes this long, even on a busy machine
ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
SITES = ("north", "south", "east")

# A job started in the background ignores SIGINT, and so would its children.
signal.signal(signal.SIGINT, signal.default_int_handler)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, what="a condition"):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.05)
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def write_sites(folder, names=SITES, n=400, d=3):
    """A CSV file for each site, of three far blobs; returns the true labels by site."""
    rng, truth = np.random.default_rng(0), {}
    for name in names:
        truth[name] = rng.integers(3, size=n)
        records = rng.normal(size=(n, d)) + 9 * truth[name][:, None]
        frame = pd.DataFrame(records, columns=[f"x{i}" for i in range(d)])
        frame.to_csv(Path(folder, f"{name}.csv"), index=False)
    return truth


def leftovers(folder):
    """Drafts and journals anywhere below a folder."""
    patterns = (".*.partial", ".*.resume")
    return [path for pattern in patterns for path in Path(folder).rglob(pattern)]


class Process:
    """A command whose output goes to a log."""

    def __init__(self, command, folder, log, env=None):
        self.log, env = log, os.environ | ENVIRONMENT | (env or {})
        with log.open("w") as file:
            self.popen = subprocess.Popen(
                [*map(str, command)],
                cwd=folder,
                env=env | {"PATH": f"{BIN}{os.pathsep}{env['PATH']}"},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, text):
        until(lambda: text in self.output or self.popen.poll() is not None, repr(text))
        assert text in self.output, self.output
        return self

    def finish(self):
        return self.popen.wait(PATIENCE)

    def succeeds(self):
        assert self.finish() == 0, self.output
        return self.output

    def fails(self):
        """The output of a command that ends with a message and no traceback."""
        assert self.finish() == 1, self.output
        assert "Error: " in self.output and "Traceback" not in self.output, self.output
        return self.output

    def is_running(self):
        """A test that fails may leave it frozen."""
        alive = self.popen.poll() is None
        return alive and psutil.Process(self.popen.pid).status() != psutil.STATUS_STOPPED

    def signal(self, number):
        self.popen.send_signal(number)

    def kill(self):
        """With any children, which share its process group."""
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()

    def listeners(self):
        parent = psutil.Process(self.popen.pid)
        return [
            connection.laddr
            for process in (parent, *parent.children(recursive=True))
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]


class Processes:
    """Starts commands in a folder, and ends them all."""

    def __init__(self, folder):
        self.folder, self.started = Path(folder), []
        (self.folder / "logs").mkdir(exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self.started):
            process.kill()

    def start(self, *command, env=None):
        log = self.folder / "logs" / f"{len(self.started)}.log"
        self.started.append(Process(command, self.folder, log, env))
        return self.started[-1]

    def dmc(self, *arguments, env=None):
        return self.start("dmc", *arguments, env=env)


class Cluster(Processes):
    """A `dask scheduler`, to which sites and compute workers can be added."""

    def __enter__(self):
        from distributed import Client

        self.workers = {}
        self.scheduler = self.start(
            "dask", "scheduler", "--host", "127.0.0.1", "--port", 0,
            "--dashboard-address", "127.0.0.1:0", "--scheduler-file", "scheduler.json",
        )  # fmt: skip
        try:
            self.scheduler.wait_for("dashboard at")
            self.client = Client(
                scheduler_file=self.folder / "scheduler.json", set_as_default=False
            )
        except BaseException:
            super().__exit__()
            raise
        self.address = self.client.scheduler.address
        return self

    def __exit__(self, *_):
        with suppress(OSError):
            self.client.close(timeout=2)
        super().__exit__()

    def site(self, name, *options, launcher=("dmc",)):
        """Start a site's worker, without waiting for it."""
        arguments = ("worker", self.address, "--site", name, "--data", f"{name}.csv")
        self.workers[name] = self.start(*launcher, *arguments, "--threads", 1, *options)
        return self.workers[name]

    def compute(self, name, *options):
        self.workers[name] = self.start(
            "dask", "worker", self.address, "--name", name, "--nthreads", 1, "--no-nanny",
            "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard", *options,
        )  # fmt: skip
        return self.workers[name]

    def joined(self):
        """The workers' addresses, by name."""
        workers = self.client.scheduler_info(n_workers=-1)["workers"]
        return {worker["name"]: address for address, worker in workers.items()}

    def wait_for(self, *names):
        def all_here():
            for name in names:
                assert self.workers[name].popen.poll() is None, self.workers[name].output
            return self.joined().keys() >= set(names)

        until(all_here, f"workers {names}")

    def remove(self, name):
        self.workers.pop(name).kill()
        until(lambda: name not in self.joined(), f"{name} to leave")

    def ensure(self, sites=(), compute=()):
        """Have exactly these workers, whatever has happened to earlier ones."""
        wanted = (*sites, *compute)
        for name, worker in list(self.workers.items()):
            if name not in wanted or not worker.is_running() or name not in self.joined():
                self.remove(name)
        for name in set(wanted) - self.workers.keys():
            (self.site if name in sites else self.compute)(name)
        self.wait_for(*wanted)

    def fit(self, output, *options, sites=SITES):
        where = ("--scheduler", self.address, "--site", ",".join(sites))
        return self.dmc("fit", *where, "-k", 3, "-o", output, *options)

    def trap(self, name, stage, number):
        """Have a worker send itself a signal when it is next given a task of this stage.

        Were it to wait for the task to begin, another worker might steal it first.
        """
        self.client.run(_install, _Trap(stage, number), workers=[self.joined()[name]])

    def releases(self, site, kinds=("release", "labelings")):
        """The entries of a site's ledger that hold a new answer of some kinds."""
        from dmc_dask.site.ledger import Ledger

        with Ledger.within(self.folder / f"{site}.dmc").open() as book:
            return [e for _, e in book.entries() if e.answer and not e.code and e.kind in kinds]


class _Trap:
    def __init__(self, stage, number):
        self.stage, self.number = stage, number

    def transition(self, key, start, finish, **_):
        if self.stage and finish == "waiting" and str(key).startswith(self.stage):
            self.stage = None
            os.kill(os.getpid(), self.number)


def _install(plugin, dask_worker):
    dask_worker.plugins["trap"] = plugin
