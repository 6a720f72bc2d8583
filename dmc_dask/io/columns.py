"""Which column plays which part, given the reading options."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Sequence
from dataclasses import replace

from dmc_dask.errors import DataError
from dmc_dask.io.grid import Grid
from dmc_dask.records.cells import as_text
from dmc_dask.records.reading import Reading
from dmc_dask.records.schema import column_key

OUTCOME = "outcome or --treatment"


class Columns:
    """features: the names that are neither ignored nor an id, sequence or step.

    id, sequence, step: those columns' names as the file spells them.
    missing: the declared codes of each feature that has any.
    absent: for each name in an option that matches no column, that option.
    """

    def __init__(
        self,
        names: Sequence[str],
        reading: Reading,
        categorical: Sequence[str] = (),
        spare: Collection[str] = (),
    ):
        self._spelled = {column_key(name): name for name in names if name}
        self.position = {name: i for i, name in enumerate(names)}
        self.absent: dict[str, str] = {}
        self._study = bool(reading.declared)
        self.id, self.sequence, self.step = (
            self.required(getattr(reading, role), role) for role in ("id", "sequence", "step")
        )
        left_out = {self.id, self.sequence, self.step}
        self._optional(categorical, "categorical")
        self.kept = self._optional(reading.keep, "keep")
        if reading.columns:
            listed = self._optional(reading.columns, "study")
            self.kept |= listed
            left_out |= set(names) - listed
        left_out |= set(spare) - self.kept
        left_out |= self._optional(reading.ignore, "ignore")
        self._optional(reading.described, OUTCOME)
        self.features = [name for name in self._spelled.values() if name not in left_out]
        self.missing: dict[str, frozenset[str]] = {}
        for entry in reading.missing:
            column, _, code = entry.rpartition("=")
            for name in self._optional([column], "missing") if column else self.features:
                self.missing[name] = self.missing.get(name, frozenset()) | {as_text(code)}

    @classmethod
    def of(cls, grid: Grid, reading: Reading, categorical: Sequence[str] = ()) -> Columns:
        if grid.id and column_key(grid.id) not in map(column_key, reading.ignore):
            reading = replace(reading, id=reading.id or grid.id)
        return cls(grid.names, reading, categorical, grid.spare)

    def refuse_absent(self) -> None:
        """A misspelt --ignore would let the column into the fit, and --missing a code."""
        for name, option in self.absent.items():
            if option in ("ignore", OUTCOME, "missing", "study"):
                raise self._lacking(name, option)

    def required(self, name: str | None, option: str) -> str | None:
        if name is not None and column_key(name) not in self._spelled:
            raise self._lacking(name, option)
        return None if name is None else self._spelled[column_key(name)]

    def _optional(self, names: Sequence[str], option: str) -> set[str]:
        keys = {column_key(name): name for name in map(str, names)}
        self.absent |= {name: option for key, name in keys.items() if key not in self._spelled}
        return {self._spelled[key] for key in keys if key in self._spelled}

    def hint(self, name: str) -> str:
        close = difflib.get_close_matches(column_key(name), self._spelled, 1)
        return f"Did you mean {self._spelled[close[0]]!r}?" if close else "Check its spelling."

    def _lacking(self, name: str, option: str) -> DataError:
        if self._study and option in ("id", "sequence", "step"):
            return DataError(f"There is no column {name!r}. Give this file's own as --{option}.")
        return DataError(f"There is no column {name!r}, which --{option} names. {self.hint(name)}")
