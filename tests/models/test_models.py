import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import nn

from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import Job, Shard, StepPlan, Trainer, cross_entropy, get_weights
from fedsim.errors import InputError
from fedsim.models import (
    ModelSettings,
    build_model,
    check_model,
    load_weights,
    outputs_of,
    save_weights,
)
from fedsim.settings import parse


def build(shape=(4,), outputs=2, seed=0, private=True, **settings):
    settings = parse(ModelSettings, settings, source="model")
    return build_model(settings, input_shape=shape, outputs=outputs, seed=seed, private=private)


def check(module, shape=(4,), dtype=float, private=True):
    examples = {
        "example_features": np.zeros((0, *shape), dtype),
        "example_targets": np.zeros(0, int),
    }
    check_model(module, cross_entropy(), **examples, private=private, outputs=2)


def normalised(inputs, outputs, affine=True):
    return nn.Sequential(
        nn.Linear(inputs, 32),
        nn.BatchNorm1d(32, affine=affine),
        nn.ReLU(inplace=True),
        nn.Linear(32, outputs),
    )


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, rows):
        return self.function(self, rows)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)
        self.head.weight = self.words.weight
        self.rnn, self.unused = nn.LSTM(8, 8, batch_first=True), nn.Linear(2, 2)
        self.block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, tokens):
        return self.head(self.block(self.rnn(self.words(tokens))[0]).mean(1))[:, :2]


def test_models_depend_on_the_seed_alone_and_leave_the_global_generator():
    before = torch.get_rng_state()
    first, again, other = (get_weights(build(hidden=[3], seed=seed)) for seed in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), before)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert len(first) == 5 * 3 + 4 * 2
    assert not get_weights(build()).any()


def test_the_cnn_for_28_by_28_has_26010_weights():
    assert len(get_weights(build((1, 28, 28), 10, kind="cnn"))) == 26_010


@pytest.mark.parametrize(
    "shape", [(4, 5), (1, 8, 8), (2, 19, 19), (21, 20), (3, 32, 32), (3, 97, 64)]
)
@pytest.mark.parametrize("kind", ["mlp", "cnn"])
def test_images_of_any_size_fit(kind, shape):
    module = build(shape, kind=kind)
    check(module, shape)
    assert outputs_of(module, np.zeros((3, *shape))).shape == (3, 2)


