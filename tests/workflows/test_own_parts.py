"""A user's own model, loss and strategy in a federated run."""

import json
import math
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedsim
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd import Recipe, train_private
from fedsim.errors import InputError
from fedsim.models import outputs_of, save_weights

SECRET = {"privacy__unit": "site", "privacy__noise": "central", "strategy__fraction": 0.5}


def test_a_loss_is_given_one_row_at_a_time(simulate, weights_of):
    def plain(outputs, targets):
        return functional.cross_entropy(outputs, targets, reduction="none")

    def large_batches_count_double(outputs, targets):
        return plain(outputs, targets) * (2 if len(targets) > 10 else 1)

    first, second = (
        weights_of(simulate(training__loss=loss, reproducible=True))
        for loss in (plain, large_batches_count_double)
    )
    np.testing.assert_array_equal(first, second)


def test_held_out_rows_are_scored_one_at_a_time(simulate):
    class Contrary(nn.Linear):
        def forward(self, rows):
            return super().forward(rows) * (-1 if len(rows) > 10 else 1)

    first, second = (
        simulate(model__factory=lambda inputs, kind=kind: kind(inputs, 2), reproducible=True)
        for kind in (nn.Linear, Contrary)
    )
    # One row that rounds into another bin moves the slope of so few rows by more than this.
    found = [{**each.noised_score.metrics, "calibration_slope": 0} for each in (first, second)]
    assert found[0] == pytest.approx(found[1], abs=0.02)


def test_no_file_has_the_time_that_a_secret_cohort_took(simulate, tmp_path):
    simulate(**SECRET, out=tmp_path / "run")
    logged = [json.loads(line) for line in (tmp_path / "run/rounds.jsonl").read_text().splitlines()]
    assert logged == json.loads((tmp_path / "run/result.json").read_text())["rounds"]
    hints = ("seconds", "participants", "dropped", "bytes")
    assert [record[name] for record in logged for name in hints] == [None] * 12
    for page in ("report.html", "model/statement.html"):
        assert " seconds" not in (tmp_path / "run" / page).read_text()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)

    def forward(self, images):
        return (self.norm(self.conv(images)) + images).relu_()


def resnet():
    stem = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    return nn.Sequential(*stem, Block(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))


IMAGES = (
    np.random.default_rng(0).normal(3, 2, (120, 1, 6, 6)).astype(np.float32),
    np.arange(120) % 2,
)
STILL = {"rounds": 1, "training__learning_rate": 1e-12}


@pytest.fixture
def pretrained():
    torch.manual_seed(0)
    network = resnet()
    for _ in range(10):
        network(torch.tensor(IMAGES[0]))
    return network


def assert_predicts_as(module, pretrained):
    original = resnet()
    original.load_state_dict(module.state_dict())
    for each in (module, original):
        expected = outputs_of(pretrained, IMAGES[0])
        np.testing.assert_allclose(outputs_of(each, IMAGES[0]), expected, atol=1e-5)


@pytest.mark.parametrize("epsilon", [1, math.inf])
def test_central_training_keeps_pretrained_statistics(pretrained, epsilon):
    terms = {"model": pretrained, "features": IMAGES[0], "targets": IMAGES[1], "epsilon": epsilon}
    still = train_private(**terms, recipe=Recipe(epochs=1, learning_rate=1e-12))
    assert_predicts_as(still.model, pretrained)
    assert "BatchNorm2d keeps the statistics that it came with, frozen, in '1'" in str(still)
    moved = train_private(**terms, recipe=Recipe(epochs=1)).model[1]
    assert torch.equal(moved.running_var, pretrained[1].running_var)
    assert (moved.weight != pretrained[1].weight).all()


@pytest.mark.parametrize("from_file", [False, True])
def test_a_run_keeps_pretrained_statistics(simulate, pretrained, tmp_path, from_file):
    save_weights(pretrained, tmp_path / "start.safetensors")
    model = {"factory": resnet, "weights": tmp_path / "start.safetensors"}
    model = model if from_file else {"factory": lambda: pretrained}
    simulate(IMAGES, model=model, **STILL, out=tmp_path / "run")
    assert_predicts_as(fedsim.load_model(tmp_path / "run", factory=resnet).module, pretrained)


