"""The trainer on a lazily read Dataset: right sums, and no example with a hold on another."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedsim.dp import SecretStream, sgd
from fedsim.dp.sgd.modules.example_runner import usual_loss

CLIP = 0.05
CALLS = []
MODULE_RNG = np.random.default_rng(0)


class Reader(nn.Module):
    """Takes ragged tokens and an optional extra input, by position or by name."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)

    def forward(self, tokens, extra=0.0):
        return self.head(self.table(tokens).mean(1) + extra)


def cnn():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def clipped_sum(module, items, loss=usual_loss, *, clip=CLIP, **options):
    shard = sgd.DatasetShard(items, **options)
    job = sgd.Job(shard, sgd.StepPlan(1.0, 1, clip_norm=clip), SecretStream.from_seed(0))
    return sgd.Trainer(module, loss).noisy_sums(sgd.get_weights(module), [job])[0]


def by_hand(module, losses, clip=CLIP):
    total = 0
    for loss in losses:
        flat = torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*module.parameters()])])
        total = total + flat * min(1, (clip or np.inf) / float(flat.norm()))
    return pytest.approx(total.numpy(), abs=1e-6, rel=1e-4)


def entropy(outputs, label):
    return functional.cross_entropy(outputs, torch.tensor([label]))


@pytest.mark.parametrize("clip", [CLIP, None])
@pytest.mark.parametrize(
    "form",
    [
        lambda tokens, label: ((tokens, 0.5), label),
        lambda tokens, label: (np.array(tokens, np.int32), torch.tensor(0.5).double(), label),
        lambda tokens, label: ({"extra": 0.5, "tokens": tokens}, np.int8(label)),
        lambda tokens, label: {
            "text": "hi",
            "id": 7,
            "tokens": tokens,
            "extra": 0.5,
            "labels": label,
        },
        lambda tokens, label: {"tokens": torch.tensor(tokens), "extra": 0.5, "label": label},
    ],
)
def test_ragged_items_of_each_form_match_a_plain_loop(form, clip):
    module, rows = Reader(), [([1], 0), ([2, 3, 4], 2), ([8, 8], 1)]
    losses = (entropy(module(torch.tensor([tokens]), 0.5), label) for tokens, label in rows)
    assert clipped_sum(module, [form(*row) for row in rows], clip=clip) == by_hand(
        module, losses, clip
    )


@pytest.mark.parametrize("clip", [CLIP, None])
def test_images_of_several_shapes_match_a_plain_loop(clip):
    module, shapes = cnn(), [(5, 5), (6, 6), (5, 7), (5, 5), (6, 6), (5, 5)]
    items = [(torch.randn(1, *shape), number % 2) for number, shape in enumerate(shapes)]
    losses = (entropy(module(image[None]), label) for image, label in items)
    assert clipped_sum(module, items, clip=clip) == by_hand(module, losses, clip)


def test_sequences_of_one_length_are_run_together_whatever_their_masks_hold():
    class Masked(Reader):
        def forward(self, tokens, mask):
            CALLS.append(1)
            if not torch.compiler.is_compiling() and mask.all():  # a short cut, as transformers'
                return super().forward(tokens)
            return self.head((self.table(tokens) * mask[..., None]).mean(1))

    module, rows = Masked(), [([1 + k % 8, 2, 3][: 2 + k % 2], k % 3) for k in range(20)]
    items = [{"tokens": t, "mask": [int(e != 3) for e in t], "labels": label} for t, label in rows]
    found = clipped_sum(module, items)
    assert len(CALLS) == 4  # two tries at a trace for each length
    batches = ([torch.tensor([item[name]]) for name in ("tokens", "mask")] for item in items)
    losses = (entropy(module(*each), label) for each, (_, label) in zip(batches, rows, strict=True))
    assert found == by_hand(module, losses)


@pytest.mark.parametrize("dropout", [nn.Dropout, nn.AlphaDropout])
def test_examples_that_run_together_each_draw_their_own_dropout(dropout):
    module = nn.Sequential(nn.Linear(4, 50), dropout(0.5), nn.Linear(50, 2))
    item = torch.ones(4), 1
    first, second = clipped_sum(module, [item, None]), clipped_sum(module, [None, item])
    assert clipped_sum(module, [item, item]) == pytest.approx(first + second, abs=1e-7)
    assert np.linalg.norm(first - second) > CLIP / 4


