"""What a site checks before it answers."""

import hashlib

from flwr.app import Array, Message
from pydantic import ValidationError

from fedsim.clients.ledger import Ledger
from fedsim.clients.masking import Guard, field_of, stage_of
from fedsim.clients.messages import (
    CONFIG,
    MASKING,
    MEASUREMENTS,
    ROW_SUM,
    SCALES,
    SCORE,
    TRAIN,
    number_of,
    row_sum_of,
)
from fedsim.dp.discovery.counts import CELLS_A_CALL
from fedsim.dp.privacy_filter import PrivacyFilter
from fedsim.errors import ProtocolError
from fedsim.plan.aggregation import Aggregation
from fedsim.plan.plan import Plan
from fedsim.secagg import RoundTerms


class SumGuard(Guard):
    """Admits each request once, masked as agreed, and under enough of the others' noise."""

    def __init__(self, aggregation: Aggregation, ledger: Ledger) -> None:
        self._aggregation = aggregation
        self._ledger = ledger
        self._cohort_sizes: dict[int, int] = {}

    def admit(self, message: Message, terms: RoundTerms | None) -> None:
        site, aggregation = message.metadata.dst_node_id, self._aggregation
        self._ledger.check_new(site, message.metadata.message_type, number_of(message))
        if terms is None:
            if aggregation.masked:
                super().admit(message, terms)
            return
        if aggregation.noise == "shared":
            design = aggregation.graph_for(terms.cohort_size)
            expected = (design.threshold, design.degree, design.shamir_threshold)
            found = (terms.threshold, terms.degree, terms.shamir_threshold)
            if found != expected or terms.confirm != aggregation.confirms_survivors:
                raise ProtocolError("The round's terms would leave too little of the shared noise.")
        self._cohort_sizes[site] = terms.cohort_size

    def noise_share(self, site: int) -> float:
        """The site's share of the noise in the sum that it was last admitted to."""
        return self._aggregation.site_share(self._cohort_sizes.get(site, 1))

    def binding(self, message: Message) -> bytes:
        if not self._aggregation.confirms_survivors:
            return b""
        digest = hashlib.sha256(message.metadata.message_type.encode())
        for name in sorted(message.content.keys() - {MASKING}):
            for key, value in sorted(message.content[name].items()):
                data = value.data if isinstance(value, Array) else repr(value).encode()
                digest.update(repr((name, key, len(data))).encode() + data)
        return digest.digest()


class PlanGuard(SumGuard):
    """Admits only the releases that the plan has paid for."""

    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        super().__init__(plan.aggregation, ledger)
        self._plan = plan
        self._allowances: dict[int, PrivacyFilter] = {}
        self._cohort: tuple[int, frozenset[int]] = (0, frozenset())

    def admit(self, message: Message, terms: RoundTerms | None) -> None:
        plan, site, number = self._plan, message.metadata.dst_node_id, number_of(message)
        purpose = message.metadata.message_type
        if purpose == TRAIN:
            planned = 1 <= number <= plan.rounds and site in self._eligible(number)
        elif purpose == SCALES:
            planned = plan.deployed and site in plan.surveyed
        elif purpose == ROW_SUM:
            planned = site in plan.summed and number < len(plan.sites[site].costs.row_sums)
        else:
            planned = (purpose, number) == (SCORE, 0) and plan.scenario.privacy.unit != "site"
        if not planned:
            raise ProtocolError(f"The plan has no {purpose!r:.40} request {number} for this site.")
        # In training, the site's share of the noise is the plan's, which is sized for its cohort.
        shared = plan.aggregation.noise == "shared" and purpose == TRAIN
        if shared and terms is not None and terms.cohort_size != plan.cohorts.size:
            raise ProtocolError("The round's cohort is not the size that the noise is shared by.")
        super().admit(message, terms)
        if purpose == SCALES and stage_of(message) in (None, "input"):
            self._check_counts(message)
        if purpose == ROW_SUM and stage_of(message) in (None, "input"):
            row_sum_of(message)

    def allowance(self, site: int) -> PrivacyFilter:
        """What the site has left for column discovery, in which a multiplier of 1 takes it all."""
        return self._allowances[site]

    def _check_counts(self, message: Message) -> None:
        site, layout = message.metadata.dst_node_id, self._plan.census.layout
        if not number_of(message):
            self._allowances[site] = PrivacyFilter(rho=0.5)
        if site not in self._allowances:  # it has restarted, and cannot tell what is left
            raise ProtocolError("The site missed the start of column discovery.")
        try:
            asked = MEASUREMENTS.validate_json(field_of(message, "json", str, record=CONFIG))
        except ValidationError:
            raise ProtocolError("The request's queries are malformed.") from None
        columns = {column for each in asked for column in each.query.columns}
        if not (asked and columns <= {*layout.feature_columns, layout.target}):
            raise ProtocolError("The request's queries are not of the plan's columns.")
        if sum(each.query.size for each in asked) > CELLS_A_CALL:
            raise ProtocolError("The request's queries are too large.")
        noises = [each.noise_multiplier for each in asked]
        if not all(0.5 < noise < 1e6 for noise in noises) or not self.allowance(site).affords(
            [noise**-2 for noise in noises]
        ):
            raise ProtocolError("The request's queries cost more than the plan leaves for them.")

    def _eligible(self, number: int) -> frozenset[int]:
        if self._cohort[0] != number:
            self._cohort = (number, frozenset(self._plan.cohorts.eligible(number)))
        return self._cohort[1]
