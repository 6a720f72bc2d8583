"""The manual's code and the examples run.

Commands for a remote cluster or S3 are only parsed here; tests/deploy runs their like.
"""

import glob
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import typer
import zarr
from typer.testing import CliRunner

from dmc_dask import Mixture
from dmc_dask.cli import app
from dmc_dask.protocol.study_file import parse_study
from tests.clusters import Processes

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
STUDY_PAGES = [ROOT / f"docs/{name}.md" for name in ("analyst", "owner", "engineer", "studies")]
STROKE = ROOT / "docs/stroke.md"
WITH_CODE = [page for page in PAGES if re.search(r"^(dmc |```python)", page.read_text(), re.M)]
HEART = [
    "age",
    "sex",
    "cp",
    "trestbps",
    "chol",
    "fbs",
    "restecg",
    "thalach",
    "exang",
    "oldpeak",
    "slope",
    "ca",
    "thal",
]


def table(columns, seed, n=300, label="label"):
    rng = np.random.default_rng(seed)
    truth = rng.integers(3, size=n)
    values = rng.normal(50, 1, (n, len(columns))) + 8 * truth[:, None]
    return pd.DataFrame(values, columns=list(columns)).assign(**{label: truth})


def paths(seed, n=120):
    rng, states = np.random.default_rng(seed), ["school", "training", "work"]
    return [list(rng.choice(states, 9, p=np.roll([0.8, 0.1, 0.1], i))) for i in range(n)]


def write_files():
    """What the pages' commands read."""
    for seed, name in enumerate(["north", "south", "east", "yale", "ucla", "miami"]):
        table("abc", seed).to_csv(f"{name}.csv", index=False)
    table("abc", 0, 900, "digit").to_csv("digits.csv", index=False)
    for seed, name in enumerate(["va", "cleveland"]):
        table(HEART, seed).to_csv(f"processed.{name}.data", index=False, header=False)
    people, ids = table("abcd", 0), [f"p{i}" for i in range(300)]
    people[["a", "b"]].assign(patient=ids).to_csv("clinic.csv", index=False)
    people[["c", "d"]].assign(patient=ids).to_csv("lab.csv", index=False)
    pd.DataFrame({"patient": ids, "ward": people["label"]}).to_csv("wards.csv", index=False)
    segments = pd.DataFrame({"customer": ids, "spend": np.arange(300) % 8})
    segments.to_csv("shop.csv", index=False)
    segments.rename(columns={"spend": "risk"}).to_parquet("bank.parquet")
    zarr.save_array("labelings.zarr", np.tile(people[["label"]], 3))
    for seed, name in enumerate(["coast", "hills"]):
        rows = [(i, t, state) for i, path in enumerate(paths(seed)) for t, state in enumerate(path)]
        pd.DataFrame(rows, columns=["person", "month", "state"]).to_csv(f"{name}.csv", index=False)


def write_patients():
    runpy.run_path(str(ROOT / "examples/liver_patients.py"))


def given(page):
    """What a page's Python takes for granted."""
    rng = np.random.default_rng(0)
    if page == "hmm":
        return {"north": paths(0), "south": paths(1)}
    if page == "vmf":
        counts = scipy.sparse.csr_array(
            rng.poisson(rng.gamma(0.1, 2, (20, 300)).repeat(40, axis=0))
        )
        return {"north_counts": counts[::2], "south_counts": counts[1::2]}
    if page == "mixed":
        sites = {
            name: table("ab", len(name), label="cp") for name in ("cleveland", "budapest", "zurich")
        }
        return {
            name: site.assign(sex=site["cp"] > 0, thal=site["cp"]) for name, site in sites.items()
        }
    if page == "simulation":
        records, classes = table("ab", 0).drop(columns="label"), table("ab", 0)["label"]
        pooled, joint = Mixture(3).fit(records), Mixture(2).fit(records)
        labels, labelings = joint.predict(records), np.c_[classes, classes]
        return dict(pooled=pooled, joint=joint, classes=classes, labels=labels, labelings=labelings)
    return {}


