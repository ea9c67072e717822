"""A run's checks on held-out rows: when to stop, and which round's model to keep."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import NormalDist

from fedsim.computations.training.progress import Progress
from fedsim.computations.training.surveys import noised_check
from fedsim.core.aggregator import Aggregator
from fedsim.federation.result import StoppingCheck
from fedsim.plan.costs import SCORE
from fedsim.plan.plan import Plan


@dataclass(frozen=True)
class Checks:
    """Each is a sum of the score's stage, so a resumed run replays it, and decides alike."""

    plan: Plan
    aggregator: Aggregator
    progress: Progress
    sites: Sequence[int]

    def judge(self) -> None:
        """Checks the last round, if that is due and not done, and stops the run if it should."""
        plan, progress, rule = self.plan, self.progress, self.plan.scenario.stopping
        number, checks, every = len(progress.rounds), progress.checks, rule.every or 1
        is_due = number and rule.is_on and (number % every == 0 or number == plan.rounds)
        if not is_due or (checks and checks[-1].round == number):
            return
        self.aggregator.skip(SCORE, (number - 1) // every)
        score, margin = noised_check(plan, self.aggregator, progress, self.sites)
        failed = score is not None and self._is_worse(score, margin)
        checks.append(StoppingCheck(round=number, score=score, margin=margin, failed=failed))
        if score is not None and not failed and rule.keep_best:
            progress.best = progress.trained_weights
        failures = len([*takewhile(lambda each: each.failed, reversed(progress.scored_checks))])
        progress.stopped |= failures >= (rule.patience or math.inf)

    def _is_worse(self, score: float, margin: float) -> bool:
        """Of all the pairs of checks in a run whose score is flat, one fails 1 time in 20."""
        rule, normal = self.plan.scenario.stopping, NormalDist()
        if not (earlier := self.progress.scored_checks):
            return False
        best, its_margin = max((rule.sign * (each.score or 0), each.margin) for each in earlier)
        pairs = math.comb(rule.checks_in(self.plan.rounds), 2)
        widening = normal.inv_cdf(1 - 0.05 / pairs) / normal.inv_cdf(0.975)
        return rule.sign * score <= best - widening * math.hypot(margin, its_margin)
