"""From the last rounds' answers to estimates, their errors, and which of those can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.floats import Floats
from fedsim.dp.queries import Answer
from fedsim.dp.statistics.regression.families import Linear
from fedsim.dp.statistics.regression.first_looks import Start

# A term gets no interval past any of these.
MOST_DOUBT = 1 / 3  # the noise on its curvature, as a share of that
MOST_ERROR = 1.2  # its standard error, in the linear predictor of the rows that bear on it
MOST_MOVE = 0.6  # its last step there, unless its standard error explains that
MOST_SCATTER = 1.5  # the variance of a usual row's linear predictor
_VAST_EFFECT = 2.5  # in the linear predictor
LOST_DOUBT = 0.5  # past this in a number, no term gets one


@dataclass(frozen=True)
class Fit:
    """The coefficients in the columns' own units, and their standard errors.

    An error is true only where `is_sound`. A term `is_lost` if it is a number in which the fit
    found no variation of its own. `sites` are those whose rows the fit covers.
    """

    start: Start
    coefficients: Floats
    errors: Floats
    is_sound: NDArray[np.bool_]
    is_lost: NDArray[np.bool_]
    sites: tuple[int, ...]


@dataclass(frozen=True)
class Round:
    """Where a round was scored, and its answers, which are in the whitened terms.

    The `third` counts the residuals in a pilot round, and holds the scores' products in a last one.
    """

    coefficients: Floats
    clip: float
    score: Answer
    curvature: Answer
    third: Answer | None


def conclude(
    start: Start, rounds: Sequence[Round], whitening: Floats, expected: Floats, damped: Floats
) -> Fit:
    """One Newton step from the mean of the `rounds`, which are over the same sites.

    The pilot rounds `expected` a curvature, and the search ended at the `damped` coefficients.
    """
    design, family = start.model.design, start.model.family
    back = np.asarray(np.linalg.inv(whitening), np.float64)
    information = _along(back.T[:1], expected)[0]

    def missed(step: Floats, curvature: Answer) -> float:
        """The variance in each score that comes of taking it to be linear over this step."""
        bend = family.is_curved * 0.3 * (step @ expected @ step)
        return float(curvature.deviation**2 / 2 * (step @ step) + bend**2 / len(step))

    def is_near(earlier: Round) -> bool:
        allowed = 4 * earlier.score.deviation**2 + 0.01 * information * earlier.clip**2
        return bool(missed(back @ (earlier.coefficients - damped), earlier.curvature) < allowed)

    rounds = [*filter(is_near, rounds[:-1]), rounds[-1]]
    score, measured = _mean([r.score for r in rounds]), _mean([r.curvature for r in rounds])
    curvature, curvature_noise = denoised(measured, expected)
    products, products_noise = denoised(_mean([r.third for r in rounds if r.third]), curvature)
    spreads, axes = np.linalg.eigh(curvature)
    inverse = axes / np.maximum(spreads, 2 * measured.deviation + 1e-9 * spreads[-1]) @ axes.T
    step = inverse @ score.values
    # Rows that are still clipped have a score that no step explains, and it pulls on any term.
    unexplained = score.values - (measured.values + measured.values.T) @ step / 2
    noise = score.deviation**2 + max(missed(step, measured), np.mean(unexplained**2))
    covariance = inverse @ (products + noise * np.eye(len(step))) @ inverse
    # Noise in a matrix makes its inverse too large on average.
    covariance /= 1 + min(curvature_noise**2 * (inverse**2).sum(), 0.2)

    to_units, reported = design.to_units(), whitening[: design.width]
    pulls = to_units @ reported @ inverse
    variances, leverages = _along(to_units @ reported, covariance), (pulls**2).sum(axis=1)
    # A variance that is itself noisy needs a wider interval, as in Student's t.
    variances = (variances + np.hypot(variances, 2.5 * products_noise * leverages)) / 2

    # By the curvature as it was measured, since shrinking it could hide a direction with none.
    clarities = _along(pulls, measured.values) / leverages
    doubts = measured.deviation / np.maximum(clarities, measured.deviation + 1e-300)
    # A rare category's few rows can do little harm. A number that is lost confounds the rest.
    is_lost = design.are_numbers & (doubts > LOST_DOUBT)
    is_sound = (doubts < MOST_DOUBT) & (not start.doubts and not is_lost.any())
    if family.is_curved:
        scatter = (covariance * curvature).sum() / _along(back.T[:1], curvature)[0]
        errors = np.sqrt(_along(reported, covariance)) * design.jumps
        # A group with no events takes a long step in every round, and has no finite estimate.
        moves = np.abs(reported @ step) * design.jumps
        is_sound &= moves < np.maximum(MOST_MOVE, 2.2 * errors)
        # Its events, as a share of those predicted, are 1 less that step, and must be clear of 0.
        effects = damped[: design.width] * design.jumps * np.sign(reported @ step)
        effects[0] = 0
        is_sound &= (effects < _VAST_EFFECT) | (1 - 1.25 * moves > 2.5 * errors)
        is_sound &= (errors * np.exp(moves.clip(max=9)) < MOST_ERROR) & (scatter < MOST_SCATTER)

    fitted = np.mean([each.coefficients for each in rounds], axis=0) + whitening @ step
    coefficients = to_units @ (fitted if is_sound.any() else damped)[: design.width]
    centre, scale = 0.0, 1.0
    if isinstance(family, Linear):
        centre, scale = family.outcome.centre, family.outcome.scale
    coefficients = coefficients * scale + np.eye(design.width)[0] * centre
    return Fit(start, coefficients, np.sqrt(variances) * scale, is_sound, is_lost, score.sites)


def _along(directions: Floats, matrix: Floats) -> Floats:
    return np.asarray((directions @ matrix * directions).sum(axis=1))


def _mean(answers: Sequence[Answer]) -> Answer:
    deviation = np.linalg.norm([each.deviation for each in answers]) / len(answers)
    values = np.mean([each.values for each in answers], axis=0)
    return Answer(values, float(deviation), answers[0].sites)


def denoised(measured: Answer, expected: Floats) -> tuple[Floats, float]:
    """A noisy square sum, shrunk towards a multiple of `expected`; and the noise left on an entry.

    Departures within the noise's spectrum shrink by James and Stein's rule. One that stands out of
    it keeps the size that would put it there (Benaych-Georges and Nadakuditi 2011).
    """
    values, width = (measured.values + measured.values.T) / 2, len(expected)
    noise = measured.deviation / 2**0.5
    size = np.linalg.norm(expected)
    expected = expected / size * max(np.sum(values * expected) / size, measured.deviation, 1e-6)
    gaps, axes = np.linalg.eigh(values - expected)
    kept = max(0.25, 1 - noise**2 * (width * (width + 1) - 4) / max(gaps @ gaps, 1e-300))
    spikes = np.sqrt(np.maximum(gaps**2 - 4 * width * noise**2, 0))
    gaps = np.sign(gaps) * np.maximum(kept * np.abs(gaps), spikes)
    spreads, axes = np.linalg.eigh(expected + axes * gaps @ axes.T)
    return axes * spreads.clip(1e-9 * spreads[-1] + 1e-12) @ axes.T, noise * kept**0.5
