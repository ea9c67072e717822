"""The same question gets the same bytes, whoever was killed in between, and no round is lost."""

import shutil
import sqlite3
from collections import defaultdict
from contextlib import closing

import msgpack
import pytest
from flwr.app import ConfigRecord

from fedsim.clients.journal import Journal
from fedsim.clients.messages import CONFIG, MASKING, SCALES, SCORE, TRAIN
from fedsim.deploy.flower.records import records_to_bytes
from fedsim.deploy.site.log import SiteLog
from fedsim.errors import InputError
from fedsim.secagg import messages

SHARED = {"privacy.noise": "shared", "sites": 3}  # in which no site can be done without


class Killed(BaseException):
    pass


def answer(asker, request):
    (reply,) = asker.send([request])
    assert not reply.has_error(), reply.error.reason
    return records_to_bytes(reply.content)


def given_once(site):
    """Whether each thing that the site's log names has only ever left as one string of bytes."""
    digests = defaultdict(set)
    for entry in site.log().entries():
        if "noised" in entry.what or "unmask" in entry.what:
            digests[entry.run, entry.what].add(entry.sha256)
    return {*map(len, digests.values())} == {1}


@pytest.mark.parametrize("stage", ["keys", "shares", "input", "confirm", "unmask"])
def test_a_restarted_site_gives_each_stage_its_same_bytes(federate, coordinator, stage):
    local = federate(**SHARED)
    asker = coordinator(local.cast, local)
    request = asker.play_until(stage)[0]
    first = answer(asker, request)
    local.restart(0)
    assert answer(asker, request) == first
    assert local.released(0) == ({} if stage in ("keys", "shares") else {TRAIN: 1})
    assert local.cast.sites[0].log().entries()[-1].happening == "sent again"


def test_a_restarted_site_masks_no_second_input_and_gives_no_second_kind_of_share(
    federate, coordinator
):
    local = federate()
    asker = coordinator(local.cast, local)
    request = asker.play_until("input")[0]
    answer(asker, request)
    local.restart(0)
    request.content[CONFIG] = ConfigRecord({"lr": 0.5})
    assert "repeats none" in asker.reason(request)

    request = asker.play_until("unmask", asker.questions(2))[0]
    (ledger,) = local.cast.sites[0].ledgers()
    before = shutil.copy(ledger, local.folder)
    answer(asker, request)
    local.restart(0)
    asker.rewritten(request, messages.UnmaskRequest((0, 1, 2), (), ()))
    assert "repeats none" in asker.reason(request)
    local.kill(0)
    shutil.copy(before, ledger)  # which has every release, and the shares as they were
    local.restart(0)
    assert "lost releases" in asker.reason(request)


@pytest.mark.slow
@pytest.mark.parametrize(("owner", "step"), [(Journal, "seal"), (SiteLog, "add")])
def test_a_site_killed_as_it_writes_has_lost_nothing(federate, monkeypatch, owner, step):
    local, write, writes = federate(rounds=2, **SHARED), getattr(owner, step), []
    own = local.cast.sites[1].path

    def dying(self, *arguments, **options):
        if self.path.is_relative_to(own):
            writes.append(step)
            if len(writes) % 3 == 0:
                raise Killed
        write(self, *arguments, **options)

    def deliver(envelopes, **options):
        while True:
            try:
                return type(local).deliver(local, envelopes, **options)
            except Killed:
                local.restart(1)

    monkeypatch.setattr(owner, step, dying)
    local.deliver = deliver
    assert [record.participants for record in local.run().rounds] == [3, 3]
    assert len(writes) > 15 and local.released(1) == {TRAIN: 2, SCORE: 1}
    assert all(map(given_once, local.cast.sites))


@pytest.mark.parametrize(
    "stride", [7, pytest.param(2, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)]
)
def test_a_coordinator_killed_again_and_again_loses_no_sum_of_discovery_and_no_round(
    federate, stride
):
    local = federate(rounds=2, **SHARED, **{"data.columns": None})

    def die(site, number):
        if site == 2 and number > 2 and number % stride == 0:  # when two sites have answered
            raise Killed

    local.before, result, kills = die, None, 0
    while result is None:
        try:
            result = local.run("run", resume=True)
        except Killed:
            kills += 1
            local.restart(kills % 3)
    assert kills > 2 and local.released(0)[SCALES] > 1
    assert [record.participants for record in result.rounds] == [3, 3] and result.noised_score
    assert all(map(given_once, local.cast.sites))
    assert all(len(site.budget().entries()) == 1 for site in local.cast.sites)
    with closing(Journal(result.folder / "ledger.sqlite", plan=None)) as ledger:
        assert ledger.sealed_sums() == []


@pytest.mark.slow
def test_replies_that_are_lost_are_asked_for_again(federate, monkeypatch):
    monkeypatch.setattr("fedsim.deploy.coordinator.sites.RETRY_SECONDS", 0)
    monkeypatch.setattr("fedsim.deploy.coordinator.pipeline.RETRY_SECONDS", 0)
    local = federate(rounds=3, **SHARED)
    local.after = lambda site, reply: None if site == 1 and local.exchanges % 4 == 1 else reply
    assert [record.participants for record in local.run(patience=60).rounds] == [3, 3, 3]
    assert local.released(1) == {TRAIN: 3, SCORE: 1} and given_once(local.cast.sites[1])


@pytest.mark.slow
def test_a_site_keeps_only_the_sums_under_way(federate):
    local, kept = federate(rounds=3), []

    def look(record):
        with closing(sqlite3.connect(local.cast.sites[0].ledgers()[0])) as ledger:
            kept.append({name for (name,) in ledger.execute("SELECT sum FROM seals")})

    local.run(on_round=look)
    look(None)
    last = f"{SCORE} 0"
    assert kept == [{"train 1", "train 2"}, {"train 2", "train 3"}, {"train 3", last}, {last}]


def test_a_finished_sums_secrets_are_in_no_file(federate, coordinator):
    local = federate(sites=3)
    asker = coordinator(local.cast, local)
    requests, (path,) = asker.play_until("unmask"), local.cast.sites[0].ledgers()
    with closing(sqlite3.connect(path)) as ledger:
        (state,) = ledger.execute("SELECT data FROM seals WHERE part = 'secrets'").fetchone()
    both_kinds = msgpack.unpackb(state, strict_map_key=False)[1]["shares"][1]
    asker.send(requests)
    assert not [each for each in path.parent.iterdir() if both_kinds in each.read_bytes()]


def test_nothing_leaves_a_site_that_cannot_log_it(federate, coordinator):
    local = federate()
    asker = coordinator(local.cast, local)
    request = asker.play_until("input")[0]
    with closing(sqlite3.connect(local.cast.sites[0].log().path)) as log:
        log.execute(
            "CREATE TRIGGER full BEFORE INSERT ON entries BEGIN SELECT RAISE(ABORT, 'full'); END"
        )
        asker.sites.patience = 0
        assert asker.send([request]) == [] and local.heard[-1] == b""
        log.execute("DROP TRIGGER full")
    assert MASKING in asker.send([request])[0].content
    path = local.cast.sites[0].log().path
    local.kill(0)
    path.unlink()
    with pytest.raises(InputError, match="once held"):
        local.restart(0)
