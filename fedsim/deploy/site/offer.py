"""What a kind of run gives a site's process: a price, plain words, and answers.

The process does the rest alike for every kind: approval, the charge, sealing, and the log.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedsim.clients.journal import Journal
from fedsim.clients.ledger import Entries
from fedsim.deploy.envelopes import SiteAnswer, SiteQuestion
from fedsim.deploy.federation import Federation
from fedsim.deploy.proposal import PartyProposal, Proposal
from fedsim.deploy.site.policy import Policy
from fedsim.dp.budget import Budget
from fedsim.dp.guarantees import Guarantee
from fedsim.errors import InputError, ProtocolError

logger = logging.getLogger(__name__)

IF_TABLE_CHANGED = (
    "If the table has changed, start a new run. To finish this one instead, the site's operator "
    "must put back the file that it began with."
)


@dataclass(frozen=True, kw_only=True)
class Premises:
    """What a site has of its own. `site` is its number, and `weights` the policy's files."""

    federation: Federation
    site: int
    table: Path | None
    policy: Policy
    key: Ed25519PrivateKey
    budget: Budget
    weights: tuple[Path, ...] = ()
    device: str = "cpu"


class Answered(NamedTuple):
    """An answer, `what` it holds in plain words, and the `entries` that pay for it.

    It `opens` a sum if it starts an attempt at it, and `gives` if it is that sum's data. `secrets`
    are those of its masking from now on. A `crash` is for the site's own log, and nothing leaves.
    """

    answer: SiteAnswer
    what: str
    entries: Entries
    opens: bool = True
    gives: bool = True
    secrets: bytes = b""
    crash: str = ""


Answerer = Callable[[SiteQuestion], Answered]


class Books(Protocol):
    """A run's records at the site."""

    folder: Path

    def history(self) -> Entries: ...

    def begin(self) -> Journal:
        """The run's ledger, which is made with its folder if need be."""

    def pay(self) -> Journal:
        """As `begin`, and it charges the whole price, once."""

    def secrets(self, question: SiteQuestion) -> bytes | None:
        """As the last answer in this question's sum left them."""


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A run that the policy allows. Its ledger is bound to `binding`.

    `substance` is all of it that an approval covers, beside the price, and `words` say it.
    """

    proposal: Proposal | PartyProposal
    name: str
    price: Guarantee
    binding: str
    substance: object
    words: Mapping[str, object]
    open: Callable[[Books], Answerer]


class Service(Protocol):
    """One kind of run at a site. It reads the table as it is made."""

    @property
    def counts(self) -> tuple[int, int] | None:
        """The units to train on and held out, if the federation makes them public."""

    def facts(self) -> Mapping[str, object]:
        """What the operator is shown before joining."""

    def offer(self, proposal: str) -> Offer:
        """Raises InputError to refuse. Its text leaves the site, so no row may decide it."""


@contextmanager
def reading_rows() -> Iterator[None]:
    """For use while a request is served: a reader's error may quote cells, and must not leave."""
    try:
        yield
    except InputError as error:
        logger.error("%s", error)
        raise ProtocolError(
            "The site's table has changed, and cannot be read. `fedsim site doctor` says why."
        ) from None
