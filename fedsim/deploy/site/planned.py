"""Runs of sums and training rounds, whose plan the site derives for itself."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from flwr.app import Message

from fedsim.clients.ledger import Booking, Ledger
from fedsim.clients.masking import Answer, Guard, Masking, stage_of
from fedsim.clients.messages import Failure
from fedsim.clients.site import Sites
from fedsim.data.encoding import unmeasured_encoder
from fedsim.deploy.envelopes import MAX_REASON, SiteAnswer, SiteQuestion, content_of
from fedsim.deploy.files import read_json
from fedsim.deploy.flower.records import records_to_bytes
from fedsim.deploy.proposal import FILE_NAME, Proposal, digest_of
from fedsim.deploy.site import wording
from fedsim.deploy.site.consent import Consent
from fedsim.deploy.site.data import SiteData
from fedsim.deploy.site.guard import SiteGuard
from fedsim.deploy.site.offer import Answered, Books, Offer, Premises, reading_rows
from fedsim.deploy.sums import Contexts, asks_for_data, release_for
from fedsim.dp.randomness import SecretStream
from fedsim.dp.sgd.devices import find_device
from fedsim.engines.flower_internals import adopt_run
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan
from fedsim.secagg import Client, Identity

logger = logging.getLogger(__name__)


class PlannedService:
    """`runs` is the folder of the site's runs."""

    def __init__(self, premises: Premises, runs: Path) -> None:
        self._premises, self._runs, policy = premises, runs, premises.policy
        find_device(premises.device)
        self._key = premises.key.private_bytes_raw()
        self._read = partial(
            SiteData.read, premises.table, premises.federation, site=premises.site, policy=policy
        )
        self.data = self._read(key=self._key)
        self.counts = self.data.counts
        self._consent = Consent(
            federation=premises.federation,
            site=premises.site,
            counts=self.counts,
            policy=policy,
            weights={digest_of(path): path for path in premises.weights},
            device=premises.device,
        )
        adopt_run()

    def facts(self) -> Mapping[str, object]:
        return wording.of_terms(self._premises.federation.table_terms, self.data)

    def offer(self, proposal: str) -> Offer:
        proposed, data, consent = Proposal.read(proposal), self.data, self._consent
        # Only 0.1.0 kept a run as format 1, so no coordinator can now begin one that is read so.
        kept, begun = (
            proposed.model_copy(update={"format": 2}),
            self._runs / proposed.run / FILE_NAME,
        )
        if begun.exists() and read_json(Proposal, begun).format == 1:
            (kept := proposed).check_same(begun)
            with reading_rows():
                data = self._read(key=None)
            # That reading leaves blank rows out, so its counts must decide no refusal.
            census, site = proposed.census, consent.site
            consent = replace(consent, counts=(census.rows[site], census.held_out_rows[site]))
        plan = consent.plan(proposed)
        # With another file, a row could be trained on in one round and held out in another.
        binding = " ".join([consent.federation.fingerprint, proposed.plan_digest, data.digest])
        layout, site, encoder = proposed.census.layout, consent.site, None
        with reading_rows():
            if isinstance(plan, Plan):
                parts = data.parts(layout, proposed.positive, held_out=not plan.sites[site].rows)
            else:
                parts = data.whole(layout, proposed.positive)
        if isinstance(plan, Plan) and not plan.surveyed:
            encoder = unmeasured_encoder(layout)
        noise_key = SecretStream(self._key).derive("sums", proposed.text, binding).bytes(32)
        sites = Sites(plan, [site], *parts, noise_key, encoder, data.datasets)
        identity = Identity(self._premises.key, consent.federation.roster)
        return Offer(
            proposal=kept,
            name=plan.scenario.name,
            price=consent.price(plan, self._premises.budget),
            binding=binding,
            substance=kept.substance(),
            words=wording.of_plan(plan, site),
            open=partial(_PlannedRun, sites, proposed, consent, identity),
        )


class _PlannedRun:
    def __init__(
        self, sites: Sites, proposal: Proposal, consent: Consent, identity: Identity, books: Books
    ) -> None:
        self._plan, self._site, self._identity = sites.plan, consent.site, identity
        self._books = books
        self._admitted: Booking | None = None

        def guard(plan: StagedPlan, ledger: Ledger) -> SiteGuard:
            return SiteGuard(
                plan,
                ledger,
                consent=consent,
                identity=identity,
                contexts=Contexts(consent.federation, proposal),
                before_release=self._before_release,
            )

        def masking(answer: Answer, checks: Guard) -> Masking:
            self._masking = Masking(answer, checks)
            return self._masking

        self._host = sites.host(books.history(), guard, masking)

    def __call__(self, question: SiteQuestion) -> Answered:
        purpose, number = question.purpose, str(question.number)
        message = Message(content_of(question), self._site, purpose, group_id=number)
        stage, self._admitted = stage_of(message), None
        if stage and not self._masking.held(message) and (kept := self._books.secrets(question)):
            self._masking.hold(message, Client.from_bytes(kept, self._identity))
        (reply,), entries = self._host.handle([message])
        if not reply.has_error():
            client = self._masking.held(message) if stage else None
            return Answered(
                SiteAnswer(content=records_to_bytes(reply.content)),
                wording.of_answer(question, stage),
                entries,
                opens=stage in (None, "keys"),
                gives=asks_for_data(message),
                secrets=client.to_bytes() if client else b"",
            )
        code, reason = reply.error.code, str(reply.error.reason)
        if code == Failure.CRASHED:
            if self._admitted and not entries.releases:
                # That it failed may depend on the rows, so it counts as the one answer.
                entries.releases.append(self._admitted)
            return Answered(SiteAnswer(), "", entries, crash=reason)
        logger.warning("No answer to %s %s: %r", purpose, number, reason)
        if code != Failure.REFUSED:
            code, reason = Failure.DIVERGED, "Its update is out of range."
        answer = SiteAnswer(failure=int(code), reason=reason[:MAX_REASON])
        return Answered(answer, f"a refusal: {answer.reason}", entries, opens=not stage)

    def _before_release(self, message: Message) -> None:
        journal = self._books.pay()
        release = release_for(self._plan, message, journal)
        purpose = release.purpose
        if release.number > journal.last(purpose) or not journal.count(self._site, purpose):
            self._admitted = release._replace(spent=math.inf)  # booked if it fails, to end a stage
