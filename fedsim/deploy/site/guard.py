"""A deployed site's checks on each request, for a coordinator that may cheat."""

from collections import deque
from collections.abc import Callable

from flwr.app import Message
from pydantic import ValidationError

from fedsim.clients.ledger import Ledger
from fedsim.clients.masking import field_of, stage_of
from fedsim.clients.messages import ENCODER, SCALES, number_of
from fedsim.clients.site import PlanGuard
from fedsim.data.encoding import Encoder
from fedsim.deploy.site.consent import Consent
from fedsim.deploy.sums import Contexts, asks_for_data, sites_of
from fedsim.errors import InputError, ProtocolError
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan
from fedsim.secagg import Identity, RoundTerms

# An older request for keys gets fresh ones, which is harmless: an input is still given only once.
CONTEXTS_REMEMBERED = 1024


class SiteGuard(PlanGuard):
    """Calls `before_release` once a request for data has passed every check, and not otherwise."""

    def __init__(
        self,
        plan: StagedPlan,
        ledger: Ledger,
        *,
        consent: Consent,
        identity: Identity,
        contexts: Contexts,
        before_release: Callable[[Message], None],
    ) -> None:
        super().__init__(plan, ledger)
        self.identity = identity
        self._consent, self._contexts, self._before_release = consent, contexts, before_release
        self._seen: deque[bytes] = deque(maxlen=CONTEXTS_REMEMBERED)
        self._checked_encoder: str | None = None

    def admit(self, message: Message, terms: RoundTerms | None) -> None:
        purpose = message.metadata.message_type
        super().admit(message, terms)
        planned = sites_of(self._plan, purpose, number_of(message))
        if not set(terms.cohort if terms else [self._consent.site]) <= set(planned):
            raise ProtocolError("The round's cohort holds a site that the plan leaves out of it.")
        try:
            if terms is not None:
                self._check_terms(message, terms)
            plan = self._plan
            encoded = isinstance(plan, Plan) and plan.surveyed and purpose != SCALES
            if asks_for_data(message) and encoded:
                self._check_encoder(field_of(message, "json", str, record=ENCODER))
        except InputError as error:
            raise ProtocolError(str(error)) from None
        if asks_for_data(message):
            self._before_release(message)

    def _check_terms(self, message: Message, terms: RoundTerms) -> None:
        self._consent.policy.check_cohort(terms.cohort_size)
        self._aggregation.check(terms.cohort_size)
        if terms.threshold != self._aggregation.threshold_for(terms.cohort_size):
            raise ProtocolError("The round's threshold is not the plan's.")
        if not self._contexts.fits(terms.context, message):
            raise ProtocolError("The round's keys would be signed for another run or round.")
        if stage_of(message) == "keys":
            if terms.context in self._seen:
                raise ProtocolError("The site has made its keys for this attempt already.")
            self._seen.append(terms.context)

    def _check_encoder(self, text: str) -> None:
        assert isinstance(self._plan, Plan)
        if text != self._checked_encoder:
            try:
                encoder = Encoder.model_validate_json(text)
            except ValidationError:
                raise ProtocolError("The request's encoder is malformed.") from None
            self._consent.check_encoder(self._plan, encoder)
            self._checked_encoder = text
