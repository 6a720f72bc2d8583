"""Tables of text."""

from __future__ import annotations

import os
from typing import Any

from dmc_dask.io.reading import Reading


def read_text_table(path: str | os.PathLike, reading: Reading) -> Any:
    """A pyarrow.Table of the cells as typed, null where missing, without ignored columns."""
    import duckdb

    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    if str(path).endswith(".parquet"):
        table = db.read_parquet(str(path)).select("columns(*)::varchar").to_arrow_table()
    else:
        names: Any = {"names": list(reading.names)} if reading.names else {}
        options = {"all_varchar": True, "header": not names, "na_values": ["", "NA", "?"]}
        table = db.read_csv(str(path), **options, **names).to_arrow_table()
    return table.drop_columns([name for name in reading.ignore if name in table.column_names])