def test_the_traces_of_many_lengths_share_one_copy_of_the_frozen_weights():
    module = nn.Sequential(nn.Embedding(9, 512), nn.Linear(512, 512).requires_grad_(False))
    shard = sgd.DatasetShard([([1] * length, [2] * length) for length in (8, 9, 10)])
    trainer, plan = sgd.Trainer(module, usual_loss), sgd.StepPlan(1.0, 1, clip_norm=CLIP)
    trainer.noisy_sums(sgd.get_weights(module), [sgd.Job(shard, plan, SecretStream())])
    backend = trainer._backend(shard, clipped=True)
    traces = [backend._backend_for(backend._form(shard.read(unit, 0))) for unit in range(3)]
    dense = [layer for each in traces for layer in each.layers if type(layer).__name__ == "Dense"]
    assert len(dense) == 3 and len({layer._weights.data_ptr() for layer in dense}) == 1
    tables = [each.layers[1]._weights.is_meta for each in traces]
    assert tables == [True, True, False]  # only the last holds on to the trainer's weights


def test_the_usual_loss_follows_the_targets_shape():
    scores, labels = torch.randn(1, 3, 3), torch.tensor([[2, -100, 0]])
    assert usual_loss(scores, labels)[0] == pytest.approx(
        functional.cross_entropy(scores[0], labels[0])
    )
    pixels, mask = torch.randn(1, 2, 2, 2), torch.tensor([[[0, 1], [1, 1]]])
    for each in (mask, mask[:, None]):
        assert usual_loss(pixels, each)[0] == pytest.approx(functional.cross_entropy(pixels, mask))
    assert usual_loss(torch.zeros(1, 1), torch.tensor([1])) == pytest.approx(np.log(2))
    assert usual_loss(torch.ones(1, 2), torch.tensor([[0.0, 3.0]])) == 5


class Items:
    def __init__(self, items):
        self.items, self.read = items, []

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.read.append(index)
        if isinstance(self.items[index], Exception):
            raise self.items[index]
        return self.items[index]


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize("side", [5, 7])  # square images are run together, and others alone
@pytest.mark.parametrize(
    "broken",
    [
        lambda image: OSError("no such file"),
        lambda image: None,
        lambda image: (image * torch.nan, 1),
        lambda image: (image, 99),
        lambda image: (torch.tensor([1j, 2j]), 1),
        lambda image: (image, "cat"),
        lambda image: (image.expand(3, -1, -1), 1),
    ],
)
def test_an_item_that_fails_is_a_blank(broken, side, place):
    module, loss = cnn(), nn.CrossEntropyLoss(reduction="none")
    items = [(torch.randn(1, 5, side), number % 2) for number in range(3)]
    expected = by_hand(module, (entropy(module(image[None]), label) for image, label in items))
    items.insert(place, broken(items[0][0]))
    assert clipped_sum(module, Items(items), loss) == expected


class Jitter:
    """How much it draws depends on the item."""

    def __init__(self):
        self.own = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
        self.torchs = torch.Generator()

    def __call__(self, draws):
        sources = (*self.own, random, np.random, MODULE_RNG)
        drawn = [sum(each.random() for _ in range(draws)) for each in sources]
        return [*drawn, *(float(torch.rand(draws, generator=g).sum()) for g in (None, self.torchs))]


class Augmented:
    def __init__(self, draws):
        self.draws, self.jitter, self.seen = draws, Jitter(), []

    def __len__(self):
        return len(self.draws)

    def __getitem__(self, index):
        self.seen.append(self.jitter(self.draws[index]))
        return self.seen[-1], 1


def test_no_items_draws_shift_anothers_and_all_differ():
    module, first, second = nn.Linear(8, 2), Augmented([1, 1, 1]), Augmented([5, 1, 1])
    before = random.getstate(), MODULE_RNG.bit_generator.state
    gap = clipped_sum(module, first) - clipped_sum(module, second)
    assert first.seen[1:] == second.seen[1:] and np.linalg.norm(gap) <= 2 * CLIP
    assert len(np.unique(first.seen)) == 3 * 8
    assert before == (random.getstate(), MODULE_RNG.bit_generator.state)


