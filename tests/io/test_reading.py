import dataclasses

import pytest
import typer
from typer.testing import CliRunner

from dmc_dask.cli.reading import with_reading
from dmc_dask.errors import DmcError
from dmc_dask.records.reading import Reading


def test_every_field_is_an_option():
    app, seen = typer.Typer(), []

    @app.command()
    @with_reading
    def command(file: str, reading: Reading):
        seen.append(reading)

    arguments = ["f", "--ignore", 'a, "b,c"', "--ignore", "d", "--missing", "-9", "--header", "2"]
    CliRunner().invoke(app, arguments)
    assert seen == [Reading(ignore=["a", "b,c", "d"], missing=-9, header=2)]
    options = {parameter.opts[0] for parameter in typer.main.get_command(app).params}
    names = {f.name for f in dataclasses.fields(Reading)} - {
        "columns",
        "declared",
        "study",
        "by_header",
        "described",
    }  # not options
    assert options >= {"--" + name.replace("_", "-") for name in names}


def test_bad_choices():
    with pytest.raises(DmcError, match="--decimal"):
        Reading(decimal=";")
