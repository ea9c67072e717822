"""A site as a function from an envelope to an envelope."""

import logging
from importlib.metadata import version
from pathlib import Path

from fedsim.deploy.envelopes import (
    MAX_PROPOSAL,
    MAX_REASON,
    Reply,
    SiteRequest,
    SiteStatus,
    open_request,
)
from fedsim.deploy.federation import Federation
from fedsim.deploy.keys import public_text
from fedsim.deploy.packing import pack
from fedsim.deploy.proposal import FILE_NAME, run_of
from fedsim.deploy.site.approvals import CODE_LENGTH, Approvals, digest_of_plan
from fedsim.deploy.site.folder import SiteFolder
from fedsim.deploy.site.log import LogEntry
from fedsim.deploy.site.offer import Premises, Service, reading_rows
from fedsim.deploy.site.party import PartyService
from fedsim.deploy.site.planned import PlannedService
from fedsim.deploy.site.run import SiteRun
from fedsim.deploy.site.wording import as_lines
from fedsim.deploy.terms import PartyAgreement
from fedsim.errors import FedsimError, InputError, ProtocolError
from fedsim.settings import load_object

logger = logging.getLogger(__name__)

FAILED = "The site failed. Its own log has the reason."


def open_service(folder: SiteFolder, federation: Federation) -> Service:
    """Reads the site's table. Raises InputError if that, or its policy, does not fit the terms."""
    settings, site, key = folder.settings, folder.place_in(federation), folder.signing_key()
    policy = settings.policy
    if public_text(key) != federation.sites[site].signing_key:
        raise InputError(f"The signing key in {folder.path} is not the one on its card.")
    for path in (*policy.code, *(each for each in policy.computations if ":" in each)):
        load_object(path)
    premises = Premises(
        federation=federation,
        site=site,
        table=folder.table,
        policy=policy,
        key=key,
        budget=folder.budget(),
        weights=tuple(folder.path / each for each in policy.weights),
        device=settings.device,
    )
    if isinstance(federation.terms, PartyAgreement):
        return PartyService(premises, federation.terms.kind)
    return PlannedService(premises, folder.runs)


class Site:
    """Reads its settings and approved code once, here. It serves one run at a time."""

    def __init__(self, folder: SiteFolder) -> None:
        self._folder, self._policy = folder, folder.settings.policy
        self._federation = folder.federation()
        self._site, self._budget = folder.place_in(self._federation), folder.budget()
        self._read_table()
        self._log = folder.log()
        self._log.hold()
        self._approvals = Approvals(self._log)
        self._run: tuple[str, SiteRun] | None = None
        self._last_notice = b""
        # Two vectors of weights, the proposal, and the encoder and shares.
        self.largest_request = 8 * self._policy.max_weights + 4 * MAX_PROPOSAL

    def handle(self, envelope: bytes) -> bytes:
        """Never raises. Only a ProtocolError's text leaves, and none is made from the rows.

        The reply is in the log before it is returned. If it cannot be, there is none.
        """
        entries, request = list[LogEntry](), SiteRequest()
        try:
            if len(envelope) > self.largest_request:
                raise ProtocolError("The request is larger than the site's policy allows.")
            request = open_request(envelope, federation=self._federation, site=self._site)
            reply = self._reply(request, entries)
        except ProtocolError as error:
            logger.warning("Refused a request: %r", str(error))
            reply = Reply(refusal=str(error)[:MAX_REASON])
        except Exception:
            logger.exception("Failed to answer a request.")
            self._close_run()
            reply = Reply(refusal=FAILED)
        data = pack(reply)
        if not reply.answers:
            if reply.waiting and data == self._last_notice:  # it is asked every few seconds
                return data
            entries = [
                LogEntry.now("sent", _in_words(reply), run=run_of(request.proposal), data=data)
            ]
        try:
            self._log.add(entries)
        except FedsimError as error:
            logger.error("Nothing leaves until the log can be written. %s", error)
            return b""
        self._last_notice = data if reply.waiting else b""
        return data

    def close(self) -> None:
        self._close_run()
        self._log.close()

    def _close_run(self) -> None:
        if self._run:
            self._run[1].close()
        self._run = None

    def _reply(self, request: SiteRequest, entries: list[LogEntry]) -> Reply:
        if request.status:
            return Reply(status=self._status())
        if not request.proposal:
            self._take_up_new_rows()
            return Reply(counts=self.service.counts)
        if self._run is None or self._run[0] != request.proposal:
            run = self._start_or_resume(request.proposal)
            self._close_run()
            self._run = request.proposal, run
        run = self._run[1]
        if self._policy.approval and not run.is_approved:
            plan = digest_of_plan(run.offer, self._federation.fingerprint)
            facts = {"Run": run.offer.name, **run.offer.words, "Price": run.offer.price}
            beginning = bool(request.questions)
            if not self._approvals.admits(
                plan, run=run.id, words=as_lines(facts), beginning=beginning
            ):
                if not self._last_notice:
                    logger.info("Run %s waits for `fedsim site approve`.", run.name)
                return Reply(waiting=plan[:CODE_LENGTH])
            run.is_approved = beginning
        try:
            answered = [run.answer(question) for question in request.questions]
        except BaseException:
            self._close_run()  # its memory may be ahead of its ledger
            raise
        entries += [entry for _, entry in answered]
        return Reply(answers=tuple(answer for answer, _ in answered))

    def _start_or_resume(self, proposal: str) -> SiteRun:
        try:
            return self._start(proposal)
        except ProtocolError:
            # The file that a run began with may have been put back.
            is_begun = (self._folder.runs / run_of(proposal) / FILE_NAME).exists()
            if not (is_begun and self._take_up_new_rows()):
                raise
        return self._start(proposal)

    def _start(self, proposal: str) -> SiteRun:
        try:
            offer = self.service.offer(proposal)
        except InputError as error:
            raise ProtocolError(str(error)) from None
        run = SiteRun(offer, site=self._site, budget=self._budget, runs=self._folder.runs)
        logger.info("Run %s is within the policy, at %s.", run.name, offer.price)
        return run

    def _status(self) -> SiteStatus:
        left = self._budget.remaining
        return SiteStatus(
            version=version("fedsim-dp"),
            epsilon_left=float(left.epsilon),
            delta_left=float(left.delta),
            waiting=len(self._approvals.waiting()),
        )

    def _read_table(self) -> None:
        stamp = _stamp_of(self._folder.table)
        service = open_service(self._folder, self._federation)
        if stamp != _stamp_of(self._folder.table):
            raise InputError(f"{self._folder.table} changed while it was read. Try again.")
        self.service, self._stamp = service, stamp

    def _take_up_new_rows(self) -> bool:
        """Whether there were any. A run that is under way never asks, and so keeps its rows."""
        if self._stamp == _stamp_of(self._folder.table):
            return False
        with reading_rows():
            self._read_table()
        self._close_run()
        logger.info("The table has changed, and new runs use it as it is now.")
        return True


def _stamp_of(table: Path | None) -> tuple[int, ...]:
    if table is None or not table.exists():
        return ()
    found = table.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns


def _in_words(reply: Reply) -> str:
    if reply.refusal:
        return f"a refusal: {reply.refusal}"
    if reply.waiting:
        return f"that the run waits for approval, as {reply.waiting}"
    if reply.counts:
        return "its counts: {:,} to train on, and {:,} held out".format(*reply.counts)
    if status := reply.status:
        return (
            f"its status: fedsim {status.version}, epsilon {status.epsilon_left:.4g} and delta "
            f"{status.delta_left:.3g} left, {status.waiting} runs waiting"
        )
    return "its consent"
