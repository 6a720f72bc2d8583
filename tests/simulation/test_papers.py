import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "reproduce_papers.py"


@pytest.mark.slow
def test_the_papers_main_claims_hold_in_the_quick_reproduction(data, tmp_path):
    command = [sys.executable, SCRIPT, "--quick", "-o", tmp_path / "papers"]
    subprocess.run(command, check=True, env=os.environ | {"DMC_DATA": str(data)})

    def kl(number, index):
        assert (tmp_path / f"papers/figure{number}.png").stat().st_size > 10_000
        trials = pd.read_csv(tmp_path / f"papers/figure{number}.csv").query("measure == 'kl'")
        return trials.pivot_table("value", index, "model")

    for number in 1, 2, 3:
        assert kl(number, "n_virtual")["global"].is_monotonic_decreasing
    assert kl(4, "local_components")["global"].idxmax() == 1
    by_kind = kl(5, "data")
    assert len(by_kind) == 4
    assert (by_kind["global"] < by_kind["best local"]).all()
    table = pd.read_csv(tmp_path / "papers/table1.csv", header=[0, 1], index_col=0)["here"]
    assert (table["consensus"] > table["best"]).all()
