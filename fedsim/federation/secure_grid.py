"""Secure aggregation as a Grid: a strategy sends its messages, and gets one reply, their mean."""

import inspect
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.app import Array, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from numpy.typing import NDArray

from fedsim.clients.flattening import Form, check_alike, form_from_text, length_of, mean_of_sites
from fedsim.clients.masking import MASKED, field_of, receipt_for
from fedsim.clients.messages import (
    MASKING,
    VALUES,
    WEIGHT,
    Failure,
    failure,
    payload_bytes,
    unpack,
)
from fedsim.engines.grid import WrappedGrid
from fedsim.errors import InputError, ProtocolError
from fedsim.plan.aggregation import Aggregation
from fedsim.secagg import RoundAborted, Server, decode
from fedsim.strategies.mean_only import needs_only_mean

logger = logging.getLogger(__name__)

# Masked inputs are asked for in waves of about this size, and summed as they come.
WAVE_BYTES = 1 << 28


def _check_calling_strategy() -> None:
    """Flower never tells a Grid which strategy uses it, so that is read from the call stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name in ("start", "configure_train", "configure_evaluate"):
            caller = frame.f_locals.get("self")
            if isinstance(caller, Strategy) and not needs_only_mean(caller):
                raise InputError(
                    f"{type(caller).__name__} may read each client's own update, but SecureGrid "
                    "gives only their weighted mean. Run it without SecureGrid or, if that mean "
                    "is all that it needs, give it the attribute needs_only_mean = True."
                )
        frame = frame.f_back


class MaskedRound:
    """The server's side of one sum, in Flower messages."""

    def __init__(self, server: Server, *, weight_key: str) -> None:
        self.server, self._weight_key = server, weight_key
        self.form: Form | None = None
        self._requests: dict[int, Message] = {}

    def expect(self, form: Form) -> None:
        """Fixes what every input must consist of, which the first to arrive otherwise does."""
        self.form = form

    def requests(self, messages: Sequence[Message]) -> list[Message]:
        """This stage's requests. Only those for an input hold the content of `messages`."""
        by_site = {message.metadata.dst_node_id: message for message in messages}
        self._requests = {
            site: self._wrap(by_site[site], data) for site, data in self.server.requests().items()
        }
        return list(self._requests.values())

    def receive(self, replies: Iterable[Message]) -> None:
        """A site whose reply is an error, or is malformed, counts as dropped."""
        for reply in replies:
            site = reply.metadata.src_node_id
            try:
                if not reply.has_error():
                    masked = self._input(site, reply) if self.server.stage == "input" else None
                    self.server.receive(site, field_of(reply, "reply", bytes), masked)
            except ProtocolError as error:
                logger.warning("Site %d is dropped: %s", site, error)

    def _wrap(self, message: Message, request: bytes) -> Message:
        record = ConfigRecord({"stage": str(self.server.stage), "request": request})
        content = RecordDict({MASKING: record})
        if self.server.stage == "input":
            record["weight-key"] = self._weight_key
            content.update(message.content)
        address = message.metadata
        return Message(
            content, address.dst_node_id, address.message_type, group_id=address.group_id
        )

    def _input(self, site: int, reply: Message) -> NDArray[np.uint64]:
        request = self._requests.get(site)
        if request is None or field_of(reply, "receipt", bytes) != receipt_for(request):
            raise ProtocolError("Its masked input answers another request.")
        form = form_from_text(field_of(reply, "form", str))
        masked = unpack(field_of(reply, VALUES, Array, record=MASKED))
        if masked.shape != (length_of(form),) or masked.dtype != np.uint64:
            raise ProtocolError("Its masked input is not of the size that it describes.")
        if self.form is None:
            self.form = form
        check_alike(form, self.form, site=site)
        return masked


class SecureGrid(WrappedGrid):
    """Runs the masking protocol over any Grid whose sites have `masking_mod`, or are fedsim's.

    The one reply holds the survivors' weighted mean of every array and metric, and their whole
    weight under `weight_key`. If too few survive it is an error; if none has weight there is none.
    A strategy that may need more than that mean gets an InputError.

    `context` names what sites' signatures are bound to, given a round's first message. `roster`
    holds their signing keys.
    """

    def __init__(
        self,
        inner: Grid,
        aggregation: Aggregation | None = None,
        *,
        weight_key: str = WEIGHT,
        context: Callable[[Message], bytes] = lambda _: os.urandom(16),
        roster: Mapping[int, Any] | None = None,
    ) -> None:
        super().__init__(inner)
        self._aggregation = aggregation or Aggregation()
        self._weight_key, self._context, self._roster = weight_key, context, roster
        self.calls_for_shares = 1  # the most that a round makes, while too few have answered
        self.has_called_for_shares = False  # in the last round, even if that then aborted

    def get_node_ids(self) -> Iterable[int]:
        _check_calling_strategy()
        return super().get_node_ids()

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        _check_calling_strategy()
        by_site = {message.metadata.dst_node_id: message for message in messages}
        if len(by_site) < len(messages):
            raise InputError("A masked round takes one message for each site.")
        self.has_called_for_shares = False
        try:
            masked = self.begin(messages, timeout)
            while masked.server.stage:
                self.run_stage(masked, messages, timeout)
        except RoundAborted as error:
            return [failure(messages[0], Failure.ABORTED, str(error))]
        total, survivors = decode(masked.server.total()), masked.server.survivors
        if masked.form is None or not total[0] > 0:
            return []
        content = mean_of_sites(masked.form, total, survivors, weight_key=self._weight_key)
        return [Message(content, reply_to=by_site[survivors[0]])]

    def begin(self, messages: Sequence[Message], timeout: float | None) -> MaskedRound:
        """The round for these messages. A subclass may return one that is past its first stage."""
        return self.new_round(messages)

    def new_round(self, messages: Sequence[Message]) -> MaskedRound:
        aggregation, sites = self._aggregation, len(messages)
        aggregation.check(sites)
        server = Server(
            context=self._context(messages[0]),
            cohort=[message.metadata.dst_node_id for message in messages],
            threshold=aggregation.threshold_for(sites),
            design=aggregation.graph_for(sites),
            confirm=aggregation.confirms_survivors,
            roster=self._roster,
        )
        return MaskedRound(server, weight_key=self._weight_key)

    def run_stage(
        self, masked: MaskedRound, messages: Sequence[Message], timeout: float | None
    ) -> None:
        requests = masked.requests(messages)
        wave = len(requests)
        if masked.server.stage == "input":  # a masked value takes twice the bytes of a float32
            fitting = max(2, WAVE_BYTES // (2 * payload_bytes(requests[0].content)))
            wave = 1 << (fitting.bit_length() - 1)  # a power of two, which workers share evenly
        for start in range(0, len(requests), wave):
            masked.receive(self.forward(requests[start : start + wave], timeout))
        if masked.server.stage == "unmask":
            self.has_called_for_shares = True
            spare = len(requests) - masked.server.terms.threshold
            for _ in range(self.calls_for_shares - 1):
                if len(silent := masked.requests(messages)) <= spare:
                    break
                masked.receive(self.forward(silent, timeout))
        masked.server.advance()
