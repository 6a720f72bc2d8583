import pytest
from typer.testing import CliRunner

from dmc_dask import DmcError, Reading
from dmc_dask.cli import app
from dmc_dask.site.hosting import hosted


@pytest.mark.parametrize("option", ["--ignore=nmae", "--id=nmae", "--missing=nmae=9"])
def test_a_worker_with_a_misspelt_column_stops_before_it_connects(tmp_path, option):
    (file := tmp_path / "north.csv").write_text("name,age\nAda,36\nBo,41\n")
    site = f"--site north --data {file} --home {tmp_path}/home --timeout 1"
    with pytest.raises(DmcError, match=r"no column 'nmae'.*Did you mean 'name'"):
        CliRunner().invoke(app, f"worker inproc://none {site} {option}", catch_exceptions=False)
    hosted("north", file, tmp_path / "home", None, reading=Reading(ignore="Name"))
