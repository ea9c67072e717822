"""Runs that are not sums: the site answers opaque bytes with bytes, as a party to a protocol."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Protocol

from fedsim.clients.ledger import Entries
from fedsim.deploy.envelopes import SiteAnswer, SiteQuestion
from fedsim.deploy.proposal import PartyProposal
from fedsim.deploy.site.offer import Answered, Answerer, Books, Offer, Premises
from fedsim.dp.guarantees import Guarantee
from fedsim.settings import load_object

# By their import paths, since they are built on this package.
PARTIES = {"vertical": "fedsim.vertical.deployed:DeployedLender"}


class ProtocolParty(Protocol):
    """It is made from the site's `Premises`, and made again whenever the table has changed."""

    def facts(self) -> Mapping[str, object]:
        """What the operator is shown before joining."""

    def quote(self, proposal: PartyProposal) -> tuple[Guarantee, Mapping[str, object]]:
        """The run's whole price, and what it does in plain words. Raises InputError to refuse."""

    def contents(self, purpose: str) -> str:
        """What its answer to such a question holds, in plain words for the log."""

    def open(
        self, proposal: PartyProposal, folder: Path, history: Entries
    ) -> Callable[[SiteQuestion], tuple[bytes, Entries]]:
        """Gives each answer with the entries that book it. The first release is charged in full.

        Of its errors, only a ProtocolError's text leaves.
        """


class PartyService:
    counts = None

    def __init__(self, premises: Premises, kind: str) -> None:
        premises.policy.check_kind(kind)
        self._premises, self._kind = premises, kind
        self._party: ProtocolParty = load_object(PARTIES[kind])(premises)

    def facts(self) -> Mapping[str, object]:
        return self._party.facts()

    def offer(self, proposal: str) -> Offer:
        proposed = PartyProposal.read(proposal)
        price, words = self._party.quote(proposed)
        self._premises.policy.check_price(price)
        return Offer(
            proposal=proposed,
            name=proposed.name,
            price=price,
            binding=self._premises.federation.fingerprint,
            substance=proposed.settings,
            words=words,
            open=partial(self._open, proposed),
        )

    def _open(self, proposal: PartyProposal, books: Books) -> Answerer:
        opened = cache(lambda: self._party.open(proposal, books.folder, books.history()))

        def answer(question: SiteQuestion) -> Answered:
            books.begin()
            content, entries = opened()(question)
            if entries.releases:
                books.pay()
            what = self._party.contents(question.purpose)
            return Answered(SiteAnswer(content=content), what, entries)

        return answer
