"""What a release costs, how that is charged, and what comes back."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

from fedsim.dp.events import (
    ApproximateDP,
    Gaussian,
    Neighbours,
    PureDP,
    change_in_words,
    checked_delta,
    checked_neighbours,
    checked_number,
    checked_unit,
    sized_for,
)
from fedsim.dp.guarantees import Guarantee
from fedsim.dp.mechanisms.arguments import checked_size
from fedsim.errors import InputError

if TYPE_CHECKING:
    from fedsim.dp.budget import Spendable

Value = TypeVar("Value")

# Noise is raised by this factor, which covers the rounding in working out its scale.
ROUND_UP = 1 + 2**-46
WIDEST_EPSILON = 1e9
NOISE_ONLY = "95% bound on the noise alone, not on sampling error"
WITH_SAMPLING = "95% intervals, which cover sampling and noise together"


def checked_epsilon(epsilon: object) -> float:
    return checked_size("epsilon", epsilon, within=WIDEST_EPSILON)


def checked_budget(budget: "Spendable | None") -> "Spendable | None":
    if budget is not None and not hasattr(budget, "spend"):
        raise InputError(f"budget must be a Budget, such as Budget(epsilon=1), not {budget!r:.80}.")
    return budget


@dataclass(frozen=True, kw_only=True, eq=False)
class Price(Guarantee):
    """A guarantee that is paid for. Its events are scaled to its neighbours."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # equal prices may buy unequal values

    def __post_init__(self) -> None:
        events = sized_for(checked_neighbours(self.neighbours), self.events)
        object.__setattr__(self, "events", events)
        checked_unit(self.unit)

    @classmethod
    def of(
        cls, epsilon: float, delta: float = 0.0, *, neighbours: Neighbours, unit: str = "record"
    ) -> Self:
        """The cost of any mechanism with this guarantee.

        Args:
            epsilon: The guarantee's epsilon.
            delta: The guarantee's delta.
            neighbours: Which tables count as neighbours: "add_remove", "blank" or "replace".
            unit: What is protected: "record", "person" or "site".

        Returns:
            The price, with one event.
        """
        event = ApproximateDP(epsilon=epsilon, delta=delta) if delta else PureDP(epsilon=epsilon)
        return cls(events=(event,), epsilon=epsilon, delta=delta, neighbours=neighbours, unit=unit)

    @property
    def guarantee(self) -> str:
        """The guarantee in words, with its unit and neighbours."""
        delta = f", delta {self.delta:.3g}" if self.delta else ""
        return (
            f"epsilon {self.epsilon:.4g}{delta}, for {change_in_words(self.neighbours, self.unit)}"
        )

    def charge(self, budget: "Spendable | None", description: str) -> None:
        """Spends this price, or raises BudgetExceededError.

        Args:
            budget: What to charge. With None, nothing is charged.
            description: What it was for, in the audit trail.
        """
        if (budget := checked_budget(budget)) is None:
            return
        budget.spend(
            self.events,
            description=description + ("" if self.unit == "record" else f", for each {self.unit}"),
            delta=self.delta or None,
            neighbours=self.neighbours,
            unit=self.unit,
        )

    def release(
        self,
        value: Value,
        *,
        mechanism: str,
        bound: Callable[[float], Any],
        sensitivity: Any = None,
        scale: Any = None,
        error_unit: str = "",
        notes: tuple[str, ...] = (),
    ) -> "Release[Value]":
        """Joins this price to what it paid for.

        Args:
            value: The noised value.
            mechanism: The mechanism's name.
            bound: From a chance of failure to the error bound.
            sensitivity: As in `Release`.
            scale: As in `Release`.
            error_unit: As in `Release`.
            notes: As in `Release`.

        Returns:
            The release.
        """
        return Release(
            **{each.name: getattr(self, each.name) for each in fields(Price)},
            value=value,
            mechanism=mechanism,
            sensitivity=sensitivity,
            scale=scale,
            error_unit=error_unit,
            notes=notes,
            _bound=bound,
        )


