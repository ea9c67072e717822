"""A survival model's baseline hazard, and its first estimate from a noisy life table."""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim.data.follow_up import unsigned
from fedsim.data.population import Layout
from fedsim.dp.discovery import NoisyCounts, find_distributions
from fedsim.dp.floats import Floats
from fedsim.dp.queries import Bins
from fedsim.errors import InputError
from fedsim.settings import Settings

INTERVALS = 12
# Where each ends, in horizons. The first are short, since that is where hazards change fastest.
ENDS = (np.arange(1, INTERVALS + 1) / INTERVALS) ** 2
MOST_LOG_HAZARD_RATIO = 30.0
_LEAST_HAZARD = 1e-9  # above zero, so that an encoded target's sign is plain
_MOST_FOLLOWED = 20  # a horizon that is found leaves one row in this many beyond it

Profile = Annotated[
    tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=INTERVALS, max_length=INTERVALS)
]


class Baseline(Settings):
    """A row whose model gives f has the `hazards` times exp(slope * (f - centre)).

    `hazards` are each interval's own, and add up to the cumulative hazard at the horizon.
    `filled` is the share of the rows that are no blanks, and `followed` the share of those that
    would be followed in each interval, had none the event. `spread` is the deviation of the log
    hazard ratios.
    """

    horizon: float = Field(gt=0)
    hazards: Profile = tuple(np.diff(ENDS, prepend=0).tolist())
    filled: float = Field(default=1.0, gt=0)
    followed: Profile = (1.0,) * INTERVALS
    centre: float = 0.0
    slope: float = Field(default=1.0, gt=0)
    spread: float = Field(default=1.0, gt=0)

    @property
    def knots(self) -> Floats:
        return self.horizon * ENDS

    @property
    def event_share(self) -> float:
        """Of the rows that are no blanks, by the life table."""
        return float(-np.diff(np.exp(-np.cumsum([0, *self.hazards]))) @ self.followed)

    def fitted(self) -> Floats:
        """What changes after training, as an array to send."""
        return np.array([self.centre, self.slope, self.spread, *self.hazards])

    def with_fitted(self, values: Floats) -> "Baseline":
        """The other way. Raises ValueError if they make no baseline."""
        centre, slope, spread, *hazards = np.ravel(values).tolist()
        fitted = {"centre": centre, "slope": slope, "spread": spread, "hazards": hazards}
        return Baseline.model_validate({**dict(self), **fitted})

    def targets(self, targets: NDArray[Any]) -> NDArray[np.float32]:
        """What the loss takes: the baseline's cumulative hazard, negative if no event was seen."""
        times, events = unsigned(targets)
        reached = np.interp(times, [0, *self.knots], np.cumsum([_LEAST_HAZARD, *self.hazards]))
        return np.asarray(np.where(events & (times <= self.horizon), reached, -reached), np.float32)

    def curves(self, outputs: Floats) -> Floats:
        """[rows, 2, INTERVALS]: the knots, and each row's cumulative hazard at them."""
        logs = self.slope * (outputs.reshape(len(outputs), 1) - self.centre)
        ratios = np.exp(logs.clip(-MOST_LOG_HAZARD_RATIO, MOST_LOG_HAZARD_RATIO))
        return np.stack(np.broadcast_arrays(self.knots, ratios * np.cumsum(self.hazards)), axis=1)


def rounded(values: Floats) -> tuple[float, ...]:
    """To three figures, so that the count of rows that they were divided by cannot be recovered."""
    return tuple(float(f"{max(value, _LEAST_HAZARD):.3g}") for value in values)


def find_baseline(
    layout: Layout, counts: NoisyCounts, *, rows: int, filled: float, share: float
) -> Baseline:
    """Spends this `share` on a life table of the `filled` rows, and on the horizon if need be."""
    horizon = layout.horizon
    if horizon is None:
        share /= 2
        horizon = _find_horizon(layout.target, counts, rows=filled, share=share)
    # Each cell has noise of its own, so few rows get few intervals.
    clarity = math.sqrt(filled / max(counts.deviation(share), 1)) / 2
    step = INTERVALS // max(count for count in (2, 3, 4, 6, 12) if count <= max(clarity, 2))
    ends = ENDS[step - 1 :: step]
    times = Bins(column=layout.target, edges=tuple(np.nextafter(horizon * ends, np.inf).tolist()))
    (answer,) = counts([((times, Bins(column=layout.event, edges=(0.5,))), share)])
    table = answer.values.reshape(times.size, -1)[:-1, :2]
    # Noise is left in until the end, so that it cancels along the sums.
    censored, events = (table + (filled - table.sum()) / table.size).T
    at_start = np.cumsum((censored + events)[::-1])[::-1][:-1]
    doubt = answer.deviation + 0.5
    at_risk = np.maximum(at_start - censored[:-1] / 2, doubt)
    # Each interval leans on the overall rate, by as many events as the noise could make.
    lengths, events = np.diff(ends, prepend=0), events[:-1]
    rate = max(events.sum(), doubt) / (at_risk @ lengths)
    usual = -np.expm1(-rate * lengths)
    chances = ((events.clip(0) + doubt / 2) / (at_risk + doubt / 2 / usual)).clip(1e-9, 0.98)
    survival = np.cumprod(np.append(1, 1 - chances[:-1]))
    followed = np.minimum.accumulate(np.minimum(at_risk / survival, filled)) / filled
    hazards = np.repeat(-np.log1p(-chances) / lengths, step) * np.diff(ENDS, prepend=0)
    return Baseline(
        horizon=horizon,
        hazards=rounded(hazards),
        filled=rounded(np.array([filled / rows]))[0],
        followed=rounded(np.repeat(followed, step)),
    )


def _find_horizon(name: str, counts: NoisyCounts, *, rows: float, share: float) -> float:
    """A time that enough rows were followed beyond for the noise not to have made it up."""
    found = find_distributions(counts, [name], rows=rows, share=share)[name]
    beyond = min(0.25, max(1 / _MOST_FOLLOWED, 3 * found.noise / rows))
    horizon = float(np.quantile(found.quantiles(with_zeros=False), 1 - beyond))
    if not (found.seen and horizon > 1e-9):
        raise InputError(
            f"The rows are too few to find how long {name!r} runs at this epsilon, or most of its "
            "values are zero. Set data.horizon to the longest time that you want predictions for."
        )
    return float(f"{horizon:.2g}")
