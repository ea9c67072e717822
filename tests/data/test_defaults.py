import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedsim
from fedsim.plan.defaults import StudyFacts, recommend


def facts(**given):
    usual = {
        "rows": 4000,
        "sites": 5,
        "cohort": 5,
        "features": 15,
        "outputs": 2,
        "model": "linear",
        "epsilon": 3.0,
        "unit": "record",
        "noise": "local",
        "noise_factor": 5**0.5,
        "one_step_a_round": False,
        "masked": True,
        "undeclared": given.get("features", 10),
    }
    return StudyFacts(**usual | given)


def distance(recipe):
    return recipe.rounds * recipe.local_steps * recipe.learning_rate * recipe.clip_norm


@settings(max_examples=200)
@given(
    rows=st.integers(5, 10**8),
    features=st.integers(1, 10**5),
    outputs=st.sampled_from([1, 2, 1000]),
    model=st.sampled_from(["linear", "mlp", "cnn", "factory"]),
    epsilon=st.sampled_from([0.001, 1, 1000, math.inf]),
    unit=st.sampled_from(["record", "site"]),
    one_step_a_round=st.booleans(),
    fixed_noise=st.booleans(),
)
def test_every_recipe_can_be_run(**given):
    recipe = recommend(facts(**given))
    assert 0 < recipe.sampling_rate <= 1
    assert 1 <= recipe.rounds * recipe.local_steps <= 1000
    assert 0 < recipe.learning_rate * recipe.clip_norm < math.inf
    assert 0 < recipe.preprocessing_share < 0.5


def test_more_noise_stops_training_sooner_and_leaves_more_to_the_scales():
    noisy, clear = recommend(facts(epsilon=0.5)), recommend(facts(epsilon=8))
    assert distance(noisy) < distance(clear) / 5
    assert noisy.preprocessing_share > clear.preprocessing_share


@pytest.mark.parametrize("fixed", [{"rounds": 500}, {"local_steps": 40}, {"clip_norm": 8.0}])
def test_the_rate_suits_what_the_scenario_fixes(fixed):
    assert distance(recommend(facts(**fixed))) == pytest.approx(distance(recommend(facts())), 0.1)


def test_ten_times_the_rows_do_not_lengthen_a_large_run():
    large, larger = (recommend(facts(rows=rows)) for rows in (10**7, 10**8))
    assert larger.sampling_rate * 10 == pytest.approx(large.sampling_rate, 0.1)


def test_an_untidy_table_of_1500_rows_comes_near_the_best_possible(tmp_path):
    rng = np.random.default_rng(0)
    causes = rng.standard_normal((4, 1500))
    table = pd.DataFrame(
        {
            "id": [f"P{row}" for row in range(1500)],
            "temperature": (37 + 0.7 * causes[0]).round(1),
            "income": np.exp(10 + 1.2 * causes[1]).round(),
            "year": (2012 + 5 * causes[2]).round(),
            "ward": np.array(list("ABCD"))[np.digitize(causes[3], [-1, 0, 1])],
            "ill": causes.sum(axis=0) + rng.logistic(size=1500) > 1,
        }
    )
    result = fedsim.run(table, target="ill", engine="local", out=tmp_path / "r", reproducible=True)
    assert result.metrics["auc"] > 0.82  # the causes themselves give 0.87
