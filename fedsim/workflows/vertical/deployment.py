"""A vertical study across machines. The label holder coordinates; each other party is a site."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pandas as pd

from fedsim.clients.journal import Journal
from fedsim.data.reading.names import match_column
from fedsim.data.reading.tables import Source
from fedsim.deploy.coordinator.folder import CoordinatorFolder
from fedsim.deploy.coordinator.parties import open_parties
from fedsim.deploy.coordinator.sites import PATIENCE, MessageTransport
from fedsim.deploy.files import read_json
from fedsim.deploy.proposal import FILE_NAME, PartyProposal
from fedsim.deploy.terms import PartyAgreement
from fedsim.dp.budget.budget import Budget, Reservation, open_spendable
from fedsim.durable import write_atomically
from fedsim.errors import InputError
from fedsim.federation.folder import LEDGER, check_folder, claim_folder
from fedsim.vertical.checks import check_deployable
from fedsim.vertical.deployed import VerticalRequest, VerticalTerms
from fedsim.vertical.holder import HolderPart
from fedsim.vertical.leading import Leader, lead_prediction
from fedsim.vertical.lenders import Wishes
from fedsim.vertical.line import PartyLine
from fedsim.vertical.mechanisms import PartyTerms
from fedsim.vertical.parts import Party
from fedsim.vertical.result import RESULT, VerticalResult, load_stored
from fedsim.vertical.sealing import Exchange, PartyBox, SealedGrid
from fedsim.vertical.study import SECTION, StudyFile, load_study
from fedsim.vertical.tables import Reading, party_file, party_of, read_keyed, read_party


def deploy_vertical(
    federation: str | Path,
    study: str | Path | Mapping[str, object] | StudyFile,
    *,
    out: str | Path | None = None,
    resume: bool = False,
    patience: float = PATIENCE,
    transport: MessageTransport | None = None,
) -> VerticalResult:
    """Trains with the parties of a federation, whose SuperLink must be running.

    It reads the label holder's table alone. Each other party keeps its own part and ledger.

    Args:
        federation: The folder that `fedsim deploy init` made.
        study: A TOML file with a `[vertical]` table, or a mapping of that table's keys.
        out: The run's folder. By default a new one under runs/.
        resume: Whether to carry on the run in `out`, or else the latest one.
        patience: How many seconds to wait for a party.
        transport: Carries the messages in place of Flower.

    Returns:
        As `train_vertical` does.

    Example:
        >>> from fedsim.workflows.vertical import deploy_vertical
        >>> deploy_vertical("federation", "study.toml", out="run").metrics  # doctest: +SKIP
    """
    coordinator, where = CoordinatorFolder(Path(federation)), Path(out) if out else None
    training = DeployedTraining(coordinator, load_study(study), out=where, resume=resume)
    return training.run(patience=patience, transport=transport)


def predict_deployed(
    federation: str | Path,
    run: str | Path,
    table: Source,
    *,
    afresh: bool = False,
    skip_spent: bool = False,
    budget: Budget | Reservation | None = None,
    reading: Reading | None = None,
    patience: float = PATIENCE,
    transport: MessageTransport | None = None,
) -> pd.DataFrame:
    """Predicts for the people in `table`. Each other party scores those in its present table.

    Args:
        federation, patience, transport: As for `deploy_vertical`.
        run: The folder that `deploy_vertical` wrote.
        table: The label holder's file or DataFrame.
        afresh, skip_spent, budget, reading: As for `predict_vertical`.

    Returns:
        As `predict_vertical` does.

    Example:
        >>> from fedsim.workflows.vertical import predict_deployed
        >>> predict_deployed("federation", "run", "applicants.csv")  # doctest: +SKIP
    """
    coordinator, folder = CoordinatorFolder(Path(federation)), Path(run)
    result, agreed = VerticalResult.load(folder), VerticalTerms.of(coordinator.federation)
    if not result.deployed:
        raise InputError(f"{run} was not deployed. Use `fedsim vertical predict`.")
    if result.names != [agreed.label_holder, *coordinator.federation.names]:
        raise InputError(f"{run} was trained by other parties than those of {federation}.")
    own = load_stored(HolderPart, result.part_path(result.home))
    file = party_file(result.label_holder, table, reading)
    holder = read_party(file, result.key, own.encoder.layout)
    proposal = read_json(PartyProposal, folder / FILE_NAME)
    with (
        claim_folder(folder, name=SECTION, resume=True),
        open_parties(coordinator, proposal, patience=patience, transport=transport) as parties,
        _sealed_line(coordinator, parties.exchange, folder, None, holder, result.terms) as line,
    ):
        return lead_prediction(line, result, own, holder, Wishes(afresh, skip_spent), budget)


def agreement_of(study: StudyFile, sites: Sequence[str]) -> PartyAgreement:
    """What `fedsim deploy init` fixes for these sites. It reads no table."""
    return PartyAgreement(kind="vertical", settings=_terms_of(study, sites).model_dump(mode="json"))


def _terms_of(study: StudyFile, sites: Sequence[str]) -> VerticalTerms:
    others = [name for name in study.tables if name not in sites]
    if len(others) != 1 or study.label_holder not in (None, others[0]):
        raise InputError(
            "The label holder is the coordinator, and has no card. So vertical.tables must name "
            f"its table, and beside it only those of the sites: {', '.join(sites)}."
        )
    reading = {name: study.file(name).reading for name in sites}
    if strangers := study.party_reading.keys() - {*sites, *others}:
        raise InputError(f"vertical.party_reading names {min(strangers)!r}, which is no party.")
    agreed = {"key": study.key, "ignore": study.ignore, "columns": study.columns}
    terms = VerticalTerms.model_validate({**agreed, "label_holder": others[0], "reading": reading})
    return VerticalTerms.model_validate_json(terms.model_dump_json())  # as a site will read them


class DeployedTraining:
    """A study that has passed every check that the label holder can make alone."""

    def __init__(
        self, coordinator: CoordinatorFolder, study: StudyFile, *, out: Path | None, resume: bool
    ) -> None:
        sites, agreed = coordinator.federation.names, VerticalTerms.of(coordinator.federation)
        wanted, name = _terms_of(study, sites), agreed.label_holder
        _check_agreed(wanted, agreed, ("label_holder", "key", "reading"))
        check_deployable(study.whole)
        read = read_keyed(study.file(name), study.key, columns=study.columns)
        # The label holder may declare its own columns anew. The sites keep what they agreed to.
        declared = wanted.columns.keys() | agreed.columns.keys()
        changed = [c for c in declared if wanted.columns.get(c) != agreed.columns.get(c)]
        if not all(match_column(column, read.raw.names) for column in changed):
            _check_agreed(wanted, agreed, ("columns",))
        ignore = tuple(dict.fromkeys(agreed.ignore + study.ignore))
        study = study.model_copy(update={"ignore": ignore})
        self._holder = party_of(name, read, study.data, is_holder=True)
        budget = open_spendable(study.budget)
        self._leader = Leader(name, self._holder, study, parties=len(sites) + 1, budget=budget)
        self._begun = check_folder(out, name=SECTION, resume=resume)
        if not self._begun:
            self._leader.charge(dry_run=True)
        self._coordinator, self._out, self._resume = coordinator, out, resume
        self._plan = study.model_dump_json(exclude={"tables", "budget"})
        self.terms, target = self._leader.terms, self._holder.pool.layout.target
        asked = VerticalRequest(target=target, ignore=ignore, terms=self.terms)
        self._proposal = PartyProposal(
            run=uuid.uuid4().hex, name=SECTION, settings=asked.model_dump(mode="json")
        )
        if self._begun and (self._begun / FILE_NAME).exists():
            self._proposal = read_json(PartyProposal, self._begun / FILE_NAME)

    def propose(self, *, patience: float, transport: MessageTransport | None = None) -> None:
        """Returns if every party would take part. Nothing is joined or spent."""
        with open_parties(
            self._coordinator, self._proposal, patience=patience, transport=transport, dry_run=True
        ):
            pass

    def run(self, *, patience: float, transport: MessageTransport | None = None) -> VerticalResult:
        coordinator, proposal = self._coordinator, self._proposal
        if self._begun:
            Journal(self._begun / LEDGER, plan=self._plan).close()  # refuses other settings
            if (self._begun / RESULT).exists():
                return VerticalResult.load(self._begun)
        with ExitStack() as stack:
            parties = stack.enter_context(
                open_parties(coordinator, proposal, patience=patience, transport=transport)
            )
            folder = stack.enter_context(claim_folder(self._out, name=SECTION, resume=self._resume))
            line = stack.enter_context(
                _sealed_line(
                    coordinator, parties.exchange, folder, self._plan, self._holder, self.terms
                )
            )
            write_atomically(folder / FILE_NAME, proposal.text.encode())
            result, own = self._leader.train(line, folder)
            result = result.model_copy(update={"deployed": True})
            result.save({result.home: own})
        return result


def _check_agreed(wanted: VerticalTerms, agreed: VerticalTerms, keys: Sequence[str]) -> None:
    for key in keys:
        if getattr(wanted, key) != getattr(agreed, key):
            raise InputError(
                f"vertical.{key} is not as when the sites joined, which federation.json shows. "
                "Restore it, or prepare a new federation."
            )


@contextmanager
def _sealed_line(
    coordinator: CoordinatorFolder,
    exchange: Exchange,
    folder: Path,
    plan: str | None,
    holder: Party,
    terms: PartyTerms,
) -> Iterator[PartyLine]:
    federation = coordinator.federation
    names = (VerticalTerms.of(federation).label_holder, *federation.names)
    boxes = [PartyBox(coordinator.signing_key, key) for key in federation.roster.values()]
    # A release that is asked for again after a crash is not booked twice.
    with closing(Journal(folder / LEDGER, plan=plan, replays=True)) as journal:
        grid = SealedGrid(exchange, boxes, journal, terms)
        yield PartyLine(grid, journal, names, holder.keys, "private")
