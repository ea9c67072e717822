import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.federation.statement import RoundedScore
from fedsim.report.statement import write_statement


def table(rows):
    rng = np.random.default_rng(0)
    dose = rng.uniform(0, 10, 12_001)
    ill = np.where(dose - 5 > rng.logistic(size=len(dose)), "yes", "no")
    return pd.DataFrame({"dose": dose, "ward": rng.choice(list("ABC"), len(dose)), "ill": ill})[
        :rows
    ]


def shared(folder, rows, *, reproducible=True, **privacy):
    """model.json, and the statement without its noised score."""
    scenario = {
        "data": {"target": "ill", "site_column": "ward", "columns": {"dose": {"bounds": [0, 10]}}},
        "privacy": {"delta": 1e-5, **privacy},
        "rounds": 2,
    }
    result = fedsim.run(scenario, data=rows, engine="local", out=folder, reproducible=reproducible)
    statement = result.statement().model_copy(update={"scores": None})
    page = write_statement(folder / "unscored.html", statement)
    return (folder / "model/model.json").read_text(), page.read_text()


@pytest.mark.parametrize("reproducible", [True, False])
def test_neighbouring_tables_share_the_same_card_and_statement(tmp_path, reproducible):
    base, blank, alone = table(12_000), table(12_000), table(12_000)
    blank.loc[7, "ill"] = None
    alone.loc[7, "ward"] = "secure unit"
    first, *others = (
        shared(tmp_path / str(number), rows, reproducible=reproducible)
        for number, rows in enumerate([base, blank, alone, table(12_001)])
    )
    assert others == [first] * 3
    assert '"epsilon": 3.0,' in first[0]


def test_an_epsilon_with_no_target_or_above_it_is_rounded_up_to_two_figures(simulate):
    privacy = simulate().privacy
    for target, achieved, stated in [(3.0, 2.41, 3.0), (None, 2.41, 2.5), (3.0, 11.02, 12.0)]:
        changed = privacy.model_copy(update={"target_epsilon": target, "epsilon": achieved})
        assert changed.guarantee().epsilon == stated


def test_a_shared_score_is_rounded_and_its_margin_covers_that():
    assert RoundedScore.of(0.8149, 0.0071) == RoundedScore(value=0.81, margin=0.02)
    assert RoundedScore.of(1234.5, 88.0) == RoundedScore(value=1200, margin=200)
