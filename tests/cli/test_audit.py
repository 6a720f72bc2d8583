import hashlib
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from dmc_dask import DmcError
from dmc_dask.cli import app
from dmc_dask.io.formats import read_release
from tests.privacy.commands import dmc, write_site


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = write_site("north.csv")
    dmc("release north.csv -k 2 --id who -o north.json")
    return frame


def test_the_audit_gives_each_figure_and_writes_nothing(frame):
    text, model = dmc("audit north.json north.csv --id who"), read_release("north.json").model
    bits = -model.score_samples(frame) / 0.6931471805599453
    sizes = [Path(name).stat().st_size for name in ("north.json", "north.csv")]
    for figure in (
        "Columns that leave: a, b.",
        "counting the gate's own group",
        "in 100 members",
        f"{hashlib.sha256(Path('north.json').read_bytes()).hexdigest()}  north.json",
        f"{hashlib.sha256(Path('north.csv').read_bytes()).hexdigest()}  north.csv",
        "PASS: the release of site north",
        f"Log-privacy: {bits.mean():.1f} bits",
        "a cell one unit wide in each column",
        f"Worst record: number {bits.argmin() + 1}, with {bits.min():.1f} bits",
        f"[bold]person{bits.argmin()}",
        f"{sizes[0]:,} bytes, against {sizes[1]:,} bytes",
        "by refitting on half",
    ):
        assert figure in text
    assert 0.45 < float(re.search(r"Membership: AUC ([\d.]+)", text)[1]) < 0.62
    assert {path.name for path in Path().iterdir()} == {"north.csv", "north.json"}


def test_a_leaky_release_is_called_one(frame):
    write_site("others.csv", seed=1)
    exact = "--covariance full --local-k 100 --min-records 0"
    dmc(f"release north.csv -k 2 --id who {exact} -o exact.json")
    text = dmc("audit exact.json north.csv --held-out others.csv")
    assert "The gate is off" in text and "do not send this" in text and "held-out" in text
    assert "FAIL: the release of site north breaks 3 of" in text
    assert int(re.search(r"about (\d+) in 100 members", text)[1]) > 4
    strict = CliRunner().invoke(app, ["audit", "exact.json", "north.csv", "--strict"])
    assert strict.exit_code == 1 and "FAIL" in strict.output


def test_another_file_is_noticed(frame):
    write_site("longer.csv", n=310)
    assert "was not made from it" in dmc("audit north.json longer.csv")
    frame[["a"]].to_csv("narrow.csv", index=False)
    with pytest.raises(DmcError, match=r"narrow\.csv: Column 'b'"):
        dmc("audit north.json narrow.csv")


def write_patients(n, **more):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.normal(60, 8, n), "sex": rng.choice(["F", "<b>M"], n), **more})
    frame.assign(who=[f"person{i}" for i in range(n)]).to_csv("site.csv", index=False)
    return frame


def test_a_release_lists_what_leaves_and_its_page_says_what_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_patients(200)
    dmc("release site.csv -k 2 --id who --categorical sex -o may.json")
    write_patients(230, hiv=["yes", "no"] * 115)
    said = dmc("release site.csv -k 2 --id who --categorical sex,hiv -o june.json")
    assert "Columns that leave: age, sex, hiv." in said and "hiv = yes" in said
    dmc("audit june.json site.csv --id who -o audit.html")
    page = Path("audit.html").read_text()
    for part in "PASS", "from 200 to 230", "Columns added: hiv", "sex = &lt;b&gt;M", "june.json":
        assert part in page
    assert "<b>M" not in page and "person1" not in page
    assert "FAIL" in dmc("audit june.json site.csv --id who --min-records 200")


def test_the_people_behind_a_component_are_counted_and_a_uniform_group_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, few = np.random.default_rng(0), np.arange(400) < 24
    frame = pd.DataFrame({"age": rng.normal(60 - 50 * few, 3), "flag": np.where(few, "yes", "no")})
    frame.assign(who=np.where(few, np.arange(400) // 2, np.arange(400))).to_csv(
        "s.csv", index=False
    )
    dmc("release s.csv -k 2 --local-k 2 --id who --categorical flag --min-records 0 -o s.json")
    text = dmc("audit s.json s.csv --id who")
    assert "Smallest group: 12 people" in text and "flag = yes (100%; site 3%)" in text
    assert re.search(r"nearly uniform.*flag = yes in component.*FAIL", text)


def test_a_whole_ledger_is_audited(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_site("north.csv")
    for k in 2, 3:
        dmc(f"release north.csv -k {k} --local-k {k} --id who --home home -o {k}.json")
    text = dmc("audit home north.csv --id who -o ledger.html")
    assert "PASS: the ledger" in text and "Membership, from 2 releases together" in text
    assert "release (2)" in text and "number of components went from 2 to 3" in text
    for number, name in (1, "2.json"), (2, "3.json"):
        digest = hashlib.sha256(Path(name).read_bytes()).hexdigest()
        assert f"{digest}  entry {number}" in Path("ledger.html").read_text()
    dmc("release north.csv -k 2 --id who --min-records 0 --home home -o exact.json")
    assert re.search(r"Entry 3: Noise.*exact numbers.*FAIL", text := dmc("audit home"))
    assert "FAIL: the ledger" in text
    with pytest.raises(DmcError, match="give it and the site's file"):
        dmc("audit exact.json")


def test_the_audit_reads_the_file_as_the_release_did(frame):
    frame.assign(a=frame["a"].mask(frame.index % 5 == 0, -999)).to_csv("gaps.csv", index=False)
    dmc("release gaps.csv -k 2 --missing -999 -o gaps.json")
    assert dmc("audit gaps.json gaps.csv") == dmc("audit gaps.json gaps.csv --missing -999")


def test_only_the_file_behind_the_releases_passes_and_a_missing_test_is_in_the_verdict(frame):
    dmc("release north.csv -k 2 --id who --seed 3 --home home -o 3.json")
    write_site("south.csv", seed=1)  # of the same size
    Path("copy.csv").write_bytes(Path("north.csv").read_bytes())

    def verdict(line):
        result = CliRunner().invoke(app, f"audit {line} --id who --strict".split())
        return result.exit_code, " ".join(result.stdout.rpartition("\n\n")[2].split())

    for line in "home south.csv", "3.json south.csv --home home":
        code, said = verdict(line)
        assert code == 1 and said.startswith("FAIL") and "Broken: the file" in said
        assert "Not tested: membership" in said
    code, said = verdict("home copy.csv")
    assert code == 0 and said.startswith("PASS") and "Not tested" not in said
    for line, lacking in ("home", "membership (entry 1)"), ("3.json south.csv", "the file"):
        said = verdict(line)[1]
        assert said.startswith("PARTIAL PASS") and said.endswith(f"Not tested: {lacking}.")
