"""`dmc fit` on its embedded cluster, and writers that are killed or run out of disk."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from dmc_dask.dataflow.cluster import MANY_SITES
from dmc_dask.io.atomic import check_target, staged, write_text
from tests.clusters import Processes, is_alive, leftovers, until, write_sites

FIT = ("fit", "north.csv", "south.csv", "-k", 3, "-o")
# Runs `dmc`, with a statement in place of the function that it names.
PATCHED = """
import os, signal, threading, time
from dmc_dask.cli import main
from dmc_dask.errors import DataError
from dmc_dask.site import work
from dmc_dask.io import runs
def patch(*arguments, **options):
    {statement}
{function} = patch
main()
"""
KILLED_WRITER = """
import os, sys
from pathlib import Path
from dmc_dask.io.atomic import staged
renames, rename = [], Path.rename
def dying(path, target):
    if len(renames) == int(sys.argv[1]):
        os._exit(9)
    renames.append(path)
    return rename(path, target)
Path.rename = dying
with staged("run", replace=True) as draft:
    draft.mkdir()
    (draft / "result").write_text("new")
"""


@pytest.fixture
def processes(tmp_path):
    write_sites(tmp_path)
    with Processes(tmp_path) as processes:
        yield processes


def patched(processes, function, statement, *arguments):
    code = PATCHED.format(function=function, statement=statement)
    return processes.start(sys.executable, "-c", code, *arguments)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("renames", "survivor"), [(0, "old"), (1, "old"), (2, "new")])
def test_a_writer_killed_while_replacing_leaves_one_whole_result(tmp_path, renames, survivor):
    write_text(tmp_path / "run/result", "old")
    command = [sys.executable, "-c", KILLED_WRITER, str(renames)]
    assert subprocess.run(command, cwd=tmp_path).returncode == 9
    assert leftovers(tmp_path)
    check_target(tmp_path / "run", replace=True)
    assert contents(tmp_path) == {tmp_path / "run/result": survivor.encode()}


def test_a_living_writer_is_not_cleared_up_after(tmp_path):
    with staged(tmp_path / "a.txt", replace=True) as draft:
        draft.write_text("slow")
        write_text(tmp_path / "a.txt", "quick")
    assert contents(tmp_path) == {tmp_path / "a.txt": b"slow"}


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_run_in_the_middle_of_a_task(processes, tmp_path, number):
    endless = "print('begun'); threading.Event().wait()"
    run = patched(processes, "work.write_labels", endless, *FIT, "run").wait_for("begun")
    assert {address.ip for address in run.listeners()} == {"127.0.0.1"}
    run.signal(number)
    assert run.finish() == 128 + number
    assert "Traceback" not in run.output
    assert leftovers(tmp_path) == [tmp_path / ".run.resume"]
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["restart", "converge"])
def test_an_interrupt_during_the_refit_gives_one_line(processes, task):
    code = f"from dmc_dask.mixture.refit import Refit; Refit.{task}"
    busy = "print('begun'); time.sleep(1)"
    run = patched(processes, code, busy, *FIT, "run").wait_for("begun")
    run.signal(signal.SIGINT)
    assert run.finish() == 130
    assert run.output.rpartition("begun")[2].split() == ["Interrupted."]


@pytest.mark.slow
def test_a_second_command_for_the_same_run_is_refused_before_it_asks(processes):
    endless = "print('begun'); threading.Event().wait()"
    patched(processes, "work.write_labels", endless, *FIT, "run").wait_for("begun")
    output = processes.dmc(*FIT, "run", "--seed", 1).fails()
    assert "Another command is making run" in output and "Fitting" not in output


@pytest.mark.slow
def test_a_mistake_at_one_site_does_not_wait_for_another(processes):
    statement = """
    if arguments[0].name == "south":
        begun.set()
        threading.Event().wait()
    begun.wait()
    raise DataError("A mistake.")
