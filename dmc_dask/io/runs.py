"""A run, and the folder that holds it."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dmc_dask.mixture.model import Model
from dmc_dask.privacy.release import Release, RoundRelease
from dmc_dask.protocol.files import model_json, release_json


@dataclass(frozen=True, eq=False)
class Run:
    """Everything here has passed the gate, or was computed from what has."""

    model: Model
    mean_model: Model
    releases: list[Release]
    round_releases: list[RoundRelease]
    summary: dict[str, Any]


def write_run(run: Run, folder: Path) -> None:
    """Fill a folder that `staged` will put in place."""
    for release in run.releases:
        _write(folder / f"releases/{release.site}.json", release_json(release))
    for later in run.round_releases:
        _write(folder / f"rounds/{later.round}/{later.site}.json", release_json(later))
    _write(folder / "model.json", model_json(run.model))
    _write(folder / "summary.json", json.dumps(run.summary, indent=2, ensure_ascii=False) + "\n")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
