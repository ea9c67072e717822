import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import (
    Job,
    OptimizerSettings,
    Shard,
    StepPlan,
    Trainer,
    cross_entropy,
    get_weights,
    learning_rates,
    set_weights,
    squared_error,
    stacks,
)
from fedsim.errors import InputError
from fedsim.models import builtin

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
stream = SecretStream.from_seed


def make_shard(rows, seed=0):
    features = np.random.default_rng(seed).normal(size=(rows, 4))
    return Shard(features, (features[:, 0] > 0).astype(int))


def make_mlp(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *middle, nn.Linear(8, 2))


def one_weight(start, *, gradient, steps=1, offset=None, **terms):
    """The weight after DP-SGD without noise at rate 0.1, on data with this constant gradient."""
    trainer = Trainer(nn.Linear(1, 1, bias=False), lambda outputs, _: outputs[:, 0])
    shard = Shard(np.full((3, 1), float(gradient)), np.zeros(3))
    job = Job(shard, StepPlan(1.0, steps, 0.0, 1.0), stream(0), 0.1, offset)
    return start + trainer.train(np.array([start]), [job], **terms).item()


def test_the_proximal_term_pulls_back_and_escapes_clipping():
    # The offset carries the weight from 1 to 2 in the first step, and again in the second.
    assert one_weight(
        1.0, gradient=0, steps=2, offset=np.array([-10.0]), proximal_mu=1.0
    ) == pytest.approx(1.9 + 1)
    # From 4, the proximal gradient is 3, which is above the clip norm.
    assert one_weight(
        1.0, gradient=0, steps=2, offset=np.array([-30.0]), proximal_mu=1.0
    ) == pytest.approx(4 - 0.3 + 3)


def test_scaffolds_offset_has_the_right_sign():
    server, client = 0.25, 1.0
    assert one_weight(0.0, gradient=1, offset=np.array([server - client])) == pytest.approx(-0.025)


def unlike_jobs():
    shapes = [
        (40, 0.3, 5),
        (45, 0.3, 2),
        (0, 0.5, 3),
        (300, 0.5, 4),
        (30, 0.4, 0),
        (3, 0.01, 6),
        (50, 0.3, 7),
    ]
    return [
        Job(
            make_shard(rows, k),
            StepPlan(rate, steps, 0.5, 1.0 + k),
            stream(k),
            np.linspace(0.1, 0.02, steps),
            np.full(58, k / 100),
        )
        for k, (rows, rate, steps) in enumerate(shapes)
    ] + [Job(make_shard(40, k), StepPlan(0.25, 3 + k), stream("plain", k), 0.1) for k in range(2)]


def test_mu_zero_is_plain_averaging_and_a_users_correction_can_be_fedprox():
    module = make_mlp()
    trainer, start = Trainer(module, cross_entropy()), get_weights(module)
    plain = trainer.train(start, unlike_jobs())
    assert np.array_equal(plain, trainer.train(start, unlike_jobs(), proximal_mu=0.0))
    proximal = trainer.train(start, unlike_jobs(), proximal_mu=2.0)
    own = trainer.train(start, unlike_jobs(), correction=lambda now, first: 2.0 * (now - first))
    np.testing.assert_allclose(own, proximal, atol=1e-6)
    assert np.abs(proximal - plain).max() > 0.01


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("clip", [None, 1e6])
@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        (OptimizerSettings(), torch.optim.SGD),
        (
            OptimizerSettings("sgd", 0.9, 0.1),
            lambda p: torch.optim.SGD(p, momentum=0.9, weight_decay=0.1),
        ),
        (OptimizerSettings("adam", 0, 0.1), lambda p: torch.optim.AdamW(p, weight_decay=0.1)),
        (OptimizerSettings("adam", 0.5), lambda p: torch.optim.Adam(p, betas=(0.5, 0.999))),
    ],
)
def test_whole_batches_follow_torchs_own_optimizers(settings, reference, clip, device):
    module, shard = make_mlp(), make_shard(20)
    rates = learning_rates(peak=0.1, steps=6, warmup=0.34, decay="cosine")
    start, job = get_weights(module), Job(shard, StepPlan(1.0, 6, 0.0, clip), stream(0), rates)
    (update,) = Trainer(module, cross_entropy(), optimizer=settings, device=device).train(
        start, [job]
    )
    optimizer = reference(module.parameters())
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        functional.cross_entropy(
            module(torch.tensor(shard.features)), torch.tensor(shard.targets)
        ).backward()
        optimizer.step()
    np.testing.assert_allclose(start + update, get_weights(module), atol=2e-5)


