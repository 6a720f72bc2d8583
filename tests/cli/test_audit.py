import re
from pathlib import Path

import pytest

from dmc_dask import DmcError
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
        f"Smallest group: about {round(300 * model.weights.min())} records",
        f"Log-privacy: {bits.mean():.1f} bits",
        "a cell one unit wide in each column",
        f"Worst record: number {bits.argmin() + 1}, with {bits.min():.1f} bits",
        f"[bold]person{bits.argmin()}",
        f"{sizes[0]:,} bytes, against {sizes[1]:,} bytes",
        "by refitting on half",
    ):
        assert figure in text
    assert 0.45 < float(re.search(r"AUC ([\d.]+)", text)[1]) < 0.62
    assert {path.name for path in Path().iterdir()} == {"north.csv", "north.json"}


def test_a_leaky_release_is_called_one(frame):
    write_site("others.csv", seed=1)
    dmc("release north.csv -k 2 --id who --local-k 100 --min-records 0 -o exact.json")
    text = dmc("audit exact.json north.csv --held-out others.csv")
    assert "The gate is off" in text and "do not send this" in text and "held-out" in text


def test_another_file_is_noticed(frame):
    write_site("longer.csv", n=310)
    assert "was not made from it" in dmc("audit north.json longer.csv")
    frame[["a"]].to_csv("narrow.csv", index=False)
    with pytest.raises(DmcError, match=r"narrow\.csv: Column 'b'"):
        dmc("audit north.json narrow.csv")
