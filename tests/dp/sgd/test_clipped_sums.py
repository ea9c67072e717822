"""Every way of finding clipped sums, against Opacus and against one example at a time."""

import copy
import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn import functional

from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import (
    Job,
    Shard,
    StepPlan,
    Trainer,
    cross_entropy,
    get_weights,
    squared_error,
    stacks,
)
from fedsim.dp.sgd.gradients import products, traced, weighted_layers
from fedsim.dp.sgd.trainer import poisson_sample
from fedsim.models import builtin

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
VOCABULARY = 11


def make_shard(rows, shape, *, seed=0, tokens=False, units=None):
    rng = np.random.default_rng(seed)
    size = (rows, *shape)
    features = rng.integers(0, VOCABULARY, size) if tokens else rng.normal(size=size)
    return Shard(features, rng.integers(0, 3, rows), units)


def unit_gradients(module, loss, shard):
    module = copy.deepcopy(module).double()
    parameters = [each for each in module.parameters() if each.requires_grad]
    features, targets = torch.tensor(shard.features), torch.tensor(shard.targets)
    features = features.double() if features.is_floating_point() else features
    rows = []
    for row, target in zip(features, targets, strict=True):
        total = loss(module(row[None].clone()), target[None]).sum()
        parts = torch.autograd.grad(total, parameters, materialize_grads=True)
        rows.append(torch.cat([part.to_dense().flatten() for part in parts]).numpy())
    starts = shard.unit_starts
    means = [np.mean(rows[a:b], axis=0) for a, b in pairwise(starts)]
    return np.reshape(means, (-1, len(get_weights(module))))


def clipped_sum(gradients, clip):
    if clip is None:
        return gradients.sum(0)
    return np.minimum(1, clip / np.maximum(np.linalg.norm(gradients, axis=1), 1e-30)) @ gradients


def opacus_sum(module, shard, clip):
    wrapped = GradSampleModule(copy.deepcopy(module), loss_reduction="sum")
    inner = torch.optim.SGD(wrapped.parameters(), lr=0)
    optimizer = DPOptimizer(inner, noise_multiplier=0, max_grad_norm=clip, expected_batch_size=1)
    outputs = wrapped(torch.tensor(shard.features).requires_grad_())
    functional.cross_entropy(outputs, torch.tensor(shard.targets), reduction="sum").backward()
    optimizer.clip_and_accumulate()
    return torch.cat([each.summed_grad.flatten() for each in wrapped.parameters()]).numpy()


def whole_sums(trainer, module, shards, clip):
    jobs = [Job(shard, StepPlan(1.0, 1, 0.0, clip), SecretStream()) for shard in shards]
    return trainer.noisy_sums(get_weights(module), jobs)


def assert_close(found, expected):
    np.testing.assert_allclose(
        found, expected, rtol=0, atol=1e-4 * np.abs(expected).max(initial=0) + 1e-6
    )


def assert_equal_to_both_references(module, shape, sizes, clip):
    shards = [make_shard(rows, shape, seed=seed) for seed, rows in enumerate(sizes)]
    for device in DEVICES:
        trainer = Trainer(module, cross_entropy(), device=device)
        sums = whole_sums(trainer, module, shards, clip)
        assert trainer._backend(shards[0], clipped=True).stacks
        for shard, found in zip(shards, sums, strict=True):
            assert_close(found, clipped_sum(unit_gradients(module, cross_entropy(), shard), clip))
            if shard.unit_count:
                assert_close(found, opacus_sum(module, shard, clip))


@given(
    widths=st.lists(st.integers(1, 12), min_size=1, max_size=4),
    activation=st.sampled_from([nn.ReLU, nn.Tanh, nn.GELU, nn.Sigmoid]),
    bias=st.booleans(),
    sizes=st.lists(st.integers(0, 11), min_size=1, max_size=4),
    clip=st.sampled_from([0.01, 1.0, 100.0]),
)
def test_stacked_dense_sums_equal_opacus_and_a_loop(widths, activation, bias, sizes, clip):
    torch.manual_seed(0)
    layers = []
    for inputs, outputs in zip(widths, [*widths[1:], 3], strict=True):
        layers += [nn.Linear(inputs, outputs, bias=bias), activation()]
    assert_equal_to_both_references(nn.Sequential(*layers[:-1]), widths[:1], sizes, clip)


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@given(
    channels=st.sampled_from([1, 2, 16]),
    kernel=pairs,
    stride=pairs,
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    dilation=st.integers(1, 2),
    pool=st.sampled_from([nn.MaxPool2d(2, 1), nn.MaxPool2d(2), nn.AvgPool2d(2, 1), nn.Identity()]),
    sizes=st.lists(st.integers(0, 4), min_size=1, max_size=3),
)
def test_stacked_convolution_sums_equal_opacus_and_a_loop(
    channels, kernel, stride, padding, dilation, pool, sizes
):
    torch.manual_seed(0)
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    body = [nn.Conv2d(channels, 6, kernel, **options), nn.Tanh(), pool]
    body += [nn.Conv2d(6, 24, kernel, stride, padding=(2, 1)), nn.ReLU(), nn.Flatten()]
    width = nn.Sequential(*body)(torch.zeros(1, channels, 9, 10)).shape[1]
    assert_equal_to_both_references(
        nn.Sequential(*body, nn.Linear(width, 3)), (channels, 9, 10), sizes, 0.5
    )


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, rows):
        return self.function(self, rows)


