"""A study whose rows are canaries, under another's privacy settings.

Each canary's gradient lies along one weight of its own and far exceeds the clip norm, which is the
worst case that the accountant prices. A canary that is out is a null row, so counts stay public.
The optimiser and strategy only process what is already private, and are replaced by plain SGD so
that each round's noised sum can be read from the change in the model.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsim.data.population import ArrayForm, Layout, Rows
from fedsim.plan.plan import Plan
from fedsim.workflows.audit.adversary import SiteRoles
from fedsim.workflows.audit.trials import trial
from fedsim.workflows.preparation import Study

MOST_CANARIES = 100_000
LEAST_CANARIES = 1000
SPARE_WEIGHTS = 2048  # no row touches them, so they hold noise alone
OVERSHOOT = 100.0  # a canary's gradient, over the clip norm
ROWS_A_PERSON = 2
# Roughly the nanoseconds that a canary costs, and that the whole run may take.
_A_SAMPLED_ROW, _A_NOISE_VALUE, _A_MESSAGE_VALUE, _A_MASK_VALUE, _ALLOWED = 150, 8, 20, 2, 2e10

_LAYOUT = Layout(
    array=ArrayForm(shape=(1,), dtype="int64"),
    target="canary",
    task="classification",
    classes=("out", "in"),
)


@dataclass
class CanaryLoss:
    """Its sign flips each round, as a real gradient may: noise that repeats then cancels out."""

    size: float
    sign: int = 1

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs[:, 0] * targets * (-self.sign * self.size)


@dataclass(frozen=True, kw_only=True, eq=False)
class CanaryRun:
    """`gain` is how far one clipped gradient moves a weight. The rest is in such gradients."""

    study: Study
    cast: SiteRoles
    loss: CanaryLoss
    members: NDArray[np.bool_]
    gain: float

    @property
    def chance(self) -> float:
        """That a canary takes part in a step at one of its sites."""
        plan = self.study.plan
        return plan.cohorts.secret_rate or plan.sites[0].steps.sampling_rate

    @property
    def tries(self) -> int:
        """How many times a canary could take part in a round."""
        return self.cast.homes * self.study.plan.sites[0].costs.round.count

    @property
    def signal(self) -> float:
        """What a member adds to a round, on average."""
        return self.tries * self.chance

    @property
    def deviation(self) -> float:
        """Of a round's noise, if it is what the ledger books."""
        plan = self.study.plan
        booked = plan.sites[0].costs.round
        releases = booked.count * (self.cast.homes if plan.aggregation.noise == "local" else 1)
        return plan.exposure.noise_multiplier(booked) * math.sqrt(releases)


def canary_run(
    plan: Plan, site: int, *, canaries: int | None, rng: np.random.Generator
) -> CanaryRun:
    """With the sampling, rounds and target of `site`, which here all go to training."""
    cast, unit = SiteRoles.against(plan), plan.scenario.privacy.unit
    if unit == "site":
        count = cast.honest
        members = rng.random(count) < 0.5 if count >= 100 else np.ones(count, bool)
    else:
        members = rng.random(canaries or _affordable(plan, site, cast)) < 0.5
    rows, clip_norm = _rows(members, cast, unit), plan.scenario.privacy.clip_norm
    loss = CanaryLoss(OVERSHOOT * (clip_norm or 1.0))
    settings = _settings(plan, site, cast)
    settings["training"] |= {"loss": loss}
    settings["model"] = {"factory": partial(_model, len(members) + SPARE_WEIGHTS)}

    def planned(rate: float) -> CanaryRun:
        settings["training"]["learning_rate"] = 1.0 if unit == "site" else rate
        settings["strategy"]["server_learning_rate"] = rate if unit == "site" else None
        study = trial(plan, settings, rows, _LAYOUT)
        gain = rate * (clip_norm or loss.size) / _divisor(study.plan, cast)
        return CanaryRun(study=study, cast=cast, loss=loss, members=members, gain=gain)

    draft = planned(1.0)  # the noise is known only once it is planned
    # Long enough steps that fixed point keeps the faintest noise, and too short to diverge.
    return planned(1 / (draft.gain * (100 * draft.deviation + draft.signal + 1)))


