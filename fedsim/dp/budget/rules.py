"""How a budget prices events. Both rules stay valid when each spend is chosen from earlier results.

`basic` adds whole plans' (epsilon, delta) (Rogers et al. 2016). `zcdp` adds their rho, up to the
largest total that implies the budget's (epsilon, delta) (Feldman and Zrnic 2021).
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from fedsim.dp import accounting
from fedsim.dp.events import (
    ZCDP,
    ApproximateDP,
    Event,
    Gaussian,
    Laplace,
    Neighbours,
    checked_delta,
    checked_number,
)
from fedsim.dp.exact import exact, float_at_most
from fedsim.errors import BudgetExceededError, InputError

Rule = Literal["basic", "zcdp"]


@dataclass(frozen=True)
class Amount:
    """An exact quantity of budget. `loss` is epsilon under the basic rule, and rho under zCDP."""

    loss: Fraction = Fraction(0)
    delta: Fraction = Fraction(0)

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.loss + other.loss, self.delta + other.delta)

    def __sub__(self, other: "Amount") -> "Amount":
        return Amount(self.loss - other.loss, self.delta - other.delta)

    def covers(self, other: "Amount") -> bool:
        return other.loss <= self.loss and other.delta <= self.delta

    def share(self, part: Fraction) -> "Amount":
        """That part of the amount, rounded down to numbers that a caller can name as floats."""
        return Amount(*(exact(float_at_most(each * part)) for each in (self.loss, self.delta)))

    def __str__(self) -> str:
        return f"{self.loss} {self.delta}"

    @classmethod
    def of(cls, cost: "Cost") -> "Amount":
        if cost.rho is not None:
            return cls(exact(cost.rho))
        return cls(exact(cost.epsilon), exact(cost.delta))

    @classmethod
    def parse(cls, text: str) -> "Amount":
        loss, delta = text.split()
        return cls(Fraction(loss), Fraction(delta))


@dataclass(frozen=True)
class Cost:
    """An amount of budget.

    Attributes:
        epsilon: The privacy loss. Under the zCDP rule, what `rho` converts to.
        delta: The delta that goes with it.
        rho: The amount under the zCDP rule, and else None.
    """

    epsilon: float
    delta: float
    rho: float | None = None

    def __str__(self) -> str:
        if self.rho is not None:
            return f"rho {self.rho:.6g}"
        return f"epsilon {self.epsilon:.6g}" + (f", delta {self.delta:.6g}" if self.delta else "")


@dataclass(frozen=True)
class BudgetTerms:
    """What is fixed when a budget is made."""

    epsilon: float
    delta: float
    rule: Rule

    def __post_init__(self) -> None:
        if self.rule not in ("basic", "zcdp"):
            raise InputError(f"rule must be 'basic' or 'zcdp', not {self.rule!r}.")
        object.__setattr__(self, "epsilon", checked_number("epsilon", self.epsilon, positive=True))
        object.__setattr__(self, "delta", checked_delta(self.delta, positive=self.rule == "zcdp"))

    def __str__(self) -> str:
        return f"{Cost(self.epsilon, self.delta)} under the {self.rule} rule"

    def amount(self, *, epsilon: float | None, delta: float, rho: float | None) -> Amount:
        """The quantity of budget that a caller names."""
        if (epsilon is None) == (rho is None):
            raise InputError("Give either epsilon or rho.")
        delta = checked_delta(delta)
        if rho is not None and self.rule == "basic":
            raise InputError("This budget adds epsilons, so give epsilon in place of rho.")
        if epsilon is not None and self.rule == "zcdp":
            rho = accounting.zcdp_for(epsilon=epsilon, delta=delta or self.delta)
        if rho is not None:
            return Amount(exact(checked_number("rho", rho, positive=True)))
        return Amount(exact(checked_number("epsilon", epsilon, positive=True)), exact(delta))

    def cost(self, amount: Amount) -> Cost:
        loss = float_at_most(amount.loss)
        if self.rule == "basic":
            return Cost(loss, float_at_most(amount.delta))
        implied = accounting.guarantee(ZCDP(rho=loss), delta=self.delta, method="zcdp")
        return Cost(implied.epsilon, self.delta, rho=loss)

    def price(
        self, events: tuple[Event, ...], *, delta: float | None, neighbours: Neighbours
    ) -> Amount:
        """What one plan costs, with `neighbours` as `accounting.guarantee` reads it."""
        if not all(event.private for event in events):
            raise BudgetExceededError(
                "A release without noise is not private: no budget covers it."
            )
        if self.rule == "zcdp":
            return Amount(sum((_rho(event, neighbours) for event in events), Fraction(0)))
        if not any(isinstance(event, Gaussian | ZCDP) for event in events):
            return sum((_summed(event, neighbours) for event in events), Amount())
        if not delta:
            raise InputError(
                "Gaussian and zCDP releases have no epsilon without a delta. "
                "Give the delta at which to charge them, such as delta=1e-6."
            )
        epsilon = accounting.epsilon(events, delta=delta, neighbours=neighbours)
        if math.isinf(epsilon):
            raise BudgetExceededError(f"These releases have no finite epsilon at delta {delta:g}.")
        return Amount(exact(epsilon), exact(delta))


def _summed(event: Event, neighbours: Neighbours) -> Amount:
    epsilon = _shift(event)
    delta = exact(event.delta) if isinstance(event, ApproximateDP) else Fraction(0)
    if neighbours == "replace":  # group privacy; past 700, delta is above 1 or is 0 anyway
        epsilon, delta = 2 * epsilon, exact(float(delta) * (1 + math.exp(min(float(epsilon), 700))))
    return Amount(epsilon * event.count, delta * event.count)


def _rho(event: Event, neighbours: Neighbours) -> Fraction:
    if isinstance(event, ApproximateDP) and event.delta > 0:
        raise InputError(
            "A release with a delta of its own has no zCDP cost. "
            "Charge it to a budget made with rule='basic'."
        )
    rho = exact(event.rho) if isinstance(event, ZCDP) else _shift(event) ** 2 / 2
    return rho * event.count * (4 if neighbours == "replace" else 1)


def _shift(event: Event) -> Fraction:
    """Sensitivity over noise, which for a pure release is its epsilon."""
    assert not isinstance(event, ZCDP)
    if not isinstance(event, Gaussian | Laplace):
        return exact(event.epsilon)
    # In floats 1 / (1 / x) can miss x, so look for the x that the multiplier was made from.
    noise, inverse = event.noise_multiplier, 1 / event.noise_multiplier
    nearby = (inverse, math.nextafter(inverse, 0), math.nextafter(inverse, math.inf))
    sources = [exact(x) for x in nearby if 1 / x == noise] or [exact(inverse)]
    return min(sources, key=lambda source: source.denominator)
