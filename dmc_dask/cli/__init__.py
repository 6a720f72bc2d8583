"""The `dmc` command. Commands import the library when they run, so that help is instant."""

import gc
import os
import re
import signal
import sys
import threading
from typing import Annotated, Any

import typer

from dmc_dask import __version__
from dmc_dask.cli import (
    audit,
    cluster,
    consensus,
    demo,
    findings,
    fit,
    ledger,
    serve,
    simulate,
    site,
    study,
)
from dmc_dask.cli.display import say
from dmc_dask.errors import DmcError

app = typer.Typer(
    help="One clustering from data that may not be pooled.",
    epilog="Try `dmc demo` first, and `dmc COMMAND --help` for a command's options.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks can show local variables, and so records
)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"dmc-dask {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", metavar="", callback=_show_version, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    pass


for command in (
    demo.demo,
    findings.check,
    fit.fit,
    findings.describe,
    site.release,
    audit.audit,
    fit.merge,
    site.label,
    consensus.consensus,
    consensus.ensemble,
    simulate.simulate,
    study.study,
    study.key,
    serve.serve,
    serve.worker,
    ledger.ledger,
    cluster.certs,
):
    app.command()(command)


def main() -> None:
    gc.set_threshold(500_000)  # more objects than imports make, which leave next to no garbage
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds like Ctrl-C
    sys.unraisablehook = _unraisable
    try:
        app(_arguments())
    except (DmcError, OSError) as error:
        say(f"Error: {error}", stderr=True)
        _exit(1)
    except SystemExit as stop:
        _exit(stop.code)


def _unraisable(lost: Any) -> None:
    """Python drops a stop that arrives within a callback, as LLVM makes while kernels compile."""
    if isinstance(lost.exc_value, KeyboardInterrupt):
        _exit(128 + signal.SIGINT)
    if isinstance(lost.exc_value, SystemExit) and lost.exc_value.code == 128 + signal.SIGTERM:
        _exit(lost.exc_value.code)
    sys.__unraisablehook__(lost)


def _arguments() -> list[str]:
    """Given these, Click expands no globs on Windows, where it cannot tell which were quoted."""
    if not any("://" in argument for argument in sys.argv):
        return sys.argv[1:]
    from dmc_dask.io.atomic import without_password

    parts = (re.split(r"(?<=^--data=)", argument) for argument in sys.argv[1:])
    return ["".join(map(without_password, part)) for part in parts]


def _exit(code: Any) -> None:
    """A running task cannot be stopped, and Python would wait for its thread to end."""
    running = any(
        thread.name.startswith(("Dask-Default", "dmc-task")) for thread in threading.enumerate()
    )
    if code == 128 + signal.SIGINT:
        say("Interrupted.", stderr=True)
    if running or code in (128 + signal.SIGINT, 128 + signal.SIGTERM):
        sys.stdout.flush()
        os._exit(code or 0)
    gc.freeze()  # else Python searches every module for garbage on its way out
    sys.exit(code)
