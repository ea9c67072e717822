"""Makes the plan from a scenario and the public facts about its data."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache

from fedsim.boosting.queries import LeafSums, ScoreSum, TableGradient
from fedsim.boosting.schedule import SUMS_AFTER, SUMS_BEFORE
from fedsim.calibrated.method import Method
from fedsim.dp.queries import Counts
from fedsim.dp.sgd.settings import StepPlan
from fedsim.errors import InputError
from fedsim.plan.calibrated import method_of, sum_shares, summed_sites
from fedsim.plan.clock import Clock, fill_buffers
from fedsim.plan.cohorts import Cohorts, survey
from fedsim.plan.costs import (
    BOOSTING,
    CALIBRATION,
    DISCOVERY,
    SCORE,
    SCORE_SHARE,
    Costs,
    Discovery,
    Exposure,
    Workload,
    calibrate_costs,
)
from fedsim.plan.metadata import PublicMetadata
from fedsim.plan.model_queries import CalibrationSum, HeldOutLoss, HeldOutMetrics, HeldOutScore
from fedsim.plan.modes import mode_of
from fedsim.plan.plan import Plan, SitePlan
from fedsim.plan.resolve import aggregation_of, cohort_size_of, resolve, sites_at_work
from fedsim.plan.scenario import Scenario
from fedsim.plan.stages import Stage
from fedsim.plan.stopping import SCORE_SHARE_WITH_CHECKS
from fedsim.plan.weightings import SiteFacts, Weighting, against_local_noise, weigh

MOST_DISCOVERY_SUMS = 10_000
MAX_STEPS = 10_000_000  # at one site, over the run

Batching = tuple[float, int]  # the sampling rate, and the steps in a round


def make_plan(
    scenario: Scenario,
    metadata: PublicMetadata,
    *,
    reproducible: bool = False,
    deployed: bool = False,
    thresholds: bool = True,
) -> Plan:
    """Raises InputError for whatever is wrong with the settings. Nothing is read or spent.

    With `thresholds`, a simulation's column discovery gets a sliver of delta to name values by.
    """
    aggregation = aggregation_of(scenario, metadata, deployed=deployed)
    scenario = resolve(scenario, metadata, aggregation)
    assert scenario.rounds is not None and scenario.privacy.delta is not None
    if deployed and metadata.layout.test_after and scenario.privacy.max_sites_per_person > 1:
        raise InputError(
            "With data.test_after, one deployed site could train on a person whom another holds "
            "out, and they would pay for both. Use data.test_fraction, or one site a person."
        )
    if deployed and (scenario.strategy.built_in == "fedbuff" or scenario.clock != Clock()):
        raise InputError("fedbuff and [clock] keep simulated time, so they cannot be deployed.")
    batching = _batching(scenario, metadata)
    cohorts = _cohorts(scenario, metadata, batching)
    surveyed, discovery = _discovery(scenario, metadata, deployed=deployed, thresholds=thresholds)
    if surveyed and deployed:
        aggregation.check(len(surveyed))
    method = method_of(scenario, metadata, aggregation) if scenario.training.calibrated else None
    shares = sum_shares(metadata, method)
    summed = summed_sites(scenario, metadata) if method or shares else ()
    if summed:
        aggregation.check(len(summed))

    rounds = cohorts.rounds_by_site(scenario.rounds)
    costs = _costs(scenario, metadata, _workloads(scenario, batching, rounds), discovery, shares)
    plain = mode_of(scenario).protects_sites or mode_of(scenario).boosts
    share = aggregation.site_share(cohorts.size)

    @cache
    def steps_of(batches: Batching, cost: Costs) -> StepPlan:
        if plain:  # the whole update, or the sum, is clipped and noised afterwards
            return StepPlan(sampling_rate=batches[0], steps=batches[1])
        return cost.steps(scenario.privacy, sampling_rate=batches[0], noise_share=share)

    facts = [
        SiteFacts(name, rows, *batches, cost.round.noise_multiplier)
        for name, rows, batches, cost in zip(
            metadata.names, metadata.rows, batching, costs, strict=True
        )
    ]
    weights = weigh(
        facts, scenario.strategy, default=_weighting(scenario, metadata, method, rounds)
    )
    return Plan(
        scenario=scenario,
        metadata=metadata,
        sites=tuple(
            SitePlan(
                name=metadata.names[site],
                rows=metadata.rows[site],
                held_out_rows=metadata.held_out_rows[site],
                weight=weights[site],
                rounds=rounds[site],
                steps=steps_of(batching[site], costs[site]),
                costs=costs[site],
            )
            for site in range(len(metadata.names))
        ),
        cohorts=cohorts,
        aggregation=aggregation,
        surveyed=frozenset(surveyed),
        deployed=deployed,
        rounds=scenario.rounds,
        delta=scenario.privacy.delta,
        reproducible=reproducible,
        method=method,
        summed=frozenset(summed),
        stages=_stages(
            scenario, metadata, set(costs), discovers=deployed and bool(surveyed), sums=len(shares)
        ),
    )


def _cohorts(scenario: Scenario, metadata: PublicMetadata, batching: list[Batching]) -> Cohorts:
    strategy, seed = scenario.strategy, scenario.seed
    cohorts = Cohorts(
        candidates=metadata.trainers,
        size=cohort_size_of(scenario, metadata),
        seed=seed,
        secret_rate=mode_of(scenario).secret_rate,
        cyclic=(strategy.sampling or scenario.privacy.correlation) in ("cyclic", "blt"),
    )
    if strategy.built_in != "fedbuff":
        return cohorts
    examples = [rows * math.prod(each) for rows, each in zip(metadata.rows, batching, strict=True)]
    buffers = fill_buffers(
        scenario.clock.durations(metadata.names, examples, seed=seed),
        metadata.trainers,
        at_work=sites_at_work(scenario, metadata),
        size=cohorts.size,
        rounds=scenario.rounds or 1,
        faults=scenario.faults,
        seed=seed,
    )
    return replace(cohorts, buffers=buffers)


def _weighting(
    scenario: Scenario, metadata: PublicMetadata, method: Method | None, rounds: Mapping[int, int]
) -> str | Weighting:
    privacy = scenario.privacy
    if mode_of(scenario).protects_sites:
        return "uniform"  # since the largest weight sets the noise
    if method and method.crowded:
        return against_local_noise(privacy, columns=method.columns)
    if scenario.strategy.built_in == "fedbuff" and privacy.clip_norm is not None:
        # A site that sends more updates puts more noise on each, and has no more to tell in all.
        updates = {name: rounds[site] for site, name in enumerate(metadata.names)}
        return lambda site: site.rows / max(1, updates[site.name])
    return "size"


def _stages(
    scenario: Scenario,
    metadata: PublicMetadata,
    costs: Collection[Costs],
    *,
    discovers: bool,
    sums: int,
) -> tuple[Stage, ...]:
    """Each has the cost of the strictest site, by which the coordinator paces itself."""
    strictest = max(costs, key=lambda each: each.score.noise_multiplier).of_stage
    stages = []
    if discovers:
        stages += [Stage(DISCOVERY, (Counts,), strictest(DISCOVERY), MOST_DISCOVERY_SUMS)]
    if sums:
        stages += [Stage(CALIBRATION, (CalibrationSum,), strictest(CALIBRATION), sums)]
    if mode_of(scenario).boosts:  # it shares the rounds' cost out as it sees fit
        assert scenario.rounds is not None
        (cost,) = costs
        events = cost.training_events(scenario.rounds, discovery=False)
        most = SUMS_BEFORE + scenario.rounds + SUMS_AFTER
        stages += [Stage(BOOSTING, (ScoreSum, TableGradient, LeafSums), events, most)]
    if not mode_of(scenario).protects_sites:  # or held-out rows would be part of that same unit
        scores = (HeldOutMetrics,) if metadata.layout.is_dataset else (HeldOutScore, HeldOutLoss)
        calls = scenario.stopping.checks_in(scenario.rounds or 1) + 1
        stages += [Stage(SCORE, scores, strictest(SCORE), calls, split="held_out")]
    return tuple(stages)


def _discovery(
    scenario: Scenario, metadata: PublicMetadata, *, deployed: bool, thresholds: bool
) -> tuple[tuple[int, ...], Discovery]:
    if not (metadata.needs_discovery or mode_of(scenario).boosts):  # bins cannot be declared
        return (), "none"
    if deployed:
        return survey(metadata.trainers, seed=scenario.seed), "sums"
    return metadata.trainers, "thresholds" if thresholds else "sums"


def _needs_one_rate(scenario: Scenario) -> bool:
    """Whether sites' releases add up, in one sum or for one person, and so must be alike."""
    mode = mode_of(scenario)
    return mode.pools_batches or mode.boosts or scenario.privacy.max_sites_per_person > 1


