"""What a release cost, described apart from any way of accounting for it.

Each event stands for `count` releases about one unit of privacy, with the query scaled so that it
moves by at most 1 between the event's `neighbours`. Ledgers store events and derive epsilon from
them, so the meaning of a stored event never changes.

- `add_remove`: one table has the unit, and the other lacks it. The number of units is private.
- `blank`: the other has a blank, which contributes nothing, in its place. The number is public.
- `replace`: the other has any other unit in its place. The number is public.

A release for `add_remove` holds for `blank` at the same cost, since it never sees the blanks. Both
hold for `replace` at twice the distance, by way of the blank. Nothing holds the other way: a
public count breaks `add_remove`, and noise sized for `replace` need not allow for a blank.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, get_args

from fedsim.errors import InputError, suggest

__all__ = [
    "ZCDP",
    "ApproximateDP",
    "Event",
    "Gaussian",
    "Laplace",
    "Neighbours",
    "PureDP",
    "event_from_dict",
    "merge",
]

Neighbours = Literal["add_remove", "blank", "replace"]
UNITS = ("record", "person", "site")
_CHANGES: dict[Neighbours, str] = {
    "add_remove": "adding or removing one {}",
    "blank": "swapping one {} for a blank",
    "replace": "replacing one {}",
}

MOST_RELEASES = 10**12
VAST = 1e100  # a loss past this counts as infinite, so that squares and sums never overflow


def checked_number(
    name: str, value: object, *, at_most: float = math.inf, positive: bool = False
) -> float:
    """The value as a finite float between 0 and `at_most`, or an error that names it."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value) + 0.0  # turns -0.0 into 0.0
        if math.isfinite(number) and 0 <= number <= at_most and (number > 0 or not positive):
            return number
    lower = "above 0" if positive else "of at least 0"
    upper = f" and at most {at_most:g}" if math.isfinite(at_most) else ""
    raise InputError(f"{name} must be a finite number {lower}{upper}, not {value!r}.")


def checked_delta(value: object, *, positive: bool = False) -> float:
    """A delta to be met. One of 1 would promise nothing."""
    if isinstance(value, Real) and not isinstance(value, bool):
        delta = float(value) + 0.0
        if 0 <= delta < 1 and (delta > 0 or not positive):
            return delta
    lower = "above 0" if positive else "at least 0"
    raise InputError(f"delta must be {lower} and below 1, such as 1e-5, not {value!r}.")


def checked_count(name: str, value: object) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        count = int(value)
        if 0 <= count <= MOST_RELEASES:
            return count
    raise InputError(f"{name} must be a whole number from 0 to {MOST_RELEASES:,}, not {value!r}.")


def checked_neighbours(value: object) -> Neighbours:
    for neighbours in _CHANGES:
        if value == neighbours:
            return neighbours
    raise InputError(f"neighbours must be 'add_remove', 'blank' or 'replace', not {value!r}.")


def change_in_words(neighbours: Neighbours, unit: str = "unit") -> str:
    """What turns a table into its neighbour, such as "replacing one record"."""
    return _CHANGES[neighbours].format(unit)


def checked_unit(value: object) -> str:
    if isinstance(value, str) and value in UNITS:
        return value
    raise InputError(f"unit must be 'record', 'person' or 'site', not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class _Repeated:
    """What every event has.

    Args:
        count: How many such releases are made.
        neighbours: Those for which the noise was sized: "add_remove", "blank" or "replace".
    """

    mechanism: ClassVar[str]
    count: int = 1
    neighbours: Neighbours = "add_remove"

    def __post_init__(self) -> None:
        # Plain floats and ints, so that equal events hash alike and NumPy scalars reach JSON.
        for name, value in self._parameters().items():
            at_most = 1 if name in ("sampling_rate", "delta") else math.inf
            object.__setattr__(self, name, checked_number(name, value, at_most=at_most))
        object.__setattr__(self, "count", checked_count("count", self.count))
        checked_neighbours(self.neighbours)

    def _parameters(self) -> dict[str, float]:
        return {each.name: getattr(self, each.name) for each in fields(self)[2:]}

    def _stated(self) -> dict[str, str | float]:
        named = {} if self.neighbours == "add_remove" else {"neighbours": self.neighbours}
        return {**self._parameters(), "count": self.count, **named}

    @property
    def private(self) -> bool:
        """False for a release without noise, which no finite epsilon covers."""
        values = self._parameters()
        loss = values.get("epsilon", values.get("rho", 0.0))
        return values.get("noise_multiplier", 1.0) >= 1 / VAST and loss <= VAST

    def to_dict(self) -> dict[str, str | float]:
        """The stored form, in which `neighbours` is left out only if it is `add_remove`."""
        return {"mechanism": self.mechanism, **self._stated()}

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self._stated().items())
        return f"{type(self).__name__}({shown})"


@dataclass(frozen=True, kw_only=True, repr=False)
class Gaussian(_Repeated):
    """Gaussian noise on a sum over a secret Poisson sample. No noise means not private.

    Args:
        sampling_rate: Each unit's chance of joining each release, independently. Shuffled batches
            must be booked at 1.
        noise_multiplier: The standard deviation over the L2 sensitivity.
        count: How many such releases are made.

    Example:
        >>> from fedsim import dp
        >>> steps = dp.Gaussian(noise_multiplier=1.1, sampling_rate=0.01, count=1000)
        >>> round(dp.epsilon(steps, delta=1e-5), 1)
        1.5
    """

    mechanism = "gaussian"
    sampling_rate: float = 1.0
    noise_multiplier: float


