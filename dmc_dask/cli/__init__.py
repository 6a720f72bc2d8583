"""The `dmc` command. Commands import the library when they run, so that help is instant."""

import sys

import typer

from dmc_dask.cli import consensus, demo, fit, simulate, site
from dmc_dask.errors import DmcError

app = typer.Typer(
    help="One clustering from data that may not be pooled.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks can show local variables, and so records
)
for command in (
    demo.demo,
    fit.fit,
    site.release,
    fit.merge,
    site.label,
    consensus.consensus,
    consensus.ensemble,
    simulate.simulate,
    site.worker,
):
    app.command()(command)


def main() -> None:
    try:
        app()
    except (DmcError, OSError) as error:
        sys.exit(f"Error: {error}")
