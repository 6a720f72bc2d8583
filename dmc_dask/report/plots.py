"""The geometry of line and scatter plots, which the `plot` macro draws as SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dmc_dask.report.render import clipped

_WIDTH, _HEIGHT = 460, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 18, 26, 42
_LETTER, _LINE = 6.4, 13  # the room that a label takes, in pixels
_MAX_LABEL = 24


class Point(NamedTuple):
    x: float
    y: float
    spread: float = 0.0
    label: str = ""
    marked: bool = False


class Series(NamedTuple):
    points: Sequence[Point]
    name: str = ""
    colour: int = 0
    joined: bool = True


class Label(NamedTuple):
    x: float
    y: float
    text: str


@dataclass(frozen=True)
class Axis:
    """Maps values from `low` to `high` onto the pixels from `start` to `end`."""

    title: str
    low: float
    high: float
    start: float
    end: float
    ticks: Mapping[Any, str]

    @classmethod
    def of(cls, title: str, values: Sequence[float], start: float, end: float) -> Axis:
        low, high = min(values), max(values)
        whole = all(value == round(value) for value in values)
        if high - low <= 1e-7 * abs(high):
            low, high = low - (abs(low) / 20 or 1), high + (abs(high) / 20 or 1)
        rough = max((high - low) / 5, whole)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        margin = (high - low) / 16
        low, high = low - margin, high + margin
        steps = range(math.ceil(low / step), math.floor(high / step) + 1)
        ticks = {i * step: _tick(i * step, step) for i in steps}
        return cls(title, low, high, start, end, ticks)

    @classmethod
    def named(cls, title: str, names: Sequence[str], start: float, end: float) -> Axis:
        """For the positions 0, 1, ..."""
        ticks = dict(list(enumerate(names))[:: -(-len(names) // 8)])
        return cls(title, -0.3, len(names) - 0.7, start, end, ticks)

    def at(self, value: float) -> float:
        low, high = self.low, self.high
        return round(self.start + (self.end - self.start) * (value - low) / (high - low), 1)


@dataclass(frozen=True)
class Plot:
    series: Sequence[Series]
    x: Axis
    y: Axis
    levels: Mapping[str, float]
    width: int = _WIDTH
    height: int = _HEIGHT

    @property
    def labels(self) -> list[Label]:
        """Those that fit without covering another; marked points come first."""
        points = [p for series in self.series for p in series.points if p.label]
        placed: list[Label] = []
        for point in sorted(points, key=lambda p: not p.marked)[:30]:
            text = clipped(point.label, _MAX_LABEL)
            half = _half_width(text)
            x = min(max(self.x.at(point.x), self.x.start + half), self.width - half)
            for y in self.y.at(point.y) - 9, self.y.at(point.y) + 17:
                if all(
                    abs(x - other.x) > half + _half_width(other.text) or abs(y - other.y) > _LINE
                    for other in placed
                ):
                    placed.append(Label(x, y, text))
                    break
        return placed


def plot(
    series: Sequence[Series],
    x_title: str,
    y_title: str,
    x_names: Sequence[str] = (),
    levels: Mapping[str, float] | None = None,
) -> Plot | None:
    """None if no point is finite. levels: heights to mark with a named line."""
    series = [
        each._replace(points=points)
        for each in series
        if (points := [p for p in each.points if math.isfinite(p.x + p.y + p.spread)])
    ]
    if not series:
        return None
    xs = [p.x for each in series for p in each.points]
    ys = [p.y + side * p.spread for each in series for p in each.points for side in (-1, 1)]
    levels, across = levels or {}, (_LEFT, _WIDTH - _RIGHT)
    x = Axis.named(x_title, x_names, *across) if x_names else Axis.of(x_title, xs, *across)
    y = Axis.of(y_title, [*ys, *levels.values()], _HEIGHT - _BOTTOM, _TOP)
    return Plot(series, x, y, levels)


def convergence(history: Sequence[float]) -> Plot | None:
    points = [Point(i, value) for i, value in enumerate(history, 1)]
    return plot([Series(points)], "Iteration", "Mean log-likelihood")


def _tick(value: float, step: float) -> str:
    if value and step >= 1e4:
        return f"{value / 1e6:,.10g}M" if step >= 1e6 else f"{value / 1e3:,.10g}k"
    return f"{value:,.{max(0, -math.floor(math.log10(step)))}f}"


def _half_width(text: str) -> float:
    return len(text) * _LETTER / 2
