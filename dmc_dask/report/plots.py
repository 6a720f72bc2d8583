"""Figures as SVG. Each carries its own styles, so the same text serves a page and a file."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from dmc_dask.report.words import clipped, number, printable

if TYPE_CHECKING:
    import numpy as np

# Paul Tol's "muted" scheme, which is safe for colour-blind readers, and a grey.
COLOURS = (
    "#332288", "#CC6677", "#44AA99", "#DDCC77", "#88CCEE",
    "#882255", "#117733", "#999933", "#AA4499", "#777777",
)  # fmt: skip
INK, SOFT, RULE, WARM = "#1f2430", "#5c6473", "#e3e6ec", "#b8502e"
WIDTH = 460  # Text stays legible when this shrinks to a phone, or to a journal's column.
LINE = 14  # the height of a line of text
_PALE = {"#DDCC77", "#88CCEE"}
_HEIGHT, _LEFT, _RIGHT = 200, 58, 18  # of the area inside the axes, and its margins
_MAX_LEFT = 190
_MAX_LABEL = 24


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def text_width(text: str) -> float:
    """In pixels, a little over what the widest of the usual fonts takes."""
    return sum(map(_letter_width, text))


def _letter_width(letter: str) -> float:
    if letter in "mwMW%@=<>&+#~" or unicodedata.east_asian_width(letter) in "WF":
        return 12
    return 4.6 if letter in " ijlftrI.,:;'()-" else 8.8 if letter.isupper() else 7.5


def wrapped(text: str, room: float) -> list[str]:
    """Lines that end after a space or an underscore where they can."""
    lines = [""]
    for letter in printable(clipped(text)):
        if letter != " " and text_width(lines[-1] + letter) > room:
            line = lines[-1]
            end = max(line.rfind(" "), line.rfind("_")) + 1 or len(line)
            lines[-1:] = line[:end], line[end:]
        lines[-1] += letter
    return lines


class Figure:
    """A drawing. It grows downward: `height` is where the next part may start."""

    def __init__(self, title: str) -> None:
        self.title, self.height = title, 0.0
        self._parts: list[str] = []

    def add(self, tag: str, tip: str = "", **attributes: Any) -> None:
        """An attribute's underscores stand for hyphens. tip: what pointing at the shape shows."""
        inner = _element("title", _text(tip)) if tip else ""
        self._parts.append(_element(tag, inner, **attributes))

    def write(self, x: float, y: float, *lines: str, anchor: str = "middle", **style: Any) -> None:
        """y is the middle of the lines."""
        top = y + 4 - LINE * (len(lines) - 1) / 2
        spans = (_element("tspan", _text(s), x=x, y=top + i * LINE) for i, s in enumerate(lines))
        self._parts.append(_element("text", "".join(spans), text_anchor=anchor, **style))

    def caption(self, text: str, **style: Any) -> None:
        lines = wrapped(text, WIDTH * 0.87)  # Bold letters are wider.
        middle = self.height + 2 + LINE * len(lines) / 2
        self.write(1, middle, *lines, anchor="start", **style)
        self.height += LINE * len(lines) + 6

    def legend(self, keys: Iterable[tuple[str, str]]) -> None:
        """keys: each one's name and colour."""
        x, end = 0.0, self.height
        for name, paint in keys:
            lines = wrapped(name, WIDTH - 20)
            width = 24 + max(map(text_width, lines))
            if x + width > WIDTH:
                x, self.height = 0, end
            self.add("circle", cx=x + 6, cy=self.height + 9, r=5, fill=paint)
            self.write(x + 15, self.height + 2 + LINE * len(lines) / 2, *lines, anchor="start")
            x, end = x + width, max(end, self.height + LINE * len(lines) + 3)
        self.height = end

    def badge(self, x: float, y: float, cluster: int, tip: str = "", radius: float = 7) -> None:
        """A cluster's number on its colour, which also tells it apart in grey print."""
        paint = colour(cluster)
        self.add("circle", tip, cx=x, cy=y, r=radius, fill=paint, stroke="#fff")
        ink = INK if paint in _PALE else "#fff"
        self.write(x, y - 0.5, str(cluster), fill=ink, font_size=10, pointer_events="none")

    def __html__(self) -> str:
        """A whole SVG document, which Jinja also takes as markup."""
        height = math.ceil(self.height)
        return _element(
            "svg",
            "\n".join(self._parts),
            xmlns="http://www.w3.org/2000/svg",
            viewBox=f"0 0 {WIDTH} {height}",
            width=WIDTH,
            height=height,
            role="img",
            aria_label=self.title,
            font_family="Helvetica, Arial, sans-serif",
            font_size=12,
            fill=INK,
        )


