"""Which client halves a request calls for, and their part in one site's round.

State is stored under the round that made it, and each request names the site's last round that
counted. So an update that was lost leaves no trace, and a resumed run finds what it needs.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from flwr.app import Message, RecordDict
from numpy.typing import NDArray

from fedsim.clients import messages as wire
from fedsim.clients.ledger import Ledger, State
from fedsim.clients.masking import field_of
from fedsim.clients.training.algorithm import (
    ClientAlgorithm,
    ControlVariates,
    Discounted,
    DynamicRegulariser,
    GradientTerms,
    NormalisedSteps,
    Proximal,
    SiteReply,
    SiteRound,
    Vector,
)
from fedsim.errors import InputError, ProtocolError
from fedsim.plan.plan import Plan
from fedsim.settings import load_object

if TYPE_CHECKING:  # it needs torch
    from fedsim.clients.training.local_layers import LocalLayers

BUILT_IN = (Proximal, ControlVariates, DynamicRegulariser, NormalisedSteps, Discounted)
_RESERVED = {wire.ARRAYS, wire.CONFIG, wire.COUNTED_ROUND, wire.CLIP_NORM, *wire.LEARNING_RATES}
_RESERVED |= {wire.WEIGHT}


def halves_for(plan: Plan, request: RecordDict) -> list[type[ClientAlgorithm]]:
    """The scenario's own half, and each built-in one whose inputs the request holds."""
    named = plan.scenario.strategy.client
    own = [own_half(named)] if named else []
    claimed = {name for half in own for name in (*half.numbers, *half.vectors)}
    given = {*request, *request.get(wire.CONFIG, ())} - claimed
    offered = BUILT_IN if plan.mode.sends_models else (Proximal,)
    return [half for half in offered if given >= {*half.numbers, *half.vectors}] + own


def declared_by(half: type[ClientAlgorithm]) -> tuple[tuple[str, ...], ...]:
    return half.numbers, half.vectors, half.state, half.sends, half.reports, half.local_layers


def local_layers_of(plan: Plan) -> tuple[str, ...]:
    named = plan.scenario.strategy.client
    return own_half(named).local_layers if named else ()


@cache
def own_half(reference: object) -> type[ClientAlgorithm]:
    half = load_object(reference)
    if not (isinstance(half, type) and issubclass(half, ClientAlgorithm)):
        raise InputError(f"strategy.client must be a ClientAlgorithm class, not {reference!r}.")
    for names in declared_by(half):
        if not isinstance(names, tuple) or _RESERVED & {*names} or len({*names}) < len(names):
            raise InputError(
                f"{half.__name__} must declare tuples of distinct names, other than "
                f"{', '.join(sorted(_RESERVED))}. It has {names!r}."
            )
    return half


class HalvesAtWork:
    """The halves of one site's round. Their terms add up, and each passes its update on."""

    def __init__(
        self,
        halves: Sequence[ClientAlgorithm],
        message: Message,
        ledger: Ledger,
        *,
        weights: Vector,
        vectors: Mapping[str, Vector],
        learning_rates: NDArray[np.float64],
        momentum: float,
        local: "LocalLayers",
    ) -> None:
        self._local, self.start = local, weights
        self._ledger, self._site = ledger, message.metadata.dst_node_id
        self._number, self._counted = wire.number_of(message), 0
        stored = np.zeros((sum(len(half.state) for half in halves), weights.size), np.float32)
        if len(stored) or local:
            self._counted = field_of(message, wire.COUNTED_ROUND, int, record=wire.CONFIG)
        if self._counted:
            data = ledger.state(self._site, self._counted)
            if data is None or len(data) != stored.nbytes + 4 * local.places.size:
                raise ProtocolError(f"The site no longer has its state of round {self._counted}.")
            stored = np.frombuffer(data, np.float32, stored.size).reshape(stored.shape)
            self.start = local.within(weights, data)
        kept = iter(stored)
        self._rounds = [
            (
                half,
                SiteRound(
                    self._number,
                    self.start,
                    learning_rates,
                    {name: _number(message, name) for name in half.numbers},
                    {name: vectors[name] for name in half.vectors},
                    {name: next(kept) for name in half.state},
                    momentum,
                ),
            )
            for half in halves
        ]
        terms = [half.before(site) for half, site in self._rounds]
        offsets = [each.offset for each in terms if each.offset is not None]
        mu = sum(each.proximal_mu for each in terms)
        if not 0 <= mu < math.inf:
            raise ProtocolError("The proximal term must be finite, and not negative.")
        self.terms = GradientTerms(sum(offsets[1:], offsets[0]) if offsets else None, mu)

    def finish(self, update: Vector) -> SiteReply:
        """Stores the new state, and gives what is to be sent."""
        sent, reported, state = dict[str, Vector](), dict[str, float](), list[Vector]()
        places = self._local.places
        own_layers = self.start[places] + update[places]
        update[places] = 0
        for half, site in self._rounds:
            reply = half.after(site, update)
            found = [reply.update, *reply.sent.values(), *reply.state.values()]
            given = [{*each} for each in (reply.sent, reply.state, reply.reported)]
            declared = given == [{*half.sends}, {*half.state}, {*half.reports}]
            if not declared or any(np.shape(each) != update.shape for each in found):
                raise InputError(
                    f"{type(half).__name__}.after must give a vector of {update.size} values for "
                    "the update, and for just the names that it declares in `sends` and `state`; "
                    "and a number for each of its `reports`."
                )
            update = np.asarray(reply.update, np.float32)
            sent |= {name: np.asarray(reply.sent[name], np.float32) for name in half.sends}
            reported |= {name: float(reply.reported[name]) for name in half.reports}
            state += [reply.state[name] for name in half.state]
        if state or self._local:
            data = np.concatenate([*state, own_layers], dtype=np.float32).tobytes()
            self._ledger.keep(State(self._site, self._number, data, self._counted))
        return SiteReply(update, sent, reported=reported)


def _number(message: Message, name: str) -> float:
    value = wire.config_of(message).get(name)
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ProtocolError(f"The request's {name!r} must be a finite number.")
    return float(value)
