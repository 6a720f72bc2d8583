"""The reading options, declared once for every command that reads records."""

from typing import Any

from dmc_dask.cli.options import option_group

_OPTIONS: dict[str, tuple[Any, str, str]] = {
    "id": (str, "COL", "A column that names each record; kept beside the labels."),
    "ignore": (list[str], "COL,...", "Columns to leave out."),
    "names": (list[str], "COL,...", "Column names, for a file without a header."),
    "missing": (
        list[str],
        "CODE,...",
        "Marks a missing cell: -999 anywhere, or chol=0 in one column.",
    ),
    "sequence": (str, "COL", "The column that says which sequence a row belongs to."),
    "step": (str, "COL", "The column that orders the rows of a sequence."),
    "split": (str, "TEXT", "What parts the symbols of a sequence in one cell, or 'chars'."),
    "keep": (list[str], "COL,...", "Columns to cluster on although they look like keys."),
    "header": (int, "LINE", "The line that holds the column names."),
    "separator": (str, "CHAR", "What parts the cells: a character, 'tab' or 'space'."),
    "decimal": (str, "CHAR", "The decimal mark: '.' or ','."),
    "encoding": (str, "NAME", "The encoding of text that is not UTF-8, such as cp1252."),
    "sheet": (str, "NAME", "The sheet of a workbook."),
    "layer": (str, "NAME", "The layer or embedding of AnnData to read instead of X."),
    "table": (str, "NAME", "The table or view of a database that has several."),
    "query": (str, "SQL", "A SELECT statement that gives a database's records."),
    "terms": (str, "FILE", "Names the columns of a matrix, one to a line."),
    "empty_rows": (str, "skip|keep", "Whether a row of empty cells is a record."),
}


def _reading(**given: Any) -> Any:
    from dmc_dask.records.reading import Reading

    return Reading(**given)


with_reading = option_group("reading", "Reading", _OPTIONS, _reading)