def run_command(line):
    arguments = [word for word in shlex.split(line, comments=True)[1:] if word != "$TLS"]
    if any("://" in word for word in arguments):
        command = typer.main.get_command(app).commands[arguments[0]]
        command.make_context(arguments[0], arguments[1:])
        return
    arguments = [
        found for word in arguments for found in (glob.glob(word) if "*" in word else [word])
    ]
    result = CliRunner().invoke(
        app, arguments + ["--force"] * ("-o" in arguments), catch_exceptions=False
    )
    assert result.exit_code == 0, result.output


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
@pytest.mark.parametrize(
    "page", [p for p in WITH_CODE if p not in (*STUDY_PAGES, STROKE)], ids=lambda page: page.stem
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (write_patients if page == README else write_files)()
    run_page(page, given(page.stem))


def run_page(page, names):
    try:
        for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
            if language == "sh":
                for line in re.findall(r"^dmc .*", code.replace("\\\n", " "), re.MULTILINE):
                    run_command(line)
            elif language == "python":
                compiled = compile(code, page.name, "exec")
                if "tls://" not in code:
                    exec(compiled, names)
    finally:
        if "client" in names:
            names["client"].shutdown()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dmc_dask.errors.DmcWarning")
def test_the_guides_lead_through_a_study(tmp_path, monkeypatch):
    """Each party runs the lines of its own guide, and the other sites do as north does."""
    monkeypatch.chdir(tmp_path)
    pages, sites = [page.read_text() for page in STUDY_PAGES], ("north", "south", "east")
    analyst, owner, engineer, by_hand = (re.findall(r"^dmc .*", page, re.M) for page in pages)
    (draft, key, check, fit), (own_key, preview, serve, *afterwards) = analyst, owner
    assert engineer == ["dmc demo"]  # tests/cli runs that, and tests/deploy the services.

    def run(line, site="north"):
        result = CliRunner().invoke(app, line.replace("north", site).split()[1:])
        assert result.exit_code == 0, (result.output, result.exception)
        return result.stdout.strip()

    write_patients()
    run(draft)
    study, drafted = block(pages[0], "toml"), parse_study(Path("liver.toml").read_text())
    shown = [column._replace(unit=None) for column in parse_study(study).columns.values()]
    assert shown == [*drafted.columns.values()]
    for public in run(key), *(run(own_key, site) for site in sites):
        study = study.replace("<public key>", public, 1)
    Path("liver.toml").write_text(study)
    assert parse_study(study).fingerprint in run(preview)
    with Processes(tmp_path) as host:
        for server in [host.start(*serve.replace("north", site).split()) for site in sites]:
            server.wait_for("is ready")
        assert "No mismatch" in run(check)
        assert "3 clusters from 760 records" in run(fit)
    for name in re.findall(r"^\|.*\| `([\w/*]+\.\w+)` \|$", pages[0], re.M):
        assert [*Path("run").glob(name)], name
    assert "PASS" in "".join(map(run, afterwards))
    assert len(pd.read_csv("north-labels.csv")["patient"]) == 400

    fit_once, serve_once = by_hand
    for _ in range(6):  # Five trips, as the page says, and the fit's last call.
        if "Waiting for" not in run(fit_once):
            break
        assert all("Next, the coordinator" in run(serve_once, site) for site in sites)
    assert Path("by-hand/report.html").exists() and len([*Path("north/labels").iterdir()]) == 2
    exec(block(pages[3], "python"), names := {})
    assert names["joint"].summary_["records"] == 760
    rest = '[columns]\nage = { type = "number" }'
    assert parse_study(f'name = "trial"\n{block(pages[3], "toml")}{rest}').treatment == "arm"


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1]


@pytest.mark.slow
def test_the_worked_study_finds_what_its_page_says(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(STROKE, names := {})
    dead, effects = names["dead"]["all"], names["effects"]
    assert dead.max() > 0.5 and dead.min() < 0.12 and effects["estimate"].abs().max() < 0.06
    assert (pd.read_csv("validation/tables/sizes.csv")["replication"] > 0.6).all()
    there = pd.read_csv("validation/tables/outcomes.csv").query(
        "outcome == 'OCCODE' and level == 1"
    )
    assert np.nanargmax(there["estimate"]) == dead.idxmax()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def run_example(name, folder):
    script = ROOT / "examples" / f"{name}.py"
    return subprocess.run(
        [sys.executable, script], cwd=folder, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


@pytest.mark.slow
def test_a_family_from_outside_runs_across_sites(tmp_path):
    assert float(run_example("poisson_family", tmp_path).split()[-1]) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("name", ["text", "life_courses", "old_segmentations"])
def test_an_example_runs(name, data, tmp_path):
    assert len(run_example(name, tmp_path).splitlines()) > 5
