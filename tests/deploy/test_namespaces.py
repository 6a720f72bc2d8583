"""Five hosts as network namespaces. Each site sees its own file alone.

scheduler, coordinator -- core bridge -- link -- edge bridge -- north, south, east
"""

import re
import secrets
import signal
import subprocess

import numpy as np
import pytest

from dmc_dask import DistributedMixture
from dmc_dask.protocol.files import model_json
from tests.clusters import SITES, Processes, until, write_sites

pytestmark = pytest.mark.slow
HOSTS = ("scheduler", "coordinator", *SITES)
SCHEDULER = "10.77.0.1"  # exists only within the namespaces
# Hide all sites' folders but one, and drop the right to undo that.
CONFINE = (
    'mount --bind "sites/$0" own && mount -t tmpfs none sites && '
    'exec setpriv --bounding-set=-all --inh-caps=-all --no-new-privs "$@"'
)
IN_PYTHON = (
    "import distributed, dmc_dask as d; "
    f"c = distributed.Client('{SCHEDULER}:8786'); d.DistributedMixture(3).fit([d.Site('north')])"
)


class Network(Processes):
    def __init__(self, folder, program):
        super().__init__(folder)
        self.program, self.prefix, self.made = program, f"dmc{secrets.token_hex(3)}-", []

    def __exit__(self, *_):
        super().__exit__()
        for name in self.made:
            subprocess.run([self.program("ip"), "netns", "delete", name], check=False)

    def ip(self, host, command):
        subprocess.run([self.program("ip"), "-n", self.prefix + host, *command.split()], check=True)

    def add(self, host):
        if subprocess.run([self.program("ip"), "netns", "add", self.prefix + host]).returncode:
            pytest.skip("network namespaces are not allowed here")
        self.made.append(self.prefix + host)
        self.ip(host, "link set lo up")

    def build(self, delay):
        for host in ("switch", *HOSTS):
            self.add(host)
            (self.folder / "sites" / host).mkdir(parents=True)
        (self.folder / "own").mkdir()
        for bridge in ("core", "edge"):
            self.ip("switch", f"link add {bridge} up type bridge")
        for i, host in enumerate(HOSTS, 1):
            self.ip("switch", f"link add {host} type veth peer name wire netns {self.prefix}{host}")
            self.ip("switch", f"link set {host} up master {'edge' if host in SITES else 'core'}")
            self.ip(host, f"address add 10.77.0.{i}/24 dev wire")
            self.ip(host, "link set wire up")
        if delay:
            self._delayed_link(delay)
        else:
            self.ip("switch", "link add near type veth peer name far")
        self.ip("switch", "link set near up master core")
        self.ip("switch", "link set far up master edge")

    def _delayed_link(self, milliseconds):
        for tap in ("near", "far"):
            self.ip("switch", f"tuntap add {tap} mode tap")
        hub = self.folder / "hub"
        self.at_switch(f"sleep infinity | {self.program('vde_switch')} -x -t near -s {hub}")
        until((hub / "ctl").exists, "the hub")
        wirefilter = self.program("wirefilter")
        self.at_switch(f"sleep infinity | {wirefilter} -v {hub}:tap://far -d {milliseconds}")

    def at_switch(self, script):
        enter = (self.program("ip"), "netns", "exec", f"{self.prefix}switch")
        return self.start(*enter, "sh", "-c", script)

    def on(self, host, *command):
        enter = (self.program("ip"), "netns", "exec", self.prefix + host)
        return self.start(*enter, "unshare", "--mount", "sh", "-c", CONFINE, host, *command)

    def launch(self, protocol, options):
        """options(host): its further ones. Returns a function that makes a run."""
        address = f"{protocol}://{SCHEDULER}:8786"
        self.on(
            "scheduler", "dask", "scheduler", "--protocol", protocol, "--host", SCHEDULER,
            "--dashboard-address", "127.0.0.1:8787",
            *(option for option in options("scheduler") if option != "--insecure"),
        ).wait_for("Scheduler at")  # fmt: skip
        workers = [
            self.on(
                name, "dmc", "worker", address, "--site", name, "--data", f"own/{name}.csv",
                "--home", "own/home", *options(name),
            )
            for name in SITES
        ]  # fmt: skip
        for i, worker in enumerate(workers, 3):
            listeners = worker.wait_for("is ready").listeners()
            assert {address.ip for address in listeners} <= {"127.0.0.1", f"10.77.0.{i}"}
        fit = ("dmc", "fit", "--scheduler", address, "--site", ",".join(SITES), "-k", 3)
        return lambda *more: self.on("coordinator", *fit, "-o", "own/run", "--force", *more)

    def deal(self, n):
        """Give each site n records; returns their values, and the model that they should give."""
        write_sites(self.folder, n=n, d=8)
        files = [
            (self.folder / f"{name}.csv").rename(self.folder / f"sites/{name}/{name}.csv")
            for name in SITES
        ]
        values = [np.loadtxt(file, delimiter=",", skiprows=1) for file in files]
        return np.concatenate(values).ravel(), model_json(DistributedMixture(3).fit(files).model_)

    def capture(self, fit):
        """The packets to, from and between the sites during a run, and its model."""
        file = self.folder / "capture"
        tcpdump = self.at_switch(
            f"exec {self.program('tcpdump')} -i edge -Z root -B 65536 -U --immediate-mode -w {file}"
        )
        tcpdump.wait_for("listening on")
        fit().succeeds()
        tcpdump.signal(signal.SIGINT)
        assert "\n0 packets dropped by kernel" in tcpdump.succeeds()
        return file.read_bytes(), (self.folder / "sites/coordinator/run/model.json").read_text()


