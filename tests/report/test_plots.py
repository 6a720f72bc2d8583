import math

import numpy as np
import pytest

from dmc_dask.report.plots import Axis, Point, Series, plot


@pytest.mark.parametrize(
    "values",
    [[0, 0], [1, 2], [-51.82, -51.8], [82000.1, 82000.1], [3e-7, 9e-7], [0, 4e9], [-1e6, -999998]],
)
def test_ticks_are_distinct_and_say_where_they_are(values):
    axis = Axis.of("", values, 0, 100)
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 7
    for value, text in axis.ticks.items():
        read = float(text.replace(",", "").replace("k", "e3").replace("M", "e6"))
        assert read == pytest.approx(value, rel=1e-9) and 0 <= axis.at(value) <= 100
    assert all(0 < axis.at(value) < 100 for value in values)


def test_points_that_are_not_finite_are_left_out():
    points = [Point(0, math.inf), Point(1, math.nan)]
    assert plot([Series(points)], "", "") is None
    assert plot([Series([*points, Point(2, 3)])], "", "").series[0].points == [Point(2, 3)]


def test_in_a_crowd_the_marked_point_keeps_its_label():
    crowd = [Point(x, y, label="usual") for x, y in np.random.default_rng(0).random((99, 2))]
    points = [*crowd, Point(0.5, 0.5, label="odd", marked=True), Point(99, 99)]
    assert [label.text for label in plot([Series(points)], "", "").labels] == ["odd", "usual"]