def _model(weights: int) -> nn.Module:
    table = nn.Embedding(weights, 1)
    nn.init.zeros_(table.weight)
    return nn.Sequential(table, nn.Flatten())


def _rows(members: NDArray[np.bool_], cast: SiteRoles, unit: str) -> Rows:
    """Every site needs a row to be asked, so one with no canaries gets a null."""
    count, persons = len(members), None
    if unit == "site":
        own = sites = np.arange(count)
    else:
        each = np.arange(count).repeat(ROWS_A_PERSON if unit == "person" else 1)
        own, sites = np.tile(each, cast.homes), np.arange(cast.homes).repeat(len(each))
    others = np.arange(sites[-1] + 1, cast.sites)
    if unit == "person":
        persons = np.r_[own, count + others]
    nulls = np.zeros_like(others)
    return Rows(
        np.r_[own, nulls][:, None], np.r_[members[own], nulls], np.r_[sites, others], persons
    )


def _rounds(plan: Plan, site: int) -> int:
    """How many rounds the plan charges a unit at this site for."""
    if plan.aggregation.noise == "local":
        return max(1, plan.sites[site].rounds)
    busiest = sorted(each.rounds for each in plan.sites)[-plan.exposure.sensitivity :]
    return min(plan.rounds, sum(busiest))


def _settings(plan: Plan, site: int, cast: SiteRoles) -> dict[str, Any]:
    privacy, own = plan.scenario.privacy, plan.sites[site]
    shared = privacy.noise == "shared"
    steps = {"sampling_rate": own.steps.sampling_rate, "local_steps": own.steps.steps}
    secret = {"fraction": plan.cohorts.secret_rate} if plan.cohorts.secret_rate else {}
    return {
        "rounds": _rounds(plan, site),
        "training": {"sampling_rate": 1.0, "local_steps": 1} if privacy.unit == "site" else steps,
        "strategy": secret if not plan.mode.sends_models else {"weighting": "uniform"},
        "privacy": {
            **privacy.model_dump(exclude={"site_epsilon", "clip_quantile", "budget"}),
            "epsilon": privacy.site_epsilon.get(own.name, privacy.epsilon)
            if plan.noised
            else privacy.epsilon,
            "colluders": cast.accomplices if shared else privacy.colluders,
        },
        "secure_aggregation": {
            "enabled": cast.masked,
            "threshold": cast.survivors if shared else None,
        },
    }


def _divisor(plan: Plan, cast: SiteRoles) -> float:
    """The public number that a round's sum is divided by on its way into the model."""
    if plan.scenario.privacy.unit == "site":
        return cast.sites * (plan.cohorts.secret_rate or 1.0)
    counted = plan.sites if not plan.mode.sends_models else plan.sites[: cast.honest]
    return sum(site.rows * site.steps.sampling_rate for site in counted)


def _affordable(plan: Plan, site: int, cast: SiteRoles) -> int:
    steps = plan.sites[site].steps
    rows = cast.homes * (ROWS_A_PERSON if plan.scenario.privacy.unit == "person" else 1)
    a_step = _A_SAMPLED_ROW * rows * steps.sampling_rate + _A_NOISE_VALUE * cast.honest
    a_round = steps.steps * a_step + cast.sites * (_A_MESSAGE_VALUE + _A_MASK_VALUE * cast.sites)
    # Past one over delta, further canaries weaken the bound as much as they sharpen it.
    most = min(MOST_CANARIES, 1 / plan.delta, _ALLOWED / (a_round * _rounds(plan, site)))
    return max(LEAST_CANARIES, int(float(f"{most:.2g}")))
