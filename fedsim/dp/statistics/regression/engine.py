"""Weighted M-estimation from noisy sums, after Avella-Medina, Bradshaw and Loh (2023).

Pilot rounds whiten the terms, size the bounds, and take Newton steps that are damped as a Kalman
filter's are. The last rounds keep those bounds fixed. Their scores give one undamped step, whose
variance is a sandwich with the noise in its middle.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedsim.dp.floats import Floats
from fedsim.dp.queries import Answer
from fedsim.dp.statistics.regression.families import FOLLOW_UP, Linear, Point
from fedsim.dp.statistics.regression.first_looks import Start, first_looks
from fedsim.dp.statistics.regression.rounds import Request, Rounds
from fedsim.dp.statistics.regression.sizes import Sizes, sizes_for
from fedsim.dp.statistics.regression.sums import Curvature, Model, Residuals, Score, ScoreProducts
from fedsim.dp.statistics.regression.tails import Tails

# A term gets no interval past any of these.
MOST_DOUBT = 0.3  # the noise on its curvature, as a share of that
MOST_ERROR = 0.8  # its standard error, in the linear predictor of the rows that bear on it
MOST_SCATTER = 1.0  # the variance of a usual row's linear predictor

_LONGEST_STEP = 1.5  # in a usual row's linear predictor, where the link is curved


@dataclass(frozen=True)
class Fit:
    """The coefficients in the columns' own units, and their standard errors.

    An error is true only where `is_sound`. `sites` are those whose rows the fit covers.
    """

    start: Start
    coefficients: Floats
    errors: Floats
    is_sound: NDArray[np.bool_]
    sites: tuple[int, ...]


@dataclass(frozen=True)
class _Round:
    """Where a round was scored, and its answers, which are in the whitened terms."""

    coefficients: Floats
    score: Answer
    curvature: Answer
    third: Answer | None


def fit(model: Model, rounds: Rounds) -> Fit:
    """Spends all that `rounds` has left, in at most 12 of them."""
    start = first_looks(model, rounds)
    search = _Search(start, sizes_for(start, rounds), rounds)
    for shares in search.sizes.pilot_shares:
        search.pilot(shares)
    by_sites: dict[tuple[int, ...], list[_Round]] = defaultdict(list)
    for shares in search.sizes.last_shares:
        answered = search.last(shares)
        by_sites[answered.score.sites].append(answered)
    # Sums over different sites solve different equations, so only one set of sites is used.
    sites = max(reversed(by_sites), key=lambda each: len(each) * len(by_sites[each]))
    return search.conclude(by_sites[sites])


class _Search:
    """The state between rounds.

    `curvature`, and the `variance` that the coefficients are taken to have, are in the whitened
    terms. `information` is the intercept's curvature.
    """

    def __init__(self, start: Start, sizes: Sizes, rounds: Rounds) -> None:
        self.start, self.sizes, self.rounds, self.model = start, sizes, rounds, start.model
        width, is_bounded = self.model.width, self.model.family.bounded
        self.is_curved = not isinstance(self.model.family, Linear)
        self.tails = None if is_bounded else Tails(start.rows, rounds.is_pure)
        self.clip = 1.0 if is_bounded else 3.0
        self.coefficients = np.eye(width)[0] * start.intercept
        self.variance = np.eye(width) * (1 + self.is_curved) / width
        self.whitening, self.information = np.eye(width), sizes.information
        self.curvature = self.model.covariance() * self.information
        # Padding stops the whitening from stretching a direction in which only a few rows lie.
        self.padding = self.model.covariance(sizes.padding) - self.model.covariance()
        self._whiten(0.0)

    def pilot(self, shares: Floats) -> None:
        answered = self._ask(shares, is_last=False)
        self.curvature, noise = _denoised(answered.curvature, self.curvature)
        step = self._step(answered.score, self.curvature, noise)
        if self.tails and answered.third:
            is_near = bool(step @ step < self.tails.scale**2 / 4)
            self.tails.learn(answered.third.values, answered.third.deviation, memory=0.5 * is_near)
            self.clip = max(self.tails.clip(self.sizes.noise), self.model.family.least_clip)
        self._whiten(noise)

    def last(self, shares: Floats) -> _Round:
        answered = self._ask(shares, is_last=True)
        self._step(answered.score, *_denoised(answered.curvature, self.curvature))
        return answered

    def _ask(self, shares: Floats, *, is_last: bool) -> _Round:
        model, point = (
            self.model,
            Point(
                coefficients=tuple(self.coefficients.tolist()),
                whitening=tuple(map(tuple, self.whitening.tolist())),
                reach=self.sizes.reach,
                most_curvature=self.sizes.room * self.information,
                clip=self.clip,
                follow_up=FOLLOW_UP * self.sizes.widening,
            ),
        )
        requests: list[Request] = [
            (Score(model=model, point=point), shares[0]),
            (Curvature(model=model, point=point, exact=is_last), shares[1]),
        ]
        units = [point.reach * point.clip, point.most_curvature, 1]
        if is_last:
            requests.append((ScoreProducts(model=model, point=point), shares[2]))
            units[2] = units[0] ** 2 * self.rounds.rows_per_unit
        elif self.tails:
            edges = self.tails.edges
            requests.append((Residuals(model=model, point=point, edges=edges), shares[2]))
        score, curvature, *third = (
            Answer(each.values * unit, each.deviation * unit, each.sites)
            for each, unit in zip(self.rounds(requests), units, strict=False)
        )
        return _Round(self.coefficients, score, curvature, next(iter(third), None))

    def _step(self, score: Answer, curvature: Floats, noise: float) -> Floats:
        """Moves as far as the score is surer than the coefficients, given the curvature's noise."""
        variance, ones = self.variance, np.eye(len(curvature))
        stray = score.deviation**2 + (noise**2 + 1e-14 * (curvature**2).sum()) * variance.trace()
        told = curvature @ variance
        gain = np.linalg.solve(told @ curvature + stray * ones, told).T
        step: Floats = gain @ score.values
        if self.is_curved:
            step *= _LONGEST_STEP / max(float(np.linalg.norm(step)), _LONGEST_STEP)
        self.coefficients = self.coefficients + self.whitening @ step
        variance = variance - gain @ told
        # A long step leaves an error of its own.
        variance += np.outer(step, step) / 8 + ones * (step @ step) / 16 / len(step)
        self.variance = (variance + variance.T) / 2
        return step

    def _whiten(self, noise: float) -> None:
        """Gives the terms unit variances among the rows as they are weighted."""
        width, constant = len(self.curvature), np.linalg.inv(self.whitening)[:, 0]
        information = max(constant @ self.curvature @ constant, noise, 1e-3)
        moments = (self.curvature + np.eye(width) * noise * (width / 2) ** 0.5) / information
        spreads, axes = np.linalg.eigh(moments + self.whitening.T @ self.padding @ self.whitening)
        change = axes / np.sqrt(spreads.clip(0.01)) @ axes.T
        change *= np.linalg.norm(np.linalg.solve(change, constant))
        self.whitening, self.curvature = self.whitening @ change, change @ self.curvature @ change
        # A bound that noise set too low would lower the weights, and so the next bound.
        trust = 1 / (1 + (10 * noise / self.information) ** 2)
        self.information *= (information / self.information) ** trust

    def conclude(self, rounds: Sequence[_Round]) -> Fit:
        design, back = self.model.design, np.asarray(np.linalg.inv(self.whitening), np.float64)
        rounds = [each for each in rounds[:-1] if self._is_near(each, back)] + [rounds[-1]]
        score, measured = _mean([r.score for r in rounds]), _mean([r.curvature for r in rounds])
        curvature, _ = _denoised(measured, self.curvature)
        products, blur = _denoised(_mean([r.third for r in rounds if r.third]), curvature)
        spreads, axes = np.linalg.eigh(curvature)
        inverse = axes / np.maximum(spreads, 2 * measured.deviation + 1e-9 * spreads[-1]) @ axes.T
        step = inverse @ score.values
        fitted = np.mean([each.coefficients for each in rounds], axis=0) + self.whitening @ step
        noise = score.deviation**2 + self._missed(step, measured.deviation)
        covariance = inverse @ (products + noise * np.eye(len(step))) @ inverse

        def along(directions: Floats, matrix: Floats) -> Floats:
            return np.asarray((directions @ matrix * directions).sum(axis=1))

        whitening = self.whitening[: design.width]
        contrasts = design.to_units() @ whitening
        pulls = contrasts @ inverse
        # By the curvature as it was measured, since shrinking it could hide a direction with none.
        clarities = along(pulls, measured.values) / (pulls**2).sum(axis=1)
        doubts = measured.deviation / np.maximum(clarities, measured.deviation + 1e-300)
        is_sound = (doubts < MOST_DOUBT) & (not self.start.doubts)
        # A variance that is itself noisy needs a wider interval, as in Student's t.
        variances = along(contrasts, covariance)
        variances += np.hypot(variances, 3 * blur * (pulls**2).sum(axis=1))
        variances *= (1 + doubts**2) / 2
        if self.is_curved:
            scatter = (covariance * curvature).sum() / along(back.T[:1], curvature)[0]
            errors = np.sqrt(along(whitening, covariance)) * design.jumps
            is_sound &= (errors < MOST_ERROR) & (scatter < MOST_SCATTER)
            variances *= 1 + 0.3 * scatter
        fitted = fitted if is_sound.any() else self.coefficients  # the damped steps stray less
        coefficients, errors = design.to_units() @ fitted[: design.width], np.sqrt(variances)
        if isinstance(self.model.family, Linear):
            outcome = self.model.family.outcome
            coefficients, errors = coefficients * outcome.scale, errors * outcome.scale
            coefficients[0] += outcome.centre
        return Fit(self.start, coefficients, errors, is_sound, score.sites)

    def _is_near(self, earlier: _Round, back: Floats) -> bool:
        """Whether a round was scored close enough to the end to be of use."""
        gap = back @ (earlier.coefficients - self.coefficients)
        allowed = 4 * earlier.score.deviation**2 + 0.01 * self.information * self.clip**2
        return bool(self._missed(gap, earlier.curvature.deviation) < allowed)

    def _missed(self, step: Floats, curvature_noise: float) -> float:
        """The variance in each score that comes of taking it to be linear over this step."""
        bend = self.is_curved * 0.3 * self.information * (step @ step)
        return float(curvature_noise**2 / 2 * (step @ step) + bend**2 / len(step))


def _mean(answers: Sequence[Answer]) -> Answer:
    deviation = np.linalg.norm([each.deviation for each in answers]) / len(answers)
    values = np.mean([each.values for each in answers], axis=0)
    return Answer(values, float(deviation), answers[0].sites)


def _denoised(measured: Answer, expected: Floats) -> tuple[Floats, float]:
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
