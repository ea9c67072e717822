"""Plays the canary run, bounds epsilon from it, and measures what the claim rests on."""

import math
from dataclasses import replace

import numpy as np

from fedsim.dp import accounting
from fedsim.dp.attacks.one_run import audit_one_run, choose_guesses
from fedsim.dp.sgd import get_weights
from fedsim.errors import TrainingError
from fedsim.federation.result import Result
from fedsim.plan.units import planned_epsilon
from fedsim.workflows.audit.adversary import Adversary
from fedsim.workflows.audit.canary_run import CanaryRun
from fedsim.workflows.audit.evidence import Evidence
from fedsim.workflows.audit.record import Check, WhiteBox
from fedsim.workflows.study import execute

DEVIATIONS = 6.2  # a normal value strays further with odds below one in a billion
ROUNDING = 0.005  # allowed for fixed point, single precision and the noise's grid


def attack_white_box(
    run: CanaryRun, *, site: str, confidence: float
) -> tuple[WhiteBox, list[Check]]:
    plan, evidence = run.study.plan, Evidence(run)
    guesses = _guesses(run, confidence)
    result = execute(
        run.study, save=False, tap=lambda grid: Adversary(grid, plan, run.cast, evidence.see)
    )
    evidence.see(plan.rounds + 1, get_weights(result.model.module))
    if aborted := [each for each in result.rounds if each.status != "completed"]:
        raise TrainingError(f"The canary run lost round {aborted[0].round}: {aborted[0].reason}")
    scores, booked = evidence.scores, plan.sites[0].costs.round
    standard = ((scores - np.median(scores)) / (scores.std() or 1.0)).clip(-5, 5)
    edges = np.linspace(-5.1, 5.1, 52)
    found = WhiteBox(
        epsilon_claimed=_claimed(result),
        bound=audit_one_run(
            scores, run.members, guesses=guesses, delta=plan.delta, confidence=confidence
        ),
        attacker=run.cast.describe(plan.aggregation.noise),
        site=site,
        sites=run.cast.sites,
        rounds=plan.rounds,
        steps=booked.count,
        sampling_rate=booked.sampling_rate,
        noise_multiplier=booked.noise_multiplier,
        centres=(edges[1:] - 0.1).round(1).tolist(),
        members=np.histogram(standard[run.members], edges)[0].tolist(),
        non_members=np.histogram(standard[~run.members], edges)[0].tolist(),
    )
    if not plan.noised:
        return found, []
    measured = _measurements(run, evidence) if evidence.rounds else []
    return found, [*measured, _ledger(run, result)]


def _guesses(run: CanaryRun, confidence: float) -> int:
    """From the plan alone, before the run."""
    plan, count = run.study.plan, len(run.members)
    if run.members.all():  # too few sites to toss coins for
        return 0
    if not plan.noised:
        return count // 10
    return choose_guesses(
        canaries=count,
        shift=run.signal * math.sqrt(plan.rounds) / run.deviation,
        epsilon=planned_epsilon(plan),
        delta=plan.delta,
        confidence=confidence,
    )


def _measurements(run: CanaryRun, evidence: Evidence) -> list[Check]:
    """Too much noise fails as too little does: copies of one draw add up to too much."""
    rounds, members = evidence.rounds, int(run.members.sum())
    noise_error = DEVIATIONS / math.sqrt(2 * evidence.noise_values) + ROUNDING
    spread = math.sqrt(run.deviation**2 + run.signal * (1 - run.chance))
    # The second term is Bernstein's, for when few canaries are ever sampled.
    signal_error = (
        ROUNDING
        + (
            DEVIATIONS * spread / math.sqrt(members * rounds)
            + DEVIATIONS**2 / (3 * members * rounds)
        )
        / run.signal
    )
    return [
        Check(
            name="noise",
            measures="The deviation of each round's noise, over what the ledger books",
            measured=math.sqrt(evidence.noise_squares / evidence.noise_values) / run.deviation,
            low=1 - noise_error,
            high=1 + noise_error,
        ),
        Check(
            name="clipping",
            measures="What a canary adds to a round, over what clipping and sampling allow",
            measured=float(evidence.totals[run.members].mean()) / (rounds * run.signal),
            low=1 - signal_error,
            high=1 + signal_error,
        ),
        Check(
            name="fresh noise",
            measures="The largest correlation between two rounds' noise",
            measured=evidence.largest_correlation,
            low=0.0,
            high=evidence.correlation_by_chance,
        ),
    ]


def _claimed(result: Result) -> float:
    """The headline may be the whole plan's, so the ledger's own last figure is held to it too."""
    return min(result.privacy.epsilon, result.rounds[-1].epsilon)


def _ledger(run: CanaryRun, result: Result) -> Check:
    plan = run.study.plan
    booked = plan.sites[0].costs.round
    played = plan.exposure.of_person([replace(booked, count=booked.count * len(result.rounds))])
    due = accounting.epsilon(played, delta=plan.delta)
    return Check(
        name="ledger",
        measures="The epsilon reported, over that of the rounds that were played",
        measured=1.0 if _claimed(result) == due else _claimed(result) / (due or 1e-12),
        low=1 - 1e-4,
        high=1 + 1e-4,
    )
