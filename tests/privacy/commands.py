"""Running commands in this process, on small files."""

import shlex

import numpy as np
import pandas as pd
from typer.testing import CliRunner

from dmc_dask.cli import app


def dmc(line):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def write_site(path, n=300, seed=0):
    """Two blobs in columns a and b, and a column `who` of names."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        rng.normal(size=(n, 2)) + 8 * rng.integers(2, size=(n, 1)), columns=[*"ab"]
    )
    frame.assign(who=[f"[bold]person{i}" for i in range(n)]).to_csv(path, index=False)
    return frame
