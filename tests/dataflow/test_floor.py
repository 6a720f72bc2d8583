"""Nothing that a coordinator sets lowers the policy of a site's worker."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

from dmc_dask import DmcError, Gaussian, Mixed, Privacy, Reading
from dmc_dask.consensus.views import Recipe
from dmc_dask.dataflow.ensemble import view_task
from dmc_dask.dataflow.floor import agreed_reading
from dmc_dask.dataflow.owner import release_further
from dmc_dask.dataflow.site_tasks import release_task
from dmc_dask.dataflow.sites import Holding, run_at_site
from dmc_dask.dataflow.worker import SitePlugin
from dmc_dask.io.formats import release_json
from dmc_dask.io.ledger import Ledger
from dmc_dask.privacy.local import Request
from tests.clusters import Cluster, write_sites
from tests.privacy.commands import write_site

OFF = Privacy.off()
ASKED = Request(Gaussian(), 2, privacy=OFF)
PRIVATE = Privacy(epsilon=1, bounds=(-5, 15), budget=2)
NAMING_COLUMNS = ("ignore", "id", "sequence", "step", "keep")


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(n_workers=1, processes=False, protocol="inproc", silence_logs=60,
                     dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster, set_as_default=False) as client,
    ):  # fmt: skip
        yield client


@pytest.fixture
def worker(client, tmp_path):
    """worker(**owner's settings) gives ask(task, *arguments, **coordinator's reading options)."""
    write_site(tmp_path / "north.csv")

    def start(floor=None, reading=None, **more):
        path, reading = str(tmp_path / "north.csv"), reading or Reading(ignore="who")
        holding = Holding("north", path, reading, floor or Privacy(), tmp_path, **more)
        client.register_plugin(SitePlugin(replace(holding, ledger=Ledger.within(tmp_path))))

        def ask(task, *arguments, path=None, **options):
            call = (run_at_site, "north", path, Reading(**options), 1, task, *arguments)
            return client.submit(*call, pure=False).result()

        return ask

    return start


def test_the_gate_stays_on_and_the_log_holds_all_that_left(worker, tmp_path):
    ask = worker(Privacy(min_records=40))
    made = ask(release_task, replace(ASKED, local_components=300), None).release
    assert made.privacy.min_records == 40 and made.model.weights.min() * 300 >= 40
    answer = ask(release_further, made.model, OFF, 1, 0)
    assert not (answer.counts % 1).any() and answer.counts[answer.counts > 0].min() >= 40
    entries = map(json.loads, (tmp_path / "releases.log").read_text().splitlines())
    copies = [(tmp_path / entry["file"]).read_text() for entry in entries]
    assert copies == [release_json(made), release_json(answer)]


def test_rounds_are_counted_however_they_are_numbered(worker):
    ask = worker(Privacy(max_rounds=2))
    model = ask(release_task, ASKED, None).release.model
    for k in 1, 2, 2:
        ask(release_further, model[np.arange(k)], OFF, 1, 0)
    for number in 1, 0, 3:
        with pytest.raises(DmcError, match="2 further rounds"):
            ask(release_further, model[np.arange(3)], OFF, number, 0)


def test_fresh_seeds_run_out_also_after_a_restart_but_a_repeat_is_free(worker):
    with pytest.raises(DmcError, match="--max-releases"):
        worker(max_releases=0)(release_task, ASKED, None)
    for seed in 0, 1, 0:
        worker(max_releases=2)(release_task, replace(ASKED, seed=seed), None)
    with pytest.raises(DmcError, match="--max-releases"):
        worker(max_releases=2)(release_task, replace(ASKED, seed=2), None)


def test_the_owners_file_cannot_be_had_by_its_path(worker, tmp_path):
    ask = worker()
    for path in tmp_path / "north.csv", tmp_path / "n*.csv":
        with pytest.raises(DmcError, match="holds that file"):
            ask(release_task, ASKED, None, path=str(path), ignore="who")
    write_site(tmp_path / "backup.csv")
    answer = ask(release_task, ASKED, None, path=str(tmp_path / "backup.csv"), ignore="who")
    assert answer.release.privacy.gated


def test_an_ignored_column_stays_out_under_any_reading(worker, tmp_path):
    words = np.random.default_rng(0).choice(["leprosy", "asthma"], size=(200, 1))
    pd.DataFrame({"who": words[:, 0], "b": np.arange(200) / 7}).to_csv(
        tmp_path / "north.csv", index=False
    )
    ask, columns = worker(), ["who", "x", "b", "who,b"]
    for options in {}, {"keep": "who"}:
        made = ask(
            release_task, replace(ASKED, family=Mixed(["who", "x"])), None, **options
        ).release
        assert made.model.schema.columns == ("b",)
    with pytest.raises(DmcError, match="owner ignores"):
        worker(reading=Reading(ignore="whoo"))(
            release_task, replace(ASKED, family=Mixed(columns)), None
        )


@pytest.mark.parametrize("option", sorted({*vars(Reading())} - {*NAMING_COLUMNS}))
def test_an_option_that_is_compared_with_cells_is_the_owners_alone(worker, option):
    value = {"header": 5, "decimal": ",", "empty_rows": "keep"}.get(option, "3")
    with pytest.raises(DmcError, match=f"only its owner can set --{option.replace('_', '-')}"):
        worker()(release_task, ASKED, None, **{option: value})


def test_a_value_that_occurs_gets_the_answer_of_one_that_does_not(worker, tmp_path):
    with (tmp_path / "north.csv").open("a") as file:
        file.write("612.5,-9,x\n1,oops,y\n")
    ask, answers = worker(reading=Reading(ignore="who", missing=["-9"])), set()
    for code in "a=612.5", "a=612.6", "oops":
        with pytest.raises(DmcError) as caught:
            ask(release_task, ASKED, None, missing=["-9", code])
        answers.add(str(caught.value))
    assert len(answers) == 1
    with pytest.raises(DmcError, match=r"Column 'b', row 302.* is not a number"):
        ask(release_task, ASKED, None, missing="-9")


def test_the_owners_options_win_and_without_a_gate_any_may_be_added():
    own = Reading(sequence="person", ignore="name", decimal=",")
    asked = Reading(sequence="visit", step="day", ignore=["x", "name"], decimal=".")
    agreed = replace(own, step="day", ignore=("name", "x"))
    assert agreed_reading("north", own, asked, Privacy()) == agreed
    asked = replace(asked, missing="-9")
    assert agreed_reading("north", own, asked, OFF) == replace(agreed, missing="-9")


def test_an_ensemble_takes_no_column_that_the_owner_did_not_call_an_id(worker):
    recipe = Recipe(2, None, None)
    for key in "who", "a":
        with pytest.raises(DmcError, match="would leave the site"):
            worker()(view_task, recipe, 0, id=key)
    assert len(worker(reading=Reading(id="who"))(view_task, recipe, 0, id="a").ids) == 300
    with pytest.raises(DmcError, match="no record's labels"):
        worker(PRIVATE)(view_task, recipe, 0)


def test_a_private_site_answers_privately_until_its_budget_ends(worker):
    pytest.importorskip("opendp")
    made = worker(PRIVATE)(release_task, ASKED, None).release
    assert made.privacy == PRIVATE and made.log_privacy is None
    rich = Privacy(epsilon=100, bounds=(0, 1), budget=1000)
    assert worker(PRIVATE)(release_further, made.model, rich, 1, 0).privacy == PRIVATE
    with pytest.raises(DmcError, match="2 is spent"):
        worker(PRIVATE)(release_task, replace(ASKED, privacy=rich), None)


def test_a_private_sites_errors_say_nothing_of_its_rows(worker, tmp_path):
    pytest.importorskip("opendp")
    with pytest.raises(DmcError, match="only its owner can set --keep"):
        worker(PRIVATE)(release_task, ASKED, None, keep="a")
    with (tmp_path / "north.csv").open("a") as file:
        file.write("1,oops,x\n")
    with pytest.raises(DmcError, match=r"errors\.log") as caught:
        worker(PRIVATE)(release_task, ASKED, None)
    assert "301" not in str(caught.value) and "301" in (tmp_path / "errors.log").read_text()


@pytest.mark.slow
def test_the_commands_options_are_the_floor_and_the_budget_survives_a_restart(tmp_path):
    pytest.importorskip("opendp")
    write_sites(tmp_path, ["north"], n=3000)
    owner = ("--epsilon", 1, "--bounds=-5:25", "--budget", 2.5, "--home", "north.dmc")
    with Cluster(tmp_path) as cluster:
        cluster.site("north", *owner)
        cluster.wait_for("north")
        cluster.fit("run", "--min-records", 0, "--rounds", 1, sites=["north"]).succeeds()
        assert [entry["privacy"]["epsilon"] for entry in cluster.releases("north")] == [1, 1]
        cluster.remove("north")
        cluster.site("north", *owner)
        cluster.wait_for("north")
        assert "2 is spent" in cluster.fit("again", sites=["north"]).fails()
