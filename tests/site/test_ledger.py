import pickle
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from dmc_dask.errors import DmcError
from dmc_dask.site.ledger import Entry, Ledger

SPENDING = """
from datetime import datetime
from pathlib import Path
from dmc_dask.privacy.policy import Privacy
from dmc_dask.site.budget import affording
from dmc_dask.site.ledger import Entry, Ledger

def spend(home, epsilon, budget, data="/north.csv"):
    ledger, policy = Ledger.within(Path(home)), Privacy(epsilon=epsilon, budget=budget)
    with affording(policy, ledger, data) as balance, ledger.open() as book:
        book.add(Entry(str(datetime.now()), "release", epsilon=epsilon, delta=0, budget=budget))
    return balance
"""
exec(SPENDING, spending := {})
spend = spending["spend"]


def test_the_budget_is_remembered_until_its_owner_changes_it(tmp_path):
    assert spend(tmp_path, 0.1, None) == (0.1, None)
    for budget in 0.3, None:
        balance = spend(tmp_path, 0.1, budget)
    assert balance == pytest.approx((0.3, 0.3))
    with pytest.raises(DmcError, match=r"0\.3 is spent"):
        spend(tmp_path, 0.1, None)
    assert spend(tmp_path, 0.1, 1) == pytest.approx((0.4, 1))


def test_racing_threads_processes_and_homes_cannot_overspend(tmp_path):
    def race(i):
        home = str(tmp_path / f"home{i % 2}")
        if i < 2:
            script = f"{SPENDING}\nwhile True: spend({home!r}, 1, 60); print('paid')"
            done = subprocess.run([sys.executable, "-c", script], capture_output=True)
            assert b"60 is spent" in done.stderr
            return done.stdout.count(b"paid")
        for paid in range(100):
            try:
                spend(home, 1, 60)
            except DmcError as error:
                assert "60 is spent" in str(error)
                return paid

    with ThreadPoolExecutor(5) as pool:
        assert sum(pool.map(race, range(5))) == 60


def test_a_damaged_or_newer_ledger_is_no_fresh_budget(tmp_path):
    path = Ledger.within(tmp_path).path
    sqlite3.connect(path).execute("PRAGMA user_version = 9").connection.close()
    with pytest.raises(DmcError, match="newer version"):
        spend(tmp_path, 1, 5)
    path.write_bytes(b"garbage" * 100)
    with pytest.raises(DmcError, match="nothing is released"):
        spend(tmp_path, 1, 5)


@pytest.mark.parametrize("name", ["budget.sqlite", "releases.log"])
def test_damaged_files_of_version_1_are_never_passed_over(tmp_path, name):
    (tmp_path / name).write_bytes(b"garbage" * 100)
    for _ in range(2):
        with pytest.raises(DmcError, match=name):
            spend(tmp_path, 1, 5)


def test_a_file_has_one_ledger_however_it_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.csv").symlink_to("a.csv")
    link, same, other = (Ledger.of_data(f).path for f in ("link.csv", tmp_path / "a.csv", "b.csv"))
    assert link == same != other


def test_a_hard_link_or_a_move_keeps_the_budget_and_another_file_has_its_own(tmp_path):
    first, link, moved, other = (tmp_path / f"{name}.csv" for name in "abcd")
    first.write_text("x\n1\n")
    spend(tmp_path / "0", 1, 5, first)
    link.hardlink_to(first)
    assert spend(tmp_path / "1", 1, None, link) == (2, 5)
    assert spend(tmp_path / "2", 1, None, first.rename(moved)) == (3, 5)
    link.write_text("x\n1\n2\n")
    assert spend(tmp_path / "3", 1, None, moved) == (4, 5)
    other.write_text("x\n2\n")
    assert spend(tmp_path / "4", 1, None, other) == (1, None)


def test_a_ledger_in_memory_travels_whole():
    ledger, entry = Ledger(), Entry("now", "release", "run", stamp="abc")
    with ledger.open() as book:
        book.add(entry)
    with pickle.loads(pickle.dumps(ledger)).open() as book:
        assert list(book.entries()) == [(1, entry)]
