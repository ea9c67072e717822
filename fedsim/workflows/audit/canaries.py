"""A run on canaries under a scenario's privacy settings, and the lower bound that it gives.

Each canary's gradient lies along one weight of its own and far exceeds the clip norm, which is the
worst case that the accountant prices. A canary that is out is a null row, so counts stay public.
The optimizer and strategy only process what is already private, and are replaced by plain SGD so
that each round's noised sum can be read from the change in the model.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from flwr.app import Message
from numpy.typing import NDArray
from scipy.special import gammaln, logsumexp, xlog1py, xlogy
from torch import Tensor, nn

from fedsim.clients.messages import number_of
from fedsim.data.population import ArrayForm, Layout, Rows
from fedsim.dp import accounting
from fedsim.dp.attacks.one_run import audit_one_run, choose_guesses
from fedsim.dp.floats import Floats
from fedsim.dp.sgd import get_weights
from fedsim.errors import TrainingError
from fedsim.federation.result import Result
from fedsim.plan.plan import Plan, SitePlan
from fedsim.plan.units import planned_epsilon
from fedsim.workflows.audit.adversary import MOST_MASKED_SITES, Adversary, Roles
from fedsim.workflows.audit.noise import COMPARED, ROUNDING, NoiseSample
from fedsim.workflows.audit.record import CONFIDENCE, Check, WhiteBox
from fedsim.workflows.audit.runs import Send, is_request, tap, trial, values_in
from fedsim.workflows.preparation import Study
from fedsim.workflows.study import execute

CANARY_SITES = 400
OVERSHOOT = 100.0  # a canary's gradient, over the clip norm
DEVIATIONS = 6.2  # a normal value strays further with odds below one in a billion
_LAYOUT = Layout(
    array=ArrayForm(shape=(1,), dtype="int64"),
    target="canary",
    task="classification",
    classes=("out", "in"),
)


@dataclass
class CanaryLoss:
    gradient: float

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs[:, 0] * targets * -self.gradient


class CanaryRun:
    """With the sampling, rounds and target of `site`, which here all go to training."""

    def __init__(self, like: Plan, site: int, count: int | None, rng: np.random.Generator) -> None:
        privacy, self._like, self._site = like.scenario.privacy, like, like.sites[site]
        homes = min(privacy.max_sites_per_person, len(like.metadata.trainers), MOST_MASKED_SITES)
        self._roles = Roles.against(
            like.aggregation, like.cohorts.size, most=MOST_MASKED_SITES, homes=homes
        )
        self._homes, self._masked = min(homes, self._roles.honest), like.aggregation.masked
        if privacy.unit == "site" and privacy.noise == "central":
            self._roles, self._masked = Roles(CANARY_SITES), False
        count = self._roles.honest if privacy.unit == "site" else count or self._affordable()
        self._members = rng.random(count) < (0.5 if count >= 100 else 1)  # or too few for coins
        self._rows, self._clip_norm = self._canary_rows(), privacy.clip_norm or 1.0
        # A canary has `tries` a round at being sampled, each with this `chance`.
        self._tries = self._homes * self._site.costs.round.count
        sampled = self._site.costs.round if privacy.unit == "site" else self._site.steps
        self._chance, self._rounds = sampled.sampling_rate, max(1, self._site.rounds)

    def attack(self) -> tuple[WhiteBox, list[Check]]:
        """Sums, signals and deviations are all in clipped gradients."""
        members, signal = self._members, self._tries * self._chance
        # Long enough steps that fixed point keeps the faintest noise, and too short to diverge.
        gain = 1 / (100 * self._deviation(self._site) + signal + 1)
        loss = CanaryLoss(OVERSHOOT * self._clip_norm)
        study = self._study(loss, rate=gain * self._chance / self._gauge())
        plan, deviation = study.plan, self._deviation(study.plan.sites[0])
        guesses = self._guesses(plan, signal * math.sqrt(plan.rounds) / (deviation or 1))
        log_ratio = _log_ratio(self._tries, self._chance, deviation or 1.0)
        noise, totals, log_ratios = NoiseSample(), np.zeros(len(members)), np.zeros(len(members))
        untouched = np.r_[len(members) + np.arange(COMPARED), np.flatnonzero(~members)]
        seen = 0

        def see(change: Floats) -> None:
            nonlocal seen
            signed = change[: len(members)] * math.copysign(1 / gain, loss.gradient)
            totals[:] += signed
            log_ratios[:] += log_ratio(signed)
            noise.add(change[untouched] / (gain * (deviation or 1.0)))
            seen += 1
            loss.gradient *= -1  # as a real gradient may: noise that repeats then cancels out

        result = self._play(study, see)
        # This choice reads only the spare weights, so it knows nothing of the canaries' coins.
        fresh = noise.freshness("fresh noise", "rounds")
        scores = log_ratios if plan.noised and fresh.passed else totals
        found = self._white_box(plan, result, scores, guesses)
        if not plan.noised:
            return found, []
        checks = [self._ledger(plan, found)]
        if seen:  # a secret cohort may be empty in every round
            # The second term is Bernstein's, for when few canaries are ever sampled.
            draws, variance = seen * int(members.sum()), deviation**2 + signal * (1 - self._chance)
            error = DEVIATIONS * math.sqrt(variance / draws) + DEVIATIONS**2 / (3 * draws)
            clipping = Check.near_one(
                "clipping",
                "What a canary adds to a round, over what clipping and sampling allow",
                totals[members].sum() / (draws * signal),
                within=ROUNDING + error / signal,
            )
            checks[:0] = noise.scale("noise", "each round"), clipping, fresh
        return found, checks

    def _gauge(self) -> float:
        """How far a gradient of the clip norm moves a weight, at a rate of 1 with no sampling.

        It is measured in one round with no noise, on gradients that are too short to be clipped.
        """
        loss, rate = CanaryLoss(self._clip_norm / 2), len(self._rows) / self._clip_norm
        changes: list[Floats] = []
        self._play(self._study(loss, rate=rate, exact=True), changes.append)
        moved = changes[0][: len(self._members)][self._members].mean()
        return float(2 * moved / (rate * self._homes))

    def _play(
        self,
        study: Study,
        see: Callable[[Floats], object],
        asked: Callable[[int, int], object] = lambda number, site: None,
    ) -> Result:
        """Shows `see` the change that each round makes to the model, before the next begins."""
        adversary, last = Adversary(self._roles, range(self._roles.sites)), (-1, np.zeros(0))

        def look(number: int, weights: NDArray[Any]) -> None:
            nonlocal last
            if last[0] == number - 1:
                see(weights - last[1])
            last = number, weights.astype(np.float64)

        def intercept(messages: Sequence[Message], send: Send) -> list[Message]:
            if is_request(messages[0]):
                look(number_of(messages[0]), values_in(messages[0]))
                for message in messages:
                    asked(number_of(message), message.metadata.dst_node_id)
            return adversary(messages, send)

        result = execute(study, save=False, tap=tap(intercept))
        if lost := [each for each in result.rounds if each.status != "completed"]:
            raise TrainingError(f"The canary run lost round {lost[0].round}: {lost[0].reason}")
        look(study.plan.rounds + 1, get_weights(result.model.module))
        return result

    def _study(self, loss: CanaryLoss, *, rate: float, exact: bool = False) -> Study:
        like, site, roles = self._like, self._site, self._roles
        privacy = like.scenario.privacy.model_dump(exclude={"site_epsilon", "clip_quantile"})
        training = {"loss": loss, "learning_rate": rate, "sampling_rate": 1.0, "local_steps": 1}
        strategy, masking = dict[str, object](), dict[str, object](enabled=self._masked)
        if privacy["unit"] == "site":  # so that a site's update is its gradient
            training["learning_rate"], strategy["server_learning_rate"] = 1.0, rate
            strategy["fraction"] = 1.0 if exact else self._chance
            strategy["sampling"] = like.scenario.strategy.sampling
        elif not exact:
            training |= {"sampling_rate": self._chance, "local_steps": site.steps.steps}
        if privacy["noise"] == "shared":
            privacy["colluders"], masking["threshold"] = roles.accomplices, roles.survivors
        if like.noised:
            own = like.scenario.privacy.site_epsilon.get(site.name, privacy["epsilon"])
            privacy |= {"epsilon": None, "noise_multiplier": 0.0} if exact else {"epsilon": own}
        settings = {
            "rounds": 1 if exact else self._rounds,
            "model": {"factory": partial(_model, len(self._members) + COMPARED)},
            "training": training,
            "strategy": strategy,
            "privacy": privacy,
            "secure_aggregation": masking,
        }
        return trial(like, settings, self._rows, _LAYOUT)

    def _canary_rows(self) -> Rows:
        """A person has two rows at each home. Every site needs a row, so others get a null."""
        count, unit = len(self._members), self._like.scenario.privacy.unit
        own = sites = np.arange(count)
        if unit != "site":
            each = own.repeat(2 if unit == "person" else 1)
            own, sites = np.tile(each, self._homes), np.arange(self._homes).repeat(len(each))
        others = np.arange(sites[-1] + 1, self._roles.sites)
        nulls, persons = 0 * others, np.r_[own, count + others] if unit == "person" else None
        features, targets = np.r_[own, nulls][:, None], np.r_[self._members[own], nulls]
        return Rows(features, targets, np.r_[sites, others], persons)

    def _deviation(self, site: SitePlan) -> float:
        """Of a round's noise, if it is what the ledger books."""
        plan, booked = self._like, site.costs.round
        releases = self._tries if plan.aggregation.noise == "local" else booked.count
        return plan.exposure.noise_multiplier(booked) * math.sqrt(releases)

    def _affordable(self) -> int:
        """As many as take some twenty seconds, by rough nanoseconds for a row and for a value."""
        like, steps, roles = self._like, self._site.steps, self._roles
        rows = self._homes * (2 if like.scenario.privacy.unit == "person" else 1)
        a_round = steps.steps * (150 * rows * steps.sampling_rate + 8 * roles.honest)
        a_round += roles.sites * (20 + 2 * roles.sites)
        # Past one over delta, further canaries weaken the bound as much as they sharpen it.
        most = min(100_000, 1 / like.delta, 2e10 / (a_round * max(1, self._site.rounds)))
        return max(1000, int(float(f"{most:.2g}")))

    def _guesses(self, plan: Plan, shift: float) -> int:
        """From the plan alone, before the run."""
        count = len(self._members)
        if self._members.all() or not plan.noised:
            return 0 if self._members.all() else count // 10
        claim = {"epsilon": planned_epsilon(plan), "delta": plan.delta, "confidence": CONFIDENCE}
        return choose_guesses(canaries=count, shift=shift, **claim)

    def _white_box(self, plan: Plan, result: Result, scores: Floats, guesses: int) -> WhiteBox:
        members, booked = self._members, plan.sites[0].costs.round
        edges = np.linspace(-5.1, 5.1, 52)
        standard = ((scores - np.median(scores)) / (scores.std() or 1.0)).clip(-5, 5)
        return WhiteBox(
            # The headline may be the whole plan's, so the ledger's own last figure is held to it.
            epsilon_claimed=min(result.privacy.epsilon, result.rounds[-1].epsilon),
            bound=audit_one_run(
                scores, members, guesses=guesses, delta=plan.delta, confidence=CONFIDENCE
            ),
            attacker=self._roles.describe(plan.aggregation.noise),
            site=self._site.name,
            sites=self._roles.sites,
            rounds=plan.rounds,
            steps=booked.count,
            sampling_rate=booked.sampling_rate,
            noise_multiplier=booked.noise_multiplier,
            centres=(edges[1:] - 0.1).round(1).tolist(),
            members=np.histogram(standard[members], edges)[0].tolist(),
            non_members=np.histogram(standard[~members], edges)[0].tolist(),
        )

    @staticmethod
    def _ledger(plan: Plan, found: WhiteBox) -> Check:
        played = plan.sites[0].costs.training_events(plan.rounds, discovery=False)
        due = accounting.epsilon(plan.exposure.of_person(played), delta=plan.delta)
        measures = "The epsilon reported, over that of the rounds that were played"
        ratio = 1.0 if found.epsilon_claimed == due else found.epsilon_claimed / (due or 1e-12)
        return Check.near_one("ledger", measures, ratio, within=1e-4)


def _model(weights: int) -> nn.Module:
    table = nn.Embedding(weights, 1)
    nn.init.zeros_(table.weight)
    return nn.Sequential(table, nn.Flatten())


def _log_ratio(tries: int, chance: float, deviation: float) -> Callable[[Floats], Floats]:
    """Of a round's sum with the canary, who is sampled a binomial number of times, and without."""
    mean, reach = tries * chance, 10 * math.sqrt(tries * chance * (1 - chance)) + 10
    times = np.arange(max(0, int(mean - reach)), min(tries, int(mean + reach)) + 1)
    log_odds = gammaln(tries + 1) - gammaln(times + 1) - gammaln(tries - times + 1)
    log_odds += xlogy(times, chance) + xlog1py(tries - times, -chance)
    sums, step = np.linspace(-8 * deviation, times[-1] + 8 * deviation, 4096, retstep=True)
    table = logsumexp(log_odds + times * (sums[:, None] - times / 2) / deviation**2, axis=1)
    return lambda seen: table.take(((seen - sums[0]) / step + 0.5).astype(np.intp), mode="clip")
