"""A site as a function from an envelope to an envelope."""

import logging
from dataclasses import replace
from functools import partial

from pydantic import ValidationError

from fedsim.deploy.envelopes import MAX_PROPOSAL, MAX_REASON, Reply, SiteRequest, open_request, pack
from fedsim.deploy.files import read_json
from fedsim.deploy.keys import public_text
from fedsim.deploy.proposal import FILE_NAME, Proposal, digest_of
from fedsim.deploy.site.consent import Consent
from fedsim.deploy.site.data import SiteData
from fedsim.deploy.site.folder import SiteFolder
from fedsim.deploy.site.run import SiteRun
from fedsim.dp.sgd.devices import find_device
from fedsim.engines.flower_internals import adopt_run
from fedsim.errors import InputError, ProtocolError
from fedsim.secagg import Identity
from fedsim.settings import load_object

logger = logging.getLogger(__name__)

FAILED = "The site failed. Its own log has the reason."


class Site:
    """Reads its settings, rows and approved code once, here. It serves one run at a time."""

    def __init__(self, folder: SiteFolder) -> None:
        settings, policy, federation = folder.settings, folder.settings.policy, folder.federation()
        site, key = folder.place_in(federation), folder.signing_key()
        if public_text(key) != federation.sites[site].signing_key:
            raise InputError(f"The signing key in {folder.path} is not the one on its card.")
        for path in (*policy.code, *(each for each in policy.computations if ":" in each)):
            load_object(path)
        find_device(settings.device)
        self._budget, self._runs = folder.budget(), folder.runs
        self._identity = Identity(key, federation.roster)
        self._read = partial(SiteData.read, folder.table, federation, site=site, policy=policy)
        self._key = key.private_bytes_raw()
        self._site_data = self._read(key=self._key)
        self._consent = Consent(
            federation=federation,
            site=site,
            counts=self._site_data.counts,
            policy=policy,
            weights={digest_of(folder.path / each): folder.path / each for each in policy.weights},
            device=settings.device,
        )
        self._run: tuple[str, SiteRun] | None = None
        # Two vectors of weights, the proposal, and the encoder and shares.
        self.largest_request = 8 * policy.max_weights + 4 * MAX_PROPOSAL
        adopt_run()

    def handle(self, envelope: bytes) -> bytes:
        """Never raises. Only a ProtocolError's text leaves, and none is made from the rows."""
        try:
            if len(envelope) > self.largest_request:
                raise ProtocolError("The request is larger than the site's policy allows.")
            consent = self._consent
            request = open_request(envelope, federation=consent.federation, site=consent.site)
            reply = self._reply(request)
        except ProtocolError as error:
            logger.warning("Refused a request: %r", str(error))
            reply = Reply(refusal=str(error)[:MAX_REASON])
        except Exception:
            logger.exception("Failed to answer a request.")
            self.close()
            reply = Reply(refusal=FAILED)
        return pack(reply)

    def close(self) -> None:
        """Forgets the current run's secrets. Its ledger is on disk."""
        if self._run:
            self._run[1].close()
        self._run = None

    def _reply(self, request: SiteRequest) -> Reply:
        if not request.proposal:
            return Reply(counts=self._site_data.counts)
        if self._run is None or self._run[0] != request.proposal:
            run = self._start(request.proposal)
            self.close()
            self._run = request.proposal, run
        return Reply(answers=tuple(map(self._run[1].answer, request.questions)))

    def _start(self, text: str) -> SiteRun:
        try:
            proposal = Proposal.model_validate_json(text)
        except ValidationError:
            raise ProtocolError("The proposal is malformed, or from another version.") from None
        site_data = self._site_data
        if proposal.format == 1 and (agreed := self._runs / proposal.run / FILE_NAME).exists():
            # That reading has other counts, which only the run that already knows them may test.
            if read_json(Proposal, agreed) != proposal:
                raise ProtocolError("The site began a run with this id under another plan.")
            site_data = self._read(key=None)
        return SiteRun(
            proposal,
            consent=replace(self._consent, counts=site_data.counts),
            site_data=site_data,
            identity=self._identity,
            key=self._key,
            budget=self._budget,
            runs=self._runs,
        )
