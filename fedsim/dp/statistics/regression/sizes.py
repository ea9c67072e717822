"""How a fit splits its budget and how tightly it bounds a row, by how dear the noise is.

Tight bounds mean little noise, but unequal weights, which waste rows. So the bounds widen as the
rows outgrow the noise, and with no noise nearly every weight is 1.
"""

from dataclasses import dataclass

import numpy as np

from fedsim.dp.floats import Floats
from fedsim.dp.statistics.regression.families import Hazards, Logistic
from fedsim.dp.statistics.regression.first_looks import Start
from fedsim.dp.statistics.regression.rounds import Rounds
from fedsim.dp.statistics.regression.tails import LEAST_CLIP

# Each round's weights for its scores, its curvature, and its residuals or its scores' products:
# those of the pilot rounds, then those of the last ones.
SCHEDULE = (
    ((1, 2, 0.3), (1.5, 2, 0.3), (2, 2, 0.4), (2.5, 2, 0.6), (3, 1, 1.6)),
    ((15, 3.2, 1.2),) * 4,
)
SHORT_SCHEDULE = ((9, 8, 3), (9, 5, 4), (9, 4, 5)), ((28, 14, 4),)  # for heavy Laplace noise
_SHORT_BELOW = 10_000  # rows a term, over the noise that the whole charge would buy

OVERLAP = 1.7  # how much further a share goes where scores and curvature have one bound
REACH = 0.85  # over a usual row's length
WIDEST = 8.0  # how many times it may grow
_NOISE_TO_WIDEN = 0.55  # as a share of the sampling error
_CURVATURE_NOISE = 0.17  # to aim for in its spectrum, as a share of the curvature
_SANDWICH_NOISE = 0.2  # to aim for, as a share of a variance
_USUAL_WEIGHT = 0.8


@dataclass(frozen=True)
class Sizes:
    """The shares have a row for each round.

    `reach` bounds a row's score, and has grown by `widening`. `room` times the intercept's
    curvature, of which `information` is a first guess, bounds a row's curvature. `noise` is what a
    clip of 1 would put on the sum of the residuals. `overlaps` is whether a round's scores and
    curvature are one sum.
    """

    pilot_shares: Floats
    last_shares: Floats
    reach: float
    widening: float
    room: float
    information: float
    padding: float
    noise: float
    overlaps: bool


def overlapping(shares: Floats) -> Floats:
    """What a round's shares are worth, when its scores and curvature are one sum."""
    return np.append(np.minimum(OVERLAP * shares[:2], shares[:2].sum()), shares[2])


def sizes_for(start: Start, rounds: Rounds) -> Sizes:
    family, width = start.model.family, start.model.width
    _, (slope,), (spread,) = family.moments(np.array([start.intercept]))
    # The bound on a hazard is that of a row which is followed to the end.
    slack = np.clip(slope / start.mean, 1, 3) if isinstance(family, Hazards) else 1
    information = start.rows * slope / slack
    is_short = rounds.is_pure and start.rows < _SHORT_BELOW * width * rounds.deviation(1)
    # Laplace noise follows the sum of the bounds. A logistic score is too often at its own.
    overlaps = not rounds.is_pure and not isinstance(family, Logistic)
    pilot, last = SHORT_SCHEDULE if is_short else SCHEDULE
    tilts = [rounds.tilts.get(kind, 1.0) for kind in ("xy", "xx", "y")]
    shares = np.array([*pilot, *last]) * tilts
    shares[: len(pilot), 2] *= not family.bounded

    def deviation(column: int, cells: int) -> float:
        worth = overlapping(shares[-1]) if overlaps else shares[-1]
        share = rounds.left * worth[column] / shares.sum()
        return float(rounds.deviation(share, cells=cells) / len(last) ** 0.5)

    # A row's bound over a usual row's curvature: wide where that is cheap, and never below 1.
    spectrum = deviation(1, width**2) * slack * width * max(width, 6) ** 0.5
    room = _CURVATURE_NOISE * start.rows / spectrum
    shares[:, 1] *= np.clip(0.85 / room, 1, 2)
    reach = REACH * spread * width**0.5
    noise = deviation(0, width) * reach
    sampling = information**0.5 / (1 if family.bounded else LEAST_CLIP)
    shares[: len(pilot), 2] *= np.clip(0.5 * (sampling / noise) ** 2, 1, 5)  # to see fewer outliers
    # The noise on the sandwich grows with the bound's square, and falls slowly with epsilon.
    blur = deviation(2, width**2) * reach**2 / (sampling**2 + noise**2)
    growth = np.clip(blur / _SANDWICH_NOISE, 1, 3)
    shares[len(pilot) :, 2] *= growth
    allowed = min(_NOISE_TO_WIDEN * sampling / noise, _SANDWICH_NOISE / blur)
    widening = np.clip(np.sqrt(allowed), 1, WIDEST)
    room = np.clip(1.6 * max(room**0.4, room**0.55), 1.05, 3 * widening**2)
    shares *= rounds.left / shares.sum()
    return Sizes(
        pilot_shares=shares[: len(pilot)],
        last_shares=shares[len(pilot) :],
        reach=reach * widening,
        widening=widening,
        room=room * slack * width / start.rows,
        information=information * _USUAL_WEIGHT,
        padding=1 / (width * room),
        noise=noise * widening / _USUAL_WEIGHT,
        overlaps=overlaps,
    )