def test_a_swapped_layer_is_reported_and_opens_as_it_was_saved(simulate, pretrained, tmp_path):
    result = simulate(IMAGES, model__factory=resnet, **STILL, out=tmp_path / "run")
    central = train_private(model=resnet(), features=IMAGES[0], targets=IMAGES[1], epsilon=1)
    (note,) = central.notes
    assert note.endswith("was replaced by GroupNorm, in '1', '3.norm'.")
    assert note in result.notes
    opened = fedsim.load_model(tmp_path / "run", factory=lambda: pretrained)
    np.testing.assert_array_equal(
        opened.predict_proba(IMAGES[0]), result.model.predict_proba(IMAGES[0])
    )


COUNTS = np.random.default_rng(0).integers(0, 3, (400, 3))
LABELS = (COUNTS[:, 0] > 0).astype(int)


def locked():
    network = nn.Sequential(nn.Linear(3, 2))
    network.lock, network[0].helpers = threading.Lock(), {"rows": (row for row in "ab")}
    return network


def weight_normed():
    with warnings.catch_warnings(action="ignore"):
        return nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2)))


def lazy():
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(2))


class OneHot(nn.Linear):
    def forward(self, tokens):
        return super().forward(functional.one_hot(tokens, 3).flatten(1).float())


def binary(outputs, targets):
    return functional.binary_cross_entropy_with_logits(
        outputs.squeeze(), targets.float(), reduction="none"
    )


LEARNERS = {
    "a dense layer": (lambda: nn.Linear(3, 2), None),
    "an embedding": (
        lambda: nn.Sequential(nn.Embedding(3, 2), nn.Flatten(), nn.Linear(6, 2)),
        None,
    ),
    "one-hot": (lambda: OneHot(9, 2), None),
    "a lock": (locked, None),
    "weight_norm": (weight_normed, None),
    "parametrised": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), None),
    "lazy layers": (lazy, None),
    "one logit": (lambda: nn.Linear(3, 1), nn.BCEWithLogitsLoss(reduction="none")),
    "one logit, squeezed": (lambda: nn.Linear(3, 1), binary),
    "one probability": (
        lambda: nn.Sequential(nn.Linear(3, 1), nn.Sigmoid(), nn.Flatten(0)),
        nn.BCELoss(reduction="none"),
    ),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_models_of_every_make_learn_centrally_from_whole_numbers(name):
    torch.manual_seed(0)
    make, loss = LEARNERS[name]
    trained = train_private(
        model=make(),
        features=COUNTS,
        targets=LABELS,
        loss=loss,
        epsilon=30,
        recipe=Recipe(epochs=12, learning_rate=0.3),
        stream=SecretStream.from_seed(0),
    )
    assert (outputs_of(trained.model, COUNTS, classes=2).argmax(1) == LABELS).mean() > 0.95


@pytest.mark.parametrize("name", [*LEARNERS, "built in"])
def test_models_of_every_make_learn_across_sites_from_whole_numbers(simulate, tmp_path, name):
    make, loss = LEARNERS.get(name, (None, None))
    simulate(
        (COUNTS, LABELS),
        model__factory=make,
        training={"loss": loss, "sampling_rate": 0.5, "local_steps": 8, "learning_rate": 1.5},
        partition__sites=2,
        privacy__epsilon=30,
        report__pages=False,
        reproducible=True,
        out=tmp_path,
    )
    chances = fedsim.load_model(tmp_path, factory=make).predict_proba(COUNTS)[:, 1]
    assert chances[LABELS == 0].mean() < 0.35
    assert chances[LABELS == 1].mean() > 0.8


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"features": [[1.0, 2.0, 3.0], [1.0]]}, "one shape"),
        ({"features": [torch.ones(3), torch.ones(1)]}, "one shape"),
        ({"features": np.array([[1.0, 2.0, 3.0], [1.0]], object)}, "must be numbers"),
        ({"targets": [[0], [0, 1]]}, "one shape"),
        ({"model": nn.ModuleDict({"head": nn.LazyLinear(2)})}, "lazy layers"),
    ],
)
def test_ragged_rows_and_shapeless_layers_get_a_clear_error(mistake, message):
    terms = {"model": nn.Linear(3, 2), "features": np.ones((2, 3)), "targets": [0, 1], "epsilon": 1}
    with pytest.raises(InputError, match=message):
        train_private(**terms | mistake)
