"""From the journal's events to the epsilons that a run reports.

The accountant prices a sequence of releases that was fixed in advance. So a site pays less than its
plan only for rounds that the scenario's own faults took from it, which follow from the seed. Where
an output could have ended the run or left a site out, each site reports its whole plan.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

from fedsim.clients.journal import Journal
from fedsim.clients.messages import MONITOR, ROW_SUM, SCALES, SCORE, TRAIN
from fedsim.dp import accounting
from fedsim.dp.events import Event, Gaussian, sized_for
from fedsim.federation.result import (
    AccountingStep,
    MaskingRecord,
    RoundRecord,
    RunPrivacy,
    SiteRecord,
)
from fedsim.plan import wording
from fedsim.plan.cohorts import survey
from fedsim.plan.faults import Faults
from fedsim.plan.plan import Plan, SitePlan
from fedsim.plan.units import (
    RUN_NEIGHBOURS,
    Spent,
    held_out_unit,
    kinds_of_unit,
    moved_units,
    trained_unit,
)

_NO_NOISE = Spent(training=(Gaussian(noise_multiplier=0.0),))
# A ledger that version 0.1.0 began names no neighbours. Many sites have the same events.
_as_a_run = lru_cache(maxsize=4096)(partial(sized_for, RUN_NEIGHBOURS))


class Spending:
    def __init__(self, plan: Plan, journal: Journal) -> None:
        self._plan, self._journal = plan, journal
        self._leader = plan.metadata.trainers[0]
        self._surveyed = frozenset(plan.surveyed)
        self._epsilons: dict[Spent, float] = {}
        scenario = plan.scenario
        # A user's strategy, or a deployment's parties, may choose who takes part from the outputs,
        # and a callback or a check where to stop. Boosting's stage is booked whole.
        may_stop = scenario.callback is not None or scenario.stopping.is_on
        is_steered = not scenario.strategy.built_in or plan.deployed or may_stop
        self._whole_plan = is_steered or plan.mode.boosts

    def note_early_stop(self) -> None:
        """An earlier process's callback may have stopped the run."""
        self._whole_plan = True

    def so_far(self, cohort: Sequence[int]) -> float:
        """Epsilon at the site furthest through its plan, which only this cohort can change."""
        if not self._plan.noised:
            return math.inf
        self._leader = max((self._leader, *cohort), key=self._progress)
        return self._epsilon(trained_unit(self._plan, self._booked(self._leader)))

    def after_share(self, share: float) -> float:
        """Epsilon once that share of all the rounds' cost has been used, in uneven sums."""
        plan = self._plan
        if not plan.noised:
            return math.inf
        spent = trained_unit(plan, self._spent(self._leader))
        used = (
            replace(e, noise_multiplier=e.noise_multiplier / math.sqrt(share))
            for e in spent.training
            if isinstance(e, Gaussian)
        )
        return self._epsilon(spent._replace(training=tuple(used)))

    def scorers(self) -> tuple[int, ...]:
        """Sites whose held-out score costs no more than they have spent, and so adds nothing.

        Checks need every site, and stay within its target even where its training spends less.
        """
        plan = self._plan
        if plan.mode.protects_sites:  # held-out rows are part of that same unit
            return ()
        sites = [number for number, site in enumerate(plan.sites) if site.held_out_rows]
        if plan.noised and not plan.scenario.stopping.is_on:
            sites = [
                site for site in sites if not plan.sites[site].rows or self._covers_score(site)
            ]
        return survey(sites, seed=plan.scenario.seed)

    def privacy(self, rounds: Sequence[RoundRecord]) -> RunPrivacy:
        """The guarantee of a run that has ended, having played these rounds."""
        plan, settings = self._plan, self._plan.scenario.privacy
        missed = any(record.status == "aborted" or record.dropped for record in rounds)
        if len(rounds) < plan.rounds or (missed and plan.scenario.faults == Faults()):
            self._whole_plan = True
        spent = [self._spent(site) for site in range(len(plan.sites))]
        if self._whole_plan and plan.noised:
            for site in self.scorers():
                spent[site] = self._scored(site)
        units = kinds_of_unit(plan, spent) if plan.noised else [_NO_NOISE]
        worst = max(units, key=self._epsilon)
        guarantee = accounting.guarantee(worst.events, delta=plan.delta)
        risks = [accounting.attack_risk(unit.events) for unit in units]
        whole_weight = sum(map(self._weight, plan.sites))
        return RunPrivacy(
            **wording.stated_terms(plan),
            epsilon=guarantee.epsilon,
            target_epsilon=settings.epsilon,
            method=guarantee.method,
            events=worst.events if plan.noised else (),
            stages=self._stages(worst) if plan.noised else (),
            epsilon_replacement=self._if_replaced(units),
            epsilon_if_masking_fails=self._if_unmasked(units)
            if settings.noise == "shared"
            else None,
            attack_advantage=max(risk.advantage for risk in risks),
            attack_true_positive_rates={
                rate: max(risk.true_positive_rates[rate] for risk in risks)
                for rate in risks[0].true_positive_rates
            },
            clip_norm=settings.clip_norm,
            masking=self._masking(),
            sites=tuple(self._site(site, each, whole_weight) for site, each in enumerate(spent)),
        )

    def _if_replaced(self, units: Sequence[Spent]) -> float:
        delta, moved = self._plan.delta, moved_units(self._plan, units)
        stayed = [accounting.epsilon(u.events, delta=delta, neighbours="replace") for u in units]
        return max(*stayed, *map(self._epsilon, moved), 0.0)

    def _booked(self, site: int) -> Spent:
        booked = (
            self._journal.events(site, *each)
            for each in ([SCALES], [TRAIN], [MONITOR, SCORE], [ROW_SUM])
        )
        return Spent(*map(_as_a_run, booked))

    def _scored(self, site: int) -> Spent:
        """What the site will have spent once it has given the final score."""
        score = (*self._journal.events(site, MONITOR), self._plan.sites[site].costs.score)
        return self._spent(site)._replace(score=score)

    def _spent(self, site: int) -> Spent:
        """What the site has booked, and the rest of its plan if it is charged for that."""
        spent, plan = self._booked(site), self._plan
        if not plan.noised:
            return spent
        spent = spent._replace(row_sums=plan.row_sums(site))  # no fault of the scenario's takes one
        if not self._whole_plan:
            return spent
        costs, unplayed = (
            plan.sites[site].costs,
            self._rounds(site) - self._journal.count(site, TRAIN),
        )
        if costs.once and spent.training:
            unplayed = 0
        return Spent(
            spent.scales or (costs.discovery if site in self._surveyed else ()),
            _as_a_run((*spent.training, *costs.training_events(unplayed, discovery=False))),
            spent.score,
            spent.row_sums,
        )

    def _rounds(self, site: int) -> int:
        """How many the site is charged for."""
        booked, plan = self._journal.count(site, TRAIN), self._plan
        return max(booked, plan.sites[site].rounds) if self._whole_plan else booked

    def _epsilon(self, spent: Spent) -> float:
        if spent not in self._epsilons:
            self._epsilons[spent] = accounting.epsilon(spent.events, delta=self._plan.delta)
        return self._epsilons[spent]

    def _progress(self, site: int) -> float:
        plan = self._plan.sites[site]
        privacy = self._plan.scenario.privacy
        target = privacy.site_epsilon.get(plan.name, privacy.epsilon)
        rounds = self._journal.count(site, TRAIN)
        if target is None:  # equal noise everywhere: cost grows with the rate and the steps
            return plan.costs.round.sampling_rate**2 * plan.costs.round.count * rounds
        return target**2 * rounds / max(1, plan.rounds)

    def _covers_score(self, site: int) -> bool:
        plan = self._plan
        spent = self._scored(site)
        return self._epsilon(held_out_unit(plan, spent)) <= self._epsilon(trained_unit(plan, spent))

    def _site(self, number: int, spent: Spent, whole_weight: float) -> SiteRecord:
        plan, site = self._plan, self._plan.sites[number]
        own = spent._replace(score=()) if site.rows else spent
        return SiteRecord(
            name=site.name,
            epsilon=max(map(self._epsilon, (own, Spent(score=spent.score))))
            if plan.noised
            else math.inf,
            events=(*own.scales, *own.training, *own.row_sums, *own.score),
            held_out_events=spent.score,
            rows=site.rows,
            held_out_rows=site.held_out_rows,
            weight=self._weight(site) / whole_weight,
            rounds=self._rounds(number) if plan.noised else site.rounds,
            sampling_rate=site.costs.round.sampling_rate,
            steps=site.steps.steps,
            noise_multiplier=site.costs.round.noise_multiplier,
        )

    def _weight(self, site: SitePlan) -> float:
        """Among buffered updates, a site counts as often as it arrives."""
        return site.weight * (site.rounds if self._plan.cohorts.buffers else 1)

    def _stages(self, unit: Spent) -> tuple[AccountingStep, ...]:
        stages = [
            AccountingStep(
                purpose="preprocessing",
                events=unit.scales,
                epsilon=self._epsilon(Spent(unit.scales)),
            ),
            AccountingStep(
                purpose="training",
                events=(*unit.training, *unit.row_sums),
                epsilon=self._epsilon(unit),
            ),
            AccountingStep(purpose="score", events=unit.score, epsilon=self._epsilon(unit)),
        ]
        return tuple(stage for stage in stages if stage.events)

    def _if_unmasked(self, units: Sequence[Spent]) -> float:
        """Epsilon against a server that sees each site's own share of the noise, and no more."""
        plan = self._plan
        sharers = (
            len(plan.surveyed) * plan.deployed,
            plan.cohorts.size,
            len(self.scorers()),
            len(plan.summed),
        )

        def alone(event: Event, sites: int) -> Event:
            if not (sites and isinstance(event, Gaussian)):
                return event
            share = plan.aggregation.site_share(sites)
            return replace(event, noise_multiplier=event.noise_multiplier * share)

        return max(
            self._epsilon(
                Spent(
                    *(
                        tuple(alone(e, n) for e in events)
                        for events, n in zip(unit, sharers, strict=True)
                    )
                )
            )
            for unit in units
        )

    def _masking(self) -> MaskingRecord | None:
        aggregation, sites = self._plan.aggregation, self._plan.cohorts.size
        if not aggregation.masked:
            return None
        design = aggregation.graph_for(sites)
        return MaskingRecord(
            cohort=sites, threshold=design.threshold, neighbours=design.degree, safe=design.private
        )
