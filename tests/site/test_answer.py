"""All that leaves a site is an answer in its ledger, and no request weakens its owner's policy."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import DBSCAN

from dmc_dask import CategoricalHMM, Gaussian, GaussianHMM, Mixed, Privacy, Reading, VonMisesFisher
from dmc_dask.protocol.messages import (
    REQUESTS,
    CheckRequest,
    Columns,
    JoinRequest,
    LabelingsRequest,
    LabelRequest,
    new_run,
)
from dmc_dask.site import work
from dmc_dask.site.answer import answer, answer_text
from tests.privacy.commands import write_site
from tests.site.asking import OFF, ask, entries, guarded, release_request, sums_request

PRIVATE = Privacy(epsilon=1, bounds=(-5, 15), budget=2)
BY_ID = Reading(id="who")
NUMBER, WORD = 0.7654321987, "Zq9marker"


@pytest.fixture(autouse=True)
def frame(tmp_path):
    write_site(tmp_path / "north.csv")
    return pd.read_csv(tmp_path / "north.csv")


def code(made):
    return getattr(made, "code", None)


def labelings_request(**changes):
    return LabelingsRequest(**{"run": new_run(), "clusters": 2} | changes)


def every_request(site, model, columns):
    common = {"run": new_run(), "columns": columns}
    requests = [
        first := release_request(**common, join="masked", check=True),
        JoinRequest(**common, family=first.family),
        CheckRequest(**common, family=first.family),
        sums_request(site, first, model),
        release_request(**common, family=Mixed(["a", "marker_column"])),
        LabelRequest(**common, model=model),
        LabelingsRequest(**common, clusters=2),
    ]
    assert {request.kind for request in requests} == set(REQUESTS)
    return requests


def test_every_answer_is_in_the_ledger_and_holds_no_marker(tmp_path, frame, caplog):
    """Markers lie in a cell, an ignored column and its name, the path, and each kind of damage."""
    home = tmp_path / WORD
    home.mkdir()
    frame.loc[5, "a"], frame[f"{WORD}_column"] = NUMBER, WORD
    whole = frame.to_csv(index=False).encode()
    (home / "north.csv").write_bytes(whole)
    reading = Reading(id="who", ignore=f"{WORD}_column", missing=f"{WORD}_column={WORD}")
    site = guarded(home, reading=reading, share_labels=True)
    caplog.set_level("DEBUG", "dmc_dask")
    first = release_request()
    left = [answer_text(site, first.text)]
    model = ask(guarded(home, reading=reading, ledger=None), first).release.model
    damages = ["", f"{WORD},1,x,y\n", f"1,2,{WORD},{WORD},{WORD}\n", f'1,"{WORD}\n', "\udcff\n"]
    for damage in damages:
        (home / "north.csv").write_bytes(whole + damage.encode(errors="surrogateescape"))
        for columns in Columns(), Columns(ignore=["zq9marke column"]), Columns(step="marker"):
            left += [
                answer_text(site, request.text) for request in every_request(site, model, columns)
            ]
    left.append(answer_text(site, "{not a request"))

    recorded = entries(site)
    answers = [e.answer if e.repeats is None else recorded[e.repeats - 1].answer for e in recorded]
    assert answers == left
    assert {json.loads(text)["kind"] for text in left} == {*REQUESTS, "refusal"}
    exposed = "".join([*left, caplog.text])
    assert WORD not in exposed and str(NUMBER)[:-2] not in exposed
    assert "row 301" in (home / "errors.log").read_text() and "row" not in exposed


class Panic(BaseException):
    pass


@pytest.mark.parametrize("error", [ValueError(WORD), ValueError(WORD + "\udc80"), Panic(WORD)])
@pytest.mark.parametrize("writable", [True, False])
def test_an_unforeseen_error_stays_at_the_site(tmp_path, monkeypatch, error, writable):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(work, "read_records", fail)
    if not writable:
        (tmp_path / "errors.log").mkdir()
    text = answer_text(guarded(tmp_path), release_request().text)
    assert json.loads(text)["code"] == "failed" and WORD not in text
    assert not writable or WORD in (tmp_path / "errors.log").read_text()


def test_nothing_leaves_that_the_ledger_cannot_take(tmp_path):
    (tmp_path / "ledger.sqlite").write_bytes(b"garbage" * 100)
    assert code(ask(guarded(tmp_path), release_request())) == "storage"


def test_a_caller_who_holds_the_file_gets_the_whole_cause(tmp_path):
    with (tmp_path / "north.csv").open("a") as file:
        file.write("1,oops,x\n")
    made = answer(replace(guarded(tmp_path), policy=None), release_request())
    assert "Column 'b', row 301" in made.private.cause and "301" not in made.text


def test_the_gate_stays_on(tmp_path):
    site, first = guarded(tmp_path, Privacy(min_records=40)), release_request(components=300)
    made = ask(site, first).release
    assert made.privacy.min_records == 40 and made.model.weights.min() * 300 >= 40
    weaker = sums_request(guarded(tmp_path), first, made.model)
    assert code(ask(site, weaker)) == "roster"
    assert not code(ask(site, sums_request(site, first, made.model)))


def test_a_coordinators_epsilon_does_not_take_the_gates_place(tmp_path):
    asked = release_request(privacy=Privacy(epsilon=1, bounds=(-5, 15)))
    assert code(ask(guarded(tmp_path), asked)) == "epsilon"


def test_fresh_seeds_run_out_but_a_repeat_is_free(tmp_path):
    assert code(ask(guarded(tmp_path, max_releases=0), release_request())) == "quota"
    found = [ask(guarded(tmp_path, max_releases=2), release_request(seed=s)) for s in (0, 1, 0, 2)]
    assert list(map(code, found)) == [None, None, None, "quota"]
    assert found[0].text == found[2].text != found[1].text


@pytest.mark.parametrize("role", ["ignore", "id", "sequence", "step", "missing", "categorical"])
def test_an_ignored_column_is_like_one_that_does_not_exist(tmp_path, role):
    def outcome(name):
        if role == "categorical":
            request = release_request(family=Mixed([name]))
        else:
            value = {"ignore": [name], "missing": [f"{name}=1"]}.get(role, name)
            request = release_request(columns=Columns(**{role: value}))
        made = ask(guarded(tmp_path), request)
        return code(made), [n == name for n in made.absent], code(made) or made.release.model.schema

    assert outcome("who") == outcome("how")


def test_a_column_that_the_owner_misspelt_does_not_leave(tmp_path):
    site = guarded(tmp_path, reading=Reading(ignore=["who", "bb"]))
    assert code(ask(site, release_request())) == "records"
    assert "'bb'" in (tmp_path / "errors.log").read_text()


@pytest.mark.parametrize("option", ["id", "ignore"])
def test_a_header_does_not_tell_whether_anyone_holds_a_term(tmp_path, option):
    counts = np.random.default_rng(0).poisson(0.1, (200, 60))
    terms = pd.DataFrame(counts).add_prefix("term").assign(leprosy=np.arange(200) == 7)
    terms.astype(int).to_csv(tmp_path / "north.csv", index=False)
    site, told = guarded(tmp_path, reading=Reading()), set()
    for name in "leprosy", "lepro", "malaria":
        columns = Columns(**{option: [name] if option == "ignore" else name})
        made = ask(site, release_request(family=VonMisesFisher(), columns=columns))
        assert "lepros" not in made.text
        told.add((code(made), made.absent))
    assert len(told) == 1


def test_a_value_that_occurs_gets_the_answer_of_one_that_does_not(tmp_path):
    with (tmp_path / "north.csv").open("a") as file:
        file.write("612.5,-9,x\n")
    site = guarded(tmp_path, reading=Reading(ignore="who", missing=["-9"]))
    for probe in "a=612.5", "a=612.6":
        assert code(ask(site, release_request(columns=Columns(missing=["-9", probe])))) == "reading"
    made = ask(site, release_request(columns=Columns(missing=["-9"])))
    assert made.release.model.reading.missing == ("-9",)


def test_labels_leave_only_as_the_owner_has_allowed(tmp_path, frame):
    assert code(ask(guarded(tmp_path, reading=BY_ID), labelings_request())) == "labelings"
    site = guarded(tmp_path, reading=BY_ID, share_labels=True, max_releases=1)
    assert code(ask(site, labelings_request(columns=Columns(ignore=["a"])))) == "labelings"
    made = ask(site, labelings_request())
    assert made.ids == frame["who"].tolist() and set(made.labels.ravel()) == {0, 1}
    assert code(ask(site, labelings_request(seed=1))) == "quota"


@pytest.mark.parametrize("clusterer", [None, DBSCAN(eps=0.3, min_samples=2)])
def test_no_cluster_of_a_labeling_is_smaller_than_the_owner_allows(tmp_path, clusterer):
    def sizes(policy):
        site = guarded(tmp_path, policy, BY_ID, share_labels=True, clusterer=clusterer)
        labels = ask(site, labelings_request(clusters=30)).labels
        return min(np.unique(column, return_counts=True)[1].min() for column in labels.T)

    assert sizes(OFF) < 15 <= sizes(Privacy(min_records=15))


def test_a_run_stops_if_the_data_changes_under_it(tmp_path):
    site, first = guarded(tmp_path), release_request()
    model = ask(site, first).release.model
    write_site(tmp_path / "other.csv", seed=1)
    shutil.copystat(tmp_path / "north.csv", tmp_path / "other.csv")
    (tmp_path / "other.csv").replace(tmp_path / "north.csv")
    later = [sums_request(site, first, model), LabelRequest(run=first.run, model=model)]
    assert [code(ask(site, request)) for request in later] == ["changed"] * 2
    assert not (tmp_path / "labels").exists()
    assert not any(code(ask(site, request)) for request in [first, *later])  # It begins again.


def test_a_private_site_answers_privately_until_its_budget_ends(tmp_path):
    pytest.importorskip("opendp")
    site, first = guarded(tmp_path, PRIVATE), release_request()
    made = ask(site, first).release
    assert made.privacy == PRIVATE and made.log_privacy is None
    assert ask(site, first).release.model.weights.tolist() == made.model.weights.tolist()
    rich = Privacy(epsilon=100, bounds=(0, 1), budget=1000)
    assert ask(site, release_request(privacy=rich)).release.privacy == PRIVATE
    (tmp_path / "north.csv").write_text("a,b,who\n1,oops,x\n")  # It is refused unread.
    for family in first.family, Mixed(["a"]):
        assert code(ask(site, release_request(privacy=rich, family=family))) == "budget"


@pytest.mark.parametrize("join", ["no", "masked"])
def test_a_spent_budget_or_an_uncovered_family_is_refused_before_the_file_is_read(tmp_path, join):
    pytest.importorskip("opendp")
    site, file = guarded(tmp_path, replace(PRIVATE, budget=1)), tmp_path / "north.csv"
    good = file.read_bytes()

    def codes(family):
        found = []
        for content in good, good + b"1,oops,x\n", b"":
            file.write_bytes(content)
            found.append(code(ask(site, release_request(family=family, join=join))))
        return found

    for family in GaussianHMM(), CategoricalHMM(), VonMisesFisher(tfidf=True):
        assert codes(family) == ["unsupported"] * 3
    file.write_bytes(good)
    assert ask(site, release_request()).release
    assert codes(Gaussian()) == ["budget"] * 3


def test_a_misspelt_outcome_is_not_offered_as_a_column_to_cluster_on(tmp_path, frame):
    frame.assign(preterm="No").to_csv(tmp_path / "north.csv", index=False)
    request = release_request(columns=Columns(outcomes=("pretrem",)))
    cause = answer(guarded(tmp_path), request).private.cause
    assert "--outcome or --treatment names 'pretrem'" in cause and "mean 'preterm'?" in cause
    assert "--ignore" not in cause and "--categorical" not in cause


@pytest.mark.parametrize(
    ("named", "expected"), [("WHO", None), ("a", "reading"), ("how", "reading")]
)
def test_a_coordinators_id_must_be_the_owners(tmp_path, named, expected):
    request = release_request(columns=Columns(id=named))
    assert code(ask(guarded(tmp_path, reading=BY_ID), request)) == expected
