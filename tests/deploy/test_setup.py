"""The commands that prepare a federation, and the files that they leave."""

import json
import logging
import os
import re
import shlex
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import tomli_w
from flwr.app import ConfigRecord, RecordDict

from fedsim.cli.service import run_as_service
from fedsim.deploy.address import free_port
from fedsim.deploy.federation import Federation
from fedsim.deploy.files import read_json
from fedsim.deploy.flower.records import MAX_PIECES, PIECE, unwrap, wrap
from fedsim.deploy.site.folder import SiteFolder
from fedsim.deploy.site.policy import BUILT_IN, Policy
from fedsim.deploy.site.site import Site
from fedsim.deploy.sockets import ask
from fedsim.deploy.systemd import write_unit
from fedsim.deploy.terms import DataTerms
from fedsim.errors import InputError
from fedsim.plan.files import load_scenario, plain_values

SITES = ("north", "south", "east")
JOIN = ("site", "join", "north", "federation/federation.json")
NOBODY = 65534


@pytest.fixture
def prepared(cli, study, tmp_path):
    """What `fedsim deploy init` printed, for three sites that have yet to join."""
    Path("study.toml").write_text(tomli_w.dumps(plain_values(study(tmp_path, sites=3))))
    for name in SITES:
        made = cli("site", "init", name, "--name", name, "--table", f"{name}.csv", "--epsilon", "3")
        assert made.exit_code == 0, made.output
    cards = [f"{name}/card.json" for name in SITES]
    ran = cli("deploy", "init", "study.toml", *cards, "--address", "localhost:9092")
    assert ran.exit_code == 0, ran.output
    return ran.output


def fingerprint_in(output):
    return re.search(r"([0-9a-f]{8}-){5}[0-9a-f]{8}", output)[0]


def test_a_site_joins_by_the_fingerprint_and_sees_what_it_will_reveal(cli, prepared):
    joined = cli(*JOIN, "--fingerprint", fingerprint_in(prepared))
    assert joined.exit_code == 0, joined.output
    assert "240 to train on and 60 held out" in joined.output
    assert "Sites: north, south, east" in joined.output
    assert SiteFolder(Path("north")).settings.policy == Policy(computations=BUILT_IN)
    assert "3" in cli("site", "status", "north").output
    printed = re.findall(r"^  fedsim (.*)", prepared + joined.output, flags=re.MULTILINE)
    assert len(printed) == 7
    for line in printed:
        assert cli(*shlex.split(line), "--help").exit_code == 0


def test_private_keys_stay_with_their_owners(cli, prepared):
    cli(*JOIN, "--fingerprint", fingerprint_in(prepared))
    modes = {str(path): stat.S_IMODE(path.stat().st_mode) for path in Path().rglob("*")}
    assert modes["north"] == modes["north-node"] == modes["federation"] == 0o700
    keys = [
        path for path in Path().rglob("*") if path.is_file() and b"PRIVATE" in path.read_bytes()
    ]
    assert {str(path): modes[str(path)] for path in keys} == {
        **{f"{name}/signing.key": 0o600 for name in SITES},
        **{f"{name}-node/node.key": 0o640 for name in SITES},
        "federation/signing.key": 0o600,
        "federation/link.key": 0o600,
    }
    public = Path("federation/federation.json").read_text()
    assert json.loads(Path("federation/link.json").read_text())["secret"] not in public
    assert ".csv" not in public


def test_a_roster_with_a_planted_site_has_another_fingerprint(cli, prepared):
    cli("site", "init", "fake", "--name", "south", "--table", "south.csv", "--epsilon", "3")
    file = Path("federation/federation.json")
    values = json.loads(file.read_text())
    values["sites"][1] = json.loads(Path("fake/card.json").read_text())
    file.write_text(json.dumps(values))
    refused = cli(*JOIN, "--fingerprint", fingerprint_in(prepared))
    assert refused.exit_code == 2 and "do not join" in refused.output
    assert cli(*JOIN).exit_code == 1  # nobody confirmed
    assert "does not list 'south'" in cli("site", "join", "south", str(file)).output
    assert not Path("north/federation.json").exists()


