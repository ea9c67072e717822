import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn

from fedsim.dp import attacks
from fedsim.dp.sgd import Recipe, train_private
from fedsim.errors import InputError
from fedsim.models import ModelSettings, build_model

MEMORISING = Recipe(epochs=60, batch_size=100, learning_rate=0.03)


def network(outputs=4):
    settings = ModelSettings(kind="mlp", hidden=(32,))
    return build_model(settings, input_shape=(20,), outputs=outputs, seed=0, private=True)


@pytest.fixture(scope="module")
def noise_rows():
    rng = np.random.default_rng(0)
    return rng.normal(size=(400, 20)).astype(np.float32), rng.integers(4, size=400)


def trained(features, targets, stream, *, epsilon=math.inf, **options):
    rows = {"features": features, "targets": targets}
    return train_private(
        model=network(), **rows, epsilon=epsilon, recipe=MEMORISING, stream=stream, **options
    )


def test_members_with_lower_losses_are_the_positives():
    assert attacks.loss_threshold_attack([0.1, 0.2], [0.8, 0.9]).auc.estimate == 1
    assert attacks.loss_threshold_attack([0.8, 0.9], [0.1, 0.2]).auc.estimate == 0


def test_tied_losses_tell_nothing():
    found = attacks.loss_threshold_attack([0.5] * 100, [0.5] * 100)
    assert found.auc.estimate == 0.5
    assert found.true_positive_rates[0.1].estimate == 0


def test_a_rate_finer_than_the_non_members_allow_is_not_measured():
    found = attacks.loss_threshold_attack(np.zeros(5000), np.ones(100))
    assert found.true_positive_rates[0.001] is None
    assert "at 0.1% false positives, cannot be measured on 100 non-members" in str(found)
    assert found.true_positive_rates[0.1].lower > 0.99


@given(*[st.lists(st.integers(0, 9), min_size=1, max_size=40)] * 2)
def test_auc_and_rates_agree_with_counting(inside, outside):
    members = [True] * len(inside) + [False] * len(outside)
    found = attacks.evaluate_membership(inside + outside, members, false_positive_rates=[0.25, 1])
    assert found.auc.estimate == pytest.approx(
        np.mean(np.sign(np.subtract.outer(inside, outside))) / 2 + 0.5
    )
    assert found.auc.lower <= found.auc.estimate <= found.auc.upper
    for rate, measured in found.true_positive_rates.items():
        if measured:
            allowed = [at for at in range(11) if np.mean(np.array(outside) >= at) <= rate]
            assert measured.estimate == np.mean(np.array(inside) >= min(allowed))
            assert measured.lower <= measured.estimate <= measured.upper


def test_intervals_cover_the_truth_and_not_a_wrong_shift():
    rng, members = np.random.default_rng(0), np.arange(4000) < 2000
    found = [attacks.evaluate_membership(rng.normal(members), members) for _ in range(40)]

    def coverage(shift):
        auc, rate = stats.norm.cdf([shift / math.sqrt(2), shift + stats.norm.ppf(0.01)])
        pairs = [((each.auc, auc), (each.true_positive_rates[0.01], rate)) for each in found]
        return np.mean([[at.lower <= truth <= at.upper for at, truth in pair] for pair in pairs], 0)

    assert min(coverage(1)) >= 0.95
    assert max(coverage(1.6)) <= 0.05


def test_confidence_is_the_log_odds_of_the_class_even_when_certain():
    logits = np.array([[0, math.log(3)], [0, 200]], np.float32)
    assert attacks.confidences(nn.Identity(), logits, [1, 1]) == pytest.approx([math.log(3), 200])
    assert attacks.losses(nn.Identity(), logits, [0, 0]) == pytest.approx([math.log(4), 200])


def test_scoring_leaves_dropout_off_and_the_model_as_it_was():
    model, rows = nn.Sequential(nn.Dropout(0.5)), np.ones((50, 1), np.float32)
    assert not attacks.losses(model, rows, rows[:, 0]).any()
    assert model.training


def test_an_overfitted_model_gives_its_members_away_and_a_private_one_does_not(noise_rows, stream):
    features, targets = noise_rows
    members, aucs = np.arange(400) < 200, {}
    for epsilon in (math.inf, 1):
        target = trained(features[members], targets[members], stream, epsilon=epsilon)
        losses = attacks.losses(target.model, features, targets)
        shadows = attacks.train_shadows(
            network(), *noise_rows, count=16, epsilon=epsilon, recipe=MEMORISING, stream=stream
        )
        assert (shadows.inside.sum(axis=0) == 8).all()
        aucs[epsilon] = (
            attacks.loss_threshold_attack(losses[members], losses[~members]).auc.estimate,
            shadows.attack(target.model, features, targets, members).auc.estimate,
        )
    assert min(aucs[math.inf]) > 0.85
    assert max(aucs[1]) < 0.62


