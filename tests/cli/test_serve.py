"""A study's commands as processes, with no terminal."""

import json
import re
import shutil
import signal
import subprocess
import sys

import pandas as pd
import pytest
from typer.testing import CliRunner

from dmc_dask import DistributedMixture, DmcError, load
from dmc_dask.cli import app
from dmc_dask.io.labels import read_labels
from dmc_dask.io.studies import read_study
from dmc_dask.site.ledger import Ledger
from tests.clusters import BIN, Cluster, Processes, leftovers, until
from tests.studies import TEXT, patients, serving, write_study

SIZES = {"north": 120, "south": 90, "east": 5}
FIT = ("fit", "--study", "study.toml", "-k", "2")
MAILED = (*FIT, "--home", "hub", "--mailbox", "mail")
WATCHED = """
import atexit, json, sys
seen = {"listened": [], "unpickled": []}

def watch(event, arguments):
    if event in ("socket.bind", "socket.connect"):
        seen["listened"].append(event)
    if event == "pickle.find_class":
        frame = sys._getframe(1)
        while frame and "numba" not in frame.f_code.co_filename:
            frame = frame.f_back
        seen["unpickled"] += [] if frame else [arguments]

sys.addaudithook(watch)
atexit.register(lambda: print(json.dumps(seen | {"modules": list(sys.modules)})))
from dmc_dask.cli import main
main()
"""