@pytest.mark.parametrize("rows_a_piece", [7, 1000])
def test_descending_in_place_takes_the_same_steps_in_one_piece_or_many(monkeypatch, rows_a_piece):
    monkeypatch.setattr(stacks, "rows_a_piece", lambda *_: rows_a_piece)
    module = make_mlp()
    trainer, start = Trainer(module, cross_entropy()), get_weights(module)
    in_place = trainer.train(start, unlike_jobs()[-2:])
    summed = trainer.train(start, unlike_jobs()[-2:], on_step=lambda *_: None)
    np.testing.assert_allclose(in_place, summed, atol=1e-6)


def test_updates_that_are_handed_over_one_stack_at_a_time_are_those_of_train():
    module = make_mlp()
    trainer, start = Trainer(module, cross_entropy()), get_weights(module)
    expected, seen = trainer.train(start, unlike_jobs()), []
    for places, updates in trainer.each_update(start, unlike_jobs()):
        assert np.array_equal(updates, expected[places]) and torch.is_grad_enabled()
        updates[:] = np.nan
        seen += places
    assert sorted(seen) == list(range(9)) and np.array_equal(start, get_weights(module))


def test_learning_rates_warm_up_then_decay():
    assert learning_rates(peak=2, steps=6, warmup=1 / 3, decay="linear").tolist() == [
        1,
        2,
        2,
        1.5,
        1,
        0.5,
    ]
    assert learning_rates(peak=2, steps=2, decay="cosine") == pytest.approx([2, 1])
    assert learning_rates(peak=2, steps=2, warmup=1).tolist() == [1, 2]
    assert learning_rates(peak=2, steps=0).size == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("settings", [OptimizerSettings(momentum=0.5), OptimizerSettings("adam")])
def test_stacking_changes_a_jobs_update_by_no_more_than_rounding(monkeypatch, settings, device):
    monkeypatch.setattr(stacks, "_ROWS_A_DRAW", 64)
    module = make_mlp()
    starts = get_weights(module) + np.linspace(0, 0.1, 9)[:, None]
    trainer = Trainer(module, cross_entropy(), optimizer=settings, device=device)
    together = trainer.train(starts, unlike_jobs(), proximal_mu=0.1)
    alone = Trainer(module, cross_entropy(), optimizer=settings)
    for start, job, update in zip(starts, unlike_jobs(), together, strict=True):
        (expected,) = alone.train(start, [job], proximal_mu=0.1)
        np.testing.assert_allclose(update, expected, atol=2e-3 * np.abs(expected).max())
        assert update.any() == bool(job.plan.steps)


@pytest.mark.parametrize("middle", [(), (nn.GELU(),), (nn.Dropout(0.5),), (nn.AlphaDropout(0.5),)])
def test_reproducible_results_do_not_depend_on_the_other_jobs(middle):
    module = make_mlp(*middle)
    trainer, start = Trainer(module, cross_entropy(), batch_invariant=True), get_weights(module)
    for run in (trainer.train, trainer.noisy_sums):
        together = run(start, unlike_jobs())
        torch.manual_seed(99)
        assert np.array_equal(together[::-2], run(start, unlike_jobs()[::-2]))


