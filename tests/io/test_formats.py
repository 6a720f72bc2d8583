"""Releases come back as they were written, and a stranger's file does no harm."""

import json
from functools import cache

import numpy as np
import pytest

from dmc_dask.errors import DmcError
from dmc_dask.io import formats
from dmc_dask.io.atomic import write_text
from dmc_dask.io.formats import read_model, read_release
from dmc_dask.mixture.merge import SigmaPoints
from dmc_dask.protocol.files import model_json, release_json
from tests.makers import MAKERS, make_case
from tests.privacy.releasing import release


@cache
def text_of(name):
    case = make_case(name, 150)
    return release_json(release(case.data, case.family, local=2))


def changed(text, path, value):
    """A JSON text with one value replaced, or removed if it is `...`."""
    document = inner = json.loads(text)
    *parents, last = [int(key) if key.isdecimal() else key for key in path.split(".")]
    for key in parents:
        inner = inner[key]
    if value is ...:
        del inner[last]
    else:
        inner[last] = value
    return json.dumps(document)


def refusal(tmp_path, text):
    path = tmp_path / "stranger.json"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(DmcError, match=r"stranger\.json is no usable release") as caught:
        read_release(path)
    assert len(str(caught.value)) < len(str(path)) + 250
    return str(caught.value)


@pytest.mark.parametrize("name", MAKERS)
def test_a_release_survives_its_file_exactly(name, tmp_path):
    (tmp_path / "site.json").write_text(text_of(name))
    assert release_json(read_release(tmp_path / "site.json")) == text_of(name)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "not valid JSON"),
        (b"\x80\x04\x95 a pickle", "not valid JSON"),
        ("[" * 100_000 + "]" * 100_000, "not valid JSON"),
        ('{"a":' * 100_000 + "1" + "}" * 100_000, "not valid JSON"),
        ("9" * 1_000_000, "not valid JSON"),
        ("[1, 2]", "did not write it"),
        ('{"format": ["dmc-release"]}', "did not write it"),
    ],
    ids=range(7),
)
def test_what_is_no_release(tmp_path, text, cause):
    assert cause in refusal(tmp_path, text)


@pytest.mark.parametrize("scheme", ["", "memory:/"])
def test_a_run_gives_its_model(scheme, tmp_path):
    case, run = make_case("gaussian-full", 150), f"{scheme}{tmp_path}/run"
    text = model_json(release(case.data, case.family, local=2).model)
    write_text(f"{run}/model.json", text)
    assert model_json(read_model(run)) == model_json(read_model(run + "/")) == text


def test_a_cut_file_a_model_and_an_oversized_file(tmp_path):
    text = text_of("gaussian-full")
    assert "not valid JSON" in refusal(tmp_path, text[:-40])
    (tmp_path / "site.json").write_text(text)
    assert "dmc-model" in refusal(tmp_path, model_json(read_release(tmp_path / "site.json").model))
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(formats.MAX_BYTES + 1)
    with pytest.raises(DmcError, match=r"huge\.json.*larger than the limit"):
        read_release(tmp_path / "huge.json")


def empty(*shape):
    return {"shape": shape, "index": [], "values": []}


@pytest.mark.parametrize(
    "name, path, value, cause",
    [
        ("gaussian-full", "version", 3, "newer"),
        ("gaussian-full", "version", "1", "version"),
        ("gaussian-full", "site", "../../etc/x", "cannot name a site"),
        ("gaussian-full", "records", 0, "records"),
        ("gaussian-full", "records", 10**40, "records"),
        ("gaussian-full", "weights", ..., "weights"),
        ("gaussian-full", "weights", [2.0, -1.0], "weights"),
        ("gaussian-full", "weights", [0.2, 0.2], "sum to 1"),
        ("gaussian-full", "weights", [1.0], "shape"),
        ("gaussian-full", "extra", 1, "extra"),
        ("gaussian-full", "columns", 10**9, "columns"),
        ("gaussian-full", "privacy.epsilon", -1, "epsilon"),
        ("gaussian-full", "family.name", "os.system", "Unknown family"),
        ("gaussian-full", "family.covariance", "diag", "shape of diag"),
        ("gaussian-full", "components.means.0.0", float("nan"), "not valid JSON"),
        ("gaussian-full", "components.means.0.0", 1e300, "absurdly large"),
        ("gaussian-full", "components.means.0.0", "one", "numbers"),
        ("gaussian-full", "components.means.0", [1.0], "regular array"),
        ("gaussian-full", "components.means", empty(10**7, 10**7), "limit"),
        ("gaussian-full", "components.means", empty(8000, 8000), "shape"),
        ("gaussian-full", "components.means", empty(2, 4) | {"index": [9], "values": [1]}, "array"),
        ("gaussian-full", "components.covariances.0.0.0", None, "missing"),
        ("gaussian-full", "components.covariances.0.0.1", 0.001, "symmetric"),
        ("gaussian-full", "components.covariances.0", (3 - 2 * np.eye(4)).tolist(), "definite"),
        ("gaussian-diag", "components.covariances.0.0", 0.0, "definite"),
        ("vmf-sphere", "components.directions.0.0", 5.0, "length 1"),
        ("vmf-sphere", "components.concentrations.0", -1.0, "negative"),
        ("categorical-hmm", "family.n_states", 10**9, "n_states"),
        ("categorical-hmm", "components.transitions.0.0.0", 5.0, "transitions"),
        ("gaussian-hmm", "family.n_mix", 0, "n_mix"),
        ("mixed", "levels.c0", ["red", "red", "blue", "grey"], "repeated"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_each_fault_is_named(tmp_path, name, path, value, cause):
    assert cause in refusal(tmp_path, changed(text_of(name), path, value))


def test_a_small_file_cannot_declare_a_huge_model(tmp_path):
    document, d = json.loads(text_of("gaussian-full")), 8000
    identity = {"shape": [1, d, d], "index": list(range(0, d * d, d + 1)), "values": [1.0] * d}
    arrays = {
        "means": empty(1, d),
        "covariances": identity,
        "floor": empty(d),
        "constant": empty(d),
    }
    message = refusal(
        tmp_path, json.dumps(document | {"columns": d, "weights": [1.0], "components": arrays})
    )
    assert "more than 2000 columns" in message


def paths(value, path=""):
    """Every field, and the first entry of every list."""
    entries = value.items() if isinstance(value, dict) else ()
    for key, inner in enumerate(value[:1]) if isinstance(value, list) else entries:
        yield f"{path}{key}"
        yield from paths(inner, f"{path}{key}.")


@pytest.mark.parametrize(
    "name", ["gaussian-full", "mixed", "vmf-sphere", "categorical-hmm", "gaussian-hmm"]
)
def test_any_wrong_value_anywhere_is_refused_or_gives_a_working_model(name, tmp_path):
    file, rng = tmp_path / "site.json", np.random.default_rng(0)
    for path in paths(json.loads(text_of(name))):
        for value in ..., None, True, "x", -1, 0, 1e308, 10**400, [], [[1]], {}, {"a": None}:
            file.write_text(changed(text_of(name), path, value))
            try:
                model = read_release(file).model
            except DmcError:
                continue
            assert np.isfinite(SigmaPoints.of(model, rng).divergences).all(), (path, value)
