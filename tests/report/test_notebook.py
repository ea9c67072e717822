"""What a call returns prints in a few lines, and a result is at home in any notebook."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim import dp
from fedsim.data.loading import load_population
from fedsim.data.settings import DataSettings
from fedsim.plan.files import load_scenario
from fedsim.reprs import shown, summary
from fedsim.workflows.run import assemble

MARKUP = "<b>$x$</b><img src=x>\x1b[2J"
TELLING = 7654.321
QUICK = {"name": MARKUP, "rounds": 2, "report.pages": False}


def rows():
    table = pd.DataFrame({"dose": np.arange(400.0) % 20, "ward": [MARKUP, "b"] * 200})
    return table.assign(ill=table["dose"] > 8, telling=[TELLING, *np.linspace(0, 1, 399)])


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder, records = tmp_path_factory.mktemp("found"), []
    given = {"target": "ill", "site_column": "ward", "overrides": QUICK, "engine": "local"}
    result = fedsim.run(rows(), **given, callback=records.append, out=folder / "run")
    analyses = [{"name": f"mean {n}", "kind": "mean", "column": "dose"} for n in range(6)]
    study = {"analysis": analyses, "data": {"columns": {"dose": {"bounds": [0, 20]}}}}
    settings = {"name": MARKUP, "report.pages": False}
    methods = {MARKUP: {}, "plain": {"privacy.epsilon": np.inf}}
    return {
        "result": result,
        "record": records[0],
        "tables": fedsim.run(
            study, data=rows(), overrides=settings, engine="local", out=folder / "a"
        ),
        "sweep": fedsim.sweep(
            rows(), **given, vary={"way": methods}, seeds=1, out=folder / "sweep"
        ),
        "check": fedsim.check(rows(), **given, expect={"auc": {"min": 2}}),
    }


def enlarged(result):
    privacy = result.privacy.model_copy(update={"sites": result.privacy.sites * 5000})
    changes = {"rounds": result.rounds * 5000, "privacy": privacy, "notes": (MARKUP * 99,) * 99}
    return result.model_copy(update=changes)


def test_what_is_returned_prints_in_a_few_plain_lines_with_no_row(found):
    result = enlarged(found["result"])
    items = [([TELLING], 1)] * 3
    values = [
        *found.values(),
        *(result, result.privacy, result.privacy.sites[0], result.noised_score, result.statement()),
        *(result.held_out, result.model, result.model.card, result.model.encoder),
        found["record"].model_copy(update={"dropped_sites": ("north",) * 5000}),
        fedsim.personalise(result.model, rows()[:50]),
        load_scenario("hospitals"),
        assemble({"north": items}, model="a:b")[0],
        load_population(DataSettings(target="ill"), None, seed=0, supplied=rows()),
        dp.Budget(epsilon=1),
        dp.count(rows(), epsilon=1),
    ]
    for value in values:
        text = repr(value)
        assert str(value) == text and len(text) < 650 and text.count("\n") < 6, text
        assert not any(each in text for each in ("\x1b", "7654", " at 0x")), text


def test_the_text_gives_the_guarantee_and_marks_what_it_leaves_out(found):
    result, text = found["result"], repr(found["result"])
    assert "delta 1e-05 per record" in text and "2 of 2 rounds at 2 sites" in text
    assert f"(exact, for the analyst only): auc {result.metrics['auc']:.3f}" in text
    assert "epsilon 3, delta 1e-05" in repr(result.model)
    assert "NOT PRIVATE" in repr(fedsim.personalise(result.model, rows()[:50]))
    assert "NOT PRIVATE: 1 run without DP" in repr(found["sweep"])
    assert "FAILED" in repr(found["check"]) and "expected at least 2" in repr(found["check"])
    assert repr(fedsim.load_result(result.folder)) == text


def test_keys_arrays_and_long_lists_are_shown_by_size():
    assert shown((b"secret", np.zeros((3, 2)), [*range(99)])) == (
        "(<bytes of 6>, <ndarray of 3 by 2>, <list of 99>)"
    )
    assert summary("Many", *"abcdefghijklmnop").endswith("g\n  and 9 more>")


def test_a_view_says_plainly_what_is_not_private(found):
    result = found["result"]
    assert (
        "exact: not private" in result._repr_html_() and "Not private." not in result._repr_html_()
    )
    changes = {"private": False, "not_private_because": "Its noise follows from the seed."}
    for each in (result, found["tables"]):
        seeded = each.model_copy(update={"privacy": each.privacy.model_copy(update=changes)})
        assert "Not private." in seeded._repr_html_() and "NOT PRIVATE" in repr(seeded)
        assert "guarantee covers" not in seeded._repr_html_()


def test_a_view_stays_small_however_much_there_is(found):
    sweep = found["sweep"]
    runs = pd.concat(sweep.runs.assign(way=f"way {n}", run=str(n)) for n in range(300))
    many = replace(sweep, runs=runs.reset_index(drop=True))
    for each in (enlarged(found["result"]), found["tables"], many):
        assert len(each._repr_html_()) < 9000
    assert "The first 8 of 300 settings" in many._repr_html_()
    assert "The first 4 of 6 tables" in found["tables"]._repr_html_()


_STYLES = """() => [...document.querySelectorAll("body, #host, #host *")].map(each => {
  const style = getComputedStyle(each);
  return [...style].filter(name => each.id || each.className || !/size|height|origin/.test(name))
    .map(name => style.getPropertyValue(name)).join();
})"""
_HOST = """<div id="host"><p class="note kind">a</p><aside class="warning">b</aside>
<dl class="figures facts"><dt>c</dt><dd>d</dd></dl>
<div class="table"><table><tr><td class="number">1</td></tr></table></div></div>"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ink", "paper"), [("rgb(0, 0, 0)", "#fff"), ("rgb(238, 238, 238)", "#111")]
)
def test_a_browser_shows_text_as_text_in_the_notebooks_colours(found, browser, ink, paper):
    page = browser.new_page(viewport={"width": 700, "height": 800}, offline=True)
    host = f'<!doctype html><body style="color: {ink}; background: {paper}">{_HOST}'
    page.set_content(host)
    before = page.evaluate(_STYLES)
    page.set_content(host + "".join(found[n]._repr_html_() for n in ("result", "tables", "sweep")))
    assert page.evaluate(_STYLES) == before
    assert page.locator("script, img, b").count() == 0
    assert all("<b>$x$</b>" in each for each in page.locator(".fedsim-view").all_inner_texts())
    colours = "all => all.map(each => getComputedStyle(each).color)"
    assert set(page.locator(".fedsim-view *").evaluate_all(colours)) == {ink}
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.close()