def test_reproducible_stacks_of_many_sites_agree_to_the_bit_with_any_split():
    module, rng = builtin.mlp((4,), 2, hidden=[33, 17]), np.random.default_rng(0)
    shards = [make_shard(rows, rows) for rows in rng.integers(1, 300, 40)]
    shards[0] = Shard(shards[0].features[:1].repeat(6, 0), np.zeros(6, int), np.arange(6) // 3)

    def jobs():
        plans = StepPlan(0.3, 8, 0.5, 1.0), StepPlan(0.3, 8)
        return [Job(shard, plans[k % 2], stream(k), 0.3) for k, shard in enumerate(shards)]

    trainer = Trainer(
        module, cross_entropy([1, 2]), optimizer=OptimizerSettings("adam"), batch_invariant=True
    )
    together = trainer.train(get_weights(module), jobs())
    for part in (slice(0, 1), slice(0, 40, 3), slice(1, 40, 3), slice(7, 8)):
        assert np.array_equal(together[part], trainer.train(get_weights(module), jobs()[part]))


def test_dropout_is_on_in_training_and_differs_by_stream():
    module, shard = make_mlp(nn.Dropout(0.5)).eval(), make_shard(10)
    jobs = [Job(shard, StepPlan(1.0, 1, 0.0, 1.0), stream(k)) for k in range(2)]
    first, second = Trainer(module, cross_entropy()).noisy_sums(get_weights(module), jobs)
    assert np.abs(first - second).max() > 0.01


def test_a_large_site_does_not_pad_a_small_one():
    jobs = [
        Job(make_shard(rows), StepPlan(0.1, 1, 1.0, 1.0), stream(0)) for rows in (50, 50_000, 60)
    ]
    assert stacks.group_jobs(jobs) == [[0, 2], [1]]


def test_a_diverging_job_raises_nothing_and_spares_its_neighbours():
    module, rows = builtin.linear((4,), 1), make_shard(20).features
    trainer, shard = Trainer(module, squared_error), Shard(rows, rows[:, 0])
    jobs = [Job(shard, StepPlan(1.0, 40), stream(0), rate) for rate in (1e3, 0.2, 1e300)]
    wild, tame, wilder = trainer.train(get_weights(module), jobs)
    assert not np.abs(wild).max() < 1e15
    assert not np.abs(wilder).max() < 1e15
    np.testing.assert_allclose(tame, [1, 0, 0, 0, 0], atol=0.01)


def test_the_callers_module_and_arrays_are_untouched_and_may_be_read_only():
    module, shard = make_mlp(nn.PReLU()), make_shard(20)
    before, start = copy.deepcopy(module.state_dict()), get_weights(module)
    for array in (start, shard.features, shard.targets):
        array.flags.writeable = False
    for _ in range(2):
        assert (
            Trainer(module, cross_entropy())
            .train(start, [Job(shard, StepPlan(0.5, 2, 1.0, 1.0), stream(0))])
            .any()
        )
    torch.testing.assert_close(module.state_dict(), before)
    assert not any(layer._forward_hooks for layer in module.modules())


def test_flat_weights_hold_tied_parameters_once_and_no_frozen_ones_or_buffers():
    module = nn.Sequential(
        nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2).requires_grad_(False)
    )
    module[1].weight = module[0].weight
    set_weights(module, np.arange(8.0))
    assert get_weights(module).tolist() == list(range(8))
    assert module[1].bias.tolist() == [6, 7]


def test_built_in_losses_survive_pickling_and_equal_torchs():
    outputs, labels = torch.randn(5, 3), torch.tensor([0, 1, 2, 1, 0])
    weights = torch.tensor([1.0, 2.0, 3.0])
    weighted, squared = pickle.loads(pickle.dumps([cross_entropy(weights.numpy()), squared_error]))
    torch.testing.assert_close(
        weighted(outputs, labels),
        functional.cross_entropy(outputs, labels, weights, reduction="none"),
    )
    torch.testing.assert_close(
        squared(outputs[:, :1], outputs[:, 1]), (outputs[:, 0] - outputs[:, 1]) ** 2
    )


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: StepPlan(np.nan, 1), "sampling_rate"),
        (lambda: StepPlan(0.1, 1.5), "steps"),
        (lambda: StepPlan(0.1, 1, np.nan, 1.0), "noise_multiplier"),
        (lambda: StepPlan(0.1, 1, 1.0), "no clip_norm"),
        (lambda: StepPlan(0.1, 1, 1.0, np.inf), "clip_norm"),
        (lambda: OptimizerSettings(momentum=1), "momentum"),
        (lambda: Shard(np.zeros((3, 1)), np.zeros(2)), "3 rows"),
        (lambda: Shard(np.zeros((3, 1)), np.zeros(3), np.array([0, 1, 0])), "adjacent"),
        (lambda: Job(make_shard(3), StepPlan(0.1, 2), stream(0), np.ones(3)), "3 learning rates"),
        (lambda: Trainer(make_mlp(), cross_entropy(), device="cuda:99"), "no such GPU"),
        (lambda: Trainer(make_mlp(), cross_entropy(), precision="half"), "precision must be"),
        (lambda: Trainer(make_mlp(), cross_entropy()).train(np.zeros(3), []), "58 trainable"),
        (
            lambda: Trainer(make_mlp(nn.BatchNorm1d(8, affine=False)), cross_entropy()).check(
                make_shard(1), private=True
            ),
            "'2'.*mixes",
        ),
        (
            lambda: Trainer(make_mlp(), lambda o, t: (o - o.mean(0))[:, 0]).check(
                make_shard(1), private=True
            ),
            "The loss mixes",
        ),
    ],
)
def test_mistakes_get_a_clear_error(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()
