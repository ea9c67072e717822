"""A SuperLink, three nodes and three site processes, with TLS and authentication, shared by all."""

import base64
import json
import logging
import re
import runpy
import shutil
import signal
import ssl
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest
import tomli_w
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedsim.clients.messages import SCORE, TRAIN
from fedsim.deploy.access import SECRET_HEADER
from fedsim.deploy.address import free_port
from fedsim.deploy.coordinator.folder import CoordinatorFolder
from fedsim.deploy.flower.records import records_to_bytes
from fedsim.deploy.keys import (
    issue_certificates,
    load_node_key,
    new_node_key,
    node_public_key,
    save_key,
)
from fedsim.deploy.mail.protocol import KEY_HEADER, PROOF_HEADER, proof_by
from fedsim.deploy.site.node_folder import NodeFolder
from fedsim.deploy.sockets import ask
from fedsim.errors import ProtocolError
from fedsim.plan.files import load_scenario, plain_values
from fedsim.secagg import messages
from fedsim.workflows.deployment import deploy
from fedsim.workflows.deployment_rehearsal import rehearsal

pytestmark = pytest.mark.end_to_end

POLICY = {"noise": ["local", "shared"], "min_colluders": 0, "min_noise_multiplier": 0.3}
SHARED = {"privacy.noise": "shared", "privacy.colluders": 0}


@pytest.fixture(scope="module")
def stage(study, tmp_path_factory):
    scenario = study(tmp_path_factory.mktemp("tables"), sites=3, rows=600, rounds=3)
    with rehearsal(scenario, policy=POLICY, runs=20) as running:
        yield running


@pytest.fixture
def hostile(stage, coordinator):
    folder = stage.cast.coordinator
    with folder.transport(patience=120) as transport:
        yield lambda overrides=None: coordinator(stage.cast, transport, overrides)


def run(stage, out, **overrides):
    scenario = load_scenario(stage.cast.scenario, overrides)
    return deploy(stage.cast.coordinator.path, scenario, out=out, patience=120)


def test_a_masked_run_trains_scores_and_is_booked_at_every_site(stage, tmp_path):
    before = [site.budget().spent.epsilon for site in stage.cast.sites]
    result = run(stage, tmp_path)
    assert [record.participants for record in result.rounds] == [3, 3, 3]
    assert result.privacy.private and result.privacy.masking.threshold == 2
    assert result.model.predict([[85, "A", 70], [25, "B", 70]]).tolist() == ["yes", "no"]
    assert not result.metrics_are_exact and result.metrics["accuracy"] > 0.6
    assert (tmp_path / "report.html").exists() and (tmp_path / "model/statement.html").exists()
    for site, record, earlier in zip(stage.cast.sites, result.privacy.sites, before, strict=True):
        assert list(site.releases().values())[-1] == {TRAIN: 3, SCORE: 1}
        assert not site.ledgers()[-1].parent.stat().st_mode & 0o077
        assert site.budget().spent.epsilon - earlier == pytest.approx(record.epsilon, abs=1e-6)


def test_a_dry_run_gets_consent_and_spends_nothing(stage, cli):
    Path("study.toml").write_text(tomli_w.dumps(plain_values(stage.cast.scenario)))
    budget = stage.cast.sites[0].budget()
    before, command = (
        budget.spent,
        ("deploy", "run", str(stage.cast.coordinator.path), "study.toml"),
    )
    assert "Nothing was trained or spent" in cli(*command, "--dry-run").output
    shared = cli(*command, "--dry-run", "--set", "privacy.noise=shared")
    assert "needs 3 of the 3 sites" in shared.output
    refused = cli(*command, "--dry-run", "--set", "secure_aggregation.enabled=false")
    assert refused.exit_code == 2 and "masking = True" in refused.output
    assert budget.spent == before and not Path("runs").exists()


def test_status_and_doctor_find_a_healthy_federation_well(stage, hostile, cli):
    hostile()
    folder, north = stage.cast.coordinator, stage.cast.sites[0]
    stage.processes.wait_until(
        lambda: cli("deploy", "status", folder.path).exit_code == 0, seconds=60
    )
    status, doctor = cli("deploy", "status", folder.path), cli("site", "doctor", north.path)
    left = f"Epsilon {north.budget().remaining.epsilon:.4g} and delta"
    assert "3 of 3 are online" in status.output and f"north: {left}" in status.output
    assert doctor.exit_code == 0 and f"budget: {left}" in doctor.output
    for topic in ("permissions", "table", "site's process", "certificate", "link", "clock", "node"):
        assert f"ok    {topic}: " in doctor.output
    with folder.sites(patience=0):
        assert "One is under way" in cli("deploy", "status", folder.path).output


def test_the_coordinators_secret_reaches_no_log(stage, hostile, caplog):
    secret = json.loads((stage.cast.coordinator.path / "link.json").read_text())["secret"]
    with caplog.at_level(logging.DEBUG):
        hostile()
    assert "/v1/mail/collect" in caplog.text
    assert secret not in caplog.text + stage.processes.log("link")


