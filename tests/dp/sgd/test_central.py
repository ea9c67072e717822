import math

import numpy as np
import pandas as pd
import pytest
import torch
from opacus.accountants import PRVAccountant
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

from fedsim.dp.budget import Budget
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import (
    OptimizerSettings,
    Recipe,
    Trainer,
    get_weights,
    profile_gradient_norms,
    train_private,
)
from fedsim.dp.sgd.profiler import _rank_scores
from fedsim.errors import BudgetExceededError, InputError, TrainingError
from fedsim.models import builtin, outputs_of

stream = SecretStream.from_seed


@pytest.fixture
def task():
    torch.manual_seed(0)
    features = np.random.default_rng(0).normal(size=(2000, 5))
    model = nn.Sequential(nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
    return {"model": model, "features": features, "targets": features[:, :2].sum(1) > 0}


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_one_call_gives_a_good_model_and_a_cost_that_another_accountant_confirms(task):
    budget, before = Budget(3, 1e-5), get_weights(task["model"])
    result = train_private(**task, epsilon=2, budget=budget, stream=stream(0))
    assert (outputs_of(result.model, task["features"]).argmax(1) == task["targets"]).mean() > 0.93
    (event,), other = result.events, PRVAccountant()
    other.history = [(event.noise_multiplier, event.sampling_rate, event.count)]
    assert 1.97 < result.epsilon <= 2
    assert other.get_epsilon(1e-5) == pytest.approx(result.epsilon, rel=0.01)
    assert budget.remaining.epsilon == pytest.approx(3 - result.epsilon)
    assert "swapping one record for a blank" in str(result)
    # The new GroupNorm learns, and the caller's model keeps its BatchNorm and its weights.
    assert isinstance(result.model[1], nn.GroupNorm)
    assert (result.model[1].weight != 1).all()
    assert isinstance(task["model"][1], nn.BatchNorm1d)
    assert np.array_equal(get_weights(task["model"]), before)


@pytest.mark.parametrize(
    ("rows", "batch", "rate", "steps"), [(100, 64, 0.64, 2), (930, 10, 1 / 93, 93), (10, 64, 1, 1)]
)
def test_the_rate_is_batch_over_rows(rows, batch, rate, steps):
    event = Recipe(epochs=1, batch_size=batch).plan(units=rows, epsilon=1, delta=1e-5).event()
    assert (event.sampling_rate, event.count) == (rate, steps)


def test_neighbours_with_one_declared_size_share_rate_steps_and_divisor():
    def train(rows):
        return train_private(
            model=builtin.linear((1,), 1),
            features=np.zeros((rows, 1)),
            targets=np.zeros(rows),
            loss=lambda outputs, _: outputs[:, 0],
            epsilon=1e5,
            public_size=100,
            recipe=Recipe(epochs=1, batch_size=100, learning_rate=1, optimizer=OptimizerSettings()),
            stream=stream(0),
        )

    fewer, more = train(99), train(100)
    assert fewer.plan == more.plan
    assert [each.model[0].bias.item() for each in (fewer, more)] == pytest.approx(
        [-0.99, -1], abs=1e-3
    )


def test_persons_in_any_order_are_the_unit(task):
    persons = pd.Series([f"p{row % 500}" for row in range(2000)]).mask(lambda names: names == "p3")
    task["features"] = pd.DataFrame(task["features"])
    result = train_private(
        **task, epsilon=3, persons=persons, recipe=Recipe(batch_size=100), stream=stream(0)
    )
    assert (result.unit, result.plan.sampling_rate) == ("person", 100 / 499)
    assert (
        outputs_of(result.model, task["features"].to_numpy()).argmax(1) == task["targets"]
    ).mean() > 0.85


def test_rows_with_no_person_never_reach_the_model(task):
    persons = pd.Series(np.arange(2000) % 500).mask(lambda names: names < 100)
    altered = np.where(persons.isna().to_numpy()[:, None], 9, task["features"])
    terms = {"epsilon": 3, "persons": persons, "recipe": Recipe(epochs=1)}
    first, second = (
        train_private(**task | {"features": features}, **terms, stream=stream(0)).model
        for features in (task["features"], altered)
    )
    assert all(map(torch.equal, first.parameters(), second.parameters()))


def test_the_ledger_says_when_the_number_of_rows_was_taken_as_public(task):
    budget = Budget(5, 1e-4)
    for size in (None, 1500):
        train_private(**task, epsilon=1, recipe=Recipe(epochs=0.2), public_size=size, budget=budget)
    assert ["as public" in entry.description for entry in budget.entries()] == [True, False]


def test_infinite_epsilon_trains_plainly_and_says_so(task):
    steps = []
    task |= {"model": builtin.linear((5,), 1), "targets": torch.tensor(task["features"][:, 0] / 2)}
    result = train_private(
        **task,
        epsilon=math.inf,
        recipe=Recipe(epochs=20),
        on_step=lambda step, _: steps.append(step),
    )
    np.testing.assert_allclose(get_weights(result.model), [0.5, 0, 0, 0, 0, 0], atol=0.01)
    assert result.epsilon == math.inf
    assert "not private" in str(result)
    assert steps == list(range(1, 157))
    with pytest.raises(TrainingError, match="diverged"):
        train_private(
            **task,
            epsilon=math.inf,
            recipe=Recipe(learning_rate=1e3, optimizer=OptimizerSettings()),
        )


@pytest.mark.parametrize("release", [train_private, profile_gradient_norms])
def test_an_overspend_is_refused_before_any_gradient_is_taken(task, monkeypatch, release):
    monkeypatch.delattr(Trainer, "train")
    monkeypatch.delattr(Trainer, "gradient_norms")
    with pytest.raises(BudgetExceededError):
        release(**task, epsilon=2, budget=Budget(1, 1e-5))


@pytest.mark.parametrize("release", [train_private, profile_gradient_norms])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"epsilon": math.nan}, "epsilon"),
        ({"epsilon": -1}, "epsilon"),
        ({"epsilon": None}, "epsilon"),
        ({"features": []}, "at least one row"),
        ({"features": np.zeros((2000, 4))}, "Layer '0'"),
        (
            {
                "features": DataLoader(
                    range(2000), 16, sampler=WeightedRandomSampler([1] * 2000, 128)
                )
            },
            "sampler",
        ),
        ({"targets": ["yes"] * 2000}, "must be numbers"),
        ({"persons": [1, 2]}, "persons"),
        ({"persons": [None] * 2000}, "missing in every row"),
        ({"model": nn.Linear(5, 1)}, "one output for each class"),
        ({"loss": nn.CrossEntropyLoss()}, "reduction='none'"),
        ({"device": "tpu"}, "device"),
    ],
)
def test_mistakes_are_refused_before_anything_is_charged(task, release, mistake, message):
    budget = Budget(5, 1e-5)
    with pytest.raises(InputError, match=message):
        release(**{**task, "epsilon": 1, "budget": budget, **mistake})
    assert budget.remaining.epsilon == 5