def count_values(values, traffic):
    """How many of the values occur in the traffic, as doubles or as text."""
    windows = np.ndarray(len(traffic) - 7, np.float64, traffic, strides=(1,))
    texts = [float(text) for text in re.findall(rb"-?\d{1,3}\.\d{10,20}", traffic)]
    return int(np.isin(values, np.concatenate([windows[np.isfinite(windows)], texts])).sum())


@pytest.fixture
def network(tmp_path_factory, program):
    with Network(tmp_path_factory.mktemp("net"), program) as network:
        yield network


def test_no_record_is_on_the_wire_and_traffic_stays_flat(network):
    network.build(delay=0)
    values, expected = network.deal(2000)
    found = network.on("north", "find", ".", "-name", "*.csv").succeeds()
    assert found.split() == ["./own/north.csv"]
    assert network.on("north", "umount", "sites").finish()

    fit = network.launch("tcp", lambda _: ["--insecure"])
    assert "does not use TLS" in fit().fails()
    python = network.on("coordinator", "python", "-c", IN_PYTHON)
    assert python.finish() and "does not use TLS" in python.output
    few, model = network.capture(lambda: fit("--insecure"))
    assert model == expected and b"fit-site" in few
    assert count_values(values, few) == 0
    assert count_values(values, few + values[:3].tobytes() + f",{values[9]},".encode()) == 4

    values, expected = network.deal(200_000)
    many, model = network.capture(lambda: fit("--insecure"))
    assert model == expected
    assert count_values(values, many) == 0
    print(f"{len(few):,} bytes, then {len(many):,} for {values.nbytes:,} of records")
    # Heartbeats, and which worker happens to need which result, make it vary.
    assert len(many) < 2.5 * len(few)


def test_the_same_run_with_tls_and_100_ms_of_delay(network):
    network.build(delay=100)
    _, expected = network.deal(2000)
    network.dmc("certs", "certs", "--site", ",".join(SITES)).succeeds()

    def tls(host):
        names = {"ca-file": "ca", "cert": "cert", "key": "key"}
        return [f"--tls-{option}=certs/{host}/{name}.pem" for option, name in names.items()]

    fit = network.launch("tls", tls)
    probe = (
        "import socket, time; start = time.monotonic(); "
        f"socket.create_connection(('{SCHEDULER}', 8786)); print(time.monotonic() - start)"
    )
    assert float(network.on("north", "python", "-c", probe).succeeds()) >= 0.2
    traffic, model = network.capture(lambda: fit(*tls("coordinator")))
    assert model == expected
    assert len(traffic) > 50_000 and b"fit-site" not in traffic