def test_status_names_another_federations_link_on_its_port(stage, hostile, cli, tmp_path):
    hostile()
    old = stage.cast.coordinator.federation
    new = CoordinatorFolder.create(tmp_path / "new", old.terms, old.sites, address=old.address)
    assert re.search("FAULT link: .*another federation's", cli("deploy", "status", new.path).output)


def test_the_doctor_names_a_wrong_clock_certificate_and_address(stage, cli, tmp_path, monkeypatch):
    node, now = NodeFolder(tmp_path / "node"), time.time
    shutil.copytree(stage.cast.sites[0].node.path, node.path, ignore=lambda *_: ["site.sock"])

    def diagnosis():
        ran = cli("site", "doctor", node.path)
        assert ran.exit_code == 1 and "Start `fedsim site serve`" in ran.output
        return ran.output

    for ahead, verdict in ((60, "note  clock: .* ahead"), (-900, "FAULT clock: .* behind.*NTP")):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda ahead=ahead: now() + ahead)
            assert re.search(verdict, diagnosis())
    node.authority.write_bytes(issue_certificates(["localhost"])[0])
    assert "does not have the federation's certificate" in diagnosis()
    node.address_file.write_text(f"127.0.0.1:{free_port()}")
    assert "Check that `fedsim deploy link` is running" in diagnosis()


@pytest.mark.slow
def test_a_node_behind_an_https_proxy_that_cuts_it_off_loses_no_round(stage, cli, tmp_path):
    bad_line = runpy.run_path(Path(__file__).parents[2] / "benchmarks/bad_line.py")["BadLine"]
    node, way = stage.cast.sites[0].node, f"127.0.0.1:{free_port()}"
    with bad_line(way, node.address(), login="north:hunter2") as line:
        try:
            node.proxy_file.write_text(f"http://north:hunter3@{way}")
            refused = cli("site", "doctor", node.path).output
            assert "Check the proxy's user and password" in refused and "hunter" not in refused
            node.proxy_file.write_text(f"http://north:hunter2@{way}")
            line.set(cuts=0.05)
            stage.start_node(0)
            result = run(stage, tmp_path / "run", **{"report.pages": False})
            assert [record.participants for record in result.rounds] == [3, 3, 3]
            assert line.set()["cuts"] > 0 and "hunter" not in stage.processes.log("node0")
        finally:
            node.proxy_file.unlink()
            stage.start_node(0)


@pytest.mark.slow
def test_status_tells_a_dead_site_from_a_dead_node(stage, cli):
    def status():
        return cli("deploy", "status", stage.cast.coordinator.path).output

    stage.processes.stop("site0")
    stage.processes.stop("node1")
    try:
        stage.processes.wait_until(lambda: "south: Its node is offline" in status(), seconds=90)
        assert "north: Its node is online, but `fedsim site serve` is not running" in status()
    finally:
        stage.start_site(0)
        stage.start_node(1)


def test_only_the_link_listens_and_all_talk_on_loopback(stage, hostile):
    hostile()
    for name in ("link", "site0", "node0"):
        connections = psutil.Process(stage.processes.pid(name)).net_connections("inet")
        assert {end.ip for each in connections for end in (each.laddr, each.raddr) if end} <= {
            "127.0.0.1"
        }
        assert any(each.status == "LISTEN" for each in connections) == (name == "link")
        assert bool(connections) == (name != "site0")


@pytest.mark.slow
def test_a_request_that_is_too_large_gets_its_refusal_through_the_socket(stage):
    reply = ask(stage.cast.sites[0].node.socket, bytes(100_000_000))
    assert b"larger than the site's policy allows" in reply


