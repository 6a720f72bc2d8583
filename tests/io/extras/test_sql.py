"""SQLite, and a real PostgreSQL server on loopback."""

import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from adbc_driver_postgresql import dbapi

from dmc_dask import DistributedMixture, Gaussian, Mixed, Site
from dmc_dask.errors import DataError
from dmc_dask.io.records import read_records
from dmc_dask.io.stamps import data_stamp
from dmc_dask.records.reading import Reading
from tests.clusters import Cluster, Processes, free_port

PASSWORD = "hushed-5f3a"


@pytest.fixture(scope="module")
def server():
    if not (initdb := shutil.which("initdb")):
        pytest.skip("PostgreSQL is not installed; .ci/tools installs it.")
    programs, port = Path(initdb).resolve().parent, free_port()
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL will not run as root.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "-U", "owner", "-A", "scram-sha-256", "--pwfile=password", "-N", "-E", "UTF8")
        run("pg_ctl", "-w", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k ''", "start")
        try:
            yield f"postgresql://owner:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-w", "-m", "immediate", "stop")


class Database(NamedTuple):
    address: str

    def run(self, *statements):
        if "://" in self.address:
            connection = dbapi.connect(self.address, autocommit=True)
        else:
            connection = sqlite3.connect(self.address, isolation_level=None)
        with closing(connection), closing(connection.cursor()) as cursor:
            for statement in statements:
                cursor.execute(statement)


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def database(request, tmp_path):
    """40,000 visits: number i has a weight of i / 4 or, if i is a multiple of 10, none."""
    if request.param == "sqlite":
        database = Database(str(tmp_path / "north #1.db"))
    else:
        database = Database(request.getfixturevalue("server"))
        database.run("DROP SCHEMA public CASCADE", "CREATE SCHEMA public")
    database.run(
        'CREATE TABLE "my ""visits" (who text, "Weight" numeric(9, 2), age int, ward text)',
        'INSERT INTO "my ""visits" '
        "WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 39999) "
        "SELECT '0' || i, CASE WHEN i % 10 > 0 THEN i / 4.0 END, i % 70, "
        "CASE WHEN i % 2 = 0 THEN 'icu' END FROM n",
    )
    return database


def test_the_only_table_a_named_one_or_a_query(database, read, refusal):
    i, family = np.arange(40_000), Mixed(["ward"])
    expected = np.column_stack([np.where(i % 10, i / 4, np.nan), i % 70])
    block = read(database.address, family, id="who")
    np.testing.assert_array_equal(block.values, expected)
    assert block.ids[7] == "07" and block.codes[:2, 0].tolist() == [0, -1]
    database.run("CREATE TABLE wards (a int)")
    assert "'wards'. Give --table or --query" in refusal(database.address)
    assert len(read(database.address, family, id="who", table='my "visits')) == len(i)
    query = """SELECT "Weight" FROM "my ""visits" WHERE who LIKE '%7' ORDER BY 1 DESC;"""
    np.testing.assert_array_equal(
        read(database.address, query=query).values, expected[::-1][2::10, :1]
    )


def test_nothing_is_written_and_no_error_quotes_the_query(database, read, refusal):
    for query in ("SELECT hushed FROM hushed", 'DELETE FROM "my ""visits" RETURNING 4242'):
        assert "refused the --table or --query" in refusal(database.address, query=query)
    assert "refused" in refusal(database.address, table='x"; DROP TABLE "my ""visits"; --')
    assert len(read(database.address, id="who", ignore="ward")) == 40_000


def test_a_change_between_passes_is_noticed(database):
    source = read_records(database.address, Gaussian(), Reading(id="who", ignore="ward"))
    assert len(list(source.read())) == len(list(source.read())) > 1
    stamp = data_stamp(database.address, Reading())
    assert stamp == data_stamp(database.address, Reading())
    assert stamp != data_stamp(database.address, Reading(query="SELECT 1"))
    database.run("""UPDATE "my ""visits" SET age = 71 WHERE who = '05'""")
    assert stamp != data_stamp(database.address, Reading())
    with pytest.raises(DataError, match="changed"):
        list(source.read())


QUERY = """SELECT who, age, "Weight" FROM "my ""visits" WHERE who < '02' AND who <> 'hushed'"""


def test_a_fitted_estimator_does_not_show_the_query(database):
    fitted = DistributedMixture(2, reading=Reading(id="who", query=QUERY))
    fitted.fit([Site("north", database.address)])
    assert "hushed" not in f"{fitted!r} {fitted.summary_} {fitted._repr_html_()}"


@pytest.mark.slow
def test_no_command_shows_or_stores_the_query_or_the_password(database, tmp_path):
    (work := tmp_path / "work").mkdir()
    address, options = database.address, ("--id", "who", "--query", QUERY)
    if "://" not in address:
        address = shutil.copy(address, tmp_path / "north.db")
    with Processes(work) as processes:
        runs = [
            ("fit", address, "-k", 2, "-o", "run"),
            ("release", address, "-k", 2, "-o", "north.json", "--home", "home"),
            ("audit", "north.json", address),
            ("label", "run", address, "-o", "labels.csv"),
        ]
        outputs = [processes.dmc(*run, *options).succeeds() for run in runs]
        outputs.append(
            processes.dmc("label", "run", address, "-o", "a.csv", "--table", "x").fails()
        )
    assert all(outputs) and not [text for text in outputs if "hushed" in text]
    files = [path for path in work.rglob("*") if path.is_file()]
    assert len(files) > 9 and not [path for path in files if b"hushed" in path.read_bytes()]


@pytest.mark.slow
def test_types_of_postgresql_and_a_wrong_password(server, read, refusal):
    key = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
    Database(server).run(
        "CREATE SCHEMA trial",
        "CREATE TYPE trial.arm AS ENUM ('drug', 'placebo')",
        "CREATE TABLE trial.t (who uuid, arm trial.arm, ok bool, x real, day date)",
        f"INSERT INTO trial.t VALUES ('{key}', 'drug', true, 1.5, '2024-01-31')",
    )
    block = read(server, Mixed(["arm", "day"]), id="who", table="trial.t")
    assert block.schema.levels == {"arm": ("drug",), "day": ("2024-01-31",)}
    assert list(block.ids) == [key] and block.values.tolist() == [[1, 1.5]]
    assert "refused the connection" in refusal(server.replace(PASSWORD, "hushed-wrong"))


@pytest.mark.slow
def test_a_worker_keeps_its_query_and_password(database, tmp_path):
    (work := tmp_path / "work").mkdir()
    with Cluster(work) as cluster:
        worker = cluster.site(
            "north", f"--data={database.address}", "--id", "who", "--query", QUERY
        )
        cluster.wait_for("north")
        shown = cluster.fit("run", sites=["north"]).succeeds()
        shown += f"{cluster.client.get_events()} {worker.output} {cluster.scheduler.output}"
    files = [path for path in work.rglob("*") if path.is_file()]
    assert "hushed" not in shown and (work / "run/model.json") in files
    assert not [path for path in files if b"hushed" in path.read_bytes()]
