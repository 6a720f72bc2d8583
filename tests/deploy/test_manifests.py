"""Each file in deploy/ is validated strictly, and its own command lines are run on loopback."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jsonschema
import psutil
import pytest
import yaml

from tests.clusters import BIN, SITES, Processes, free_port, is_alive, until, write_sites
from tests.studies import write_study

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
UNIT = DEPLOY / "systemd/dmc-site@.service"
JOINED, READY = "Registered to", "is ready"  # as Dask's worker and ours say it


def run(*command, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, **options)


def wait_until_joined(worker):
    worker.wait_for(JOINED if "dask" in worker.popen.args else READY)


def check_strictly(command, file, key, misspelt):
    """A validator accepts the file, and refuses it with one key misspelt."""
    text, result = file.read_text(), run(*command)
    assert result.returncode == 0, result.stdout + result.stderr
    assert key in text
    file.write_text(text.replace(key, misspelt))
    assert run(*command).returncode
    file.write_text(text)
    return result.stdout


class Host(Processes):
    """Plays each container as a process, with its mounts and the scheduler's address mapped."""

    def __enter__(self):
        self.port = free_port()
        for name in ("data", "runs"):
            (self.folder / name).mkdir()
        write_sites(self.folder / "data")
        self.dmc("certs", "certs", "--site", ",".join(SITES)).succeeds()
        return self

    def play(self, words, mounts, env):
        def mapped(word):
            word = re.sub(r"//[\w.-]+:8786", f"//127.0.0.1:{self.port}", word)
            word = word.replace("127.0.0.1:8787", "127.0.0.1:0")
            word = re.sub(r"(^|=)8786$", rf"\g<1>{self.port}", word)
            option, _, path = word.rpartition("=")
            if not path.startswith("/"):
                return word
            (inner,) = [target for target in mounts if Path(path).is_relative_to(target)]
            return f"{option}={mounts[inner]}{path.removeprefix(inner)}".removeprefix("=")

        assert env["DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION"] == "True"
        if "dask" in words:
            assert re.search(r"--dashboard-address[ =]127\.0\.0\.1:", " ".join(words))
        if words[:2] == ["dask", "worker"]:
            words = [*words, "--host", "127.0.0.1"]
        return self.start(*map(mapped, words), env={k: mapped(v) for k, v in env.items()})

    def check_run(self, run, homes):
        summary = json.loads((run / "summary.json").read_text())
        assert summary["sites"].keys() == homes.keys() and summary["n_components"] == 3
        for name, home in homes.items():
            assert (home / summary["remote_labels"][name] / "zarr.json").exists()


def test_dockerfile(tmp_path, program):
    file = Path(shutil.copy(DEPLOY / "Dockerfile", tmp_path))
    command = [program("dockerfile-utils"), "lint", file]
    assert not check_strictly(command, file, "--from", "--form")  # not even a warning


def test_the_image_has_what_its_build_needs(tmp_path, program):
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    admitted = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    for line in lines:
        if line.startswith("COPY") and "--from" not in line:
            for source in line.split()[1:-1]:
                assert f"!{source}" in admitted
                (tmp_path / source).symlink_to(ROOT / source)
    (install,) = re.findall(r"pip install --no-cache-dir (.*)", "\n".join(lines))
    command = [program("uv"), "pip", "install", "--python", sys.executable, "--dry-run"]
    result = run(*command, *shlex.split(install), cwd=tmp_path)
    assert result.returncode == 0 and "warning" not in result.stderr, result.stderr
    last = dict(line.split(" ", 1) for line in lines if line[:1].isalpha())
    assert last["USER"] == "1000:1000" and "EXPOSE" not in last
    name, *arguments = json.loads(last["CMD"])
    assert run(BIN / name, *arguments).returncode == 0


def test_compose(tmp_path, program):
    file = Path(shutil.copy(DEPLOY / "compose.yaml", tmp_path))
    command = [program("docker-compose"), "-f", file, "--profile=run", "config", "--format=json"]
    services = json.loads(check_strictly(command, file, "cap_drop", "cap_dorp"))["services"]
    for name, service in services.items():
        assert service["user"] == "1000:1000" and "ports" not in service
        bound = {Path(v["source"]) for v in service["volumes"] if v.get("read_only")}
        own = {tmp_path / "certs" / name, *[tmp_path / f"data/{name}.csv"] * (name in SITES)}
        assert bound == own
    assert [name for name, service in services.items() if "build" in service] == ["scheduler"]

    with Host(tmp_path) as host:

        def play(name):
            service = services[name]
            words = [*(service.get("entrypoint") or ()), *service["command"]]
            if name == "scheduler":
                words[words.index("--host") + 1] = "127.0.0.1"
            mounts = {v["target"]: tmp_path / v["source"] for v in service["volumes"]}
            return host.play(words, mounts, service["environment"])

        play("scheduler").wait_for("Scheduler at")
        for worker in [play(name) for name in ("compute", *SITES)]:
            wait_until_joined(worker)
        play("coordinator").succeeds()
        host.check_run(tmp_path / "runs/first", {name: tmp_path / name / name for name in SITES})


