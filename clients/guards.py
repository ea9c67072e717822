"""What a site checks before it answers."""

import hashlib
import math

from flwr.app import Message

from fedsim.clients.ledger import Ledger
from fedsim.clients.masking import Guard, stage_of
from fedsim.clients.messages import MASKING, TRAIN, number_of
from fedsim.clients.requests import Request, digest_of
from fedsim.errors import ProtocolError
from fedsim.plan.plan import Plan
from fedsim.plan.stages import Stage, StagedPlan
from fedsim.secagg import RoundTerms

_ROUNDING = 1e-9  # in shares; each allowance's noise holds twice this back


class PlanGuard(Guard):
    """Admits only what the plan has paid for, masked as agreed, under enough of others' noise."""

    def __init__(self, plan: StagedPlan, ledger: Ledger) -> None:
        self._plan, self._aggregation, self._ledger = plan, plan.aggregation, ledger
        self._cohort_sizes: dict[int, int] = {}
        self._cohort: tuple[int, frozenset[int]] = (0, frozenset())
        self._parsed: tuple[tuple[object, ...], Request] | None = None

    def admit(self, message: Message, terms: RoundTerms | None) -> None:
        site, purpose = message.metadata.dst_node_id, message.metadata.message_type
        plan, number = self._plan, number_of(message)
        if stage := plan.stage(purpose):
            planned = number < stage.max_calls and site in plan.sites_in(stage)
        else:
            planned = purpose == TRAIN and site in self._eligible(number)
        if not planned:
            raise ProtocolError(f"The plan has no {purpose!r:.40} request {number} for this site.")
        last = self._ledger.last(site, purpose)
        repeats = bool(stage and last and last.number == number and plan.may_repeat_sums)
        if not repeats:
            self._ledger.check_new(site, purpose, number)
        self._check_masking(message, terms)
        if stage and stage_of(message) in (None, "input"):
            spent = self.spent(site, stage) + math.fsum(self.request(message, stage).shares)
            if stage.cost and not repeats and spent > 1 + _ROUNDING:
                raise ProtocolError("The request costs more than the plan leaves for its stage.")

    def request(self, message: Message, stage: Stage) -> Request:
        """A host's sites are all sent the same records, which are read once."""
        records = (stage, *(each for name, each in message.content.items() if name != MASKING))
        known, request = self._parsed or ((), None)
        if request is None or [*map(id, known)] != [*map(id, records)]:
            request, layout = Request.of(message, stage), self._plan.census.layout
            columns = {name for each in request.queries for name in getattr(each, "columns", ())}
            if not columns <= layout.table_columns.keys():
                raise ProtocolError("The request's queries are not of the plan's columns.")
            self._parsed = records, request
        return request

    def spent(self, site: int, stage: Stage) -> float:
        """The share of the stage's allowance that the site has used: its privacy filter."""
        last = self._ledger.last(site, stage.purpose)
        return last.spent if last else 0.0

    def noise_share(self, site: int) -> float:
        """The site's share of the noise in the sum that it was last admitted to."""
        return self._aggregation.site_share(self._cohort_sizes.get(site, 1))

    def binding(self, message: Message) -> bytes:
        if not self._aggregation.confirms_survivors:
            return b""
        purpose = message.metadata.message_type.encode()
        return hashlib.sha256(purpose + digest_of(message.content)).digest()

    def _check_masking(self, message: Message, terms: RoundTerms | None) -> None:
        aggregation = self._aggregation
        if terms is None:
            if aggregation.masked:
                super().admit(message, terms)
            return
        if aggregation.noise == "shared":
            # In training, the site's share of the noise is the plan's, sized for its cohort.
            trains = message.metadata.message_type == TRAIN
            if trains and terms.cohort_size != aggregation.cohort_size:
                raise ProtocolError(
                    "The round's cohort is not the size that the noise is shared by."
                )
            design = aggregation.graph_for(terms.cohort_size)
            expected = (design.threshold, design.degree, design.shamir_threshold)
            found = (terms.threshold, terms.degree, terms.shamir_threshold)
            if found != expected or terms.confirm != aggregation.confirms_survivors:
                raise ProtocolError("The round's terms would leave too little of the shared noise.")
        self._cohort_sizes[message.metadata.dst_node_id] = terms.cohort_size

    def _eligible(self, number: int) -> frozenset[int]:
        if not (isinstance(self._plan, Plan) and 1 <= number <= self._plan.rounds):
            return frozenset()
        if self._cohort[0] != number:
            self._cohort = (number, frozenset(self._plan.cohorts.eligible(number)))
        return self._cohort[1]
