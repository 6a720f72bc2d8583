"""The report of a consensus, drawn from its summary, which holds no object's id or label."""

from __future__ import annotations

import os
from collections.abc import Mapping
from itertools import count
from statistics import median
from typing import Any

from dmc_dask.io.atomic import Location, holds, write_text
from dmc_dask.report.render import render


def consensus_report(summary: Mapping[str, Any]) -> str:
    voices = [each for each in summary["inputs"] if each["agreement"] is not None]
    usual = median(each["agreement"] for each in voices) if voices else 0
    return render(
        "consensus.html",
        consensus=summary,
        ranked=sorted(voices, key=lambda each: each["agreement"]),
        bar=usual / 2,
    )


def write_beside(labels: Location, summary: Mapping[str, Any], replace: bool) -> str:
    """Write the report next to the labels, and say where.

    Inside a store, zarr would warn of it at every listing. An old report whose labels have been
    removed neither stops the command nor is lost: the new one gets a number.
    """
    folder, stem = os.path.split(os.fspath(labels).rstrip("/"))
    names = (f"{stem}{f'.{i}' * (i > 1)}.report.html" for i in count(1))
    path = os.path.join(folder, next(n for n in names if replace or not holds(folder, n)))
    write_text(path, consensus_report(summary), replace=replace)
    return path