def test_the_likelihood_ratio_sees_past_rows_that_are_merely_easy():
    rng = np.random.default_rng(0)
    inside = rng.permuted(np.tile(np.arange(64)[:, None] < 32, 1000), axis=0)
    ease, members = rng.normal(0, 10, 1000), rng.random(1000) < 0.5
    shadows, seen = (
        attacks.Shadows(inside, rng.normal(ease + 2 * inside)),
        rng.normal(ease + 2 * members),
    )
    assert attacks.evaluate_membership(seen, members).auc.estimate < 0.6
    assert attacks.evaluate_membership(shadows.scores(seen), members).auc.estimate > 0.9
    assert shadows.exposure().mean() == pytest.approx(2, abs=0.1)


def test_a_shadow_is_never_attacked_with_itself():
    rng = np.random.default_rng(0)
    inside = rng.permuted(np.tile(np.arange(8)[:, None] < 4, 2000), axis=0)
    scores = attacks.Shadows(inside, rng.normal(size=inside.shape)).scores_on_each_other()
    auc = attacks.evaluate_membership(scores.ravel(), inside.ravel()).auc.estimate
    assert auc == pytest.approx(0.5, abs=0.04)


def test_shadows_of_a_regression_train_on_the_known_rows_too(noise_rows, stream):
    features = noise_rows[0]
    values = features[:, 0]

    def fit(known):
        options = {"count": 8, "recipe": Recipe(epochs=60, learning_rate=0.03), "stream": stream}
        shadows = attacks.train_shadows(
            network(1), features[:20], values[:20], known=known, **options
        )
        return shadows.confidences[~shadows.inside].mean()

    assert fit((features[20:], values[20:])) > fit(None) + 2


def test_canaries_expose_plain_training_and_not_private_training(noise_rows, stream):
    canaries = attacks.plant_canaries(*noise_rows, count=300, stream=stream)
    assert len(canaries.targets) == 100 + canaries.members.sum()
    labels = dict(zip(map(bytes, noise_rows[0]), noise_rows[1], strict=True))
    assert all(
        labels[bytes(x)] != y
        for x, y in zip(canaries.canary_features, canaries.canary_targets, strict=True)
    )
    plain, private = (
        canaries.audit(
            trained(
                canaries.features,
                canaries.targets,
                stream,
                epsilon=epsilon,
                public_size=canaries.public_size,
            ).model,
            delta=1e-5,
        )
        for epsilon in (math.inf, 1)
    )
    assert private.epsilon_lower_bound < 1 < 2 < plain.epsilon_lower_bound


def test_removing_the_exposed_layer_exposes_the_next(stream):
    from fedsim.scenarios.studies._digits import digits_mlp, load_digits

    digits, _ = load_digits()
    rows = digits.features[::5], digits.targets[::5]
    recipe = Recipe(epochs=40, learning_rate=0.03)
    onion = attacks.peel_onion(
        digits_mlp(0), *rows, remove=50, count=32, recipe=recipe, stream=stream
    )
    assert onion.expected.auc.estimate + 0.02 < onion.actual.auc.estimate
    assert onion.expected.auc.estimate + 0.02 < onion.everyone.auc.estimate
    assert np.isnan(onion.exposure_after[onion.removed]).all()
    before, after = onion.exposure_before[onion.next_layer], onion.exposure_after[onion.next_layer]
    assert before.mean() < after.mean() < onion.exposure_before[onion.removed].mean()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attacks.evaluate_membership([1, 2], [1, 1]), "both members and non-members"),
        (lambda: attacks.loss_threshold_attack([], [1]), "member_losses"),
        (lambda: attacks.train_shadows(network(), torch.zeros(9, 20), [0] * 9, count=2), "least 8"),
        (lambda: attacks.losses(network(), torch.zeros(2, 3), [0, 1]), "cannot score"),
        (lambda: attacks.confidences(network(), torch.zeros(2, 20), [0, 4]), "classes from 0"),
        (lambda: attacks.plant_canaries([[1], [2]], [0.5, 1.5], count=1), "whole-number class"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
