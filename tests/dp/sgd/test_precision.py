"""bfloat16 changes each unit's gradient a little, and the bound on it not at all."""

import numpy as np
import pytest
import torch
from torch import nn

from fedsim.dp import SecretStream, sgd
from fedsim.dp.sgd.gradients import book_keeping, weighted_layers
from fedsim.dp.sgd.gradients.products import Window
from fedsim.models import builtin

CLIP, ROWS = 0.01, 256  # every gradient is longer than this
FLOAT32 = 1e-5  # bfloat16 itself is exact to 4e-3


class Branching(nn.Sequential):
    def forward(self, rows):
        return super().forward(torch.stack([row if row[0] > 0 else -row for row in rows]))


def convolutions():
    body = (
        nn.Conv2d(7, 16, 3),
        nn.GroupNorm(2, 16),
        nn.ReLU(),
        nn.MaxPool2d(4),
        nn.Conv2d(16, 32, 3),
    )
    return nn.Sequential(*body, nn.Tanh(), nn.Flatten(), nn.Linear(128, 3))


MODELS = {
    "dense": (lambda: builtin.mlp((130,), 3, hidden=[130, 130]), (130,)),
    "convolutions": (convolutions, (7, 19, 19)),
    "not traced": (lambda: Branching(*builtin.mlp((9,), 3, hidden=[9])), (9,)),
}


def made(name, count):
    torch.manual_seed(0)
    (build, shape), rng = MODELS[name], np.random.default_rng(0)
    return build(), rng.normal(size=(count, *shape)).astype("f"), rng.integers(0, 3, count)


def sums_of(module, shards, *, precision="bfloat16", clip=CLIP, size=ROWS):
    plan = sgd.StepPlan(1.0, 1, clip_norm=clip)
    jobs = [sgd.Job(shard, plan, SecretStream(), public_size=size) for shard in shards]
    trainer = sgd.Trainer(module, sgd.cross_entropy(), precision=precision)
    return trainer.noisy_sums(sgd.get_weights(module), jobs).astype(float)


def moves(name, form="records"):
    """How far the sum moves, in clip norms, when each of several units leaves it."""
    count = ROWS if name == "dense" and form != "dataset" else 18
    module, features, labels = made(name, count)
    units = np.arange(count) // (2 if form == "persons" else 1)

    def without(unit):
        kept = units != unit
        if form == "dataset":
            return sgd.DatasetShard([*zip(features[kept], labels[kept], strict=True)])
        return sgd.Shard(
            features[kept], labels[kept], np.unique(units[kept], return_inverse=True)[1]
        )

    whole, *others = sums_of(module, [*map(without, range(-1, 5))], size=count)
    return np.linalg.norm(whole - others, axis=1) / CLIP


@pytest.mark.parametrize("form", ["records", "persons", "dataset"])
@pytest.mark.parametrize("name", MODELS)
def test_one_unit_moves_the_sum_by_the_clip_norm_and_no_more(name, form):
    found = moves(name, form)
    assert 1 - 1e-4 < found.min() <= found.max() <= 1 + FLOAT32


@pytest.mark.parametrize("name", ["dense", "convolutions"])
@pytest.mark.parametrize("rounded", ["factors", "sum"])
def test_that_check_rejects_clipping_or_summing_in_bfloat16(monkeypatch, name, rounded):
    add = book_keeping.PerExampleGradients.add_weighted

    def naive(gradients, factors):
        add(gradients, factors.bfloat16().float() if rounded == "factors" else factors)
        for term in gradients.terms if rounded == "sum" else ():
            term.sums.copy_(term.sums.bfloat16())

    monkeypatch.setattr(book_keeping.PerExampleGradients, "add_weighted", naive)
    assert moves(name).max() > 1 + 5 * FLOAT32


