"""A study through a mailbox, with every party in this process and taking turns."""

import json
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client, get_task_stream
from sklearn.metrics import adjusted_rand_score

from dmc_dask import (
    CategoricalHMM,
    DmcError,
    Ensemble,
    Gaussian,
    GaussianHMM,
    Mixed,
    Privacy,
    Reading,
    Tabular,
    VonMisesFisher,
    Waiting,
    check,
    serve,
)
from dmc_dask.coordinator.sums import Sums
from dmc_dask.dataflow.dashboard import TOPIC
from dmc_dask.io import mailbox
from dmc_dask.io.labels import read_labels
from dmc_dask.io.studies import read_key, read_study
from dmc_dask.protocol.envelopes import Address, envelope_name, seal
from dmc_dask.protocol.files import model_json
from dmc_dask.protocol.messages import ReleaseRequest, new_run
from tests.clusters import until
from tests.site.parties import HEAD, SIZES, Parties
from tests.studies import MARKER, TEXT, patients, write_study

pytestmark = pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")


def test_the_mailbox_gives_the_model_of_local_files_and_labels_stay_home(tmp_path):
    parties = Parties(tmp_path, SIZES | {"tiny": 5})
    fitted = parties.complete(parties.mixture().fit)
    assert model_json(fitted.model_) == parties.local()
    assert fitted.model_.schema.columns == ("age", "bili", "admissions", "stage", "sex")
    assert fitted.summary_["records"] == 275
    for site, store in parties.complete(fitted.label).items():
        labels = read_labels(tmp_path / site / store).labels
        assert adjusted_rand_score(np.arange(len(labels)) % 2, labels) == 1
    assert not [*parties.mail.glob("requests/*/*")] and not [*tmp_path.rglob("*.resume")]
    sent = "".join(entry.answer or "" for site in SIZES for entry in parties.entries(site))
    assert "admissions" in sent and MARKER not in sent and "note" not in sent
    assert not [f for f in parties.mail.rglob("*.dmc") if b"admissions" in f.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gaussian", "terms", "symbols", "wide", "signals"])
def test_every_family_goes_through_the_mailbox(tmp_path, kind):
    long, states = (
        'sequence = "patient"\nstep = "t"\n',
        '{ type = "category", levels = ["a", "b"] }',
    )
    family, roles, columns = {
        "gaussian": (Gaussian("diag"), "", 'x = { type = "number" }'),
        "terms": (VonMisesFisher(), "", '"*" = { type = "count" }'),
        "symbols": (CategoricalHMM(2), long, f"state = {states}"),
        "wide": (CategoricalHMM(2), 'id = "patient"\n', f'"*" = {states}'),
        "signals": (GaussianHMM(2), long, 'x = { type = "number", range = [-9, 19] }'),
    }[kind]
    parties = Parties(
        tmp_path, SIZES, f"{HEAD.replace(TEXT.splitlines()[1], roles)}[columns]\n{columns}"
    )
    rng, truth = np.random.default_rng(0), np.arange(80) % 2
    for site, file in parties.files.items():
        who, t = np.divmod(np.arange(80 * 12), 12)
        state = np.where(rng.random(len(who)) < 0.05 + 0.9 * truth[who], "a", "b")
        table = pd.DataFrame({"patient": who, "t": t, "state": state, "note": MARKER})
        table["x"] = rng.normal(10 * truth[who])
        if kind == "terms":
            parties.files[site] = file.with_suffix(".npz")
            counts = rng.poisson(np.kron(np.eye(2), np.ones(15))[truth] * 3 + 0.1)
            scipy.sparse.save_npz(parties.files[site], scipy.sparse.csr_array(counts))
        elif kind == "wide":
            table.pivot(index="patient", columns="t", values="state").add_prefix("m").to_csv(file)
        else:
            table[:: 12 if kind == "gaussian" else 1].to_csv(file, index=False)
    fitted = parties.complete(parties.mixture(family).fit)
    assert model_json(fitted.model_) == parties.local(family)
    store = tmp_path / "north" / parties.complete(fitted.label)["north"]
    assert adjusted_rand_score(truth, read_labels(store).labels) == 1


@pytest.mark.slow
def test_the_studys_types_and_transforms_are_the_models(tmp_path):
    text = TEXT.replace('unit = "years"', 'transform = "asinh"')
    parties = Parties(tmp_path, SIZES | {"tiny": 5}, text)
    model = parties.complete(parties.mixture(Tabular()).fit).model_
    assert model_json(model) == parties.local(Tabular())
    chosen = model.family.choices(model.components, model.schema)
    assert (chosen["age"], chosen["bili"]) == (("number", "asinh"), ("number", "log"))
    assert (chosen["admissions"][0], chosen["stage"][0]) == ("count", "ordinal")


def test_a_column_can_be_an_outcome_and_an_owner_can_keep_one_back(parties):
    kept_back = {"reading": Reading(ignore="died")}
    parties.serve("north", **kept_back)
    assert "bili" in (terms := "\n".join(parties.heard)) and "died" not in terms
    step = parties.mixture(rounds=1, outcomes=["bili", "died"]).fit
    fitted = parties.complete(step, north=kept_back)
    assert "bili" not in fitted.model_.schema.columns
    assert fitted.tables_["outcomes"].query("outcome == 'bili'")["n"].sum() > 230  # of 270
    assert "Outcome 'died' is absent at north." in fitted.summary_["notes"]


@pytest.mark.slow
def test_an_ensemble_needs_the_studys_leave_and_takes_each_sites_columns(tmp_path):
    text = HEAD + (
        '[columns]\nage = { type = "number", sites = ["north"] }\n'
        'bili = { type = "number", sites = ["south"] }\n[privacy]\n'
    )
    parties = Parties(tmp_path, {"north": 1, "south": 1}, text)
    for file in parties.files.values():
        patients("all", 100).to_csv(file, index=False)
    with pytest.raises(DmcError, match="share_labels"):
        parties.complete(Ensemble(2, once=True, **parties.where).fit)
    parties.study.write_text(parties.study.read_text() + "share_labels = true\n")
    approved = {"approve": read_study(parties.study).fingerprint}
    step = Ensemble(2, once=True, **parties.where).fit
    with pytest.raises(DmcError, match="Refusal: labelings"):
        parties.complete(step, north=approved | {"share_labels": False}, south=approved)
    fitted = parties.complete(step, north=approved)
    truth = [int(name.rpartition("-")[2]) % 2 for name in fitted.ids_]
    assert adjusted_rand_score(truth, fitted.labels_) == 1
    local = Ensemble(2, study=parties.study).fit([*parties.files.values()])
    assert (local.labels_ == fitted.labels_).all()
    patients("all", 100).rename(columns={"patient": "mrn"}).to_csv(file, index=False)
    renamed = parties.complete(step, south={"reading": Reading(id="mrn")})
    assert adjusted_rand_score(renamed.labels_, local.labels_) == 1


def test_under_an_epsilon_the_start_and_the_check_say_what_it_means(tmp_path):
    pytest.importorskip("opendp")
    with pytest.raises(DmcError, match=r"budget in this file.*budget = 3"):
        read_study(write_study(tmp_path, SIZES, TEXT + "epsilon = 1\n"))
    parties = Parties(tmp_path, text=TEXT + "epsilon = 1\nbudget = 2\n")
    parties.serve("north")
    heard = "\n".join(parties.heard)
    assert "Noisy sums" in heard and "whole noise" in heard
    assert not re.search("Rough quantiles|centre and spread|The number of people", heard)
    with pytest.raises(DmcError, match=r"With an epsilon.*cannot be checked") as refusal:
        check(**parties.where, once=True)
    assert not [*parties.mail.glob("*")]
    parties.heard.clear()
    parties.serve("south", privacy=Privacy(epsilon=0.5, budget=1))
    told = heard, str(refusal.value), "\n".join(parties.heard)
    owner, analyst, stricter = (int(re.search(r"over (\d+) people", text)[1]) for text in told)
    assert owner == analyst == pytest.approx(stricter / 2, rel=0.1)


def test_a_misspelt_mailbox_is_not_taken_for_an_empty_one(parties):
    parties.mail = parties.folder / "mial"
    parties.serve("north")
    assert any("mial does not exist" in line for line in parties.heard)


def test_a_changed_study_needs_approving_again(parties):
    parties.serve("north")
    parties.study.write_text("# Only a comment.\n" + parties.study.read_text())
    parties.serve("north")
    old = read_study(parties.study).fingerprint
    parties.study.write_text(parties.study.read_text().replace("= 11", "= 3"))
    new = read_study(parties.study).fingerprint
    parties.awaited(parties.mixture().fit)
    for options in {}, {"approve": old}:
        with pytest.raises(DmcError, match=rf"(?s)\+min_records = 3.*--approve {new}"):
            parties.serve("north", **options)
    assert not parties.entries("north")
    assert parties.serve("north", approve=new) == 1 and parties.serve("north") == 0
    with pytest.raises(DmcError, match=f"--approve gives {old}, but .* is {new}"):
        parties.serve("north", approve=old)


def test_all_sites_that_refuse_are_named_at_once_and_asked_again(parties):
    step = parties.mixture().fit
    for site in parties.awaited(step):
        parties.serve(site, review=lambda _: False)
    with pytest.raises(DmcError) as stop:
        step()
    assert all(f"Site {site!r}" in str(stop.value) for site in SIZES)
    assert parties.awaited(step) == tuple(SIZES)


def test_only_an_edit_makes_a_used_home_give_another_model_and_a_note_says_so(parties):
    parties.complete(parties.mixture().fit)
    family = Gaussian("full")  # It reads the ordinal column as a category.
    fitted = parties.complete(parties.mixture(family).fit)
    assert model_json(fitted.model_) == parties.local(family)
    assert "noise anew" not in str(fitted.summary_["notes"])
    table = patients("north", 120)
    table.assign(age=table["age"] + (table.index == 0)).to_csv(parties.files["north"], index=False)
    notes = parties.complete(parties.mixture(family).fit).summary_["notes"]
    assert any("at north," in note and "noise anew" in note for note in notes)


@pytest.mark.slow
def test_the_dashboard_shows_mailbox_sites_and_dask_does_the_refit(parties):
    step = parties.mixture(rounds=1).fit
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, **options) as client:
        with get_task_stream() as tasks:
            parties.complete(step)
        runs = until(
            lambda: [e for _, e in client.get_events(TOPIC) if e.get("state") == "finished"]
        )
    assert {row["name"]: row["records"] for row in runs[-1]["sites"]} == SIZES
    assert {"mean-model", "add-sums"} <= {task["key"].rpartition("-")[0] for task in tasks.data}