def test_augmentation_follows_from_the_secret_stream_and_changes_each_step():
    module, plan, seen = nn.Linear(8, 2), sgd.StepPlan(1.0, 2, 1.0, CLIP), []
    for _ in range(2):
        torch.manual_seed(0)
        job = sgd.Job(sgd.DatasetShard(dataset := Augmented([1])), plan, SecretStream())
        sgd.Trainer(module, usual_loss).train(sgd.get_weights(module), [job])
        seen += dataset.seen
    assert len(np.unique(seen)) == 4 * 8


def test_collation_is_given_each_item_alone():
    def pad(items):
        sizes.append(len(items))
        tokens = nn.utils.rnn.pad_sequence([torch.tensor(each) for each, _ in items], True)
        return tokens, torch.tensor([label for _, label in items])

    module, sizes, items = Reader(), [], [([1], 0), ([2, 3, 4], 2)]
    assert clipped_sum(module, items, collate=pad) == pytest.approx(clipped_sum(module, items))
    assert sizes == [1, 1]


@pytest.mark.parametrize("width", [4, 1 << 17])
def test_a_model_keeps_nothing_of_one_item_and_changes_none(width):
    class Hoarder(Reader):
        def __init__(self):
            super().__init__()
            self.codes, self.calls = nn.Parameter(torch.zeros(width), requires_grad=False), 0

        def forward(self, tokens):
            outputs = super().forward(tokens.clone(), self.codes[:4] + self.calls)
            self.codes.data.add_(tokens.sum())
            self.calls += 1
            tokens.zero_()
            return outputs

    module, items = Hoarder(), [(torch.tensor([5, 6]), 0), (torch.tensor([2]), 1)]
    apart = sum(clipped_sum(module, [each]) for each in items)
    assert clipped_sum(module, items) == pytest.approx(apart, abs=1e-7)
    assert items[0][0].tolist() == [5, 6] and apart.any()


def test_only_the_poisson_sample_is_read_and_an_empty_one_is_noised():
    module, dataset = Reader(), Items([{"tokens": [1], "labels": 0}] * 50)
    plan = sgd.StepPlan(sampling_rate=0.02, steps=1, noise_multiplier=2.0, clip_norm=CLIP)
    trainer, sizes, empty = sgd.Trainer(module, usual_loss), [], []
    for seed in range(300):
        job = sgd.Job(sgd.DatasetShard(dataset), plan, SecretStream.from_seed(seed))
        (total,) = trainer.noisy_sums(sgd.get_weights(module), [job])
        sizes.append(len(dataset.read))
        empty += [] if dataset.read else [total]
        dataset.read.clear()
    assert np.mean(sizes) == pytest.approx(1, abs=0.2)
    assert np.var(sizes) == pytest.approx(0.98, abs=0.3)
    assert np.std(empty) == pytest.approx(2 * CLIP, rel=0.04)


def test_arrays_and_a_dataset_of_them_take_the_same_steps():
    module, features, labels = nn.Linear(3, 2), torch.randn(40, 3), torch.arange(40) % 2
    shards = sgd.Shard(features, labels), sgd.DatasetShard([*zip(features, labels, strict=True)])
    plan = sgd.StepPlan(sampling_rate=1.0, steps=5, clip_norm=0.5)
    jobs = [sgd.Job(each, plan, SecretStream(), 0.3) for each in shards]
    arrays, lazily = sgd.Trainer(module, sgd.cross_entropy()).train(sgd.get_weights(module), jobs)
    assert lazily == pytest.approx(arrays, abs=1e-6) and arrays.any()


def test_a_gradient_of_millions_of_weights_is_cut_to_the_clip_norm():
    class Wide(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(torch.zeros(3_000_001))

        def forward(self, rows):
            return rows * self.weights

    row = torch.full((3_000_001,), 0.1)
    row[:100] = 100  # after these, a plain running sum of squares is far off
    total = clipped_sum(Wide(), [(row, 0)], lambda outputs, _: outputs.sum(1))
    assert np.linalg.norm(total.astype(float)) == pytest.approx(CLIP, rel=1e-4)