def test_an_unregistered_node_is_refused(stage, hostile, tmp_path):
    real, stranger = stage.cast.sites[0].node, NodeFolder(tmp_path)
    save_key(stranger.key, new_node_key())
    stranger.authority.write_bytes(real.authority.read_bytes())
    stranger.address_file.write_bytes(real.address_file.read_bytes())
    command = [sys.executable, "-m", "fedsim", "site", "node", tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 2 and "not registered" in ended.stderr


def test_the_link_serves_no_control_to_strangers_and_wants_proof_of_a_nodes_key(stage, hostile):
    folder = stage.cast.coordinator
    trust = ssl.create_default_context(cadata=folder.federation.authority)
    named = {
        "flwr-public-key": base64.b64encode(node_public_key(folder.federation.sites[0].node_key))
    }
    named["content-type"] = "application/protobuf"
    base = f"https://{folder.federation.address}"
    with httpx.Client(base_url=base, verify=trust, trust_env=False, headers=named) as client:
        for path in (
            "/v1/control/start-run",
            "/v1/control/register-node",
            "/v1/runtime/x",
            "/docs",
            "/v1/mail/collect",
        ):
            for guess in ({}, {SECRET_HEADER: ""}, {SECRET_HEADER: "0" * 64}):
                assert client.post(path, headers=guess).status_code == 403
        assert client.post("/v1/fleet/pull-messages").status_code == 401
        client.headers[KEY_HEADER] = folder.federation.sites[0].node_key
        for key, route, status in (
            (new_node_key(), "look", 401),
            (own := load_node_key(stage.cast.sites[0].node.key), "look", 200),
            (own, "collect", 400),
            (own, "send/1/00", 400),
        ):
            proof = {PROOF_HEADER: proof_by(key)}
            assert client.post(f"/v1/mail/{route}", headers=proof).status_code == status
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        httpx.post(base, trust_env=False)


def test_a_swapped_round_key_is_refused(hostile):
    coordinator = hostile()
    request = coordinator.play_until("shares")[0]
    honest = coordinator.body(messages.SharesRequest, request)
    own_key = X25519PrivateKey.generate().public_key().public_bytes_raw()
    swapped = honest._replace(keys=honest.keys[:32] + own_key + honest.keys[64:])
    assert "not signed by it" in coordinator.reason(coordinator.rewritten(request, swapped))
    assert not coordinator.send([coordinator.rewritten(request, honest)])[0].has_error()


def test_a_replayed_message_gets_the_same_bytes_and_never_fresh_noise(hostile):
    coordinator = hostile()
    for stage in ("keys", "input"):
        request = coordinator.play_until(stage)[0]
        first, again = (records_to_bytes(coordinator.send([request])[0].content) for _ in range(2))
        assert first == again
    assert "never answers again" in coordinator.reason(coordinator.play_until("keys")[0])


def test_a_request_for_both_shares_of_one_peer_is_refused(hostile):
    coordinator = hostile()
    request = coordinator.play_until("unmask")[0]
    assert not coordinator.send([request])[0].has_error()  # a share of site 2's own mask
    without_it = messages.UnmaskRequest((0, 1), (), ())  # would give one of its pair masks
    assert "repeats none" in coordinator.reason(coordinator.rewritten(request, without_it))


def test_differing_survivor_lists_are_refused_under_shared_noise(hostile):
    coordinator, lists = hostile(SHARED), [(0, 1), (1, 2), (0, 2)]
    requests = coordinator.play_until("confirm")
    signed = coordinator.send(
        coordinator.rewritten(request, messages.ConfirmRequest(survivors))
        for request, survivors in zip(requests, lists, strict=True)
    )
    signatures = [coordinator.body(messages.ConfirmReply, each, "reply")[0] for each in signed]
    for request, survivors in zip(requests, lists, strict=True):
        request.content["fedsim.masking"]["stage"] = "unmask"
        unmask = messages.UnmaskRequest(survivors, (0, 1, 2), tuple(signatures))
        reason = coordinator.reason(coordinator.rewritten(request, unmask))
        assert "Fewer than 2 sites signed the same" in reason


def test_a_cohort_of_one_is_refused(hostile):
    assert "cohort of 1" in hostile({"strategy.fraction": 0.3}).refusal()
    coordinator = hostile()
    request = coordinator.play_until("keys")[0]
    alone = coordinator.server.terms._replace(
        cohort_size=1, cohort=(0,), threshold=1, shamir_threshold=1, degree=0
    )
    reason = coordinator.reason(coordinator.rewritten(request, messages.KeysRequest(alone)))
    assert "unsafe" in reason
    assert "only under secure aggregation" in coordinator.reason(coordinator.questions()[0])


def test_less_noise_than_the_policy_allows_is_refused(stage, tmp_path):
    with pytest.raises(ProtocolError, match=r"north, south, east.*min_noise_multiplier = 0\.3"):
        run(stage, tmp_path / "run", **{"privacy.noise_multiplier": 0.25})
    assert not (tmp_path / "run").exists()


def test_a_second_run_past_the_cap_is_refused(stage, tmp_path):
    budget = stage.cast.sites[0].budget()
    costly = {"privacy.epsilon": 0.55 * budget.remaining.epsilon, "rounds": 1}
    costly |= {"training.sampling_rate": 1.0, "training.local_steps": 9, "report.pages": False}
    run(stage, tmp_path / "first", **costly)
    spent = budget.spent
    with pytest.raises(ProtocolError, match="past the site's cap"):
        run(stage, tmp_path / "second", **costly)
    assert budget.spent == spent


@pytest.mark.slow
def test_flowers_own_supernode_relays_through_the_bundle(stage, hostile):
    stage.processes.stop("node2", signal.SIGTERM)
    stage.start_node(2, stock=True)
    try:
        assert hostile().plan.metadata.rows == (480, 480, 480)
        assert "Sent successfully" in stage.processes.log("node2")
    finally:
        stage.processes.stop("node2", signal.SIGTERM)
        stage.start_node(2)
