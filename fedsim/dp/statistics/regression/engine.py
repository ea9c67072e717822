"""Weighted M-estimation from noisy sums, after Avella-Medina, Bradshaw and Loh (2023).

Pilot rounds whiten the terms, size the bounds, and take Newton steps that are damped as a Kalman
filter's are. The last rounds keep those bounds fixed. Their scores give one undamped step, whose
variance is a sandwich with the noise in its middle.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from fedsim.dp.floats import Floats
from fedsim.dp.queries import Answer
from fedsim.dp.statistics.regression.families import FOLLOW_UP, Point
from fedsim.dp.statistics.regression.first_looks import Start, first_looks
from fedsim.dp.statistics.regression.rounds import Request, Rounds
from fedsim.dp.statistics.regression.sandwich import Fit, Round, conclude, denoised
from fedsim.dp.statistics.regression.sizes import Sizes, overlapping, sizes_for
from fedsim.dp.statistics.regression.sums import (
    Curvature,
    ResidualCounts,
    Score,
    ScoreAndCurvature,
    ScoreProducts,
    Specification,
)
from fedsim.dp.statistics.regression.tails import Tails

_LONGEST_STEP = 1.5  # in the linear predictor, where the link is curved


def fit(model: Specification, rounds: Rounds) -> Fit:
    """Spends all that `rounds` has left, in at most 12 of them."""
    start = first_looks(model, rounds)
    search = _Search(start, sizes_for(start, rounds), rounds)
    for shares in search.sizes.pilot_shares:
        search.pilot(shares)
    by_sites: dict[tuple[int, ...], list[Round]] = defaultdict(list)
    for shares in search.sizes.last_shares:
        answered = search.last(shares)
        by_sites[answered.score.sites].append(answered)
    # Sums over different sites solve different equations, so only one set of sites is used.
    sites = max(reversed(by_sites), key=lambda each: len(each) * len(by_sites[each]))
    return conclude(start, by_sites[sites], search.whitening, search.curvature, search.coefficients)


class _Search:
    """The state between rounds.

    `curvature`, and the `variance` that the coefficients are taken to have, are in the whitened
    terms. `information` is the intercept's curvature.
    """

    def __init__(self, start: Start, sizes: Sizes, rounds: Rounds) -> None:
        self.start, self.sizes, self.rounds, self.model = start, sizes, rounds, start.model
        width, is_bounded = self.model.width, self.model.family.bounded
        self.tails = None if is_bounded else Tails(start.rows, rounds.is_pure)
        self.clip = 1.0 if is_bounded else 3.0
        self.coefficients = np.eye(width)[0] * start.intercept
        self.variance = np.eye(width) * (1 + self.model.family.is_curved) / width
        self.whitening, self.information = np.eye(width), sizes.information
        self.curvature = self.model.covariance() * self.information
        # Padding stops the whitening from stretching a direction in which only a few rows lie.
        self.padding = self.model.covariance(sizes.padding) - self.model.covariance()
        self._whiten(0.0)

    def pilot(self, shares: Floats) -> None:
        answered = self._ask(shares, is_last=False)
        self.curvature, noise = denoised(answered.curvature, self.curvature)
        step = self._step(answered.score, self.curvature, noise)
        if self.tails and answered.third:
            is_near = bool(step @ step < self.tails.scale**2 / 4)
            self.tails.learn(answered.third.values, answered.third.deviation, memory=0.5 * is_near)
            # A wide reach already leaves most rows room for longer residuals. Of overdispersed
            # counts, those that it leaves none are all high, so their clipping would not cancel.
            spare = self.sizes.widening ** (0.6 * (1 - self._overdispersion))
            clip = self.tails.clip(self.sizes.noise, spare=spare)
            self.clip = max(clip, self.model.family.least_clip)
        self._whiten(noise)

    def last(self, shares: Floats) -> Round:
        answered = self._ask(shares, is_last=True)
        self._step(answered.score, *denoised(answered.curvature, self.curvature))
        return answered

    @property
    def _overdispersion(self) -> float:
        if self.tails is None or self.model.family.kind != "poisson":
            return 0.0
        return max(1 - self.tails.scale**-2, 0.0)

    def _ask(self, shares: Floats, *, is_last: bool) -> Round:
        model = self.model
        point = Point(
            coefficients=tuple(self.coefficients.tolist()),
            whitening=tuple(map(tuple, self.whitening.tolist())),
            reach=self.sizes.reach,
            most_curvature=self.sizes.room * self.information,
            clip=self.clip,
            follow_up=FOLLOW_UP * self.sizes.widening,
            overdispersion=self._overdispersion,
        )
        requests: list[Request] = [
            (Score(model=model, point=point), shares[0]),
            (Curvature(model=model, point=point, exact=is_last), shares[1]),
        ]
        units = np.array([point.reach * point.clip, point.most_curvature, 1])
        if is_last:
            requests.append((ScoreProducts(model=model, point=point), shares[2]))
            units[2] = units[0] ** 2 * self.rounds.rows_per_unit
        elif self.tails:
            edges = self.tails.edges
            requests.append((ResidualCounts(model=model, point=point, edges=edges), shares[2]))
        if self.sizes.overlaps:
            whole = shares[:2].sum()
            parts = np.sqrt(overlapping(shares)[:2] / whole)
            query = ScoreAndCurvature(model=model, point=point, exact=is_last, parts=tuple(parts))
            both, *answers = self.rounds([(query, whole), *requests[2:]])
            answers[:0] = (replace(both, values=v) for v in (both.values[0], both.values[1:]))
            units[:2] /= parts
        else:
            answers = self.rounds(requests)
        score, curvature, *third = (
            Answer(each.values * unit, each.deviation * unit, each.sites)
            for each, unit in zip(answers, units, strict=False)
        )
        return Round(self.coefficients, self.clip, score, curvature, next(iter(third), None))

    def _step(self, score: Answer, curvature: Floats, noise: float) -> Floats:
        """Moves as far as the score is surer than the coefficients, given the curvature's noise."""
        variance, ones = self.variance, np.eye(len(curvature))
        stray = score.deviation**2 + (noise**2 + 1e-14 * (curvature**2).sum()) * variance.trace()
        told = curvature @ variance
        gain = np.linalg.solve(told @ curvature + stray * ones, told).T
        step: Floats = gain @ score.values
        if self.model.family.is_curved:
            step *= _LONGEST_STEP / max(float(np.linalg.norm(step)), _LONGEST_STEP)
            most = _LONGEST_STEP / np.maximum(self.model.jumps, 0.5)
            step[:] = np.linalg.solve(self.whitening, (self.whitening @ step).clip(-most, most))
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
        # The rows of a group at high risk each have more curvature, and so need more padding.
        shifts = np.append(0, self.coefficients[1:] * self.model.jumps[1:]).clip(-9, 9)
        _, slopes, _ = self.model.family.moments(self.coefficients[0] + shifts)
        padded = self.whitening.T * np.sqrt(np.maximum(slopes / slopes[0], 1))
        spreads, axes = np.linalg.eigh(moments + padded @ self.padding @ padded.T)
        change = axes / np.sqrt(spreads.clip(0.01)) @ axes.T
        change *= np.linalg.norm(np.linalg.solve(change, constant))
        self.whitening, self.curvature = self.whitening @ change, change @ self.curvature @ change
        # A bound that noise set too low would lower the weights, and so the next bound.
        trust = 1 / (1 + (10 * noise / self.information) ** 2)
        self.information *= (information / self.information) ** trust
