import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from dmc_dask import DmcError, Mixed, Reading, draft_study
from dmc_dask.cli import app
from dmc_dask.findings.outcomes import Outcome, Outcomes
from dmc_dask.io.records import read_records
from dmc_dask.io.studies import read_study
from dmc_dask.protocol.study_file import parse_study
from dmc_dask.records.blocks import concatenate
from tests.privacy.commands import dmc
from tests.studies import MARKER, TEXT, patients


def test_a_draft_is_a_study_that_quotes_no_record(tmp_path):
    table = patients("north", 200).drop(columns="note").assign(row=range(200))
    table["ward"] = ["a", 'b "2"'] * 98 + ["leprosy"] * 4
    table["seen"] = pd.date_range("2020-01-01", periods=200).astype(str)
    table["ST (0 = none)\\"] = -table["age"] / 1e5
    table.to_csv(file := tmp_path / "north.csv", index=False)
    arguments = ["study", str(file), "-o", str(tmp_path / "liver.toml"), "--outcome", "died"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    study = read_study(tmp_path / "liver.toml")
    assert (study.name, study.id, [*study.outcomes]) == ("liver", "patient", ["died"])
    types = {name: column.type for name, column in study.columns.items()}
    assert [*types.values()] == [
        "number",
        "number",
        "count",
        "ordinal",
        "category",
        "category",
        "number",
    ]
    assert study.columns["ward"].levels == ("a", 'b "2"')
    assert not [word for word in ("leprosy", MARKER, "2020") if word in study.text]
    for name in "age", "bili", "ST (0 = none)\\":
        low, high = study.columns[name].range
        assert low < table[name].min() and table[name].max() < high
        assert high - low < 4 * np.ptp(table[name]) and float(f"{high:.2g}") == high
    assert draft_study(table, "liver", outcomes=["died"]) == study.text


def test_decimal_commas_and_grouped_digits(tmp_path):
    table, file = patients("north", 60).round(2), tmp_path / "north.csv"
    table.to_csv(file, sep=";", decimal=",", index=False)
    assert draft_study(file) == draft_study(table)
    large = table.assign(bili=(1000 * table["bili"]).round() + 0.25)
    large.assign(bili=large["bili"].map("{:,.2f}".format)).to_csv(file, index=False)
    with pytest.raises(DmcError, match="--decimal"):
        draft_study(file)
    assert draft_study(file, reading=Reading(decimal=".")) == draft_study(large)


def test_levels_are_counted_by_person():
    table = pd.DataFrame({"who": [*range(60), *[0] * 20], "flat": ["a"] * 60 + ["mine"] * 20})
    assert "mine" not in draft_study(table, reading=Reading(id="who"))


def test_a_matrix_is_drafted_in_one_line():
    assert [*parse_study(draft_study(np.ones((30, 3)))).columns] == ["*"]


@pytest.mark.parametrize("name", ["ist_stroke", "nhanes", "eicu_demo", "pbc3", "penguins"])
def test_real_tables_are_drafted_and_then_read(data, name):
    file = max((data / name).glob("*.csv*"), key=lambda path: path.stat().st_size)
    study = parse_study(draft_study(file))
    flagged = [line.split()[0] for line in study.text.splitlines() if "hold text" in line]
    family, _, reading = study.applied(None, None, Reading(ignore=flagged))
    assert next(iter(read_records(file, family, reading).read())).schema.columns == (
        *(name for name in study.columns if name not in flagged),
    )


def test_records_are_held_to_the_study():
    table = patients("north", 4).assign(
        age=[5, 50, 500, np.nan], bili=[0, 0.5, 2, 3], stage=[1, 9, 2, 2], sex=["F", "x", "F", ""]
    )
    reading = parse_study(TEXT).reading(Reading(ignore=["admissions"]))
    block = concatenate([*read_records(table, Mixed(["sex"]), reading).read()])
    assert block.schema.columns == ("age", "bili", "stage", "sex")
    expected = [[18, np.nan, 1], [50, 1, np.nan], [100, 2, 2], [np.nan, 3, 2]]
    np.testing.assert_array_equal(block.values, expected)
    assert block.schema.levels == {"sex": ("F", "M")}
    assert block.codes.ravel().tolist() == [0, 2, 0, -1]


def test_a_file_that_breaks_after_its_head_gets_the_readers_message(write):
    path = write(b"a,b\n" + b"1.5,2\n" * 9000 + b"secr\xe9t,3\n")
    with pytest.raises(DmcError, match="--encoding"):
        draft_study(path)


def test_a_draft_takes_the_outcomes_and_the_treatment_of_a_fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    more = {"Days": range(100), "status": [0, 1] * 47 + [2] * 6, "arm": [*range(1, 5)] * 25}
    patients("north", 100).drop(columns="note").assign(**more).to_csv("north.csv", index=False)
    given = ["days:status=2:90", "admissions:number", "stage:category", "bili:died"]
    dmc(f"study north.csv -o trial.toml --outcome {','.join(given)} --treatment arm")
    study = read_study("trial.toml")
    found = study.described(Outcomes())
    assert [*study.columns] == ["age", "sex"] and found.treatment.levels == (*"1234",)
    assert {Outcome.of(each) for each in ("Days:status=2:90", given[1], given[3])} < {*found.each}
    assert study.outcomes["stage"].type == "category"
    with pytest.raises(DmcError, match="event_level: '3' is unknown"):
        parse_study(study.text.replace('event_level = "2"', "event_level = 3"))
    with pytest.raises(DmcError, match="'sex' is to be a time"):
        draft_study("north.csv", outcomes=["sex:died"])
