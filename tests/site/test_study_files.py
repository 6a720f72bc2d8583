"""A serving site's own file against its study."""

import re

import numpy as np
import pandas as pd
import pytest

from dmc_dask import (
    DmcError,
    Gaussian,
    Reading,
    serve,
)
from dmc_dask.io.labels import read_labels
from dmc_dask.io.studies import read_study
from dmc_dask.protocol.files import model_json
from tests.site.parties import SIZES, Parties
from tests.studies import TEXT, patients

pytestmark = pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")


def test_the_start_checks_the_file_and_says_what_may_leave(parties):
    table = patients("north", 120)
    table.loc[[4, 9], "age"], table.loc[5, "sex"], table.loc[6, "bili"] = 999, "U", 0
    pd.concat([table, table[20:23]]).to_csv(parties.files["north"], index=False)
    assert parties.serve("north") == 0
    heard = "\n".join(parties.heard)
    assert "123 rows of 120 people. Repeated people, with more than one row: 3." in heard
    assert "'age': 2 of 123 values are out of its range of 18 to 100, the first in row 5" in heard
    assert "'sex': 1 of 123 values are unknown levels ('U')" in heard and "'bili':" not in heard
    assert read_study(parties.study).fingerprint in heard and "at least 11 people" in heard

    table.assign(age=table["age"] * 12).to_csv(parties.files["north"], index=False)
    with pytest.raises(DmcError, match=r"(?s)'age'.*most of the column"):
        parties.serve("north")
    table.assign(sex="not asked").to_csv(parties.files["north"], index=False)
    with pytest.raises(DmcError, match="give --missing 'sex=not asked'"):
        parties.serve("north")
    table.rename(columns={"bili": "bilir"}).to_csv(parties.files["north"], index=False)
    with pytest.raises(DmcError, match=r"Missing columns.*'bili'\. The file has 'bilir'"):
        parties.serve("north")
    fitted = parties.complete(parties.mixture().fit, north={"reading": Reading(ignore="bili")})
    assert "bili" not in next(r for r in fitted.releases_ if r.site == "north").model.schema.columns


def test_another_letter_case_gives_the_same_model_and_labels(parties):
    clean, table = parties.local(), pd.read_csv(parties.files["east"], dtype=str)
    table.loc[::2, "sex"] = table["sex"].str.lower()
    table.rename(columns=str.upper).to_csv(parties.files["east"], index=False)
    fitted = parties.complete(parties.mixture().fit)
    assert model_json(fitted.model_) == clean
    assert any("'f'" in line and "as the study spells it" in line for line in parties.heard)
    found = read_labels(parties.folder / "east" / parties.complete(fitted.label)["east"])
    scores = fitted.outlier_scores(patients("east", 60))
    np.testing.assert_allclose(found.outlier_score, scores, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [({1: 2}, r"(?s)neither 0 nor 1.*bias the survival"), ({0: "no", 1: "yes"}, "true and false")],
)
def test_events_in_other_codes_stop_the_site_before_anything_leaves(tmp_path, change, message):
    timed = 'died = { type = "flag" }\ndays = { type = "time", event = "died" }'
    parties = Parties(tmp_path, text=re.sub("died = .*", timed, TEXT))
    table = patients("north", 120).assign(days=9).replace({"died": change})
    table.to_csv(parties.files["north"], index=False)
    with pytest.raises(DmcError, match=message):
        parties.serve("north")


@pytest.mark.parametrize("changed", ["data", "study"])
def test_files_that_are_replaced_under_a_serving_site_are_checked_again(parties, changed):
    parties.awaited(parties.mixture().fit)

    def tell(line):
        if "What may leave" in line and changed == "data":
            patients("north", 120).assign(age=999).to_csv(parties.files["north"], index=False)
        elif "What may leave" in line:
            parties.study.write_text(parties.study.read_text().replace("= 11", "= 5"))

    where = "north", parties.files["north"], parties.folder / "north", parties.mail
    with pytest.raises(DmcError, match="most of the column" if changed == "data" else "--approve"):
        serve(read_study(parties.study), *where, once=True, tell=tell)  # as the command does
    assert not parties.entries("north")


def test_value_labels_and_decimal_commas_give_the_codes_that_the_study_lists(parties):
    pyreadstat = pytest.importorskip("pyreadstat")
    clean = parties.complete(parties.mixture(Gaussian("diag")).fit)
    labels = {"died": {0: "no", 1: "yes"}, "stage": dict(enumerate("abcd", 1))}
    table = pd.read_csv(parties.files["east"], float_precision="round_trip")
    parties.files["east"] = parties.folder / "east.sav"
    pyreadstat.write_sav(table, parties.files["east"], variable_value_labels=labels)
    table = pd.read_csv(parties.files["south"], float_precision="round_trip")
    table.astype({"died": float}).to_csv(parties.files["south"], sep=";", decimal=",", index=False)
    fitted = parties.complete(parties.mixture(Gaussian("diag")).fit)
    pd.testing.assert_frame_equal(fitted.tables_["outcomes"], clean.tables_["outcomes"])
    found = read_labels(parties.folder / "east" / parties.complete(fitted.label)["east"])
    scores = fitted.outlier_scores(patients("east", 60))
    np.testing.assert_allclose(found.outlier_score, scores, atol=1e-4)


def test_after_a_mismatch_is_mended_the_same_call_asks_the_site_again(tmp_path):
    parties = Parties(tmp_path, dict.fromkeys(SIZES, 400))
    table = patients("east", 400)
    table.assign(sex=table["sex"].mask(table.index % 10 < 9, "F").replace("M", "man")).to_csv(
        parties.files["east"], index=False
    )
    with pytest.raises(DmcError, match="Mend the data"):
        parties.complete(parties.mixture().fit)
    table.to_csv(parties.files["east"], index=False)
    fitted = parties.complete(parties.mixture().fit)
    assert "(other)" not in dict(fitted.tables_["checks"].groupby("level").size())
    assert [parties.releases(site) for site in SIZES] == [1, 1, 2]
