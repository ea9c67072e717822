"""A run that is not sums goes through the same approval, charge, seals and log."""

import os

import pytest

from fedsim.clients.ledger import Ledger
from fedsim.deploy.coordinator.folder import CoordinatorFolder
from fedsim.deploy.coordinator.parties import open_parties
from fedsim.deploy.proposal import PartyProposal
from fedsim.deploy.site import party
from fedsim.deploy.site.approvals import Approvals
from fedsim.deploy.site.folder import SiteFolder
from fedsim.deploy.site.review import review
from fedsim.deploy.terms import PartyAgreement
from fedsim.dp import accounting
from fedsim.dp.events import Gaussian
from fedsim.dp.guarantees import Guarantee
from fedsim.errors import InputError, ProtocolError, TrainingError
from fedsim.workflows.deployment_rehearsal import Cast

PROPOSAL = PartyProposal(run="a" * 32, name="echoes", settings={"noise": 4.0})


class Echo:
    def __init__(self, premises):
        self.site, self.text = premises.site, premises.table.read_bytes()

    def facts(self):
        return {"Holds": self.text.decode()}

    def contents(self, purpose):
        return f"an echo of {purpose}"

    def quote(self, proposal):
        events = (Gaussian(noise_multiplier=proposal.settings["noise"], neighbours="blank"),)
        epsilon = accounting.epsilon(events, delta=1e-5, neighbours="blank")
        price = Guarantee(epsilon=epsilon, delta=1e-5, neighbours="blank", events=events)
        return price, {"What it does": "echoes"}

    def open(self, proposal, folder, history):
        ledger = Ledger(history)

        def answer(question):
            if question.content == b"crash":
                raise ValueError(self.text)
            if question.purpose == "train.fit":
                ledger.book(self.site, question.purpose, question.number, ())
            return self.text + os.urandom(8), ledger.drain()

        return answer


@pytest.fixture
def local(tmp_path, monkeypatch, in_process):
    monkeypatch.setitem(party.PARTIES, "vertical", Echo)
    (table := tmp_path / "table").write_text("secret")
    policy = {"computations": ["vertical"], "approval": True, "max_run_epsilon": 2}
    site = SiteFolder.create(tmp_path / "bank", name="bank", table=table, epsilon=3, policy=policy)
    terms = PartyAgreement(kind="vertical", settings={"key": "id"})
    folder = CoordinatorFolder.create(
        tmp_path / "holder", terms, [site.card], address="localhost:1"
    )
    assert "Holds: secret" in review(site, folder.federation)
    site.join(folder.federation)
    return in_process(Cast(None, folder, (site,)), tmp_path)


def opened(local, proposal=PROPOSAL):
    return open_parties(local.cast.coordinator, proposal, transport=local, patience=0)


def test_a_party_is_approved_charged_once_and_repeats_its_bytes(local):
    with pytest.raises(InputError, match="waits for `fedsim site approve` at bank"), opened(local):
        pass
    approvals = Approvals(local.cast.sites[0].log())
    approvals.decide(approvals.find(None), approve=True)
    with opened(local) as parties:
        assert parties.exchange("query.join", 0, {0: b"hello"})[0].startswith(b"secret")
        assert local.spent(0) == 0
        first = parties.exchange("train.fit", 1, {0: b"fit"})
        local.restart(0)
        assert parties.exchange("train.fit", 1, {0: b"fit"}) == first
        with pytest.raises(ProtocolError, match=r"bank: .*never answers again"):
            parties.exchange("train.fit", 1, {0: b"otherwise"})
        with pytest.raises(ProtocolError, match="Its own log has the reason"):
            parties.exchange("query.join", 2, {0: b"crash"})
    local.cast.sites[0].table.write_text("grown")
    with opened(local) as parties:
        assert parties.exchange("train.fit", 3, {0: b"fit"})[0].startswith(b"grown")
        local.kill(0)
        with pytest.raises(TrainingError, match="Missing: bank"):
            parties.exchange("train.fit", 4, {0: b"fit"})
    assert len(local.cast.sites[0].budget().entries()) == 1 and 0.9 < local.spent(0) < 1


def test_a_party_that_cannot_pay_remembers_nothing_of_its_answer(local):
    site = local.cast.sites[0]
    with open_parties(local.cast.coordinator, PROPOSAL, transport=local, dry_run=True) as parties:
        approvals = Approvals(site.log())
        approvals.decide(approvals.find(None), approve=True)
        parties.exchange("query.join", 0, {0: b"hello"})
        site.budget().reserve("something else", epsilon=2.5)
        for _ in range(2):
            with pytest.raises(ProtocolError, match="past the site's cap"):
                parties.exchange("train.fit", 1, {0: b"fit"})
    assert local.released(0) == {}


def test_a_partys_price_is_held_to_the_policy(local):
    dear = PartyProposal(run="b" * 32, name="dear", settings={"noise": 1.0})
    with pytest.raises(ProtocolError, match="max_run_epsilon"), opened(local, dear):
        pass
