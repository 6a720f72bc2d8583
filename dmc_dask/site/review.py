"""Showing the owner each answer before it leaves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from dmc_dask.io.atomic import writing
from dmc_dask.mixture.outlines import listed
from dmc_dask.protocol.messages import (
    Answer,
    LabelAnswer,
    LabelingsAnswer,
    Request,
    SumsAnswer,
    SumsRequest,
)

_SHOWN = 40  # columns, or levels of one
_listed = partial(listed, most=_SHOWN)


@dataclass(frozen=True)
class Reviewer:
    """ask: as the `review` of `serve`. The home remembers the runs that were approved whole."""

    home: Path
    ask: Callable[[str], bool | str]

    def __call__(self, request: Request, made: Answer) -> bool:
        approved, copy = self.home / "reviewed" / request.run, self.home / "pending.json"
        if approved.exists():
            return True
        with writing(copy):
            copy.write_text(made.text, encoding="utf-8")
        try:
            lines = [f"Run {request.run} would get this answer:", *described(request, made)]
            verdict = self.ask("\n  ".join([*lines, f"It is whole in {copy}"]))
        finally:
            copy.unlink(missing_ok=True)
        if verdict == "run":
            with writing(approved):
                approved.parent.mkdir(exist_ok=True)
                approved.touch()
        return verdict in (True, "run")


def described(request: Request, made: Answer) -> list[str]:
    lines = []
    if release := getattr(made, "release", None):
        schema = release.model.schema
        lines.append(
            f"The share, centre and spread of {release.model.n_components} groups among "
            f"{release.n_records:,} records, in the columns {_listed(schema.columns)}."
        )
        lines += [f"The levels of {n}: {_listed(v)}." for n, v in schema.levels.items()]
    if introduction := getattr(made, "introduction", None):
        said = f"The count of {introduction.people:,} people"
        if introduction.terms:
            said = "The names of the columns and their public ranges and levels"
        lines.append(f"{said}, to join the masked sums.")
    if summary := getattr(introduction or made, "summary", None):
        names = tuple(column.name for column in summary)
        lines.append(f"This site's own rough quantiles and common levels of {_listed(names)}.")
        lines += [
            f"  Levels of {column.name}: {_listed(tuple(level for level, _ in column.levels))}"
            for column in summary[:_SHOWN]
            if column.levels
        ]
    if isinstance(made, SumsAnswer) and isinstance(request, SumsRequest):
        names = tuple(member.name for member in request.roster.members)
        lines.append(f"{len(made.words):,} masked numbers. Only their total over the sites")
        lines[-1] += f" {_listed(names)} can be read. They are sums of:"
        lines += [f"  {(type(q).__doc__ or q.query).splitlines()[0]}" for q in request.queries]
    if isinstance(made, LabelingsAnswer):
        lines.append(f"The id and the cluster labels of each of {len(made.labels):,} people.")
    if isinstance(made, LabelAnswer):
        lines.append("That the records are labelled. The labels themselves stay here.")
    return lines or [f"An answer to a {request.kind} request, of {len(made.text):,} bytes."]