def test_built_in_models_do_not_import_opacus():
    code = (
        "import sys; from fedsim.models import ModelSettings; import fedsim.dp.sgd.settings\n"
        "assert 'torch' not in sys.modules\n"
        "from fedsim.models import *; import fedsim.dp.sgd.optimizers, fedsim.dp.sgd.noise\n"
        "build_model(ModelSettings(), input_shape=(3,), outputs=2, seed=0, private=True)\n"
        "assert 'opacus' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("private", [True, False])
@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_becomes_a_group_norm_that_keeps_the_signal(affine, private):
    module = build(
        factory=lambda inputs, outputs: normalised(inputs, outputs, affine), private=private
    )
    check(module)
    assert isinstance(module[1], nn.GroupNorm)
    assert not list(module.buffers())
    assert outputs_of(module, np.eye(4)).std(0).min() > 0.01


def test_a_frozen_batch_norm_keeps_its_pretrained_statistics(tmp_path):
    pretrained = normalised(4, 2)
    pretrained(torch.randn(50, 4) + 3)
    save_model(pretrained, tmp_path / "start.safetensors")
    settings = {"factory": normalised, "weights": tmp_path / "start.safetensors"}
    module = build(**settings, frozen=["0", "1."])
    check(module)
    assert len(get_weights(module)) == 66
    np.testing.assert_array_equal(outputs_of(module, np.eye(4)), outputs_of(pretrained, np.eye(4)))
    assert torch.equal(build(**settings)[0].weight, pretrained[0].weight)


def test_a_text_model_trains_and_its_file_fits_the_plain_module(tmp_path):
    module = build((5,), factory=Text)
    check(module, (5,), int)
    tokens = np.random.default_rng(0).integers(0, 9, (6, 5))
    job = Job(Shard(tokens, tokens[:, 0] % 2), StepPlan(1.0, 1, 0.0, 1.0), SecretStream())
    (update,) = Trainer(module, cross_entropy()).train(get_weights(module), [job])
    assert 0 < np.linalg.norm(update) <= 1
    save_weights(module, tmp_path / "model.safetensors")
    plain = Text()
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    np.testing.assert_array_equal(outputs_of(plain, tokens), outputs_of(module, tokens))
    assert plain.training


def test_lazy_layers_and_import_paths_work():
    assert len(get_weights(build(factory=lambda outputs: nn.LazyLinear(outputs)))) == 10
    assert len(get_weights(build((2, 3), factory="fedsim.models.builtin:linear"))) == 14


def test_outputs_come_in_batches_for_any_number_of_rows():
    module, rows = build(hidden=[3]), np.random.default_rng(0).normal(size=(9000, 4))[::-1]
    expected = module(torch.tensor(rows.copy()).float()).detach()
    np.testing.assert_allclose(outputs_of(module, rows), expected, atol=1e-6)
    assert outputs_of(module, rows[:0]).shape == (0, 2)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.BatchNorm1d(4, affine=False), r"'1' \(BatchNorm1d\) mixes"),
        (nn.Softmax(dim=0), r"'1' \(Softmax\) mixes"),
        (nn.TransformerEncoderLayer(4, 1, 4), "'1.*mixes"),
        (Apply(lambda m, x: x - x.mean(0).detach() * m.training), r"'1' \(Apply\) mixes"),
        (Apply(lambda m, x: x / len(x)), "'1'.*mixes"),
        (Apply(lambda m, x: x + torch.arange(len(x))[:, None]), "'1'.*mixes"),
        (Apply(lambda m, x: x + 0 * m.mean.add_(x.detach().mean(0))), "'1'.*changes '1.mean'"),
    ],
)
def test_layers_that_let_rows_affect_each_other_are_refused_only_under_privacy(layer, message):
    module = nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 2))
    check(module, private=False)
    with pytest.raises(InputError, match=message):
        check(module)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: build(kind="cnn"), "needs images"),
        (lambda: build(hidden=[0]), "hidden.0"),
        (lambda: build(hidden=[10**5, 10**5]), "limit"),
        (lambda: build(factory="nowhere:net"), "Cannot import"),
        (lambda: build(factory=lambda width: None), "width.*input_shape"),
        (lambda: build(factory=lambda: 3), "must return an nn.Module"),
        (lambda: build(factory=lambda: nn.Embedding(3, 2, max_norm=1)), "max_norm"),
        (lambda: build(factory=Text, frozen=["word"]), "Did you mean 'words'"),
        (lambda: build(frozen=["0"]), "no trainable"),
        (lambda: build(weights="missing.safetensors"), "Cannot read"),
        (lambda: check(nn.Sequential(nn.Linear(4, 3), nn.Linear(5, 2))), r"'1' \(Linear\) fails"),
        (lambda: check(nn.Linear(4, 3)), r"gives \[3\]"),
        (lambda: check(nn.Sequential(nn.Linear(4, 2), nn.Sigmoid(), nn.ReLU(True))), "inplace"),
    ],
)
def test_mistakes_get_a_clear_error(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()


def test_weights_that_do_not_fit_change_nothing(tmp_path):
    path, module = tmp_path / "model.safetensors", build(hidden=[3])
    before = get_weights(module)
    save_weights(build(hidden=[3], outputs=5, seed=1), path)
    with pytest.raises(InputError, match=r"'2\.\w+' has shape \[5"):
        load_weights(module, path)
    torch.save(module.state_dict(), path)
    with pytest.raises(InputError, match="Cannot read"):
        load_weights(module, path)
    assert np.array_equal(get_weights(module), before)


@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
def test_scoring_takes_an_unknown_token_for_the_nearest(table):
    module = nn.Sequential(table(5, 2), nn.Flatten())
    unknown, nearest = np.array([[5, 1], [-3, 99]]), np.array([[4, 1], [0, 4]])
    np.testing.assert_array_equal(outputs_of(module, unknown), outputs_of(module, nearest))
    with pytest.raises((IndexError, RuntimeError)):  # the module itself is left as it was
        module(torch.tensor(unknown))


def test_scoring_sizes_its_batches_by_the_widest_layer():
    module, sizes = nn.Sequential(nn.Linear(1, 900_000), nn.Linear(900_000, 1)), []
    module[0].register_forward_hook(lambda layer, inputs, output: sizes.append(output.numel()))
    assert outputs_of(module, np.ones((40, 1), np.float32)).shape == (40, 1)
    assert max(sizes) * 4 < 70e6
