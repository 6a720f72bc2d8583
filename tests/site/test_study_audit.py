"""The audit of a ledger that a study has filled."""

import shutil

import pytest

from dmc_dask import (
    Reading,
)
from dmc_dask.estimators.auditing import audit_ledger
from dmc_dask.io.studies import read_study
from tests.site.parties import SIZES, Parties
from tests.studies import TEXT, patients

pytestmark = pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")


def test_the_audit_lists_only_what_was_summed_and_tests_an_earlier_file(parties):
    own, earlier = Reading(ignore="bili"), parties.folder / "earlier.csv"
    parties.complete(parties.mixture().fit, north={"reading": own})
    shutil.copy(parties.files["north"], earlier)
    patients("north", 160).to_csv(parties.files["north"], index=False)
    parties.complete(parties.mixture().fit, north={"reading": own})
    reading = read_study(parties.study).reading(own, "north")
    found = audit_ledger(parties.folder / "north", earlier, reading=reading)
    assert found.summed == ["admissions", "age", "died", "sex", "stage"]
    assert found.latest.origin and found.latest.n_records == 120
    assert "bili" in audit_ledger(parties.folder / "south").summed


def test_a_private_release_is_audited_with_the_levels_of_its_study(tmp_path):
    pytest.importorskip("opendp")
    parties = Parties(tmp_path, dict.fromkeys(SIZES, 600), TEXT + "epsilon = 5\nbudget = 5\n")
    parties.complete(parties.mixture(rounds=0).fit)
    reading = read_study(parties.study).reading()
    found = audit_ledger(tmp_path / "north", parties.files["north"], reading=reading)
    assert 0.4 < found.latest.membership.auc < 0.6
