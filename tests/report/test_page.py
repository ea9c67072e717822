import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.report.page import (
    BarChart,
    Facts,
    Figures,
    Heading,
    Heatmap,
    Images,
    LineChart,
    Mark,
    Notice,
    Series,
    Table,
    Text,
    show,
    write_page,
)
from fedsim.report.wording import bound

MARKUP = "\"'></text></svg><b>{0}&amp;</b><script>document.title=1</script>"


def every_block(name):
    return [
        Heading(name),
        Text(name),
        Notice(name, name),
        Facts({name: name}),
        Figures({name: (name, name)}),
        Table([name], [[name]], name, note=name),
        LineChart(
            name,
            name,
            name,
            [Series(name, [1, 2], [1, 2])] * 2,
            marks=[Mark(2, 1, name)],
            note=name,
        ),
        BarChart(name, [name, "b"], {name: [1, 2], "other": [2, 1]}, name),
        Heatmap(name, [name], [name, "b"], [[1, 2]]),
        Images(name, {name: np.eye(3), "colour": np.ones((2, 5, 3))}),
    ]


def test_markup_stays_text_in_every_block(tmp_path, open_page):
    path = write_page(tmp_path / "a.html", title=MARKUP, lead=MARKUP, blocks=every_block(MARKUP))
    page = open_page(path)
    assert page.title() == MARKUP
    for selector in ("h1", "h2", "td", "th", "figcaption", "dt", "strong"):
        assert page.locator(selector).first.inner_text() == MARKUP
    assert page.locator("svg > title").all_text_contents() == [MARKUP] * 3
    assert MARKUP[:20] in "".join(page.locator("svg > text").all_text_contents())
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [3, 5]


def test_long_names_fit_a_desktop_and_a_phone(tmp_path, open_page):
    name = "hospital_" * 300 + "\ud800"
    path = write_page(tmp_path / "a.html", title=name, blocks=every_block(name))
    open_page(path).set_viewport_size({"width": 380, "height": 800})
    assert open_page(path).locator("svg.chart").count() == 3


def test_rows_that_are_left_out_are_counted():
    assert "The first 1,000 of 100,000 rows" in Table(["n"], [[n] for n in range(100_000)]).html()


def test_mismatched_lengths_are_refused():
    with pytest.raises(ValueError, match="one length"):
        Series("a", [1, 2], [1])
    with pytest.raises(ValueError, match="each label"):
        BarChart("", ["a"], {"b": [1, 2]})
    with pytest.raises(ValueError, match="each row and column"):
        Heatmap("", ["a"], ["b", "c"], [[1], [2]])


def test_numbers_are_rounded_for_reading():
    values = [0.87654, np.float32(12.34), np.int64(12345), 1e-5, math.nan, math.inf, None, True]
    dash = "\N{EN DASH}"
    assert list(map(show, values)) == ["0.877", "12.3", "12,345", "1e-5", dash, "∞", dash, "yes"]


@given(st.floats(1e-12, 1e12))
def test_a_bound_is_never_rounded_down(value):
    assert value * (1 - 1e-11) <= float(bound(value).replace(",", "")) <= 1.01 * value


def test_a_round_bound_is_left_alone():
    assert list(map(bound, [3.0, 0.1 + 0.2, 2.9901, 1e-5, 100.0])) == [
        "3",
        "0.3",
        "3",
        "1e-5",
        "100",
    ]
