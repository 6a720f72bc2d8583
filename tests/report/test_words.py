import numpy as np
import pandas as pd
import pytest

from dmc_dask import Mixed
from dmc_dask.cli.display import progress_bars
from dmc_dask.cli.results import show_run
from dmc_dask.report.words import clipped, digits_for, percent
from tests.report.pages import as_run, fit, report_of


@pytest.mark.parametrize(
    "values, expected",
    [
        ([7.38, 7.42], ["7.380", "7.420"]),
        ([7.396, 7.404], ["7.3960", "7.4040"]),
        ([2003.2, 2003.9], ["2,003.20", "2,003.90"]),
        ([1243.4, -2313.1], ["1,243", "-2,313"]),
        ([-1e-9, 5], ["0.00", "5.00"]),
        ([3e-9, 4e-9], ["3.00e-09", "4.00e-09"]),
        ([0, np.nan], ["0.00", "\N{EN DASH}"]),
    ],
)
def test_values_side_by_side_have_digits_enough_to_differ(values, expected):
    assert list(map(digits_for(values), values)) == expected


def test_a_difference_is_shown_to_a_tenth_at_any_scale():
    rng = np.random.default_rng(0)
    for first in rng.normal(size=500) * 10.0 ** rng.integers(-15, 15, 500):
        pair = [first, first * (1 + 10 ** rng.uniform(-9, 1))]
        low, high = (float(digits_for(pair)(value).replace(",", "")) for value in pair)
        assert high - low == pytest.approx(pair[1] - pair[0], rel=0.1, abs=0)


def test_only_none_is_0_and_only_all_is_100_percent():
    shown = list(map(percent, [0, 1e-7, 0.012, 0.5, 0.997, 1 - 1e-7, 1]))
    assert shown == ["0%", "<0.1%", "1.2%", "50%", "99.7%", ">99.9%", "100%"]


def test_a_name_that_is_too_long_keeps_both_its_ends():
    text = clipped("a" + "x" * 9999 + " = yes")
    assert len(text) == 300 and text.startswith("ax") and text.endswith("x = yes")


def test_traits_read_right_on_the_page_and_in_the_terminal(tmp_path, capsys):
    rng, long = np.random.default_rng(0), "q" * 80
    sick = rng.random(1200) < 0.5
    frame = pd.DataFrame(
        {
            "ST depression (0 = none)": 0.2 + 0.5 * sick + rng.normal(0, 0.03, 1200),
            "pH": 7.397 + 0.006 * sick + rng.normal(0, 0.0004, 1200),
            long: np.where(sick, "yes", "no"),
        }
    )
    fitted = fit({"a": frame[:600], "b": frame[600:]}, 2, family=Mixed(categorical=[long]))
    show_run(as_run(fitted))
    for text in capsys.readouterr().out, report_of(fitted, tmp_path).text:
        text = "".join(text.split()).replace("↑", "").replace("↓", "")
        assert f"{long}=yes" in text and f"{long}=no" in text
        assert "(0=none)0." in text and "pH7.39" in text and "pH7.40" in text


def test_rounds_share_one_line_of_a_log(capsys):
    with progress_bars() as listen:
        for stage in "Round 1", "Round 2", "Labelling":
            listen(stage, 0, 3)
    assert capsys.readouterr().err.split("\n")[:2] == ["Round 1 ...", "Labelling ..."]
