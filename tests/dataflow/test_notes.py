import warnings

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from dmc_dask import (
    CategoricalHMM,
    DistributedMixture,
    DmcError,
    Gaussian,
    Mixed,
    Mixture,
    Reading,
    Site,
)
from dmc_dask.cli import app
from dmc_dask.errors import DmcWarning

FAMILY = Mixed(categorical=["smoker"])


def clinic(seed, n=300):
    rng = np.random.default_rng(seed)
    ill = rng.random(n) < 0.4
    columns = {"age": rng.normal(40 + 30 * ill, 8), "creatinine": rng.normal(1 + ill, 0.2)}
    return pd.DataFrame(columns).assign(smoker=np.where(rng.random(n) < 0.4, "yes", "no"))


def notes_of(sites, k=2, family=FAMILY, **settings):
    with warnings.catch_warnings(action="ignore"):
        return " ".join(DistributedMixture(k, family, **settings).fit(sites).summary_["notes"])


CHANGES = [
    (lambda frame: frame, ""),
    (lambda frame: frame.assign(creatinine=88 * frame["creatinine"]), "'creatinine' is about"),
    (lambda frame: frame.assign(age=frame["age"] / 12), "'age' is about"),
    (lambda frame: frame.replace({"yes": "Y", "no": "N"}), "'smoker' has none of the levels"),
]


@pytest.mark.parametrize(("change", "note"), CHANGES[:3])
def test_releases_alone_give_a_note_on_a_site_that_writes_a_column_differently(change, note):
    notes = notes_of([Site("north", clinic(0, 400)), Site("south", change(clinic(1)))], rounds=0)
    assert note.partition(" ")[0] in notes and ("'south'" in notes) == bool(note) == bool(notes)


@pytest.mark.parametrize("levels", [("Y", "N"), ("YES", "no"), (2, 1)])
def test_releases_alone_stop_a_fit_or_a_merge_for_other_levels(tmp_path, monkeypatch, levels):
    monkeypatch.chdir(tmp_path)
    usual = (1, 0) if levels == (2, 1) else ("yes", "no")
    for seed, (name, own) in enumerate({"north": usual, "south": levels}.items()):
        frame = clinic(seed)
        frame.assign(smoker=np.where(frame["smoker"] == "yes", *own)).to_csv(
            f"{name}.csv", index=False
        )
        release = f"release {name}.csv -k 2 --categorical smoker -o {name}.json"
        assert CliRunner().invoke(app, release).exit_code == 0
    with pytest.raises(DmcError, match=r"(?s)'smoker'.*'south'.*--allow-difference smoker"):
        notes_of(["north.csv", "south.csv"], rounds=0)
    merge = "merge north.json south.json -k 2 -o run"
    assert "--allow-difference smoker" in str(CliRunner().invoke(app, merge).exception)
    assert CliRunner().invoke(app, f"{merge} --allow-difference smoker").exit_code == 0


@pytest.mark.parametrize(("change", "note"), CHANGES)
def test_a_file_that_is_written_unlike_the_model_is_noted(tmp_path, change, note):
    DistributedMixture(2, FAMILY).fit([clinic(0)]).save(model := tmp_path / "model.json")
    change(clinic(1)).to_csv(file := tmp_path / "new.csv", index=False)
    result = CliRunner().invoke(app, ["label", str(model), str(file), "-o", f"{tmp_path}/o.csv"])
    assert result.exit_code == 0 and note in result.stdout
    assert ("Note" in result.stdout) == bool(note) and "No ids were written" in result.stdout


def test_sites_with_different_clusters_are_no_cause_for_a_note():
    rng = np.random.default_rng(0)
    one = rng.normal(size=(300, 2))
    assert not notes_of(
        [one, rng.normal(size=(400, 2)) + 100 * rng.integers(3, size=(400, 1))], 3, Gaussian()
    )


def test_clusters_that_can_only_be_sites_are_noted():
    sites = [clinic(seed, 15).eval(f"age = age + {40 * seed}") for seed in range(3)]
    assert "only tell the sites apart" in notes_of(sites, rounds=0)


def test_real_sites_in_the_same_units_get_no_note(data):
    files = sorted((data / "hipc_cytometry").glob("*.csv"))
    assert not notes_of(files, 2, Gaussian(), reading=Reading(ignore="label"))


@pytest.mark.parametrize(
    ("weights", "noted"), [((2, None), True), ((2, 1), False), ((600, None), False)]
)
def test_a_weight_that_is_dwarfed_by_record_counts_is_noted(weights, noted):
    notes = notes_of([Site(f"s{i}", clinic(i), weight) for i, weight in enumerate(weights)])
    assert ("Only 0.7% of the weight lies with s0" in notes) == noted == bool(notes)


def test_a_level_that_is_spelled_unlike_the_models_does_not_pass_for_unknown(tmp_path):
    fitted = DistributedMixture(2, FAMILY).fit([clinic(0)])
    fitted.save(model := tmp_path / "model.json")
    (new := clinic(1).replace({"yes": "Yes"})).to_csv(file := tmp_path / "new.csv", index=False)
    command = ["label", str(model), str(file), "-o", f"{tmp_path}/o.csv"]
    assert "'smoker' has a level that differs" in str(CliRunner().invoke(app, command).exception)
    assert not (tmp_path / "o.csv").exists()
    assert CliRunner().invoke(app, [*command, "--keep", "Smoker"]).exit_code == 0
    with pytest.warns(DmcWarning, match="only in case"):
        fitted.predict(new)


def test_symbols_may_differ_in_case():
    fitted = Mixture(1, CategoricalHMM(2)).fit([["the", "cat", "the"]] * 20)
    with warnings.catch_warnings(action="error"):
        assert fitted.predict([["The", "cat"]]) == [0]


def test_many_copies_that_count_once_get_a_note():
    sites = [pd.concat([own := clinic(seed), own[:100]]) for seed in range(3)]
    assert "300 records are copies of others" in notes_of(sites)


def test_visits_under_one_id_are_not_taken_for_copies():
    sites = [clinic(seed).assign(who=np.arange(300) // 3) for seed in range(3)]
    assert "copies" not in notes_of(sites, reading=Reading(id="who"))