def test_a_studys_sites_as_a_container_and_as_a_unit(tmp_path, program):
    file = Path(shutil.copy(DEPLOY / "serve/compose.yaml", tmp_path))
    shutil.copy(DEPLOY / "serve/store.env.example", tmp_path / "store.env")
    given = {"SITE": "north", "DATA": "./north.csv", "MAILBOX": "mail"}
    (tmp_path / ".env").write_text("".join(f"{name}={value}\n" for name, value in given.items()))
    command = [program("docker-compose"), "-f", file, "config", "--format=json"]
    (service,) = json.loads(check_strictly(command, file, "cap_drop", "cap_dorp"))[
        "services"
    ].values()
    assert service["user"] == "1000:1000" and "ports" not in service
    assert [v["target"] for v in service["volumes"] if not v.get("read_only")] == ["/work"]

    write_study(tmp_path, {"north": 100, "south": 100})
    (tmp_path / "home").mkdir()
    (tmp_path / "north").rename(tmp_path / "home/site")
    mounts = {v["target"]: v["source"] for v in service["volumes"]} | {"/work/site": "home/site"}
    unit = (DEPLOY / "systemd/dmc-serve@.service").read_text().replace("\\\n", "")
    text = unit + (DEPLOY / "systemd/north.serve.env").read_text().replace("north", "south")
    settings = dict(re.findall(r"^(\w+)=(.*)", text, re.MULTILINE)) | {"MAILBOX": "mail"}
    assert settings["User"] == "dmc" and settings["SystemCallFilter"] == "~listen accept accept4"
    line = re.sub(r"\$\{?(\w+)\}?", lambda m: settings[m[1]], settings["ExecStart"])
    line = re.sub("/opt/dmc/bin/|/srv/dmc/|/etc/dmc/|%S/dmc/", "", line.replace("%i", "south"))
    with Processes(tmp_path) as host:
        host.start(*(mounts.get(word, word) for word in service["command"]))
        host.start(*line.split())
        where = ("--study", "study.toml", "--home", "hub", "--mailbox", "mail", "--timeout", 200)
        host.dmc("fit", *where, "-k", 2, "-o", "run").succeeds()
    release = json.loads((tmp_path / "run/releases/south.json").read_text())
    assert release["privacy"]["min_records"] == 20
    assert len([*tmp_path.glob("home/site/labels/*/*"), *tmp_path.glob("south/labels/*/*")]) == 2


def manifests(name, site="north"):
    text = (DEPLOY / "kubernetes" / name).read_text().replace("north", site)
    return list(yaml.safe_load_all(text))


def closed(schema):
    """The operator's schemas let a misspelt key through."""
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(value) for key, value in schema.items()}
    if schema.get("type") == "object" and "properties" in schema:
        schema.setdefault("additionalProperties", False)
    if schema.get("x-kubernetes-int-or-string"):
        schema["type"] = ["integer", "string"]
    return schema


def test_the_kubernetes_manifests_are_valid(tmp_path, program, tools):
    validator, core = program("kubernetes-validate"), []
    for file in (DEPLOY / "kubernetes").iterdir():
        for document in manifests(file.name):
            if not document["apiVersion"].startswith("kubernetes.dask.org"):
                core.append(document)
                continue
            definition = next(tools.glob(f"kubernetes/**/crds/{document['kind'].lower()}.yaml"))
            (version,) = yaml.safe_load(definition.read_text())["spec"]["versions"]
            assert document["apiVersion"] == f"kubernetes.dask.org/{version['name']}"
            schema = closed(version["schema"]["openAPIV3Schema"])["properties"]["spec"]
            jsonschema.validate(document["spec"], schema)
            misspelt = json.dumps(document["spec"]).replace("runAsNonRoot", "runAsNotRoot")
            with pytest.raises(jsonschema.ValidationError):
                jsonschema.validate(json.loads(misspelt), schema)
    (file := tmp_path / "core.yaml").write_text(yaml.safe_dump_all(core))
    check_strictly([validator, "--strict", file], file, "backoffLimit", "backofLimit")


def test_kubernetes_commands(tmp_path):
    cluster = manifests("cluster.yaml")[0]["spec"]
    assert [port["port"] for port in cluster["scheduler"]["service"]["ports"]] == [8786]
    with Host(tmp_path) as host:
        for name in SITES:
            (tmp_path / f"{name}-data").mkdir()
            (tmp_path / f"data/{name}.csv").rename(tmp_path / f"{name}-data/{name}.csv")

        def play(pod):
            assert pod["securityContext"]["runAsNonRoot"]
            (container,) = pod["containers"]
            env = {"DASK_WORKER_NAME": "named-by-the-operator"}
            env |= {each["name"]: each.get("value", "127.0.0.1") for each in container["env"]}
            words = [re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], w) for w in container["args"]]
            sources = {}
            for volume in pod["volumes"]:
                claim = volume.get("persistentVolumeClaim", {}).get("claimName", "scratch")
                secret = volume.get("secret", {}).get("secretName", "")
                sources[volume["name"]] = tmp_path / (secret.replace("dmc-tls-", "certs/") or claim)
            mounts = {m["mountPath"]: sources[m["name"]] for m in container["volumeMounts"]}
            return host.play(words, mounts, env)

        play(cluster["scheduler"]["spec"]).wait_for("Scheduler at")
        groups = [cluster, *(manifests("site.yaml", name)[0]["spec"] for name in SITES)]
        for worker in [play(group["worker"]["spec"]) for group in groups]:
            wait_until_joined(worker)
        play(manifests("run.yaml")[0]["spec"]["template"]["spec"]).succeeds()
        homes = {name: tmp_path / f"{name}-home" / name for name in SITES}
        host.check_run(tmp_path / "dmc-runs/first", homes)


