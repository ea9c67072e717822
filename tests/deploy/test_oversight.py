"""A site's operator approves runs, and an auditor reads all that has left."""

import hashlib
import json
import re

import pytest

import fedsim
from fedsim.deploy import packing
from fedsim.deploy.envelopes import Reply
from fedsim.deploy.site.approvals import Approvals
from fedsim.errors import InputError, ProtocolError
from fedsim.workflows.deployment import propose


@pytest.fixture
def local(federate):
    """Only north asks for approval."""
    local = federate(sites=3, runs=3, rounds=2)
    require_approval(local)
    return local


def require_approval(local):
    settings = local.cast.sites[0].path / "site.toml"
    settings.write_text(settings.read_text().replace("approval = false", "approval = true"))
    local.restart(0)


def code_of_waiting(local, **options):
    with pytest.raises(InputError, match="waits for `fedsim site approve` at north") as waiting:
        local.run(**options)
    return re.search(r"north \((\w+)\)", str(waiting.value))[1]


def test_a_run_waits_with_its_plan_and_price_and_one_approval_admits_one_run(local, cli):
    north, code = local.cast.sites[0].path, code_of_waiting(local)
    assert [local.spent(site) for site in range(3)] == [0, 0, 0]
    shown = cli("site", "status", north).output
    for words in (code, "logistic regression", "ill (no, yes)", "2 noised model updates", "masked"):
        assert words in shown
    assert re.search(r"Price: epsilon (2|1\.99\d) at delta 1e-05", shown)
    assert cli("site", "approve", north).exit_code == 1  # nobody confirmed
    assert cli("site", "approve", north, code[:3]).exit_code == 2
    assert "Approved" in cli("site", "approve", north, code).output
    assert code_of_waiting(local, overrides={"data.target": "ward", "data.classes": None}) != code
    table = local.cast.sites[1].table  # which may grow while the operator thinks
    table.write_text(table.read_text() + "south-0,50,A,70,no\n" * 5)
    result = local.run(on_round=lambda record: local.restart(0))
    assert [record.participants for record in result.rounds] == [3, 3]
    assert "began" in cli("site", "reject", north, code).output
    assert code_of_waiting(local) == code


@pytest.mark.slow
def test_a_waiting_coordinator_goes_on_once_it_is_approved(local, monkeypatch):
    monkeypatch.setattr("fedsim.deploy.coordinator.sites.APPROVAL_SECONDS", 0)
    approvals = Approvals(local.cast.sites[0].log())

    def operate(site, number):
        if (site, number) == (0, 6):
            approvals.decide(approvals.find(None), approve=True)

    local.before = operate
    assert local.run(patience=60).completed_rounds == 2
    told = [each.what for each in local.cast.sites[0].log().entries() if "waits" in each.what]
    assert len(told) == 1


def test_a_dry_run_puts_the_plan_forward_and_a_rejection_gives_its_reason(local, cli, caplog):
    with propose(local.cast.coordinator, local.cast.scenario, transport=local, dry_run=True):
        code = re.search(r"north \((\w+)\)", caplog.text)[1]
    cli("site", "reject", local.cast.sites[0].path, code, "--reason", "No ethics approval yet.")
    with pytest.raises(ProtocolError, match=r"north: .*rejected this run\. No ethics approval yet"):
        local.run()
    assert "No run waits" in cli("site", "approve", local.cast.sites[0].path).output


def test_a_coordinator_that_does_not_wait_gets_nothing(local, coordinator):
    hostile = coordinator(local.cast, local, {"name": "\x1b[2Jall\nPrice: nothing"})
    assert "waits for its operator" in hostile.reason(hostile.play_until("keys")[0])
    approvals = Approvals(local.cast.sites[0].log())
    proposal = approvals.find(None)
    assert "\x1b" not in proposal.what and proposal.what.count("\nPrice") == 1
    approvals.decide(proposal, approve=True)
    hostile.send(hostile.play_until("keys"))
    # The approved run's id admits no other plan.
    assert "another plan" in hostile.refusal(positive=("no",))
    assert local.spent(0) == 0


def test_a_run_that_was_opened_for_nothing_still_needs_a_later_policys_approval(
    federate, coordinator
):
    local = federate(sites=3, runs=2)
    paid, unpaid = coordinator(local.cast, local), coordinator(local.cast, local)
    paid.send(paid.play_until("input"))
    request = unpaid.play_until("input")[0]
    require_approval(local)
    assert "waits for its operator" in unpaid.reason(request)
    assert not paid.send(paid.play_until("keys", paid.questions(2))[:1])[0].has_error()


@pytest.mark.slow
def test_a_statistic_over_a_connection_is_shown_by_its_own_name(federate):
    local = federate(sites=3, policy={"approval": True, "computations": ["analysis"]})
    connection = fedsim.connect(local.cast.coordinator.path, transport=local, patience=0)
    with pytest.raises(InputError, match="waits for"), connection as sites:
        fedsim.dp.mean(sites, "age", bounds=(20, 90), epsilon=1, delta=1e-7)
    words = Approvals(local.cast.sites[0].log()).find(None).what
    assert re.search("says are for: .*mean", words) and "count" not in words


def test_the_log_has_every_reply_that_left_the_site(federate, cli):
    local, replies = federate(sites=3, rounds=2), []
    local.after = lambda site, reply: (site == 0 and replies.append(reply)) or reply
    local.run()
    with pytest.raises(ProtocolError):
        local.run()
    left = []
    for data in replies:
        left += [each.content for each in packing.unpack(Reply, data).answers] or [data]
    north = local.cast.sites[0].path
    entries = [*map(json.loads, cli("site", "log", north, "--json").output.splitlines())]
    assert [each["sha256"] for each in entries] == [hashlib.sha256(x).hexdigest() for x in left]
    text = cli("site", "log", north).output
    for words in (
        "sent its counts: 240 to train on, and 60 held out",
        "sent the model update of round 2, noised and masked",
        "sent a refusal: The run costs epsilon",
    ):
        assert words in text
    assert "counts" not in cli("site", "log", north, "--run", entries[2]["run"][:8]).output
    assert "refusal" in entries[-1]["what"] and entries[-1]["run"] not in ("", entries[2]["run"])
    assert cli("site", "log", north.parent).exit_code == 2