def gaussian_cost(
    epsilon: float, delta: float, *, neighbours: Neighbours, unit: str = "record"
) -> tuple[Price, float]:
    """The cost of the least Gaussian noise with this guarantee, and its noise multiplier."""
    from fedsim.dp.accounting import gaussian_noise_for

    delta = checked_delta(delta, positive=True)
    multiplier = gaussian_noise_for(epsilon=epsilon, delta=delta)
    events = (Gaussian(noise_multiplier=multiplier),)
    cost = Price(events=events, epsilon=epsilon, delta=delta, neighbours=neighbours, unit=unit)
    return cost, multiplier


@dataclass(frozen=True, kw_only=True, eq=False)
class Release(Price, Generic[Value]):
    """A private value with its cost and its accuracy. Every field is safe to publish.

    It also has the `epsilon`, `delta`, `neighbours`, `unit` and `events` of its `Price`.

    Attributes:
        value: The noised result.
        mechanism: The mechanism's name.
        sensitivity: In the value's units, and in the L1 or L2 norm to match `scale`.
        scale: A Laplace scale or a Gaussian deviation, in the value's units. It and `sensitivity`
            are None for a value that is not a sum plus noise.
        error_unit: What the error is measured in, if not the value's units.
        notes: What a reader of the value should know.
        sites: The names of the sites whose rows are in it, if it is of several.

    Example:
        >>> from fedsim import dp
        >>> release = dp.laplace(120.0, sensitivity=1, epsilon=0.5)
        >>> release.guarantee, round(release.error)
        ('epsilon 0.5, for adding or removing one record', 6)
    """

    value: Value
    mechanism: str
    sensitivity: Any
    scale: Any
    error_unit: str
    notes: tuple[str, ...]
    _bound: Callable[[float], Any] = field(repr=False)
    sites: tuple[str, ...] = ()
    _limits: Callable[[float], Any] | None = field(default=None, repr=False)
    _layout: Callable[[Any], str] = field(default=str, repr=False)
    _covers: str = field(default=NOISE_ONLY, repr=False)  # for a value that is not a table

    def error_bound(self, confidence: float = 0.95) -> Any:
        """How far the noise may have moved each entry from the exact answer.

        The exact answer is that of the clamped and capped data. For a table with `lower` and
        `upper`, and for a fitted line, it is the population's, and the bound covers sampling too.

        Args:
            confidence: The least probability with which each entry is within its bound.

        Returns:
            One bound, or one for each entry, in the value's units unless `error_unit` names others.
        """
        if checked_number("confidence", confidence, at_most=1, positive=True) == 1:
            raise InputError("confidence must be below 1, such as 0.95.")
        return self._bound(1 - confidence)

    def interval(self, confidence: float = 0.95) -> Any:
        """Limits that cover what `error_bound` does, and need not be even about the value.

        Args:
            confidence: The chance that an entry's limits hold its true value.

        Returns:
            The lower limits and the upper limits. A table's are those of its estimates.
        """
        error, value = self.error_bound(confidence), cast(Any, self.value)
        if self._limits is not None:
            return self._limits(1 - confidence)
        if self.error_unit:
            raise InputError(
                f"This release's error is in {self.error_unit}, which gives no limits."
            )
        value = value["estimate"] if hasattr(value, "columns") else value
        return value - error, value + error

    @property
    def error(self) -> Any:
        """The error bound at 95% confidence."""
        return self.error_bound()

    def __float__(self) -> float:
        return float(self.value)  # type: ignore[arg-type]

    def __str__(self) -> str:
        value: Any = self.value
        error = self.error
        if hasattr(value, "columns"):
            head = f"{self._layout(value)}\n{WITH_SAMPLING}"
        elif hasattr(value, "to_frame"):
            table = value.to_frame("value").assign(**{f"± {self.error_unit}".strip(): error})
            head = f"{table}\n{self._covers}"
        else:
            error = max(error.values()) if isinstance(error, dict) else error
            head = (
                f"{_brief(value, 6)} ± {_brief(error, 3)} {self.error_unit}".strip()
                + f" ({self._covers})"
            )
        return "\n".join([f"{head}; {self.guarantee}", *self.notes])

    __repr__ = __str__


def _brief(value: object, digits: int) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"
    return str(value)
