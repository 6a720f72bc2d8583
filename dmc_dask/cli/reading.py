"""The reading options, declared once for every command that reads records."""

import csv
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from dmc_dask.io.reading import Reading

_MANY = list[str] | None
_ONE = str | None
_OPTIONS: dict[str, tuple[Any, str, str]] = {
    "id": (_ONE, "COL", "A column that names each record; kept beside the labels."),
    "ignore": (_MANY, "COL,...", "Columns to leave out."),
    "names": (_MANY, "COL,...", "Column names, for a file without a header."),
    "missing": (_MANY, "CODE,...", "Marks a missing cell: -999 anywhere, or chol=0 in one column."),
    "sequence": (_ONE, "COL", "The column that says which sequence a row belongs to."),
    "step": (_ONE, "COL", "The column that orders the rows of a sequence."),
    "split": (_ONE, "TEXT", "What parts the symbols of a sequence in one cell, or 'chars'."),
    "keep": (_MANY, "COL,...", "Columns to cluster on although they look like keys."),
    "header": (int | None, "LINE", "The line that holds the column names."),
    "separator": (_ONE, "CHAR", "What parts the cells: a character, 'tab' or 'space'."),
    "decimal": (_ONE, "CHAR", "The decimal mark: '.' or ','."),
    "encoding": (_ONE, "NAME", "The encoding of text that is not UTF-8, such as cp1252."),
    "sheet": (_ONE, "NAME", "The sheet of a workbook."),
    "empty_rows": (_ONE, "skip|keep", "Whether a row of empty cells is a record."),
}


def split_names(values: list[str] | None) -> tuple[str, ...]:
    """The names in a repeated option of comma lists. Double quotes protect a comma."""
    rows = csv.reader((value.replace("\n", ",") for value in values or ()), skipinitialspace=True)
    return tuple(name.strip() for row in rows for name in row if name.strip())


def with_reading(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's parameter `reading` by the options that make a Reading."""

    @wraps(command)
    def run(*args: Any, **given: Any) -> None:
        options = {name: given.pop(name, None) for name in _OPTIONS}
        options |= {name: split_names(v) for name, v in options.items() if isinstance(v, list)}
        command(*args, **given, reading=Reading(**options))

    signature = inspect.signature(command, eval_str=True)
    parameters = [p for p in signature.parameters.values() if p.name != "reading"]
    for name, (kind, metavar, text) in _OPTIONS.items():
        flag = "--" + name.replace("_", "-")
        option = typer.Option(flag, metavar=metavar, help=text, rich_help_panel="Reading")
        parameters.append(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[kind, option],
            )
        )
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run
