from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import rdata

from dmc_dask import Mixed
from dmc_dask.records.schema import Schema, union

SEVERITY = {1: "none", 2: "mild", 3: "severe"}


@pytest.mark.parametrize("suffix", ["sav", "zsav", "dta"])
def test_value_labels_and_declared_missing_values(suffix, tmp_path, read):
    gap = "a" if suffix == "dta" else -9
    table = pd.DataFrame(
        {"who": ["007", "b", "c", "d"], "pain": [3, 1, 2, 8], "bmi": [2.5, gap, 3.0, 4.0]}
    )
    path, labels = tmp_path / f"a.{suffix}", {"pain": SEVERITY | {8: "refused"}}
    if suffix == "dta":
        options = {"missing_user_values": {"bmi": ["a"]}}
        pyreadstat.write_dta(table, path, variable_value_labels=labels, **options)
    else:
        options = {"missing_ranges": {"bmi": [-9]}, "compress": suffix == "zsav"}
        pyreadstat.write_sav(table, path, variable_value_labels=labels, **options)
    block = read(path, Mixed(["pain"]), id="who", missing="pain=8")
    assert block.schema.levels == {"pain": ("none", "mild", "severe")}
    assert block.codes[:, 0].tolist() == [2, 0, 1, -1] and block.ids[0] == "007"
    np.testing.assert_array_equal(block.values[:, 0], [2.5, np.nan, 3, 4])
    assert read(path, id="who").values[:, 0].tolist() == [3, 1, 2, 8]


def test_a_sas_data_set(write, read, refusal):
    """ReadStat made the file from these values: readstat visits.dta visits.sas7bdat"""
    path = Path(__file__).with_name("visits.sas7bdat")
    block = read(path, Mixed(["pain"]), id="who", missing="pain=8")
    assert list(block.ids) == ["007", "b", "é", "d"] and block.codes[:, 0].tolist() == [2, 0, 1, -1]
    np.testing.assert_array_equal(block.values[:, 0], [2.5, np.nan, 3, 4])
    assert "cut short" in refusal(write(path.read_bytes()[:-1000], "cut.sas7bdat"), id="who")


def test_a_tibble_that_r_saved(read, refusal):
    """visits.R made the file."""
    path = Path(__file__).with_name("visits.rds")
    block = read(path, Mixed(["stage", "pain"]), id="row.names", ignore="day")
    assert block.schema.levels == {"stage": ("low", "medium", "high"), "pain": ("none", "mild")}
    table = block.to_data()
    assert table["stage"].tolist()[:3] == ["high", "low", "medium"]
    assert table["pain"].isna().tolist() == [False, False, True, True]
    np.testing.assert_array_equal(block.values, [[1, 1], [np.nan, 0], [3, np.nan], [4, 1]])
    assert list(block.ids) == ["1", "2", "3", "4"]
    assert "'day'" in refusal(path, Mixed(["stage", "pain"]))


def test_other_r_objects(tmp_path, read, refusal):
    rdata.write_rds(path := tmp_path / "a.rds", values := np.array([[1.5, 2], [3, 4], [5, 7]]))
    np.testing.assert_array_equal(read(path).values, values)
    rdata.write_rds(path, {"secret": 4242})
    assert "no data frame" in refusal(path)


def test_a_declared_order_outlasts_sites_that_lack_a_level():
    orders = [("low", "high"), ("low", "medium", "high"), ("high",)]
    for some in (orders, orders[::-1]):
        assert union(Schema(("a",), {"a": order}) for order in some).levels["a"] == orders[1]


def test_the_published_survey_files(data, read):
    folder = data / "nhanes/original"
    expected = pyreadstat.read_xport(folder / "DEMO_G.XPT")[0].set_index("SEQN")
    for name in ("DEMO_G.XPT", "DEMO_G.rds"):
        block = read(folder / name, id="SEQN")
        assert list(block.ids) == [str(int(key)) for key in expected.index]
        np.testing.assert_allclose(
            block.to_data().rename(columns=str.upper)[list(expected)], expected, atol=1e-70
        )