def dense(function, **parts):
    return Net(function, a=nn.Linear(4, 4), b=nn.Linear(4, 3), **parts), (4,), False


def text(function, padding_idx=None, **parts):
    words = nn.Embedding(VOCABULARY, 8, padding_idx=padding_idx)
    return Net(function, words=words, head=nn.Linear(8, 3), **parts), (5,), True


def recurrent(layer):
    return text(lambda m, x: m.head(m.rnn(m.words(x))[0][:, -1]), rnn=layer)


def frozen(case, *names):
    for name, parameter in case[0].named_parameters():
        parameter.requires_grad_(not name.startswith(names))
    return case


def tied():
    case = text(
        lambda m, x: m.out(m.words(x).mean(1).tanh())[:, :3],
        padding_idx=0,
        out=nn.Linear(8, VOCABULARY),
    )
    case[0].out.weight = case[0].words.weight
    return case


def sequence(*layers, shape):
    return nn.Sequential(*layers), shape, False


def packed(model, tokens):
    lengths = (tokens != 0).sum(1).clamp(min=1).cpu()
    sequences = nn.utils.rnn.pack_padded_sequence(model.words(tokens), lengths, True, False)
    return model.head(model.rnn(sequences)[1][0])


def sorted_by_length(model, tokens):
    order = (tokens != 0).sum(1).argsort(descending=True, stable=True)
    return model.head(model.words(tokens[order]).mean(1)[order.argsort()])


def hidden_by_zeros():
    case = dense(lambda m, x: m.b(m.a(x).tanh() @ m.a.weight))
    nn.init.zeros_(case[0].b.weight)
    return case


def tied_and_used_outside():
    case = dense(lambda m, x: m.b(m.c(m.a(x).tanh()) * m.c.bias), c=nn.Linear(4, 4))
    case[0].c.weight = case[0].a.weight
    return case


def trained_norm():
    norm = nn.BatchNorm1d(4)
    norm(torch.randn(8, 4) + 2)
    return dense(lambda m, x: m.b(m.norm(m.a(x))), norm=norm.eval())


def picture(function, **parts):
    return (
        Net(function, a=nn.Conv2d(3, 3, 3, padding=1), b=nn.Linear(3, 3), **parts),
        (3, 4, 4),
        False,
    )


def changed_through_a_view(model, rows):
    hidden = model.a(rows)
    hidden[:, :2].mul_(3)
    return model.b(hidden)


def changed_in_place(model, rows):
    hidden = model.a(rows.mul_(2))
    before = hidden * 2
    hidden[:, 0] = rows[:, 1]
    hidden += before
    return model.b(hidden.unsqueeze_(1).relu_()).squeeze(1)


def partly_without_gradients(model, rows):
    with torch.no_grad():
        gate = model.a(rows).sigmoid()
    return model.b(model.a(rows) * gate + model.a(rows).detach().relu())


def clamped_unseen(model, rows):
    hidden = model.a(rows)
    with torch.no_grad():
        hidden.clamp_(-0.1, 0.1)
    return model.b(hidden)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, values):
        return values.view_as(values)

    @staticmethod
    def backward(_, backprops):
        return -backprops


def with_a_hook_on_a_weight(model, rows):
    weight = model.a.weight * 1
    weight.register_hook(torch.neg)
    return model.b(rows @ weight)


