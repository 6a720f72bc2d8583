"""The report of a simulation: what the sites would gain over working alone, and give up."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from dmc_dask.report.plots import Axis, Plot, Point, Series, plot
from dmc_dask.report.render import render

_COLOURS = {
    "worst local": 3, "average local": 7, "best local": 6, "mean model": 4, "global": 0, "pooled": 1
}  # fmt: skip
_NEGLIGIBLE = 0.01  # in nats per record, or in NMI


class Cell(NamedTuple):
    mean: float
    sd: float


class Case(NamedTuple):
    """The results at one value of the swept setting, by measure and model."""

    value: Any
    cells: dict[str, dict[str, Cell]]

    def mean(self, measure: str, model: str) -> float:
        return self.cells[measure][model].mean

    def loses(self, measure: str, to: str = "average local") -> bool:
        return self.mean(measure, "global") < self.mean(measure, to) - _NEGLIGIBLE

    def recovered(self, measure: str) -> float | None:
        """The global model's part of what pooling gains over the average site; None if nothing."""
        alone = self.mean(measure, "average local")
        gap = self.mean(measure, "pooled") - alone
        return (self.mean(measure, "global") - alone) / gap if gap > _NEGLIGIBLE else None


def simulation_report(summary: Mapping[str, Any]) -> str:
    cases = _cases(summary)
    whole = [name for name in summary["measures"] if all(_compares(c, name) for c in cases)]
    quality = next(name for name in ("log_likelihood", "nmi", "nmi_pooled") if name in whole)
    ranked = sorted(cases, key=lambda c: c.mean(quality, "global") - c.mean(quality, "pooled"))
    return render(
        "simulation.html",
        simulation=summary,
        cases=cases,
        best=ranked[-1],
        worst=ranked[0],
        quality=quality,
        whole=whole,
        colours=_COLOURS,
        sweeps={name: _sweep(summary, cases, name) for name in summary["measures"]},
        trade_off=_trade_off(summary, cases, quality),
    )


def _cases(summary: Mapping[str, Any]) -> list[Case]:
    sweep = summary["sweep"]
    cases = {value: Case(value, {}) for value in (sweep["values"] if sweep else [None])}
    for row in summary["results"]:
        # The first trial also loads the kernels.
        mean, sd = (row["median"], 0) if row["measure"] == "seconds" else (row["mean"], row["sd"])
        if mean is not None:
            cells = cases[row[sweep["name"]] if sweep else None].cells
            cells.setdefault(row["measure"], {})[row["model"]] = Cell(mean, sd or 0)
    return list(cases.values())


def _compares(case: Case, measure: str) -> bool:
    return {"average local", "global", "pooled"} <= case.cells.get(measure, {}).keys()


def _sweep(summary: Mapping[str, Any], cases: list[Case], measure: str) -> Plot | None:
    if not summary["sweep"]:
        return None
    series = [
        Series([Point(i, *_cell(c, measure, model)) for i, c in enumerate(cases)], model, colour)
        for model, colour in _COLOURS.items()
    ]
    values = Axis.counting(summary["sweep"]["name"], [case.value for case in cases])
    return plot(series, values, summary["measures"][measure]["title"])


def _trade_off(summary: Mapping[str, Any], cases: list[Case], quality: str) -> Plot | None:
    points = [
        Point(
            _cell(case, "log_privacy", "global").mean,
            *case.cells[quality]["global"],
            label=str(case.value) if summary["sweep"] else "global",
        )
        for case in cases
    ]
    levels = {
        model: cases[0].mean(quality, model)
        for model in ("pooled", "average local")
        if len({round(case.mean(quality, model), 9) for case in cases}) == 1
    }
    title = summary["measures"][quality]["title"]
    return plot([Series(points, joined=False)], "Log-privacy, bits", title, levels=levels)


def _cell(case: Case, measure: str, model: str) -> Cell:
    return case.cells.get(measure, {}).get(model, Cell(math.nan, 0))
