import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dmc_dask import DistributedMixture, DmcError, Privacy, Reading, load
from tests.privacy.commands import dmc, write_site

OPTIONS = "-k 2 --seed 3 --id who"


@pytest.fixture(autouse=True)
def sites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return {name: write_site(f"{name}.csv", seed=i) for i, name in enumerate(["north", "south"])}


@pytest.mark.parametrize("more", ["", pytest.param("--family vmf", marks=pytest.mark.slow)])
def test_release_merge_and_label_give_what_fit_gives(sites, more):
    dmc(f"fit north.csv south.csv {OPTIONS} {more} --rounds 0 -o fitted")
    for name in sites:
        dmc(f"release {name}.csv {OPTIONS} {more} -o {name}.json")
        assert Path(f"{name}.json").read_text() == Path(f"fitted/releases/{name}.json").read_text()
        assert "person" not in Path(f"{name}.json").read_text()
    dmc("merge south.json north.json -k 2 --seed 3 -o merged")
    assert Path("merged/model.json").read_text() == Path("fitted/model.json").read_text()
    dmc("label merged north.csv --id who -o labels.csv")
    expected = load("fitted/model.json").predict(sites["north"])
    assert pd.read_csv("labels.csv")["label"].tolist() == expected.tolist()


def test_a_site_joins_later_without_the_others_records(sites):
    dmc(f"release north.csv {OPTIONS} -o north.json")
    dmc("merge north.json -k 2 -o first")
    Path("north.csv").unlink()
    (sites["south"][["b", "a"]] + 100).to_csv("late.csv", index=False)
    dmc("release late.csv -k 4 -o late.json")
    dmc("merge first/releases/north.json late.json -k 4 -o second")
    centres = np.sort(load("second/model.json").means_[:, 0])
    assert centres == pytest.approx([0, 8, 100, 108], abs=0.5)


def test_merge_names_the_file_that_does_not_belong(sites):
    dmc(f"release north.csv {OPTIONS} -o north.json")
    dmc(f"release south.csv {OPTIONS} --covariance diag -o diag.json")
    sites["south"].add_prefix("other_").to_csv("other.csv", index=False)
    dmc("release other.csv -k 2 -o other.json")
    shutil.copy("north.json", "copy.json")
    document = json.loads(Path("north.json").read_text())
    Path("renamed.json").write_text(json.dumps(document | {"site": "east"}))
    Path("newer.json").write_text(json.dumps(document | {"version": 99}))
    causes = {
        "diag.json": "family",
        "other.json": "do not match",
        "copy.json": "repeats site",
        "north.json": "repeats site",
        "renamed.json": "repeats north.json",
        "newer.json": "newer",
        "south.csv": "not valid JSON",
        "absent.json": "No such file",
    }
    for file, cause in causes.items():
        with pytest.raises(DmcError, match=f"{file}.*{cause}"):
            dmc(f"merge north.json {file} -k 2 -o run")
        assert not Path("run").exists()


def test_the_budget_outlasts_commands_names_and_working_folders(tmp_path, monkeypatch):
    pytest.importorskip("opendp")
    private = f"{OPTIONS} --local-k 1 --epsilon 1 --bounds=-5:15"
    assert "2.5, 1 is now spent" in dmc(f"release north.csv {private} --budget 2.5 -o one.json")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "2 is now spent" in dmc(f"release ../north.csv {private} --site alias -o two.json")
    with pytest.raises(DmcError, match="2 is spent"):
        dmc(f"release ../north.csv {private} --budget 2.5 -o three.json")
    assert not Path("three.json").exists()
    assert "1 is now spent" in dmc(f"release ../south.csv {private} --budget 2.5 -o south.json")


def test_releases_without_a_budget_or_from_another_home_are_charged_too():
    pytest.importorskip("opendp")
    private = f"release north.csv {OPTIONS} --local-k 1 --epsilon 1 --bounds=-5:15 --force -o a"
    dmc(private)
    assert "epsilon of 2 in all" in dmc(f"{private} --home first")
    for home in "", "--home first", "--home second":
        with pytest.raises(DmcError, match="2 is spent"):
            dmc(f"{private} --budget 2.5 {home}")
    shutil.rmtree("first")
    with pytest.raises(DmcError, match=r"first/ledger\.sqlite, which is gone"):
        dmc(f"{private} --budget 2.5")


def test_a_run_spends_its_epsilon_once_whatever_its_rounds():
    pytest.importorskip("opendp")
    privacy = Privacy(epsilon=1, bounds=(-5, 15), budget=3)
    model = DistributedMixture(1, privacy=privacy, reading=Reading(id="who"), n_virtual=0)
    for rounds in "auto", 2, 0:
        model.set_params(rounds=rounds).fit(["north.csv", "south.csv"])
    with pytest.raises(DmcError, match="3 is spent"):
        model.set_params(rounds="auto").fit(["north.csv"])


@pytest.mark.parametrize(
    "given, bounds",
    [("0:9", [0, 9]), ("-1,9", [-1, 9]), ("a=0:1,b=-2:3e2", {"a": [0, 1], "b": [-2, 300]})],
)
def test_the_release_and_the_log_state_the_policy(given, bounds):
    pytest.importorskip("opendp")
    private = f"--local-k 1 --epsilon 2 --delta 1e-8 --bounds={given}"
    dmc(f"release north.csv {OPTIONS} {private} --home home -o north.json")
    stated = json.loads(Path("north.json").read_text())["privacy"]
    assert (stated["epsilon"], stated["delta"], stated["bounds"]) == (2, 1e-8, bounds)
    entry = json.loads(dmc("ledger home --show 1"))
    assert entry["answer"]["release"] == json.loads(Path("north.json").read_text())
    assert "epsilon of 2 and a delta of 1e-08" in dmc("ledger home")


@pytest.mark.parametrize(
    "line, message",
    [
        (f"release north.csv {OPTIONS} -o x.json --epsilon 1 --bounds wide", "such as 0:100"),
        (f"release north.csv {OPTIONS} -o x.json --min-bits 50", "min_bits of 50"),
        (f"release north.csv {OPTIONS} -o x.json --budget 1", "needs epsilon"),
        ("worker 127.0.0.1:1 --site north --data north.csv --epsilon 1", "needs a --budget"),
    ],
)
def test_mistakes_get_a_message_and_no_file(line, message):
    with pytest.raises(DmcError, match=message):
        dmc(line)
    assert not Path("x.json").exists()


def test_releases_made_for_fewer_clusters_get_a_note():
    for name in "north", "south":
        dmc(f"release {name}.csv {OPTIONS} --local-k 4 -o {name}.json")
    assert "made with -k 2" in dmc("merge north.json south.json -k 4 -o more")
    assert "made with" not in dmc("merge north.json south.json -k 2 -o same")
