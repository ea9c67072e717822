"""The Grid of a deployed run. Its node ids are the sites' numbers."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from flwr.app import Message

from fedsim.clients.flattening import check_alike, flatten
from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Entries
from fedsim.clients.masking import stage_of
from fedsim.clients.messages import SCORE, WEIGHT, Failure, failure, number_of
from fedsim.deploy.coordinator.sites import RemoteSites
from fedsim.deploy.coordinator.transcript import Transcript
from fedsim.deploy.envelopes import SiteAnswer, SiteQuestion, SiteRequest, content_of
from fedsim.deploy.flower.records import records_to_bytes
from fedsim.deploy.packing import plain
from fedsim.deploy.proposal import Proposal
from fedsim.deploy.sums import asks_for_data, form_of, release_for, sum_name_of
from fedsim.engines.grid import ExchangeGrid
from fedsim.errors import InputError, ProtocolError, TrainingError
from fedsim.plan.stages import StagedPlan

logger = logging.getLogger(__name__)

# A rehearsal's say over each exchange: the messages that get through.
Mishaps = Callable[[StagedPlan, Sequence[Message]], Sequence[Message]]


class SiteGrid(ExchangeGrid):
    """Books each release in the coordinator's `journal` before it asks for it.

    So that journal never shows less than a site's own, whoever dies and whenever. It may show more.
    """

    def __init__(
        self,
        sites: RemoteSites,
        plan: StagedPlan,
        proposal: Proposal,
        journal: Journal,
        mishaps: Mishaps | None = None,
    ) -> None:
        super().__init__()
        self.sites, self.plan, self.proposal = sites, plan, proposal
        self._journal, self.transcript, self._mishaps = journal, Transcript(journal), mishaps
        self._asked: dict[str, int] = defaultdict(lambda: -1)
        for release in journal.history(self.get_node_ids()).releases:
            self._asked[release.purpose] = max(self._asked[release.purpose], release.number)
        self.everyone_replied = True  # in the last exchange, if only to refuse
        self.mishap_in = ""  # the last sum that a rehearsal kept a site from
        self._carried: Sequence[Message] = ()
        self._carried_replies: list[Message] = []
        self._quorum, self._spare = 1, math.inf
        self._told: set[str] = set()

    def get_node_ids(self) -> Sequence[int]:
        return range(len(self.plan.metadata.names))

    def was_asked(self, message: Message) -> bool:
        """Whether a coordinator that has since died asked for this sum, and it cannot repeat."""
        stage = self.plan.stage(message.metadata.message_type)
        if stage and self.plan.may_repeat(stage):
            return False
        return number_of(message) <= self._asked[message.metadata.message_type]

    def insist(self, quorum: int, *, spare: float) -> None:
        """A sum takes `quorum` sites, and its next stage can do without `spare` of those asked."""
        self._quorum, self._spare = quorum, spare

    @contextmanager
    def carrying(self, messages: Sequence[Message]) -> Iterator[list[Message]]:
        """These ride in the envelopes of the exchange within, and their replies fill the list."""
        self._carried, self._carried_replies = messages, []
        try:
            yield self._carried_replies
        finally:
            self._carried = ()

    def exchange(self, messages: Sequence[Message], timeout: float | None) -> list[Message]:
        if not self.plan.aggregation.masked:
            self.insist(1, spare=len(messages) - 1)
        own, carried = self._getting_through(messages), self._getting_through(self._carried)
        if len(own) < len(messages):
            self.mishap_in = sum_name_of(messages[0])
        bookings = [release_for(self.plan, m, self._journal) for m in own if asks_for_data(m)]
        self._journal.append(Entries(bookings))
        batches = [{m.metadata.dst_node_id: _question(m) for m in each} for each in (own, carried)]
        heard = [self.transcript.replay(batch) for batch in batches]
        unheard = [
            {site: each for site, each in batch.items() if site not in known}
            for batch, known in zip(batches, heard, strict=True)
        ]
        self._spare -= len(messages) - len(own) + sum(map(_is_lost, heard[0].values()))
        fresh = self._ask(*unheard, timeout=timeout or self.plan.scenario.round_timeout)
        replies = []
        for sent, asked, known, new in zip((own, carried), unheard, heard, fresh, strict=True):
            self.transcript.record(asked, new, stage_of(sent[0]) if sent else None)
            answers = ((each, (known | new).get(each.metadata.dst_node_id)) for each in sent)
            replies.append([self._reply(each, answer) for each, answer in answers if answer])
        self._carried_replies += replies[1]
        return replies[0]

    def _getting_through(self, messages: Sequence[Message]) -> Sequence[Message]:
        return self._mishaps(self.plan, messages) if self._mishaps and messages else messages

    def _ask(
        self, own: dict[int, SiteQuestion], carried: dict[int, SiteQuestion], *, timeout: float
    ) -> tuple[dict[int, SiteAnswer], dict[int, SiteAnswer]]:
        """Raises TrainingError, and so leaves the sum open, if none could do without the sites
        that are silent or refuse the whole run."""
        requests = {
            site: SiteRequest(
                proposal=self.proposal.text,
                questions=tuple(batch[site] for batch in (own, carried) if site in batch),
            )
            for site in own | carried
        }
        spare = self._spare if self._spare >= 0 else math.inf  # or the sum is lost already
        optional = carried.keys() - own.keys()
        replies = self.sites.ask(requests, timeout=timeout, optional=optional, spare=spare)
        self.everyone_replied, silent = len(replies) == len(requests), own.keys() - replies.keys()
        refused = {site: each for site, each in replies.items() if each.refusal and site in own}
        lost, refusals = silent | refused.keys(), self.sites.refusals(refused)
        left = len(self.plan.metadata.trainers) - len(lost)
        # The model is worth having without its score.
        if len(lost) > spare and left < self._quorum and own[min(lost)].purpose != SCORE:
            if refusals:
                remedy = "The run cannot go on. Once that is mended, pass --resume."
                raise TrainingError("\n".join([*refusals, remedy]))
            raise self.sites.missing(silent)
        for refusal in refusals:
            if refusal not in self._told:  # now, before the run uses its rounds up without them
                logger.warning("%s", refusal)
                self._told.add(refusal)
        first = {site: each.answer(0) for site, each in replies.items() if site in own}
        self._spare -= sum(_is_lost(first.get(site)) for site in own)
        return first, {s: each.answer(int(s in own)) for s, each in replies.items() if s in carried}

    def _reply(self, message: Message, answer: SiteAnswer) -> Message:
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


def _is_lost(answer: SiteAnswer | None) -> bool:
    return answer is None or bool(answer.failure)


def _question(message: Message) -> SiteQuestion:
    values = {"purpose": message.metadata.message_type, "number": number_of(message)}
    return SiteQuestion.model_validate({**values, "content": records_to_bytes(message.content)})