def test_the_private_profile_is_charged_and_near_the_exact_one(task):
    budget = Budget(1)
    exact = profile_gradient_norms(**task, public=True, quantile=0.8, budget=budget)
    noisy = profile_gradient_norms(
        **task, epsilon=0.25, quantile=0.8, budget=budget, stream=stream(0)
    )
    assert exact.clip_norm == pytest.approx(np.quantile(exact.norms, 0.8))
    assert noisy.clip_norm == pytest.approx(exact.clip_norm, rel=0.25)
    assert noisy.norms is None
    assert budget.remaining.epsilon == 0.75
    # Half of epsilon buys the histogram: scale 8, where all of it would give 4.
    assert np.abs(noisy.counts - exact.counts).mean() == pytest.approx(8, rel=0.25)


def test_the_profile_finds_norms_that_are_all_alike():
    rows = {"features": np.full((1000, 1), 3.0), "targets": np.full(1000, 0.5)}
    profile = profile_gradient_norms(
        model=builtin.linear((1,), 1), **rows, epsilon=0.5, stream=stream(0)
    )
    assert profile.clip_norm == pytest.approx(math.sqrt(10), rel=0.1)


@pytest.mark.parametrize("quantile", [0, 0.3, 0.5, 0.99, 1])
def test_one_unit_moves_a_bins_score_by_at_most_one(quantile):
    for counts in np.random.default_rng(0).integers(0, 6, (30, 5)):
        moves = [
            _rank_scores(counts + one, quantile) - _rank_scores(counts, quantile)
            for one in np.eye(5, dtype=int)
        ]
        assert np.abs(moves).max() <= 1
        assert _rank_scores(counts, quantile).max() == 0


def test_only_a_public_size_keeps_the_number_of_rows_private(task):
    budget = Budget(3, 1e-5, neighbours="add_remove")
    with pytest.raises(InputError, match="reveals exactly how many"):
        train_private(**task, epsilon=1, budget=budget)
    result = train_private(**task, epsilon=1, budget=budget, public_size=1000)
    assert "adding or removing one record" in str(result)


def test_the_released_spelling_of_optimizer_gives_the_same_recipe():
    from fedsim.dp.sgd import OptimiserSettings

    released = Recipe(optimiser=OptimiserSettings("sgd", 0.5))
    assert released == Recipe(optimizer=OptimizerSettings("sgd", 0.5)) != Recipe()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("batch_size", 0),
        ("learning_rate", 0.0),
        ("warmup", 1.5),
        ("decay", "step"),
        ("gradients", ""),
    ],
)
def test_a_recipe_and_a_scenario_refuse_a_setting_in_the_same_words(key, value):
    from fedsim.plan.scenario import Training
    from fedsim.settings import parse

    with pytest.raises(InputError, match=key) as recipe:
        Recipe(**{key: value})
    with pytest.raises(InputError) as scenario:
        parse(Training, {key: value}, source="training")
    assert str(scenario.value) == f"training: {recipe.value}"


def test_settings_take_numpys_numbers():
    recipe = Recipe(batch_size=np.int64(8), clip_norm=np.float32(0.5))
    assert recipe == Recipe(batch_size=8, clip_norm=0.5)
