import contextlib
import math
import tomllib

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.errors import InputError
from fedsim.plan.files import load_scenario, parse_overrides, plain_values
from fedsim.plan.scenario import Scenario


def test_overrides_are_toml_or_plain_text():
    overrides = parse_overrides(
        ["privacy.epsilon=inf", "model.hidden=[8, 4]", "strategy.name=fedprox", "rounds="]
    )
    scenario = load_scenario("silos", overrides)
    assert (scenario.privacy.epsilon, scenario.model.hidden) == (math.inf, (8, 4))
    assert (scenario.strategy.name, scenario.rounds) == ("fedprox", None)


def test_an_override_replaces_the_key_that_says_the_same():
    scenario = load_scenario("silos", {"training.sampling_rate": 0.5, "privacy.epsilon": 1})
    assert (scenario.training.batch_size, scenario.privacy.noise_multiplier) == (None, None)


def test_a_quoted_key_may_hold_dots():
    scenario = load_scenario({}, parse_overrides(['data.columns."a.b".bounds=[0, 1]']))
    assert scenario.data.columns["a.b"].bounds == (0, 1)


def test_paths_are_relative_to_the_scenario_and_overrides_to_the_current_folder(
    tmp_path, monkeypatch
):
    (tmp_path / "study").mkdir()
    (tmp_path / "study" / "a.toml").write_text('[data]\nfiles = ["north.csv"]')
    monkeypatch.chdir(tmp_path)
    assert load_scenario("study/a.toml").data.files == (tmp_path / "study" / "north.csv",)
    overridden = load_scenario("study/a.toml", {"data.files": ["south.csv"]})
    assert overridden.data.files == (tmp_path / "south.csv",)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("privacy.epsilom=1", "privacy.epsilom: unknown key. Did you mean 'epsilon'"),
        ("trainig.batch_size=1", "Did you mean 'training'"),
        ("privacy.epsilon=nan", "privacy.epsilon"),
        ("privacy.epsilon=0", "privacy.epsilon"),
        ("privacy.delta=2", "privacy.delta"),
        ("privacy.noise_multiplier=nan", "privacy.noise_multiplier"),
        ("training.learning_rate=nan", "training.learning_rate"),
        ("training.learning_rate=inf", "training.learning_rate"),
        ("training.batch_size=true", "training.batch_size"),
        ("faults.dropout=1.5", "faults.dropout"),
        ("rounds.more=1", "rounds is a single value"),
        ("rounds=1000000000", "rounds"),
        ("rounds", "KEY=VALUE"),
    ],
)
def test_a_wrong_setting_is_named(assignment, message):
    with pytest.raises(InputError, match=message):
        load_scenario("silos", parse_overrides([assignment]))


def test_two_keys_that_say_the_same_are_refused():
    with pytest.raises(InputError, match="batch_size or sampling_rate"):
        load_scenario({"training": {"batch_size": 8, "sampling_rate": 0.1}})


def test_the_resolved_scenario_makes_the_same_plan(small_study):
    from fedsim.workflows.preparation import prepare

    plan = small_study(training={}, rounds=None, privacy={}).plan
    again = load_scenario(tomllib.loads(tomli_w.dumps(plain_values(plan.scenario))))
    assert prepare(again).plan.digest == plan.digest


def all_keys(model, prefix=""):
    for name, field in model.model_fields.items():
        yield prefix + name
        if hasattr(field.annotation, "model_fields"):
            yield from all_keys(field.annotation, f"{prefix}{name}.")


KEYS = st.sampled_from(sorted(all_keys(Scenario))) | st.text("ab.\"'[]= \n", max_size=6)
VALUES = st.text(max_size=8) | st.sampled_from(
    ["nan", "-1", "0", "1e999", "[]", "[[1]]", "{}", "{a=1}", "true", "2020-01-01", "9" * 5000]
)


@settings(max_examples=400)
@given(st.lists(st.tuples(KEYS, VALUES), max_size=3))
def test_any_override_gives_a_scenario_or_a_clear_error(pairs):
    with contextlib.suppress(InputError):
        overrides = parse_overrides(f"{key}={value}" for key, value in pairs)
        assert isinstance(load_scenario("silos", overrides), Scenario)