CASES = {
    "changed through a view": ("AutogradBackend", lambda: dense(changed_through_a_view)),
    "changed in place": ("TracedBackend", lambda: dense(changed_in_place)),
    "partly without gradients": ("TracedBackend", lambda: dense(partly_without_gradients)),
    "changed unseen by autograd": ("AutogradBackend", lambda: dense(clamped_unseen)),
    "own backward": ("AutogradBackend", lambda: dense(lambda m, x: m.b(Reversed.apply(m.a(x))))),
    "hook on a weight": ("AutogradBackend", lambda: dense(with_a_hook_on_a_weight)),
    "weight read as a number": (
        "AutogradBackend",
        lambda: dense(lambda m, x: m.b(m.a(x) * m.a.bias[0].item())),
    ),
    "input read by a skip and a relu": (
        "TracedBackend",
        lambda: dense(lambda m, x: m.b((h := m.a(x)).relu() + h + (r := m.a(h).relu()) + m.a(r))),
    ),
    "activations": (
        "TracedBackend",
        lambda: dense(
            lambda m, x: m.b(functional.leaky_relu(0.5 * functional.silu(m.norm(m.a(x))), 0.3)),
            norm=nn.GroupNorm(1, 4),
        ),
    ),
    "products by hand": (
        "TracedBackend",
        lambda: dense(lambda m, x: m.b(torch.addmm(m.a.bias, x, m.a.weight).tanh())),
    ),
    "normalised weight": (
        "TracedBackend",
        lambda: dense(
            lambda m, x: m.b(m.c(x)), c=nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        ),
    ),
    "constant input": (
        "TracedBackend",
        lambda: dense(lambda m, x: m.b(x + m.a(torch.eye(4).to(x)).sum(0) + m.a(m.a.bias))),
    ),
    "residual picture": (
        "TracedBackend",
        lambda: picture(
            lambda m, x: m.b((m.norm(m.c(m.a(x).relu())) + x).relu().mean((2, 3))),
            c=nn.Conv2d(3, 3, 3, padding="same", groups=3, padding_mode="reflect"),
            norm=nn.GroupNorm(3, 3),
        ),
    ),
    "pooling after a relu that is read twice": (
        "TracedBackend",
        lambda: picture(
            lambda m, x: m.b(
                m.pool(h := m.a(x).relu()).mean((2, 3))
                + h.mean((2, 3))
                + m.pool(m.pool(m.a(x).relu())).sum((2, 3))
            ),
            pool=nn.MaxPool2d(2, padding=1),
        ),
    ),
    "groups of channels": (
        "TracedBackend",
        lambda: sequence(
            nn.GroupNorm(1, 2),
            nn.Conv2d(2, 6, 2),
            nn.GroupNorm(2, 6),
            nn.GELU(),
            nn.GroupNorm(3, 6, affine=False),
            nn.Flatten(),
            nn.Linear(36, 3),
            shape=(2, 3, 4),
        ),
    ),
    "convolution used twice": (
        "TracedBackend",
        lambda: picture(lambda m, x: m.b(m.a(m.a(x).tanh()).view(len(x), 3, -1).amax(2))),
    ),
    "frames of a film": (
        "TracedBackend",
        lambda: (
            Net(
                lambda m, x: m.b(m.a(x.flatten(0, 1)).view(len(x), -1)),
                a=nn.Sequential(
                    nn.Conv2d(1, 2, 2), nn.GroupNorm(1, 2), nn.MaxPool2d(2, ceil_mode=True)
                ),
                b=nn.Linear(24, 3),
            ),
            (3, 1, 4, 4),
            False,
        ),
    ),
    "many places": (
        "TracedBackend",
        lambda: sequence(
            nn.Conv2d(7, 15, 3),
            nn.ReLU(),
            nn.ConvTranspose2d(15, 3, 1, bias=False),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            shape=(7, 19, 19),
        ),
    ),
    "trained statistics": ("TracedBackend", trained_norm),
    "packed sequences": ("AutogradBackend", lambda: text(packed, rnn=nn.GRU(8, 8))),
    "rows sorted by length": ("TracedBackend", lambda: text(sorted_by_length)),
    "fault hidden by zero weights": ("TracedBackend", hidden_by_zeros),
    "rows routed by value": (
        "AutogradBackend",
        lambda: dense(lambda m, x: m.b(x.index_put((x[:, 0] >= 0,), m.a(x[x[:, 0] >= 0])))),
    ),
    "functional pooling": (
        "TracedBackend",
        lambda: (
            Net(
                lambda m, x: m.b(torch.flatten(functional.max_pool2d(m.a(x), 3), 1)),
                a=nn.Conv2d(1, 2, 2),
                b=nn.Linear(8, 3),
            ),
            (1, 7, 7),
            False,
        ),
    ),
    "built-in cnn": ("TracedBackend", lambda: (builtin.cnn((1, 28, 28), 3), (1, 28, 28), False)),
    "small cnn": ("TracedBackend", lambda: (builtin.cnn((8, 8), 3), (8, 8), False)),
    "wide": ("TracedBackend", lambda: (builtin.mlp((90,), 3, hidden=[80]), (90,), False)),
    "bare layer": ("TracedBackend", lambda: (nn.Linear(4, 3), (4,), False)),
    "own forward": (
        "TracedBackend",
        lambda: dense(
            lambda m, x: functional.log_softmax(
                m.b(functional.relu(m.a(x.view(x.size(0), -1) / 2))), dim=1
            )
        ),
    ),
    "in place": (
        "TracedBackend",
        lambda: sequence(
            nn.Linear(4, 4),
            nn.ReLU(True),
            nn.Linear(4, 4),
            nn.ELU(inplace=True),
            nn.Linear(4, 3),
            shape=(4,),
        ),
    ),
    "unused layer": ("TracedBackend", lambda: dense(lambda m, x: m.b(x))),
    "frozen first": ("TracedBackend", lambda: frozen(dense(lambda m, x: m.b(m.a(x).tanh())), "a")),
    "frozen parts": (
        "TracedBackend",
        lambda: frozen(dense(lambda m, x: m.b(m.a(x).tanh())), "a.bias", "b.weight"),
    ),
    "norms": (
        "TracedBackend",
        lambda: sequence(
            nn.Conv2d(2, 4, 3, padding="same"),
            nn.GroupNorm(2, 4),
            nn.Flatten(),
            nn.LayerNorm(36),
            nn.Linear(36, 3),
            shape=(2, 3, 3),
        ),
    ),
    "residual": ("TracedBackend", lambda: dense(lambda m, x: m.b(m.a(x).relu_().clone().add_(x)))),
    "layer used twice": ("TracedBackend", lambda: dense(lambda m, x: m.b(m.a(m.a(x).tanh())))),
    "grouped convolution": (
        "TracedBackend",
        lambda: sequence(
            nn.Conv1d(2, 4, 3, groups=2),
            nn.GroupNorm(2, 4),
            nn.Flatten(),
            nn.Linear(12, 3),
            shape=(2, 5),
        ),
    ),
    "embedding": (
        "TracedBackend",
        lambda: text(lambda m, x: m.head(m.words(x).mean(1)), padding_idx=0),
    ),
    "bag": (
        "TracedBackend",
        lambda: text(
            lambda m, x: m.head(m.bag(x)), bag=nn.EmbeddingBag(VOCABULARY, 8, padding_idx=1)
        ),
    ),
    "masked transformer": (
        "TracedBackend",
        lambda: text(
            lambda m, x: m.head(
                m.block(m.words(x), src_key_padding_mask=(x == 0).cumsum(1) > 1).mean(1)
            ),
            block=nn.TransformerEncoder(
                nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True), 1
            ),
        ),
    ),
    "tied": ("TracedBackend", tied),
    "lstm": (
        "TracedBackend",
        lambda: recurrent(nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True)),
    ),
    "gru": (
        "TracedBackend",
        lambda: frozen(recurrent(nn.GRU(8, 8, batch_first=True)), "rnn.weight_hh"),
    ),
    "weight used outside its layer": (
        "TracedBackend",
        lambda: dense(lambda m, x: m.b(m.a(x).tanh() @ m.a.weight)),
    ),
    "bare parameter": (
        "TracedBackend",
        lambda: dense(lambda m, x: m.b(x * m.gain), gain=nn.Parameter(torch.ones(4))),
    ),
    "sequence first": ("TracedBackend", lambda: text(lambda m, x: m.head(m.words(x.T)).mean(0))),
    "attention": (
        "TracedBackend",
        lambda: text(
            lambda m, x: m.head(m.block(m.words(x)).mean(1)),
            block=nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True),
        ),
    ),
    "head tied by hand": (
        "TracedBackend",
        lambda: text(
            lambda m, x: m.head(m.words(x).mean(1)) + (m.words(x)[:, 0] @ m.words.weight.T)[:, :3],
            padding_idx=0,
        ),
    ),
    "positions and a norm beside a bare parameter": (
        "TracedBackend",
        lambda: text(
            lambda m, x: m.head(
                m.norm(m.words(x) * m.gain + m.places(torch.arange(5).to(x)))[:, 2]
            ),
            places=nn.Embedding(5, 8),
            norm=nn.LayerNorm(8),
            gain=nn.Parameter(torch.ones(8)),
        ),
    ),
    "tied to a layer that is used outside": ("TracedBackend", tied_and_used_outside),
    "branches on values": (
        "AutogradBackend",
        lambda: dense(
            lambda m, x: m.b(torch.stack([row * m.gain if row[0] > 0 else row for row in x])),
            gain=nn.Parameter(torch.ones(4)),
        ),
    ),
}


