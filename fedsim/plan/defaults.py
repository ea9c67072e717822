"""Settings that a scenario leaves open, where training is not calibrated, from public facts alone.

One idea sets most of them. Over a whole run, the noise in the mean clipped gradient does not depend
on how the run is cut into steps: it is `clip_norm * noise`, where `noise` follows from epsilon and
the rows. A weight that the data does not hold in place therefore drifts by that much times the sum
of the learning rates. So training goes as far as keeps this drift small beside a useful weight,
and takes as many steps as that distance needs and the time allows. The constants were fitted on
about fifty public tables; benchmarks/tables.py checks them.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from fedsim.dp.accounting.analytic_gaussian import gaussian_noise_for

DEFAULT_DELTA = 1e-5  # one that followed from the count of rows would give that count away

# The drift allowed in a weight, and the largest steady learning rate. A linear model's are divided
# by the square root of its inputs; its regression rate by their number, which bounds the curvature.
LINEAR_DRIFT, NETWORK_DRIFT = 0.9, 0.14
LINEAR_RATE, REGRESSION_RATE = 5.0, 0.7
MLP_RATE, NETWORK_RATE, UNCLIPPED_RATE = 0.5, 0.8, 0.2
ADAM_RATE, PRIVATE_ADAM_RATE = 0.02, 0.04  # for up to 10,000 weights; the second, for 100 steps
MLP_INPUTS = 10  # an MLP's gradients are about as long as a linear model's on this many

ROUNDS = 20
LEAST_STEPS, MOST_STEPS = 60, 600
SERVER_MOMENTUM = 0.8
AVERAGED_ROUNDS = 0.4
WORK = 1e9  # multiplications in all forward passes of a run: a few seconds of one core
OVERHEAD = 200  # of handling one example, in multiplications


@dataclass(frozen=True, kw_only=True)
class StudyFacts:
    """Everything that a default may depend on. None of it is read from a row."""

    rows: int  # for training, over all sites; people, when the unit is a person
    sites: int
    cohort: int
    features: int  # columns before encoding
    undeclared: int  # of those, the ones with neither bounds nor categories
    outputs: int
    model: str  # linear, mlp, cnn or factory
    epsilon: float  # inf without DP
    unit: Literal["record", "person", "site"]
    noise: Literal["local", "shared", "central"]
    noise_factor: float  # the noise in a sum over the cohort, over that of one trusted party
    one_step_a_round: bool  # the optimizer runs on the server, so rounds are steps
    masked: bool
    # What the scenario fixes itself. The rest is chosen to suit.
    rounds: int | None = None
    local_steps: int | None = None
    local_epochs: float | None = None
    sampling_rate: float | None = None  # for a site of the mean size, if given as a batch size
    clip_norm: float | None = None
    survival: bool = False
    fixed_noise: bool = False  # the scenario gives a noise multiplier, and epsilon follows

    @property
    def is_private_per_step(self) -> bool:
        return self.epsilon < math.inf and self.unit != "site"


@dataclass(frozen=True, kw_only=True)
class Recommendation:
    rounds: int
    sampling_rate: float
    local_steps: int
    learning_rate: float
    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: float = 0.0
    decay: Literal["none", "linear", "cosine"] = "none"
    average_last: float = 0.5
    clip_norm: float = 1.0
    preprocessing_share: float = 0.25


def recommend(facts: StudyFacts) -> Recommendation:
    noise = _noise(facts)
    rounds = facts.rounds or _rounds(facts)
    momentum = SERVER_MOMENTUM if facts.one_step_a_round else 0.0
    clarity = _clarity(facts, noise)
    drift = _drift(facts, clarity)
    may_diverge = facts.outputs == 1 and not facts.is_private_per_step
    steady = _steady_rate(facts) * (1 + momentum) / (1 if may_diverge else 1 - momentum)
    if facts.unit == "site":
        # Whole updates are clipped, so their length is what the drift limits.
        clip_norm = min(1.0, drift / (noise * rounds)) if noise else 1.0
        distance = steady * MOST_STEPS / 3
    else:
        clip_norm = facts.clip_norm or _clip_norm(facts, clarity)
        distance = drift / (noise * clip_norm) if noise else math.inf
    steps = min(MOST_STEPS, max(LEAST_STEPS, 2 * distance / steady))
    each_round = 1 if facts.one_step_a_round else facts.local_steps
    each_round = each_round or local_steps(facts, math.ceil(steps / rounds))
    sampled = facts.sampling_rate or sampling_rate(facts, rounds * each_round)
    # A scenario that chooses its own batches runs whole epochs.
    if facts.local_epochs or (facts.sampling_rate and not facts.local_steps):
        epoch = max(1, round((facts.local_epochs or 1) / sampled))
        each_round = 1 if facts.one_step_a_round else epoch
    rate = min(steady, distance / (rounds * each_round))
    if may_diverge and each_round >= 10:
        # Unclipped regression diverges at a site with unusually large features. At the same pace,
        # momentum bears twenty times the curvature.
        momentum = 0.9
    return Recommendation(
        rounds=rounds,
        sampling_rate=rounded(sampled),
        local_steps=each_round,
        learning_rate=rounded(rate * (1 - momentum)),
        momentum=momentum,
        average_last=AVERAGED_ROUNDS,
        clip_norm=rounded(clip_norm),
        preprocessing_share=_preprocessing_share(facts, noise),
    )


def recommend_for_datasets(facts: StudyFacts, *, adam_on: int | None) -> Recommendation:
    """Few steps on large batches, since an example may be costly. `adam_on` counts trained weights.

    Adam's rate is small for a whole pretrained network, and larger for an adapter or a small one.
    Under noise it moves each weight at random by about its rate a step, so the rate falls with the
    root of the steps. benchmarks/fine_tuning.py checks it.
    """
    steps = round(min(400, max(100, facts.rows / 100)))
    rounds = facts.rounds or (affordable_rounds(facts, steps) if facts.one_step_a_round else 10)
    each_round = 1 if facts.one_step_a_round else facts.local_steps or math.ceil(steps / rounds)
    sampled = min(1.0, max(0.5 / math.sqrt(steps), 16 * facts.sites / facts.rows))
    whole_epochs = facts.local_epochs or (facts.sampling_rate and not facts.local_steps)
    usual = recommend(
        replace(
            facts,
            outputs=2,
            rounds=rounds,
            local_steps=None if whole_epochs else each_round,
            sampling_rate=facts.sampling_rate or sampled,
        )
    )
    if adam_on is None:
        return usual
    share = 1e4 / max(adam_on, 1e4)
    rate = ADAM_RATE * math.sqrt(share)
    if facts.is_private_per_step:
        # The second term takes over at four million weights, which is a network's last block.
        shrink = min(share ** (1 / 4), math.sqrt(20 * share))
        rate = PRIVATE_ADAM_RATE * shrink * math.sqrt(100 / steps)
    return replace(
        usual,
        optimizer="adam",
        learning_rate=rounded(rate),
        momentum=0.0,
        decay="linear",
        average_last=0.0,
    )


def _noise(facts: StudyFacts) -> float:
    """The deviation of the whole run's mean gradient, or mean update, over the clip norm."""
    if facts.epsilon == math.inf:
        return 0.0
    units = facts.sites if facts.unit == "site" else facts.rows
    once = gaussian_noise_for(epsilon=facts.epsilon, delta=DEFAULT_DELTA)
    return once * facts.noise_factor * math.sqrt(facts.sites / facts.cohort) / units