@pytest.mark.parametrize("form", ["records", "dataset"])
def test_every_piece_has_one_shape_however_many_units_were_sampled(monkeypatch, form):
    """Else the kernel, and with it each unit's rounding, would depend on the others."""
    module, features, labels = made("dense", 200)
    trainer = sgd.Trainer(module, sgd.cross_entropy(), precision="bfloat16")
    shard = sgd.Shard(features, labels)
    shard = sgd.DatasetShard([*zip(features, labels, strict=True)]) if form == "dataset" else shard
    jobs = [sgd.Job(shard, sgd.StepPlan(0.2, 5, 1.0, CLIP), SecretStream()) for _ in range(2)]
    trainer.train(sgd.get_weights(module), jobs[:1])
    shapes, product = set(), weighted_layers.product
    spy = lambda left, *rest: shapes.add(left.shape[:2]) or product(left, *rest)  # noqa: E731
    monkeypatch.setattr(weighted_layers, "product", spy)
    trainer.train(sgd.get_weights(module), jobs)
    assert len(shapes) == 1


@pytest.mark.parametrize("floats", [25_000, 50_000, 70_000])
def test_every_units_kernel_gradient_comes_from_a_call_of_one_shape(monkeypatch, floats):
    """One more unit moves the others along, and some of them into the last part of a piece."""
    module, features, labels = made("convolutions", 16)
    shards = [sgd.Shard(features, labels)]
    whole = sums_of(module, shards, size=64)
    shapes, write = [], Window.kernel_gradients
    spy = lambda *given: shapes.append(given[2].shape) or write(*given)  # noqa: E731
    monkeypatch.setattr(weighted_layers, "_FLOATS_AT_ONCE", floats)
    trainer = sgd.Trainer(module, sgd.cross_entropy(), precision="bfloat16")
    trainer.check(shards[0], private=True)
    monkeypatch.setattr(Window, "kernel_gradients", spy)
    job = sgd.Job(shards[0], sgd.StepPlan(1.0, 1, clip_norm=CLIP), SecretStream(), public_size=64)
    in_parts = trainer.noisy_sums(sgd.get_weights(module), [job])
    assert len(shapes) > 1 and len(set(shapes)) == 1
    assert np.linalg.norm(in_parts - whole) < 1e-2 * CLIP


@pytest.mark.parametrize("clip", [CLIP, None])
@pytest.mark.parametrize("name", MODELS)
def test_sums_are_those_of_float32_to_within_its_rounding(name, clip):
    count = ROWS if name == "dense" else 8
    module, features, labels = made(name, count)
    coarse, fine = (
        sums_of(module, [sgd.Shard(features, labels)], precision=each, clip=clip, size=count)
        for each in ("bfloat16", "float32")
    )
    assert 1e-4 < np.linalg.norm(coarse - fine) / np.linalg.norm(fine) < 0.15


@pytest.mark.parametrize("name", ["dense", "convolutions"])
def test_a_row_that_is_not_finite_reaches_no_other(name):
    """Kernels for bfloat16 read channels in pairs, so some read beyond an odd one."""
    module, features, labels = made(name, 9)
    shards = [sgd.Shard(features.copy(), labels), sgd.Shard(features, labels.copy())]
    shards[0].features[::2], shards[1].targets[::2] = np.nan, -1
    broken, blank = sums_of(module, shards)
    assert blank.any() and broken == pytest.approx(blank, abs=CLIP * FLOAT32)


def test_a_sites_plain_update_is_the_same_to_the_bit_beside_any_other_site():
    module, features, labels = made("dense", 200)
    own, other = sgd.Shard(features[:70], labels[:70]), sgd.Shard(features[80:], labels[80:])
    trainer = sgd.Trainer(module, sgd.cross_entropy(), precision="bfloat16")

    def update(*shards):
        jobs = [
            sgd.Job(each, sgd.StepPlan(1.0, 2), SecretStream.from_seed(0), 0.1) for each in shards
        ]
        return trainer.train(sgd.get_weights(module), jobs)[0]

    assert np.array_equal(update(own), update(own, other))


def test_central_training_learns_in_bfloat16():
    module, features, _ = made("dense", 1000)
    labels = (features[:, 0] > 0).astype(int)

    def trained(precision):
        recipe = sgd.Recipe(epochs=5, precision=precision)
        terms = {"epsilon": 30, "recipe": recipe, "stream": SecretStream.from_seed(0)}
        return sgd.train_private(model=module, features=features, targets=labels, **terms).model

    coarse, fine = trained("bfloat16"), trained("float32")
    assert (coarse(torch.tensor(features)).argmax(1).numpy() == labels).mean() > 0.85
    assert not np.array_equal(sgd.get_weights(coarse), sgd.get_weights(fine))