BARE = {  # how many weights no layer knows, so that each row's gradient is written out
    "tied to a layer that is used outside": 4,
    "head tied by hand": 88,
    "bare parameter": 4,
    "normalised weight": 24,
    "constant input": 4,
    "many places": 45,
    "positions and a norm beside a bare parameter": 8,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_model_matches_a_loop_for_records_and_persons(name, device):
    torch.manual_seed(0)
    path, make = CASES[name]
    module, shape, tokens = make()
    for layer in module.modules():  # weights of one and zero would hide mistakes
        if isinstance(layer, nn.GroupNorm | nn.LayerNorm | nn.BatchNorm1d):
            for parameter in layer.parameters():
                nn.init.uniform_(parameter, 0.5, 1.5)
    persons = np.repeat(np.arange(4), [1, 4, 3, 2])
    shards = [
        make_shard(7, shape, tokens=tokens),
        make_shard(0, shape, tokens=tokens),
        make_shard(10, shape, tokens=tokens, seed=1, units=persons),
    ]
    trainer = Trainer(module, cross_entropy(), device=device)
    gradients = [unit_gradients(module, cross_entropy(), shard) for shard in shards]
    norms = np.linalg.norm(gradients[0], axis=1)
    for clip in (float(np.median(norms)), None):
        for found, each in zip(whole_sums(trainer, module, shards, clip), gradients, strict=True):
            assert_close(found, clipped_sum(each, clip))
    assert_close(trainer.gradient_norms(get_weights(module), shards[0]), norms)
    backend = trainer._backend(shards[0], clipped=True)
    assert type(backend).__name__ == path
    assert getattr(backend, "bare_floats", 0) == BARE.get(name, 0)


@pytest.mark.parametrize("clip", [0.5, None])
@pytest.mark.parametrize("broken", [np.nan, np.inf, -1e300])
@pytest.mark.parametrize(
    "name", ["small cnn", "wide", "residual", "bare parameter", "residual picture", "many places"]
)
def test_a_row_that_is_not_finite_counts_as_zero(name, broken, clip):
    torch.manual_seed(0)
    module, shape, _ = CASES[name][1]()
    good = make_shard(4, shape)
    features = good.features.astype(float)
    features[0].flat[1] = broken
    shards = [Shard(features, good.targets), Shard(good.features[1:], good.targets[1:])]
    with_it, without = whole_sums(Trainer(module, cross_entropy()), module, shards, clip)
    assert_close(with_it, without)
    assert_close(without, clipped_sum(unit_gradients(module, cross_entropy(), shards[1]), clip))


@pytest.mark.parametrize("clip", [0.5, None])
@pytest.mark.parametrize("name", ["bare layer", "residual", "bare parameter"])
def test_a_row_whose_gradient_is_not_finite_counts_as_zero(name, clip):
    def loss(outputs, targets):
        return outputs.square().sum(1) / (2 - targets)

    module, shape, _ = CASES[name][1]()
    features = make_shard(4, shape).features
    shards = [Shard(features, np.array([2, 0, 1, 0])), Shard(features[1:], np.array([0, 1, 0]))]
    with_it, without = whole_sums(Trainer(module, loss), module, shards, clip)
    assert np.abs(without).max() > 0
    assert_close(with_it, without)


def test_dropout_does_not_keep_a_transformers_dense_layers_from_book_keeping():
    module, shape, _ = text(
        lambda m, x: m.head(m.block(m.words(x)).mean(1)),
        block=nn.TransformerEncoderLayer(8, 2, 8, dropout=0.5, batch_first=True),
    )
    trainer, shard = Trainer(module, cross_entropy()), make_shard(1, shape, tokens=True)
    assert np.linalg.norm(whole_sums(trainer, module, [shard], 1e-3)) == pytest.approx(1e-3, 1e-3)
    assert not trainer._backend(shard, clipped=True).bare


MOVES = [  # each makes a [rows, 4, 2, 2] tensor of two earlier ones
    lambda m, x, y: m.convolution(x),
    lambda m, x, y: m.dense(x.flatten(1)).view_as(y),
    lambda m, x, y: (x.flatten(1) @ m.dense.weight).view_as(y),
    lambda m, x, y: m.norm(x),
    lambda m, x, y: functional.layer_norm(x, (2, 2), m.norm.weight.view(2, 2)),
    lambda m, x, y: x.relu(),
    lambda m, x, y: m.convolution(x).relu_(),
    lambda m, x, y: functional.max_pool2d(x.relu(), 3, 1, 1),
    lambda m, x, y: x + y,
    lambda m, x, y: m.convolution(x).add_(y),
    lambda m, x, y: x.tanh() * y,
    lambda m, x, y: functional.gelu(x.transpose(2, 3)),
    lambda m, x, y: m.norm(x).add_(x),
    lambda m, x, y: m.norm(m.convolution(x)).mean((-1, 2), keepdim=True) + y,
    lambda m, x, y: functional.adaptive_avg_pool2d(x + y, 1) * x.relu().mean(1)[:, None],
    lambda m, x, y: functional.conv2d(x, m.point.weight, stride=(2, 1)) + y,
    lambda m, x, y: x.detach() + m.norm.bias[:, None, None],
]


@given(
    moves=st.lists(st.tuples(st.sampled_from(MOVES), *[st.integers(0, 9)] * 2), max_size=7),
    clip=st.sampled_from([0.05, None]),
)
def test_any_wiring_is_traced_and_matches_a_loop(moves, clip):
    def wiring(model, rows):
        made = [model.convolution(rows)]
        for move, first, second in moves:
            made.append(move(model, made[~first % len(made)], made[second % len(made)]))
        return model.head((made[-1] + made[len(made) // 2]).flatten(1))

    torch.manual_seed(0)
    parts = {"dense": nn.Linear(16, 16), "head": nn.Linear(16, 3), "norm": nn.GroupNorm(2, 4)}
    parts |= {"convolution": nn.Conv2d(4, 4, 3, padding=1), "point": nn.Conv2d(4, 4, 1)}
    module = Net(wiring, **parts)
    shards = [make_shard(3, (4, 2, 2)), make_shard(4, (4, 2, 2), units=np.array([0, 1, 1, 1]))]
    trainer = Trainer(module, cross_entropy())
    for shard, found in zip(shards, whole_sums(trainer, module, shards, clip), strict=True):
        assert_close(found, clipped_sum(unit_gradients(module, cross_entropy(), shard), clip))
    assert trainer._backend(shards[0], clipped=clip is not None).stacks


@pytest.mark.parametrize(
    ("layer", "sides", "form"),
    [
        (lambda: nn.Conv2d(48, 40, 3, padding=1), (4, 5), "Convolved"),
        (lambda: nn.Conv2d(48, 8, (5, 3), padding=(2, 2)), (2, 3), "Convolved"),
        (lambda: nn.Conv2d(48, 40, (2, 4)), (3, 5), "Convolved"),
        (lambda: nn.Conv1d(48, 40, 9, padding=4), (3,), "Convolved"),
        (lambda: nn.Conv2d(48, 40, 3, stride=2), (5, 5), "OuterProducts"),
        (lambda: nn.Conv2d(48, 40, 3, padding=1), (16, 16), "InParts"),
        (lambda: nn.Conv2d(48, 40, 1, stride=(2, 3)), (30, 31), "InParts"),
        (lambda: nn.Conv1d(48, 40, 1, stride=2), (300,), "InParts"),
        (lambda: nn.Conv2d(48, 48, 3, groups=48), (16, 16), "InParts"),
    ],
)
def test_each_form_of_a_convolutions_gradient_matches_a_loop(monkeypatch, layer, sides, form):
    monkeypatch.setattr(weighted_layers, "_FLOATS_AT_ONCE", 30_000)
    term, forms = weighted_layers.Convolution._term, set()
    spy = lambda *given: forms.add(type(found := term(*given)).__name__) or found  # noqa: E731
    monkeypatch.setattr(weighted_layers.Convolution, "_term", spy)
    torch.manual_seed(0)
    body = nn.Sequential(nn.GroupNorm(1, 48), layer(), nn.Tanh(), nn.Flatten())
    module = nn.Sequential(body, nn.Linear(body(torch.ones(1, 48, *sides)).numel(), 3))
    trainer = Trainer(module, cross_entropy())
    for units in (None, np.array([0, 1, 1, 2, 2])):
        shard = make_shard(5, (48, *sides), units=units)
        gradients = unit_gradients(module, cross_entropy(), shard)
        if units is None:
            shard.features[0, 0, 0], gradients[0] = np.nan, 0
        for clip in (0.1, None):
            (found,) = whole_sums(trainer, module, [shard], clip)
            assert_close(found, clipped_sum(gradients, clip))
    assert form in forms


@pytest.mark.parametrize(
    ("layer", "sides"),
    [
        (lambda: nn.Conv1d(6, 8, 2, stride=2, padding=3, dilation=2), (1,)),
        (lambda: nn.Conv2d(6, 8, 1, stride=(1, 2), padding=1), (3, 1)),
        (lambda: nn.Conv2d(6, 8, 1, stride=2, padding=1), (3, 2)),
    ],
)
def test_a_convolution_that_steps_over_pixels_matches_a_loop(layer, sides):
    torch.manual_seed(0)
    body = nn.Sequential(nn.GroupNorm(1, 6), layer(), nn.Flatten())
    module = nn.Sequential(body, nn.Linear(body(torch.ones(1, 6, *sides)).numel(), 3))
    trainer, shard = Trainer(module, cross_entropy()), make_shard(4, (6, *sides))
    (found,) = whole_sums(trainer, module, [shard], 0.1)
    assert_close(found, clipped_sum(unit_gradients(module, cross_entropy(), shard), 0.1))
    assert trainer._backend(shard, clipped=True).stacks


def test_group_norm_keeps_a_small_variance_beside_a_large_mean():
    torch.manual_seed(0)
    body = nn.Conv2d(2, 4, 1), nn.GroupNorm(2, 4), nn.Flatten()
    module, shard = nn.Sequential(*body, nn.Linear(64, 3)), make_shard(3, (2, 4, 4))
    module[0].bias.data += 50
    (found,) = whole_sums(Trainer(module, cross_entropy()), module, [shard], 0.1)
    assert_close(found, clipped_sum(unit_gradients(module, cross_entropy(), shard), 0.1))


@pytest.mark.filterwarnings("ignore")  # TorchScript is deprecated, but still in use
def test_a_torchscript_layer_matches_a_loop():
    module, shard = nn.Sequential(torch.jit.script(nn.Linear(4, 3))), make_shard(3, (4,))
    (found,) = whole_sums(Trainer(module, cross_entropy()), module, [shard], 0.1)
    assert_close(found, clipped_sum(unit_gradients(module, cross_entropy(), shard), 0.1))


def test_a_draw_from_python_is_made_anew_for_each_row():
    module = Net(
        lambda m, x: m.a(x) * (1 + (m.training and random.random() < 2)), a=nn.Linear(4, 3)
    )
    backend = Trainer(module, cross_entropy())._backend(make_shard(1, (4,)), clipped=True)
    assert type(backend).__name__ == "AutogradBackend"


def test_in_plain_training_a_model_may_count_its_steps():
    def counting(model, rows):
        model.calls += 1
        return model.a(rows)

    module = Net(counting, a=nn.Linear(4, 3), calls=0)
    backend = Trainer(module, cross_entropy())._backend(make_shard(1, (4,)), clipped=False)
    assert type(backend).__name__ == "AutogradBackend"


@pytest.mark.parametrize("clip", [0.5, None])
def test_a_model_with_several_outputs_matches_a_loop(clip):
    def loss(outputs, targets):
        return cross_entropy()(outputs["scores"], targets) + outputs["hidden"].square().sum(1)

    module, shape, _ = dense(lambda m, x: {"hidden": (h := m.a(x)), "scores": m.b(h.relu())})
    shards, trainer = [make_shard(5, shape), make_shard(6, shape, seed=1)], Trainer(module, loss)
    for shard, found in zip(shards, whole_sums(trainer, module, shards, clip), strict=True):
        assert_close(found, clipped_sum(unit_gradients(module, loss, shard), clip))
    assert trainer._backend(shards[0], clipped=True).stacks


def test_long_sequences_through_wide_layers_match_a_loop():
    body = nn.Linear(20, 600), nn.Linear(600, 600), nn.Linear(600, 60), nn.Flatten()
    module, shard = nn.Sequential(*body, nn.Linear(3840, 3)), make_shard(3, (64, 20))
    (found,) = whole_sums(Trainer(module, cross_entropy()), module, [shard], 0.1)
    assert_close(found, clipped_sum(unit_gradients(module, cross_entropy(), shard), 0.1))


def test_a_person_too_large_to_write_out_takes_a_backward_pass(monkeypatch):
    monkeypatch.setattr(traced, "_MOST_FLOATS_A_UNIT", 1)
    module, shape, _ = dense(
        lambda m, x: m.b(x * m.gain.mean(0)), gain=nn.Parameter(torch.rand(2000, 4))
    )
    shard = make_shard(4, shape, units=np.array([0, 1, 1, 1]))
    (found,) = whole_sums(Trainer(module, cross_entropy()), module, [shard], 0.1)
    assert_close(found, clipped_sum(unit_gradients(module, cross_entropy(), shard), 0.1))


@pytest.mark.parametrize("clip", [0.5, None])
def test_large_products_and_padded_pieces_match_a_loop(monkeypatch, clip):
    monkeypatch.setattr(products, "_MOST_RESULT", 40_000)
    module, shard = builtin.mlp((300,), 3, hidden=[200, 200]), make_shard(67, (300,))
    (found,) = whole_sums(Trainer(module, cross_entropy()), module, [shard], clip)
    assert_close(found, clipped_sum(unit_gradients(module, cross_entropy(), shard), clip))


@pytest.mark.parametrize("name", ["norms", "grouped convolution", "tied", "lstm", "bag"])
def test_opacuss_rules_match_a_loop_for_persons(name):
    module, shape, tokens = CASES[name][1]()
    shard = make_shard(6, shape, tokens=tokens, units=np.array([0, 1, 1, 2, 2, 2]))
    trainer = Trainer(module, cross_entropy(), gradients="opacus")
    (found,) = whole_sums(trainer, module, [shard], 0.1)
    assert_close(found, clipped_sum(unit_gradients(module, cross_entropy(), shard), 0.1))


def test_dropout_keeps_a_value_at_its_rate_and_scales_it():
    module = nn.Sequential(nn.Dropout(0.25), nn.Linear(20_000, 1, bias=False))
    shard = Shard(np.ones((1, 20_000)), np.zeros(1))
    (found,) = whole_sums(Trainer(module, lambda o, _: o[:, 0]), module, [shard], 1e6)
    assert np.unique(found) == pytest.approx([0, 4 / 3])
    assert (found == 0).mean() == pytest.approx(0.25, abs=0.02)


def test_a_broken_row_costs_a_person_only_that_row():
    module, shard = nn.Linear(4, 3), make_shard(3, (4,), units=np.zeros(3, int))
    expected = unit_gradients(module, cross_entropy(), make_shard(3, (4,)))[1:].sum(0) / 3
    shard.features[0, 0] = np.nan
    assert_close(whole_sums(Trainer(module, cross_entropy()), module, [shard], 1e3)[0], expected)


def test_unknown_labels_and_tokens_raise_no_error():
    module, shape, _ = CASES["embedding"][1]()
    good = make_shard(3, shape, tokens=True)
    odd = Shard(np.vstack([good.features, [[-4, 99, 1, 2, 3]]]), np.append(good.targets, 7))
    assert_close(*whole_sums(Trainer(module, cross_entropy()), module, [odd, good], 1.0))


@pytest.mark.parametrize("name", ["wide", "small cnn", "embedding", "bare parameter"])
def test_one_person_with_500_rows_moves_a_step_by_at_most_the_clip_norm(name):
    module, shape, tokens = CASES[name][1]()
    units = np.append(np.arange(20), np.full(500, 20))
    everyone = make_shard(520, shape, tokens=tokens, units=units)
    everyone.targets[20:] = 0
    others = Shard(everyone.features[:20], everyone.targets[:20], units[:20])
    with_them, without = whole_sums(
        Trainer(module, cross_entropy()), module, [everyone, others], 0.1
    )
    assert np.linalg.norm(with_them - without) == pytest.approx(0.1, rel=1e-4)


def test_huge_gradients_that_nearly_cancel_are_still_clipped():
    module = builtin.linear((64,), 64)
    rng = np.random.default_rng(0)
    shards = []
    for _ in range(50):
        row, target = rng.normal(size=64) * 1e3, rng.normal(size=64)
        rows = np.stack([row, row + rng.normal(size=64) * 0.05])
        shards.append(Shard(rows, np.stack([target, -target]), np.zeros(2, int)))
    sums = whole_sums(Trainer(module, squared_error), module, shards, 1.0)
    assert 0 < np.linalg.norm(sums, axis=1).max() <= 1.0


@pytest.mark.parametrize("units", [None, np.repeat(np.arange(150), [1, 2, 3] * 50)])
def test_sampled_batches_split_into_pieces_sum_the_sampled_units(monkeypatch, units):
    monkeypatch.setattr(stacks, "rows_a_piece", lambda *_: 14)
    module = builtin.mlp((30,), 3, hidden=[4])
    shards = [make_shard(300, (30,), seed=seed, units=units) for seed in range(2)]

    def jobs():
        return [
            Job(shard, StepPlan(0.2, 1, 0.0, 0.5), SecretStream.from_seed(k))
            for k, shard in enumerate(shards)
        ]

    sums = Trainer(module, cross_entropy()).noisy_sums(get_weights(module), jobs())
    for job, found in zip(jobs(), sums, strict=True):
        taken = poisson_sample([job], np.array([1])).unit
        assert_close(
            found, clipped_sum(unit_gradients(module, cross_entropy(), job.shard)[taken], 0.5)
        )


@pytest.mark.parametrize(
    ("loss", "outputs"),
    [
        (cross_entropy([0.5, 2.0, 0.0]), 3),
        (squared_error, 1),
        (lambda outputs, targets: (outputs[:, 0] - targets).abs(), 1),
    ],
)
def test_weighted_squared_and_users_losses_match_a_loop(loss, outputs):
    module, shards = (
        builtin.mlp((4,), outputs, hidden=[5]),
        [make_shard(rows, (4,)) for rows in (6, 8)],
    )
    for shard, found in zip(
        shards, whole_sums(Trainer(module, loss), module, shards, 0.8), strict=True
    ):
        assert_close(found, clipped_sum(unit_gradients(module, loss, shard), 0.8))


@pytest.mark.parametrize("device", DEVICES)
def test_reduced_precision_set_by_the_caller_does_not_reach_clipping(device):
    module, shard = builtin.mlp((256,), 3, hidden=[256]), make_shard(64, (256,))
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, dtype=torch.bfloat16):
            (found,) = whole_sums(
                Trainer(module, cross_entropy(), device=device), module, [shard], 0.5
            )
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close(found, clipped_sum(unit_gradients(module, cross_entropy(), shard), 0.5))


def zeroed_linear(inputs, outputs, bias=True):
    module = nn.Linear(inputs, outputs, bias)
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


def test_cancelling_rows_are_clipped_in_a_wide_layer_whose_roundings_all_lean_one_way():
    module, rng, shards = zeroed_linear(8192, 16), np.random.default_rng(0), []
    for _ in range(12):
        row, target = np.full(8192, rng.uniform(1e3, 2e3)), rng.normal(size=16)
        rows = np.stack([row, row * rng.uniform(1.001, 1.006)])
        shards.append(Shard(rows, np.stack([target, -target]), np.zeros(2, int)))
    sums = whole_sums(Trainer(module, squared_error), module, shards, 1.0)
    assert 0 < np.linalg.norm(sums, axis=1).max() <= 1.0


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(("feature", "target"), [(1e18, 1e-23), (1e-23, 5e17)])
def test_a_factor_whose_square_underflows_hides_no_gradient(bias, rows, feature, target):
    module = zeroed_linear(64, 64, bias)
    shard = Shard(np.full((rows, 64), feature), np.full((rows, 64), target), np.zeros(rows, int))
    sums = whole_sums(Trainer(module, squared_error), module, [shard], 1e-4)
    assert np.linalg.norm(sums) <= 1.00001e-4


def test_asked_for_opacus_every_layer_goes_through_its_rules(monkeypatch):
    rule, layers = GradSampleModule.GRAD_SAMPLERS[nn.Linear], set()
    spy = lambda layer, *rest: layers.add(layer.out_features) or rule(layer, *rest)  # noqa: E731
    monkeypatch.setitem(GradSampleModule.GRAD_SAMPLERS, nn.Linear, spy)
    module, shard = builtin.mlp([5], 3, hidden=(7,)), make_shard(20, [5])
    (found,) = whole_sums(
        Trainer(module, cross_entropy(), gradients="opacus"), module, [shard], 0.5
    )
    assert_close(found, opacus_sum(module, shard, 0.5))
    assert layers == {7, 3}


def test_asked_for_opacus_a_model_without_its_rules_is_refused():
    from fedsim.errors import InputError

    module = nn.Sequential(nn.Linear(5, 3), nn.PReLU())
    with pytest.raises(InputError, match="Opacus has no rule"):
        Trainer(module, cross_entropy(), gradients="opacus").check(make_shard(4, [5]), private=True)
