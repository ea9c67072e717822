"""The Grid of a deployed run. Its node ids are the sites' numbers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from flwr.app import Message

from fedsim.clients.flattening import check_alike, flatten
from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Entries
from fedsim.clients.masking import stage_of
from fedsim.clients.messages import WEIGHT, Failure, failure, number_of
from fedsim.deploy.coordinator.sites import RemoteSites
from fedsim.deploy.envelopes import Reply, SiteQuestion, SiteRequest, content_of, plain
from fedsim.deploy.flower.records import records_to_bytes
from fedsim.deploy.proposal import Proposal
from fedsim.deploy.sums import asks_for_data, form_of, release_for
from fedsim.engines.grid import ExchangeGrid
from fedsim.errors import InputError, ProtocolError
from fedsim.plan.stages import StagedPlan


class SiteGrid(ExchangeGrid):
    """Books each release in the coordinator's `journal` before it asks for it.

    So that journal never shows less than a site's own, whoever dies and whenever. It may show more.
    """

    def __init__(
        self, sites: RemoteSites, plan: StagedPlan, proposal: Proposal, journal: Journal
    ) -> None:
        super().__init__()
        self.sites, self.plan, self.proposal = sites, plan, proposal
        self._journal = journal
        self._asked: dict[str, int] = defaultdict(lambda: -1)
        for release in journal.history(self.get_node_ids()).releases:
            self._asked[release.purpose] = max(self._asked[release.purpose], release.number)
        self.everyone_replied = True  # in the last exchange, if only to refuse
        self._carried: Sequence[Message] = ()
        self._carried_replies: list[Message] = []

    def get_node_ids(self) -> Sequence[int]:
        return range(len(self.plan.metadata.names))

    def was_asked(self, message: Message) -> bool:
        """Whether a coordinator that has since died asked for this sum, and it cannot repeat."""
        stage = self.plan.stage(message.metadata.message_type)
        if stage and self.plan.may_repeat(stage):
            return False
        return number_of(message) <= self._asked[message.metadata.message_type]

    @contextmanager
    def carrying(self, messages: Sequence[Message]) -> Iterator[list[Message]]:
        """These ride in the envelopes of the exchange within, and their replies fill the list."""
        self._carried, self._carried_replies = messages, []
        try:
            yield self._carried_replies
        finally:
            self._carried = ()

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        by_site = defaultdict(list)
        for message in (*messages, *self._carried):
            by_site[message.metadata.dst_node_id].append(message)
        requests = {
            site: SiteRequest(proposal=self.proposal.text, questions=tuple(map(_question, asked)))
            for site, asked in by_site.items()
        }
        self._journal.append(
            Entries(
                [release_for(self.plan, m, self._journal) for m in messages if asks_for_data(m)]
            )
        )
        replies = self.sites.ask(
            requests,
            timeout=timeout or self.plan.scenario.round_timeout,
            optional=by_site.keys() - {message.metadata.dst_node_id for message in messages},
        )
        self.everyone_replied = len(replies) == len(requests)
        carried = set(map(id, self._carried))
        own: list[Message] = []
        for site, reply in replies.items():
            for place, message in enumerate(by_site[site]):
                answer = self._answer(message, reply, place)
                (self._carried_replies if id(message) in carried else own).append(answer)
        return own

    def _answer(self, message: Message, reply: Reply, place: int) -> Message:
        if reply.refusal or place >= len(reply.answers):
            return failure(message, Failure.REFUSED, plain(reply.refusal) or "It gave no answer.")
        answer = reply.answers[place]
        if answer.failure:
            # One site's fault costs the run that site, where a simulation would stop.
            diverged = answer.failure == Failure.DIVERGED and asks_for_data(message)
            code = Failure.DIVERGED if diverged else Failure.REFUSED
            return failure(message, code, plain(answer.reason))
        try:
            found = Message(content_of(answer), reply_to=message)
            if stage_of(message) is None:
                self._check_unmasked(message, found)
        except (ProtocolError, InputError) as error:
            return failure(message, Failure.REFUSED, plain(str(error)))
        return found

    def _check_unmasked(self, request: Message, reply: Message) -> None:
        form, vector = flatten(reply.content, weight_key=WEIGHT)
        check_alike(form, form_of(self.plan, request), site=reply.metadata.src_node_id)
        if not np.isfinite(vector).all():
            raise ProtocolError("Its answer holds a value that is not finite.")


def _question(message: Message) -> SiteQuestion:
    values = {"purpose": message.metadata.message_type, "number": number_of(message)}
    return SiteQuestion.model_validate({**values, "content": records_to_bytes(message.content)})
