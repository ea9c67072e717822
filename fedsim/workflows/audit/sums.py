"""Checks of every sum that a run asks for, whatever its computation and its queries.

The run's own requests are put again to the real sites. With every row a blank, an answer is noise
alone. With the same noise, two answers on neighbouring rows differ by what one unit adds.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd
from flwr.app import Message

from fedsim.clients.messages import number_of
from fedsim.clients.requests import Request
from fedsim.core import Cells, Query, Stage
from fedsim.data.population import Rows
from fedsim.dp import accounting
from fedsim.dp.discovery import TableCounts
from fedsim.dp.events import Event, Gaussian
from fedsim.dp.floats import Floats
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.dp.queries import Arrays, Categories, CodedTable
from fedsim.dp.randomness import SecretStream
from fedsim.errors import ProtocolError, TrainingError
from fedsim.plan.faults import Faults
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan
from fedsim.workflows.audit.adversary import MOST_MASKED_SITES, Adversary, Roles
from fedsim.workflows.audit.noise import NoiseSample
from fedsim.workflows.audit.record import Check
from fedsim.workflows.audit.runs import NO_ROWS, Prepared, Send, is_request, reopened

# Of a stage's requests, spread evenly from its first to its last.
MOST_FOR_BOUNDS, MOST_FOR_NOISE = 40, 8
CELLS = 100_000  # of noise, for each stage
LEAST_NOISE = 1e-3  # exact noise has a floor, which a multiplier far below this one meets
OTHER_ROWS = 200
STRETCHES = (1.0, 1.0, 1e3, -1e3, 1e30, math.nan)  # of the numbers in each added unit


class Requests:
    """An `Intercept` that notes a run's sums, its last round's request, and each site's rounds."""

    def __init__(self, plan: StagedPlan) -> None:
        self._plan, self.rounds = plan, Counter[int]()
        self.sums: dict[Stage, dict[int, Request]] = {}
        self.last_round: Message | None = None

    def __call__(self, messages: Sequence[Message], send: Send) -> list[Message]:
        if is_request(first := messages[0]):
            if stage := self._plan.stage(first.metadata.message_type):
                self.sums.setdefault(stage, {})[number_of(first)] = Request.of(first, stage)
            else:
                self.last_round = first
                self.rounds.update(each.metadata.dst_node_id for each in messages)
        return send(messages)


class _Wide(Query):
    """Stands in for a query whose own cells may be too few to measure their noise by."""

    cells: int
    bound: float

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.cells,)

    @property
    def l2_bound(self) -> float:
        return self.bound

    def per_row(self, rows: CodedTable, public: Arrays) -> Cells:
        return Cells(np.zeros(len(rows), np.int64))


