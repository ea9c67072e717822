"""Each sum of a deployed run, from the plan alone: its sites, its cost, its form, its context."""

import hashlib
import os
from collections.abc import Sequence

from flwr.app import Message

from fedsim.clients import messages as wire
from fedsim.clients.flattening import METRIC, Form, Part
from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Booking
from fedsim.clients.masking import stage_of
from fedsim.clients.requests import Request
from fedsim.clients.training.halves import halves_for
from fedsim.deploy.federation import Federation
from fedsim.deploy.proposal import Proposal
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan

NONCE_BYTES = 16


def asks_for_data(message: Message) -> bool:
    """Whether answering releases something. The other stages only move keys and shares."""
    return stage_of(message) in (None, "input")


def sum_name_of(message: Message) -> str:
    """As `SiteQuestion.sum_name`."""
    return f"{message.metadata.message_type} {wire.number_of(message)}"


def sites_of(plan: StagedPlan, purpose: str, number: int) -> Sequence[int]:
    """The sites that this sum may cover."""
    if stage := plan.stage(purpose):
        return sorted(plan.sites_in(stage))
    return plan.cohorts.eligible(number) if isinstance(plan, Plan) and purpose == wire.TRAIN else ()


def following(plan: StagedPlan, purpose: str, number: int) -> tuple[str, int] | None:
    """The sum that is likely to come after this one."""
    if not isinstance(plan, Plan) or (plan.mode.boosts and purpose != wire.SCALES):
        stage = plan.stage(purpose)
        return (purpose, number + 1) if stage and number + 1 < stage.max_calls else None
    before, sums = (plan.method.sums_before, len(plan.method.shares)) if plan.method else (0, 0)
    rule = plan.scenario.stopping
    checks, every = rule.checks_in(plan.rounds), rule.every or 1
    if purpose == wire.SCORE and number < checks:  # what would have followed its round
        purpose, number = wire.TRAIN, min((number + 1) * every, plan.rounds)
    elif purpose == wire.TRAIN and checks and (number % every == 0 or number == plan.rounds):
        return wire.SCORE, (number - 1) // every
    if purpose not in (wire.TRAIN, wire.ROW_SUM):
        return None
    if purpose == wire.TRAIN and number < plan.rounds:
        return wire.TRAIN, number + 1
    if purpose == wire.ROW_SUM and number + 1 == before:
        return wire.TRAIN, 1
    if (next_sum := before if purpose == wire.TRAIN else number + 1) < sums:
        return wire.ROW_SUM, next_sum
    return None if plan.mode.protects_sites else (wire.SCORE, checks)


def release_for(plan: StagedPlan, request: Message, journal: Journal) -> Booking:
    """What answering adds to the `journal`. A stage is paid for whole, at the site's first sum."""
    site, purpose = request.metadata.dst_node_id, request.metadata.message_type
    if stage := plan.stage(purpose):
        events = () if journal.count(site, purpose) else plan.cost_at(stage, site)
    else:
        assert isinstance(plan, Plan)
        events = plan.sites[site].costs.of_round(first=not journal.count(site, purpose))
    return Booking(site, purpose, wire.number_of(request), events)


def form_of(plan: StagedPlan, request: Message) -> Form:
    """What the answer to this request must consist of, whatever any site says of its own."""
    if stage := plan.stage(request.metadata.message_type):
        return (Part(wire.ARRAYS, wire.VALUES, "float64", (Request.of(request, stage).size,)),)
    assert isinstance(plan, Plan)
    (size,) = request.content.array_records[wire.ARRAYS][wire.VALUES].shape
    size += plan.mode.protects_sites  # its vote on the clip norm
    halves = halves_for(plan, request.content)
    names = [wire.VALUES, *(wire.sent_key(name) for half in halves for name in half.sends)]
    dtype = "float32" if plan.mode.sends_models else "float64"
    reports = sorted(name for half in halves for name in half.reports)
    return (
        *(Part(wire.ARRAYS, name, dtype, (size,)) for name in names),
        *(Part(wire.METRICS, name, METRIC, ()) for name in reports),
    )


class Contexts:
    """What round keys are signed for: the federation, the proposal, the sum, and one attempt."""

    def __init__(self, federation: Federation, proposal: Proposal) -> None:
        self._run = hashlib.sha256((federation.fingerprint + proposal.text).encode()).digest()

    def new(self, message: Message) -> bytes:
        return self._of(message) + os.urandom(NONCE_BYTES)

    def fits(self, context: bytes, message: Message) -> bool:
        return context[:-NONCE_BYTES] == self._of(message)

    def _of(self, message: Message) -> bytes:
        return self._run + sum_name_of(message).encode()