def _preprocessing_share(facts: StudyFacts, noise: float) -> float:
    """Of epsilon. Gaussian costs add in squares, so a quarter adds only 4% to training's noise."""
    most = 0.28 if facts.survival and not facts.undeclared else 0.35  # for little but a life table
    return rounded(min(most, max(0.15, 3.5 * (noise * math.sqrt(max(facts.undeclared, 2))) ** 0.5)))


def _clarity(facts: StudyFacts, noise: float) -> float:
    """1 for about 700 rows of ten columns over five sites at epsilon 3; more with less noise."""
    return 0.02 / (noise * math.sqrt(facts.features + 1)) if noise else math.inf


def _drift(facts: StudyFacts, clarity: float) -> float:
    """With much noise only the strongest effects can be learnt, and those are reached early."""
    linear = LINEAR_DRIFT / math.sqrt(facts.features + 1)
    usual = linear if facts.model == "linear" else NETWORK_DRIFT
    return usual * min(1.6, max(0.5, clarity**0.35))


def _clip_norm(facts: StudyFacts, clarity: float) -> float:
    """A share of the gradient of a quite wrong prediction, on features of unit variance.

    Clipping skews probabilities towards the commoner class, so it relaxes as the noise falls.
    """
    if facts.model not in ("linear", "mlp") or clarity == math.inf:
        return 1.0
    share = min(1.0, max(0.2, 0.5 * clarity**0.15))
    inputs = facts.features if facts.model == "linear" else min(facts.features, MLP_INPUTS)
    return share * math.sqrt(2 * (inputs + 1)) * (2 if facts.outputs == 1 else 1)


def _steady_rate(facts: StudyFacts) -> float:
    if facts.model != "linear":
        private_rate = MLP_RATE if facts.model == "mlp" else NETWORK_RATE
        rate = private_rate if facts.is_private_per_step else UNCLIPPED_RATE
        return rate / 4 if facts.outputs == 1 else rate
    if facts.outputs == 1:
        return REGRESSION_RATE / (facts.features + 1)
    return LINEAR_RATE / math.sqrt(facts.features + 1)


def _rounds(facts: StudyFacts) -> int:
    if not (facts.one_step_a_round or facts.unit == "site"):
        return ROUNDS
    return affordable_rounds(facts, 150 if facts.one_step_a_round else 60)


def affordable_rounds(facts: StudyFacts, wanted: int) -> int:
    """A masked round costs a key agreement for each site and neighbour."""
    agreements = facts.cohort * min(facts.cohort, 40) if facts.masked else facts.cohort
    return round(min(wanted, max(40, 250_000 / agreements)))


def local_steps(facts: StudyFacts, wanted: int) -> int:
    """A site with few rows learns nothing from many steps but its own noise and quirks."""
    return max(1, min(wanted, round(facts.rows / facts.sites / 10)))


def sampling_rate(facts: StudyFacts, steps: int) -> float:
    """As large as time allows: at one epsilon, a larger batch is never noisier."""
    hidden = {"linear": facts.outputs, "cnn": 1000}.get(facts.model, 100)
    examples = WORK / (OVERHEAD + facts.features * hidden)
    rows = facts.rows * facts.cohort / facts.sites
    batch = max(examples / steps, 16 * facts.cohort, 256)
    if facts.fixed_noise:
        return min(0.2, max(256, 16 * facts.cohort) / rows)
    if facts.is_private_per_step:
        # Below a noise multiplier of about 1, sampling saves less noise than it loses rows.
        once = gaussian_noise_for(epsilon=facts.epsilon, delta=DEFAULT_DELTA)
        batch = max(batch, min(rows / (once * math.sqrt(steps)), 8 * examples / steps))
    return 1.0 if batch > rows / 2 else batch / rows


def rounded(value: float) -> float:
    return float(f"{value:.2g}")