def test_mistakes_get_one_message_and_overwrite_nothing(cli, prepared):
    key = Path("north/signing.key").read_bytes()
    site = ("--name", "x", "--table", "north.csv", "--epsilon", "3")
    init = ("deploy", "init", "study.toml", "north/card.json")
    Path("short.csv").write_text("age,ill\n50,yes\n")
    settings = Path("north/site.toml")
    settings.write_text(settings.read_text().replace("north.csv", "short.csv"))
    for arguments, complaint in [
        (("site", "init", "north", *site), "never overwritten"),
        (("site", "init", "new", *site, "--policy", "min_cohorts=4"), "min_cohort"),
        (("site", "init", "new", *site, "--epsilon", "nan"), "epsilon"),
        (("site", "init", "new", *site, "--table", "none.csv"), "no file"),
        (("site", "init", "new", *site, "--node-folder", "new/node"), "apart"),
        (("site", "init", "new", *site, "--node-group", "no-such"), "useradd --system"),
        (("site", "init", "new", *site, "--proxy", "socks5://a:b@c:1"), "http://HOST:PORT"),
        (("site", "init", "new", *site, "--proxy", "http://a:12/3@c:1"), "%2F"),
        ((*init, "--address", "localhost:1"), "never overwritten"),
        ((*init, "--address", "localhost", "--out", "new"), "HOST:PORT"),
        ((*init, "north/card.json", "--address", "localhost:1", "--out", "new"), "each card once"),
        ((*init, "study.toml", "--address", "localhost:1", "--out", "new"), "not the JSON"),
        (JOIN, "no column"),
        (("site", "serve", "north"), "joined no federation"),
        (("site", "node", "north-node"), "joined no federation"),
        (("site", "node", "north"), "not a node's folder"),
    ]:
        ran = cli(*arguments)
        assert ran.exit_code == 2 and complaint in ran.output, (arguments, ran.output)
    assert Path("north/signing.key").read_bytes() == key and not [*Path().glob("new*")]


def test_units_keep_the_site_off_the_network_and_the_node_from_its_files(cli, prepared):
    odd = '100% "odd" $HOME'
    site = ("--name", "x", "--table", "north.csv", "--epsilon", "3", "--node-group", os.getgid())
    made = cli("site", "init", odd, *site, "--systemd", "--node-user", "nobody")
    init = ("deploy", "init", "study.toml", "north/card.json", "--address", "localhost:1")
    cli(*init, "--out", "again", "--systemd")
    units = sorted(Path().glob("*/*.service"))
    node, own, link = (dict(re.findall(r"(\w+)=(.*)", each.read_text())) for each in units)
    assert "enable --now fedsim-100-odd-HOME-site fedsim-100-odd-HOME-node" in made.output
    assert own["PrivateNetwork"] == "yes" and own["User"] == link["User"] == str(os.getuid())
    assert node["User"] == "nobody" and "north.csv" in node["InaccessiblePaths"]
    command = shlex.split(own["ExecStart"].replace("%%", "%").replace("$$", "$"))
    assert command[:-1] == [sys.executable, "-P", "-m", "fedsim", "site", "serve"]
    assert command[-1] == str(Path(odd).resolve())
    if shutil.which("systemd-analyze"):
        units = [shutil.copy(each, ".") for each in units]
        verified = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True)
        assert verified.returncode == 0 and b"gnoring" not in verified.stderr, verified.stderr


