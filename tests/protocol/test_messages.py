"""Messages come back as they were sent, and a stranger's text does no harm."""

import json
from contextlib import suppress
from functools import cache, partial

import numpy as np
import pytest

from dmc_dask.errors import DmcError
from dmc_dask.privacy.roster import Member, Roster
from dmc_dask.protocol import files
from dmc_dask.protocol.messages import (
    JoinAnswer,
    JoinRequest,
    LabelAnswer,
    LabelingsAnswer,
    LabelingsRequest,
    LabelRequest,
    Private,
    Refusal,
    ReleaseAnswer,
    SumsAnswer,
    SumsRequest,
    new_run,
    read_answer,
    read_request,
)
from dmc_dask.protocol.sums import Introduction, ModelsQuery, NamesQuery, PrivateQuery, ScalesQuery
from tests.io.test_formats import changed, paths
from tests.makers import make_case
from tests.privacy.releasing import release
from tests.site.asking import release_request
from tests.studies import mutations

WRONG = (..., None, True, "x", -1, 0.5, 1e308, 10**400, [], [[1]], {}, {"a": None})


@cache
def exchanges():
    case, run = make_case("mixed", 150), new_run()
    made = release(case.data, case.family, local=2)
    model, labels = made.model, np.array([[0], [-1]])
    sizes = {"records": 5, "people": 4, "edition": 0, "min_records": 11, "max_rounds": 9}
    joined = Introduction(**sizes, key="ab" * 32, columns=model.schema)
    queries = (
        ModelsQuery(models=(model,)),
        NamesQuery(columns=model.schema, buckets=(3,)),
        ScalesQuery(columns=model.schema, centres=(0.0, 1.0, 2.0)),
    )
    roster = Roster((Member("a", 4, 0, "ab" * 32), Member("b", 9, 1, "cd" * 32)), 11)
    summed = SumsRequest(run=run, family=case.family, roster=roster, queries=queries)
    step = PrivateQuery(model=model, rho=0.01, kind="drawn")
    private = SumsRequest(run=run, family=case.family, roster=roster, queries=(step,))
    return [
        (release_request(family=case.family), ReleaseAnswer(release=made, absent=["a"])),
        (release_request(), Refusal(code="quota")),
        (release_request(join="masked"), ReleaseAnswer(release=None, introduction=joined)),
        (JoinRequest(run=run, family=case.family), JoinAnswer(introduction=joined)),
        (summed, SumsAnswer(words=np.arange(summed.size, dtype=np.uint64))),
        (private, SumsAnswer(words=np.arange(private.size, dtype=np.uint64))),
        (LabelRequest(run=run, model=model), LabelAnswer(store="labels/a.zarr")),
        (LabelingsRequest(run=run, clusters=2), LabelingsAnswer(labels=labels, ids=["a", "é"])),
    ]


def test_messages_survive_their_text_exactly():
    for request, answer in exchanges():
        assert read_request(request.text).text == request.text
        assert read_answer(answer.text, request, "site").text == answer.text


def test_any_wrong_value_anywhere_is_refused_by_name_or_read():
    for request, answer in exchanges():
        readers = {
            request.text: read_request,
            answer.text: lambda t, r=request: read_answer(t, r, "site"),
        }
        for text, read in readers.items():
            refused = 0
            for path in paths(json.loads(text)):
                for value in WRONG:
                    try:
                        read(changed(text, path, value))
                    except DmcError as error:
                        refused += len(str(error)) < 300
            assert refused > 3 * len(WRONG)


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_a_mangled_message_is_refused_by_name_or_read(count):
    pieces = [b"[" * 300, b"-", b"null", b"1e999", b"9" * 30, b"\\ud800", b"{}", b","]
    for request, made in exchanges():
        answered = partial(read_answer, request=request, site="site")
        for message, read in (request, read_request), (made, answered):
            for text in mutations(message.text.encode(), count, 0, pieces):
                with suppress(DmcError):
                    assert read(text.decode(errors="surrogateescape")).text


@pytest.mark.parametrize(
    "path, value, cause",
    [
        ("version", 3, "newer"),
        ("kind", "python", "no release or"),
        ("run", "../../etc", "run"),
        ("data", "/etc/passwd", "data"),
        ("columns.header", 4, "header"),
        ("family.name", "os.system", "Unknown family"),
        ("clusters", 10**6, "clusters"),
    ],
)
def test_a_request_holds_nothing_but_its_own_fields(path, value, cause):
    with pytest.raises(DmcError, match=cause):
        read_request(changed(release_request().text, path, value))


def test_an_answer_must_be_to_the_request_and_from_the_site():
    (request, answer), *_, (other, _) = exchanges()
    with pytest.raises(DmcError, match="no labelings or refusal"):
        read_answer(answer.text, other, "site")
    with pytest.raises(DmcError, match="another site's name"):
        read_answer(answer.text, request, "north")


def test_what_is_for_the_owner_neither_leaves_nor_arrives():
    refusal = Refusal(code="records", private=Private(cause="row 7"))
    assert "row 7" not in refusal.text
    with pytest.raises(DmcError):
        read_answer(changed(refusal.text, "private", {"cause": "x"}), release_request(), "site")


def test_an_oversized_message_is_refused_unparsed(monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    with pytest.raises(DmcError, match="larger than the limit"):
        read_request(release_request().text)
