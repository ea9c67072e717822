"""One run at a site. What it releases is on disk first, and no error of its own ever leaves."""

import logging
import math
from pathlib import Path

from flwr.app import Message

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Booking, Entries, Ledger
from fedsim.clients.messages import Failure
from fedsim.clients.site import Sites
from fedsim.data.encoding import unmeasured_encoder
from fedsim.deploy.envelopes import MAX_REASON, SiteAnswer, SiteQuestion, content_of
from fedsim.deploy.flower.records import records_to_bytes
from fedsim.deploy.proposal import FILE_NAME, Proposal
from fedsim.deploy.site.consent import Consent
from fedsim.deploy.site.data import SiteData
from fedsim.deploy.site.folder import TALLIES
from fedsim.deploy.site.guard import SiteGuard
from fedsim.deploy.sums import Contexts, release_for
from fedsim.dp.budget import Budget
from fedsim.dp.randomness import SecretStream
from fedsim.durable import sync_folder
from fedsim.errors import BudgetExceededError, InputError, ProtocolError
from fedsim.federation.folder import LEDGER, write_atomically
from fedsim.plan.plan import Plan
from fedsim.plan.stages import StagedPlan
from fedsim.secagg import Identity

logger = logging.getLogger(__name__)


class SiteFailedError(Exception):
    """The site's own code failed. The text may hold anything, and is for its own log alone."""


class SiteRun:
    """Raises ProtocolError unless the site agrees to the proposal.

    Agreeing costs nothing and writes nothing. Before its first release the site charges the whole
    plan to its budget. Each release is then marked in the run's ledger before it leaves.
    """

    def __init__(
        self,
        proposal: Proposal,
        *,
        consent: Consent,
        site_data: SiteData,
        identity: Identity,
        key: bytes,
        budget: Budget,
        runs: Path,
    ) -> None:
        self._proposal, self._budget, self._site = proposal, budget, consent.site
        self._folder, self._tallies = runs / proposal.run, runs.with_name(TALLIES)
        try:
            self._plan = consent.plan(proposal)
            self._price = consent.price(self._plan, budget)
        except InputError as error:
            raise ProtocolError(str(error)) from None
        self.name = f"{self._plan.scenario.name!r:.80} ({proposal.run[:8]})"
        # With another file, a row could be trained on in one round and held out in another.
        self._binding = " ".join(
            [consent.federation.fingerprint, proposal.plan_digest, site_data.digest]
        )
        self._journal = self._open_journal() if (self._folder / LEDGER).exists() else None
        history = self._journal.history([self._site]) if self._journal else Entries()
        self._charged = False
        self._admitted: Booking | None = None
        self._check_affordable()

        def guard(plan: StagedPlan, ledger: Ledger) -> SiteGuard:
            return SiteGuard(
                plan,
                ledger,
                consent=consent,
                identity=identity,
                contexts=Contexts(consent.federation, proposal),
                before_release=self._before_release,
            )

        plan, layout, encoder = self._plan, proposal.census.layout, None
        if isinstance(plan, Plan):
            parts = site_data.parts(layout)
            encoder = None if plan.surveyed else unmeasured_encoder(layout)
        else:
            parts = site_data.whole(layout)
        noise_key = SecretStream(key).derive("sums", proposal.text, self._binding).bytes(32)
        sites = Sites(plan, [self._site], *parts, noise_key, encoder, site_data.datasets)
        self._host = sites.host(history, guard)
        logger.info("Agreed to run %s, at epsilon %.4g.", self.name, self._price.epsilon)

    def answer(self, question: SiteQuestion) -> SiteAnswer:
        """After any exception, this object must be closed and made again from the disk."""
        content, number = content_of(question), str(question.number)
        self._admitted = None
        (reply,), entries = self._host.handle(
            [Message(content, self._site, question.purpose, group_id=number)]
        )
        crashed = reply.has_error() and reply.error.code == Failure.CRASHED
        if crashed and self._admitted and not entries.releases:
            # That it failed may depend on the rows, so it counts as the one answer.
            entries.releases.append(self._admitted)
        if entries.releases or entries.states:
            assert self._journal is not None
            self._journal.append(entries)
        if crashed:
            raise SiteFailedError(reply.error.reason)
        if not reply.has_error():
            for release in entries.releases:
                logger.info("Released %s %d of run %s.", release.purpose, release.number, self.name)
            return SiteAnswer(content=records_to_bytes(reply.content))
        logger.warning("No answer to %s %s: %r", question.purpose, number, reply.error.reason)
        if reply.error.code == Failure.REFUSED:
            return SiteAnswer(
                failure=Failure.REFUSED.value, reason=str(reply.error.reason)[:MAX_REASON]
            )
        return SiteAnswer(failure=Failure.DIVERGED.value, reason="Its update is out of range.")

    def close(self) -> None:
        if self._journal:
            self._journal.close()

    def _open_journal(self) -> Journal:
        try:
            self._tallies.mkdir(exist_ok=True)
            return Journal(self._folder / LEDGER, plan=self._binding, tallies=self._tallies)
        except InputError as error:
            logger.warning("%s", error)
            raise ProtocolError(
                "The site began a run with this id under another plan, federation or table, or its "
                "ledger of that run has lost releases."
            ) from None

    def _check_affordable(self) -> None:
        """Early, so that no other site spends on a run that this one would leave."""
        try:
            if self._price.events:
                self._charge(dry_run=True)
        except ProtocolError:
            self.close()
            raise

    def _charge(self, *, dry_run: bool = False) -> None:
        try:
            if self._journal:
                self._journal.check_charge(self._budget)
            # The key is the ledger's own, so a run whose ledger is gone is charged again.
            self._budget.spend(
                self._price.events,
                description=f"fedsim run {self.name}",
                delta=self._price.delta,
                neighbours=self._price.neighbours,
                unit=self._price.unit,
                key=self._journal.run_id if self._journal else None,
                dry_run=dry_run,
            )
        except BudgetExceededError:
            raise self._past_the_cap() from None

    def _before_release(self, message: Message) -> None:
        if self._journal is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            sync_folder(self._folder.parent)
            sync_folder(self._folder.parent.parent)
            write_atomically(self._folder / FILE_NAME, self._proposal.text.encode())
            self._journal = self._open_journal()
        if not self._charged:
            self._charge()
            self._journal.note_charge(self._budget)
            self._charged = True
        release = release_for(self._plan, message, self._journal)
        if release.number > self._journal.last(release.purpose) or not self._journal.count(
            self._site, release.purpose
        ):
            self._admitted = release._replace(spent=math.inf)  # booked if it fails, to end a stage

    def _past_the_cap(self) -> ProtocolError:
        left, price = self._budget.remaining, self._price
        return ProtocolError(
            f"The run costs epsilon {price.epsilon:.4g} and delta {price.delta:.3g}, past the "
            f"site's cap: it has epsilon {left.epsilon:.4g} and delta {left.delta:.3g} left."
        )
