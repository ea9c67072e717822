"""The coordinator's side of a run that is not sums: opaque bytes to named sites, and back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from fedsim.deploy.coordinator.folder import CoordinatorFolder
from fedsim.deploy.coordinator.sites import PATIENCE, MessageTransport, RemoteSites
from fedsim.deploy.envelopes import SiteQuestion, SiteRequest
from fedsim.deploy.packing import plain
from fedsim.deploy.proposal import PartyProposal
from fedsim.errors import ProtocolError


class RemoteParties:
    def __init__(self, sites: RemoteSites, proposal: PartyProposal) -> None:
        self._sites, self._proposal, self.names = sites, proposal, sites.federation.names

    def exchange(
        self, purpose: str, number: int, requests: Mapping[int, bytes], *, timeout: float = 3600
    ) -> dict[int, bytes]:
        """Every site's answer. Raises ProtocolError if one refuses, TrainingError if it is gone."""
        questions = {
            site: SiteQuestion(purpose=purpose, number=number, content=content)
            for site, content in requests.items()
        }
        asked = {
            site: SiteRequest(proposal=self._proposal.text, questions=(question,))
            for site, question in questions.items()
        }
        replies = self._sites.ask(asked, timeout=timeout, spare=0)
        answers = {site: reply.answer(0) for site, reply in replies.items()}
        for site, answer in answers.items():
            if answer.failure:
                raise ProtocolError(f"{self.names[site]}: {plain(answer.reason)}")
        if silent := asked.keys() - replies.keys():
            raise self._sites.missing(silent)
        return {site: answer.content for site, answer in answers.items()}


@contextmanager
def open_parties(
    coordinator: CoordinatorFolder,
    proposal: PartyProposal,
    *,
    patience: float = PATIENCE,
    transport: MessageTransport | None = None,
    dry_run: bool = False,
) -> Iterator[RemoteParties]:
    """Once every site agrees. A `dry_run` does not wait for their operators' approval."""
    with coordinator.sites(patience=patience, transport=transport) as sites:
        sites.greet()
        sites.propose(proposal.text, wait=not dry_run)
        yield RemoteParties(sites, proposal)