@pytest.mark.parametrize("name", ["dmc-site", "dmc-serve"])
def test_a_systemd_unit_is_valid(tmp_path, program, name):
    file, text = tmp_path / f"{name}@north.service", UNIT.with_stem(f"{name}@").read_text()
    assert set(re.findall("%.", text)) <= {"%i", "%S", "%C"}  # %d, for one, needs systemd 251.
    file.write_text(text.replace("/opt/dmc/bin", str(BIN)))
    command = [program("systemd-analyze"), "verify", "--recursive-errors=no", file]
    check_strictly(command, file, "ProtectHome", "ProtectHoem")


def play_unit(host, site):
    """Expand specifiers and variables as systemd would."""
    text = UNIT.read_text().replace("\\\n", "").replace("%i", site)
    text = text.replace("%S", "/state").replace("%C", "/state")
    lines = [*text.splitlines(), *(DEPLOY / f"systemd/{site}.env").read_text().splitlines()]
    pairs = [line.split("=", 1) for line in lines if re.match(r"\w+=", line)]
    settings = dict(pairs) | {"CREDENTIALS_DIRECTORY": "/credentials"}
    assert settings["User"] == "dmc"
    env = dict(value.split("=") for key, value in pairs if key == "Environment")
    del env["NUMBA_CACHE_DIR"]  # spares compiling again
    for name, source in (value.split(":") for key, value in pairs if key == "LoadCredential"):
        (host.folder / "credentials").mkdir(exist_ok=True)
        given = host.folder / source.replace("/etc/dmc", "certs")
        shutil.copy(given, host.folder / "credentials" / name)
    words = re.sub(r"\$\{?(\w+)\}?", lambda m: settings[m[1]], settings["ExecStart"]).split()
    folders = {"/opt/dmc/bin": BIN, "/srv/dmc": "data", "/state": "state"}
    mounts = {inner: host.folder / outer for inner, outer in folders.items()}
    return host.play(words, mounts | {"/credentials": host.folder / "credentials"}, env)


def test_a_slurm_pool_with_a_systemd_site(tmp_path):
    """sbatch and scancel are stand-ins, which run a job's script on this machine."""
    stubs = tmp_path / "stubs"
    stubs.mkdir()
    for name, script in {
        "sbatch": 'cp "$1" job; setsid bash job >job.log 2>&1 & echo $! | tee job.pid',
        "scancel": 'kill -- "-$1"',
    }.items():
        (stubs / name).write_text(f"#!/bin/bash\n{script}\n")
        (stubs / name).chmod(0o755)
    loopback = next(name for name in psutil.net_if_addrs() if name.startswith("lo"))
    with Host(tmp_path) as host:
        options = ("--interface", loopback, "--port", host.port, "--jobs", 1, "--cores", 1)
        env = {"PATH": f"{stubs}:/usr/bin:/bin"}
        pool = host.start(sys.executable, DEPLOY / "slurm.py", "certs", *options, env=env)
        pool.wait_for(f"tls://127.0.0.1:{host.port}")
        site = play_unit(host, "north").wait_for(READY)
        job = psutil.Process(int((tmp_path / "job.pid").read_text()))
        until(lambda: JOINED in (tmp_path / "job.log").read_text(), "the job to join")
        assert "#SBATCH --cpus-per-task=1" in (tmp_path / "job").read_text()
        assert {address.ip for address in pool.listeners()} == {"127.0.0.1"}
        tls = "DASK_DISTRIBUTED__COMM__TLS__"
        env = {f"{tls}CA_FILE": "ca", f"{tls}CLIENT__CERT": "cert", f"{tls}CLIENT__KEY": "key"}
        host.dmc(
            "fit", "--scheduler", f"127.0.0.1:{host.port}", "--site", "north", "-k", 3, "-o", "run",
            env={name: f"certs/coordinator/{file}.pem" for name, file in env.items()},
        ).succeeds()  # fmt: skip
        host.check_run(tmp_path / "run", {"north": tmp_path / "state/dmc/north"})
        release = json.loads((tmp_path / "run/releases/north.json").read_text())
        assert release["privacy"]["min_records"] == 20
        pool.signal(signal.SIGTERM)
        assert pool.finish() == 0 and site.finish() == 0
        until(lambda: not is_alive(job), "the job's end")