def _batching(scenario: Scenario, metadata: PublicMetadata) -> list[Batching]:
    training = scenario.training
    if mode_of(scenario).boosts:
        return [(1.0, 1)] * len(metadata.rows)

    @cache
    def for_rows(rows: float) -> Batching:
        rate = training.sampling_rate or min(1.0, (training.batch_size or 1) / max(rows, 1))
        steps = training.local_steps or max(1, round((training.local_epochs or 1) / rate))
        if steps * (scenario.rounds or 1) > MAX_STEPS:
            raise InputError(
                f"A site would take {steps:,} steps in each of {scenario.rounds} rounds, and the "
                f"limit is {MAX_STEPS:,} in all. Use larger batches, or fewer epochs or rounds."
            )
        return rate, steps

    if not _needs_one_rate(scenario):
        return [for_rows(rows) for rows in metadata.rows]
    # A batch is one site's, unless the whole cohort takes each step together.
    sites_a_batch = cohort_size_of(scenario, metadata) if mode_of(scenario).pools_batches else 1
    return [for_rows(sum(metadata.rows) / len(metadata.trainers) * sites_a_batch)] * len(
        metadata.rows
    )


def _workloads(
    scenario: Scenario, batching: list[Batching], rounds: Mapping[int, int]
) -> list[Workload]:
    privacy, mode = scenario.privacy, mode_of(scenario)
    if privacy.correlation:  # all the rounds are one release
        return [Workload(1.0, 1, 1)] * len(batching)
    if mode.protects_sites:
        batching = [(mode.secret_rate or 1.0, 1)] * len(batching)
    counts = [max(1, rounds[site]) for site in range(len(batching))]
    if privacy.noise != "local" or _needs_one_rate(scenario):
        busiest = max(counts) * Exposure.of(privacy).sensitivity
        counts = [min(busiest, scenario.rounds or 1)] * len(counts)
    return [Workload(*each, count) for each, count in zip(batching, counts, strict=True)]


def _costs(
    scenario: Scenario,
    metadata: PublicMetadata,
    workloads: list[Workload],
    discovery: Discovery,
    shares: tuple[float, ...],
) -> list[Costs]:
    privacy = scenario.privacy
    own_targets = privacy.site_epsilon if privacy.clip_norm else {}  # none when DP is off
    targets = [own_targets.get(name, privacy.epsilon) for name in metadata.names]
    by_target = defaultdict(list)
    for target, workload in zip(targets, workloads, strict=True):
        by_target[target].append(workload)
    costs = {
        target: calibrate_costs(
            group,
            privacy=privacy,
            target=target,
            discovery=discovery,
            sum_shares=shares,
            score_share=SCORE_SHARE_WITH_CHECKS if scenario.stopping.is_on else SCORE_SHARE,
        )
        for target, group in by_target.items()
    }
    return [costs[target][workload] for target, workload in zip(targets, workloads, strict=True)]
