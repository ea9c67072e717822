"""Membership inference and canaries on an overfitted network, with and without DP."""

import math
from pathlib import Path

import numpy as np

from fedsim import dp
from fedsim.dp import attacks
from fedsim.dp.sgd import train_private
from fedsim.report.page import Heading, Table, Text, write_page
from fedsim.scenarios.catalogue import StudyResult
from fedsim.scenarios.studies._digits import SOURCE, load_digits
from fedsim.scenarios.studies._overfitting import DELTA, EPSILON, recipe_for, wide_mlp
from fedsim.workflows.audit.page import membership_blocks
from fedsim.workflows.audit.record import MembershipFinding
from fedsim.workflows.audit.wording import at_least

WRONG_LABELS = 0.2
CANARIES = 300


def run(out: Path, *, quick: bool = False) -> StudyResult:
    pool, test = load_digits()
    rng, stream = np.random.default_rng(0), dp.SecretStream.from_seed(0)
    features, size = pool.features, len(pool.targets)
    targets = np.where(rng.random(size) < WRONG_LABELS, rng.integers(10, size=size), pool.targets)
    members, count = rng.permutation(size) < size // 2, 8 if quick else 64
    canaries = attacks.plant_canaries(features, pool.targets, count=CANARIES, stream=stream)
    findings, rows, figures = [], [], {}
    allowed: dict[float, float] = {}
    for epsilon in (math.inf, EPSILON):
        recipe, with_dp = recipe_for(epsilon, quick=quick), epsilon < math.inf
        trained, with_canaries = (
            train_private(
                model=wide_mlp(),
                features=inputs,
                targets=labels,
                public_size=public_size,
                epsilon=epsilon,
                delta=DELTA,
                recipe=recipe,
                stream=stream,
            )
            for inputs, labels, public_size in (
                (features[members], targets[members], None),
                (canaries.features, canaries.targets, canaries.public_size),
            )
        )
        losses = attacks.losses(trained.model, features, targets)
        shadows = attacks.train_shadows(
            wide_mlp(),
            features,
            targets,
            count=count,
            recipe=recipe,
            plan=trained.plan,
            stream=stream,
        )
        by_loss = attacks.loss_threshold_attack(losses[members], losses[~members])
        by_ratio = shadows.attack(trained.model, features, targets, members)
        findings += [
            MembershipFinding.of(by_loss, attack="loss threshold", with_dp=with_dp),
            MembershipFinding.of(by_ratio, attack="likelihood ratio", with_dp=with_dp),
        ]
        bound = canaries.audit(with_canaries.model, delta=DELTA)
        right, shown = f"{bound.correct} of {bound.guesses}", at_least(bound.epsilon_lower_bound)
        accuracy = test.accuracy(with_canaries.model)
        rows.append(["With DP" if with_dp else "Without", epsilon, right, shown, accuracy])
        figures["with_dp" if with_dp else "without_dp"] = {
            "loss_auc": by_loss.auc.estimate,
            "ratio_auc": by_ratio.auc.estimate,
            "epsilon_at_least": bound.epsilon_lower_bound,
        }
        if with_dp:
            rates = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
            allowed |= dp.attack_risk(
                trained.events, false_positive_rates=rates
            ).true_positive_rates
    page = write_page(
        out / "membership.html",
        kind="Study",
        title="Who was in the training data?",
        lead=f"With {count} shadow models the attack's AUC is {findings[1].auc.estimate:.2f} "
        f"without DP, and {findings[3].auc.estimate:.2f} at epsilon {EPSILON:g}.",
        blocks=[
            Text(
                f"{SOURCE} A network trains on half of {size:,} images, of which "
                f"{WRONG_LABELS:.0%} were given a random label, to stand for rare cases."
            ),
            *membership_blocks(findings, allowed),
            Heading("Canaries"),
            Text(
                f"In another run {CANARIES} images get a wrong label, and a coin decides whether "
                "each is trained on. Guessing the coins from the final model bounds epsilon from "
                "below. `fedsim audit` uses gradients as canaries, which is a stronger attack."
            ),
            Table(["Training", "Epsilon", "Guessed right", "Epsilon at least", "Accuracy"], rows),
        ],
    )
    return StudyResult(page, figures)
