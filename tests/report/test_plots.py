import math
from xml.etree import ElementTree

import numpy as np
import pytest

from dmc_dask.report.plots import Axis, Plot, Point, Series, plot, text_width, wrapped
from tests.browser import NAMES


def elements(figure, tag):
    return ElementTree.fromstring(figure.__html__()).findall(f".//{{*}}{tag}")


@pytest.mark.parametrize(
    "values",
    [[0, 0], [1, 2], [-51.82, -51.8], [82000.1, 82000.1], [3e-7, 9e-7], [0, 4e9], [-1e6, -999998]],
)
def test_ticks_are_distinct_and_say_where_they_are(values):
    axis = Axis.of("", values)
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 7
    for value, text in axis.ticks.items():
        read = float(text.replace(",", "").replace("k", "e3").replace("M", "e6"))
        assert read == pytest.approx(value, rel=1e-9) and 0 <= axis.part(value) <= 1
    assert all(0 < axis.part(value) < 1 for value in values)


def test_points_that_are_not_finite_are_left_out():
    points = [Point(0, math.inf), Point(1, math.nan)]
    assert plot([Series(points)], "", "") is None
    drawn = plot([Series([*points, Point(2, 3)])], "", "")
    assert [tip.text for tip in elements(drawn, "title")] == [" (2, 3)"]


def test_in_a_crowd_the_marked_point_keeps_its_label():
    crowd = [Point(x, y, label="usual") for x, y in np.random.default_rng(0).random((99, 2))]
    points = [*crowd, Point(0.5, 0.5, label="odd", marked=True), Point(99, 99)]
    words = [line.text for line in elements(plot([Series(points)], "", ""), "tspan")]
    assert [word for word in words if word in ("odd", "usual")] == ["odd", "usual"]


def test_names_stay_text_in_a_figure():
    names = [*NAMES, "bell\a", "\ufffe"]
    drawn = Plot(Axis.of(NAMES[1], [0, 1]), names, title='"' + NAMES[0])
    drawn.badge(0, 0, 0, tip=NAMES[1])
    texts = ["".join(text.itertext()) for text in elements(drawn, "text")]
    assert {*NAMES, r"bell\x07"} <= set(texts)
    assert not elements(drawn, "script") + elements(drawn, "img") + elements(drawn, "b")


@pytest.mark.parametrize("text", ["W" * 80, "a_long_name " * 9, "血圧" * 30, "a " + "b" * 90, ""])
def test_wrapping_keeps_every_letter_within_the_room(text):
    lines = wrapped(text, 170)
    assert "".join(lines) == text and all(text_width(line.rstrip()) <= 170 for line in lines)
