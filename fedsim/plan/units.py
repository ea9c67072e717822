"""From what sites release to what one record, person or site has spent.

Sites that tie on epsilon can differ in every other measure of risk. So each figure of a run is
the greatest over all kinds of unit, not that of one worst site.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fedsim.dp import accounting
from fedsim.dp.events import Event, Neighbours, merge
from fedsim.plan.plan import Plan

Events = tuple[Event, ...]

# A run shows each site's exact counts, so it can hide a unit's values, but not its presence.
RUN_NEIGHBOURS: Neighbours = "blank"


class Spent(NamedTuple):
    """Releases by purpose. The score reads held-out rows, and the others training rows."""

    scales: Events = ()
    training: Events = ()
    score: Events = ()
    row_sums: Events = ()

    @property
    def events(self) -> Events:
        return merge((*self.scales, *self.training, *self.row_sums, *self.score))


def trained_unit(plan: Plan, site: Spent) -> Spent:
    """A bound for a unit among the site's training rows, who may be at other sites too."""
    exposure = plan.exposure
    if exposure.copies == exposure.sensitivity == 1:
        return site._replace(score=())
    # All sites then make the same releases, so none of the person's has made more than the most.
    scales = exposure.of_person(plan.sites[0].costs.discovery)
    sums = (
        exposure.of_person(plan.sites[0].costs.row_sums) if site.row_sums or site.training else ()
    )
    if exposure.copies > 1:
        return Spent(scales, exposure.of_person(site.training), row_sums=sums)
    rounds = (
        replace(e, count=min(plan.rounds, e.count * exposure.sensitivity)) for e in site.training
    )
    return Spent(scales, tuple(rounds), row_sums=sums)


def held_out_unit(plan: Plan, site: Spent) -> Spent:
    return Spent(score=plan.exposure.of_person(site.score))


def kinds_of_unit(plan: Plan, sites: Iterable[Spent]) -> list[Spent]:
    """Every way in which a unit has spent, but for those that are just fewer of the same rounds."""
    longest: dict[Spent, Spent] = {}
    for site in dict.fromkeys(sites):
        for unit in (trained_unit(plan, site), held_out_unit(plan, site)):
            kind = unit
            if len(unit.training) == 1:
                kind = unit._replace(training=(replace(unit.training[0], count=1),))
            if kind not in longest or _releases(unit) > _releases(longest[kind]):
                longest[kind] = unit
    return list(longest.values())


def moved_units(plan: Plan, units: Sequence[Spent]) -> list[Spent]:
    """Under a split by date, a unit's replacement may be held out where it was trained on."""
    scores = dict.fromkeys(u.score for u in units if u.score and plan.metadata.layout.test_after)
    return [unit._replace(score=score) for unit in units if not unit.score for score in scores]


def planned_units(plan: Plan) -> list[Spent]:
    """The kinds of unit, if no site misses a round."""
    surveyed, scored = plan.surveyed, not plan.mode.protects_sites
    distinct = {
        (
            site.costs,
            site.rounds,
            number in surveyed,
            number in plan.summed,
            scored and site.held_out_rows > 0,
        )
        for number, site in enumerate(plan.sites)
    }
    return kinds_of_unit(
        plan,
        (
            Spent(
                costs.discovery if measured else (),
                costs.training_events(rounds, discovery=False),
                (costs.score,) if held_out else (),
                merge(costs.row_sums) if summed else (),
            )
            for costs, rounds, measured, summed, held_out in distinct
        ),
    )


def planned_epsilon(plan: Plan) -> float:
    return max(accounting.epsilon(unit.events, delta=plan.delta) for unit in planned_units(plan))


def _releases(unit: Spent) -> int:
    return sum(event.count for event in unit.training)
