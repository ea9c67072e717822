import io
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.report.charts.svg import chart_html
from fedsim.report.page import BarChart, Heatmap, Images, LineChart, Mark, Series, Text, figures_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def every_chart(name):
    series = [Series(name, [1, 2], [1, 2], [0, 1], [2, 3]), Series("b", [1, 2], [2, 1])]
    return [
        LineChart(name, name, name, series, marks=[Mark(2, 1, name)], x_ticks={1: name}),
        BarChart(name, [name, "b"], {name: [1, 2], "other": [2, 1]}, name),
        Heatmap(name, [name], [name, "b"], [[1, 2]]),
        Images(name, {name: np.eye(3), "colour": np.ones((2, 5, 3))}),
    ]


def coordinates(svg):
    drawn = re.sub("<defs>.*?</defs>", "", svg, flags=re.DOTALL)
    places = " ".join(re.findall(r' (?:d|x|y)="([^"]*)"', drawn))
    assert not re.search("nan|inf", places)
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", places)]


def ticks(axis):
    low, high = axis.get_view_interval()
    return [
        each.get_text() for each in axis.get_ticklabels() if low <= each.get_position()[0] <= high
    ]


@given(
    st.lists(st.floats(), max_size=8),
    st.booleans(),
    st.sampled_from(["line", "points", "dashed", "steps"]),
)
def test_any_floats_are_drawn_inside_the_picture(values, log, style):
    backwards = values[::-1]
    charts = [
        LineChart("", "x", "y", [Series("a", values, backwards, values, values, style)], log, log),
        BarChart("", values, {"a": backwards}, low={"a": values}, log=log, baseline=1),
        BarChart("", values, {"a": backwards}, log=log, style="dots"),
        Heatmap("", ["row"], values, [values]),
    ]
    for chart in charts:
        assert all(-10 <= number <= 500 for number in coordinates(chart_html(chart, 486)))


@given(st.lists(st.floats(-1e15, 1e15), min_size=1, max_size=5), st.booleans())
def test_an_axis_holds_its_values_under_a_few_distinct_labels(values, log):
    (axes,) = LineChart("", "", "", [Series("a", values, [0] * len(values))], log).figure().axes
    low, high = axes.get_xlim()
    assert all(low <= value <= high for value in values if not log or value > 1e-100)
    assert 2 <= len(set(ticks(axes.xaxis))) == len(ticks(axes.xaxis)) <= 10


@pytest.mark.parametrize(
    ("x", "log", "expected"),
    [
        ([1, 2, 3], False, ["1", "2", "3"]),
        ([0, 60_000], False, ["0", "10k", "20k", "30k", "40k", "50k", "60k"]),
        ([1e-4, 1], True, ["1e-4", "0.001", "0.01", "0.1", "1"]),
    ],
)
def test_ticks_are_round_numbers_written_in_full(x, log, expected):
    (axes,) = LineChart("", "", "", [Series("a", x, x)], log).figure().axes
    assert ticks(axes.xaxis) == expected


@pytest.mark.parametrize("style", ["line", "points"])
def test_a_hundred_thousand_points_stay_small_and_keep_a_spike(style):
    heights = np.random.default_rng(0).normal(size=100_000)
    heights[54_321] = 100
    series = Series("a", np.arange(100_000), heights, heights - 1, heights + 1, style)
    chart = LineChart("", "x", "y", [series])
    assert len(chart_html(chart, 760)) < 200_000
    assert max(chart.figure().axes[0].lines[-1].get_ydata()) == 100


def test_what_is_left_out_is_said():
    many = range(100_000)
    assert "The first 600 of 100,000 labels" in chart_html(BarChart("", many, {"a": many}), 760)
    chart = LineChart("", "", "", [Series("a", [0, 1, math.inf], [1, 2, 3])], log_x=True)
    assert "left out: 2." in chart_html(chart, 760)
    assert "left out: 2." in chart.figure().get_suptitle()


def test_a_gap_breaks_the_line_and_a_lone_point_is_marked():
    series = Series("a", range(7), [1, 2, np.nan, 4, 5, np.nan, 7], style="dashed")
    svg = chart_html(LineChart("", "", "", [series]), 760)
    assert re.search(r'd="([^"]*)"[^>]*dasharray', svg)[1].count("L") == 2
    assert len(re.findall("<use [^>]*#0072b2", svg)) == 1


@pytest.mark.parametrize("name", ["$5 to $9", r"$\frac{$", "_private", "病院"])
def test_a_name_is_drawn_as_it_is_written(name):
    lines, bars, heatmap, _ = (chart_html(chart, 760) for chart in every_chart(name))
    assert [each.count(f">{name}</text>") for each in (lines, bars, heatmap)] == [5, 3, 2]
    assert f"<title>{name}</title><desc>" in lines
    if name.isascii():
        for chart in every_chart(name):
            chart.figure().savefig(io.BytesIO(), format="png", dpi=20)


def test_a_pointer_is_told_a_bar_s_value():
    assert "<title>north · AUC: 0.812</title>" in chart_html(
        BarChart("", ["north"], {"AUC": [0.8123]}), 486
    )


def test_threads_draw_the_same_bytes_and_leave_matplotlib_s_settings_alone():
    charts = every_chart("a")
    before = dict(dict.items(matplotlib.rcParams))
    alone = [chart_html(chart, 486) for chart in charts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(chart_html, charts * 2, [486] * 8)) == alone * 2
    assert dict(dict.items(matplotlib.rcParams)) == before


def test_a_page_needs_no_latex_whatever_the_user_has_set():
    chart = every_chart("a")[0]
    usual = chart_html(chart, 486)
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "k", "text.color": "w"}):
        assert chart_html(chart, 486) == usual


def test_matplotlib_is_imported_only_to_draw_and_pyplot_never():
    script = """import sys
from fedsim.report.page import BarChart
assert "matplotlib" not in sys.modules
assert BarChart("", ["a"], {"b": [1]}).figure()._repr_png_().startswith(b"\\x89PNG")
assert "matplotlib.pyplot" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_figures_are_named_by_title_and_hold_the_values():
    figures = figures_of([Text("words"), *every_chart("a")])
    assert list(figures) == ["a", "a (2)", "a (3)", "a (4)"]
    assert figures["a"].axes[0].lines[1].get_xydata().tolist() == [[1, 2], [2, 1]]
    assert figures["a (3)"].axes[0].collections[0].get_array().tolist() == [[1, 2]]
