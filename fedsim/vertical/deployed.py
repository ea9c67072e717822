"""A lending party at a site of its own. The label holder is the federation's coordinator."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from flwr.app import Message

from fedsim.clients.ledger import Entries
from fedsim.clients.messages import Failure
from fedsim.data.options import ReadingOptions
from fedsim.data.settings import DataSettings
from fedsim.deploy.envelopes import MAX_REASON, SiteAnswer, SiteQuestion, content_of
from fedsim.deploy.federation import Federation
from fedsim.deploy.flower.records import records_to_bytes
from fedsim.deploy.keys import verifying_key
from fedsim.deploy.packing import pack
from fedsim.deploy.proposal import PartyProposal
from fedsim.deploy.site.offer import Premises
from fedsim.deploy.site.site import FAILED
from fedsim.deploy.terms import PartyAgreement
from fedsim.dp.events import ApproximateDP, Neighbours
from fedsim.dp.guarantees import Guarantee
from fedsim.dp.schema import Column
from fedsim.durable import write_atomically
from fedsim.engines.flower_internals import adopt_run
from fedsim.errors import InputError
from fedsim.settings import Settings, parse
from fedsim.vertical import lenders as wire
from fedsim.vertical.checks import check_columns, check_deployable
from fedsim.vertical.lenders import PART, Lenders
from fedsim.vertical.mechanisms import PartyTerms
from fedsim.vertical.parts import Party, PartyModel
from fedsim.vertical.sealing import PartyBox
from fedsim.vertical.tables import PartyFile, party_of, read_keyed, read_party

logger = logging.getLogger(__name__)

PART_FILE = "part.json"
_CONTENTS = {
    wire.HEADER: "its table's header",
    wire.BLIND: "its keys, blinded",
    wire.JOIN: "that it has joined",
    wire.COUNT: "how many of the people asked about it holds",
    wire.FIT: "that it has fitted its part",
    wire.QUOTE: "whether any score would be new",
    wire.SCORE: "a randomised score for each of the people asked about whom it holds",
}


class VerticalTerms(Settings):
    """How each site reads its table: agreed once, since an error in reading is not paid for."""

    label_holder: str
    key: str
    ignore: tuple[str, ...]
    columns: dict[str, Column]
    reading: dict[str, ReadingOptions]

    @classmethod
    def of(cls, federation: Federation) -> "VerticalTerms":
        if not isinstance(federation.terms, PartyAgreement):
            raise InputError(
                "The federation's sites joined with the same columns. For a vertical study, "
                "prepare a new one with `fedsim deploy init`."
            )
        return parse(cls, federation.terms.settings, source="The federation")


class VerticalRequest(Settings):
    """What the label holder proposes. `terms` are those at each party."""

    target: str
    ignore: tuple[str, ...]
    terms: PartyTerms


class DeployedLender:
    """Reads and checks the site's table. An error in that is for the site's operator alone."""

    def __init__(self, premises: Premises) -> None:
        federation, policy = premises.federation, premises.policy
        self._premises, self._agreed = premises, VerticalTerms.of(federation)
        name, agreed = federation.names[premises.site], self._agreed
        if premises.table is None:
            raise InputError("A vertical study reads a table. Name it as `table` in site.toml.")
        self._file = PartyFile(name, premises.table, agreed.reading.get(name, ReadingOptions()))
        if policy.unit == "site" or policy.person_column not in (None, agreed.key):
            raise InputError(
                f"A vertical study protects each person, told apart by {agreed.key!r}, but the "
                "site's policy has another unit or person_column."
            )
        own = {"person_column": policy.person_column, "names": self._file.reading.names}
        policy.check_terms(DataSettings.model_validate(own))
        self._table = read_keyed(self._file, agreed.key, columns=agreed.columns)
        self._usual = self._party("label signal", ())
        check_columns(name, self._usual, is_holder=False)
        self._box = PartyBox(premises.key, verifying_key(federation.coordinator_key))

    def facts(self) -> Mapping[str, object]:
        holder = self._agreed.label_holder
        return {
            "Label holder": f"{holder}, which is the coordinator",
            "People by": self._agreed.key,
            "Columns": ", ".join(self._usual.pool.layout.columns),
            "Public counts": f"{len(self._usual.keys):,} people",
            "Outside the budget": f"{holder} learns this table's header, and whether it holds "
            "each person whom it asks about",
        }

    def quote(self, proposal: PartyProposal) -> tuple[Guarantee, Mapping[str, object]]:
        """The price is the cap, so that later predictions are paid for too."""
        asked = parse(VerticalRequest, proposal.settings, source="The proposal")
        terms, premises = asked.terms, self._premises
        check_deployable(terms)
        columns = self._party(asked.target, asked.ignore).pool.layout.columns
        # A blank row is one replacement, so the same cost is true for either.
        replaces = premises.budget.statement().neighbours == "replace"
        neighbours: Neighbours = "replace" if replaces else "blank"
        price = Guarantee(
            epsilon=terms.cap,
            delta=terms.delta,
            neighbours=neighbours,
            unit=premises.policy.unit,
            events=(ApproximateDP(epsilon=terms.cap, delta=terms.delta, neighbours=neighbours),),
        )
        return price, {
            "Does": f"Helps {self._agreed.label_holder} to predict {asked.target}, now and later",
            "Columns": ", ".join(columns),
            "Leaves": f"Blinded keys, and for shared people a score of {terms.score_levels} "
            f"levels, randomised at epsilon {terms.epsilon:g}. The model's part stays here",
            "Outside the budget": self.facts()["Outside the budget"],
        }

    def contents(self, purpose: str) -> str:
        """At most: a refusal is sealed like any answer, and noted in the process's own log."""
        return _CONTENTS.get(purpose, "a refusal")

    def open(
        self, proposal: PartyProposal, folder: Path, history: Entries
    ) -> Callable[[SiteQuestion], tuple[bytes, Entries]]:
        asked, site = VerticalRequest.model_validate(proposal.settings), self._premises.site
        party = self._party(asked.target, asked.ignore)
        for state in history.states:
            if state.number == PART:  # the table may have changed, and is read as the part was
                layout = PartyModel.model_validate_json(state.data).encoder.layout
                read = read_party(self._file, self._agreed.key, layout)
                party = replace(read, header=party.header)
        host = Lenders(parties={site: party}, parts={}, terms=asked.terms).host(history)
        adopt_run()

        def answer(question: SiteQuestion) -> tuple[bytes, Entries]:
            opened = question.model_copy(update={"content": self._box.open(question.content)})
            (reply,), entries = host.handle(
                [Message(content_of(opened), site, opened.purpose, group_id=str(opened.number))]
            )
            for state in entries.states:
                if state.number == PART:
                    write_atomically(folder / PART_FILE, state.data)
            return self._box.seal(pack(_answer_of(reply)), answering=question.content), entries

        return answer

    def _party(self, target: str, ignore: tuple[str, ...]) -> Party:
        agreed = self._agreed
        data = DataSettings(target=target, ignore=agreed.ignore + ignore, columns=agreed.columns)
        return party_of(self._file.name, self._table, data, is_holder=False)


def _answer_of(reply: Message) -> SiteAnswer:
    if not reply.has_error():
        return SiteAnswer(content=records_to_bytes(reply.content))
    code, reason = reply.error.code, str(reply.error.reason)
    logger.warning("No answer to %s: %r", reply.metadata.message_type, reason)
    return SiteAnswer(
        failure=int(code), reason=reason[:MAX_REASON] if code == Failure.REFUSED else FAILED
    )
