"""`dmc ledger`: what a site was asked, and what left it."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from dmc_dask.cli.display import MAX_ROWS, counted, say, show_table
from dmc_dask.errors import DmcError


def ledger(
    site: Annotated[
        str,
        typer.Argument(
            metavar="HOME", help="A site's --home, or the file of a site that was given none."
        ),
    ],
    show: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Print entry N whole, as JSON."),
    ] = None,
    every: Annotated[
        bool, typer.Option("--json", help="Print every entry whole, as a line of JSON each.")
    ] = False,
) -> None:
    """List the requests that a site has had, and its answers and refusals."""
    from dmc_dask.site.ledger import Ledger

    with Ledger.existing(Path(site)).open() as book:
        if show or every:
            found = not show
            for number, entry in book.entries():
                if number == show or not show:
                    found = True
                    say(json.dumps(_document(number, entry), indent=show and 1))
            if not found:
                raise DmcError(f"The ledger has no entry {show}.")
            return
        rows, charges = [_row(*each) for each in book.entries()], book.charges()
    title = f"The last {MAX_ROWS} of " * (len(rows) > MAX_ROWS) + counted(len(rows), "request")
    show_table(title, ["Entry", "Time, UTC", "Run", "Request", "Outcome"], rows[-MAX_ROWS:])
    if charges:
        epsilon, delta = sum(c[1] for c in charges), sum(c[2] for c in charges)
        say(f"These answers have spent an epsilon of {epsilon:g} and a delta of {delta:g} in all.")
    say("To read an entry, with exactly what left: --show N")


def _row(number: int, entry: Any) -> tuple:
    if entry.code:
        outcome = f"refused ({entry.code}): {json.loads(entry.private)['cause']}"
    elif entry.repeats:
        outcome = f"repeated entry {entry.repeats}"
    else:
        facts = ["answered", entry.answer and f"{len(entry.answer.encode()) / 1000:,.1f} kB"]
        outcome = ", ".join(filter(None, [*facts, entry.epsilon and f"epsilon {entry.epsilon:g}"]))
    return number, entry.time[:19].replace("T", " "), entry.run or "", entry.kind, outcome


def _document(number: int, entry: Any) -> dict[str, Any]:
    document = {name: value for name, value in vars(entry).items() if value is not None}
    messages = {"answer", "private"} | ({"request"} if entry.kind != "invalid" else set())
    return {"entry": number} | {
        n: json.loads(v) if n in messages else v for n, v in document.items()
    }