def test_a_party_must_hold_its_own_key(parties):
    with pytest.raises(DmcError, match="not the one that the study gives for site 'north'"):
        serve(
            parties.study, "north", parties.files["north"], parties.folder / "south", parties.mail
        )
    with pytest.raises(DmcError, match="not the one that the study gives for the coordinator"):
        parties.mixture(home=parties.folder / "north").fit()


DAMAGE = {
    "altered": lambda content: content[:-99] + bytes([content[-99] ^ 1]) + content[-98:],
    "half-written": lambda content: content[: len(content) // 2],
    "oversized": lambda content: content + bytes(1 << 20),
}


RARER = ("half-written", "oversized", "from another study")


@pytest.mark.parametrize(
    "fault", ["altered", "replayed", *(pytest.param(f, marks=pytest.mark.slow) for f in RARER)]
)
def test_a_bad_envelope_is_refused_by_name_and_harms_nothing(parties, fault, monkeypatch):
    monkeypatch.setattr(mailbox, "MAX_BYTES", 1 << 20)
    (parties.folder / "other").mkdir()
    other = Parties(parties.folder / "other")
    if fault == "replayed":
        other = Parties(parties.folder)
        other.mail = other.where["mailbox"] = parties.folder / "earlier"
    other.awaited(other.mixture().fit)
    other.serve("south")

    def damage(box):
        file = parties.letter(box, "south")
        spoil = DAMAGE.get(fault, lambda _: other.letter(box, "south").read_bytes())
        file.write_bytes(spoil(file.read_bytes()))
        return f"{box}/south/{file.name}, which is {fault}"

    step = parties.mixture().fit
    parties.awaited(step)
    complaint = damage("requests")
    assert parties.serve("south") == 0 and complaint in "".join(parties.heard)
    assert parties.entries("south")[-1].code == "invalid"
    parties.awaited(step)
    assert parties.serve("south") == 1
    complaint = damage("answers")
    with pytest.warns(match=complaint):
        assert "south" in parties.awaited(step)
    assert model_json(parties.complete(step).model_) == parties.local()
    assert parties.releases("south") == 1


def test_an_old_request_gets_its_old_answer_even_from_new_data(parties):
    parties.awaited(parties.mixture().fit)
    parties.serve("north")
    sent = (file := parties.letter("answers", "north")).read_bytes()
    file.unlink()
    patients("north", 121).to_csv(parties.files["north"], index=False)
    parties.serve("north")
    assert file.read_bytes() == sent and len(parties.entries("north")) == 1


def post(parties, request, sender="hub"):
    study = read_study(parties.study)
    address = Address(study.fingerprint, "requests", "north", envelope_name(request, 0))
    envelope = seal(request.text, address, read_key(parties.folder / sender), study.sites["north"])
    mailbox.Mailbox(parties.mail).put(address, envelope)
    parties.serve("north")
    return parties.entries("north")[-1]


def test_only_what_the_coordinator_signed_and_the_study_allows_is_answered(parties):
    def request(*categorical):
        family, off = Mixed(["sex", *categorical]), Privacy.off()
        return ReleaseRequest(run=new_run(), family=family, clusters=2, privacy=off)

    assert post(parties, request(), sender="south").code == "invalid"
    assert not (parties.mail / "answers").exists()
    shutil.rmtree(parties.mail)
    assert post(parties, request("admissions")).code == "study"
    made = json.loads(post(parties, request("note", "died", "patient")).answer)["release"]
    assert made["privacy"]["min_records"] == 11 and made["levels"] == {"sex": ["F", "M"]}


def test_a_site_masks_only_with_the_studys_own_sites(parties, monkeypatch):
    honest = Sums._roster_of

    def with_a_stranger(self, introductions):
        return honest(self, introductions | {"east": introductions["east"].model_copy(update=key)})

    key = {"key": read_key(parties.folder / "hub").public.agreement.hex()}
    monkeypatch.setattr(Sums, "_roster_of", with_a_stranger)
    with pytest.raises(DmcError, match="Refusal: study"):
        parties.complete(parties.mixture().fit)
    assert not [
        e for site in SIZES for e in parties.entries(site) if e.kind == "sums" and not e.code
    ]


def test_the_owner_reviews_each_answer_or_a_whole_run(parties):
    seen, verdicts = [], [False, True, "run"]

    def review(description):
        seen.append((description, (parties.folder / "north/pending.json").read_text()))
        return verdicts.pop(0)

    step = parties.mixture().fit
    with pytest.raises(DmcError, match="Refusal: declined"):
        parties.complete(step, north={"review": review})
    assert parties.releases("north") == 0
    parties.complete(step, north={"review": review})
    assert "120 records" in seen[1][0] and "F, M" in seen[1][0] and "masked" in seen[2][0]
    left = [entry.answer for entry in parties.entries("north") if not entry.code]
    assert left[:2] == [seen[1][1], seen[2][1]] and len(left) > 2


def test_a_run_begins_again_after_a_sites_data_has_changed(parties):
    step = parties.mixture().fit
    for site in parties.awaited(step):
        parties.serve(site)
    patients("north", 130).to_csv(parties.files["north"], index=False)
    with pytest.raises(DmcError, match=r"'north'.*changed"):
        parties.complete(step)
    assert parties.complete(step).summary_["records"] == 280
    assert parties.releases("south") == 1


def test_a_silent_site_is_lost_for_good_once_the_run_has_gone_on(parties, monkeypatch):
    step = parties.mixture(min_sites=2, timeout=500).fit
    parties.awaited(step)
    parties.serve("north"), parties.serve("south")
    assert parties.awaited(step) == ("east",)
    with monkeypatch.context() as later:
        later.setattr(time, "time", lambda now=time.time: now() + 1000)
        assert parties.awaited(step) == ("north", "south")
    assert parties.serve("east") == 0
    assert "not answered in 500 seconds" in parties.complete(step).summary_["left_out"]["east"]


@pytest.mark.slow
def test_either_side_may_die_at_any_write(parties, monkeypatch):
    """Each file that the mailbox, the journal or a home gets is once the last before a kill."""
    replace, written = Path.replace, set()

    def deadly(draft, target):
        if (target, "before") not in written:
            written.add((target, "before"))
            raise KeyboardInterrupt
        replace(draft, target)
        if target not in written:
            written.add(target)
            raise KeyboardInterrupt

    expected, fitted = parties.local(), parties.mixture(rounds=2)
    monkeypatch.setattr(Path, "replace", deadly)
    for _ in range(200):
        with suppress(KeyboardInterrupt, Waiting):
            fitted.fit()
            break
        for site in SIZES:
            with suppress(KeyboardInterrupt):
                parties.serve(site)
    assert model_json(fitted.model_) == expected and len(written) > 50
    assert [parties.releases(site) for site in SIZES] == [1, 1, 1]
