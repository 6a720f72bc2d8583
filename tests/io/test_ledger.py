import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from dmc_dask.errors import DmcError
from dmc_dask.io.ledger import Ledger


def test_the_budget_is_remembered_until_its_owner_changes_it(tmp_path):
    assert Ledger.within(tmp_path).charge(5, 1e-6, None) is None
    assert not list(tmp_path.iterdir())
    for budget in 0.3, None, None:
        balance = Ledger.within(tmp_path).charge(0.1, 1e-6, budget)
    assert balance == pytest.approx((0.3, 0.3))
    with pytest.raises(DmcError, match=r"0\.3 is spent"):
        Ledger.within(tmp_path).charge(0.1, 1e-6, None)
    assert Ledger.within(tmp_path).charge(0.1, 1e-6, 1) == pytest.approx((0.4, 1))


def test_racing_threads_and_processes_cannot_overspend(tmp_path):
    script = (
        "import pathlib, sys; from dmc_dask.io.ledger import Ledger\n"
        "while True: Ledger.within(pathlib.Path(sys.argv[1])).charge(1, 1e-6, 60); print('paid')"
    )

    def spend(in_process):
        if not in_process:
            done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True)
            assert b"60 is spent" in done.stderr
            return done.stdout.count(b"paid")
        for paid in range(100):
            try:
                Ledger.within(tmp_path).charge(1, 1e-6, 60)
            except DmcError:
                return paid

    with ThreadPoolExecutor(5) as pool:
        assert sum(pool.map(spend, [False, False, True, True, True])) == 60


def test_a_damaged_or_newer_ledger_is_no_fresh_budget(tmp_path):
    ledger = Ledger.within(tmp_path)
    sqlite3.connect(ledger.path).execute("PRAGMA user_version = 9").connection.close()
    with pytest.raises(DmcError, match="newer version"):
        ledger.charge(1, 1e-6, 5)
    ledger.path.write_bytes(b"garbage" * 100)
    with pytest.raises(DmcError, match="nothing is released"):
        ledger.charge(1, 1e-6, 5)


def test_a_file_has_one_ledger_however_it_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link.csv").symlink_to("a.csv")
    assert (
        Ledger.of_data("link.csv") == Ledger.of_data(tmp_path / "a.csv") != Ledger.of_data("b.csv")
    )
