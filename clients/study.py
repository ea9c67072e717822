"""The sites of a training run. They release noisy sums, updates and a held-out score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from flwr.app import Array, Message
from numpy.typing import NDArray

from fedsim.clients import messages as wire
from fedsim.clients.answers import noised_reply, secret_stream
from fedsim.clients.guards import PlanGuard
from fedsim.clients.host import Host
from fedsim.clients.ledger import Entries, Ledger
from fedsim.clients.masking import Answer, Masking, field_of
from fedsim.clients.scorecard import Scorecard
from fedsim.data.encoding import Encoder
from fedsim.data.population import Rows
from fedsim.dp.events import Gaussian
from fedsim.dp.queries.rows import CodedTable
from fedsim.dp.randomness import SecretStream
from fedsim.errors import ProtocolError
from fedsim.plan.plan import Plan

_WORK_A_SITE = 200  # messages and masks, in rows


@dataclass(frozen=True)
class StudySites:
    plan: Plan
    ids: Sequence[int]
    train: Rows
    test: Rows
    encoder: Encoder | None  # None where the requests will bring it

    def work(self, site: int) -> float:
        plan = self.plan.sites[site]
        return plan.rows * plan.steps.sampling_rate * plan.steps.steps + _WORK_A_SITE

    def only(self, ids: Sequence[int]) -> Self:
        # The callback stays with the coordinator, and may hold what cannot be sent to a worker.
        plan = replace(self.plan, scenario=self.plan.scenario.model_copy(update={"callback": None}))
        return replace(
            self, plan=plan, ids=ids, train=self.train.of_sites(ids), test=self.test.of_sites(ids)
        )

    def host(
        self, history: Entries, guard: Callable[[Plan, Ledger], PlanGuard] = PlanGuard
    ) -> Host:
        ledger = Ledger(history, replays=self.plan.reproducible)
        checks = guard(self.plan, ledger)
        return Host(Masking(_Answers(self, ledger, checks), checks), ledger)


class _Answers:
    """Answers requests that the guard has admitted, booking each release as it goes."""

    def __init__(self, sites: StudySites, ledger: Ledger, guard: PlanGuard) -> None:
        self._sites, self._plan, self._ledger, self._guard = sites, sites.plan, ledger, guard
        self._encoder_text: str | None = None
        if sites.encoder:
            self._prepare(sites.encoder)

    def _prepare(self, encoder: Encoder) -> None:
        # Here rather than at the top, so that a coordinator need not import Opacus.
        from fedsim.clients.examples import Examples
        from fedsim.clients.training import Training

        if encoder.layout != self._plan.census.layout:
            raise ProtocolError("The request's encoder is for other columns than the plan's.")
        self._encoder, self._examples = encoder, Examples(self._plan, self._sites.train, encoder)
        self._train: Answer = Training(
            self._plan, self._examples, encoder, self._ledger, self._stream
        )

    def __call__(self, messages: Sequence[Message]) -> list[Message]:
        purposes = {message.metadata.message_type for message in messages}
        if purposes == {wire.SCALES}:
            return self._discover(messages)
        if self._sites.encoder is None:
            text = field_of(messages[0], "json", str, record=wire.ENCODER)
            if text != self._encoder_text:
                self._prepare(Encoder.model_validate_json(text))
                self._encoder_text = text
        if purposes == {wire.SCORE}:
            return self._score(messages)
        if purposes == {wire.ROW_SUM}:
            return self._row_sums(messages)
        if purposes == {wire.TRAIN}:
            return self._train(messages)
        raise ProtocolError("Requests of different kinds came together.")

    def _stream(self, message: Message) -> SecretStream:
        return secret_stream(self._plan.scenario.seed if self._plan.reproducible else None, message)

    def _discover(self, messages: Sequence[Message]) -> list[Message]:
        """Counts for column discovery. A site books its whole allowance for them at the first."""
        asked = wire.MEASUREMENTS.validate_json(
            field_of(messages[0], "json", str, record=wire.CONFIG)
        )
        shares, replies = [each.noise_multiplier**-2 for each in asked], []
        for message in messages:
            site, number = message.metadata.dst_node_id, wire.number_of(message)
            events = self._plan.sites[site].costs.discovery
            self._ledger.book(site, wire.SCALES, number, () if number else events)
            self._guard.allowance(site).pay(shares)
            rows = self._one_row_a_unit(self._sites.train.of_sites([site]))
            table = CodedTable(rows.table(self._plan.census.layout))
            noise = self._plan.discovery_noise(site) * self._guard.noise_share(site)
            parts = [(each.query.steps(table)[0], each.noise_multiplier * noise) for each in asked]
            replies.append(noised_reply(message, parts, self._stream(message)))
        return replies

    def _row_sums(self, messages: Sequence[Message]) -> list[Message]:
        from fedsim.clients.row_sums import RowSums

        sums, replies = RowSums(self._plan, self._encoder, self._examples, messages[0]), []
        for message in messages:
            site = message.metadata.dst_node_id
            cost = self._plan.sites[site].costs.row_sums[wire.number_of(message)]
            steps = sums.steps(site, self._stream(message).derive("sample"))
            replies.append(self._release(message, steps, cost))
        return replies

    def _score(self, messages: Sequence[Message]) -> list[Message]:
        from fedsim.clients.examples import span_of
        from fedsim.dp.sgd import set_weights
        from fedsim.models import outputs_of
        from fedsim.plan.learner import module_of

        asked = [message.metadata.dst_node_id for message in messages]
        rows, encoder = self._one_row_a_unit(self._sites.test.of_sites(asked)), self._encoder
        module = module_of(self._plan, encoder)
        set_weights(
            module, wire.unpack(field_of(messages[0], wire.VALUES, Array, record=wire.ARRAYS))
        )
        outputs = outputs_of(
            module,
            encoder.features(rows.features),
            classes=len(encoder.layout.classes),
            apart=self._plan.scenario.model.factory is not None,
        )
        predictions = encoder.predictions(outputs) if encoder.layout.classes else outputs[:, 0]
        targets, scorecard = encoder.targets(rows.targets), Scorecard.of(self._plan)
        return [
            self._release(
                message,
                scorecard.steps(predictions[span_of(rows, site)], targets[span_of(rows, site)]),
                self._plan.sites[site].costs.score,
            )
            for message, site in zip(messages, asked, strict=True)
        ]

    def _one_row_a_unit(self, rows: Rows) -> Rows:
        """A person's or site's first row stands for them all, so that they count once."""
        unit = self._plan.scenario.privacy.unit
        if unit == "record":
            return rows
        first = np.diff(rows.sites, prepend=-1) != 0
        if unit == "person" and rows.persons is not None:
            first |= np.diff(rows.persons, prepend=-1) != 0
        return rows.take(np.flatnonzero(first))

    def _release(self, message: Message, steps: NDArray[np.int64], cost: Gaussian) -> Message:
        site = message.metadata.dst_node_id
        if self._plan.noised:
            self._ledger.book(site, message.metadata.message_type, wire.number_of(message), (cost,))
        deviation = self._plan.exposure.noise_multiplier(cost) * self._guard.noise_share(site)
        return noised_reply(message, [(steps, deviation)], self._stream(message))
