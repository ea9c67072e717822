"""One run at a site. What it releases is on disk first, and no error of its own ever leaves."""

import logging
from pathlib import Path

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Entries
from fedsim.deploy.envelopes import SiteAnswer, SiteQuestion
from fedsim.deploy.proposal import FILE_NAME
from fedsim.deploy.site.folder import TALLIES
from fedsim.deploy.site.log import LogEntry
from fedsim.deploy.site.offer import IF_TABLE_CHANGED, Offer
from fedsim.deploy.site.seals import seal, sealed_answer, sealed_secrets
from fedsim.dp.budget import Budget
from fedsim.durable import sync_folder, write_atomically
from fedsim.errors import BudgetExceededError, InputError, ProtocolError
from fedsim.federation.folder import LEDGER

logger = logging.getLogger(__name__)


class SiteFailedError(Exception):
    """The site's own code failed. The text may hold anything, and is for its own log alone."""


class SiteRun:
    """Raises ProtocolError unless the site can afford the offer.

    Agreeing costs nothing. Before its first release the site charges the whole price to its budget.
    Each answer is then booked and sealed in the run's ledger before it leaves.
    """

    def __init__(self, offer: Offer, *, site: int, budget: Budget, runs: Path) -> None:
        self.offer, self.id = offer, offer.proposal.run
        self.name = f"{offer.name!r:.80} ({self.id[:8]})"
        self._price, self._budget, self._site = offer.price, budget, site
        self.folder, self._tallies = runs / self.id, runs.with_name(TALLIES)
        self._journal: Journal | None = None
        self._charged = False
        if (self.folder / LEDGER).exists():
            offer.proposal.check_same(self.folder / FILE_NAME)
            self._journal = self._open_journal()
        try:
            if self._price.events:  # early, so that no other site spends on a run that this leaves
                self._charge(dry_run=True)
            self._answer = offer.open(self)
            # One that is paid for goes on, even if the policy has since come to want approval.
            self.is_approved = bool(self._journal and budget.paid(self._journal.run_id))
        except BaseException:
            self.close()
            raise

    def answer(self, question: SiteQuestion) -> tuple[SiteAnswer, LogEntry]:
        """After any exception, this object must be closed and made again from the disk."""
        if self._journal and (sealed := sealed_answer(self._journal, question)):
            answer, what = sealed
            return answer, LogEntry.now("sent again", what, run=self.id, data=answer.content)
        answered = self._answer(question)
        answer, entries = answered.answer, answered.entries
        if answered.crash:
            self.begin().append(entries)
            raise SiteFailedError(answered.crash)
        if not answer.failure or entries.releases or entries.states:
            seal(self.begin(), question, answered)
        if entries.releases and not answer.failure:
            logger.info("Run %s: released %s.", self.name, answered.what)
        return answer, LogEntry.now("sent", answered.what, run=self.id, data=answer.content)

    def history(self) -> Entries:
        return self._journal.history([self._site]) if self._journal else Entries()

    def pay(self) -> Journal:
        journal = self.begin()
        if not self._charged:
            self._charge()
            journal.note_charge(self._budget)
            self._charged = True
        return journal

    def secrets(self, question: SiteQuestion) -> bytes | None:
        return sealed_secrets(self._journal, question) if self._journal else None

    def close(self) -> None:
        if self._journal:
            self._journal.shrink()
            self._journal.close()
        self._journal = None

    def begin(self) -> Journal:
        if self._journal is None:
            # Its ledger holds the masking's secrets, which are kept as closely as a key.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            sync_folder(self.folder.parent)
            sync_folder(self.folder.parent.parent)
            write_atomically(self.folder / FILE_NAME, self.offer.proposal.text.encode())
            self._journal = self._open_journal()
        return self._journal

    def _open_journal(self) -> Journal:
        try:
            self._tallies.mkdir(exist_ok=True)
            return Journal(self.folder / LEDGER, plan=self.offer.binding, tallies=self._tallies)
        except InputError as error:
            logger.warning("%s", error)
            raise ProtocolError(
                "The site began a run with this id under another plan, federation or table, or its "
                f"ledger of that run has lost releases. {IF_TABLE_CHANGED}"
            ) from None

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

    def _past_the_cap(self) -> ProtocolError:
        left, price = self._budget.remaining, self._price
        return ProtocolError(
            f"The run costs epsilon {price.epsilon:.4g} and delta {price.delta:.3g}, past the "
            f"site's cap: it has epsilon {left.epsilon:.4g} and delta {left.delta:.3g} left."
        )