@dataclass(frozen=True, kw_only=True, repr=False)
class Laplace(_Repeated):
    """Laplace noise, continuous or on any grid.

    It is priced as the worst mechanism with epsilon 1 / `noise_multiplier`, which is exactly what a
    count with noise on the integers is. The continuous curve would understate that.

    Args:
        noise_multiplier: The noise's scale over the L1 sensitivity.
        count: How many such releases are made.

    Example:
        >>> from fedsim import dp
        >>> dp.epsilon(dp.Laplace(noise_multiplier=2, count=3), delta=0)
        1.5
    """

    mechanism = "laplace"
    noise_multiplier: float


@dataclass(frozen=True, kw_only=True, repr=False)
class PureDP(_Repeated):
    """Any mechanism that is `epsilon`-differentially private.

    Args:
        epsilon: The loss of each release.
        count: How many such releases are made.

    Example:
        >>> from fedsim import dp
        >>> dp.epsilon(dp.PureDP(epsilon=0.5, count=4), delta=0)
        2.0
    """

    mechanism = "pure_dp"
    epsilon: float


@dataclass(frozen=True, kw_only=True, repr=False)
class ApproximateDP(_Repeated):
    """Any mechanism that is (`epsilon`, `delta`)-differentially private.

    Args:
        epsilon: The loss of each release.
        delta: The chance that this bound fails, for each release.
        count: How many such releases are made.

    Example:
        >>> from fedsim import dp
        >>> round(dp.epsilon(dp.ApproximateDP(epsilon=1, delta=1e-6, count=2), delta=2e-6), 2)
        2.0
    """

    mechanism = "approximate_dp"
    epsilon: float
    delta: float


@dataclass(frozen=True, kw_only=True, repr=False)
class ZCDP(_Repeated):
    """Any mechanism that is `rho`-zero-concentrated (Bun and Steinke 2016).

    Args:
        rho: The cost of each release.
        count: How many such releases are made.

    Example:
        >>> from fedsim import dp
        >>> round(dp.epsilon(dp.ZCDP(rho=0.5), delta=1e-5), 1)
        4.7
    """

    mechanism = "zcdp"
    rho: float


Event = Gaussian | Laplace | PureDP | ApproximateDP | ZCDP

_KINDS: dict[str, type[Event]] = {kind.mechanism: kind for kind in get_args(Event)}


def event_from_dict(stored: Mapping[str, object]) -> Event:
    """Reads a stored event.

    Args:
        stored: What an event's `to_dict` gave.

    Returns:
        The event.

    Example:
        >>> from fedsim.dp import events
        >>> events.event_from_dict({"mechanism": "zcdp", "rho": 0.5, "count": 2})
        ZCDP(rho=0.5, count=2)
    """
    if not isinstance(stored, Mapping):
        raise InputError(f"An event is a mapping with a 'mechanism', not {stored!r}.")
    values: dict[str, Any] = dict(stored)
    name = str(values.pop("mechanism", None))
    if name not in _KINDS:
        raise InputError(
            f"An event's mechanism is one of {', '.join(_KINDS)}, not {name!r}."
            + suggest(name, _KINDS)
        )
    try:
        return _KINDS[name](**values)
    except TypeError:
        expected = ", ".join(each.name for each in fields(_KINDS[name]))
        raise InputError(f"A {name} event has {expected}; this one has {list(values)}.") from None


def merge(events: Event | Iterable[Event]) -> tuple[Event, ...]:
    """Adds the counts of like events, and drops empty ones.

    Args:
        events: One event or several.

    Returns:
        The merged events, in order of first appearance.

    Example:
        >>> from fedsim.dp import events
        >>> events.merge([events.PureDP(epsilon=1), events.PureDP(epsilon=1)])
        (PureDP(epsilon=1.0, count=2),)
    """
    counts: dict[Event, int] = {}
    for event in events if isinstance(events, Iterable) else (events,):
        if not isinstance(event, Event):
            raise InputError(f"Expected events such as Gaussian(...) or PureDP(...): {event!r}.")
        single = replace(event, count=1)
        counts[single] = counts.get(single, 0) + event.count
    return tuple(replace(event, count=count) for event, count in counts.items() if count)


def sized_for(neighbours: Neighbours, events: Event | Iterable[Event]) -> tuple[Event, ...]:
    """The events, merged, with `neighbours` named on those that have the default, `add_remove`.

    This is the caller's claim about how the noise was sized. It converts nothing.
    """
    return merge(
        replace(event, neighbours=neighbours) if event.neighbours == "add_remove" else event
        for event in merge(events)
    )


def shared_neighbours(events: Iterable[Event]) -> Neighbours | None:
    """The neighbours for which all the events hold at their own cost, if there are any."""
    named = {event.neighbours for event in events}
    if "replace" in named:
        return "replace" if len(named) == 1 else None
    return "blank" if "blank" in named else "add_remove"
