"""Held-out scores from one noised sum, against the exact ones."""

import numpy as np
import pytest
from scipy.special import expit

from fedsim.clients.training.scorecard import CELL, scorecard_for
from fedsim.data.encoding import Encoder
from fedsim.data.encoding.baseline import Baseline
from fedsim.data.encoding.columns import Scale
from fedsim.data.follow_up import signed
from fedsim.data.population import Layout
from fedsim.dp.queries.sums import STEPS_PER_UNIT
from fedsim.federation import metrics
from fedsim.federation.result import NoisedScore

KINDS = ["amount", "binary", "many", "survival"]


def scored(kind, rows, *, stretch=1.0, shift=0.0):
    """An encoder, its predictions and their targets. By default they are calibrated."""
    rng = np.random.default_rng(0)
    truth = rng.normal(size=rows)
    claimed, classes = stretch * truth + shift, {"binary": ("a", "b"), "many": ("a", "b", "c")}
    encoder = Encoder(
        layout=Layout(target="y", task="regression", classes=classes.get(kind, ())),
        target=Scale(centre=100, deviation=20) if kind == "amount" else Scale(),
        baseline=Baseline(horizon=2.0, spread=stretch) if kind == "survival" else None,
    )
    if kind == "amount":
        targets = 100 + 14 * (truth + rng.normal(size=rows))
        return encoder, 100 + 14 * claimed, targets
    if kind == "survival":
        times, ends = 2 * rng.exponential(size=rows) / np.exp(truth), rng.uniform(0, 3, rows)
        return encoder, encoder.predictions(claimed), signed(np.minimum(times, ends), times < ends)
    outputs = np.zeros((rows, encoder.outputs))
    outputs[:, -1] = claimed - 1
    targets = (rng.random(rows) < expit(truth - 1)) * (encoder.outputs - 1)
    return encoder, encoder.predictions(outputs), targets


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("stretch", "shift"), [(1, 0), (1.5, 0), (1, -0.4)])
def test_the_sum_alone_gives_the_exact_scores(kind, stretch, shift):
    encoder, predictions, targets = scored(kind, 6000, stretch=stretch, shift=shift)
    card = scorecard_for(encoder, bins=32, threshold=0.3)
    total = card.steps(predictions, targets) / STEPS_PER_UNIT
    by_part = metrics.scores_by(predictions, targets, np.zeros(6000), count=1, threshold=0.3)
    exact = {name: each[0] for name, each in by_part.items()}
    exact |= metrics.final_scores(predictions, targets)
    found = card.metrics(total)
    gap = found.pop("calibration_gap")
    assert len(found) == {"amount": 4, "binary": 7, "many": 1, "survival": 3}[kind]
    for name, value in found.items():
        close = 0.04 if kind == "survival" and name == "mean_predicted" else 0.012
        assert value == pytest.approx(exact[name], abs=close, rel=0.01), name
    assert kind == "many" or not shift or gap < -0.05
    assert card.rows(total) == pytest.approx(6000, rel=1e-3)
    assert card.metrics(-total) == {}


@pytest.mark.parametrize("kind", KINDS)
def test_one_row_adds_a_length_of_at_most_one_whatever_the_model_gives(kind):
    encoder, _, targets = scored(kind, 12)
    card, lengths = scorecard_for(encoder, bins=8), []
    targets = np.append(targets, [1e9, -1e9, 0.0, -0.0]) if not encoder.layout.classes else targets
    for output in (np.nan, np.inf, -np.inf, 1e30, -40, 0, 40):
        outputs = np.zeros((1, encoder.outputs))
        outputs[0, -1] = output
        with np.errstate(all="ignore"):
            predictions = encoder.predictions(outputs)
        for target in targets:
            lengths.append(np.linalg.norm(card.steps(predictions, np.array([target]))))
    assert 0.99 < max(lengths) / STEPS_PER_UNIT <= 1


@pytest.mark.parametrize("kind", ["binary", "survival"])
def test_margins_cover_the_noise_and_half_of_them_would_not(kind):
    encoder, predictions, targets = scored(kind, 5000)
    card, rng = scorecard_for(encoder, bins=12), np.random.default_rng(1)
    total = card.steps(predictions, targets) / STEPS_PER_UNIT
    draws = [card.metrics(total + rng.normal(0, 6, total.size), deviation=6) for _ in range(300)]
    exact = card.metrics(total, deviation=6)
    for name, margin in card.margins(total, deviation=6).items():
        errors = np.abs([draw[name] - exact[name] for draw in draws])
        assert 0.89 < np.mean(errors < margin) < 0.99, name
        assert np.mean(errors < margin / 2) < 0.8, name


@pytest.mark.parametrize(
    ("positives", "shown"),
    [([100, 700], {"auc", "accuracy"}), ([30, 170], {"auc"}), ([9, 4], set()), ([-9, 14], set())],
)
def test_only_scores_that_say_something_are_shown(positives, shown):
    card = scorecard_for(scored("binary", 1)[0], bins=2)
    total = CELL * np.array([900.0, 100.0, *positives, 0])
    score = NoisedScore(
        metrics=card.metrics(total),
        margins=card.margins(total, deviation=5 * CELL),
        rows=1000,
        epsilon=1.0,
        deviation=5.0,
        counts=card.counts(total).tolist(),
    )
    assert set(score.informative()) == shown
    assert ("sensitivity" in score.clear()) == bool(shown)