begun = threading.Event()"""
    run = patched(processes, "work._release", statement, *FIT, "run")
    assert "A mistake" in run.fails()


@pytest.mark.slow
def test_a_run_killed_while_writing_is_resumed_and_harms_nothing(processes, tmp_path):
    processes.dmc(*FIT, "run", "--ignore", "x0").succeeds()
    earlier, again = contents(tmp_path / "run"), (*FIT, "run", "--force", "--rounds", 1)
    killed = patched(processes, "runs.model_json", "os.kill(os.getpid(), signal.SIGKILL)", *again)
    assert killed.finish() == -signal.SIGKILL
    assert contents(tmp_path / "run") == earlier

    patched(processes, "work.local.fit_and_release", "raise SystemError", *again).succeeds()
    processes.dmc(*FIT, "fresh", "--rounds", 1).succeeds()
    for file in ("model.json", "releases/north.json", "tables/sizes.csv", "withheld/north.json"):
        assert (tmp_path / "run" / file).read_text() == (tmp_path / "fresh" / file).read_text()
    assert not leftovers(tmp_path)


@pytest.mark.slow
def test_many_sites_get_processes_that_listen_on_loopback_and_end_with_the_run(processes, tmp_path):
    names = [f"site{i}" for i in range(MANY_SITES)]
    write_sites(tmp_path, names, n=40)
    fit = ("fit", *(f"{name}.csv" for name in names), "-k", 3, "-o", "run")
    cores = dict.fromkeys(["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"], "2")
    run = processes.dmc(*fit, env=cores).wait_for("Fitting at the sites")
    children = psutil.Process(run.popen.pid).children(recursive=True)
    assert len(children) >= 2 and {address.ip for address in run.listeners()} == {"127.0.0.1"}
    os.killpg(run.popen.pid, signal.SIGINT)  # as a terminal does
    assert run.finish() == 130 and "Traceback" not in run.output, run.output
    until(lambda: not any(map(is_alive, children)), "the workers to end")
    assert "Traceback" not in processes.dmc(*fit, env=cores).succeeds()
    assert len(list((tmp_path / "run/labels").iterdir())) == MANY_SITES
    assert not leftovers(tmp_path)


@pytest.mark.slow
def test_a_mistake_leaves_nothing_behind(processes, tmp_path):
    assert "No site has a column" in processes.dmc(*FIT, "run", "--ignore", "typo").fails()
    assert not leftovers(tmp_path)


@pytest.mark.slow
def test_a_full_disk_harms_nothing(processes, tmp_path):
    """The disk is a small tmpfs that only one process sees."""
    (tmp_path / "disk").mkdir()
    script = "mount -t tmpfs -o size=32m none disk && echo mounted && sleep infinity"
    holder = processes.start("sh", "-c", f"unshare --mount sh -c '{script}' & echo $!; wait")
    try:
        pid = holder.wait_for("mounted").output.split()[0]
    except AssertionError:
        pytest.skip("mount namespaces are not allowed here")
    disk = Path(f"/proc/{pid}/root{tmp_path}/disk")

    def fit(*options):
        enter = ("nsenter", "--mount", "--wd", "--target", pid)
        return processes.start(*enter, "dmc", *FIT, "disk/run", *options)

    fit().succeeds()
    earlier = contents(disk / "run")
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(32 << 20))
    full = (disk / "filler").stat().st_size
    for room in (0, 40_000, 100_000):  # so that each of several writes is the one to fail
        with (disk / "filler").open("rb+") as file:
            file.truncate(full - room)
        output = fit("--force", "--seed", 1).fails()
        assert (
            re.search("disk/.*(No space left|disk is full)", output) and "min-sites" not in output
        )
        assert contents(disk / "run") == earlier
    (disk / "filler").unlink()
    fit("--force", "--seed", 1).succeeds()
    assert json.loads((disk / "run/summary.json").read_text())["seed"] == 1
    assert not leftovers(disk)
