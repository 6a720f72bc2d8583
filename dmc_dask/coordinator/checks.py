"""The sites side by side, before any clusters are sought."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from dmc_dask.coordinator.quorum import Quorum, lacking_outcomes, unknown_columns
from dmc_dask.coordinator.sites import Site
from dmc_dask.errors import DataError
from dmc_dask.findings.mismatches import Mismatch, bare_word, mismatches
from dmc_dask.findings.summaries import ColumnSummary
from dmc_dask.mixture.outlines import listed
from dmc_dask.protocol.messages import CheckAnswer, CheckRequest
from dmc_dask.records.schema import Schema, column_key

if TYPE_CHECKING:
    import pandas as pd

_SHOWN = 30  # mismatches in one message
_QUARTILES = {"q1": 4, "median": 9, "q3": 14}  # among a summary's quantiles
_HEADINGS = ("site", "column", "level", "n", "missing", *_QUARTILES, "share")


@dataclass(frozen=True, eq=False)
class Checks:
    """summaries: by site; empty for one that is too small. allowed: columns that really differ.

    estimated: whether the summaries come from the sites' releases. Their numbers are too rough to
    stop for, but their levels' names are exact.
    """

    summaries: Mapping[str, Sequence[ColumnSummary]]
    allowed: Collection[str] = ()
    estimated: bool = False
    remarks: Sequence[str] = ()

    @cached_property
    def mismatches(self) -> list[Mismatch]:
        found = mismatches(self.summaries, self.allowed)
        rough = ("units", "code") if self.estimated else ()
        return [each._replace(clear=False) if each.kind in rough else each for each in found]

    @cached_property
    def table(self) -> pd.DataFrame:
        import pandas as pd

        rows = [row for site, own in self.summaries.items() for c in own for row in _rows(site, c)]
        table = pd.DataFrame(rows, columns=_HEADINGS).astype(dict.fromkeys(_HEADINGS[3:], float))
        order = np.argsort(pd.factorize(table["column"].map(column_key))[0], kind="stable")
        return table.iloc[order].reset_index(drop=True)

    @property
    def silent(self) -> list[str]:
        """The sites that are too small to say anything of their columns."""
        return [site for site, own in self.summaries.items() if not own]

    def stop_if_clear(self) -> None:
        if clear := [each for each in self.mismatches if each.clear]:
            raise self.error(clear)

    @staticmethod
    def error(found: Sequence[Mismatch]) -> DataError:
        return _stop([each.text for each in found], [each.column for each in found])

    def notes(self) -> list[str]:
        """One for each column, however many sites it concerns."""
        return list({each.column: each.text for each in self.mismatches[::-1]}.values())[::-1][:5]


def check(
    quorum: Quorum, sites: Sequence[Site], request: CheckRequest, allowed: Collection[str]
) -> Checks:
    answers = quorum.ask("Summarising at the sites", sites, lambda _: request)
    summaries = {s: a.summary for s, a in answers.items() if isinstance(a, CheckAnswer)}
    names = {
        site: {column_key(c.name): c.name for c in own} for site, own in summaries.items() if own
    }
    every = {key: name for own in names.values() for key, name in own.items()}
    remarks = lacking_outcomes(answers, request.columns.outcomes)
    remarks += unknown_columns(answers, sites, every.values())
    remarks += [f"Site {name!r} is left out. {cause}" for name, cause in quorum.missing.items()]
    for key, name in every.items():
        if lacking := [
            site
            for site, own in names.items()
            if key not in own and name not in request.columns.outcomes
        ]:
            remarks.append(f"Column {name!r} is absent at {listed(lacking)}.")
    return Checks(summaries, allowed, remarks=remarks)


def stop_if_respelled(schema: Schema, allowed: Collection[str]) -> None:
    """For the levels that only totals could name, since no one site has enough holders."""
    for name, levels in schema.levels.items():
        seen: dict[str, str] = {}
        for level in levels if column_key(name) not in map(column_key, allowed) else ():
            if len(word := bare_word(level)) > 2 and seen.setdefault(word, level) != level:
                raise _stop([f"Column {name!r} has both {seen[word]!r} and {level!r}."], [name])


def _stop(texts: Sequence[str], columns: Sequence[str]) -> DataError:
    more = [f"There are {len(texts) - _SHOWN} more."] * (len(texts) > _SHOWN)
    names = ",".join(dict.fromkeys(columns))
    cure = (
        "Mend the data, or leave the column out with --ignore. If the difference is real, give "
        f"--allow-difference {names} (allow_difference in Python)."
    )
    return DataError("\n".join([*texts[:_SHOWN], *more, cure]))


def _rows(site: str, column: ColumnSummary) -> Iterator[tuple[Any, ...]]:
    """A number's quartiles, and then a row for each level or code."""
    counts = column.people, column.missing or None  # A site gives 0 for a few gaps too.
    if column.quantiles or not column.levels:
        quartiles = (
            column.quantiles[at] if column.quantiles else None for at in _QUARTILES.values()
        )
        yield site, column.name, "", *counts, *quartiles, None
    for level, share in (
        {f"{code:g}": share for code, share in column.codes} | dict(column.levels)
    ).items():
        yield site, column.name, level, *counts, None, None, None, share
