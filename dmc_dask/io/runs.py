"""A run, and the folder that holds it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dmc_dask.io.labels import inert
from dmc_dask.mixture.model import Model
from dmc_dask.privacy.release import Release
from dmc_dask.protocol.files import model_json, release_json

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Run:
    """Everything here has passed the gate, or was computed from what has."""

    model: Model
    mean_model: Model
    releases: list[Release]
    summary: dict[str, Any]
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)

    @property
    def epsilon(self) -> float | None:
        """That of the sums, or the largest of any release. With one, every count carries noise."""
        own = (release.privacy.epsilon for release in self.releases)
        return max(filter(None, [self.summary["rounds"].get("epsilon"), *own]), default=None)


def write_run(run: Run, folder: Path) -> None:
    """Fill a folder that `staged` will put in place."""
    for release in run.releases:
        _write(folder / f"releases/{release.site}.json", release_json(release))
    _write(folder / "model.json", model_json(run.model))
    write_findings(run.summary, run.tables, folder)


def write_findings(
    summary: Mapping[str, Any], tables: Mapping[str, pd.DataFrame], folder: Path
) -> None:
    _write(folder / "summary.json", json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
    for name, table in tables.items():
        _write(folder / f"tables/{name}.csv", table_csv(table))


def table_csv(table: pd.DataFrame) -> str:
    """The names of columns, levels and sites stay text in a spreadsheet."""
    text = {name: table[name].map(inert) for name in table if table[name].dtype.kind == "O"}
    return str(table.assign(**text).to_csv(index=False, float_format="%.10g", lineterminator="\n"))


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
