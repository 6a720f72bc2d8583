import os
import re
import tomllib

import pytest

from dmc_dask import DmcError, Privacy
from dmc_dask.io.studies import make_key, read_key, read_study
from dmc_dask.protocol.keys import Key, PublicKey
from dmc_dask.protocol.study_file import MAX_BYTES, parse_study
from tests.studies import TEXT, mutations

KEY = str(Key(bytes(32)).public)


def test_a_study_says_what_its_file_says():
    study = parse_study(TEXT)
    assert [*study.columns] == [*tomllib.loads(TEXT)["columns"]] and [*study.outcomes] == ["died"]
    assert study.columns["stage"].levels == ("1", "2", "3", "4")
    assert study.columns["bili"].range == (1, 1000) and study.columns["bili"].missing == ("0",)
    assert study.sites == {"north": None, "south": None} and study.id == "patient"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"count"', '"cuont"', "Write 'count'"),
        ("range = [18, 100]", "range = [100, 18]", "low below high"),
        ("range = [18, 100]", "range = [18, inf]", "two numbers"),
        ("range = [18, 100]", 'range = ["18", "100"]', "two numbers"),
        ("range = [18, 100]", "rnage = [18, 100]", "Write 'range'"),
        ("range = [1, 1000]", "range = [0, 1000]", "above 0"),
        ("range = [0, 50]", "range = [-1, 50]", "below 0"),
        (', levels = ["F", "M"]', "", "needs its levels"),
        ('["F", "M"]', "[F, M]", 'straight "quotes"'),
        ("[18, 100] }", "[18, 100]", "the } that must end"),
        ("[18, 100] }", "[18, 100 }", "a ] is missing"),
        ('["F", "M"]', '["F", "NA"]', "missing cell"),
        ('["F", "M"]', '["F", "M\\u001b[2J"]', "printable"),
        ("[1, 2, 3, 4]", "[1, 2, 2.0]", "only once"),
        ("stage =", "Age =", "in [columns] already"),
        ("stage =", "age =", "only once"),
        ("died =", "sex =", "in [columns] already"),
        ("stage =", "patient =", "the id already"),
        ('"category", levels = [0, 1]', '"time", event = "dead"', "must be listed"),
        ('unit = "years"', 'sites = ["west"]', "'west' is unknown"),
        ("min_records = 11", "min_record = 11", "Write 'min_records'"),
        ("min_records = 11", "min_records = -1", "whole number"),
        ("min_records = 11", "epsilon = 1", "needs a budget"),
        ("[outcomes]", "[outcome]", "Write 'outcomes'"),
        ('south = "<public key>"', f'south = "{KEY[:-1]}"', "miscopied"),
        ('south = "<public key>"', f'south = "{KEY[:9]}{KEY[10]}{KEY[9]}{KEY[11:]}"', "miscopied"),
        ("south =", '"../up" =', "cannot name a site"),
        ("south =", "North =", "apart from case"),
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_mistake_gets_its_line_and_cause(old, new, cause, end):
    line = TEXT[: TEXT.index(old)].count("\n") + 1
    with pytest.raises(DmcError, match=f"^s.toml, line {line}: .*{re.escape(cause)}"):
        parse_study(TEXT.replace(old, new).replace("\n", end), "s.toml")


def test_lines_are_found_in_other_layouts():
    text = 'name = "a"\n[columns."x.y"]\ntype = "category"\nlevels = [\n 1,\n]\nunit = 3\n'
    with pytest.raises(DmcError, match="line 7"):
        parse_study(text)
    with pytest.raises(DmcError, match=r"line 6: .*coordinator has this key too"):
        parse_study(TEXT.replace("<public key>", KEY))


def test_the_fingerprint_follows_the_meaning(tmp_path):
    (tmp_path / "s").write_bytes(("\ufeff# a note\n" + TEXT).replace("\n", "\r\n").encode())
    first = parse_study(TEXT).fingerprint
    assert read_study(tmp_path / "s").fingerprint == first
    changes = {"= 11": "= 12", "100]": "101]", '"M"': '"m"', "<public key>": KEY, "died": "dead"}
    others = {parse_study(TEXT.replace(*pair, 1)).fingerprint for pair in changes.items()}
    assert len(others - {first}) == len(changes)


def test_an_owner_can_only_be_stricter():
    study = parse_study(TEXT + "max_rounds = 5\n")
    assert study.policy(Privacy.off()) == study.privacy == Privacy(max_rounds=5)
    assert study.policy(Privacy(min_records=30)) == Privacy(min_records=30, max_rounds=5)
    private = parse_study(TEXT + "epsilon = 2\nbudget = 6\n")
    assert private.policy(Privacy()).epsilon == 2
    mine = private.policy(Privacy(epsilon=1, budget=9, bounds=(0, 1)))
    assert (mine.epsilon, mine.budget, mine.bounds["age"]) == (1, 6, (18, 100))


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 10**5, "a" + ".a" * 10**6 + "=1", "#" * (MAX_BYTES + 1), "a = " + "9" * 10**5],
    ids=["nested", "dotted", "long", "digits"],
)
def test_limits(text):
    with pytest.raises(DmcError):
        parse_study(text)


@pytest.mark.parametrize("count", [1500, pytest.param(30_000, marks=pytest.mark.slow)])
def test_a_mangled_study_is_read_or_refused(count):
    pieces = b"[] {} [[a]] nan 1e999 -1 true 1979-05-27 \"*\" = , . [[1]] {a=1} 'time'".split()
    words = re.findall(r'\[[^[\]a-z]*\]|"[^"]*"|\d+', TEXT)
    swapped = [TEXT.replace(word, piece.decode(), 1).encode() for word in words for piece in pieces]
    read = 0
    for made in [*swapped, *mutations(TEXT.encode(), count, 0, pieces)]:
        try:
            study = parse_study(made.decode(errors="replace"))
        except DmcError:
            continue
        assert study.fingerprint and study.policy(Privacy()) and study.family()
        read += 1
    assert 0 < read < count / 2


def test_a_key_is_made_once_and_kept_private(tmp_path):
    public = make_key(tmp_path / "home")
    assert make_key(tmp_path / "home") == public != make_key(tmp_path / "other")
    assert PublicKey.parse(public) == read_key(tmp_path / "home").public
    assert os.name != "posix" or not (tmp_path / "home/key.json").stat().st_mode & 0o077
    (tmp_path / "home/key.json").write_text("{")
    with pytest.raises(DmcError, match="damaged"):
        make_key(tmp_path / "home")