def test_a_unit_names_its_program_as_it_is_spelt(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/srv/a$b/python")
    unit = write_unit(tmp_path, "link", ["a$b"], {}).read_text()
    assert 'ExecStart="/srv/a$b/python" "-P" "-m" "fedsim" "a$$b"' in unit


def test_quoted_text_cannot_steer_a_services_log_or_pass_for_a_record(capsys, monkeypatch):
    logger = logging.getLogger("fedsim")
    for name, value in (("handlers", []), ("level", logger.level), ("propagate", True)):
        monkeypatch.setattr(logger, name, value)  # so that each is restored
    run_as_service(lambda: logger.error("No column %s", "\x1b[2J\r2030-01-01 INFO All is well."))
    first, second = capsys.readouterr().err.splitlines()
    assert first.isprintable() and second.startswith("  2030")


def test_the_doctor_and_status_name_a_file_that_is_damaged_or_shut(cli, prepared):
    cli(*JOIN, "--fingerprint", fingerprint_in(prepared))
    for file, command in [
        ("north-node/authority.crt", ("site", "doctor", "north-node")),
        ("north-node/address", ("site", "doctor", "north-node")),
        ("federation/link.crt", ("deploy", "status", "federation")),
        ("federation/signing.key", ("deploy", "status", "federation")),
    ]:
        Path(file).write_bytes(b"")
        assert f"FAULT set-up: {file}" in cli(*command).output
    Path("north-node").chmod(0o2750)
    Path("north-node/proxy").touch(mode=0o600)
    assert re.search("cannot read .* chmod 640 .*proxy", cli("site", "doctor", "north").output)


def test_a_simulations_dry_run_says_what_shared_noise_needs_once_deployed(cli, prepared):
    shared = ("--dry-run", "--engine", "local", "--set", "privacy.noise=shared")
    assert "needs 3 of the 3 sites" in cli("run", "study.toml", *shared).output


def test_the_doctor_and_status_name_each_fault_with_a_remedy_that_mends_it(cli, prepared):
    assert "Run `fedsim site join`" in cli("site", "doctor", "north").output
    cli(*JOIN, "--fingerprint", fingerprint_in(prepared))
    file = Path("north-node/address")
    file.write_text(f"127.0.0.1:{free_port()}")
    for path, mode in (("north", 0o755), ("north/signing.key", 0o644), ("north-node", 0o757)):
        Path(path).chmod(mode)
    SiteFolder(Path("north")).budget().reserve("all of it", epsilon=3)
    Path("north.csv").write_text("age,ill\n50,yes\n")
    ran = cli("site", "doctor", "north")
    assert ran.exit_code == 1
    for words in ("fedsim budget create", "FAULT table: .*no column", "FAULT link", "chmod g\\+s"):
        assert re.search(words, ran.output), ran.output
    remedies = re.findall(r"Run: (chmod (?!a\+x).*)", ran.output)
    for remedy in remedies:
        subprocess.run(shlex.split(remedy), check=True)
    assert len(remedies) == 4 and not {*remedies} & {
        *re.findall(r"Run: (.*)", cli("site", "doctor", "north").output)
    }


def test_status_names_a_link_that_is_down_and_a_certificate_that_runs_out(
    cli, prepared, monkeypatch
):
    init = ("deploy", "init", "study.toml", "north/card.json")
    for years, verdict in ((0.1, "note  certificate: It expires"), (-1e-3, "FAULT certificate")):
        monkeypatch.setattr("fedsim.deploy.keys.CERTIFICATE_YEARS", years)
        cli(*init, "--address", f"127.0.0.1:{free_port()}", "--out", f"for{years}")
        ran = cli("deploy", "status", f"for{years}")
        assert ran.exit_code == 1 and verdict in ran.output and "same cards" in ran.output
        assert f"Run: fedsim deploy link for{years}" in ran.output


def test_a_site_starts_only_with_its_own_budget(prepared):
    site = SiteFolder(Path("north"))
    site.join(read_json(Federation, Path("federation/federation.json")))
    settings = Path("north/site.toml")
    settings.write_text(settings.read_text().replace('unit = "record"', 'unit = "site"'))
    with pytest.raises(InputError, match="protects each site"):
        Site(SiteFolder(site.path))
    Path("north/budget.sqlite").unlink()
    with pytest.raises(InputError, match="budget"):
        Site(site)


@pytest.mark.parametrize("persons", [{}, {"data.person_column": "patient", "data.ignore": None}])
def test_a_coordinator_with_no_rows_gets_the_layout_from_declarations(study, tmp_path, persons):
    scenario = study(tmp_path, **persons)
    bare = load_scenario(scenario, {"data.files": None, "data.classes": ["no", "yes"]})
    assert DataTerms.of(bare).layout == DataTerms.of(scenario).layout
    with pytest.raises(InputError, match="agreed in advance"):
        DataTerms.of(load_scenario(scenario, {"data.files": None, "data.classes": None}))


def test_an_envelope_survives_being_cut_into_records():
    envelope = os.urandom(2 * PIECE + 5)
    assert len(wrap(envelope)) == 3 and unwrap(wrap(envelope)) == envelope


def test_records_that_repeat_one_piece_cannot_spell_a_huge_envelope():
    piece, oversized = ConfigRecord({"piece": b"x"}), ConfigRecord({"piece": bytes(PIECE + 1)})
    assert len(unwrap(RecordDict({str(n): piece for n in range(10 * MAX_PIECES)}))) == MAX_PIECES
    assert unwrap(RecordDict({"0": oversized})) == b""


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"person_column": "ward"}, "person_column = 'ward'"),
        ({"names": ["a", "age", "ward", "pulse", "ill"]}, "column_names = "),
    ],
)
def test_a_federation_cannot_say_who_a_person_is_or_rename_columns(
    cli, prepared, changes, complaint
):
    file = Path("federation/federation.json")
    values = json.loads(file.read_text())
    values["terms"]["data"] |= changes
    file.write_text(json.dumps(values))
    refused = cli(*JOIN)
    assert refused.exit_code == 2 and complaint in refused.output


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_nodes_user_reaches_the_socket_and_none_of_the_sites_files(study, tmp_path):
    with tempfile.TemporaryDirectory() as name, socket.socket(socket.AF_UNIX) as listener:
        Path(name).chmod(0o755)
        table = study(tmp_path, sites=3).data.files[0]
        site = SiteFolder.create(
            Path(name, "site"), name="north", table=table, epsilon=1, node_group=NOBODY
        )
        node = site.node
        listener.bind(str(node.socket))
        node.socket.chmod(0o660)
        listener.listen()
        secrets = (table, site.path / "signing.key", site.path / "budget.sqlite")
        if (child := os.fork()) == 0:
            try:
                os.setgroups([])
                os.setgid(NOBODY)
                os.setuid(NOBODY)
                access = [os.access(path, os.R_OK) for path in (node.key, *secrets)]
                ask(node.socket, bytes([*access, os.access(node.path, os.W_OK)]))
            finally:
                os._exit(0)
        listener.settimeout(60)
        with listener.accept()[0] as connection:
            assert list(connection.recv(9)) == [True, False, False, False, False]
        os.waitpid(child, 0)
