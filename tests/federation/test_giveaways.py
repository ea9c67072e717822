import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.data.population import Layout, Rows
from fedsim.federation.giveaways import giveaway_notes


def note(targets, persons=None, **columns):
    table, classified = pd.DataFrame(columns), targets.dtype.kind == "i"
    layout = Layout(
        columns=dict.fromkeys(table, "number"),
        target="y",
        task="classification" if classified else "regression",
        classes=tuple(map(str, range(targets.max() + 1))) if classified else (),
    )
    rows = Rows(table, targets, np.zeros(len(targets), int), persons)
    return "".join(giveaway_notes(rows, layout))


@pytest.mark.parametrize(("rows", "rate"), [(300, 0.5), (800, 0.06), (100_000, 0.001)])
def test_columns_that_give_a_class_away_are_named_and_honest_ones_are_not(rows, rate):
    rng = np.random.default_rng(0)
    ill, noise = (rng.random(rows) < rate).astype(int), rng.normal(size=rows)
    found = note(
        ill,
        copy=pd.Categorical(np.where(ill, "dead", "alive")),
        died_on=np.where(ill, noise, np.nan),
        bill=noise + 20 * ill,
        code=rng.integers(10, size=rows) * 2 + ill,
        strong=noise + 2 * ill,
        sparse=np.where(ill | (rng.random(rows) < 0.3), noise, 0),
        name=[f"p{row}" for row in range(rows)],
        constant=np.zeros(rows),
    )
    assert "columns 'copy', 'died_on', 'bill', 'code' can alone" in found


def test_a_function_of_an_amount_gives_it_away():
    rng = np.random.default_rng(0)
    cost = rng.lognormal(size=5000)
    found = note(cost, tax=(cost * 0.2).round(2), related=cost * rng.lognormal(0, 0.5, 5000))
    assert "column 'tax' can alone" in found


def test_repeated_people_and_a_handful_of_rows_are_no_evidence():
    rng = np.random.default_rng(0)
    persons = np.repeat(np.arange(100), 30)
    ill, height = rng.integers(2, size=100), rng.normal(size=100)
    assert note(ill[persons], persons, height=height[persons]) == ""
    assert note(np.array([0, 0, 0, 1, 1, 1]), height=np.arange(6.0)) == ""


def test_the_note_reaches_the_analyst_and_not_the_models_folder(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"age": rng.normal(size=1500), "ill": rng.integers(2, size=1500)})
    rows["treated"] = rows["ill"]
    result = fedsim.run(rows, target="ill", engine="local", out=tmp_path, overrides={"rounds": 1})
    assert any("'treated' can alone predict 'ill'" in each for each in result.notes)
    assert "can alone predict" in (tmp_path / "report.html").read_text()
    assert "can alone predict" not in (tmp_path / "model/statement.html").read_text()
