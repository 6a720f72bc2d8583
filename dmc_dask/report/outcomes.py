"""Outcomes by cluster and treatment: tables, intervals and survival curves."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dmc_dask.report.grids import Cell, Row, row_name
from dmc_dask.report.plots import COLOURS, SOFT, Axis, Figure, Plot, colour
from dmc_dask.report.words import NONE, clipped, digits_for, number, percent, whole

if TYPE_CHECKING:
    from pandas import DataFrame

_DRAWN = len(COLOURS)  # the largest clusters; the table has them all
_MAX_LEVELS = 6  # of one outcome, that get a figure


class Outcome(NamedTuple):
    """range: a sentence on the lowest and the highest cluster, if there is one to say.

    n_main: how many of the rows, from the first, are shown unfolded and in the terminal.
    """

    name: str
    range: str
    rows: list[Row]
    n_main: int
    figures: list[Figure]


def outcomes(tables: Mapping[str, DataFrame], k: int, treatment: str | None) -> Iterator[Outcome]:
    for name, found in tables["outcomes"].groupby("outcome", sort=False):
        effects, curves = (_of(tables.get(table), name) for table in ("effects", "survival"))
        measure, levels = found["measure"].iloc[0], list(found["level"].unique())
        figures = list(_survival(curves, name, treatment)) if curves is not None else []
        # Of two levels, the first only mirrors the second. Curves show all but a difference.
        if measure == "share" and len(levels) == 2:
            levels = levels[1:]
        elif measure == "survival":
            levels.reverse()  # The end of the follow-up comes first.
        drawn = levels[: 1 if measure == "survival" else _MAX_LEVELS]
        rows, n_main = [], 0
        for level in levels:
            title = _title(name, level, measure)
            parts = [found[found["level"] == level]]
            parts += [] if effects is None else [effects[effects["level"] == level]]
            for part in parts:
                rows += (own := _rows(part, title, k, treatment))
                n_main += len(own) * (level in drawn)
                if level in drawn and (measure != "survival" or "reference" in part):
                    figures += _intervals(part, title, treatment)
        first = found[(found["level"] == levels[0]) & (found["treatment"] == "")]
        sentence = _range(first, _title(name, levels[0], measure)) if len(drawn) == 1 else ""
        yield Outcome(name, sentence, rows, n_main, figures)


def _range(part: DataFrame, title: str) -> str:
    known = list(part[part["estimate"].notna()].sort_values("estimate").itertuples())
    if len(known) < 2:
        return ""
    shown = _format(part)
    low, high = (f"{shown(row.estimate)} in cluster {row.cluster}" for row in (known[0], known[-1]))
    where = ", where it is not withheld" * (len(known) < len(part))
    return f"Outcome “{clipped(title)}” ranges from {low} to {high}{where}."


def _of(table: DataFrame | None, outcome: str) -> DataFrame | None:
    return None if table is None or not (at := table["outcome"] == outcome).any() else table[at]


def _title(outcome: str, level: str, measure: str) -> str:
    if measure == "survival":
        return f"Event-free at {outcome} = {level}"
    return row_name(outcome, level) if measure == "share" else f"Mean {outcome}"


def _arm(row: Any, treatment: str | None) -> str:
    if not row.treatment:
        return ""
    reference = getattr(row, "reference", None)
    return f"{treatment} = {row.treatment}" + (f" minus {reference}" if reference else "")


def _format(part: DataFrame) -> Callable[[float], str]:
    if (part["measure"] == "mean").all():
        return digits_for(part["estimate"], (part["high"] - part["low"]).min())
    if "reference" in part:
        return lambda value: f"{100 * value:+z.1f}" if value == value else NONE
    return lambda value: percent(value, 1)


def _rows(part: DataFrame, title: str, k: int, treatment: str | None) -> list[Row]:
    shown, cells = _format(part), dict[str, list[Cell]]()
    points = " (points)" if "reference" in part and (part["measure"] != "mean").all() else ""
    for row in part.itertuples():
        name = ", ".join(filter(None, [title, _arm(row, treatment)])) + points
        own = cells.setdefault(name, [Cell(NONE)] * k)
        if row.low == row.low:  # A withheld estimate may still have an interval.
            own[row.cluster] = Cell(shown(row.estimate), [f"{shown(row.low)} to {shown(row.high)}"])
    return [Row(name, own) for name, own in cells.items()]


def _intervals(part: DataFrame, title: str, treatment: str | None) -> list[Figure]:
    """A forest plot, unless every estimate is withheld."""
    part = part[part["estimate"].notna() & (part["cluster"] < _DRAWN)]
    if part.empty:
        return []
    rows, shown = list(part.sort_values("cluster", kind="stable").itertuples()), _format(part)
    is_effect = "reference" in part
    x = Axis.of(
        f"{'Absolute difference' if is_effect else 'Estimate'}, with its 95% interval",
        [*part["low"], *part["high"], *part["estimate"], *[0] * is_effect],
        shares=rows[0].measure != "mean",
    )
    names = [", ".join(filter(None, [f"Cluster {r.cluster}", r.treatment])) for r in rows]
    if is_effect and part["treatment"].nunique() == 1:
        title, names = (
            f"{title}: {_arm(rows[0], treatment)}",
            [f"Cluster {r.cluster}" for r in rows],
        )
    elif is_effect:
        title = f"{title}: against {treatment} = {rows[0].reference}"
    elif part["treatment"].any():
        title = f"{title}, in all and by {treatment}"
    drawn = Plot(x, names, title)
    if is_effect:
        drawn.line([0, 0], [drawn.y.low, drawn.y.high], SOFT, 1)
    for row, y in zip(rows, drawn.rows, strict=True):
        paint, tip = (
            colour(row.cluster),
            f"{shown(row.estimate)} ({shown(row.low)} to {shown(row.high)})",
        )
        main = is_effect or not row.treatment
        drawn.line([row.low, row.high], [y, y], paint, 2.5 if main else 1.5)
        drawn.dot(row.estimate, y, paint, 5 if main else 3.5, tip)
    return [drawn]


def _survival(curves: DataFrame, outcome: str, treatment: str | None) -> Iterator[Figure]:
    """For everyone and then for each arm, on the same axes."""
    curves = curves[curves["low"].notna() & (curves["cluster"] < _DRAWN)]
    x = Axis.of(outcome, curves["time"])
    y = Axis.of("Event-free, with 95% intervals", [*curves["low"], 1], shares=True)
    for arm, part in curves.groupby("treatment"):
        drawn = Plot(x, y, f"{treatment} = {arm}" if arm else "All the arms" if treatment else "")
        clusters = list(part.groupby("cluster"))
        for j, curve in clusters:
            times = curve["time"].to_numpy().repeat(2)[1:]
            low, high, estimate = (
                curve[name].to_numpy().repeat(2)[:-1] for name in ("low", "high", "estimate")
            )
            drawn.band(times, low, high, fill=colour(j), opacity=0.18)
            # Until there are enough events, a curve has only its band.
            known = ~np.isnan(estimate)
            known[:2] &= known[:3].all()
            drawn.line(times[known], estimate[known], colour(j))
        for j, curve in clusters:
            end = curve.fillna({"estimate": (curve["low"] + curve["high"]) / 2}).iloc[-1]
            drawn.badge(*drawn.at(end["time"], end["estimate"]), j)
        _at_risk(drawn, part)
        yield drawn


def _at_risk(drawn: Plot, curves: DataFrame) -> None:
    """A row of the table counts those who enter the interval that ends at its time."""
    entering = curves.groupby(["time", "cluster"])["at_risk"].first().unstack().shift(-1)[:-1]
    chosen, free = [], 0.0
    for time in entering.index:
        if (x := drawn.at(time, 0)[0]) >= free:
            chosen.append((time, x))
            free = x + 56  # room for a number in the millions
    drawn.caption("Estimated number at risk", fill=SOFT)
    for time, x in chosen:
        drawn.write(x, drawn.height + 4, number(time), fill=SOFT)
    for j in entering.columns:
        drawn.height += 17
        drawn.badge(9, drawn.height + 4, j)
        for time, x in chosen:
            drawn.write(x, drawn.height + 4, whole(entering.at[time, j]))
    drawn.height += 14