def _text(value: Any) -> str:
    return escape(printable(round(value, 2) if isinstance(value, float) else value))


def _element(tag: str, inner: str, **attributes: Any) -> str:
    pairs = (f' {name.replace("_", "-")}="{_text(value)}"' for name, value in attributes.items())
    return f"<{tag}{''.join(pairs)}>{inner}</{tag}>"


@dataclass(frozen=True)
class Axis:
    """The values from `low` to `high`, and the text of each tick."""

    title: str
    low: float
    high: float
    ticks: Mapping[Any, str]

    @classmethod
    def of(
        cls, title: str, values: Iterable[float], shares: bool = False, exact: bool = False
    ) -> Axis:
        """shares: ticks are percentages. exact: no margin is left around the values."""
        known = [value for value in values if math.isfinite(value)] or [0]
        low, high = min(known), max(known)
        whole = not shares and high - low > 1 and all(value == round(value) for value in known)
        if high - low <= 1e-7 * abs(high):
            low, high = low - (abs(low) / 20 or 1), high + (abs(high) / 20 or 1)
        rough = max((high - low) / 5, whole)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        margin = 0 if exact else (high - low) / 24
        low, high = low - margin, high + margin
        steps = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
        scale, unit = (100, "%") if shares else (1, "")
        ticks = {i * step: _tick(i * step * scale, step * scale) + unit for i in steps}
        return cls(title, low, high, ticks)

    @classmethod
    def counting(cls, title: str, names: Sequence[Any], first: int = 0) -> Axis:
        """For the positions first, first + 1, ..."""
        ticks = dict(list(enumerate(map(str, names), first))[:: -(-len(names) // 8)])
        return cls(title, first - 0.3, first + len(names) - 0.7, ticks)

    def part(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def _tick(value: float, step: float) -> str:
    if value and step >= 1e4:
        return f"{value / 1e6:,.10g}M" if step >= 1e6 else f"{value / 1e3:,.10g}k"
    return f"{value:,.{max(0, -math.floor(math.log10(step) + 1e-9))}f}"


class Plot(Figure):
    """A figure with axes, drawn on in their units.

    y: an axis, or the names of rows. `rows` then has each one's position.
    """

    def __init__(self, x: Axis, y: Axis | Sequence[str], title: str = "", height: int = _HEIGHT):
        super().__init__(title or (y.title if isinstance(y, Axis) else x.title))
        if title:
            self.caption(title, font_weight="bold")
        if isinstance(y, Axis):
            self.caption(y.title, fill=SOFT)
            labels, left = {at: [text] for at, text in y.ticks.items()}, _LEFT
        else:
            names = [wrapped(name, _MAX_LEFT - 12) for name in y]
            ends = list(accumulate((LINE * len(lines) + 6 for lines in names), initial=0))
            self.rows = [(ends[i] + ends[i + 1]) / 2 for i in range(len(names))]
            labels, left, height = dict(zip(self.rows, names, strict=True)), 0, ends[-1]
            y = Axis("", height, 0, {})
        self.x, self.y, self._top = x, y, self.height + 4
        self._left = max([left, *(text_width(s) + 12 for lines in labels.values() for s in lines)])
        self._bottom = self._top + height
        for at, lines in labels.items():
            self.line([x.low, x.high], [at, at], RULE, 1)
            self.write(self._left - 8, self.at(0, at)[1], *lines, anchor="end")
        for at, text in x.ticks.items():
            self.line([at, at], [y.low, y.high], RULE, 1)
            self.write(self.at(at, 0)[0], self._bottom + 12, text)
        lines = wrapped(x.title, WIDTH - self._left)
        self.height = self._bottom + 28 + LINE * len(lines)
        self.write(
            (self._left + WIDTH) / 2, self.height - 4 - LINE * len(lines) / 2, *lines, fill=SOFT
        )

    def at(self, x: float, y: float) -> tuple[float, float]:
        return (
            self._left + (WIDTH - _RIGHT - self._left) * self.x.part(x),
            self._bottom + (self._top - self._bottom) * self.y.part(y),
        )

    def line(
        self, xs: Iterable[float], ys: Iterable[float], paint: str, width: float = 2, **style: Any
    ) -> None:
        points = self._points(xs, ys)
        self.add("polyline", points=points, fill="none", stroke=paint, stroke_width=width, **style)

    def band(self, xs: np.ndarray, lows: np.ndarray, highs: np.ndarray, **style: Any) -> None:
        self.add("polygon", points=self._points([*xs, *xs[::-1]], [*lows, *highs[::-1]]), **style)

    def dot(self, x: float, y: float, paint: str, radius: float, tip: str = "") -> None:
        x, y = self.at(x, y)
        self.add("circle", tip, cx=x, cy=y, r=radius, fill=paint, stroke="#fff")

    def _points(self, xs: Iterable[float], ys: Iterable[float]) -> str:
        places = (self.at(x, y) for x, y in zip(xs, ys, strict=True) if math.isfinite(x + y))
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in places)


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


def plot(
    series: Sequence[Series],
    x: Axis | str,
    y_title: str,
    levels: Mapping[str, float] | None = None,
) -> Plot | None:
    """Points with their spreads; None if none is finite. levels: heights to mark with a name."""
    series = [
        each._replace(points=[p for p in each.points if math.isfinite(p.x + p.y + p.spread)])
        for each in series
    ]
    if not (points := [p for each in series for p in each.points]):
        return None
    levels, ys = levels or {}, [p.y + side * p.spread for p in points for side in (-1, 1)]
    x = x if isinstance(x, Axis) else Axis.of(x, [p.x for p in points])
    drawn = Plot(x, Axis.of(y_title, [*ys, *levels.values()]))
    for i, (name, level) in enumerate(levels.items()):
        drawn.line([x.low, x.high], [level, level], SOFT, 1, stroke_dasharray="4 3")
        right, height = drawn.at(x.high, level)
        drawn.write(right, height + (9 if i else -9), name, anchor="end", fill=SOFT)
    for each in series:
        paint = colour(each.colour)
        if each.joined:
            drawn.line([p.x for p in each.points], [p.y for p in each.points], paint)
        for p in each.points:
            if p.spread:
                drawn.line([p.x, p.x], [p.y - p.spread, p.y + p.spread], paint, 1)
            tip = f"{p.label or each.name} ({number(p.x)}, {p.y:.6g})"
            radius = 5.5 if p.marked else 3.2 if each.joined else 4.5
            drawn.dot(p.x, p.y, WARM if p.marked else paint, radius, tip)
    _label(drawn, points)
    return drawn


def _label(drawn: Plot, points: Sequence[Point]) -> None:
    """Write the labels that fit without covering another; marked points come first."""
    placed: list[tuple[float, float, float]] = []
    for point in sorted((p for p in points if p.label), key=lambda p: not p.marked)[:30]:
        text = clipped(point.label, _MAX_LABEL)
        (x, y), half = drawn.at(point.x, point.y), text_width(text) / 2
        x = min(max(x, _LEFT + half), WIDTH - half)
        for place in [y + 13] if drawn.y.part(point.y) > 0.9 else [y - 13, y + 13]:
            if all(abs(x - a) > half + other or abs(place - b) > LINE for a, b, other in placed):
                placed.append((x, place, half))
                drawn.write(x, place, text)
                break


def convergence(history: Sequence[float], step: str = "Iteration") -> Plot | None:
    points = [Point(i, value) for i, value in enumerate(history, 1)]
    if not points:
        return None
    steps = Axis.counting(step, range(1, len(points) + 1), 1)
    return plot([Series(points)], steps, "Mean log-likelihood")
