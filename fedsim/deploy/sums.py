"""Each sum of a deployed run, from the plan alone: its sites, its cost, its form, its context."""

import hashlib
import os
from collections.abc import Sequence

from flwr.app import Message

from fedsim.clients import messages as wire
from fedsim.clients.flattening import Form, Part
from fedsim.clients.ledger import Release
from fedsim.clients.masking import field_of, stage_of
from fedsim.clients.scorecard import Scorecard
from fedsim.deploy.federation import Federation
from fedsim.deploy.proposal import Proposal
from fedsim.plan.plan import Plan

NONCE_BYTES = 16


def asks_for_data(message: Message) -> bool:
    """Whether answering releases something. The other stages only move keys and shares."""
    return stage_of(message) in (None, "input")


def sites_of(plan: Plan, purpose: str, number: int) -> Sequence[int]:
    """The sites that this sum may cover."""
    if purpose == wire.TRAIN:
        return plan.cohorts.eligible(number)
    if purpose == wire.SCALES:
        return sorted(plan.surveyed)
    if purpose == wire.ROW_SUM:
        return sorted(plan.summed)
    return [site for site, each in enumerate(plan.sites) if each.held_out_rows]


def following(plan: Plan, purpose: str, number: int) -> tuple[str, int] | None:
    """The sum that comes after this one, if the plan says."""
    before, sums = (plan.method.sums_before, len(plan.method.shares)) if plan.method else (0, 0)
    if purpose not in (wire.TRAIN, wire.ROW_SUM):
        return None
    if purpose == wire.TRAIN and number < plan.rounds:
        return wire.TRAIN, number + 1
    if purpose == wire.ROW_SUM and number + 1 == before:
        return wire.TRAIN, 1
    if (next_sum := before if purpose == wire.TRAIN else number + 1) < sums:
        return wire.ROW_SUM, next_sum
    return None if plan.scenario.privacy.unit == "site" else (wire.SCORE, 0)


def release_for(plan: Plan, request: Message) -> Release:
    """What answering costs its site. Column discovery is paid for whole, at its first sum."""
    site, purpose = request.metadata.dst_node_id, request.metadata.message_type
    costs, number = plan.sites[site].costs, wire.number_of(request)
    events = {
        wire.TRAIN: (costs.round,),
        wire.SCALES: () if number else costs.discovery,
        wire.ROW_SUM: costs.row_sums[number : number + 1],
        wire.SCORE: (costs.score,),
    }
    return Release(site, purpose, number, events[purpose])


def form_of(plan: Plan, request: Message) -> Form:
    """What the answer to this request must consist of, whatever any site says of its own."""
    purpose, names = request.metadata.message_type, [wire.VALUES]
    if purpose == wire.SCALES:
        asked = field_of(request, "json", str, record=wire.CONFIG)
        size = sum(each.query.size for each in wire.MEASUREMENTS.validate_json(asked))
    elif purpose == wire.ROW_SUM:
        size = wire.row_sum_of(request).size
    elif purpose == wire.SCORE:
        size = Scorecard.of(plan).size
    else:
        (size,) = request.content.array_records[wire.ARRAYS][wire.VALUES].shape
        size += plan.scenario.privacy.unit == "site"  # its vote on the clip norm
        if wire.CONTROL in request.content:
            names.append(wire.control_key(wire.VALUES))
    dtype = "float32" if purpose == wire.TRAIN and not plan.sums_only else "float64"
    return tuple(Part(wire.ARRAYS, name, dtype, (size,)) for name in names)


class Contexts:
    """What round keys are signed for: the federation, the proposal, the sum, and one attempt."""

    def __init__(self, federation: Federation, proposal: Proposal) -> None:
        self._run = hashlib.sha256((federation.fingerprint + proposal.text).encode()).digest()

    def new(self, message: Message) -> bytes:
        return self._of(message) + os.urandom(NONCE_BYTES)

    def fits(self, context: bytes, message: Message) -> bool:
        return context[:-NONCE_BYTES] == self._of(message)

    def _of(self, message: Message) -> bytes:
        return self._run + f"{message.metadata.message_type} {wire.number_of(message)}".encode()
