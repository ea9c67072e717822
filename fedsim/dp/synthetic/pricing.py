"""What a fit will cost, fixed from public settings before any row is read."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from fedsim.dp import accounting
from fedsim.dp.events import (
    ZCDP,
    ApproximateDP,
    Event,
    Gaussian,
    Neighbours,
    checked_delta,
    checked_number,
    sized_for,
)
from fedsim.dp.mechanisms.release import checked_budget
from fedsim.dp.privacy_filter import MOST_THRESHOLD_DELTA
from fedsim.dp.sgd.settings import StepPlan
from fedsim.dp.synthetic.generator import GeneratorPrivacy
from fedsim.dp.synthetic.settings import Method, Neural
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

_EPSILONS = (1e-4, 1e6)


@dataclass(frozen=True, kw_only=True)
class SynthesisPrice:
    """`rho` pays for all counts, `threshold_delta` for thresholds, `training` for DP-SGD."""

    rho: float
    delta: float
    threshold_delta: float = 0.0
    training: StepPlan | None = None
    neighbours: Neighbours = "add_remove"

    @property
    def events(self) -> tuple[Event, ...]:
        if math.isinf(self.rho):
            return (Gaussian(noise_multiplier=0),)
        events: list[Event] = [ZCDP(rho=self.rho)]
        if self.threshold_delta:
            events.append(ApproximateDP(epsilon=0, delta=self.threshold_delta))
        if self.training:
            events.append(self.training.event())
        return sized_for(self.neighbours, events)

    def charge(
        self, budget: "Spendable | None", description: str, *, dry_run: bool = False
    ) -> None:
        if (budget := checked_budget(budget)) is not None:
            budget.spend(self.events, description=description, delta=self.delta, dry_run=dry_run)

    def steps(self, settings: Neural, *, rows: float) -> tuple[StepPlan, float]:
        """The training that was paid for, or else the plain one, and its learning rate."""
        plan = self.training or StepPlan(min(500 / rows, 1.0), settings.steps or 1500)
        return plan, settings.learning_rate or settings.rates[self.training is not None]

    def privacy(self, **facts: Any) -> GeneratorPrivacy:
        return GeneratorPrivacy.of(self.events, delta=self.delta, **facts)


def price(settings: Method, *, epsilon: float, delta: float, thresholds: bool) -> SynthesisPrice:
    delta = checked_delta(delta, positive=True)
    if epsilon == math.inf:
        return SynthesisPrice(rho=math.inf, delta=delta)
    if not _EPSILONS[0] <= checked_number("epsilon", epsilon, positive=True) <= _EPSILONS[1]:
        raise InputError(
            f"epsilon must be from {_EPSILONS[0]:g} to {_EPSILONS[1]:g}, or inf for no privacy, "
            f"not {epsilon!r}."
        )
    threshold_delta = min(delta / 2, MOST_THRESHOLD_DELTA) if thresholds else 0.0
    rho = accounting.zcdp_for(epsilon=epsilon, delta=delta - threshold_delta)
    whole = SynthesisPrice(rho=rho, delta=delta, threshold_delta=threshold_delta)
    if not isinstance(settings, Neural):
        return whole
    # The rate and the steps are not taken from the noisy row count: a plan that is composed as a
    # whole must be fixed before its first answer.
    columns = replace(whole, rho=rho * settings.columns_share)
    noise = accounting.calibrate(
        target_epsilon=epsilon,
        delta=delta,
        sampling_rate=settings.sampling_rate,
        steps=settings.private_steps,
        alongside=columns.events,
    )
    plan = StepPlan(settings.sampling_rate, settings.private_steps, noise, settings.clip_norm)
    return replace(columns, training=plan)
