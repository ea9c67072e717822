"""Whatever a user's loss, model or correction does, one unit or site cannot reach another."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import (
    Job,
    OptimizerSettings,
    Recipe,
    Shard,
    StepPlan,
    Trainer,
    cross_entropy,
    get_weights,
    train_private,
)
from fedsim.models import outputs_of

CLIP = 0.5
ODD = 1000.0  # a value that no made-up row has


class Tracker:
    def __init__(self):
        self.sign = 1.0


class SlottedTracker:
    __slots__ = ("sign",)


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.function = nn.Linear(4, 4), nn.Linear(4, 12), function
        self.gain, self.scale, self.seen = nn.Parameter(torch.ones(4)), 1.0, []
        self.register_buffer("level", torch.ones(()))
        self.tracker, self.slotted = Tracker(), SlottedTracker()

    def forward(self, rows):
        return self.function(self, rows)


PATHS = {
    "perceptron": lambda m, x: m.b(m.a(x).tanh()),
    "line": lambda m, x: m.b(m.a(x).sigmoid()),
    "residual": lambda m, x: m.b(m.a(x) + x),
    "bare parameter": lambda m, x: m.b(x * m.gain),
    "branching": lambda m, x: m.b(torch.stack([row if row[0] > 0 else -row for row in x])),
}
BACKENDS = {"branching": "AutogradBackend"}


def token_losses(outputs, targets):
    scores = outputs.view(len(outputs), 2, 6)
    return functional.cross_entropy(scores, targets, reduction="none").sum(1) / 100


def by_mean_count(outputs, targets):
    return token_losses(outputs, targets) / (targets != -100).sum(1).float().mean()


def by_mean_count_in_python(outputs, targets):
    return token_losses(outputs, targets) / ((targets != -100).sum().item() / len(targets))


def sparse_rows(count=200):
    """Rows with one target each, and then one row with six."""
    targets = np.full((count + 1, 6), -100)
    targets[:, 0] = targets[-1] = 1
    return np.ones((count + 1, 4)), targets


def sum_of(trainer, module, features, targets, clip=CLIP):
    job = Job(Shard(features, targets), StepPlan(1.0, 1, 0.0, clip), SecretStream())
    return trainer.noisy_sums(get_weights(module), [job])[0]


@pytest.mark.parametrize("loss", [by_mean_count, by_mean_count_in_python])
@pytest.mark.parametrize("path", PATHS)
def test_a_row_adds_only_its_own_gradient_under_a_loss_that_counts_the_batch(path, loss):
    module, (features, targets) = Net(PATHS[path]), sparse_rows(60)
    trainer = Trainer(module, loss)
    everyone, others, alone = (
        sum_of(trainer, module, features[rows], targets[rows])
        for rows in (slice(None), slice(-1), slice(-1, None))
    )
    assert 0 < np.linalg.norm(everyone - others) <= CLIP
    np.testing.assert_allclose(everyone - others, alone, atol=1e-5)
    backend = trainer._backend(Shard(features, targets), clipped=True)
    assert type(backend).__name__ == BACKENDS.get(path, "TracedBackend")


def test_one_row_moves_central_training_by_at_most_the_clip_norm():
    module, (features, targets) = Net(PATHS["perceptron"]), sparse_rows()
    recipe = Recipe(
        epochs=1, batch_size=200, clip_norm=0.05, learning_rate=200, optimizer=OptimizerSettings()
    )
    terms = {"model": module, "loss": by_mean_count, "epsilon": 1e5, "public_size": 200}
    first, second = (
        train_private(
            features=features[:rows],
            targets=targets[:rows],
            recipe=recipe,
            stream=SecretStream.from_seed(0),
            **terms,
        ).model
        for rows in (200, 201)
    )
    assert 0 < np.linalg.norm(get_weights(first) - get_weights(second)) <= 0.05


def mixes_at_odd_values(m, x):
    return m.b((m.a(x) + x) * (1 - 2 * (x == ODD).any().float()))


def keeps_an_attribute(m, x):
    m.scale = -1.0 if (x == ODD).any() else m.scale
    return m.b(x * m.scale)


def keeps_a_tensor(m, x):
    m.scale = torch.where((x == ODD).any(), -1.0, m.scale)
    return m.b(x * m.scale)


def keeps_a_helper(m, x):
    m.tracker.sign = -1.0 if (x == ODD).any() else m.tracker.sign
    return m.b(x * m.tracker.sign)


def keeps_a_slot(m, x):
    if (x == ODD).any():
        m.slotted.sign = -1.0
    return m.b(x * getattr(m.slotted, "sign", 1.0))


def keeps_a_list(m, x):
    m.seen += [1] * int((x == ODD).any())
    return m.b(-x if m.seen else x)


def writes_a_buffer(m, x):
    m.level.data.sub_(2 * int((x == ODD).any()))
    return m.b(x * m.level.clone())


def writes_a_frozen_weight(m, x):
    m.gain.data.sub_(2 * int((x == ODD).any()))
    return m.b(x * m.gain.clone())


LEAKY = [
    mixes_at_odd_values,
    keeps_an_attribute,
    keeps_a_tensor,
    keeps_a_helper,
    keeps_a_slot,
    keeps_a_list,
    writes_a_buffer,
    writes_a_frozen_weight,
]


def leaky(function):
    module = Net(function)
    module.gain.requires_grad_(False)
    features = np.ones((20, 4))
    features[0] = ODD
    return module, features, np.zeros(20, int)


@pytest.mark.parametrize("function", LEAKY)
def test_a_model_that_mixes_or_remembers_only_odd_rows_is_still_bounded(function):
    module, features, targets = leaky(function)
    trainer = Trainer(module, cross_entropy())
    before = sum_of(trainer, module, features[1:], targets[1:])
    assert np.linalg.norm(sum_of(trainer, module, features, targets) - before) <= CLIP * 1.001
    np.testing.assert_array_equal(sum_of(trainer, module, features[1:], targets[1:]), before)


@pytest.mark.parametrize("function", LEAKY)
def test_in_plain_training_a_model_carries_nothing_to_the_next_site(function):
    module, features, targets = leaky(function)
    trainer = Trainer(module, cross_entropy())
    before = sum_of(trainer, module, features[1:], targets[1:], None)
    sum_of(trainer, module, features, targets, None)
    np.testing.assert_array_equal(sum_of(trainer, module, features[1:], targets[1:], None), before)


@pytest.mark.parametrize("function", LEAKY)
def test_rows_that_are_scored_apart_do_not_reach_each_other(function):
    module, features, _ = leaky(function)
    alone = outputs_of(module, features[1:])
    np.testing.assert_allclose(outputs_of(module, features, apart=True)[1:], alone, atol=1e-6)
    assert not np.allclose(outputs_of(module, features)[1:], alone)


def remembering_function():
    sign = 1

    def loss(outputs, targets):
        nonlocal sign
        sign = -1 if (targets == 7).any() else sign
        return sign * outputs[:, 0]

    return loss


class RememberingLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("sign", torch.ones(()))

    def forward(self, outputs, targets):
        self.sign.sub_(2 * (targets == 7).any())
        return self.sign.clone() * outputs[:, 0]


@pytest.mark.parametrize("make", [remembering_function, RememberingLoss])
@pytest.mark.parametrize("path", ["perceptron", "residual"])
def test_a_loss_remembers_no_row(make, path):
    module, features, targets = Net(PATHS[path]), np.ones((20, 4)), np.append(7, np.zeros(19, int))
    trainer = Trainer(module, make())
    before = sum_of(trainer, module, features[1:], targets[1:])
    assert np.linalg.norm(sum_of(trainer, module, features, targets) - before) <= CLIP * 1.001
    np.testing.assert_array_equal(sum_of(trainer, module, features[1:], targets[1:]), before)


def remembering_correction():
    last = []

    def correction(weights, start):
        last.append(weights.clone())
        return weights - last[max(0, len(last) - 2)]

    return correction


@pytest.mark.parametrize(
    ("loss", "correction"),
    [
        (by_mean_count, lambda: None),
        (token_losses, lambda: lambda weights, start: weights - weights.mean(0)),
        (token_losses, remembering_correction),
        (token_losses, lambda: lambda weights, start: start.lerp_(weights[0], 0.5) - weights),
    ],
)
def test_a_sites_exact_update_does_not_depend_on_the_site_beside_it(loss, correction):
    module, (features, targets) = Net(PATHS["perceptron"]), sparse_rows(8)

    def update_beside(neighbour):
        shards = Shard(features[:8], neighbour), Shard(features[:8], targets[:8])
        jobs = [Job(shard, StepPlan(1.0, 3), SecretStream.from_seed(0)) for shard in shards]
        return Trainer(module, loss).train(get_weights(module), jobs, correction=correction())[1]

    np.testing.assert_allclose(
        update_beside(targets[:8]), update_beside(targets[:8] * 0), atol=1e-7
    )


@pytest.mark.parametrize("path", PATHS)
def test_code_that_squeezes_a_batch_of_one_away_still_trains(path):
    def loss(outputs, targets):
        return functional.cross_entropy(outputs.squeeze(), targets, reduction="none")

    def squeezed(m, x):
        return PATHS[path](m, x).squeeze()

    features, targets = np.random.default_rng(0).normal(size=(6, 4)), np.arange(6)
    plain, module = Net(PATHS[path]), Net(squeezed)
    np.testing.assert_allclose(
        sum_of(Trainer(module, loss), module, features, targets),
        sum_of(Trainer(plain, cross_entropy()), plain, features, targets),
        atol=1e-5,
    )


def needs_a_small_row(m, x):
    if (x == ODD).any():
        raise ValueError("This row is odd.")
    return m.b(x)


def looks_up_a_code(m, x):
    return m.b(x * functional.one_hot(x[:, 0].long(), 4).float() + m.gain[x[:, 1].long(), None])


def own_entropy(outputs, targets):
    return functional.cross_entropy(outputs, targets, reduction="none")


def entropy_in_python(outputs, targets):
    return -torch.stack([o.log_softmax(0)[int(t)] for o, t in zip(outputs, targets, strict=True)])


FAILING = {
    "a label that the loss refuses": (PATHS["perceptron"], own_entropy),
    "a label that a looping loss refuses": (PATHS["residual"], entropy_in_python),
    "a code that a traced model refuses": (looks_up_a_code, cross_entropy()),
    "a row that an untraced model refuses": (needs_a_small_row, cross_entropy()),
}


@pytest.mark.parametrize("clip", [CLIP, None])
@pytest.mark.parametrize("name", FAILING)
def test_a_row_that_the_model_or_loss_refuses_counts_as_zero(name, clip):
    function, loss = FAILING[name]
    module, features, targets = Net(function), np.random.default_rng(0).random((7, 4)), np.arange(7)
    features[[0, 4]], targets[[0, 4]] = ODD, 99
    trainer, sound = Trainer(module, loss), targets != 99
    expected = sum_of(trainer, module, features[sound], targets[sound], clip)
    shards = Shard(features[:1], targets[:1]), Shard(features, targets)
    for count in (1, 2):
        jobs = [Job(each, StepPlan(1.0, 1, 0.0, clip), SecretStream()) for each in shards[:count]]
        sums = trainer.noisy_sums(get_weights(module), jobs)
        assert not sums[0].any()
    np.testing.assert_allclose(sums[1], expected, atol=1e-5)
    assert expected.any()


@pytest.mark.parametrize("function", [needs_a_small_row, looks_up_a_code])
def test_a_row_that_the_model_refuses_has_no_score_and_raises_no_error(function):
    module, features, _ = leaky(function)
    outputs = outputs_of(module, features, apart=True)
    np.testing.assert_allclose(outputs[1:], outputs_of(module, features[1:]), atol=1e-6)
    assert np.isnan(outputs[0]).all()


OWN_GENERATOR = torch.Generator()
DRAWS = {
    "python": random.random,
    "numpy": lambda: np.random.random(),  # noqa: NPY002
    "own": lambda: torch.rand((), generator=OWN_GENERATOR),
    "torch": lambda: torch.rand(()),
}


def seed_in_public():
    for seed in (random.seed, np.random.seed, OWN_GENERATOR.manual_seed, torch.manual_seed):
        seed(0)


@pytest.mark.parametrize("where", ["model", "loss"])
@pytest.mark.parametrize("source", DRAWS)
def test_each_rows_draws_are_its_own_and_secret(source, where):
    """Else one more row would pass each of the others a known and different draw."""

    def jittered(values):
        return values * draw() if module.training else values

    draw, module = DRAWS[source], nn.Linear(6, 1, bias=False)
    if where == "model":
        module.register_forward_hook(lambda layer, _, y: y * draw() if layer.training else y)
    trainer = Trainer(module, lambda y, _: jittered(y[:, 0]) if where == "loss" else y[:, 0])
    drawn = []
    for _ in range(2):
        seed_in_public()
        drawn += sum_of(trainer, module, np.eye(6), np.zeros(6), clip=10).tolist()
    assert len(set(drawn)) == 12


@pytest.mark.parametrize("source", DRAWS)
def test_a_rows_score_does_not_depend_on_its_place_if_the_model_draws(source):
    draw, features = DRAWS[source], np.random.default_rng(0).random((5, 4))
    for function in (PATHS["perceptron"], PATHS["branching"]):
        module = Net(lambda m, x, f=function: functional.dropout(f(m, x)) * draw())
        seed_in_public()
        everyone = outputs_of(module, features, apart=True)
        seed_in_public()
        np.testing.assert_allclose(
            outputs_of(module, features[1:], apart=True), everyone[1:], atol=1e-6
        )


def test_a_callback_that_seeds_torch_leaves_dropout_secret():
    module = nn.Sequential(nn.Dropout(), nn.Linear(99, 1, bias=False))
    trainer, seen = Trainer(module, lambda outputs, _: outputs[:, 0]), []

    def watch(_, weights):
        seen.append(weights.clone())
        torch.manual_seed(0)

    job = Job(Shard(np.ones((1, 99)), np.zeros(1)), StepPlan(1.0, 3, 0.0, 99.0), SecretStream())
    trainer.train(np.zeros(99), [job], on_step=watch)
    assert not torch.equal(seen[1] - seen[0], seen[2] - seen[1])