def dmc(*arguments, reply=None):
    result = CliRunner().invoke(app, [*map(str, arguments)], input=reply, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def releases(home):
    with Ledger.within(home).open() as book:
        return sum(e.kind == "release" and not (e.code or e.repeats) for _, e in book.entries())


def test_a_key_is_the_only_line_of_stdout(tmp_path):
    first = dmc("key", "--home", tmp_path / "a").stdout
    assert re.fullmatch(r"\w+\n", first) and dmc("key", "--home", tmp_path / "a").stdout == first


@pytest.mark.slow
def test_a_run_by_hand_with_a_mailbox_for_each_party(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_study(tmp_path, SIZES)
    for trips in range(12):  # noqa: B007
        said = dmc(*MAILED, "--rounds", 2, "-o", "run", "--once").stdout
        if (tmp_path / "run").exists():
            break
        assert "Waiting for north, south, east" in said and "dmc serve --once" in said
        for site in SIZES:
            shutil.copytree(
                f"mail/requests/{site}", f"{site}-in/requests/{site}", dirs_exist_ok=True
            )
            said = dmc(*serving(site, f"{site}-in"), "--once", "--review", reply="what\ny\n").stdout
            assert said.count("Send it?") == 2 and f"carry it answers/{site}" in said
            shutil.copytree(f"{site}-in/answers", "mail/answers", dirs_exist_ok=True)
    assert 4 <= trips <= 6 and not leftovers(tmp_path) and not (tmp_path / "run/labels").exists()
    dmc(*FIT, *(f"{site}.csv" for site in SIZES), "--rounds", 2, "-o", "local")
    assert (tmp_path / "run/model.json").read_text() == (tmp_path / "local/model.json").read_text()
    for site, store in json.loads((tmp_path / "run/summary.json").read_text())[
        "remote_labels"
    ].items():
        dmc("label", "run", f"{site}.csv", "--study", "study.toml", "-o", "labels.csv", "--force")
        table = pd.read_csv("labels.csv")
        assert table["patient"].tolist() == patients(site, SIZES[site])["patient"].tolist()
        assert table["label"].tolist() == read_labels(tmp_path / site / store).labels.tolist()


def test_the_other_commands_take_a_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_study(tmp_path, SIZES, TEXT.replace("= 11", "= 7"))
    study = ("--study", "study.toml", "--force")
    for given, expected in {(): 7, ("--min-records", 11): 11, ("--min-records", 0): 7}.items():
        dmc("release", "north.csv", "-k", 2, "-o", "north.json", *study, *given)
        made = json.loads((tmp_path / "north.json").read_text())
        assert made["privacy"]["min_records"] == expected
    assert made["columns"] == ["age", "bili", "admissions", "stage", "sex"]
    assert "north-" in dmc("audit", "north.json", "north.csv", *study[:2]).stdout


def test_a_column_of_the_study_that_no_file_has_is_an_error(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_study(tmp_path, SIZES, TEXT.replace("admissions =", "admisions ="))
    with pytest.raises(DmcError, match=r"'admisions', which --study names\. Did you mean"):
        dmc("release", "north.csv", *FIT[1:], "-o", "north.json")
    with pytest.raises(DmcError, match="No site has a column 'admisions'"):
        DistributedMixture(2, study="study.toml").fit(["north.csv", "south.csv"])


def in_turns(*command):
    for _ in range(70):
        if (
            "Waiting for"
            not in dmc(*command, "--home", "hub", "--mailbox", "mail", "--once").stdout
        ):
            return
        for site in read_study("study.toml").sites:
            dmc(*serving(site), "--once")
    pytest.fail("The run does not end.")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [(), ("--rounds", 0), ("--rounds", 1, "--ignore", "sex,bili", "--weight", "north=1,south=2")],
    ids=["default", "releases", "ignoring"],
)
def test_options_mean_the_same_through_a_mailbox(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    write_study(tmp_path, {"north": 120, "south": 90})
    in_turns(*FIT, *options, "-o", "run")
    dmc(*FIT, "north.csv", "south.csv", *options, "-o", "local")
    assert (tmp_path / "run/model.json").read_text() == (tmp_path / "local/model.json").read_text()


@pytest.mark.slow
def test_an_ensemble_through_a_mailbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = TEXT.replace('unit = "years"', 'sites = ["north"]') + "share_labels = true\n"
    write_study(tmp_path, {"north": 1, "south": 1}, text)
    for site in "north", "south":
        patients("all", 100).to_csv(f"{site}.csv", index=False)
    in_turns("ensemble", *FIT[1:], "-o", "labels.csv")
    table = pd.read_csv("labels.csv")
    sick = table["patient"].str[-1].astype(int) % 2
    assert len(table) == 100 and abs(table["label"].corr(sick)) == pytest.approx(1)


@pytest.mark.slow
def test_a_studys_epsilon_is_spent_once_and_within_its_ranges(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbers = "".join(line for line in TEXT.splitlines(True) if "levels" not in line)
    write_study(tmp_path, {"north": 3000, "south": 3000}, numbers + "epsilon = 5\nbudget = 5\n")
    in_turns(*FIT, "-o", "run")
    assert sorted(load("run").sample(999)[0]["age"].quantile([0.25, 0.75])) == pytest.approx(
        [40, 70], abs=5
    )
    with pytest.raises(DmcError, match="Refusal: budget"):
        in_turns(*FIT, "-o", "again")


@pytest.mark.slow
def test_a_simulation_takes_a_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_study(tmp_path, {"north": 400})
    options = ("--sites", 3, "--trials", 1, "--label", "died")
    assert "NMI" in dmc("simulate", "north.csv", *FIT[1:], "-o", "trial", *options).stdout


@pytest.mark.slow
def test_a_site_loads_no_dask_opens_no_socket_and_unpickles_nothing(tmp_path):
    write_study(tmp_path, SIZES)
    with Processes(tmp_path) as host:
        others = [host.dmc(*serving(site)) for site in ("south", "east")]
        fit, steps = host.dmc(*MAILED, "--rounds", 1, "-o", "run"), []
        until(lambda: [*tmp_path.glob("mail/requests/north/*")])
        assert "got no reply" in host.dmc(*serving("north"), "--once", "--review").fails()
        assert not (tmp_path / "mail/answers/north").exists() and not releases(tmp_path / "north")
        assert "Another `dmc serve`" in host.dmc(*serving("south"), "--once").fails()
        while fit.popen.poll() is None:
            steps.append(host.start(sys.executable, "-c", WATCHED, *serving("north"), "--once"))
            seen = json.loads(steps[-1].succeeds().splitlines()[-1])
            assert not seen["listened"] and not seen["unpickled"]
            assert not {"dask", "distributed", "tornado"} & {*seen["modules"]}
        fit.succeeds()
        assert "Labelled the records" in "".join(step.output for step in steps)
        assert not [address for other in others for address in other.listeners()]


@pytest.mark.slow
def test_killed_parties_go_on_and_workers_give_the_same_model(tmp_path):
    write_study(tmp_path, SIZES)
    with Cluster(tmp_path) as host:
        sites = {site: host.dmc(*serving(site)) for site in ("north", "east")}
        fit = host.dmc(*MAILED, "-o", "run")
        sites["north"].wait_for("Answered a release").kill()
        fit.wait_for("Waiting for south").kill()
        sites["south"], fit = host.dmc(*serving("south")), host.dmc(*MAILED, "-o", "run")
        sites["south"].wait_for("Answered a sums").kill()
        for site in "north", "south":
            sites[site] = host.dmc(*serving(site))
        assert "Each remote site keeps its labels" in fit.succeeds()
        assert [releases(tmp_path / site) for site in SIZES] == [1, 1, 1]
        for site in sites.values():
            site.signal(signal.SIGTERM)
            assert site.finish() == 128 + signal.SIGTERM and "Traceback" not in site.output

        for site in SIZES:
            host.site(site, "--study", "study.toml", "--home", site)
        host.wait_for(*SIZES)
        host.dmc(*FIT, "--scheduler", host.address, "-o", "workers").succeeds()
        (tmp_path / "other.toml").write_text(TEXT)
        other = ("--study", "other.toml", "--site", "north")
        assert "Refusal: study" in host.fit("no", *other, sites=["south"]).fails()
    files = [f"{site}.csv" for site in SIZES]
    subprocess.run([BIN / "dmc", *FIT, *files, "-o", "files"], cwd=tmp_path, check=True)
    assert (
        len({(tmp_path / run / "model.json").read_text() for run in ("run", "workers", "files")})
        == 1
    )


STOPPED_IN_A_CALLBACK = """
import ctypes, signal, sys
from dmc_dask import cli

def command(_):
    ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(int(sys.argv[1])))()
    print("still running")

signal.signal(signal.SIGINT, signal.default_int_handler)
cli.app = command
cli.main()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_is_not_lost_in_a_callback_of_the_compiler(number):
    command = [sys.executable, "-c", STOPPED_IN_A_CALLBACK, str(int(number))]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout) == (128 + number, "")


def test_a_small_site_is_left_out_without_rounds_and_a_looser_option_is_noted(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_study(tmp_path, SIZES)
    files = (f"{site}.csv" for site in SIZES)
    shown = dmc(*FIT, *files, "--rounds", 0, "--min-records", 3, "--max-rounds", 5, "-o", "run")
    assert "--min-records 3 is looser than the study's 11" in shown.stderr
    assert "--max-rounds" not in shown.stderr and "'east'" in shown.stdout
    assert (tmp_path / "run/report.html").exists()