def check_sums(run: Prepared, asked: Requests) -> list[Check]:
    """The worst stage's result for each check."""
    checks, errors, every = [], [], NoiseSample()
    for stage, numbered in asked.sums.items():
        requests = list(numbered.values())
        few, own, wide = _spread(requests, MOST_FOR_NOISE), NoiseSample(), NoiseSample()
        try:
            checks.append(_bound(run, stage, _spread(requests, MOST_FOR_BOUNDS)))
            _draw(run, stage, few, own)
            _draw(run, stage, [_widened(each, CELLS // len(few)) for each in few], wide, every)
        except (ProtocolError, TrainingError) as error:
            errors.append(f". In {stage.name!r}: {str(error).splitlines()[-1]}")
            continue
        of, floor = f"the sums of {stage.name!r}", LEAST_NOISE / _multiplier(stage.cost)
        checks += [each.scale("sum noise", of, floor=floor) for each in (own, wide)]
    measures = "Stages whose sums fail on some rows and not on others" + "".join(errors[:1])
    checks.append(Check(name="sum errors", measures=measures, measured=len(errors), high=0))
    checks.append(every.freshness("fresh sum noise", "sums"))
    checks.sort(key=lambda each: (each.name, not each.passed, each.measured / (each.high or 1)))
    return list({each.name: each for each in checks}.values()) if asked.sums else []


def check_spending(plan: StagedPlan, asked: Requests, site: int, *, reported: float) -> Check:
    """Prices what the `site` was seen to be asked, for a training unit and for a held-out one."""
    spent = {"train": [*plan.preparation_costs().get(site, ())], "held_out": []}
    for stage, requests in asked.sums.items():
        if site in plan.sites_in(stage):
            share = sum(sum(each.shares) for each in requests.values())
            noise = _multiplier(plan.cost_at(stage, site)) / math.sqrt(share)
            spent[stage.split].append(Gaussian(noise_multiplier=noise, neighbours="blank"))
    if isinstance(plan, Plan):
        costs = plan.sites[site].costs
        spent["train"] += costs.training_events(asked.rounds[site], discovery=False)
        spent = {split: [*plan.exposure.of_person(each)] for split, each in spent.items()}
    due = max(accounting.epsilon(each, delta=plan.delta) for each in spent.values())
    return Check(
        name="spending",
        measures="The epsilon of all that the scenario's own run asked for, over the one reported",
        measured=1.0 if due == reported else due / (reported or 1e-12),
        high=1.001,
    )


def check_discovery(plan: StagedPlan, stream: SecretStream) -> Iterator[Check]:
    """A simulation counts undeclared columns centrally: in tables of cells, and by value."""
    for events in list(plan.preparation_costs().values())[:1]:
        counts = TableCounts(pd.DataFrame({"x": [None]}).iloc[:0], PrivacyFilter.of(events), stream)
        axes = [Categories(column="x", values=tuple(map(str, range(math.isqrt(CELLS // 2)))))] * 2
        by_value = counts.filter.perturb(np.zeros((1, CELLS // 2), int), share=0.5, stream=stream)
        noise = NoiseSample()
        for answer in (by_value, *counts([(axes, 0.5)])):
            noise.add(answer.values.ravel() * math.sqrt(0.5) / _multiplier(events))
        floor = LEAST_NOISE / _multiplier(events)
        yield noise.scale("discovery noise", "the counts of undeclared columns", floor=floor)


def _bound(run: Prepared, stage: Stage, requests: Sequence[Request]) -> Check:
    plan = replace(run.plan, reproducible=True)  # so that every neighbour gets the same noise
    usual, *others = (
        [*chain.from_iterable(_ask_again(run, plan, stage, requests, rows, sites=2)[0])]
        for rows in _neighbours(run.population.train, min(plan.sites_in(stage)), plan)
    )
    moves = [np.linalg.norm(a - b) for each in others for a, b in zip(each, usual, strict=True)]
    return Check(
        name="sum bound",
        measures=f"The furthest that one unit moved a sum of {stage.name!r}, over its bound",
        measured=float(max(moves)) / plan.rows_per_unit,
        high=1.001,  # a model's rounding depends on how many rows it is given
    )


def _neighbours(rows: Rows, site: int, plan: StagedPlan) -> Iterator[Rows]:
    """Some real rows at the site, and then those with one more unit: real, extreme or missing.

    It comes last, so that the others are sampled alike. A person has more rows than may count.
    """
    others = np.arange(min(len(rows), OTHER_ROWS))
    copies = plan.rows_per_unit + 3 if plan.scenario.privacy.unit == "person" else 1
    units = np.arange(len(STRETCHES) if len(rows) else 0).repeat(copies)
    rows = rows.take(np.r_[others, -1 - units % max(1, len(rows))])
    stretch = np.r_[np.ones(len(others)), np.take(STRETCHES, units)]
    features, targets = rows.features, rows.targets
    if isinstance(features, pd.DataFrame):
        for name in features.select_dtypes("number"):
            features[name] = features[name] * stretch + (stretch - 1)
    elif features.dtype.kind == "f":
        features = (features.T * np.nan_to_num(stretch, nan=1)).T.clip(-1e38, 1e38).astype("f")
    if targets.dtype.kind == "f":
        targets = targets * np.nan_to_num(stretch, nan=1)
    persons = rows.persons
    if persons is not None:
        persons[len(others) :] = persons.max(initial=0) + 1
    rows = Rows(features, targets, np.full(len(rows), site), persons)
    for unit in range(-1, len(STRETCHES)):
        yield rows.take(np.r_[others, len(others) + np.flatnonzero(units == unit)])


def _draw(run: Prepared, stage: Stage, requests: Sequence[Request], *tests: NoiseSample) -> None:
    """Gives the `tests` each request's noise, over what the site's ledger books for it."""
    plan, blanks = run.plan, run.population.train.take(NO_ROWS)
    answers, booked = _ask_again(run, plan, stage, requests, blanks, sites=MOST_MASKED_SITES)
    for request, parts in zip(requests, answers, strict=True):
        whole = [part * math.sqrt(share) for part, share in zip(parts, request.shares, strict=True)]
        for test in tests:
            test.add(np.concatenate(whole) / (_multiplier(booked) * plan.noise_scale))


def _ask_again(
    run: Prepared,
    plan: StagedPlan,
    stage: Stage,
    requests: Sequence[Request],
    rows: Rows,
    *,
    sites: int,
) -> tuple[list[list[Floats]], Sequence[Event]]:
    """What the strongest attacker sees of each query, over its bound, and what a site booked."""
    terms, answers = plan.aggregation, []
    sites = max(sites, 2 * terms.colluders + 1) if terms.noise == "shared" else min(sites, 3)
    cohort = sorted(plan.sites_in(stage))[:sites]
    adversary = Adversary(Roles.against(terms, len(cohort), most=len(cohort)), cohort)
    scenario = plan.scenario.model_copy(update={"faults": Faults()})
    stages = (replace(stage, queries=(*stage.queries, _Wide)),)
    with reopened(run, replace(plan, scenario=scenario, stages=stages), rows, adversary) as sums:
        for each in requests:
            found = sums.sum(
                stage.name, each.queries, public=each.public, shares=each.shares, sites=cohort
            )
            pairs = zip(found, each.queries, strict=True)
            answers.append([answer.values.ravel() / query.l2_bound for answer, query in pairs])
        return answers, sums.journal.events(cohort[0], stage.purpose)


def _widened(request: Request, cells: int) -> Request:
    each = cells // len(request.queries) + 1
    return replace(request, queries=[_Wide(cells=each, bound=q.l2_bound) for q in request.queries])


def _multiplier(events: Iterable[Event]) -> float:
    """Of the one Gaussian release that costs as much as these do."""
    gaussians = [each for each in events if isinstance(each, Gaussian)]
    precision = sum(each.count / each.noise_multiplier**2 for each in gaussians)
    return 1 / math.sqrt(precision) if precision else math.inf


def _spread(requests: Sequence[Request], most: int) -> list[Request]:
    places = np.linspace(0, len(requests) - 1, min(most, len(requests))).round()
    return [requests[int(place)] for place in places]
